"""The registered types and their keys, read from the config dataclasses."""

from __future__ import annotations

import dataclasses
import inspect
import types
import typing
from collections.abc import Iterator, Sequence
from typing import Any

from optim_factory.config import TrainHyperParams
from optim_factory.config.hyperparams import SECTIONS
from optim_factory.config.settings import default_of
from optim_factory.config.values import field_types

UNIONS = (typing.Union, types.UnionType)
LISTS = (list, tuple, Sequence)


@dataclasses.dataclass(frozen=True)
class Key:
    name: str
    hint: Any
    default: Any
    """`dataclasses.MISSING` where the key is required."""
    description: str
    limits: dict[str, Any]
    home: type = dataclasses.field(compare=False)
    """The class that declares it."""

    @property
    def required(self) -> bool:
        return self.default is dataclasses.MISSING


@dataclasses.dataclass(frozen=True)
class Entry:
    """A config class, under every name that selects it."""

    kind: str
    names: list[str]
    cls: type[Any]

    @property
    def description(self) -> str:
        return describe(self.cls)

    @property
    def keys(self) -> list[Key]:
        return [key for key in keys_of(self.cls) if key.name != f"{self.kind}_type"]

    @property
    def own_keys(self) -> list[Key]:
        """Those that not every type of this kind has."""
        shared = keys_of(SECTIONS[self.kind].base)
        return [key for key in self.keys if key not in shared]


def entries(kind: str) -> list[Entry]:
    """The optimizers or the schedules, by their first names."""
    registry = SECTIONS[kind].registry
    registry.names()  # Loads the plug-ins.
    names: dict[type, list[str]] = {}
    for name in registry.classes:
        names.setdefault(SECTIONS[kind].config_class(name), []).append(name)
    found = (Entry(kind, aliases, cls) for cls, aliases in names.items())
    return sorted(found, key=lambda entry: entry.names[0])


def keys_of(cls: type) -> list[Key]:
    hints = field_types(cls)
    return [_key(cls, field, hints[field.name]) for field in dataclasses.fields(cls) if field.init]


def top_level_keys() -> list[Key]:
    return [key for key in keys_of(TrainHyperParams) if key.name not in SECTIONS]


def describe(cls: type) -> str:
    """The docstring's first paragraph, on one line."""
    doc = inspect.cleandoc(cls.__doc__ or "")
    is_generated = doc.startswith(f"{cls.__name__}(")
    return "" if is_generated else " ".join(doc.partition("\n\n")[0].split())


def nested_classes(hint: Any) -> Iterator[type]:
    """The dataclasses that a type holds, such as the items of a list."""
    if isinstance(hint, type) and dataclasses.is_dataclass(hint):
        yield hint
    for argument in typing.get_args(hint):
        yield from nested_classes(argument)


def _key(cls: type, field: dataclasses.Field[Any], hint: Any) -> Key:
    limits = dict(field.metadata)
    description = limits.pop("doc", "")
    fields = {base: getattr(base, "__dataclass_fields__", {}) for base in reversed(cls.__mro__)}
    home = next(base for base, own in fields.items() if own.get(field.name) is field)
    return Key(field.name, hint, default_of(field), description, limits, home)
