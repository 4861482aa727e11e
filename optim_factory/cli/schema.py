"""The catalog as a JSON Schema, in draft 7: the one that editors support best."""

from __future__ import annotations

import dataclasses
import typing
from collections.abc import Iterable, Mapping
from typing import Any

from optim_factory.cli import catalog
from optim_factory.cli.catalog import Key
from optim_factory.config import LRGroupConfig, OptimizerConfig, SchedulerConfig
from optim_factory.config.classes import ClassConfig
from optim_factory.config.hyperparams import SECTIONS
from optim_factory.config.merging import ROOT
from optim_factory.config.optimizer import group_keys
from optim_factory.config.scheduler import Point
from optim_factory.config.values import field_types

Schema = dict[str, Any]

_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string", type(None): "null"}
_BOUNDS = {"ge": "minimum", "gt": "exclusiveMinimum", "le": "maximum", "lt": "exclusiveMaximum"}
_INTERPOLATION = {"type": "string", "pattern": r"\$\{"}
_RAMPS = [key for key in catalog.keys_of(SchedulerConfig) if key.name == "ramps"]


def json_schema() -> Schema:
    """For a whole config, a larger file with a `hyperparams:` section, or one section alone."""
    whole = _object(catalog.top_level_keys())
    whole["properties"] |= {kind: _or_interpolation(_reference(kind)) for kind in SECTIONS}
    root = _reference(ROOT)
    for kind in SECTIONS:
        root = {"if": {"required": [f"{kind}_type"]}, "then": _reference(kind), "else": root}
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "optim-factory config",
        "type": "object",
        "if": {"required": [ROOT]},
        "then": {"properties": {ROOT: _reference(ROOT)}},
        "else": root,
        "definitions": {ROOT: whole, **{kind: _section(kind) for kind in SECTIONS}},
    }


def _section(kind: str) -> Schema:
    entries, type_key = catalog.entries(kind), f"{kind}_type"
    cases = []
    for entry in entries:
        keys = _object(entry.keys)
        keys["properties"][type_key] = {"description": entry.description}
        if issubclass(entry.cls, OptimizerConfig):
            _add_rule_keys(keys["properties"]["lr_groups"], entry)
        chosen = {"required": [type_key], "properties": {type_key: {"enum": entry.names}}}
        cases.append({"if": chosen, "then": keys})
    # A file that names no type may be merged with one that names any.
    names = {key.name: {"description": key.description} for e in entries for key in e.keys}
    shared = _object(catalog.keys_of(SECTIONS[kind].base))
    shared["properties"] = names | shared["properties"]
    known = {"enum": [name for entry in entries for name in entry.names]}
    return {
        "type": "object",
        "properties": {type_key: _or_interpolation(known)},
        "allOf": [*cases, {"if": {"required": [type_key]}, "else": shared}],
    }


def _add_rule_keys(lr_groups: Schema, entry: catalog.Entry) -> None:
    """Allows an entry of `lr_groups` only its own keys and those of this optimizer type."""
    is_ours = field_types(entry.cls)["lr_groups"] == field_types(OptimizerConfig)["lr_groups"]
    if issubclass(entry.cls, ClassConfig) or not is_ours:
        return
    group = lr_groups["anyOf"][0]["items"]["anyOf"][0]
    keys = _object(entry.keys)["properties"]
    for name, field in group_keys(entry.cls).items():
        group["properties"] |= {name: keys[field], field: keys[field]}
    group["additionalProperties"] = False


def _group() -> Schema:
    group = _object(catalog.keys_of(LRGroupConfig))
    group["properties"]["match"]["anyOf"].append({"type": "string"})
    return group | {"additionalProperties": True}


def _object(keys: Iterable[Key]) -> Schema:
    schema: Schema = {"type": "object", "properties": {}, "additionalProperties": False}
    for key in keys:
        hint = dict[str, list[Point] | None] | None if key in _RAMPS else key.hint
        value = {"description": key.description, **_or_interpolation(_value(hint, key.limits))}
        if key.required:
            schema.setdefault("required", []).append(key.name)
        else:
            value["default"] = key.default
        schema["properties"][key.name] = value
    return schema


def _value(hint: Any, limits: Mapping[str, Any]) -> Schema:
    origin, arguments = typing.get_origin(hint) or hint, typing.get_args(hint)
    if origin in catalog.UNIONS:
        return {"anyOf": [_value(option, limits) for option in arguments]}
    if origin in catalog.LISTS:
        items = [_or_interpolation(_value(item, limits)) for item in arguments if item is not ...]
        if origin is tuple and items and ... not in arguments:
            return {"type": "array", "items": items, "minItems": len(items), "maxItems": len(items)}
        return {"type": "array", "items": items[0] if items else {}}
    if origin is dict and arguments:
        values = _or_interpolation(_value(arguments[1], limits))
        return {"type": "object", "additionalProperties": values}
    if origin is SchedulerConfig:
        return _reference("scheduler")
    if origin is LRGroupConfig:
        return _group()
    if dataclasses.is_dataclass(origin):
        return _object(catalog.keys_of(hint))
    if origin is typing.Literal:
        return {"enum": list(arguments)}
    if origin is str and "choices" in limits:
        return {"enum": list(limits["choices"])}
    if origin in (int, float):
        bounds = {word: limits[name] for name, word in _BOUNDS.items() if name in limits}
        return {"type": _TYPES[origin], **bounds}
    return {"type": _TYPES[origin]} if origin in _TYPES else {}


def _or_interpolation(schema: Schema) -> Schema:
    return {"anyOf": [*schema.get("anyOf", [schema]), _INTERPOLATION]}


def _reference(name: str) -> Schema:
    return {"$ref": f"#/definitions/{name}"}
