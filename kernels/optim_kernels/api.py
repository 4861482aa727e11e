"""`orthogonalize`: Newton-Schulz on any tensor, without an optimizer."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from optim_kernels.newton_schulz.coefficients import Coefficients
from optim_kernels.newton_schulz.iteration import NewtonSchulz, direction_dtype
from optim_kernels.selection import select


@torch.no_grad()
def orthogonalize(
    x: Tensor,
    *,
    steps: int = 5,
    coefficients: Coefficients = "default",
    backend: str = "gram",
    dtype: torch.dtype | None = None,
    kernel: str = "auto",
) -> Tensor:
    """Bring the singular values of a matrix, or of each in a batch, near 1. `x` is not changed.

    Args:
        x: A dense real tensor whose last two dimensions are the matrix. The result has its dtype.
        steps: Newton-Schulz iterations.
        coefficients: "default", "jordan", or a list of (a, b, c): one, or one for each step.
        backend: "gram" iterates on the Gram matrix, and "direct" on the matrix itself. "fast" clips
            the largest singular values first, and needs fewer products from a side of 256.
            It takes no other `steps` or `coefficients`. "auto" is what the optimizers take by
            default: "fast" where it is known to be quicker, and "gram" elsewhere.
        dtype: The dtype of the matrix products. None picks the fastest one that is accurate enough,
            by the shape and the hardware. On a CPU too that may be bfloat16.
        kernel: "auto", "portable", "cpu", "triton" or "npu".
    """
    if x.ndim < 2 or not x.is_floating_point() or x.layout != torch.strided:
        raise ValueError(
            "orthogonalize takes a dense real matrix or a batch of them, "
            f"not {x.layout} {x.dtype} of shape {tuple(x.shape)}"
        )
    kernels = select(x.device, kernel)
    ns = NewtonSchulz.of(steps, coefficients, backend, dtype, kernels.prefers_fast)
    if x.numel() == 0:
        return x.clone()
    rows, cols = x.shape[-2:]
    matrices = x.reshape(math.prod(x.shape[:-2]), rows, cols)
    out = torch.empty_like(matrices, memory_format=torch.contiguous_format)
    count = max(1, kernels.batch_bytes // (4 * rows * cols))
    with torch.autocast(x.device.type, enabled=False):
        for source, target in zip(matrices.split(count), out.split(count), strict=True):
            batch = source.new_empty(source.shape, dtype=direction_dtype(ns)).copy_(source)
            target.copy_(kernels.orthogonalize(batch, ns))
    return out.view(x.shape)
