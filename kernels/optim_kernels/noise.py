"""The random bits of stochastic rounding: a hash, so no generator is saved, shared or disturbed.

    mix(offset + index + mix(key + mix(4·step + stream))) >> 16

Stream 0 rounds the weight, and stream i the i-th moment. Fused kernels match this in uint32. Here
the words are int32, which wraps in the same way.
"""

from __future__ import annotations

import torch
from torch import Tensor

from optim_kernels.operands import Noise

_FIRST, _SECOND = 0x7FEB352D, 0x846CA68B - 2**32
_ROW = 1 << 16


def stream_starts(noise: Noise, step: Tensor, streams: int) -> Tensor:
    """For each stream, the word that its first element hashes."""
    counts = _range(4 * step.int(), streams)
    return _mix(_mix(counts) + _signed(noise.key)) + _signed(noise.offset)


def random_bits(like: Tensor, start: Tensor) -> Tensor:
    """16 bits for each element. The hash's last shift would not reach them."""
    x = _xorshifted_range(start, like.numel()).mul_(_FIRST)
    return _shifted(_xorshift_(x, 15).mul_(_SECOND), 16).view(like.shape)


def _xorshifted_range(start: Tensor, count: int) -> Tensor:
    """x ^ x >> 16 for x from `start` on, in two passes rather than five.

    In rows of 2¹⁶ words, the low half of x goes by the column, and the high half by the row and
    by whether the low half has carried.
    """
    low = _range(start & 0xFFFF, min(count, _ROW))
    high = _range(_shifted(start, 16), -(-count // _ROW) + 1)
    both = high.bitwise_and_(0xFFFF).mul_(0x10001).unsqueeze(1)
    rows = torch.where(low >= _ROW, both[1:], both[:-1])
    return rows.bitwise_xor_(low & 0xFFFF).view(-1)[:count]


def _range(start: Tensor, count: int) -> Tensor:
    return torch.arange(count, dtype=torch.int32, device=start.device).add_(start)


def _mix(x: Tensor) -> Tensor:
    """Chris Wellons' 32-bit integer hash, lowbias32. Overwrites `x`."""
    return _xorshift_(_xorshift_(_xorshift_(x, 16).mul_(_FIRST), 15).mul_(_SECOND), 16)


def _xorshift_(x: Tensor, bits: int) -> Tensor:
    return x.bitwise_xor_(_shifted(x, bits))


def _shifted(x: Tensor, bits: int) -> Tensor:
    """To the right, with zeros coming in."""
    if x.device.type == "npu":
        # Ascend's AI CPU runs every shift, and a division by a number, which it takes for int64.
        # With the low bits cleared, the quotient is exact even if it passes through float32.
        shifted = (x & -(1 << bits)).floor_divide_(x.new_full((), 1 << bits))
    else:
        shifted = x >> bits
    return shifted.bitwise_and_((1 << 32 - bits) - 1)


def _signed(word: int) -> int:
    return (word + 2**31) % 2**32 - 2**31
