"""`hold_on_skip`: the schedule moves on only from an update that was applied."""

from __future__ import annotations

from collections.abc import Callable

from torch import Tensor
from torch.optim import Optimizer

from optim_factory.errors import warn
from optim_factory.optimizer.optimizer import RuleOptimizer

_IDLE_CALLS = 20  # A GradScaler's first overflows end sooner.

Outcome = Callable[[bool], bool | None]
"""Whether an update was skipped. Unless told to wait, None while only the device knows."""


class SkipWatch:
    """Goes by the outcome of each `optimizer.step()`, never by a total of skips.

    So it holds where a GradScaler left out that call, and does not hold a second time where a
    trainer left out `scheduler.step()`. An update whose outcome is still on the device counts as
    applied, and `settle` tells when that was wrong.
    """

    def __init__(self, is_due: bool = False) -> None:
        self.is_due = is_due
        """Whether an update was applied that the schedule has not moved on from."""
        self._outcome: Outcome | None = None
        self._is_counted = False
        self._idle_calls = 0

    def begin(self, optimizer: Optimizer) -> None:
        """An update starts. The one before must have been settled."""
        self._outcome, self._is_counted, self._idle_calls = _outcome_of(optimizer), False, 0

    def advances(self) -> bool:
        """Whether this `scheduler.step()` moves on. It never waits."""
        if self.is_due:
            self.is_due, self._outcome = False, None
            return True
        if self._outcome is None or self._is_counted:
            self._count_idle_call()
            return False
        if (was_skipped := self._outcome(False)) is None:
            self._is_counted = True
        else:
            self._outcome = None
        return not was_skipped

    def settle(self) -> bool:
        """Waits for the last outcome. True where the schedule has to go back by one update."""
        if self._outcome is None:
            return False
        was_skipped, self._outcome = bool(self._outcome(True)), None
        if self._is_counted:
            return was_skipped
        self.is_due |= not was_skipped
        return False

    def _count_idle_call(self) -> None:
        self._idle_calls += 1
        if self._idle_calls == _IDLE_CALLS:
            warn(
                f"scheduler.step() was called {_IDLE_CALLS} times without optimizer.step(), and "
                "under hold_on_skip it does not move. To go to an update, call step(update)."
            )


def _outcome_of(optimizer: Optimizer) -> Outcome:
    if isinstance(optimizer, RuleOptimizer):
        progress, before = optimizer.optim_factory_run.progress, optimizer.skipped_steps
        return lambda wait: progress.settled(wait).skipped > before or (False if wait else None)
    if (count := getattr(optimizer, "skipped_steps", None)) is not None:
        return lambda wait: getattr(optimizer, "skipped_steps", 0) > count
    # A GradScaler hands torch's fused optimizers its flag, and they skip on the device.
    if isinstance(overflow := getattr(optimizer, "found_inf", None), Tensor):
        return lambda wait: bool(overflow) if wait or overflow.is_cpu else None
    return lambda wait: False
