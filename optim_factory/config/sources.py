"""Turns a config file or object into a `Document`."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import enum
import functools
import os
import types
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, ListConfig, OmegaConf

from optim_factory import _compat
from optim_factory.config import composing, files, interpolation
from optim_factory.config.groups import LRGroupConfig
from optim_factory.config.hyperparams import SECTIONS, TrainHyperParams
from optim_factory.config.optimizer import OptimizerConfig
from optim_factory.config.provenance import blame_origins, origins_of
from optim_factory.config.scheduler import SchedulerConfig
from optim_factory.config.settings import Settings
from optim_factory.config.tree import (
    CHARACTERS_PER_VALUE,
    Deferred,
    Document,
    Interpolation,
    KeyPath,
    Origin,
    SizeGuard,
    children,
    from_node,
    literal,
)
from optim_factory.errors import ConfigError


def read_source(source: object) -> Document:
    """A YAML or JSON file, a mapping, an OmegaConf node, a dataclass or a namespace."""
    if isinstance(source, str | os.PathLike):
        return read_file(Path(source))
    name = type(source).__name__
    is_namespace = isinstance(source, argparse.Namespace | types.SimpleNamespace)
    if not (
        is_namespace or isinstance(source, Mapping) or _is_model(source) or _is_dataclass(source)
    ):
        fix = (
            "Pass a path, a dict, a DictConfig, a dataclass instance, a namespace or an argv list."
        )
        raise ConfigError("not a config", fix=fix, value=source, source=name)
    document = read_object(source, name, from_command_line=is_namespace)
    if isinstance(source, DictConfig):
        document.whole = children(from_node(_compat.root_of(source)))
    return document


def read_file(path: Path, text: str | None = None) -> Document:
    """A YAML or JSON file, with the files that its Hydra `defaults:` list names.

    `text` is the file's content, where the caller already has it.
    """
    document, _ = _read_own_keys(path, text)
    if not document.data:
        fix = "Write settings in it, or leave it out."
        raise ConfigError("the file is empty", fix=fix, source=str(path))
    with blame_origins({(): Origin(str(path))}):
        return composing.Composer(path, _read_own_keys).composed(document)


def read_object(source: Any, name: str, *, from_command_line: bool = False) -> Document:
    """A copy of an object as plain data, whose keys have the origin `name`."""
    copier = _Copier(name)
    with blame_origins({(): Origin(name)}):
        data = copier.copy(source, (), interpolate=not from_command_line)
        if not isinstance(data, dict):
            raise ConfigError("expected keys and values", fix="Pass a section.", value=data)
    return Document(data, copier.origins, copier.classes, from_command_line)


def plain(value: Any) -> Any:
    """A copy made of dicts, lists and leaves, within the size limits."""
    return _Copier("").copy(value, (), interpolate=True)


def _read_own_keys(path: Path, text: str | None = None) -> tuple[Document, str | None]:
    """One file's own keys with their lines, and the Hydra package that it declares."""
    with blame_origins({(): Origin(str(path))}):
        text = files.read_text(path) if text is None else text
        data, layout = files.parse_file(path, text)
        if not isinstance(data, dict | None):
            fix = "Write `key: value` lines."
            raise ConfigError("expected keys and values", fix=fix, value=data)
    document = read_object(data or {}, str(path))
    for key in document.origins:
        line = layout.lines.get(key)  # A key that came through an alias takes the alias's line.
        place = f"{path}, line {line}" if line else document.origins[key[:-1]].place
        document.origins[key] = Origin(place, anchors=tuple(layout.anchors.get(key, ())))
    return document, composing.declared_package(text)


class _Copier:
    """Copies an object into dicts, lists and leaves, and records where each key came from."""

    def __init__(self, name: str) -> None:
        self.origins: dict[KeyPath, Origin] = {}
        self.classes: dict[KeyPath, type] = {}
        self._origin = Origin(name)
        self._guard = SizeGuard()

    def copy(self, value: Any, path: KeyPath, *, interpolate: bool) -> Any:
        size = 1 + len(value) // CHARACTERS_PER_VALUE if isinstance(value, str) else 1
        self._guard.count(size, len(path))
        self.origins[path] = self._origin
        if isinstance(value, enum.Enum):
            value = value.value
        if isinstance(value, os.PathLike):
            value = os.fspath(value)
        if isinstance(value, str) and "${" in value:
            return Interpolation(value if interpolate else literal(value))
        if isinstance(value, DictConfig | ListConfig):
            is_root = not path and _compat.root_of(value) is value
            with self._marking(is_composed=True):
                items = _node_items(value, from_node(value), is_root)
                return self.copy(items, path, interpolate=True)
        if isinstance(value, Mapping):
            return {
                str(key): self.copy(item, (*path, str(key)), interpolate=interpolate)
                for key, item in value.items()
            }
        if isinstance(value, list | tuple):
            return [
                self.copy(item, (*path, str(index)), interpolate=interpolate)
                for index, item in enumerate(value)
            ]
        if _is_dataclass(value):
            packages = {cls.__module__.partition(".")[0] for cls in type(value).__mro__}
            with self._marking(is_declared=True, is_wall_x="wall_x" in packages):
                return self._copy_dataclass(value, path)
        if isinstance(value, argparse.Namespace | types.SimpleNamespace) and not path:
            with self._marking(is_declared=isinstance(value, argparse.Namespace)):
                return self.copy(vars(value), path, interpolate=False)
        if _is_model(value):
            with self._marking(is_declared=True):
                return self.copy(dict(iter(value)), path, interpolate=False)
        return value

    @contextlib.contextmanager
    def _marking(self, **marks: Any) -> Iterator[None]:
        outside, self._origin = self._origin, self._origin._replace(**marks)
        yield
        self._origin = outside

    def _copy_dataclass(self, config: Any, path: KeyPath) -> Any:
        keys = (field.name for field in dataclasses.fields(config) if field.init)
        fields = {key: getattr(config, key, None) for key in keys}
        if isinstance(config, LRGroupConfig) and isinstance(config.settings, Mapping):
            del fields["settings"]
            fields |= config.settings
        data = self.copy(fields | _stray_attributes(config), path, interpolate=False)
        if isinstance(config, TrainHyperParams | OptimizerConfig | SchedulerConfig):
            self.classes[path] = type(config)
            known = {path + key: origin for key, origin in origins_of(config).items()}
            for key in [key for key in self.origins if key[: len(path)] == path]:
                origin = known.get(key) or self.origins[key[:-1]]
                if key[:-1] in self.classes and key[:-1] != path:
                    # A nested config object knows best which of its own keys are defaults.
                    origin = origin._replace(is_default=self.origins[key].is_default)
                self.origins[key] = origin
        for kind, section in SECTIONS.items():
            if isinstance(config, section.base):
                data[f"{kind}_type"] = section.type_of(config)
        return data


def _is_dataclass(value: object) -> bool:
    return dataclasses.is_dataclass(value) and not isinstance(value, type)


def _is_model(value: object) -> bool:
    """A pydantic model, which iterates over its fields and its extras."""
    kind = type(value)
    return hasattr(kind, "__iter__") and any(hasattr(kind, n) for n in ("model_dump", "parse_obj"))


def _stray_attributes(config: object) -> dict[str, Any]:
    """Attributes that are no fields, as after `cfg.optimizer.lr = 0.1`, to refuse as unknown keys.

    A class with the user's own `__post_init__` is exempt, since that may set such attributes.
    """
    if not isinstance(config, Settings):
        return {}
    if not config.__post_init__.__module__.startswith("optim_factory."):
        return {}
    keys = {field.name for field in dataclasses.fields(config)}
    return {
        name: value
        for name, value in vars(config).items()
        if name not in keys and not name.startswith("_") and not hasattr(type(config), name)
    }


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
