"""Ties errors to the file and line that a key came from, also long after loading."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from optim_factory.config.settings import (
    Settings,
    default_of,
)
from optim_factory.config.tree import Origin, Origins, next_layer, split_key
from optim_factory.errors import ConfigError


class Entry(NamedTuple):
    """A key of another framework's source."""

    key: str
    flag: str
    """How a command line spells it, or "" in a file."""
    value: Any
    place: str

    @property
    def label(self) -> str:
        return self.flag or self.key


@dataclasses.dataclass(frozen=True, eq=False)
class Reading:
    """Which keys of another framework's source were read, defaulted or passed over."""

    place: str
    passed_over: tuple[str, ...]
    read: tuple[Entry, ...] = ()
    defaulted: tuple[Entry, ...] = ()
    theirs: Mapping[str, Entry] = dataclasses.field(default_factory=dict)
    """For each key of ours, the framework's key that it was translated from."""
    shares: Mapping[str, float] = dataclasses.field(default_factory=dict)
    """The scheduler's keys that derive from the framework's default total steps, as fractions."""

    def __deepcopy__(self, memo: object) -> Reading:
        return self


class FlagError(ConfigError):
    """Shows a key as the command line spells it. `key` stays its argparse name."""

    flag = ""

    def __str__(self) -> str:
        shown = ConfigError(self.problem)
        vars(shown).update(vars(self), key=self.flag)
        return str(shown)


def as_error_of(entry: Entry, error: ConfigError) -> ConfigError:
    """The same error, reworded to name the key or the flag that the user wrote."""
    theirs = FlagError(error.problem) if entry.flag else ConfigError(error.problem)
    vars(theirs).update(vars(error), key=entry.key, flag=entry.flag)
    theirs.source = error.source or entry.place
    return theirs


@contextlib.contextmanager
def blame(where: Settings | Origins | str) -> Iterator[None]:
    """Fills in the `source` of a `ConfigError` raised inside.

    `where` is that source's name, or a config or its origins, in which the error's key is looked
    up. An error about a translated key is reworded to name the framework's key.
    """
    try:
        yield
    except ConfigError as error:
        if isinstance(where, str) or error.source:
            error.source = error.source or str(where)
            raise
        origins = origins_of(where) if isinstance(where, Settings) else where
        path = split_key(error.key)
        reading = origins[path].reading if path in origins else None
        if entry := reading and reading.theirs.get(".".join(path)):
            error.value = entry.value
            raise as_error_of(entry, error) from None
        error.source = place_of(error.key, origins)
        raise


def readings_of(config: Settings) -> list[Reading]:
    """The `Reading` of each source from which a config, or a section of one, still has keys."""
    return list(dict.fromkeys(at.reading for at in origins_of(config).values() if at.reading))


def shares_of_default_horizon(section: Settings) -> dict[str, float]:
    """The scheduler's keys that still derive from a framework's default total training steps."""
    origins = origins_of(section)
    if not (reading := origins["num_training_steps",].reading):
        return {}
    shares = reading.shares.items()
    return {k: x for k, x in shares if getattr(section, k, None) and origins[k,].reading is reading}


def place_of(key: str, origins: Origins) -> str:
    """Where `key` was set or, failing that, the nearest section around it."""
    path = split_key(key)
    around = (path[:length] for length in range(len(path), -1, -1))
    return next((origins[outer].place for outer in around if outer in origins), "")


def remember(config: Settings, origins: Origins) -> None:
    """Stores the origins on a config and its sections, with the values, so later edits show."""
    values = {}
    for field in dataclasses.fields(config):
        value = getattr(config, field.name, None)
        if isinstance(value, Settings):
            inner = {key[1:]: at for key, at in origins.items() if key[:1] == (field.name,)}
            remember(value, {(): origins[()]} | inner)
        else:
            values[field.name] = repr(value)
    config.mark_loaded(origins, values)


def origins_of(config: Settings) -> Origins:
    """Where each key of a config object was set. A key edited since loading was set in code."""
    loaded, values = config.loaded_origins()
    in_code = Origin(type(config).__name__, layer=next_layer(loaded))
    origins: Origins = {(): loaded.get((), in_code)} | {(name,): in_code for name in vars(config)}
    for field in dataclasses.fields(config):
        name, value = field.name, getattr(config, field.name, None)
        if isinstance(value, Settings):
            origins |= {(name, *key): at for key, at in origins_of(value).items()}
        elif name in config.given_keys():
            origins[(name,)] = in_code
        elif values.get(name) == repr(value):
            origins[(name,)] = Origin(origins[()].place, is_default=True)
            origins |= {key: at for key, at in loaded.items() if key[:1] == (name,)}
        else:  # A list was edited in place, or the config is from a pickle without origins.
            is_untouched = repr(value) == repr(default_of(field))
            is_derived = name in config.derived_keys()
            origins[(name,)] = in_code._replace(is_default=is_untouched or is_derived)
    return origins


def stated(section: Settings) -> dict[str, Origin]:
    """The keys that were written in a source, passed to the constructor or assigned, and where."""
    own = ((key, at) for key, at in origins_of(section).items() if len(key) == 1)
    return {key[0]: at for key, at in own if not at.is_default}


def stated_keys(section: Settings) -> set[str]:
    return set(stated(section))


def chosen_keys(section: Settings) -> set[str]:
    """The stated keys for which it is an error to have no effect."""
    return {key for key, at in stated(section).items() if not at.is_written_out}
