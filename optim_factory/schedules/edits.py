"""Tells an edit of a group's learning rate, by a program or a callback, from other writes."""

from __future__ import annotations

import weakref

from torch import Tensor
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from optim_factory._compat import SchedulerBase, had_torchs_scheduler
from optim_factory.optimizer.params.table import Group
from optim_factory.optimizer.run import run_of
from optim_factory.optimizer.torch_schedulers import innermost, schedulers_of

_SEARCHES_IN_A_ROW = 3  # Some loops edit at every update, and a search is slow.


class EditWatch:
    def __init__(self) -> None:
        self._written: list[tuple[Group, float | None, float | None]] = []
        """Each group with its `lr` and `initial_lr`. torch's load replaces the groups."""
        self._peers: weakref.WeakSet[LRScheduler] = weakref.WeakSet()
        self._edits_in_a_row = 0
        self._is_edited = False

    def note(self, groups: list[Group]) -> None:
        """The groups' learning rates, as they are now, are no edits."""
        self._written = [(g, _read(g["lr"]), _read(g.get("initial_lr"))) for g in groups]

    @property
    def is_in_charge(self) -> bool:
        """False from another scheduler's write until this one writes again."""
        return bool(self._written)

    def end_update(self) -> None:
        self._edits_in_a_row = self._edits_in_a_row + 1 if self._is_edited else 0
        self._is_edited = False

    def edits(self, scheduler: LRScheduler) -> dict[int, str]:
        """By the index of each edited group, the key that counts: `initial_lr` wins over `lr`."""
        pairs = zip(scheduler.optimizer.param_groups, self._written, strict=False)
        edits = {
            index: "lr" if _read(group["initial_lr"]) == initial else "initial_lr"
            for index, (group, (noted, rate, initial)) in enumerate(pairs)
            if group is noted and "initial_lr" in group
            if (_read(group["lr"]), _read(group["initial_lr"])) != (rate, initial)
        }
        if edits and (run := run_of(scheduler.optimizer)) and run.progress.unfinished == "step()":
            return {}  # The optimizer has written them itself, before calling super().step().
        if edits and self._is_a_peers_write(scheduler):
            self._written = []
            return {}
        self._is_edited |= bool(edits)
        return edits

    def _is_a_peers_write(self, scheduler: LRScheduler) -> bool:
        optimizer = innermost(scheduler.optimizer)
        rates = [_read(group["lr"]) for group in optimizer.param_groups]

        def is_explained() -> bool:
            return any(list(map(_read, peer.get_last_lr())) == rates for peer in self._peers)

        if not is_explained() and self._edits_in_a_row < _SEARCHES_IN_A_ROW:
            found = schedulers_of(optimizer)
            if scheduler not in found:  # gc.freeze() hides it, and so perhaps its peers.
                return had_torchs_scheduler(optimizer)
            self._peers.update(s for s in found if s is not scheduler and not _cuts_once(s))
        return is_explained()


def _read(rate: float | Tensor | None) -> float | None:
    """None for a tensor on an accelerator, since reading it would wait for the device."""
    return None if rate is None or (isinstance(rate, Tensor) and not rate.is_cpu) else float(rate)


def _cuts_once(scheduler: LRScheduler) -> bool:
    """torch's `ReduceLROnPlateau` writes a cut once and means it to last, which is an edit."""
    return isinstance(scheduler, ReduceLROnPlateau) and not isinstance(scheduler, SchedulerBase)
