"""A source as plain data that remembers where each key was written, and how two of them merge."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from optim_factory.errors import ConfigError

MAX_DEPTH = 32
MAX_VALUES = 100_000
CHARACTERS_PER_VALUE = 20

KeyPath = tuple[str, ...]


class Interpolation:
    """Text with `${...}`, wrapped so that OmegaConf's merge does not evaluate it too early."""

    def __init__(self, text: str) -> None:
        self.text = text

    def __repr__(self) -> str:
        return repr(self.text)


class Deferred:
    """A value that is computed, and may raise, only if the config needs it."""

    def __init__(self, get: Callable[[], Any]) -> None:
        self.get = get

    def __deepcopy__(self, memo: object) -> Deferred:
        return self


class Origin(NamedTuple):
    """Where a key was set. Config objects are pickled with these, so keep the fields' order."""

    place: str
    is_default: bool = False
    """The value is a dataclass's default, so a change of type replaces it by that type's."""
    reading: Any = None
    """The `provenance.Reading` of a source that has keys of another framework or program."""
    anchors: tuple[KeyPath, ...] = ()
    """The keys that a YAML alias or `<<` takes this one's value from."""
    layer: int = 0
    """Higher for a source that was merged later."""
    is_written_out: bool = False
    """Its section lists every key, as `save_config` does, so the user may not have chosen it."""
    is_composed: bool = False
    """It came in an OmegaConf node, which was merged from files that we cannot tell apart."""
    is_override: bool = False
    is_declared: bool = False
    """A program's own class or parser has the key, so its name is not a typo."""
    is_wall_x: bool = False
    """It is from a wall-x source, and has not been translated yet."""


Origins = dict[KeyPath, Origin]


def next_layer(origins: Origins) -> int:
    return 1 + max((at.layer for at in origins.values()), default=0)


@dataclass
class Document:
    """One source, or several merged."""

    data: dict[str, Any] = field(default_factory=dict)
    origins: Origins = field(default_factory=dict)
    classes: dict[KeyPath, type] = field(default_factory=dict)
    """The classes of the config objects that the data came from."""
    from_command_line: bool = False
    program: tuple[str, ...] = ()
    """The words of a command before its flags, such as `("swift", "sft")`, where they are known."""
    whole: dict[str, Any] = field(default_factory=dict)
    """For an OmegaConf node, the data of the whole config that the node belongs to."""

    @property
    def place(self) -> str:
        """The source's name, as errors spell it."""
        return self.origins[()].place

    def nested(self, *path: str) -> Document:
        """The same document, moved down under `path`."""
        data = self.data
        for key in reversed(path):
            data = {key: data}
        origins = {path[:depth]: self.origins[()] for depth in range(len(path))}
        origins |= {path + key: origin for key, origin in self.origins.items()}
        return Document(data, origins, {path + key: cls for key, cls in self.classes.items()})

    def merged(self, top: Document) -> Document:
        """Mappings merge key by key; any other value in `top` replaces this document's."""
        data = self.data | top.data
        if shared := [key for key in top.data if self.data.get(key, {}) != {}]:
            nodes = [as_node({key: side.data[key] for key in shared}) for side in (self, top)]
            try:
                data |= from_node(OmegaConf.merge(*nodes))
            except (OmegaConfBaseException, TypeError) as error:
                raise ConfigError(
                    "a list in one source is a section in another",
                    fix="Give the key one form throughout.",
                    key=getattr(error, "full_key", None) or "",
                    source=top.place,
                ) from None
        above = next_layer(self.origins)
        set_by_top = {
            key: at._replace(layer=above + at.layer)
            for key, at in top.origins.items()
            if not is_missing(lookup(top.data, key))
        }
        lists = {key for key in set_by_top if isinstance(lookup(top.data, key), list)}
        kept = {
            key: at
            for key, at in self.origins.items()
            if lists.isdisjoint(key[:length] for length in range(len(key)))
        }
        return Document(
            data,
            top.origins | kept | set_by_top,
            self.classes | top.classes,
            self.from_command_line or top.from_command_line,
            top.program or self.program,
        )


class SizeGuard:
    """Counts values as they are read or expanded, and refuses a tree far beyond any real config."""

    def __init__(self, fix: str = "Look for aliases that repeat other aliases.") -> None:
        self.values, self._fix = 0, fix

    def count(self, values: int, depth: int) -> None:
        self.values += values
        if depth > MAX_DEPTH:
            fix = "Flatten it, and check that nothing contains itself."
            raise ConfigError(f"nested deeper than the limit of {MAX_DEPTH} levels", fix=fix)
        if self.values > MAX_VALUES:
            problem = f"expands past the limit of {MAX_VALUES:,} values"
            raise ConfigError(problem, fix=self._fix)


def as_node(data: dict[str, Any]) -> DictConfig:
    return OmegaConf.create(data, flags={"allow_objects": True})


def from_node(node: Any) -> Any:
    return OmegaConf.to_container(node)


def is_missing(value: object) -> bool:
    return isinstance(value, str) and value == "???"


def literal(text: str) -> str:
    """`text`, escaped so that it reads back as it is rather than as an interpolation."""
    return re.sub(r"(?<!\\)(\\*)\$\{", r"\1\1\\${", text)


def split_key(key: str) -> KeyPath:
    return tuple(re.findall(r"[^.\[\]]+", key))


def children(value: Any) -> dict[str, Any]:
    """The items of a mapping or a list, by their part of a key path."""
    if isinstance(value, list):
        return {str(index): item for index, item in enumerate(value)}
    return value if isinstance(value, dict) else {}


def lookup(data: Any, path: KeyPath) -> Any:
    """The value at `path`, or None."""
    for key in path:
        if isinstance(data, list):
            data = data[int(key)] if key.isdecimal() and int(key) < len(data) else None
        else:
            data = children(data).get(key)
    return data


def key_text(data: Any, path: KeyPath) -> str:
    """`path` as errors spell it, such as `optimizer.lr_groups[0].lr`."""
    parts = (
        f"[{key}]" if isinstance(lookup(data, path[:depth]), list) else f".{key}"
        for depth, key in enumerate(path)
    )
    return "".join(parts).removeprefix(".")
