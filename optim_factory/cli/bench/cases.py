"""What gets measured."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

from torch.optim import Optimizer

Role = Literal["ours", "peer", "bound"]


class Work(NamedTuple):
    """One call to time."""

    run: Callable[[], object]
    reset: Callable[[], object] | None = None
    """Untimed, before each turn: undoes what other contenders did to the shared input."""
    optimizers: Sequence[Optimizer] = ()
    """Asked for their state's size and the kernels that ran."""
    scale: float = 1.0
    """A factor on the time, where `run` does only a sample of the work."""


class Contender(NamedTuple):
    name: str
    build: Callable[[], Work]
    """Called several times. A baseline that raises here, or in its first run, is skipped."""
    role: Role = "peer"
    estimate: float = 0.0
    """Seconds for one call, where that may be too long to find out by trying."""


class Case(NamedTuple):
    """Contenders that do the same job. Ratios refer to the first."""

    suite: str
    name: str
    contenders: Sequence[Contender]
    parameters: int | None = None
