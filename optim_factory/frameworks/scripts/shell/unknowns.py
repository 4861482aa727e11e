"""Values and tests whose outcome only running the script would tell."""

from __future__ import annotations

import re
from typing import NamedTuple

from optim_factory.config.tree import MAX_VALUES
from optim_factory.errors import ConfigError

_FIRST_MARK = 0xF0000
_SHORTEST_SECRET = 6
MARK = re.compile("[\U000f0000-\U0010ffff]")


class Unknown(NamedTuple):
    """A piece of text, or the outcome of a test, that the script's text does not determine."""

    place: str
    cause: str
    """Completes "depends on ..."."""
    variable: str = ""
    """The variable or the argument that is unset."""
    presumed: str | None = None
    """What it is when the script is started with nothing more given."""
    is_spread: bool = False
    """Whether it stands unquoted in a word, which may therefore be several words or none."""
    is_pattern: bool = False
    """Whether it is no text, and only follows a word such as `*.bin` or `{a,b}`."""
    is_number: bool = False
    source: int = 0
    """A hash of what it is computed from, which tells two results on one line apart."""


class Question(NamedTuple):
    """A test that could go either way. Tests with the same `key` get the same answer."""

    key: str
    unknown: Unknown
    presumed: bool | None = None
    """The answer where it only asks whether an argument or a variable was given."""


Status = bool | Question


class Unknowns:
    """Gives each unknown a mark, one private-use character, so that values stay plain strings."""

    def __init__(self) -> None:
        self._marks: dict[Unknown, str] = {}
        self._unknowns: dict[str, Unknown] = {}
        self.environment: dict[str, str] = {}
        """The environment's variables that the script has used."""

    def mark(self, unknown: Unknown) -> str:
        if len(self._marks) >= MAX_VALUES:
            raise ConfigError(f"expands past the limit of {MAX_VALUES:,} values")
        mark = self._marks.setdefault(unknown, chr(_FIRST_MARK + len(self._marks)))
        self._unknowns[mark] = unknown
        return mark

    def first(self, text: str) -> Unknown | None:
        found = MARK.search(text)
        return self._unknowns[found[0]] if found else None

    def derived(self, text: str, how: str = "", *, is_number: bool = False) -> str:
        """The mark for a result that is computed from `text`, or "" if all of `text` is known."""
        if not (unknown := self.first(text)):
            return ""
        return self.mark(Unknown(*unknown[:3], is_number=is_number, source=hash(text + how)))

    def spread(self, text: str) -> str:
        """`text` as an unquoted word has it."""

        def replace(mark: re.Match[str]) -> str:
            unknown = self._unknowns[mark[0]]
            return self.mark(unknown._replace(is_spread=not unknown.is_number))

        return MARK.sub(replace, text)

    def may_vanish(self, word: str) -> bool:
        """Whether a word is nothing but unquoted variables that are not set."""
        marks = [self._unknowns[mark] for mark in MARK.findall(word)]
        return any(each.is_spread for each in marks) and not self.presumed(word)

    def is_uncounted(self, word: str) -> bool:
        """Whether a word may be several words, or none."""
        marks = [self._unknowns[mark] for mark in MARK.findall(word)]
        return any(m.is_spread and m.presumed is None for m in marks) or self.may_vanish(word)

    def presumed(self, text: str) -> str:
        """`text` with each unset variable empty, as a shell has it."""
        return MARK.sub(lambda m: m[0] if (p := self._unknowns[m[0]].presumed) is None else p, text)

    def without_pattern_marks(self, text: str, cause: str = "") -> str:
        """`text` with its patterns as they are written: all of them, or those of one `cause`."""

        def replace(mark: re.Match[str]) -> str:
            unknown = self._unknowns[mark[0]]
            return "" if unknown.is_pattern and cause in ("", unknown.cause) else mark[0]

        return MARK.sub(replace, text)

    def key(self, text: str) -> str:
        """`text` with each unset variable by name, so that a test asked twice has one answer."""

        def replace(mark: re.Match[str]) -> str:
            unknown = self._unknowns[mark[0]]
            if unknown.presumed is not None:
                return f"${unknown.variable}"
            return self.mark(unknown._replace(is_spread=False))

        return MARK.sub(replace, text)

    def named(self, text: str) -> str:
        """`text` with each unset variable by name, and each other unknown by its place."""

        def replace(mark: re.Match[str]) -> str:
            unknown = self._unknowns[mark[0]]
            return f"${unknown.variable}" if unknown.variable else f"<{unknown.place}>"

        return MARK.sub(replace, text)

    def shown(self, text: str) -> str:
        """`text` for a message. The environment may hold secrets, so its values go by name."""
        for name, value in sorted(self.environment.items(), key=lambda item: -len(item[1])):
            if len(value) >= _SHORTEST_SECRET:
                text = text.replace(value, f"${name}")
        return self.named(text)[:200]
