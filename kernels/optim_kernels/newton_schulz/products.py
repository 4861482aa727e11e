"""The two matrix products that Newton-Schulz needs, and the scaling that suits them to float16."""

from __future__ import annotations

import math
from typing import Protocol

import torch
from torch import Tensor

_FLOAT16_ROOT = 2**7.5  # Its square is half of the largest float16.


class Products(Protocol):
    """Batched products of 3-D tensors, which may be transposed views. No input is changed."""

    def product(self, a: Tensor, b: Tensor, beta: float = 0.0) -> Tensor:
        """ab + beta·b for a symmetric `a`, laid out in memory like `b`."""

    def symmetric(self, a: Tensor, b: Tensor, alpha: float = 1.0, beta: float = 0.0) -> Tensor:
        """alpha·ab + beta·a, known to be symmetric: one triangle, mirrored exactly."""


def bmm(a: Tensor, b: Tensor) -> Tensor:
    """`torch.bmm`, whose sums are never narrower than float32."""
    if a.dtype == torch.float16 and sums_in_float16(a.device):
        return torch.bmm(a.float(), b.float()).half()
    return torch.bmm(a, b)


def baddbmm(addend: Tensor, a: Tensor, b: Tensor, beta: float, alpha: float = 1.0) -> Tensor:
    """`torch.baddbmm`, whose sums are never narrower than float32."""
    if a.dtype == torch.float16 and sums_in_float16(a.device):
        return torch.baddbmm(addend.float(), a.float(), b.float(), beta=beta, alpha=alpha).half()
    return torch.baddbmm(addend, a, b, beta=beta, alpha=alpha)


def sums_in_float16(device: torch.device) -> bool:
    """Whether the user lets float16 products accumulate in float16, as torch 2.7 and later can.

    The setting is global, and other threads may rely on it, so it is read and never changed.
    """
    flags = torch.backends.cuda.matmul
    return device.type == "cuda" and getattr(flags, "allow_fp16_accumulation", False)


def storage_scale(dtype: torch.dtype, top: float = 1.0) -> float:
    """The power of two by which a stored matrix, of spectral norm up to `top`, is multiplied.

    At norm 1 the elements of a large matrix are subnormal in float16, and some devices multiply
    those as zeros. Others round a product before they apply alpha, so the square must fit too.
    """
    if dtype != torch.float16 or top >= _FLOAT16_ROOT:
        return 1.0
    return 2.0 ** math.floor(math.log2(_FLOAT16_ROOT / max(top, 1.0)))


def padded(batch: Tensor, multiple: int) -> Tensor:
    """With zero rows and columns up to a `multiple`. Newton-Schulz leaves those at zero."""
    count, rows, cols = batch.shape
    if rows % multiple == cols % multiple == 0:
        return batch
    larger = batch.new_zeros(count, rows + -rows % multiple, cols + -cols % multiple)
    larger[:, :rows, :cols] = batch
    return larger


def normalized(batch: Tensor, dtype: torch.dtype, inverse_norms: Tensor | None = None) -> Tensor:
    """The input of `newton_schulz`, in the `dtype` of its products. `batch` may be overwritten.

    Each matrix has a Frobenius norm of 1, or of 128 in float16.
    """
    scale = storage_scale(dtype)
    if inverse_norms is None:
        return _normalize_(batch, scale).to(dtype)
    if scale != 1:
        inverse_norms = (scale * inverse_norms).clamp_max(torch.finfo(inverse_norms.dtype).max)
    unit = batch if dtype == batch.dtype else torch.empty_like(batch, dtype=dtype)
    return torch.mul(batch, inverse_norms, out=unit)


def _normalize_(x: Tensor, norm: float) -> Tensor:
    """Give each matrix this Frobenius norm, at any input scale. Zero stays zero."""
    tiny, dims = torch.finfo(x.dtype).tiny, (-2, -1)
    peak = torch.maximum(x.amax(dims, keepdim=True), -x.amin(dims, keepdim=True))
    x.div_(peak.clamp_min_(tiny))  # Now the squares neither overflow nor vanish.
    by_row = torch.linalg.vector_norm(x, dim=-1, keepdim=True)  # Two short sums round less.
    total = torch.linalg.vector_norm(by_row, dim=-2, keepdim=True)
    return x.div_((total if norm == 1 else total / norm).clamp_min_(tiny))
