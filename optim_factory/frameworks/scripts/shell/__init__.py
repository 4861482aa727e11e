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
from optim_factory.frameworks.scripts.shell.interpreter import Interpreter, Library
from optim_factory.frameworks.scripts.shell.trace import Call, Trace
from optim_factory.frameworks.scripts.shell.unknowns import MARK, Answers, Question, Unknown

__all__ = ["MARK", "Call", "Question", "Trace", "Unknown", "traces"]

MAX_WORK = 3 * MAX_VALUES
_COMBINATIONS = 64


class _Way(NamedTuple):
    given: dict[str, bool]
    flips: tuple[Question, ...]
    """The tests that it answers differently from the first way."""


def traces(path: Path, trains: Callable[[Trace], bool]) -> Iterator[tuple[Trace, Question | None]]:
    """A trace for each way through the script's unknown tests, and the last test that it flips.

    Each such test is taken both ways, and in combination with others while that is cheap. An unset
    variable or argument is presumed empty, unless the script then stops before it `trains`.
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
        trace = Interpreter(path, library, answers).follow()
        flipped = {question.key for question in way.flips}
        asked = {q.key: q for q in answers.asked if q.key not in flipped}
        work += trace.guard.values + len(asked) ** 2 // 20
        if work > MAX_WORK:
            fix = "Trace the training command's flags as a list."
            raise ConfigError("has too many branches that depend on how it is run", fix=fix)
        yield trace, way.flips[-1] if way.flips else None
        has_training = trains(trace)
        for key, question in asked.items():
            answer = not answers.given[key]
            other = _Way(answers.given | {key: answer}, (*way.flips, question))
            if not has_training and question.key == answers.asked[-1].key:
                needed.appendleft(other)
            elif question.presumed is None:
                is_new = has_training and (key, answer) not in tried
                (needed if is_new else optional).append(other)
                if has_training:
                    tried |= {(key, True), (key, False)}
