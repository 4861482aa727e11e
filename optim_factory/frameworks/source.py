"""Another framework's document, and a record of what has been taken from it."""

from __future__ import annotations

import collections
import re
from typing import Any

from optim_factory.config.hyperparams import SECTIONS
from optim_factory.config.interpolation import resolve
from optim_factory.config.provenance import Entry, as_error_of, place_of
from optim_factory.config.tree import Deferred, Document, Interpolation, KeyPath, lookup
from optim_factory.errors import ConfigError


class Source:
    """Finds keys however they are spelled, and resolves only those that are asked for.

    Attributes:
        read: The keys that a table has taken, by their paths.
        ignored: The keys that would be errors, but that the user passed in `ignore`.
        defaulted: The keys that the source omits, with their defaults.
        sought: For each section, the keys that a table has looked for in it.
        theirs: For each key of ours, the key of this source that it is translated from.
        warnings: What the user has to be told.
        linked: The files that this one points to.
    """

    def __init__(self, document: Document, *, dashes: bool = False) -> None:
        self.data, self.origins = dict(document.data), dict(document.origins)
        self.place = document.place
        self.is_command = document.from_command_line
        self.program = [p for word in document.program for p in re.split(r"[/.]", word)]
        self.read: dict[KeyPath, Entry] = {}
        self.ignored: list[KeyPath] = []
        self.defaulted: dict[KeyPath, Entry] = {}
        self.sought: dict[KeyPath, set[str]] = collections.defaultdict(set)
        self.theirs: dict[str, Entry] = {}
        self.warnings: list[str] = []
        self.linked: list[Source] = []
        self._dashes = dashes
        for flag in [key for key in self.data if "." in key] if self.is_command else ():
            self._nest(flag)

    def _nest(self, flag: str) -> None:
        """Moves `--training.lr` into the section `training`."""
        *outer, last = path = tuple(flag.split("."))
        if path[0] in SECTIONS:  # `--optimizer.lr` is a misplaced override, which stays unread.
            return
        section = self.data
        for key in outer:
            if not isinstance(inner := section.get(key, {}), dict):
                return
            section[key] = inner = dict(inner)
            section = inner
        section[last] = self.data.pop(flag)
        self.origins[path] = self.origins.get((flag,), self.origins[()])

    def runs(self, *words: str) -> bool:
        """Whether the program has these words in a row, also as parts of a path or a module."""
        return any(self.program[i : i + len(words)] == [*words] for i in range(len(self.program)))

    def keys(self, *path: str) -> set[str]:
        """The keys of a section under their argparse names, or none where it is no section."""
        if len(path) == 1 and isinstance(self.data.get(path[0]), Interpolation | Deferred):
            self.data[path[0]] = self.value(path)
        section = lookup(self.data, path)
        return set(map(name_of, section)) if isinstance(section, dict) else set()

    def find(self, path: KeyPath) -> KeyPath | None:
        """`path` as the document spells it, if it has it."""
        self.sought[path[:-1]].add(path[-1])
        found: KeyPath = ()
        for name in path:
            if name not in self.keys(*found):
                return None
            found += (next(key for key in lookup(self.data, found) if name_of(key) == name),)
        return found

    def value(self, path: KeyPath) -> Any:
        try:
            return resolve(self.data, path)
        except ConfigError as error:
            inside = error.key.removeprefix(".".join(path))
            raise as_error_of(self.entry(path, inside=inside), error) from None

    def take(self, path: KeyPath, gives: str = "") -> Any:
        """The value at `path`, which counts as read even if it cannot be resolved."""
        self.read[path] = self.entry(path)
        self.read[path] = entry = self.entry(path, self.value(path))
        if gives:
            self.theirs[gives] = entry
        return entry.value

    def entry(self, path: KeyPath, value: Any = ..., inside: str = "") -> Entry:
        """A key as the user wrote it. `inside` addresses a part of its value, as `[0]` does."""
        key = ".".join(path)
        flag = f"--{key.replace('_', '-') if self._dashes else key}{inside}"
        is_flag = self.is_command and len(path) == 1
        key += inside
        return Entry(key, flag if is_flag else "", value, place_of(key, self.origins))

    def warn(self, path: KeyPath, text: str) -> None:
        entry = self.entry(path)
        self.warnings.append(f"{entry.place}: {entry.label} {text}")


def ignore_name(path: KeyPath, heading: KeyPath) -> str:
    """What `ignore` calls a key: its path below the dialect's heading."""
    inside = path[len(heading) :] if path[: len(heading)] == heading else path
    return ".".join(map(name_of, inside or path))


def name_of(key: str) -> str:
    """The argparse name of a flag that stands as a key, as in Megatron's test cases."""
    return key[2:].replace("-", "_") if key.startswith("--") else key
