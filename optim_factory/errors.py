"""The errors that users catch."""

from __future__ import annotations

import difflib
from collections.abc import Iterable


class ConfigError(ValueError):
    """A config that cannot be used. Reads `source: key = value: problem. Fix.`

    Code that finds a problem names the key; the caller that knows where the key came from fills in
    `source`. Leave `value` out where there is none.
    """

    def __init__(
        self, problem: str, *, fix: str = "", key: str = "", value: object = ..., source: str = ""
    ) -> None:
        super().__init__(problem)
        self.problem, self.fix, self.key, self.value, self.source = problem, fix, key, value, source

    def __str__(self) -> str:
        setting = self.key if self.value is ... else f"{self.key or 'value'} = {self.value!r:.200}"
        message = ": ".join(part for part in (self.source, setting, self.problem) if part)
        return f"{message}. {self.fix}" if self.fix else message


class CheckpointError(ValueError):
    """A checkpoint that does not fit. Whatever refused it is unchanged."""


def did_you_mean(word: str, candidates: Iterable[str]) -> str:
    """A sentence with the nearest spelling, or "" where nothing is near."""
    nearest = difflib.get_close_matches(word, list(candidates), n=1)
    return f"Did you mean {nearest[0]!r}?" if nearest else ""


def listed(names: Iterable[str], limit: int = 5) -> str:
    """The first few names, and how many more there are."""
    items = list(names)
    more = f" and {len(items) - limit} more" if len(items) > limit else ""
    return ", ".join(items[:limit]) + more
