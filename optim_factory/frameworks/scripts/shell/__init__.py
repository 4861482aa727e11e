"""Finds the commands that a bash script would start, without running any of it.

The parser is our own. tree-sitter-bash 0.25 reads `A=1 B=2` on a line of its own as the start of
the next command, and `$A/$B-$C.log` as two words, without an error. bashlex is under the GPL.
"""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from optim_factory.config.tree import MAX_VALUES
from optim_factory.errors import ConfigError
from optim_factory.frameworks.scripts.shell.commands import Call, Library, Pass
from optim_factory.frameworks.scripts.shell.unknowns import MARK, Answers, Question, Unknown

__all__ = ["MARK", "Call", "Pass", "Question", "Unknown", "passes"]

MAX_WORK = 3 * MAX_VALUES
_COMBINATIONS = 64


class _Way(NamedTuple):
    given: dict[str, bool]
    turns: tuple[Question, ...]
    """The questions at which it leaves the first way."""


def passes(path: Path, arrives: Callable[[Pass], bool]) -> Iterator[tuple[Pass, Question | None]]:
    """A pass for each way through the tests that the script does not settle, and its last turn.

    Every such test is taken both ways, and in combination while that is cheap. Whether a variable
    was given is presumed, unless the script then stops before it `arrives`.
    """
    library, work = Library(), 0
    needed, optional = collections.deque([_Way({}, ())]), collections.deque[_Way]()
    tried: set[tuple[str, bool]] = set()
    seen: set[frozenset[tuple[str, bool]]] = set()
    while needed or (optional and len(seen) < _COMBINATIONS and work < MAX_VALUES // 2):
        way = (needed or optional).popleft()
        if (given := frozenset(way.given.items())) in seen:
            continue
        seen.add(given)
        answers = Answers(way.given)
        (each := Pass(path, library, answers)).follow()
        turned = {question.key for question in way.turns}
        asked = {q.key: q for q in answers.asked if q.key not in turned}
        work += each.guard.values + len(asked) ** 2 // 20
        if work > MAX_WORK:
            fix = "Pass the training command's flags as a list."
            raise ConfigError("has too many branches that depend on how it is run", fix=fix)
        yield each, way.turns[-1] if way.turns else None
        has_arrived = arrives(each)
        for key, question in asked.items():
            answer = not answers.given[key]
            other = _Way(answers.given | {key: answer}, (*way.turns, question))
            if not has_arrived and question.key == answers.asked[-1].key:
                needed.appendleft(other)
            elif question.presumed is None:
                is_new = has_arrived and (key, answer) not in tried
                (needed if is_new else optional).append(other)
                if has_arrived:
                    tried |= {(key, True), (key, False)}
