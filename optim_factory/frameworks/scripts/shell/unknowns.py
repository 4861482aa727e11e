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
    is_pattern: bool = False
    """Whether it follows an array's item, such as `*.bin`, that may stand for several items."""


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

    def derived(self, text: str) -> str:
        """The mark for a result that is computed from `text`, or "" if all of `text` is known."""
        unknown = self.first(text)
        return self.mark(unknown._replace(presumed=None, is_pattern=False)) if unknown else ""

    def presumed(self, text: str) -> str:
        """`text` with each unset variable empty, as a shell has it."""
        return MARK.sub(lambda m: m[0] if (p := self._unknowns[m[0]].presumed) is None else p, text)

    def without_pattern_marks(self, text: str) -> str:
        return MARK.sub(lambda mark: "" if self._unknowns[mark[0]].is_pattern else mark[0], text)

    def named(self, text: str) -> str:
        """`text` with each unset variable by name, so that a test asked twice has one answer."""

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
