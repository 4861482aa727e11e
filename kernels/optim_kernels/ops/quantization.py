"""8-bit state: a moment as int8 values, with a bfloat16 scale for each block of 32.

Each block gets an 8-bit floating-point format of its own: fine where its elements are of like size,
and wide where some dwarf the others. Blocks restart at each row, so a shard of whole rows is
quantized as the whole tensor would be. A scale's 16 bits hold three things:

    1 bit      Set if the block has no negative element, as in a second moment. Its quantized
               values q are then unsigned bytes. So a rule need not declare a moment's sign.
    12 bits    The unit: a float with 4 bits of mantissa.
    3 bits     The level, from 0 to 4. The knee is 64 / 2^level, or twice that if unsigned.

With n = |q| − 15, or q − 31 if unsigned, an element's size in units is

    0                          if q = 0, so that zeroing or masking q clears the moment;
    2^(n − 1)                  if n < 1, a tail for the few elements far below the others;
    knee·(2^(n / knee) − 1)    otherwise, where the power is interpolated linearly, as in a float.

The C and Triton kernels compute the same bits.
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

# These are float32 bits. As an integer, those are a logarithm that is linear within each octave.
OCTAVE = 1 << 23
SIXTEENTH, ONE = OCTAVE // 16, 127 * OCTAVE
SMALLEST, LARGEST = ONE - 88 * OCTAVE, ONE + 118 * OCTAVE
"""Bounds on a block's peak, so that no formula overflows or underflows."""
REACH = 32 * OCTAVE
"""Elements this far below their block's peak, such as zeros, have no say in its level."""
_LOWEST, _SIGN = 1 << 16, 1 << 31  # The lowest and the highest bit of a bfloat16.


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
    """The dither of this step: a number in [0, 1) that is added before rounding down.

    Rounded to nearest, a slowly changing moment would return to the same value at every step. These
    multiples of the golden ratio cover the interval evenly over the steps, with less noise than
    random numbers, and do not depend on an element's position.
    """
    return step % 65536 * 40503 % 65536 / 65536


def decode(quantized: Tensor, scales: Tensor) -> Tensor:
    scale = _bits(scales.float()).unsqueeze(-1)
    is_signed, unit = scale >= 0, _float(scale & _SIGN - SIXTEENTH)
    knee, tail = _format(is_signed, (scale & 7 * _LOWEST).float() / _LOWEST)
    q = (_blocks(quantized.int(), scales) & torch.where(is_signed, -1, 255).int()).float()
    n = q.abs().sub_(tail)
    in_tail = _float(n.clamp_max(1).mul_(OCTAVE).int().add_(ONE - OCTAVE))
    sizes = torch.maximum(_above_tail(n, knee), in_tail)
    return _unblocked(sizes.mul_(unit).mul_(q.sign_()), quantized.shape)


def encode(values: Tensor, scales_like: Tensor, offset: float | Tensor) -> tuple[Tensor, Tensor]:
    """The int8 values and their scales. `offset` is a `threshold`, or 0.5 to round to nearest."""
    x = _blocks(values.float(), scales_like)
    is_signed, sizes = _bits(x).amin(-1, keepdim=True) < 0, _bits(x) & _SIGN - 1
    peak = sizes.amax(-1, keepdim=True).clamp_min(SMALLEST) & -_LOWEST
    level = _level(peak - (sizes & -_LOWEST), is_signed)
    knee, tail = _format(is_signed, level)
    # An unsigned block's unit is a power of two. As its peak drifts, the values that it can hold
    # then stay in place, and a slow moment gathers no noise from being rounded to new ones.
    grain = torch.where(is_signed, SIXTEENTH, OCTAVE).int()
    unit = _float(peak.clamp_max(LARGEST) + _LOWEST) / _above_tail(7 * (tail + 1), knee)
    unit = (_bits(unit) + grain - 1) & -grain

    sizes = _float(sizes.clamp_max(LARGEST))
    q = _position(sizes * _float(unit).reciprocal(), knee).add_(tail + offset).floor_()
    # A second moment that rounded to zero beside a first that did not would give a huge step.
    q = torch.maximum(q, sizes.sign().mul_(~is_signed)).copysign_(x)
    q = q.int().add_(128).bitwise_and_(255).sub_(128).to(torch.int8)
    scales = _float(unit + level.int() * _LOWEST)
    return _unblocked(q, values.shape), torch.where(is_signed, scales, -scales)[..., 0].bfloat16()


def _level(depths: Tensor, is_signed: Tensor) -> Tensor:
    """Each block's level, from how far its elements lie below its peak.

    Levels 1 to 4 are finer than the level before from about 2.5, 4, 7 and 13 octaves down. An
    unsigned block goes by its smallest element. A signed one goes by the mean, since at any step
    some of its elements are passing through zero.
    """
    is_near = (depths < REACH).float()
    depths = depths.float().mul_(is_near)
    total = torch.where(is_signed, depths.sum(-1, keepdim=True), depths.amax(-1, keepdim=True))
    count = torch.where(is_signed, is_near.sum(-1, keepdim=True), 1).clamp_min(1)
    spread = ((total - count * OCTAVE) / (count * (0.75 * OCTAVE))).clamp(1, 16)
    return ((_bits(spread) & -OCTAVE) - ONE).float() / OCTAVE


def _format(is_signed: Tensor, level: Tensor) -> tuple[Tensor, Tensor]:
    """The knee, and the length of the tail."""
    values = torch.where(is_signed, 128, 256).float()
    return _float(_bits(values / 2) - level.int() * OCTAVE), values / 8 - 1


def _above_tail(n: Tensor, knee: Tensor) -> Tensor:
    """The size in units. It is not positive where n lies in the tail."""
    return _float((n * (OCTAVE / knee)).int().add_(_bits(knee))) - knee


def _position(sizes: Tensor, knee: Tensor) -> Tensor:
    """The n of each size in units. It is linear between whole numbers, so dither has no bias.

    It is cut off after 16 binary places, so that every sum in float32 is exact.
    """
    above = (_bits(sizes.clamp_min(1).add_(knee)) - _bits(knee)) & (-128 / knee).int()
    within = (_bits(sizes.clamp_max(1)) - ONE) & -128
    return above.float().mul_(knee).add_(within.float()).mul_(1 / OCTAVE)


def _bits(floats: Tensor) -> Tensor:
    return floats.view(torch.int32)


def _float(bits: Tensor) -> Tensor:
    return bits.view(torch.float32)


def _blocks(tensor: Tensor, scales: Tensor) -> Tensor:
    rows = tensor.flatten(scales.ndim - 1)
    spare = scales.shape[-1] * BLOCK - rows.shape[-1]
    return (pad(rows, (0, spare)) if spare else rows).reshape(*scales.shape, BLOCK)


def _unblocked(blocks: Tensor, shape: torch.Size) -> Tensor:
    rows = blocks.flatten(-2)[..., : math.prod(shape[blocks.ndim - 2 :])]
    return rows.contiguous().view(shape)
