"""Lays one source, or one override, over those before it.

A layer is a source with our keys under `hyperparams`. Its other keys stay, for use in `${...}`.
"""

from __future__ import annotations

from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from optim_factory.config import files
from optim_factory.config.hyperparams import SECTIONS, TrainHyperParams
from optim_factory.config.interpolation import resolve
from optim_factory.config.provenance import blame
from optim_factory.config.scheduler import SPELLINGS
from optim_factory.config.settings import default_of
from optim_factory.config.sources import plain, read_object
from optim_factory.config.tree import (
    Deferred,
    Document,
    Interpolation,
    KeyPath,
    Origin,
    Origins,
    SizeGuard,
    as_node,
    children,
    from_node,
    lookup,
    next_layer,
    split_key,
)
from optim_factory.config.values import field_types
from optim_factory.errors import ConfigError

ROOT = "hyperparams"


def is_plain(document: Document) -> bool:
    """Whether a source holds only keys of ours, so that it cannot be another framework's."""
    data, whole = document.data, document.whole or document.data
    if document.from_command_line or any(at.is_wall_x for at in document.origins.values()):
        return False
    if ROOT in whole and len(whole) > 1:
        return False
    if ROOT in data:
        return len(data) == 1
    if () in document.classes:
        return True
    if kind := lone_section(document):
        return data.keys() <= SECTIONS[kind].known_keys()
    return data.keys() <= field_types(TrainHyperParams).keys() and all(
        children(data.get(kind)).keys() <= section.known_keys()
        for kind, section in SECTIONS.items()
    )


def lone_section(document: Document) -> str | None:
    """ "optimizer" or "scheduler", for a source that is only that section."""
    return next((kind for kind in SECTIONS if f"{kind}_type" in document.data), None)


def as_layer(document: Document) -> Document:
    """Moves a source's keys under `hyperparams`, and marks each section that lists every key."""
    if ROOT not in document.data:
        kind = lone_section(document)
        document = document.nested(ROOT, kind) if kind else document.nested(ROOT)
    origins = document.origins
    for kind, section in SECTIONS.items():
        paths = ((ROOT, kind, key) for key in children(lookup(document.data, (ROOT, kind))))
        own = {path: at for path in paths if (at := origins.get(path)) and not at.is_default}
        is_complete = section.first_keys() <= {path[-1] for path in own}
        if is_complete and not any(at.is_written_out for at in own.values()):
            origins |= {path: at._replace(is_written_out=True) for path, at in own.items()}
    return document


def without_defaults(document: Document) -> Document:
    """Removes the defaults of the config objects in a source, which would hide earlier sources."""
    for path in document.classes:
        keys = children(lookup(document.data, path))
        for key in [key for key in keys if document.origins[(*path, key)].is_default]:
            del keys[key], document.origins[(*path, key)]
    return document


def drop_replaced_spellings(merged: Document, base: Document) -> None:
    """Removes each scheduler key of `base` whose other spelling a later source has set."""
    keys, last = children(lookup(merged.data, (ROOT, "scheduler"))), next_layer(base.origins)
    for pair in (pair for pair in SPELLINGS if keys.keys() >= set(pair)):
        from_base = [key for key in pair if merged.origins[ROOT, "scheduler", key].layer <= last]
        if len(from_base) == 1:
            del keys[from_base[0]]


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
        with blame(own_origins(document)):
            parent[path[-1]] = plain(resolve_own(context, path))


def split_override(override: object) -> tuple[str, str]:
    """The key and the value's text in `key=value`, or in Hydra's `+key=value`."""
    key, _, text = str(override).partition("=")
    return key.strip().lstrip("+"), text


def apply_override(merged: Document, override: object) -> Document:
    origin = Origin(f"override {override!r:.100}", is_override=True)
    key, text = split_override(override)
    path = (ROOT, *split_key(key))
    with blame(origin.place):
        if not isinstance(override, str) or len(path) == 1 or not text.strip():
            fix = "Write key.path=value, such as optimizer.learning_rate=3e-4."
            raise ConfigError("not an assignment", fix=fix)
        SizeGuard().count(1, len(path))
        value = files.parse(text, origin.place, numbered=False)[0]
        for length in range(1, len(path)):
            _expand(merged, path[:length], merged.data)
        _write_out_default(merged, path)
        assignment = read_object({path[-1]: value}, origin.place).nested(*path[:-1])
        assignment.origins = {
            key: origin
            for key in assignment.origins
            if key[: len(path)] == path or key not in merged.origins
        } | {(): merged.origins[()]}
        if len(path) > 3 and merged.origins.get(setting := path[:3], origin).is_default:
            assignment.origins[setting] = origin  # Changing one item states the whole setting.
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
    """Fills in a key's default list, so that an override such as `optimizer.betas.0` finds it."""
    if len(path) != 4 or path[1] not in SECTIONS or not path[3].isdecimal():
        return
    kind, key = path[1:3]
    keys, section = lookup(merged.data, path[:2]) or {}, SECTIONS[kind]
    if not isinstance(keys, dict) or not isinstance(merged.data[ROOT], dict) or key in keys:
        return
    name = getattr(section.base, f"{kind}_type")
    if f"{kind}_type" in keys:
        name = resolve_own(merged.data, (ROOT, kind, f"{kind}_type"))
    cls = section.config_class(section.registry.spelling(str(name).strip()))
    field = cls.__dataclass_fields__.get(key)
    if field and isinstance(default := default_of(field), list | tuple):
        merged.data[ROOT][kind] = keys | {key: plain(default)}
        merged.origins[path[:3]] = Origin(merged.place, is_default=True)


def resolve_own(data: dict[str, Any], path: KeyPath) -> Any:
    """The value at `path` in a layer. `${...}` may name our keys with or without `hyperparams.`."""
    own = data[ROOT]
    return resolve((own if isinstance(own, dict) else {}) | data, path, hide=1)


def own_origins(document: Document) -> Origins:
    """The origins of a layer's keys under `hyperparams`, by their paths from there."""
    own = {key[1:]: at for key, at in document.origins.items() if key[:1] == (ROOT,)}
    return {(): document.origins[()]} | own
