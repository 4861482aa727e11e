"""Finds the parameters that a regex or a substring names, and explains one that names none."""

from __future__ import annotations

import difflib
import re
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass

from optim_factory.errors import ConfigError, listed, logger, warn
from optim_factory.plan.structure.tree import Param

_MOST_NAMES_COMPARED = 2000
_REGEX_SIGNS = frozenset("*\\^$|")


def by_regex(params: Iterable[Param], pattern: str) -> list[Param]:
    match = re.compile(pattern).match
    return [param for param in params if any(map(match, param.names))]


def by_substring(params: Iterable[Param], part: str, *, any_case: bool = False) -> list[Param]:
    return by_regex(params, f"(?s{'i' if any_case else ''}).*{re.escape(part)}")


@dataclass(frozen=True)
class Candidates:
    """The parameters that a config's selectors choose from, and how to report an unused one."""

    trainable: list[Param]
    frozen: list[Param]
    strict: bool
    """Whether a key without effect is reported."""
    chosen: Container[str] = ()
    """The keys that the user chose, unlike those that `save_config` wrote out."""
    is_pipeline_stage: bool = False
    """Whether other ranks hold other parts of the model."""

    def refuse_unused(self, error: ConfigError) -> None:
        """Reports a part of a key that has no effect. It is an error if the user chose the key."""
        is_chosen = re.split(r"\W", error.key)[1] in self.chosen
        report(error, fatal=is_chosen, is_pipeline_stage=self.is_pipeline_stage)

    def dead_regex(
        self, key: str, pattern: str, taken: str = "", fix: str = "", *, can_be_empty: bool = False
    ) -> ConfigError:
        """The error for a regex without effect.

        Where it does match trainable parameters, `taken` says what they are and `fix` what to do.
        """
        if matches := by_regex(self.trainable, pattern):
            problem = f"matches only {taken} ({listed(param.name for param in matches)})"
            return ConfigError(problem, fix=fix, key=key, value=pattern)
        frozen = by_regex(self.frozen, pattern)
        search = re.compile(pattern).search
        inside = next((name for name in self._names() if search(name)), None)
        if inside and not frozen:
            wider = _anywhere(pattern)
            fix = f"A pattern matches from the start of a name: '{wider}' matches {inside}."
            return ConfigError("matches no parameter", fix=fix, key=key, value=pattern)
        literal = re.sub(r"\.[*+]|\\[a-zA-Z]|[\\^$*+?|()\[\]{}]", "", pattern).strip(".")
        return self.dead_rule(key, pattern, frozen, literal, can_be_empty=can_be_empty)

    def dead_rule(
        self,
        key: str,
        value: object,
        frozen: Sequence[Param],
        text: str,
        *,
        can_be_empty: bool = False,
    ) -> ConfigError:
        """The error for a selector of `text` that finds only the `frozen` parameters, or none."""
        remove = "set fail_on_empty: false." if can_be_empty else "remove it."
        if frozen:
            problem = f"matches only frozen parameters ({listed(p.name for p in frozen)})"
            return ConfigError(problem, fix=f"Unfreeze them, or {remove}", key=key, value=value)
        fix = f"Nearest names: {listed(self._near(text), 3)}. Correct it, or {remove}"
        if not _REGEX_SIGNS.isdisjoint(text):
            fix = f"This key takes plain substrings, not patterns. {fix}"
        return ConfigError("matches no parameter", fix=fix, key=key, value=value)

    def _names(self) -> list[str]:
        return [name for param in self.trainable + self.frozen for name in param.names]

    def _near(self, text: str) -> list[str]:
        """The names with consecutive parts most like `text`. Repeated layers count once."""
        folded: dict[str, str] = {}
        for name in self._names():
            folded.setdefault(re.sub(r"\d+", "", name), name)
        length = text.count(".") + 1
        runs: dict[str, str] = {}
        for name in list(folded.values())[:_MOST_NAMES_COMPARED]:
            parts = name.lower().split(".")
            for start in range(max(1, len(parts) - length + 1)):
                runs.setdefault(".".join(parts[start : start + length]), name)
        nearest = difflib.get_close_matches(text.lower(), runs, n=3, cutoff=0)
        return list(dict.fromkeys(runs[run] for run in nearest))


def _anywhere(pattern: str) -> str:
    """A regex that `re.match` finds wherever `re.search` finds this one."""
    rest = re.sub(r"^(\(\?[a-zA-Z]+\))+", "", pattern)
    flags = pattern.removesuffix(rest)
    return f"{flags}.*({rest})" if "|" in rest else f"{flags}.*{rest}"


def report(error: ConfigError, *, fatal: bool, is_pipeline_stage: bool = False) -> None:
    """Raises or logs for a setting without effect. A pipeline stage warns: another may use it."""
    if not fatal:
        unused = ConfigError(error.problem, key=error.key, value=error.value)
        logger.warning("%s. It is passed over.", unused)
    elif is_pipeline_stage:
        warn(f"Unless another pipeline stage uses it, {error}")
    else:
        raise error
