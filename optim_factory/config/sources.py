"""Turns a config file or object into a `Document`."""

from __future__ import annotations

import argparse
import dataclasses
import enum
import functools
import os
import types
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, ListConfig, OmegaConf

from optim_factory import _compat
from optim_factory.config import composing, files, interpolation
from optim_factory.config.groups import LRGroupConfig
from optim_factory.config.hyperparams import SECTIONS, TrainHyperParams
from optim_factory.config.optimizer import OptimizerConfig
from optim_factory.config.provenance import blame, origins_of
from optim_factory.config.scheduler import SchedulerConfig
from optim_factory.config.settings import Settings
from optim_factory.config.tree import (
    CHARACTERS_PER_VALUE,
    Deferred,
    Document,
    Interpolation,
    KeyPath,
    Origin,
    Origins,
    SizeGuard,
    children,
    from_node,
    literal,
)
from optim_factory.errors import ConfigError

_Namespace = argparse.Namespace | types.SimpleNamespace


def read_source(source: object) -> Document:
    """A YAML or JSON file, a mapping, an OmegaConf node, a dataclass or a namespace."""
    if isinstance(source, str | os.PathLike):
        return read_file(Path(source))
    name = type(source).__name__
    if not (isinstance(source, Mapping | _Namespace) or _is_model(source) or _is_dataclass(source)):
        kinds = "a path, a dict, a DictConfig, a dataclass instance, a namespace or an argv list"
        raise ConfigError("not a config", fix=f"Pass {kinds}.", value=source, source=name)
    document = read_object(source, name, from_command_line=isinstance(source, _Namespace))
    if isinstance(source, DictConfig):
        document.whole = children(from_node(_compat.root_of(source)))
    return document


def read_file(path: Path, text: str | None = None) -> Document:
    """A YAML or JSON file, with the files that its Hydra `defaults:` list names.

    `text` is the file's content, where the caller already has it.
    """
    with blame(str(path)):
        document = _read_own_keys(path, files.read_text(path) if text is None else text)
        if not document.data:
            raise ConfigError("the file is empty", fix="Write settings in it, or leave it out.")
        return composing.compose(document, path.expanduser(), _read_own_keys)


def _read_own_keys(path: Path, text: str) -> Document:
    data, origins = files.parse_file(path, text)
    return _Copier(origins).document({} if data is None else data, interpolate=True)


def read_object(source: Any, name: str, *, from_command_line: bool = False) -> Document:
    """A copy of an object as plain data, whose keys have the origin `name`."""
    with blame(name):
        document = _Copier({(): Origin(name)}).document(source, interpolate=not from_command_line)
    document.from_command_line = from_command_line
    return document


def plain(value: Any) -> Any:
    """A copy made of dicts, lists and leaves, within the size limits."""
    return _Copier({}).copy(value, (), Origin(""), interpolate=True)


class _Copier:
    """Copies an object into dicts, lists and leaves, and records where each key came from.

    A key that is not among the `known` origins, as one behind a YAML alias, takes its parent's.
    """

    def __init__(self, known: Origins) -> None:
        self._known, self._guard = known, SizeGuard()
        self._origins: Origins = {}
        self._classes: dict[KeyPath, type] = {}

    def document(self, source: Any, interpolate: bool) -> Document:
        data = self.copy(source, (), self._known.pop(()), interpolate)
        if not isinstance(data, dict):
            fix = "Write `key: value` lines."
            raise ConfigError("expected keys and values", fix=fix, value=data)
        return Document(data, self._origins, self._classes)

    def copy(self, value: Any, path: KeyPath, origin: Origin, interpolate: bool) -> Any:
        size = 1 + len(value) // CHARACTERS_PER_VALUE if isinstance(value, str) else 1
        self._guard.count(size, len(path))
        if isinstance(value, enum.Enum):
            value = value.value
        if isinstance(value, os.PathLike):
            value = os.fspath(value)
        elif isinstance(value, DictConfig | ListConfig):
            is_root = not path and _compat.root_of(value) is value
            origin = origin._replace(is_composed=True)
            value, interpolate = _node_items(value, from_node(value), is_root), True
        elif _is_dataclass(value):
            packages = {cls.__module__.partition(".")[0] for cls in type(value).__mro__}
            origin = origin._replace(is_declared=True, is_wall_x="wall_x" in packages)
            if isinstance(value, TrainHyperParams | OptimizerConfig | SchedulerConfig):
                self._note_config(value, path, origin)
            value, interpolate = _fields(value), False
        elif isinstance(value, _Namespace) and not path:
            origin = origin._replace(is_declared=isinstance(value, argparse.Namespace))
            value, interpolate = vars(value), False
        elif _is_model(value):
            origin = origin._replace(is_declared=True)
            value, interpolate = dict(iter(value)), False
        self._origins[path] = origin = self._known.get(path, origin)
        if isinstance(value, Mapping | list | tuple):
            pairs = value.items() if isinstance(value, Mapping) else enumerate(value)
            items = {str(k): self.copy(v, (*path, str(k)), origin, interpolate) for k, v in pairs}
            return items if isinstance(value, Mapping) else list(items.values())
        if isinstance(value, str) and "${" in value:
            return Interpolation(value if interpolate else literal(value))
        return value

    def _note_config(self, config: Settings, path: KeyPath, origin: Origin) -> None:
        """Inside another config object, a config knows only which of its keys are defaults."""
        is_inside = any(path[:length] in self._classes for length in range(len(path)))
        self._classes[path], origin = type(config), self._known.get(path, origin)
        for key, at in origins_of(config).items():
            outer = self._known.get(path + key, origin) if is_inside else at
            self._known[path + key] = outer._replace(is_default=at.is_default)


def _fields(config: Any) -> dict[str, Any]:
    """A dataclass's keys, as a file would write them."""
    keys = (field.name for field in dataclasses.fields(config) if field.init)
    fields: dict[str, Any] = {key: getattr(config, key, None) for key in keys}
    if isinstance(config, LRGroupConfig) and isinstance(config.settings, Mapping):
        fields |= fields.pop("settings")
    for kind, section in SECTIONS.items():
        if isinstance(config, section.base):
            fields[f"{kind}_type"] = section.type_of(config)
    return fields | _stray_attributes(config)


def _is_dataclass(value: object) -> bool:
    return dataclasses.is_dataclass(value) and not isinstance(value, type)


def _is_model(value: object) -> bool:
    """A pydantic model, which iterates over its fields and its extras."""
    kind = type(value)
    return hasattr(kind, "__iter__") and any(hasattr(kind, n) for n in ("model_dump", "parse_obj"))


def _stray_attributes(config: Any) -> dict[str, Any]:
    """Attributes that are no fields, as after `cfg.optimizer.lr = 0.1`, to refuse as unknown keys.

    A class with the user's own `__post_init__` is exempt, since that may set such attributes.
    """
    is_ours = isinstance(config, Settings)
    if not (is_ours and config.__post_init__.__module__.startswith("optim_factory.")):
        return {}
    known = {*config.__dataclass_fields__, *dir(type(config))}
    return {k: v for k, v in vars(config).items() if k not in known and not k.startswith("_")}


def _node_items(node: Any, raw: Any, is_root: bool) -> Any:
    """The unresolved items `raw` of an OmegaConf node, with nothing evaluated yet.

    A sub-node would lose its root in a merge, and only a node may use the resolvers that the
    program registered. Those interpolations are left for the node itself to evaluate.
    """
    for key in range(len(raw)) if isinstance(raw, list) else raw if isinstance(raw, dict) else ():
        if isinstance(raw[key], dict | list):
            _node_items(node[key], raw[key], is_root)
        elif OmegaConf.is_interpolation(node, key) and not (
            is_root and interpolation.is_allowed(raw[key])
        ):
            raw[key] = Deferred(functools.partial(interpolation.evaluate, node, key))
    return raw
