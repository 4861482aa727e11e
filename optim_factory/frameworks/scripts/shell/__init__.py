"""Finds the commands that a bash script would start, without running any of it.

Only the documented constructs are modelled. Any other makes unknown what it could touch: a value
(`Unknown`), a variable (`Shell.forget`), or all that follows in its shell (`Shell.give_up`).

The parser is our own. tree-sitter-bash 0.25 reads `A=1 B=2` on a line of its own as the start of
the next command, and `$A/$B-$C.log` as two words, without an error. bashlex is under the GPL.
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Iterator
from pathlib import Path

from optim_factory.config import files
from optim_factory.config.tree import MAX_VALUES
from optim_factory.errors import ConfigError
from optim_factory.frameworks.scripts.shell.expansion import Shell
from optim_factory.frameworks.scripts.shell.interpreter import run_to_exit
from optim_factory.frameworks.scripts.shell.parser import parse
from optim_factory.frameworks.scripts.shell.syntax import Node, Unreadable
from optim_factory.frameworks.scripts.shell.trace import Guard, Site, Trace
from optim_factory.frameworks.scripts.shell.unknowns import MARK, Question, Unknowns

_MAX_WORK = 3 * MAX_VALUES
_COMBINATIONS = 64

_Way = tuple[dict[str, bool], tuple[Question, ...]]
"""The answers to start with, and the questions that they answer differently from the first way."""


def traces(path: Path, trains: Callable[[Trace], bool]) -> Iterator[tuple[Trace, Question | None]]:
    """A trace for each way through the script's unknown tests, and the last test that it flips.

    Each such test is taken both ways, and in combination with others while that is cheap. An unset
    variable or argument is presumed empty, unless the script then stops before it `trains`.
    """
    unknowns, parsing, work = Unknowns(), Guard("Check that this is the launch script."), 0

    @functools.cache
    def parse_file(file: Path) -> Node:
        # The files under /proc claim to be empty, and reading one may block.
        is_empty = file.is_file() and not file.stat().st_size
        text = "" if is_empty else MARK.sub("?", files.read_text(file))
        return parse(parsing.counted(text), str(file), parsing, numbered=True)

    needed, optional = collections.deque[_Way]([({}, ())]), collections.deque[_Way]()
    tried: set[str] = set()
    seen: set[frozenset[tuple[str, bool]]] = set()
    while needed or (optional and len(seen) < _COMBINATIONS and work < MAX_VALUES // 2):
        answers, flips = (needed or optional).popleft()
        if (given := frozenset(answers.items())) in seen:
            continue
        seen.add(given)
        guard = Guard("Look for a loop or a variable that keeps growing.")
        trace = Trace(unknowns, parse_file, guard, answers)
        shell = Shell(trace, run_to_exit, Site(str(path), "."))
        shell.set("BASH_SOURCE", str(path))
        try:
            run_to_exit(shell, parse_file(path))
        except Unreadable as error:
            trace.error = error
        trace.doubts += shell.doubts
        flipped = {question.key for question in flips}
        asked = {q.key: q for q in trace.asked if q.key not in flipped}
        if (work := work + guard.values + len(asked) ** 2 // 20) > _MAX_WORK:
            fix = "Pass the training command's flags as a list."
            raise ConfigError("has too many branches that depend on how it is run", fix=fix)
        yield trace, flips[-1] if flips else None
        has_training = trains(trace)
        for key, question in asked.items():
            other = answers | {key: not answers[key]}, (*flips, question)
            if not has_training and key == trace.asked[-1].key:
                needed.appendleft(other)
            elif question.presumed is None and has_training and key not in tried:
                needed.append(other)
                tried.add(key)
            elif question.presumed is None:
                optional.append(other)
