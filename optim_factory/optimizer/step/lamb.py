"""LAMB's path: one kernel measures norms, the ranks add them up, and another moves the weights."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from optim_factory.optimizer.params.table import ParamTable
from optim_factory.optimizer.step.context import StepContext
from optim_factory.optimizer.step.group_step import GroupStep
from optim_kernels.ops.updates import Lamb, trust_ratios


def run(steps: Sequence[GroupStep], context: StepContext) -> None:
    table = context.table
    squares = {
        step: step.backend.lamb_measure(step.update, step.shards, step.decision)
        for step in (step.without_empty(table) for step in steps)
        if step.indices
    }
    if steps and table.sharded:
        squares = _added_up_over_ranks(squares, table)
    for step, sums in squares.items():
        assert isinstance(step.update.fused, Lamb)
        trusts = trust_ratios(step.update.fused, sums)
        for batch in context.batches(step.shards, step.indices, step.backend.batch_bytes):
            shards, own = step.shards.select(batch), trusts[batch[0] : batch[-1] + 1]
            step.backend.lamb_descend(step.update, shards, own, step.decision)


def _added_up_over_ranks(
    squares: Mapping[GroupStep, Tensor], table: ParamTable
) -> dict[GroupStep, Tensor]:
    """One all-reduce, to which only the first replica of each parameter contributes.

    It has a row for every sharded parameter, with or without a gradient. So ranks that disagree on
    which gradients exist do not hang, and can report it.
    """
    assert table.ranks
    rows = {step: _index(tuple(step.indices), table.home) for step in squares}
    whole = torch.zeros(len(table.params), 2, dtype=table.wide, device=table.home)
    for step, sums in squares.items():
        whole.index_copy_(0, rows[step], sums.to(whole))
    sharded = _index(tuple(table.sharded), table.home)
    own = _index(tuple(table.first_replicas), table.home)
    sent = torch.zeros_like(whole).index_copy_(0, own, whole.index_select(0, own))
    whole.index_copy_(0, sharded, *table.ranks.totals([sent.index_select(0, sharded)]))
    return {step: whole.index_select(0, rows[step]).to(sums) for step, sums in squares.items()}


@functools.lru_cache(maxsize=256)
def _index(rows: tuple[int, ...], device: torch.device) -> Tensor:
    """Cached, since a copy to an accelerator may wait for it."""
    return torch.tensor(rows, dtype=torch.int64, device="cpu").to(device, non_blocking=True)
