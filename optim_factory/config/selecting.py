"""Finds our settings in a larger file, and cuts one part out of it for `section=`.

A part is ours if it is an optimizer's or a scheduler's settings, or if it holds them under the keys
`optimizer` and `scheduler`. Either may be written for Hydra's `instantiate`.
"""

from __future__ import annotations

import difflib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from optim_factory.config import merging
from optim_factory.config.hyperparams import SECTIONS, TrainHyperParams
from optim_factory.config.ignoring import refuse
from optim_factory.config.interpolation import MAX_CHAIN, linked_path, referred_keys, resolve
from optim_factory.config.merging import ROOT
from optim_factory.config.provenance import Reading, blame
from optim_factory.config.sources import read_object
from optim_factory.config.tree import (
    Deferred,
    Document,
    Interpolation,
    KeyPath,
    children,
    lookup,
    split_key,
)
from optim_factory.config.values import field_types, under
from optim_factory.errors import ConfigError, did_you_mean, listed

_TOP_KEYS = field_types(TrainHyperParams).keys()
_HYDRA_KEYS = frozenset({"_target_", "_partial_", "_recursive_", "_convert_"})
# Other programs' ways to name an optimizer or a scheduler.
_FOREIGN_KEYS = frozenset({"_target_", "_component_", "class_path", "name", "params", "type"})
# What shows that a section such as `critic_optimizer` is ours, where it names no type.
_SURE_KEYS = {
    "optimizer": {"learning_rate"},
    "scheduler": {"num_warmup_steps", "num_training_steps"},
}

CLASS_TARGETS: dict[str | None, Callable[[dict[str, Any]], dict[str, Any]]] = {}
"""For each optimizer class with torch's arguments, what turns those into the config's keys."""


def section_name(path: KeyPath) -> str:
    """The value of `section=` for this part."""
    return ".".join(path) or "."


def find_sections(data: dict[str, Any]) -> list[KeyPath]:
    """Our parts of a file that also holds other things. Empty for any other file."""
    has_target = any(_target(_keys(data, path)) for path in [(), *zip(SECTIONS)])
    if ROOT in data or (_kind(data, ()) and not has_target):
        return []
    found = list(_sections(data, ()))
    is_nested = any(path and path[0] not in SECTIONS for path in found)
    has_others = not all(_spelled_like(key, _TOP_KEYS) for key in data)
    return found if has_target or is_nested or has_others else []


def select(
    documents: list[Document], overrides: Sequence[str], section: str
) -> tuple[list[Document], list[str]]:
    """The sources and the overrides, with the larger files among them replaced by their part.

    Those files are merged first, so that references and overrides reach all of their keys.
    """
    path = split_key(section)
    holders = [each for each in documents if _has(each.data, path)]
    if not holders and path:
        raise _missing(documents, path)
    if not holders:  # The top level of any other source is read as usual.
        return documents, list(overrides)
    known = {key for each in holders for key in each.data}
    is_larger = [_is_larger(each, path, known) for each in documents]
    first, end = is_larger.index(True), len(documents) - is_larger[::-1].index(True)
    for document, fits in zip(documents[first:end], is_larger[first:end], strict=True):
        if not fits:
            problem = f"has no section {section!r}, and stands between two sources that have one"
            raise ConfigError(problem, fix="Put it before or after them.", source=document.place)
    whole, rest = functools.reduce(Document.merged, documents[first:end]), []
    referred = set(_referred(whole))  # An override may replace the only reference to a key.
    for override in overrides:
        key, text = merging.split_override(override)
        with blame(f"override {override!r:.100}"):
            own, place = _addressed(whole.data, split_key(key), path)
        if place is None:
            rest.append(override if own == split_key(key) else f"{'.'.join(own)}={text}")
        else:
            whole = _overridden(whole, f"{'.'.join(place)}={text}")
    return [*documents[:first], _Part(whole, referred).cut(path), *documents[end:]], rest


def _sections(data: dict[str, Any], path: KeyPath) -> Iterator[KeyPath]:
    if _kind(data, path):
        yield path
        return
    keys = _keys(data, path)
    kinds = {key: _kind(data, (*path, key)) for key, value in keys.items() if value}
    # Beside a section such as `lr_scheduler`, the program passes each section by itself.
    named = {key: kind for key, kind in kinds.items() if kind and kind in key}
    own = [kind for kind in SECTIONS if kind in kinds or kind in named.values()]
    is_whole = ROOT in keys or (bool(own) and all(named.get(kind) == kind for kind in own))
    if is_whole or any(_is_misspelt(keys, key, "optimizer") for key in keys):
        yield path
    for key in children(lookup(data, path)):
        if not (is_whole and key in (ROOT, *SECTIONS)):
            yield from _sections(data, (*path, key))


def _kind(data: dict[str, Any], path: KeyPath) -> str | None:
    """Which of our two sections the keys at `path` are, if they are one."""
    keys = _keys(data, path)
    for kind in SECTIONS:
        if _target(keys) == f"build_{kind}":
            return kind if _has(data, (*path, "cfg")) else None
        if kind == "optimizer" and _target(keys) in CLASS_TARGETS:
            return kind
        if _type_of_class(kind, keys) or (f"{kind}_type" in keys and "_target_" not in keys):
            return kind
    name = path[-1] if path and keys and _FOREIGN_KEYS.isdisjoint(keys) else ""
    kinds = (
        kind for kind, sure in _SURE_KEYS.items() if kind in name and not sure.isdisjoint(keys)
    )
    return name if name in SECTIONS else next(kinds, None)


def _target(keys: dict[str, Any]) -> str | None:
    """The name that Hydra's `_target_` takes from our package, if it takes one."""
    target = str(keys.get("_target_"))
    return target.rpartition(".")[2] if target.startswith("optim_factory.") else None


def _type_of_class(kind: str, keys: dict[str, Any]) -> str | None:
    classes = SECTIONS[kind].registry.classes.items()
    return next((name for name, cls in classes if cls.__name__ == _target(keys)), None)


def _followed(data: dict[str, Any], path: KeyPath) -> KeyPath:
    """Where the keys of `path` are written, past references such as `critic: ${actor}`."""
    place: KeyPath = ()
    for key in path:
        place += (key,)
        for _ in range(MAX_CHAIN):
            linked = linked_path(lookup(data, place), place)
            if linked is None or lookup(data, linked) is None:
                break
            place = linked
    return place


def _keys(data: dict[str, Any], path: KeyPath) -> dict[str, Any]:
    return children(lookup(data, _followed(data, path)))


def _has(data: dict[str, Any], path: KeyPath) -> bool:
    if not path:
        has_ours = any(_kind(data, (kind,)) for kind in SECTIONS) or _target(data)
        return ROOT not in data and bool(has_ours)
    return isinstance(lookup(data, _followed(data, path)), dict)


def _is_larger(document: Document, path: KeyPath, known: set[str]) -> bool:
    """Whether a source is a file of several parts, and not a config to merge with the section."""
    if _has(document.data, path):
        return True
    if document.from_command_line or merging.is_plain(document):
        return False
    sections = find_sections(document.data)
    strangers = [section_name(each) for each in sections if each and each[0] not in known]
    if _spelled_like(section_name(path), strangers):
        raise _missing([document], path)
    return bool(sections) or document.data.keys() <= known


def _spelled_like(word: str, candidates: Iterable[str]) -> bool:
    return bool(difflib.get_close_matches(word, list(candidates), cutoff=0.8))


def _is_misspelt(keys: dict[str, Any], key: str, kind: str) -> bool:
    inner = keys[key].keys() if isinstance(keys[key], dict) else ()
    is_ours = inner and _FOREIGN_KEYS.isdisjoint(inner)
    return bool(is_ours) and kind not in key and _spelled_like(key, [kind])


def _missing(documents: list[Document], path: KeyPath) -> ConfigError:
    larger = [each for each in documents if not merging.is_plain(each)]
    names = [section_name(found) for each in larger for found in _sections(each.data, ())]
    names = names or [key for each in larger for key in each.data if _has(each.data, (key,))]
    there = f"The sections are {listed(map(repr, dict.fromkeys(names)), 20)}."
    return ConfigError(
        f"there is no section {section_name(path)!r}",
        fix=f"{did_you_mean(section_name(path), names)} {there}".lstrip()
        if names
        else "There are no sections, so leave `section` out.",
        source=", ".join(each.place for each in documents),
    )


def _addressed(
    data: dict[str, Any], key: KeyPath, section: KeyPath
) -> tuple[KeyPath, KeyPath | None]:
    """An override's key as the section knows it, and its place in the file if it is to go there.

    It goes into the file where it can, so that references to the key follow it.
    """
    inside = key[len(section) :] if key[: len(section)] == section else ()
    own = inside if inside and inside[0] in _TOP_KEYS else key
    if section and inside and not (inside[0] in _keys(data, section) or _kind(data, section)):
        return inside, None  # In the file, a misspelt key would be passed over.
    if not own or own[0] not in _TOP_KEYS:
        if key and key[0] not in data and _spelled_like(key[0], data):
            fix = did_you_mean(key[0], data)
            raise ConfigError("unknown key", fix=fix, key=key[0])
        return own, key if key and key[0] in data else None
    parent = lookup(data, section + own[:-1])
    is_builder = (_target(children(parent)) or "").startswith("build_")
    is_there = isinstance(parent, dict) and not (is_builder or _kind(data, section))
    return own, section + own if is_there else None


def _overridden(whole: Document, override: str) -> Document:
    layer = merging.apply_override(whole.nested(ROOT), override)
    classes = {path[1:]: cls for path, cls in layer.classes.items()}
    return Document(layer.data[ROOT], merging.own_origins(layer), classes)


def _referred(whole: Document) -> Iterator[KeyPath]:
    """The keys that a reference or a YAML alias names."""
    for place, origin in whole.origins.items():
        yield from (*referred_keys(lookup(whole.data, place), place), *origin.anchors)


class _Part:
    """Copies a part of a file, with its origins. Its references stay bound to the whole file."""

    def __init__(self, whole: Document, referred: set[KeyPath]) -> None:
        self._whole, self._data, self._part = whole, whole.data, Document()
        self._referred = referred.union(_referred(whole))

    def cut(self, path: KeyPath) -> Document:
        inner = (*path, ROOT) if _has(self._data, (*path, ROOT)) else path
        place, passed_over = _followed(self._data, inner), []
        keys = lookup(self._data, place)
        if kind := _kind(self._data, inner):
            data = {kind: self._settings(inner, kind)}
        elif inner == path and any(_kind(self._data, (*path, kind)) for kind in SECTIONS):
            others = (key for key in keys if key not in {*_TOP_KEYS, *_HYDRA_KEYS})
            passed_over = [key for key in others if (*place, key) not in self._referred]
            self._refuse_slips(place, passed_over)
            own = (key for key in _TOP_KEYS if keys.get(key) is not None)
            data = {key: self._settings((*path, key), key) for key in own}
        else:  # All of its keys count, and they may be another framework's.
            data = self._copy(place, ())
        name = f"{self._whole.place}, section {section_name(path)!r}"
        reading = Reading(name, tuple(passed_over)) if passed_over else None
        self._part.origins[()] = self._whole.origins[()]._replace(place=name, reading=reading)
        self._part.data = data
        return self._part

    def _settings(self, path: KeyPath, key: str) -> Any:
        """The value of the config's top-level `key`, which is written at `path`."""
        if key == "optimizer" and _target(_keys(self._data, path)) in CLASS_TARGETS:
            return self._of_class(_followed(self._data, path))
        if _target(_keys(self._data, path)) == f"build_{key}":
            path += ("cfg",)
            if not _keys(self._data, path).keys().isdisjoint(SECTIONS):  # It is a whole config.
                path += (key,)
        value = self._copy(_followed(self._data, path), (key,))
        if key in SECTIONS and (name := _type_of_class(key, _keys(self._data, path))):
            value.setdefault(f"{key}_type", name)
            self._part.origins.setdefault((key, f"{key}_type"), self._part.origins[key,])
        return value

    def _of_class(self, path: KeyPath) -> dict[str, Any]:
        """The optimizer's section for a `_target_` such as `optim_factory.AdamW`."""
        keys, origins = lookup(self._data, path), self._whole.origins
        names = (name for name in keys if name not in {*_HYDRA_KEYS, "params"})
        with blame(origins):
            arguments = {name: resolve(self._data, (*path, name)) for name in names}
            with under(".".join(path)):
                translated = CLASS_TARGETS[_target(keys)](arguments)
        section = read_object(translated, origins.get(path, origins[()]).place)
        for key, origin in section.origins.items():
            self._part.origins[("optimizer", *key)] = origins.get((*path, *key), origin)
        return section.data

    def _copy(self, path: KeyPath, to: KeyPath) -> Any:
        value, whole = lookup(self._data, path), self._whole
        self._part.origins[to] = whole.origins.get(path) or whole.origins[()]
        if path in whole.classes:
            self._part.classes[to] = whole.classes[path]
        if isinstance(value, Interpolation):
            return Deferred(functools.partial(resolve, self._data, path))
        if not isinstance(value, dict | list):
            return value
        keys = children(value)
        unread = _HYDRA_KEYS if _target(keys) else ()
        items = {key: self._copy((*path, key), (*to, key)) for key in keys if key not in unread}
        return items if isinstance(value, dict) else list(items.values())

    def _refuse_slips(self, path: KeyPath, others: list[str]) -> None:
        """Refuses a key beside `optimizer` and `scheduler` that is surely meant for one of them."""
        keys, origins = lookup(self._data, path), self._whole.origins
        for key in others:
            meant = "learning_rate" if key == "lr" else key
            for kind, section in SECTIONS.items():
                stands_in = kind not in keys and _kind(self._data, (*path, key)) == kind
                if stands_in or _is_misspelt(keys, key, kind):
                    fix = f"Rename it to {kind}, or read it with a `section` of its own."
                elif "_" in meant and meant in section.known_keys() and keys[key] is not None:
                    fix = f"Move it to {kind}.{meant}."
                else:
                    continue
                place = origins.get((*path, key), origins[()]).place
                refuse(key, ConfigError("is not read here", fix=fix, key=key, source=place))
