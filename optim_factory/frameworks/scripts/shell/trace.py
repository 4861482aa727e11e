"""What a script does on one way through its branches."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from optim_factory.config.ignoring import Remark
from optim_factory.config.tree import CHARACTERS_PER_VALUE, SizeGuard
from optim_factory.errors import ConfigError
from optim_factory.frameworks.scripts.shell.paths import Site, Write, last_write
from optim_factory.frameworks.scripts.shell.syntax import Mention
from optim_factory.frameworks.scripts.shell.unknowns import Unknown, Unknowns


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


@dataclass
class Trace:
    unknowns: Unknowns
    guard: SizeGuard
    maybe_set: dict[str, Unknown]
    """Each variable that unread code may have set before its use, with that code."""
    calls: list[Call] = field(default_factory=list)
    orphans: list[Call] = field(default_factory=list)
    """Flags that a broken line continuation has turned into a command of their own."""
    writes: list[Write] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)
    """A sentence for each script that it starts and that is not found."""
    remarks: list[Remark] = field(default_factory=list)
    unsourced: dict[Unknown, Remark] = field(default_factory=dict)
    """The files that it sources and that are not read, each with its error."""
    error: ConfigError | None = None
    """The syntax error at which it stops."""

    def written(self, call: Call, name: str) -> Write | None:
        """Where the script last wrote a file that `call` is given."""
        self.guard.count(call.writes // CHARACTERS_PER_VALUE, 0)
        return last_write(self.writes[: call.writes], call.site, name)
