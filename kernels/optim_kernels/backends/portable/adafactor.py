"""Adafactor's passes in plain torch. `Adafactor` in `ops.updates` lists the state they take."""

from __future__ import annotations

import torch
from torch import Tensor

from optim_kernels.ops.chunks import chunks_of
from optim_kernels.ops.operands import Index, ParamShard, StepDecision
from optim_kernels.ops.precision import Fp32View, wide_sum
from optim_kernels.ops.updates import Adafactor, Update


def advance_factors(update: Update, shard: ParamShard, decision: StepDecision, limit: int) -> None:
    """Advances the running means of g² by row and by column, and takes the mean of the first."""
    row_var, col_var, means = shard.reduced
    ndim, (height, width) = shard.weight.ndim, shard.weight.shape[-2:]
    sums: list[Tensor] = []
    for index, chunk in chunks_of(shard, limit):
        squares = (p := Fp32View(chunk, decision)).grad.square()
        parts = [wide_sum(squares, (dim,)) for dim in (ndim - 1, ndim - 2)]
        sums = sums or [parts[0].new_zeros(each.shape) for each in (row_var, col_var)]
        for total, part in zip(sums, parts, strict=True):
            _part(total, index).add_(part)
    gain = p.step ** _rule(update).beta2_decay
    for kept, total, count in zip((row_var, col_var), sums, (width, height), strict=True):
        decision.write(kept, kept.lerp(total.div_(count).to(kept.dtype), gain))
    means.copy_(wide_sum(row_var, (ndim - 2,)) / height)


def measure(update: Update, shard: ParamShard, decision: StepDecision, limit: int) -> Tensor:
    """Advances a vector's V. Returns ‖w‖² and ‖a‖²."""
    rule, sums = _rule(update), []
    for index, chunk in chunks_of(shard._replace(moments=update.split_moments(shard)[0]), limit):
        p = Fp32View(chunk, decision)
        if not shard.reduced:
            p.moments[0].lerp_(p.grad.square(), p.step**rule.beta2_decay)
            p.store_moments()
        squares = p.weight.square(), _normalized(rule, chunk, index, p.grad).square_()
        sums.append(torch.stack([wide_sum(each, tuple(range(each.ndim))) for each in squares]))
    return torch.stack(sums).sum(0)


def descend(
    update: Update, shard: ParamShard, trust: Tensor, decision: StepDecision, limit: int
) -> None:
    rule = _rule(update)
    for index, chunk in chunks_of(shard, limit):
        p = Fp32View(chunk._replace(moments=update.split_moments(chunk)[1]), decision)
        cut = update.lr * p.step**0.5 if rule.relative_step else 1.0
        factor = trust / (cut.clamp_min(1) if isinstance(cut, Tensor) else max(cut, 1.0))
        with update.averaging([p]):
            update.descend(p, _normalized(rule, chunk, index, p.grad).mul_(factor))
        p.store()


def _normalized(rule: Adafactor, chunk: ParamShard, index: Index | None, grad: Tensor) -> Tensor:
    """a = g/√V, where a matrix's V is row_var · col_var / mean(row_var)."""
    least_mean, least_variance = rule.floors(grad.dtype)
    if not chunk.reduced:
        return chunk.moments[0].clamp_min(least_variance).rsqrt_().mul_(grad)
    row_var, col_var, means = (_part(each, index) for each in chunk.reduced)
    variance = row_var / means.clamp_min(least_mean) * col_var
    return variance.clamp_min_(least_variance).rsqrt_().mul_(grad)


def _part(reduced: Tensor, index: Index | None) -> Tensor:
    """The values that belong to the chunk at `index`."""
    spans = zip(index or (), reduced.shape, strict=False)
    return reduced[tuple(span if size > 1 else slice(None) for span, size in spans)]


def _rule(update: Update) -> Adafactor:
    assert isinstance(update.fused, Adafactor)
    return update.fused
