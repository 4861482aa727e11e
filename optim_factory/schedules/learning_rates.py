"""Writes the groups' learning rates, and tells a program's edit of one from other writes."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from optim_factory._compat import SchedulerBase, had_torchs_scheduler
from optim_factory.call_stack import in_dcps_dummy_step
from optim_factory.errors import logger
from optim_factory.optimizer.params.table import Group
from optim_factory.optimizer.run import lr_group_names, run_of
from optim_factory.optimizer.torch_schedulers import innermost, schedulers_of

_SEARCHES_IN_A_ROW = 3  # Some loops edit at every update, and a search for schedulers is slow.

Edits = dict[int, tuple[float, float]]
"""By the index of an edited group: its `initial_lr`, and the value that stands in for it."""


class LearningRates:
    """Remembers what it wrote into each group, so that it can see what was changed since.

    An edit never changes `initial_lr`, since a hand-written warm-up computes each edit from that.
    """

    def __init__(self, optimizer: Optimizer, edited: Edits) -> None:
        self.edited = edited
        self._optimizer = optimizer
        self._first_lr = optimizer.param_groups[0]["lr"]
        self._other_schedulers: weakref.WeakSet[LRScheduler] = weakref.WeakSet()
        self._edits_in_a_row, self._has_new_edit = 0, False
        self.accept()

    def write(self, rates: Sequence[float | Tensor]) -> None:
        groups = self._optimizer.param_groups
        _separate_tensors([*groups, self._optimizer.defaults])
        for group, rate in zip(groups, rates, strict=True):
            if "initial_lr" not in group:
                group["initial_lr"] = float(group["lr"])
            if isinstance(group["lr"], Tensor):
                group["lr"].fill_(rate)
            else:
                group["lr"] = rate
        self._first_lr = groups[0]["lr"]
        self.accept()

    def accept(self) -> None:
        """The groups' learning rates, as they are now, are no edits."""
        groups = self._optimizer.param_groups
        self._seen = [(g, _read(g["lr"]), _read(g.get("initial_lr"))) for g in groups]

    def accept_optimizers_writes(self) -> None:
        """Some packages' optimizers set `lr` in `step()`, for a warm-up of their own."""
        run, module = run_of(self._optimizer), type(innermost(self._optimizer)).__module__
        if not ((run and run.rules) or module.startswith("torch.optim.")):
            self.accept()

    def hand_over(self) -> None:
        """Another scheduler sets the learning rates, so nothing is an edit until the next write."""
        self._seen = []

    @property
    def is_in_charge(self) -> bool:
        return bool(self._seen)

    def is_dummy_step(self) -> bool:
        """A warm-up may start at zero as DCP's step does, but with the very object we wrote."""
        lr = self._optimizer.param_groups[0]["lr"]
        is_replaced = lr is not self._first_lr and _read(lr) == 0
        return is_replaced and in_dcps_dummy_step()

    def end_update(self) -> None:
        self._edits_in_a_row = self._edits_in_a_row + 1 if self._has_new_edit else 0
        self._has_new_edit = False

    def take_edits(self, scheduler: LRScheduler, factor_of: Callable[[str], float]) -> bool:
        """Makes new edits last, and says whether there were any. `initial_lr` wins over `lr`.

        `factor_of` gives, for an lr group, the multiplier that an edited `lr` includes.
        """
        groups, t = self._optimizer.param_groups, scheduler.last_epoch
        if run := run_of(self._optimizer):
            run.follow_edits(groups)
        pairs = zip(groups, self._seen, strict=False)
        edits = {
            index: "lr" if _read(group["initial_lr"]) == initial else "initial_lr"
            for index, (group, (seen, lr, initial)) in enumerate(pairs)
            if group is seen and "initial_lr" in group  # torch's load replaces the groups.
            if (_read(group["lr"]), _read(group["initial_lr"])) != (lr, initial)
        }
        if t < 0 or not edits:
            return False
        if self._is_written_by_another(scheduler):
            self.hand_over()
            return False
        if not self.edited and "lr" in edits.values():
            logger.warning("A learning rate was edited at update %d. The schedule follows it.", t)
        self._has_new_edit, names = True, lr_group_names(self._optimizer)
        self.edited = {index: edit for index, edit in self.edited.items() if index not in edits}
        for index in (index for index, key in edits.items() if key == "lr"):
            peak = float(groups[index]["lr"]) / factor_of(names[index])
            self.edited[index] = float(groups[index]["initial_lr"]), peak
        return True

    def edits_in_force(self, initial_lrs: Sequence[float | Tensor]) -> Edits:
        """An edit ends when its group gets another `initial_lr`."""
        edits = ((index, edit) for index, edit in self.edited.items() if index < len(initial_lrs))
        return {index: edit for index, edit in edits if initial_lrs[index] == edit[0]}

    def restore_initial_lrs(self, saved: Sequence[tuple[float, float]]) -> None:
        """Corrects the groups that took a scheduled learning rate for their `initial_lr`.

        torch.distributed.checkpoint restores only the keys that a group already has, so an
        optimizer that is loaded before its scheduler exists gets `lr` back without `initial_lr`.
        """
        groups, run = self._optimizer.param_groups, run_of(self._optimizer)
        for index, (lr, initial) in enumerate(saved if len(saved) == len(groups) else ()):
            configured = (run and run.start and run.start.settings_of(index, groups[index])) or {}
            if groups[index].get("initial_lr") == lr != configured.get("lr"):
                groups[index]["initial_lr"] = initial

    def _is_written_by_another(self, scheduler: LRScheduler) -> bool:
        optimizer, others = innermost(self._optimizer), self._other_schedulers
        rates = [_read(group["lr"]) for group in optimizer.param_groups]

        def is_explained() -> bool:
            return any(list(map(_read, other.get_last_lr())) == rates for other in others)

        if not is_explained() and self._edits_in_a_row < _SEARCHES_IN_A_ROW:
            found = schedulers_of(optimizer)
            if scheduler not in found:  # gc.freeze() hides it, and so perhaps the others.
                return had_torchs_scheduler(optimizer)
            others.update(s for s in found if s is not scheduler and not _cuts_once(s))
        return is_explained()


def _read(rate: float | Tensor | None) -> float | None:
    """None for a tensor on an accelerator, since reading it would wait for the device."""
    return None if rate is None or (isinstance(rate, Tensor) and not rate.is_cpu) else float(rate)


def _cuts_once(scheduler: LRScheduler) -> bool:
    """torch's `ReduceLROnPlateau` writes a cut once and means it to last, which is an edit."""
    return isinstance(scheduler, ReduceLROnPlateau) and not isinstance(scheduler, SchedulerBase)


def _separate_tensors(holders: list[Group]) -> None:
    """torch hands one tensor lr to every group. The first keeps it, and the others get copies."""
    seen = set()
    for holder in holders:
        if isinstance(holder.get("lr"), Tensor):
            if id(holder["lr"]) in seen:
                holder["lr"] = holder["lr"].clone()
            seen.add(id(holder["lr"]))
