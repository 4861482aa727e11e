"""Makes a subclass of a config class mean what it says, where a plain dataclass would not."""

from __future__ import annotations

import dataclasses
import inspect
import re
from dataclasses import MISSING, Field
from typing import Any

from optim_factory.config.values import coerce, field_types
from optim_factory.errors import ConfigError


def ensure_dataclass(cls: type[Any]) -> None:
    """Without @dataclass of its own, a subclass's new keys and defaults would be ignored.

    This waits for the first use, because a class cannot take the decorator twice.
    """
    if not _is_decorated(cls) and inspect.get_annotations(cls):
        dataclasses.dataclass(cls)


def prepare_fields(cls: type[Any]) -> None:
    """Adjusts the body of a new subclass before @dataclass reads it."""
    inherited: dict[str, Field[Any]] = {}
    for base in filter(dataclasses.is_dataclass, reversed(cls.__bases__)):
        ensure_dataclass(base)
        inherited |= {field.name: field for field in dataclasses.fields(base)}
    if not inherited or _is_decorated(cls):  # `slots=True` builds the class a second time.
        return
    hints = inspect.get_annotations(cls)
    for name in (inherited.keys() & vars(cls)) - hints.keys():
        raise TypeError(
            f"{cls.__name__}.{name} has no annotation, so its value would be ignored. "
            f"Write `{name}: {inherited[name].type} = ...`."
        )
    for name, hint in hints.items():
        if not re.search("ClassVar|KW_ONLY", str(hint)):
            setattr(cls, name, _field(getattr(cls, name, MISSING), inherited.get(name)))
            if name in inherited and inherited[name].kw_only:
                _refuse_other_meaning(cls, name, getattr(cls, name).default)


def _refuse_other_meaning(cls: type[Any], name: str, default: object) -> None:
    """The library reads its own keys, so a subclass cannot reuse one's name for another type."""
    ours = (base for base in cls.__mro__[1:] if base.__module__.startswith("optim_factory."))
    owner = next((base for base in ours if name in inspect.get_annotations(base)), None)
    if owner is None or default is MISSING:
        return
    try:
        coerce(default, field_types(owner)[name])
    except ConfigError:
        raise TypeError(
            f"{name} is a key of {owner.__name__}, and {default!r} cannot be its default. "
            f"Give the key of {cls.__name__} another name."
        ) from None


def _field(declared: Any, overridden: Field[Any] | None) -> Field[Any]:
    field: Any = declared if isinstance(declared, Field) else dataclasses.field(default=declared)
    if overridden and not field.metadata:
        field.metadata = overridden.metadata  # A new default keeps the key's limits.
    if field.default is MISSING and field.default_factory is MISSING:
        field.kw_only = True  # Else a required key could not follow the base's defaults.
    if overridden and overridden.kw_only:
        field.kw_only = True
    return field  # type: ignore[no-any-return]


def _is_decorated(cls: type[Any]) -> bool:
    return "__dataclass_fields__" in vars(cls)
