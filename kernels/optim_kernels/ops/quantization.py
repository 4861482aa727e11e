"""8-bit state: a moment as int8 values, with a bfloat16 scale for each block of 32.

Blocks restart at each row, so a shard of whole rows is quantized as the whole tensor would be. The
sign of a block's scale a says how to read its quantized values q, so a rule need not declare it:

    a ≥ 0    x = a·q/(254 − |q|), which is finest near zero (arXiv 2602.23349)
    a < 0    x = (a·(q + 128)/255)², for a block with no negative element, such as a second moment

The C and Triton kernels use the same formulas.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

BLOCK = 32
CHUNK_ELEMENTS = 1 << 19
"""The most elements that are dequantized at once, which keeps temporaries under 64 MiB."""

SMALLEST, LARGEST = 2.0**-100, 2.0**118  # Bounds on a scale, so that no formula overflows.


def row_start(shape: Sequence[int]) -> int:
    """The first dimension of a row.

    A row is the last dimension. If that is shorter than a block, as in a convolution's weight, a
    row is all dimensions but the first.
    """
    return len(shape) - 1 if shape[-1] >= BLOCK else 1


def scales_shape(shape: Sequence[int], start: int | None = None) -> tuple[int, ...]:
    """For a shard, `start` is the `row_start` of the whole tensor."""
    start = row_start(shape) if start is None else start
    return (*shape[:start], -(-math.prod(shape[start:]) // BLOCK))


def threshold(step: float | Tensor) -> float | Tensor:
    """The dither of this step: a number in (0, 1) that is added before rounding down.

    Rounded to nearest, a slowly changing moment would return to the same value at every step. These
    multiples of the golden ratio cover the interval evenly over the steps, with less noise than
    random numbers, and do not depend on an element's position.
    """
    return (step % 4096 * 2531 % 4096 + 0.5) / 4096


def decode(quantized: Tensor, scales: Tensor) -> Tensor:
    q, a = _blocks(quantized.float(), scales), scales.float().unsqueeze(-1)
    roots = (q + 128).mul_(a / 255).square_()
    signed = (q / (254 - q.abs())).mul_(a)
    return _unblocked(torch.where(a < 0, roots, signed, out=roots), quantized.shape)


def encode(values: Tensor, scales_like: Tensor, offset: float | Tensor) -> tuple[Tensor, Tensor]:
    """The int8 values and their scales. `offset` is a `threshold`, or 0.5 to round to nearest."""
    x = _blocks(values.float(), scales_like)
    is_signed = (x < 0).any(-1, keepdim=True)
    size = x.abs().nan_to_num_(LARGEST).clamp_max_(LARGEST)
    size = torch.where(is_signed, size, size.sqrt())
    a = _rounded_up(size.amax(-1, keepdim=True).clamp_min_(SMALLEST))
    q = torch.where(is_signed, (254 * size).div_(a + size), size * (255 / a)).add_(offset).floor_()
    # A second moment that rounded to zero beside a first that did not would give a huge step.
    roots = torch.maximum(q, size.sign_()).clamp_max_(255).sub_(128)
    q = torch.where(is_signed, q.clamp_max_(127).mul_(x.sign()), roots)
    scales = torch.where(is_signed, a, -a).squeeze(-1).bfloat16()
    return _unblocked(q, values.shape).to(torch.int8), scales


def _rounded_up(peaks: Tensor) -> Tensor:
    """Up to bfloat16. The last 4 bits are ignored, or a round trip could enlarge a scale."""
    return ((peaks.view(torch.int32) + 0xFFF0) & -0x10000).view(torch.float32)


def _blocks(tensor: Tensor, scales: Tensor) -> Tensor:
    rows = tensor.flatten(scales.ndim - 1)
    spare = scales.shape[-1] * BLOCK - rows.shape[-1]
    return (pad(rows, (0, spare)) if spare else rows).reshape(*scales.shape, BLOCK)


def _unblocked(blocks: Tensor, shape: torch.Size) -> Tensor:
    rows = blocks.flatten(-2)[..., : math.prod(shape[blocks.ndim - 2 :])]
    return rows.contiguous().view(shape)
