"""Moments in about one byte each: int8 codes, and a bfloat16 scale for each block of 32.

Blocks restart at each row, so a shard of whole rows has the bits that the whole would. The sign of
a block's scale a says how its codes q are read, so no rule has to say what its moments are:

    a ≥ 0    x = a·q/(254 − |q|), which is finest near zero (arXiv 2602.23349)
    a < 0    x = (a·(q + 128)/255)², for a block with no negative element, such as a second moment

Fused kernels match these rules.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

BLOCK = 32
PIECE_ELEMENTS = 1 << 19
"""How much is decoded at once, which holds a step's temporaries under 64 MiB."""

SMALLEST, LARGEST = 2.0**-100, 2.0**118  # So that no quotient or product overflows.


def row_start(shape: Sequence[int]) -> int:
    """A row is the last dimension; where that is short, as in a kernel, all but the first."""
    return len(shape) - 1 if shape[-1] >= BLOCK else 1


def scales_shape(shape: Sequence[int]) -> tuple[int, ...]:
    start = row_start(shape)
    return (*shape[:start], -(-math.prod(shape[start:]) // BLOCK))


def threshold(step: float | Tensor) -> float | Tensor:
    """What is added to a code before it is rounded down, in (0, 1).

    Rounding to nearest would stall a moment that changes by under half a code. These multiples of
    the golden ratio fill the interval evenly over the steps, so on average it moves as it should,
    with less noise than random bits give and no dependence on an element's position.
    """
    return (step % 4096 * 2531 % 4096 + 0.5) / 4096


def decode(codes: Tensor, scales: Tensor) -> Tensor:
    q, a = _blocks(codes.float(), scales), scales.float().unsqueeze(-1)
    roots = (q + 128).mul_(a / 255).square_()
    signed = (q / (254 - q.abs())).mul_(a)
    return _unblocked(torch.where(a < 0, roots, signed, out=roots), codes.shape)


def encode(values: Tensor, scales_like: Tensor, offset: float | Tensor) -> tuple[Tensor, Tensor]:
    """The codes and the scales. `offset` is a `threshold`, or 0.5 for the nearest code."""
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
    """To bfloat16. The few last bits do not count, or decoding would push a scale up a notch."""
    return ((peaks.view(torch.int32) + 0xFFF0) & -0x10000).view(torch.float32)


def _blocks(tensor: Tensor, scales: Tensor) -> Tensor:
    rows = tensor.flatten(scales.ndim - 1)
    spare = scales.shape[-1] * BLOCK - rows.shape[-1]
    return (pad(rows, (0, spare)) if spare else rows).reshape(*scales.shape, BLOCK)


def _unblocked(blocks: Tensor, shape: torch.Size) -> Tensor:
    rows = blocks.flatten(-2)[..., : math.prod(shape[blocks.ndim - 2 :])]
    return rows.contiguous().view(shape)
