"""What a script does on one way through its branches."""

from __future__ import annotations

import collections
import contextlib
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from optim_factory.config.ignoring import Remark
from optim_factory.config.tree import CHARACTERS_PER_VALUE, SizeGuard
from optim_factory.frameworks.scripts.shell.syntax import Mention, Node, Unreadable
from optim_factory.frameworks.scripts.shell.unknowns import (
    MARK,
    Question,
    Status,
    Unknown,
    Unknowns,
)

FROM_ITS_FOLDER = "Load the script from the folder that it is started in."
_LOOK_UP = 10
"""What it costs to look for a file from one folder, in values."""
_SETTING = re.compile(
    r"(?<![A-Z])(LR|WD|OPTIM|OPTIMIZER|ADAM|MUON)(?![A-Z])|LEARNING|DECAY|WARMUP|SCHED|HYPER"
    r"|CLIP_GRAD|GRAD_(CLIP|NORM)|(TRAIN|MAX)_(ITERS|STEPS)",
    re.IGNORECASE,
)


class Guard(SizeGuard):
    """Limits the work and the nesting, so that no script can hang the reader."""

    _depth = 0

    def spend(self, values: int) -> None:
        self.count(values, self._depth)

    def counted(self, text: str) -> str:
        self.spend(1 + len(text) // CHARACTERS_PER_VALUE)
        return text

    @contextlib.contextmanager
    def nested(self) -> Iterator[None]:
        self._depth += 1
        try:
            self.spend(1)
            yield
        finally:
            self._depth -= 1


class Site(NamedTuple):
    """The script that holds a command, and the working directory there."""

    script: str
    folder: str

    def roots(self) -> list[Path]:
        return [Path(), *Path(os.path.abspath(self.script)).parents]

    def find(self, name: str) -> Path | None:
        """The regular file that the command means by `name`.

        A script is started from its own folder or from one above it, so all of those are tried.
        A `cd` to a folder that this machine lacks is passed over.
        """
        if len(name) >= 4096 or "\0" in name or MARK.search(name):
            return None
        roots = self.roots()
        folders = [root / self.folder for root in roots if os.path.isdir(root / self.folder)]
        paths = (folder / os.path.expanduser(name) for folder in folders or roots)
        return next(filter(os.path.isfile, paths), None)


class Write(NamedTuple):
    place: str
    site: Site
    name: str
    text: str | None = None
    """The whole of the file, where a here-document gives it."""


class Call(NamedTuple):
    """A program that the script would start."""

    place: str
    words: list[str]
    mentions: dict[str, list[Mention]]
    site: Site
    writes: int
    """How many of the trace's writes come before it."""
    missing: str
    """The script that it starts, where that is not found."""
    doubts: tuple[Remark, ...]


@dataclass
class Trace:
    unknowns: Unknowns
    parse_file: Callable[[Path], Node]
    guard: Guard
    answers: dict[str, bool]
    """By the question's key."""
    asked: list[Question] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
    writes: list[Write] = field(default_factory=list)
    mentions: dict[str, list[Mention]] = field(default_factory=dict)
    """For each flag, the last few lines that spell it, the latest first."""
    remarks: list[Remark] = field(default_factory=list)
    unread_code: Remark | None = None
    """The latest code that is run and not read: an error, or else just the place and the code."""
    set_since: set[str] = field(default_factory=set)
    """The variables that are assigned after `unread_code`."""
    error: Unreadable | None = None
    doubts: tuple[Remark, ...] = ()
    """Those that reach every shell, and in the end those of the script's own."""
    referenced: dict[str, str] = field(default_factory=dict)
    """A mark for each variable at either end of a `declare -n`, in whichever function."""
    _rounds: collections.Counter[str] = field(default_factory=collections.Counter)
    _found: dict[tuple[Site, str], Path | None] = field(default_factory=dict)

    def question(self, unknown: Unknown, detail: str = "") -> Question:
        """A status that may change when it is asked for again, up to the third time."""
        self._rounds[key := f"{unknown.place} {unknown.cause} {detail}"] += 1
        return Question(f"{key} {min(self._rounds[key], 3)}", unknown)

    def find(self, site: Site, name: str) -> Path | None:
        if (site, name) not in self._found:
            self._spend_on_look_up(site, name)
            self._found[site, name] = site.find(name)
        return self._found[site, name]

    def is_folder(self, site: Site) -> bool:
        self._spend_on_look_up(site, "")
        return any(os.path.isdir(root / site.folder) for root in site.roots())

    def _spend_on_look_up(self, site: Site, name: str) -> None:
        roots = os.path.abspath(site.script).count(os.sep) + 1
        self.guard.spend(roots * (_LOOK_UP + len(site.folder + name) // CHARACTERS_PER_VALUE))

    def _identify(self, site: Site, name: str) -> str:
        """The same text for each spelling of one file, whether or not it exists yet."""
        self.guard.counted(site.folder + name)
        return os.path.abspath(self.find(site, name) or os.path.join(site.folder, name))

    def decide(self, status: Status) -> bool:
        if isinstance(status, bool):
            return status
        self.asked.append(status)
        return self.answers.setdefault(status.key, status.presumed is not False)

    def note_use(self, name: str) -> None:
        """Reports a variable such as `$LR` that unread code may have set."""
        if (code := self.unread_code) and name not in self.set_since and _SETTING.search(name):
            problem = f"${self.unknowns.shown(name):.60} may be set by {code.problem}"
            fix = "It is read without that: set it in the script, below this line."
            self.remarks.append(code if code.name else Remark(code.place, problem, fix))

    def last_write(self, site: Site, name: str, before: int | None = None) -> Write | None:
        """Where the script last wrote the file `name`, among its first `before` writes."""
        writes, base = self.writes[:before], os.path.basename(name)
        self.guard.spend(len(writes))
        file = self._identify(site, name)
        alike = (write for write in reversed(writes) if os.path.basename(write.name) == base)
        return next((w for w in alike if self._identify(w.site, w.name) == file), None)
