"""LAMB's fused step: one pass measures, the ranks add up their sums, and a second pass descends."""

from __future__ import annotations

import functools
from collections.abc import Mapping

import torch
from torch import Tensor

from optim_factory.optimizer.params.table import ParamTable
from optim_factory.optimizer.step.jobs import Jobs, Stepper
from optim_factory.optimizer.step.stats import Meter
from optim_kernels.ops.operands import StepDecision
from optim_kernels.ops.updates import Lamb, trust_ratios


def run(
    jobs: Mapping[Stepper, Jobs],
    table: ParamTable,
    decisions: Mapping[Stepper, StepDecision],
    aliased: frozenset[str],
    meter: Meter,
) -> None:
    jobs = {stepper: own.with_elements(table) for stepper, own in jobs.items()}
    squares = {
        stepper: table.backend(stepper.device).lamb_measure(
            stepper.update, own.shards, decisions[stepper]
        )
        for stepper, own in jobs.items()
        if own.places
    }
    if jobs and table.sharded:
        squares = _added_up_over_ranks(squares, jobs, table)
    for stepper, sums in squares.items():
        lamb = stepper.update.fused
        assert isinstance(lamb, Lamb)
        backend, own = table.backend(stepper.device), jobs[stepper]
        trusts = trust_ratios(lamb, sums)
        for run in own.in_turn(table, aliased, meter):
            shards, some = own.shards.select(run), trusts[run[0] : run[-1] + 1]
            with meter.watching(shards):
                backend.lamb_descend(stepper.update, shards, some, decisions[stepper])


def _added_up_over_ranks(
    squares: Mapping[Stepper, Tensor], jobs: Mapping[Stepper, Jobs], table: ParamTable
) -> dict[Stepper, Tensor]:
    """One all-reduce, with a row for every sharded parameter, to which one replica contributes.

    So ranks that disagree on which gradients exist still send as much, and live to report it.
    """
    assert table.ranks
    rows = {stepper: _index(tuple(jobs[stepper].places), table.home) for stepper in squares}
    whole = torch.zeros(len(table.params), 2, dtype=table.wide, device=table.home)
    for stepper, sums in squares.items():
        whole.index_copy_(0, rows[stepper], sums.to(whole))
    sharded = _index(tuple(table.sharded), table.home)
    own = _index(tuple(table.first_replicas), table.home)
    sent = torch.zeros_like(whole).index_copy_(0, own, whole.index_select(0, own))
    whole.index_copy_(0, sharded, *table.ranks.totals([sent.index_select(0, sharded)]))
    return {s: whole.index_select(0, rows[s]).to(sums) for s, sums in squares.items()}


@functools.lru_cache(maxsize=256)
def _index(rows: tuple[int, ...], device: torch.device) -> Tensor:
    """Kept, since the copy to a device may wait for it."""
    return torch.tensor(rows, dtype=torch.int64, device="cpu").to(device, non_blocking=True)
