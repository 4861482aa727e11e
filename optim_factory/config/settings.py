"""Dataclass fields that carry their documentation and limits, and the class that checks them."""

from __future__ import annotations

import dataclasses
import math
import operator
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from optim_factory.call_stack import replaced_object
from optim_factory.config.subclassing import ensure_dataclass, prepare_fields
from optim_factory.config.values import choose, coerce, field_types, under
from optim_factory.errors import ConfigError
from optim_factory.registry import Registry

_BOUNDS = {
    "ge": (operator.ge, "at least"),
    "gt": (operator.gt, "above"),
    "le": (operator.le, "at most"),
    "lt": (operator.lt, "below"),
}


def setting(
    default: Any,
    doc: str,
    *,
    ge: float | None = None,
    gt: float | None = None,
    le: float | None = None,
    lt: float | None = None,
    choices: Sequence[str] | None = None,
    regex: bool = False,
) -> Any:
    """A field of a config class, with its documentation and its limits.

    Args:
        default: The key's default. `dataclasses.MISSING` makes the key required; a list or a dict
            is copied for each instance.
        doc: One sentence, shown by `optim-factory list` and in the editor schema.
        ge: The value, or each item of a list, must be at least this.
        gt: Likewise, above this.
        le: Likewise, at most this.
        lt: Likewise, below this.
        choices: The words that it takes, in any letter case.
        regex: Whether it must be a valid regular expression.
    """
    limits = {"ge": ge, "gt": gt, "le": le, "lt": lt, "choices": choices, "regex": regex or None}
    metadata = {"doc": doc} | {name: limit for name, limit in limits.items() if limit is not None}
    if isinstance(default, list | dict):
        return dataclasses.field(default_factory=default.copy, metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)


def default_of(field: dataclasses.Field[Any]) -> Any:
    return (
        field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
    )


@dataclasses.dataclass
class Settings:
    """Checks every field on construction. A subclass adds checks in `__post_init__`."""

    # The record of which keys were stated is in slots, so that `vars()` has only the keys.
    __slots__ = ("__dict__", "__weakref__", "_derived", "_given", "_provenance")
    _type_keys: ClassVar[tuple[str, ...]] = ()
    if TYPE_CHECKING:
        _provenance: tuple[Any, dict[str, str]] = dataclasses.field(init=False)
        _given: frozenset[str] = dataclasses.field(init=False)
        _derived: frozenset[str] = dataclasses.field(init=False)
    else:

        def __setattr__(self, name: str, value: Any) -> None:
            if name in vars(self):  # The first assignment is that of `__init__`.
                object.__setattr__(self, "_given", self._given | {name})
            object.__setattr__(self, name, value)

        def __getattr__(self, name: str) -> Any:
            """A config that an older release pickled lacks the newer keys."""
            field = type(self).__dataclass_fields__.get(name)
            if field is None or field.default_factory is dataclasses.MISSING:
                raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
            return vars(self).setdefault(name, field.default_factory())

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        prepare_fields(cls)

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        ensure_dataclass(cls)
        self = super().__new__(cls)
        self._given, self._derived = frozenset(cls._type_keys), frozenset()
        self._provenance = ({}, {})
        if not (args or kwargs):  # As in a copy, which each step makes for each parameter group.
            return self
        # A key that the caller names is stated, even at its default. A class states its type.
        fields = [field for field in dataclasses.fields(cls) if field.init]
        positional = [field.name for field in fields if not field.kw_only][: len(args)]
        self._given |= {*positional, *kwargs}
        original = replaced_object() if len(kwargs) >= len(fields) else None
        if isinstance(original, Settings):
            changed = (key for key in kwargs if kwargs[key] is not getattr(original, key))
            self._given = original.given_keys().union(changed)
            self._derived, self._provenance = original.derived_keys(), original.loaded_origins()
        return self

    def __post_init__(self) -> None:
        check_fields(self)

    def given_keys(self) -> frozenset[str]:
        """The keys that were passed to the constructor, or assigned since the config was loaded."""
        return self._given

    def derived_keys(self) -> frozenset[str]:
        """The keys whose defaults were worked out from other keys."""
        return self._derived

    def loaded_origins(self) -> tuple[Any, dict[str, str]]:
        """What `mark_loaded` was given, or two empty dicts for a config that was not loaded."""
        return self._provenance

    def mark_loaded(self, origins: Any, values: dict[str, str]) -> None:
        """Records where each key was set, and the `repr` of its value then."""
        self._provenance, self._given = (origins, values), frozenset()

    def mark_given(self, keys: Iterable[str]) -> None:
        """Marks these keys as stated and no others. dacite passes the defaults as arguments too."""
        self._given = frozenset(keys)
        self._derive_defaults()

    def _respell(self, key: str, value: Any) -> None:
        """Replaces a value by its standard spelling, without marking the key as stated."""
        object.__setattr__(self, key, value)

    @classmethod
    def claim_key(cls, name: str, keys: dict[str, Any], key: str, value: Any) -> bool:
        """Puts another type's key among `keys` and returns True, if the type `name` can use it."""
        return False

    def _derive_defaults(self) -> None:
        """Works out, with `_default_to`, the defaults that depend on other keys."""

    def _default_to(self, key: str, value: Any) -> None:
        self._respell(key, value)
        self._derived |= {key}


def check_fields(config: Any) -> None:
    """Brings each field of a dataclass to its declared type and holds it to its limits."""
    hints = field_types(type(config))
    for field in dataclasses.fields(config):
        if field.init:
            with under(field.name):
                value = coerce(getattr(config, field.name), hints[field.name])
                object.__setattr__(config, field.name, _within(value, field.metadata))


def type_name(config: Any, registry: Registry) -> str:
    """The registered name of a section, also where its class inherits the `*_type` default."""
    key = f"{registry.kind}_type"
    name: str = getattr(config, key)
    registered = registry.nearest_class(type(config))
    own = [alias for alias, cls in registry.classes.items() if cls is registered]
    if (
        own
        and registered
        and name not in own
        and name == registered.__dataclass_fields__[key].default
    ):
        return own[0]
    if registered is not type(config) or not own:
        return name
    try:
        return choose(name, own)
    except ConfigError:
        raise ConfigError(
            f"{type(config).__name__} is the config of {own[0]}",
            fix=f"Use the other type's class, or the override {registry.kind}.{key}={name}.",
            key=key,
            value=name,
        ) from None


def at_most_one(config: object, *keys: str) -> None:
    """Refuses two keys that say the same thing in different ways."""
    given = [key for key in keys if getattr(config, key) is not None]
    if len(given) > 1:
        fix = "Remove one, or set it to null in a later source."
        problem = f"cannot be combined with {given[0]}"
        raise ConfigError(problem, fix=fix, key=given[1], value=getattr(config, given[1]))


def refuse_blanks(config: object, key: str) -> None:
    if "" in (words := getattr(config, key) or ()):
        problem = "an empty string is part of every name"
        raise ConfigError(problem, fix="Remove it.", key=key, value=words)


def _within(value: Any, limits: Mapping[str, Any]) -> Any:
    if value is None or "doc" not in limits:
        return value
    if type(value) in (list, tuple):
        items = []
        for index, item in enumerate(value):
            with under(f"[{index}]"):
                items.append(_within(item, limits))
        return type(value)(items)
    if "choices" in limits:
        return choose(value, limits["choices"])
    if "regex" in limits:
        _check_regex(value)
    elif isinstance(value, int | float):
        _check_range(value, limits)
    return value


def _check_range(value: float, limits: Mapping[str, Any]) -> None:
    bounds = [(*_BOUNDS[name], limits[name]) for name in _BOUNDS if name in limits]
    if not all(holds(value, bound) for holds, _, bound in bounds):
        wanted = " and ".join(f"{words} {bound}" for _, words, bound in bounds)
        raise ConfigError("out of range", fix=f"Use a value that is {wanted}.", value=value)
    if abs(value) >= 2**64 and (isinstance(value, int) or math.isinf(value)):
        raise ConfigError("too large", fix="Use a finite value of ordinary size.", value=value)


def _check_regex(pattern: str) -> None:
    if re.search(r"[\x00-\x1f\x85\xa0\u2028\u2029]", pattern):
        problem = "holds a control character: double quotes turn a regex's \\b into a backspace"
        raise ConfigError(problem, fix="Use single quotes, or a raw string.", value=pattern)
    try:
        re.compile(pattern)
    except (re.error, OverflowError, RecursionError) as error:
        fix = "Write .* for any text, and \\ before a literal . * ( or [."
        raise ConfigError(f"not a valid regex ({error})", fix=fix, value=pattern) from None
