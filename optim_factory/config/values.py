"""Reads one value as the type that its field declares, however a person spelled it.

dacite alone takes `true` for a number, splits a string into a list of letters and refuses `1e4` for
a count, so every value comes through here first.
"""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import functools
import math
import numbers
import os
import re
import types
import typing
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import PurePath
from typing import Any, Literal, TypeVar

import dacite

from optim_factory.errors import ConfigError, did_you_mean, folded, listed

T = TypeVar("T")

_TRUTH = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_TYPE_KEYS = "optimizer_type", "scheduler_type"
_SYNONYMS = {
    "lr": ("learning_rate",),
    "learning_rate": ("lr",),
    "type": _TYPE_KEYS,
    "name": _TYPE_KEYS,
}
_COMMA_NUMBER = re.compile(r"[-+]?\d[\d.]*,[\d,.]+([eE][-+]?\d+)?")


@contextlib.contextmanager
def under(key: str) -> Iterator[None]:
    """Puts `key` in front of the key path of a `ConfigError` raised inside."""
    try:
        yield
    except ConfigError as error:
        error.key = join(key, error.key)
        raise


def join(parent: str, child: str) -> str:
    """A key path such as `optimizer.lr_groups[0].include` from two parts, either of them empty."""
    return f"{parent}.{child}" if parent and child and child[0] != "[" else parent + child


def field_types(cls: type) -> dict[str, Any]:
    """The declared type of each key of a config class."""
    return _cached_field_types(cls)  # mypy takes a dataclass's class to be unhashable.


@functools.cache
def _cached_field_types(cls: type) -> dict[str, Any]:
    hints: dict[str, Any] = {}
    for base in reversed(cls.__mro__):
        # A class defined in a function may name types that can no longer be looked up.
        with contextlib.suppress(NameError):
            hints |= typing.get_type_hints(base)
    return {f.name: hints.get(f.name, Any) for f in dataclasses.fields(cls) if f.init}


def build(cls: type[T], data: Mapping[Any, Any]) -> T:
    """An instance of the dataclass `cls` from a mapping of its keys."""
    hints = field_types(cls)
    if to_fields := getattr(cls, "fields_from_file", None):
        data = to_fields(data)
    values = {}
    for key, value in data.items():
        if key not in hints:
            raise unknown_key(str(key), value, hints)
        with under(key):
            values[key] = coerce(value, hints[key])
    try:
        return dacite.from_dict(cls, values, dacite.Config(strict=True, check_types=False))
    except dacite.MissingValueError as error:
        raise ConfigError("is required", fix="Add it.", key=error.field_path or "") from None
    except dacite.ForwardReferenceError:
        return cls(**values)


def unknown_key(key: str, value: object, known: Iterable[str]) -> ConfigError:
    names = list(known)
    meant = [name for name in names if name in _SYNONYMS.get(key, ())]
    fix = did_you_mean(meant[0] if meant else key.lower(), names)
    fix = fix or f"The keys here are {', '.join(names)}."
    return ConfigError("unknown key", fix=fix, key=key, value=value)


def coerce(value: Any, hint: Any) -> Any:
    """`value` as the type `hint`. Types that a file cannot spell pass through unchecked."""
    origin, args = typing.get_origin(hint) or hint, typing.get_args(hint)
    if origin in (typing.Union, types.UnionType):
        return _either(value, args)
    if origin in _SCALARS:
        return _SCALARS[origin](value)
    if origin in (list, tuple, Sequence):
        return _sequence(value, origin, args)
    if origin is Literal:
        return choose(value, args)
    if origin in (dict, Mapping):
        return _mapping(value, args[1] if args else Any)
    if origin is not Any and isinstance(origin, type) and not getattr(origin, "_is_protocol", 0):
        return _instance(value, origin)
    return value


def choose(value: Any, choices: Sequence[T]) -> T:
    """The choice that `value` spells, in any letter case."""
    if value in choices:
        return choices[choices.index(value)]
    spelled = {str(choice).lower(): choice for choice in choices}
    word = folded(value)
    if word not in spelled:
        fix = f"{did_you_mean(word, spelled)} Use one of {', '.join(map(str, choices))}."
        raise ConfigError("not a known choice", fix=fix.strip(), value=value)
    return spelled[word]


def is_none(value: object) -> bool:
    return value is None or (isinstance(value, str) and value.strip().lower() in ("none", "null"))


def _either(value: Any, hints: tuple[Any, ...]) -> Any:
    if type(None) in hints and is_none(value) and not (str in hints and value == "none"):
        return None
    if type(value) in hints and type(value) is not float:
        return value
    options = [hint for hint in hints if hint is not type(None)]
    # No error is kept for later: it would hold the callers' frames, and so their models, alive.
    for hint in options if len(options) > 1 else ():
        with contextlib.suppress(ConfigError):
            return coerce(value, hint)
    # A word was more likely meant as one of the choices than as a list or a section.
    is_word = isinstance(value, str) and typing.get_origin(options[0]) is Literal
    return coerce(value, options[0 if is_word else -1])


def _number(value: Any) -> float:
    number = math.nan
    if isinstance(value, str) and _COMMA_NUMBER.fullmatch(value.strip()):
        fix = "Write a decimal point, and nothing or _ between thousands: 0.001, 10_000."
        raise ConfigError("a comma in a number is ambiguous", fix=fix, value=value)
    if isinstance(value, str | numbers.Real) and not isinstance(value, bool):
        with contextlib.suppress(ValueError, OverflowError):
            number = float(value)
    if math.isnan(number):
        raise ConfigError(
            "expected a number", fix="Write a number such as 0.5 or 3e-4.", value=value
        )
    return number


def _count(value: Any) -> int:
    if isinstance(value, str) and re.fullmatch(r"[1-9]\d{0,2}(\.\d{3})+", value):
        fix = "Write it with nothing or _ between thousands: 10_000."
        raise ConfigError("a point before three digits is ambiguous", fix=fix, value=value)
    if isinstance(value, str | numbers.Integral) and not isinstance(value, bool):
        with contextlib.suppress(ValueError):
            return int(value)
    if not (number := _number(value)).is_integer():
        raise ConfigError(
            "expected a whole number", fix="Write an integer such as 100.", value=value
        )
    return int(number)


def _flag(value: Any) -> bool:
    word = folded(value)
    if word not in _TRUTH:
        raise ConfigError("expected true or false", fix="Write one of them.", value=value)
    return _TRUTH[word]


def _text(value: Any) -> str:
    if isinstance(value, enum.Enum):
        value = value.value
    if not isinstance(value, str):
        raise ConfigError("expected text", fix="Write a word, in quotes if need be.", value=value)
    return str(value)


_SCALARS: dict[Any, Callable[[Any], Any]] = {float: _number, int: _count, bool: _flag, str: _text}


def _sequence(value: Any, origin: type, args: tuple[Any, ...]) -> Sequence[Any]:
    items = value
    numeric = bool(args) and args[0] in (int, float)
    if numeric and isinstance(value, str) and re.fullmatch(r"\(.*\)|\[.*\]", value.strip()):
        items = value.strip()[1:-1].strip().removesuffix(",").split(",")
    if not isinstance(items, Sequence) or isinstance(items, str | bytes):
        example = value if isinstance(value, str) else "a, b"
        raise ConfigError("expected a list", fix=f"Use brackets: [{example:.60}].", value=value)
    if origin is not tuple or not args or args[-1] is ...:
        args = (args[0] if args else Any,) * len(items)
    if len(items) != len(args):
        problem = f"expected {len(args)} values, found {len(items)}"
        raise ConfigError(problem, fix="Separate them with commas.", value=value)
    result = []
    for index, (item, hint) in enumerate(zip(items, args, strict=True)):
        with under(f"[{index}]"):
            result.append(coerce(item, hint))
    return tuple(result) if origin is tuple else result


def _mapping(value: Any, hint: Any) -> dict[Any, Any]:
    if not isinstance(value, Mapping):
        raise ConfigError("expected keys and values", fix="Write `key: value`.", value=value)
    result = {}
    for key, item in value.items():
        with under(str(key)):
            result[key] = coerce(item, hint)
    return result


def _instance(value: Any, cls: type) -> Any:
    if isinstance(value, cls):
        return value
    if dataclasses.is_dataclass(cls):
        if not isinstance(value, Mapping):
            fix = f"Write `key: value` under it. Its keys are {listed(field_types(cls))}."
            raise ConfigError("expected keys and values", fix=fix, value=value)
        return build(cls, _mapping(value, Any))
    if issubclass(cls, enum.Enum):
        members = {member.value: member for member in cls} | dict(cls.__members__)
        return members[choose(value, list(members))]
    if issubclass(cls, PurePath) and isinstance(value, str | os.PathLike):
        return cls(value)
    raise ConfigError(
        f"expected a {cls.__name__}",
        fix="A file cannot hold such an object. Pass it from Python.",
        value=value,
    )
