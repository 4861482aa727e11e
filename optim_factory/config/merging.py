"""Lays one source, or one override, over those before it."""

from __future__ import annotations

from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from optim_factory.config import files
from optim_factory.config.hyperparams import SECTIONS
from optim_factory.config.interpolation import resolve
from optim_factory.config.provenance import blame_origins
from optim_factory.config.settings import default_of
from optim_factory.config.sources import plain, read_source
from optim_factory.config.tree import (
    Deferred,
    Document,
    Interpolation,
    KeyPath,
    Origin,
    Origins,
    SizeGuard,
    as_node,
    from_node,
    lookup,
    next_layer,
    split_key,
)
from optim_factory.errors import ConfigError

ROOT = "hyperparams"


def merge(merged: Document, layer: Document) -> Document:
    for path in [(ROOT,), *((ROOT, kind) for kind in SECTIONS)]:
        parent = lookup(layer.data, path[:-1])
        if isinstance(parent, dict) and parent.get(path[-1], ...) is None:
            del parent[path[-1]]  # A heading with nothing under it must not wipe earlier sources.
        for side, other in ((merged, layer), (layer, merged)):
            if isinstance(section := lookup(other.data, path), dict) and section:
                _expand(side, path, merged.data | layer.data | side.data)
    return merged.merged(layer)


def _expand(document: Document, path: KeyPath, context: dict[str, Any]) -> None:
    """Resolves a section given as `${preset}`, so that other keys can merge into it."""
    parent = lookup(document.data, path[:-1])
    if isinstance(lookup(document.data, path), Interpolation | Deferred):
        with blame_origins(own_origins(document)):
            parent[path[-1]] = plain(resolve(scope_of(context), path, hide=1))


def apply_override(merged: Document, override: object) -> Document:
    origin = Origin(f"override {override!r:.100}", is_override=True)
    key, equals, text = str(override).partition("=")
    path = (ROOT, *split_key(key.strip().lstrip("+")))
    with blame_origins({(): origin}):
        if not isinstance(override, str) or not equals or len(path) == 1 or not text.strip():
            fix = "Write key.path=value, such as optimizer.learning_rate=3e-4."
            raise ConfigError("not an assignment", fix=fix)
        SizeGuard().count(1, len(path))
        value = files.parse(text, origin.place, numbered=False)[0]
        for length in range(1, len(path)):
            _expand(merged, path[:length], merged.data)
        _write_out_default(merged, path)
        assignment = read_source(Document({path[-1]: value}, {(): origin}).nested(*path[:-1]).data)
        assignment.origins = {
            key: origin
            for key in assignment.origins
            if key[: len(path)] == path or key not in merged.origins
        } | {(): merged.origins[()]}
        if len(path) > 3 and merged.origins.get(setting := path[:3], origin).is_default:
            assignment.origins[setting] = origin  # With one item changed, it is a default no more.
        if not any(isinstance(lookup(merged.data, path[:n]), list) for n in range(len(path))):
            return merge(merged, assignment)
        node = as_node({ROOT: merged.data[ROOT]})
        try:
            OmegaConf.update(node, ".".join(path), lookup(assignment.data, path))
        except (OmegaConfBaseException, TypeError, ValueError, IndexError):
            fix = "Address an item that exists, such as lr_groups[0].lr, or assign the whole list."
            raise ConfigError("no such list item", fix=fix, key=key, value=value) from None
    latest = origin._replace(layer=next_layer(merged.origins))
    origins = merged.origins | {key: latest for key in assignment.origins if key}
    return Document(merged.data | from_node(node), origins, merged.classes)


def _write_out_default(merged: Document, path: KeyPath) -> None:
    """Gives an override of one item, such as `optimizer.betas.0`, a list to change."""
    if len(path) != 4 or path[1] not in SECTIONS or not path[3].isdecimal():
        return
    kind, key = path[1:3]
    keys, section = lookup(merged.data, path[:2]) or {}, SECTIONS[kind]
    if not isinstance(keys, dict) or not isinstance(merged.data[ROOT], dict):
        return
    if key not in keys:
        name = keys.get(f"{kind}_type", getattr(section.base, f"{kind}_type"))
        if isinstance(name, Interpolation | Deferred):
            name = resolve(scope_of(merged.data), (ROOT, kind, f"{kind}_type"), hide=1)
        cls = section.config_class(section.registry.spelling(str(name).strip()))
        field = cls.__dataclass_fields__.get(key)
        if field and isinstance(default := default_of(field), list | tuple):
            merged.data[ROOT][kind] = keys | {key: plain(default)}
            merged.origins[path[:3]] = Origin(merged.origins[()].place, is_default=True)


def given_later(documents: list[Document], overrides: list[str], path: KeyPath) -> Any:
    """The last value that these sources and overrides have for one of our keys, or None."""
    values = [lookup(each.data.get(ROOT, each.data), path) for each in documents]
    for key, _, text in (str(override).partition("=") for override in overrides):
        if path[: len(start := split_key(key.strip().lstrip("+")))] == start:
            value = files.parse(text, f"override {key!r:.100}", numbered=False)[0]
            values.append(lookup(value, path[len(start) :]))
    return next((value for value in reversed(values) if value is not None), None)


def scope_of(data: dict[str, Any]) -> dict[str, Any]:
    """What `${...}` sees: the sources' top level, and our keys with or without `hyperparams.`."""
    own = data[ROOT]
    return (own if isinstance(own, dict) else {}) | data


def own_origins(document: Document) -> Origins:
    own = {key[1:]: at for key, at in document.origins.items() if key[:1] == (ROOT,)}
    return {(): document.origins[()]} | own
