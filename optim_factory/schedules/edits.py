"""Tells an edit of a group's learning rate, by a program or a callback, from other writes."""

from __future__ import annotations

import gc
import weakref
from collections.abc import Iterator

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from optim_factory._compat import SchedulerBase, has_stepped
from optim_factory.engine.table import Group
from optim_factory.schedules.optimizers import innermost


class EditWatch:
    def __init__(self) -> None:
        self._written: list[tuple[Group, float | None, float | None]] = []
        """Each group with its `lr` and `initial_lr`. torch's load replaces the groups."""
        self._peers: weakref.WeakSet[LRScheduler] = weakref.WeakSet()
        self._last_edit: int | None = None

    def note(self, groups: list[Group]) -> None:
        """The groups' learning rates, as they are now, are no edits."""
        self._written = [(g, _read(g["lr"]), _read(g.get("initial_lr"))) for g in groups]

    def edits(self, scheduler: LRScheduler) -> list[tuple[Group, str]]:
        """The edited groups, each with the key that counts: `initial_lr` wins over `lr`."""
        pairs = zip(scheduler.optimizer.param_groups, self._written, strict=False)
        edits = [
            (group, "lr" if _read(group.get("initial_lr")) == initial else "initial_lr")
            for group, (noted, rate, initial) in pairs
            if group is noted and "initial_lr" in group
            if (_read(group["lr"]), _read(group["initial_lr"])) != (rate, initial)
        ]
        if edits and self._is_a_peers_write(scheduler):
            self._written = []  # That scheduler is in charge until this one writes again.
            return []
        return edits

    def _is_a_peers_write(self, scheduler: LRScheduler) -> bool:
        rates = [_read(group["lr"]) for group in scheduler.optimizer.param_groups]

        def is_explained() -> bool:
            return any(list(map(_read, peer.get_last_lr())) == rates for peer in self._peers)

        if is_explained():
            return True
        if self._last_edit != scheduler.last_epoch - 1:  # Some loops edit at every update.
            self._peers.update(_other_schedulers(scheduler))
        self._last_edit = scheduler.last_epoch
        return is_explained()


def _read(rate: float | Tensor | None) -> float | None:
    """None for a tensor on an accelerator, since reading it would wait for the device."""
    return None if rate is None or (isinstance(rate, Tensor) and not rate.is_cpu) else float(rate)


def _other_schedulers(ours: LRScheduler) -> Iterator[LRScheduler]:
    """An optimizer does not know its schedulers, so only the garbage collector can list them.

    torch's `ReduceLROnPlateau` writes a cut once and means it to last, which makes it an edit.
    """
    optimizer = innermost(ours.optimizer)
    for each in gc.get_objects():
        cls = type(each)
        if issubclass(cls, LRScheduler) and each is not ours and has_stepped(each):
            cuts_once = issubclass(cls, ReduceLROnPlateau) and not issubclass(cls, SchedulerBase)
            theirs = getattr(each, "optimizer", None)
            if isinstance(theirs, Optimizer) and innermost(theirs) is optimizer and not cuts_once:
                yield each
