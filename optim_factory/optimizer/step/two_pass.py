"""LAMB's and Adafactor's path: one kernel measures norms, and another moves the weights.

The ranks add up the norms between the two. Adafactor first advances its matrices' state by row and
by column, which the ranks average.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from operator import attrgetter

import torch
from torch import Tensor

from optim_factory.distributed import regions
from optim_factory.optimizer.params.table import ParamTable
from optim_factory.optimizer.step.context import StepContext
from optim_factory.optimizer.step.group_step import GroupStep
from optim_factory.optimizer.step.sums import PartialSum, add_up_over_ranks
from optim_kernels.ops.lists import pick
from optim_kernels.ops.updates import Adafactor, Lamb

_SHAPE = attrgetter("shape")


def run(steps: Sequence[GroupStep], context: StepContext) -> None:
    table = context.table
    steps = [_with_new_factors(step, table) for step in steps]
    if table.sharded:
        _average_factors_over_ranks(steps, table)
    squares = {
        step: step.backend.measure(step.update, step.shards, step.decision)
        for step in (step.without_empty(table) for step in steps)
        if step.indices
    }
    if steps and table.sharded:
        squares = _added_up_over_ranks(squares, table)
    for step, sums in squares.items():
        trusts = _trusts(step, sums, table)
        for batch in context.batches(step.shards, step.indices, step.backend.batch_bytes):
            shards, own = step.shards.select(batch), trusts[batch[0] : batch[-1] + 1]
            step.backend.descend(step.update, shards, own, step.decision)


def _trusts(step: GroupStep, squares: Tensor, table: ParamTable) -> Tensor:
    rule = step.update.fused
    if isinstance(rule, Lamb):
        return rule.trusts(squares)
    assert isinstance(rule, Adafactor)
    sizes = tuple(map(math.prod, map(_SHAPE, pick(table.params, step.indices))))
    return rule.trusts(squares / _on_device(sizes, step.device).unsqueeze(1))


def _with_new_factors(step: GroupStep, table: ParamTable) -> GroupStep:
    """Advances `row_var` and `col_var`, and adds each matrix's mean of `row_var` to the shards."""
    if not (reduced := step.shards.reduced):
        return step
    shapes = map(_one_for_each_matrix, map(_SHAPE, reduced[0]))
    means = list(map(Tensor.new_empty, reduced[0], shapes))
    step = replace(step, shards=replace(step.shards, reduced=(*reduced, means)))
    if shards := step.without_empty(table).shards:
        step.backend.advance_factors(step.update, shards, step.decision)
    return step


@functools.cache
def _one_for_each_matrix(shape: torch.Size) -> tuple[int, ...]:
    return (*shape[:-2], 1, 1)


def _average_factors_over_ranks(steps: Sequence[GroupStep], table: ParamTable) -> None:
    """Each rank has taken the means over its own elements, and counts by its share of the elements.

    A parameter without a gradient takes part too, for the reason that `_added_up_over_ranks` gives.
    """
    sums, results = [], []
    for step in (step for step in steps if step.shards.reduced):
        factors = dict(zip(step.indices, zip(*step.shards.reduced, strict=True), strict=True))
        for index in step.members:
            info = table.params[index]
            last, held = len(info.shape) - 1, regions.extents(info.region)
            for place, dims in enumerate([(last,), (last - 1,), (last - 1, last)]):
                if not (info.layout and info.layout.cuts_any(dims)):
                    continue
                shape = regions.extents(regions.collapsed(info.region, dims))
                part = torch.zeros(shape, dtype=table.wide, device=step.device)
                sums.append(PartialSum(info, dims, part))
                if index in factors:
                    results.append((step.decision, own := factors[index][place], part))
                    if index not in table.empty:
                        part.add_(own, alpha=math.prod(held[d] / info.shape[d] for d in dims))
    assert table.ranks
    add_up_over_ranks(sums, table.ranks)
    for decision, own, average in results:
        decision.write(own, average.to(own.dtype))


def _added_up_over_ranks(
    squares: Mapping[GroupStep, Tensor], table: ParamTable
) -> dict[GroupStep, Tensor]:
    """One all-reduce, to which only the first replica of each parameter contributes.

    It has a row for every sharded parameter, with or without a gradient. So ranks that disagree on
    which gradients exist do not hang, and can report it.
    """
    assert table.ranks
    rows = {step: _on_device(tuple(step.indices), table.home) for step in squares}
    whole = torch.zeros(len(table.params), 2, dtype=table.wide, device=table.home)
    for step, sums in squares.items():
        whole.index_copy_(0, rows[step], sums.to(whole))
    sharded = _on_device(tuple(table.sharded), table.home)
    own = _on_device(tuple(table.first_replicas), table.home)
    sent = torch.zeros_like(whole).index_copy_(0, own, whole.index_select(0, own))
    whole.index_copy_(0, sharded, *table.ranks.totals([sent.index_select(0, sharded)]))
    return {step: whole.index_select(0, rows[step]).to(sums) for step, sums in squares.items()}


@functools.lru_cache(maxsize=256)
def _on_device(values: tuple[int, ...], device: torch.device) -> Tensor:
    """Cached, since a copy to an accelerator may wait for it."""
    return torch.tensor(values, dtype=torch.int64, device="cpu").to(device, non_blocking=True)
