"""The portable back end's matrix products and gradient norm."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from optim_kernels import _compat
from optim_kernels.newton_schulz.products import baddbmm
from optim_kernels.ops.chunks import split
from optim_kernels.ops.lists import batched

_BLOCK_ROWS = 128  # Thinner strips compute less of the upper triangle, but less efficiently.
_NORM_SLICE = 1 << 18  # A longer float32 sum loses digits on CPU.
COPY_ELEMENTS = 1 << 24
"""The most elements that one call of a norm gets, since it may copy them to a wider dtype."""


def symmetric(a: Tensor, b: Tensor, alpha: float, beta: float) -> Tensor:
    """alpha·ab + beta·a: strips of the lower triangle, then its mirror image."""
    count, n, _ = a.shape
    out = a.new_empty(count, n, n)
    # On an accelerator each strip costs a launch, which pays off only for large matrices.
    rows = _BLOCK_ROWS if a.device.type == "cpu" else max(1024, -(-n // 4))
    lower = torch.ones(min(rows, n), min(rows, n), dtype=torch.bool, device=a.device).tril_()
    for top in range(0, n, rows):
        end = min(top + rows, n)
        addend = a[:, top:end, :end] if beta else a.new_zeros(())
        strip = baddbmm(addend, a[:, top:end], b[:, :, :end], beta=beta, alpha=alpha)
        left, corner = strip[:, :, :top], strip[:, :, top:]
        out[:, top:end, :top] = left
        out[:, :top, top:end] = left.mT
        out[:, top:end, top:end] = torch.where(lower[: end - top, : end - top], corner, corner.mT)
    return out


def product(a: Tensor, b: Tensor, beta: float) -> Tensor:
    """ab + beta·b for a symmetric `a`, laid out like `b`."""
    if not b.is_contiguous() and b.mT.is_contiguous():
        return baddbmm(b.mT, b.mT, a, beta=beta).mT
    return baddbmm(b, a, b, beta=beta)


def norm(tensors: Sequence[Tensor]) -> Tensor:
    """The L2 norm over all tensors. It does not overflow, so it is finite if every element is."""
    device, tensors = tensors[0].device.type, list(split(tensors, COPY_ELEMENTS))
    if device == "cpu":
        quick = _norm_of_norms([l2_norm(part) for part in _slices(tensors)])
        if 1e-10 < float(quick) < math.inf:
            return quick
        return _norm_of_norms([l2_norm(part, torch.float64) for part in _slices(tensors)])
    if device == "cuda":
        return _norm_of_norms(_compat.foreach_norm(tensors, 2, dtype=torch.float64))
    # Without float64, divide by the largest element so that the squares cannot overflow.
    peaks = _compat.foreach_norm(tensors, math.inf, dtype=torch.float32)
    peak = torch.stack(peaks).amax().clamp_min(1.0)
    norms: list[Tensor] = []
    for batch in batched(tensors, Tensor.numel, COPY_ELEMENTS):
        norms += _compat.foreach_norm(_compat.foreach_div([t.float() for t in batch], peak))
    return peak * l2_norm(torch.stack(norms))


def _slices(tensors: Sequence[Tensor]) -> Iterator[Tensor]:
    for tensor in tensors:
        yield from tensor.flatten().split(_NORM_SLICE) if tensor.numel() > _NORM_SLICE else [tensor]


def l2_norm(tensor: Tensor, at_least: torch.dtype = torch.float32) -> Tensor:
    dtype = torch.promote_types(tensor.dtype, at_least)
    return torch.linalg.vector_norm(tensor, dtype=dtype)  # type: ignore[no-any-return]


def _norm_of_norms(norms: Sequence[Tensor]) -> Tensor:
    return l2_norm(torch.stack(list(norms)), torch.float64)
