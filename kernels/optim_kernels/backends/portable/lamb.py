"""LAMB's two passes in plain torch. Between them, the caller computes the trust ratios."""

from __future__ import annotations

import torch
from torch import Tensor

from optim_kernels.ops.chunks import chunks_of
from optim_kernels.ops.operands import ParamShard, StepDecision
from optim_kernels.ops.precision import Fp32View, wide_sum
from optim_kernels.ops.updates import Lamb, Update, debias


def measure(update: Update, shard: ParamShard, decision: StepDecision, limit: int) -> Tensor:
    """Advances the moments. Returns ‖w‖² and ‖a‖², with a taken from the rounded moments."""
    lamb = update.fused
    assert isinstance(lamb, Lamb)
    own, sums = shard._replace(moments=update.split_moments(shard)[0]), []
    for _, chunk in chunks_of(own, limit):
        p = Fp32View(chunk, decision)
        p.moments[0].lerp_(p.grad, 1 - lamb.beta1)
        p.moments[1].mul_(lamb.beta2).addcmul_(p.grad, p.grad, value=1 - lamb.beta2)
        p.store_moments()
        p = Fp32View(chunk, StepDecision())
        sums.append(torch.stack([_sum(p.weight.square()), _sum(_adam(lamb, p).square_())]))
    return torch.stack(sums).sum(0)


def descend(
    update: Update, shard: ParamShard, trust: Tensor, decision: StepDecision, limit: int
) -> None:
    lamb = update.fused
    assert isinstance(lamb, Lamb)
    for _, chunk in chunks_of(shard, limit):
        direction = _adam(lamb, Fp32View(chunk, StepDecision())).mul_(trust)
        p = Fp32View(chunk._replace(moments=update.split_moments(chunk)[1], scales=()), decision)
        with update.averaging([p]):
            update.descend(p, direction)
        p.store()


def _adam(lamb: Lamb, p: Fp32View) -> Tensor:
    m, v = p.moments[:2]
    if lamb.bias_correction:
        root = (v / debias(lamb.beta2, p.step)).sqrt_().add_(lamb.eps)
        root.mul_(debias(lamb.beta1, p.step))
    else:
        root = v.sqrt().add_(lamb.eps)
    return (m / root).add_(p.weight, alpha=lamb.weight_decay)


def _sum(terms: Tensor) -> Tensor:
    return wide_sum(terms, tuple(range(terms.ndim)))
