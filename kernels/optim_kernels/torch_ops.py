"""The portable back end's heavier pieces, built from torch's own operators."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from optim_kernels import _compat
from optim_kernels.operands import chunks
from optim_kernels.precision import Fp32View
from optim_kernels.updates import Adam, Update, debias

_BLOCK_ROWS = 128  # Thinner strips waste less of the triangle but run below the GEMM rate.
_NORM_SLICE = 1 << 18  # A longer float32 sum loses digits on CPU.
_COPY_ELEMENTS = 1 << 24


def symmetric(a: Tensor, b: Tensor, alpha: float, beta: float) -> Tensor:
    """alpha·ab + beta·a: strips of the lower triangle, then its mirror image."""
    count, n, _ = a.shape
    out = a.new_empty(count, n, n)
    # On an accelerator each strip is a launch, which only large matrices pay for.
    rows = _BLOCK_ROWS if a.device.type == "cpu" else max(1024, -(-n // 4))
    lower = torch.ones(min(rows, n), min(rows, n), dtype=torch.bool, device=a.device).tril_()
    for top in range(0, n, rows):
        end = min(top + rows, n)
        addend = a[:, top:end, :end] if beta else a.new_zeros(())
        strip = torch.baddbmm(addend, a[:, top:end], b[:, :, :end], beta=beta, alpha=alpha)
        left, corner = strip[:, :, :top], strip[:, :, top:]
        out[:, top:end, :top] = left
        out[:, :top, top:end] = left.mT
        out[:, top:end, top:end] = torch.where(lower[: end - top, : end - top], corner, corner.mT)
    return out


def product(a: Tensor, b: Tensor, beta: float) -> Tensor:
    """ab + beta·b for a symmetric `a`, laid out like `b`."""
    if not b.is_contiguous() and b.mT.is_contiguous():
        return torch.baddbmm(b.mT, b.mT, a, beta=beta).mT
    return torch.baddbmm(b, a, b, beta=beta)


def norm(tensors: Sequence[Tensor]) -> Tensor:
    """The L2 norm of all elements, finite wherever they are."""
    device = tensors[0].device.type
    if device == "cpu":
        slices = [part for tensor in tensors for part in _slices(tensor)]
        quick = _norm_of_norms([_norm(part, torch.float32) for part in slices])
        if 1e-10 < float(quick) < math.inf:
            return quick
        return _norm_of_norms([_norm(part, torch.float64) for part in slices])
    if device == "cuda":
        return _norm_of_norms(_compat.foreach_norm(list(tensors), 2, dtype=torch.float64))
    # Without float64, divide by the largest element so that the squares cannot overflow.
    peaks = _compat.foreach_norm(list(tensors), math.inf, dtype=torch.float32)
    peak = torch.stack(peaks).amax().clamp_min(1.0)
    norms: list[Tensor] = []
    for chunk in chunks(tensors, Tensor.numel, _COPY_ELEMENTS):
        norms += _compat.foreach_norm(_compat.foreach_div([t.float() for t in chunk], peak))
    return peak * _norm(torch.stack(norms), torch.float32)


def _slices(tensor: Tensor) -> Sequence[Tensor]:
    return tensor.reshape(-1).split(_NORM_SLICE) if tensor.numel() > _NORM_SLICE else (tensor,)


def _norm(tensor: Tensor, at_least: torch.dtype) -> Tensor:
    dtype = torch.promote_types(tensor.dtype, at_least)
    return torch.linalg.vector_norm(tensor, dtype=dtype)  # type: ignore[no-any-return]


def _norm_of_norms(norms: Sequence[Tensor]) -> Tensor:
    return _norm(torch.stack(list(norms)), torch.float64)


def fused_adam(adam: Adam, update: Update, views: Sequence[Fp32View]) -> None:
    """torch's fused kernel, which is only right on dense tensors of one dtype and layout."""
    device = views[0].weight.device
    steps = (torch.as_tensor(p.step, dtype=torch.float32, device=device) for p in views)
    launch_fused_adam(
        adam,
        update,
        [
            (p.weight, p.grad.contiguous(), *p.moments[:2], step)
            for p, step in zip(views, steps, strict=True)
        ],
    )
    # The kernel does not tell autograd that graphs which saved these weights are stale.
    torch.autograd.graph.increment_version([p.weight for p in views])


def launch_fused_adam(adam: Adam, update: Update, operands: Sequence[Sequence[Any]]) -> None:
    """The bare operator, on a weight, a gradient, two moments and a step count for each tensor."""
    weights, grads, firsts, seconds, steps = map(list, zip(*operands, strict=True))
    kernel = _compat.fused_adam_ if adam.l2 else _compat.fused_adamw_
    kernel(
        weights,
        grads,
        firsts,
        seconds,
        [],
        steps,
        lr=update.lr,
        beta1=adam.beta1,
        beta2=adam.beta2,
        weight_decay=adam.l2 or update.weight_decay,
        eps=adam.eps,
        amsgrad=False,
        maximize=False,
    )


def suits_fused_adam(p: Fp32View) -> bool:
    tensors, wanted = (p.weight, *p.moments), (torch.float32, p.weight.shape)
    return all((t.dtype, t.shape) == wanted and t.is_contiguous() for t in tensors)


def foreach_adam(adam: Adam, update: Update, views: Sequence[Fp32View]) -> None:
    """Adam from torch's operators on lists of tensors."""
    w, g = [p.weight for p in views], [p.grad for p in views]
    m, v = [p.moments[0] for p in views], [p.moments[1] for p in views]
    if adam.l2:
        g = list(_compat.foreach_add(g, w, alpha=adam.l2))
    else:
        _compat.foreach_mul_(w, 1 - update.lr * update.weight_decay)
    _compat.foreach_lerp_(m, g, 1 - adam.beta1)
    _compat.foreach_mul_(v, adam.beta2)
    _compat.foreach_addcmul_(v, g, g, 1 - adam.beta2)
    second: list = [debias(adam.beta2, p.step) for p in views]  # type: ignore[type-arg]
    root = _compat.foreach_div(v, second)
    _compat.foreach_sqrt_(root)
    _compat.foreach_add_(root, adam.eps)
    moves = _compat.foreach_div(m, root)
    rates: list = [update.lr / debias(adam.beta1, p.step) for p in views]  # type: ignore[type-arg]
    _compat.foreach_mul_(moves, rates)
    _compat.foreach_sub_(w, moves)
