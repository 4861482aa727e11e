"""The errors that users catch, warnings, the log, and helpers for their messages."""

from __future__ import annotations

import difflib
import logging
import unicodedata
import warnings
from collections.abc import Iterable, Mapping, Sequence

from optim_factory.call_stack import users_stack_level
from optim_kernels.errors import OptimFactoryWarning as OptimFactoryWarning

logger = logging.getLogger("optim_factory")


class ConfigError(ValueError):
    """A config that cannot be used. Reads `source: key = value: problem. Fix.`

    Args:
        problem: What is wrong.
        fix: What to do about it, as a sentence.
        key: The key at fault, such as `optimizer.betas`.
        value: Its value. Leave it out where there is none.
        source: Where the key was set. The loader fills it in.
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


def warn(message: str) -> None:
    """Warns at the user's call. It is for a run that may be wrong; one that is wrong raises."""
    warnings.warn(message, OptimFactoryWarning, stacklevel=users_stack_level())


def folded(word: object) -> str:
    """A word without padding, letter case or the full-width forms of an Asian keyboard."""
    return unicodedata.normalize("NFKC", str(word)).strip().lower()


def did_you_mean(word: str, candidates: Iterable[str]) -> str:
    """A sentence with the nearest spelling, or "" where nothing is near."""
    nearest = difflib.get_close_matches(word, list(candidates), n=1)
    return f"Did you mean {nearest[0]!r}?" if nearest else ""


def listed(names: Iterable[str], limit: int = 5) -> str:
    """The first few names, and how many more there are."""
    items = list(names)
    more = f" and {len(items) - limit} more" if len(items) > limit else ""
    return ", ".join(items[:limit]) + more


def as_lines(items: Sequence[str], limit: int = 12) -> str:
    """The first few items, each on an indented line of its own."""
    more = [f"and {len(items) - limit} more"] * (len(items) > limit)
    return "".join(f"\n  {item}" for item in (*items[:limit], *more))


def changed_settings(saved: Mapping[str, object], live: Mapping[str, object]) -> dict[str, str]:
    """For each key that both sides have with another value, how they differ."""
    return {
        key: f"{saved[key]} in the checkpoint, {value} here"
        for key, value in live.items()
        if key in saved and saved[key] != value
    }
