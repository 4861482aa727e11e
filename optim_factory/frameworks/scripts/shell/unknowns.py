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


class Unknowns:
    """Gives each unknown a mark, one private-use character, so that values stay plain strings."""

    def __init__(self) -> None:
        self._marks: dict[Unknown, str] = {}
        self._unknowns: dict[str, Unknown] = {}
        self.environment: dict[str, str] = {}
        """The environment's variables that the script has used."""

    def mark(self, unknown: Unknown) -> str:
        if unknown not in self._marks:
            if len(self._marks) >= MAX_VALUES:
                raise ConfigError(f"expands past the limit of {MAX_VALUES:,} values")
            self._marks[unknown] = chr(_FIRST_MARK + len(self._marks))
            self._unknowns[self._marks[unknown]] = unknown
        return self._marks[unknown]

    def first(self, text: str) -> Unknown | None:
        found = MARK.search(text)
        return self._unknowns[found[0]] if found else None

    def presumed(self, text: str) -> str:
        """`text` with each unset variable empty, as a shell has it."""

        def replace(mark: re.Match[str]) -> str:
            presumed = self._unknowns[mark[0]].presumed
            return mark[0] if presumed is None else presumed

        return MARK.sub(replace, text)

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
        return self.named(text)


class Question(NamedTuple):
    """A test that could go either way."""

    key: str
    unknown: Unknown
    presumed: bool | None = None
    """The answer where it only asks whether an argument or a variable was given."""


Status = bool | Question


class Answers:
    """The answer that one trace takes for each question, and the questions that it met."""

    def __init__(self, given: dict[str, bool]) -> None:
        self.given = dict(given)
        self.asked: list[Question] = []

    def decide(self, status: Status) -> bool:
        if isinstance(status, bool):
            return status
        self.asked.append(status)
        return self.given.setdefault(status.key, status.presumed is not False)
