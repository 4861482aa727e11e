"""Launches an elementwise C kernel on shards of any memory layout, and counts what ran."""

from __future__ import annotations

import ctypes
from collections import Counter
from collections.abc import Callable, Sequence
from operator import attrgetter

from torch import Tensor

from optim_kernels.backends.cpu import tables
from optim_kernels.ops.operands import ParamShard, StepDecision
from optim_kernels.ops.shards import Shards
from optim_kernels.ops.updates import Update

Launch = Callable[[Sequence[int], ctypes.Array[ctypes.c_int64]], None]
"""Runs a kernel, given the indices of some shards and the table of their rows."""
Written = Callable[[ParamShard], Sequence[Tensor]]
"""The tensors of a shard that a kernel writes to."""


class Launcher:
    """Holds a back end's library, and adds to its `ran` under its `name`."""

    def __init__(self, native: ctypes.CDLL, name: str, ran: Counter[tuple[str, str]]) -> None:
        self.native, self._name, self._ran = native, name, ran

    def count(self, operation: str, count: int) -> None:
        if count:
            self._ran[operation, self._name] += count

    def sweep(
        self,
        operation: str,
        shards: Shards,
        written: Written,
        launch: Launch,
        averages: bool = False,
    ) -> list[int]:
        """Launch an elementwise kernel on the shards that it takes; return the others' indices."""
        rows, taken, odd, _ = tables.shard_table(shards, averages)
        launch(taken, rows)
        left = []
        for index in odd:
            with tables.staged(shards[index], written(shards[index])) as shard:
                rows, taken, _, _ = tables.shard_table(Shards.of([shard]), averages)
                if taken and len(shard.moments) == len(shards.moments):
                    launch([index], rows)
                else:
                    left.append(index)
        self.count(operation, len(shards) - len(left))
        return left


all_outputs: Written = attrgetter("outputs")


def moments_and_scales(shard: ParamShard) -> Sequence[Tensor]:
    return (*shard.moments, *(each for each in shard.scales if each is not None))


def average_settings(update: Update) -> tuple[float, bool]:
    """The struct `Ema` of csrc/updates.h."""
    return update.ema_decay or 0, update.ema_warmup


def grad_scale(decision: StepDecision) -> float:
    return 1.0 if decision.scale is None else float(decision.scale)
