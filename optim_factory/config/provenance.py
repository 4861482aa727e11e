"""Ties errors to the file and line that a key came from, also long after loading."""

from __future__ import annotations

import contextlib
import dataclasses
import sys
import warnings
from collections.abc import Iterator
from typing import Any

from optim_factory.config.settings import Settings, default_of
from optim_factory.config.tree import Origin, Origins, split_key
from optim_factory.errors import ConfigError


@contextlib.contextmanager
def blame(config: Settings) -> Iterator[None]:
    """Fills in the `source` of a `ConfigError` raised inside, from its `key`."""
    try:
        yield
    except ConfigError as error:
        error.source = error.source or place_of(error.key, origins_of(config))
        raise


@contextlib.contextmanager
def blame_origins(origins: Origins) -> Iterator[None]:
    """`blame`, while there is no config object yet."""
    try:
        yield
    except ConfigError as error:
        error.source = error.source or place_of(error.key, origins)
        raise


def place_of(key: str, origins: Origins) -> str:
    """Where `key` was set or, failing that, the nearest section around it."""
    path = split_key(key)
    around = (path[:length] for length in range(len(path), -1, -1))
    return next((origins[outer].place for outer in around if outer in origins), "")


def remember(config: Any, origins: Origins) -> None:
    """Keeps the origins on a loaded config and its sections, with the values that they describe."""
    if not isinstance(config, Settings):
        return
    values = {}
    for field in dataclasses.fields(config):
        value = getattr(config, field.name, None)
        if isinstance(value, Settings):
            inner = {key[1:]: at for key, at in origins.items() if key[:1] == (field.name,)}
            remember(value, {(): origins[()]} | inner)
        else:
            values[field.name] = repr(value)
    config._provenance, config._given = (origins, values), frozenset()


def origins_of(config: Any) -> Origins:
    """Where each key of a config object was set. A key edited since loading was set in code."""
    in_code = Origin(type(config).__name__)
    provenance: tuple[Origins, dict[str, str]] = getattr(config, "_provenance", ({}, {}))
    loaded, values = provenance
    origins: Origins = {(): loaded.get((), in_code)} | {(name,): in_code for name in vars(config)}
    for field in dataclasses.fields(config):
        name, value = field.name, getattr(config, field.name, None)
        if isinstance(value, Settings):
            origins |= {(name, *key): at for key, at in origins_of(value).items()}
        elif name in getattr(config, "_given", ()):
            origins[(name,)] = in_code
        elif values.get(name) == repr(value):
            origins[(name,)] = Origin(origins[()].place, is_default=True)
            origins |= {key: at for key, at in loaded.items() if key[:1] == (name,)}
        else:
            origins[(name,)] = in_code._replace(is_default=repr(value) == repr(default_of(field)))
    return origins


def warn(message: str) -> None:
    """A `UserWarning` that points at the user's call."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("optim_factory."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)
