"""LAMB's two passes in plain torch, and the trust ratio that lies between them."""

from __future__ import annotations

import torch
from torch import Tensor

from optim_kernels.ops.operands import ParamShard, StepDecision
from optim_kernels.ops.pieces import pieces
from optim_kernels.ops.precision import Fp32View
from optim_kernels.ops.sums import wide_sum
from optim_kernels.ops.updates import Lamb, Update, debias


def trust_ratios(lamb: Lamb, squares: Tensor) -> Tensor:
    """min(‖w‖, cap)/(‖a‖ + eps), or 1 where either norm is 0, from rows of ‖w‖² and ‖a‖²."""
    w_norm, a_norm = squares.sqrt().unbind(1)
    trust = w_norm.clamp_max(lamb.max_weight_norm) / (a_norm + lamb.eps)
    return torch.where((w_norm > 0) & (a_norm > 0), trust, 1.0)


def measure(update: Update, shard: ParamShard, decision: StepDecision, limit: int) -> Tensor:
    """Advances the moments, and returns ‖w‖² and ‖a‖² from the moments as they are stored."""
    lamb = update.fused
    assert isinstance(lamb, Lamb)
    own, sums = shard._replace(moments=update.split_moments(shard)[0]), []
    for _, piece in pieces(own, limit):
        p = Fp32View(piece, decision)
        p.moments[0].lerp_(p.grad, 1 - lamb.beta1)
        p.moments[1].mul_(lamb.beta2).addcmul_(p.grad, p.grad, value=1 - lamb.beta2)
        p.store_moments()
        p = Fp32View(piece, StepDecision())
        sums.append(torch.stack([_sum(p.weight.square()), _sum(_adam(lamb, p).square_())]))
    return torch.stack(sums).sum(0)


def descend(
    update: Update, shard: ParamShard, trust: Tensor, decision: StepDecision, limit: int
) -> None:
    lamb = update.fused
    assert isinstance(lamb, Lamb)
    for _, piece in pieces(shard, limit):
        direction = _adam(lamb, Fp32View(piece, StepDecision())).mul_(trust)
        p = Fp32View(piece._replace(moments=update.split_moments(piece)[1], scales=()), decision)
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
