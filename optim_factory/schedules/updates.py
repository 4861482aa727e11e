"""A scheduler's link to the optimizer's updates: the hooks, the count, and the skips."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from optim_factory.errors import warn
from optim_factory.optimizer.progress import Progress
from optim_factory.optimizer.run import run_of
from optim_factory.optimizer.torch_schedulers import innermost
from optim_factory.schedules.run_schedule import RunSchedule

_IDLE_CALLS = 20  # A GradScaler's first overflows end sooner.
_LAST_MOVED = weakref.WeakKeyDictionary[Progress, weakref.ref[LRScheduler]]()

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
"""Those of `optimizer.step`, as torch gives them to a pre-hook. The first is the optimizer."""


def add_hook(
    optimizer: Optimizer, register: Callable[..., object], method: Callable[..., Any]
) -> None:
    """The hook holds its scheduler weakly, so one that was dropped sets no learning rates."""
    reference = weakref.WeakMethod(method)

    def hook(_: Optimizer, *given: Any) -> Any:
        alive = reference()
        return alive and alive(*given)

    # An optimizer that skips Optimizer.__init__ has no hooks.
    with contextlib.suppress(AttributeError):
        register(innermost(optimizer), hook)


def after_closure(call: Callable[[], None], args: Any, kwargs: Any) -> Arguments | None:
    """A step's arguments with a closure that ends in `call`. Without a closure, calls it now."""
    is_positional = len(args) > 1 and callable(args[1])
    if not callable(closure := args[1] if is_positional else kwargs.get("closure")):
        call()
        return None

    def extended() -> Any:
        loss = closure()
        call()
        return loss

    if is_positional:
        return (args[0], extended, *args[2:]), kwargs
    return args, {**kwargs, "closure": extended}


def share_schedule(scheduler: LRScheduler, schedule: RunSchedule) -> None:
    """Has the optimizer start and stop its groups as the schedule does, and expect the ramps."""
    take_over_count(scheduler)
    if run := run_of(scheduler.optimizer):
        run.planner.ramped.update(ramp.name for _, ramp in schedule.all_ramps())
        for name in schedule.groups.keys() & run.progress.stages.keys():
            run.progress.stages[name] = schedule.groups[name][:2]


def take_over_count(scheduler: LRScheduler) -> None:
    """Of several schedulers on one optimizer, the one that moved last sets the update count."""
    if run := run_of(scheduler.optimizer):
        _LAST_MOVED[run.progress] = weakref.ref(scheduler)


def set_update_count(scheduler: LRScheduler) -> None:
    """As an update begins. The counts differ where the schedule held, jumped or was not stepped."""
    if run := run_of(scheduler.optimizer):
        last_moved = _LAST_MOVED.get(run.progress)
        if last_moved is None or last_moved() in (scheduler, None):
            run.progress.update = scheduler.last_epoch


class AppliedUpdates:
    """For `hold_on_skip`: whether an update was applied since the schedule last moved.

    It goes by each `optimizer.step()`, never by the total of skips. So the schedule holds where a
    GradScaler left out that call, and not a second time where a trainer left out
    `scheduler.step()`. An update whose outcome is still on the device counts as applied, and
    `settle` tells when that was wrong.

    Attributes:
        is_due: Whether an update was applied that the schedule has not moved on from.
    """

    def __init__(self, is_due: bool = False) -> None:
        self.is_due = is_due
        self._skipped_before: int | None = None
        self._was_skipped: Callable[[bool], bool | None] | None = None
        """Of the last update. Unless told to wait, it gives None while only the device knows."""
        self._is_counted, self._idle_calls = False, 0

    def begin(self, optimizer: Optimizer) -> None:
        """An update starts. Call `settle` first."""
        if self._skipped_before is None and (run := run_of(optimizer)):
            self._skipped_before = run.progress.settled().skipped

    def end(self, optimizer: Optimizer) -> None:
        before, self._skipped_before = self._skipped_before, None
        # A GradScaler hands torch's fused optimizers its flag, and they skip on the device.
        run, overflow = run_of(optimizer), getattr(innermost(optimizer), "found_inf", None)

        def was_skipped(wait: bool) -> bool | None:
            if run and before is not None:
                return run.progress.settled(wait).skipped > before or (False if wait else None)
            if isinstance(overflow, Tensor):
                return bool(overflow) if wait or overflow.is_cpu else None
            return False

        self._was_skipped, self._is_counted, self._idle_calls = was_skipped, False, 0

    def advances(self) -> bool:
        """Whether this `scheduler.step()` moves on. It never waits for the device."""
        if self.is_due:
            self.is_due, self._was_skipped = False, None
            return True
        if self._was_skipped is None or self._is_counted:
            self._count_idle_call()
            return False
        if (was_skipped := self._was_skipped(False)) is None:
            self._is_counted = True
        else:
            self._was_skipped = None
        return not was_skipped

    def settle(self) -> bool:
        """Waits for the last outcome. True where the schedule has to go back by one update."""
        if self._was_skipped is None:
            return False
        was_skipped, self._was_skipped = bool(self._was_skipped(True)), None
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
