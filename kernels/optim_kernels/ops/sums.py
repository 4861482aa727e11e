"""Sums whose bits depend neither on the threads nor, but for the last, on how a tensor is cut."""

from __future__ import annotations

import torch
from torch import Tensor

_ONE_THREAD = 1 << 15  # torch shares a longer sum between threads, so its bits would vary.


def wide_sum(terms: Tensor, dims: tuple[int, ...]) -> Tensor:
    """In float64 where the device has it. The dimensions are kept, unless all are summed."""
    if terms.ndim - 1 in dims and terms.ndim > 1 and terms.shape[-1] <= _ONE_THREAD:
        terms = terms.sum(-1, keepdim=True)
    dtype = torch.float64 if terms.device.type in ("cpu", "cuda") else terms.dtype
    if len(dims) == terms.ndim:
        return terms.sum(dtype=dtype)
    return terms.sum(dims, keepdim=True, dtype=dtype) if dims else terms.to(dtype, copy=True)
