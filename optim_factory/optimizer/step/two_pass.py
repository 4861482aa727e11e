"""LAMB's and Adafactor's path: one kernel measures norms, and another moves the weights.

The ranks add up the norms between the two. Adafactor first advances its matrices' state by row and
by column, which the ranks average.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from operator import attrgetter
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from optim_factory.distributed import regions
from optim_factory.optimizer.params.table import ParamTable
from optim_factory.optimizer.step.context import StepContext
from optim_factory.optimizer.step.group_step import GroupStep
from optim_factory.optimizer.step.sums import (
    PartialSum,
    add_up_over_ranks,
    add_up_rows_over_ranks,
    on_device,
)
from optim_kernels.ops.lists import pick
from optim_kernels.ops.updates import Adafactor, Lamb

_SHAPE, _LAYOUT = attrgetter("shape"), attrgetter("shape", "dtype")
_MEANS: WeakKeyDictionary[ParamTable, dict[int, tuple[object, list[Tensor]]]] = WeakKeyDictionary()
"""By a step's first member: the layout of its `row_var` tensors, and the room for their means."""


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
        squares = _squares_of_whole_parameters(squares, table)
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
    return rule.trusts(squares / on_device(sizes, step.device).unsqueeze(1))


def _with_new_factors(step: GroupStep, table: ParamTable) -> GroupStep:
    """Advances `row_var` and `col_var`, and adds each matrix's mean of `row_var` to the shards."""
    if not (reduced := step.shards.reduced):
        return step
    means = _room_for_means(step, table)
    step = replace(step, shards=replace(step.shards, reduced=(*reduced, means)))
    if shards := step.without_empty(table).shards:
        step.backend.advance_factors(step.update, shards, step.decision)
    return step


def _room_for_means(step: GroupStep, table: ParamTable) -> list[Tensor]:
    """One number for each matrix. Allocating them at every step would slow small matrices down."""
    row_vars, kept = step.shards.reduced[0], _MEANS.setdefault(table, {})
    layout, first = list(map(_LAYOUT, row_vars)), step.members[0]
    if first not in kept or kept[first][0] != layout:
        with torch.inference_mode(False):
            kept[first] = layout, [each.new_empty(*each.shape[:-2], 1, 1) for each in row_vars]
    return kept[first][1]


def _average_factors_over_ranks(steps: Sequence[GroupStep], table: ParamTable) -> None:
    """Each rank has taken the means over its own elements, and counts by its share of the elements.

    A parameter without a gradient takes part too, as in `_squares_of_whole_parameters`.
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


def _squares_of_whole_parameters(
    squares: Mapping[GroupStep, Tensor], table: ParamTable
) -> dict[GroupStep, Tensor]:
    """Every sharded parameter takes part in the all-reduce, with or without a gradient.

    So ranks that disagree on which gradients exist do not hang, and can report it.
    """
    rows = {step: on_device(tuple(step.indices), table.home) for step in squares}
    whole = torch.zeros(len(table.params), 2, dtype=table.wide, device=table.home)
    for step, sums in squares.items():
        whole.index_copy_(0, rows[step], sums.to(whole))
    add_up_rows_over_ranks(whole, table)
    return {step: whole.index_select(0, rows[step]).to(sums) for step, sums in squares.items()}
