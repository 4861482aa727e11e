"""What the elementwise, LAMB and matrix paths share while they apply one step."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from torch import Tensor

from optim_factory.optimizer.params.storage import in_turn
from optim_factory.optimizer.params.table import ParamTable
from optim_factory.optimizer.state.specs import State
from optim_factory.optimizer.step.stats import NormMeter
from optim_kernels.ops.lists import batched
from optim_kernels.ops.operands import ParamShard
from optim_kernels.ops.shards import Shards


class StepContext(NamedTuple):
    table: ParamTable
    state: Mapping[Tensor, State]
    aliased: frozenset[str]
    """The names of the parameters that share memory with another."""
    meter: NormMeter | None
    """Set where `track_stats` measures this step."""
    compiles: bool
    """Whether rules without a fused kernel are compiled."""

    def measuring(self, shards: Iterable[ParamShard]) -> contextlib.AbstractContextManager[None]:
        """Surrounds the code that moves these weights."""
        return self.meter.measuring(shards) if self.meter else contextlib.nullcontext()

    def batches(
        self, shards: Shards, indices: Sequence[int], limit: int | None = None
    ) -> Iterator[Sequence[int]]:
        """Consecutive runs of `shards`, each for one kernel call, which is measured if need be.

        Weights that share memory would race in one kernel, so they come in separate runs.

        Args:
            shards: The shards whose weights are to move.
            indices: The position of each shard's parameter in the table.
            limit: The most bytes of weights that a measured run copies.
        """
        params = self.table.params
        for run in in_turn(range(len(shards)), self.aliased, lambda i: params[indices[i]].name):
            batches: Iterable[Sequence[int]] = [run]
            if self.meter and limit:
                most = min(limit, 4 * self.meter.limit)
                batches = batched(run, lambda i: 4 * shards.weights[i].numel(), most)
            for batch in batches:
                with self.measuring(map(shards.__getitem__, batch)):
                    yield batch
