"""The random bits of stochastic rounding. They come from a hash, so there is no RNG state.

Stream 0 rounds the weight, and stream i the i-th moment. With

    word = mix(key + mix(4·step + stream))    and    position = offset + index,

an element's 16 bits are

    mix(word + position) >> 16                      in the fused kernels,
    (word ^ mix(position mod PERIOD)) & 0xFFFF      on torch's operators.

The first form would take torch's operators ten passes over memory. The second broadcasts one short
row. In both, an element's bits are uniform, and independent between steps and streams.
Fused kernels compute in uint32. Here the words are int32, which wraps in the same way.
"""

from __future__ import annotations

import functools
import math
from statistics import NormalDist

import torch
from torch import Tensor

from optim_kernels.ops.operands import Noise

PERIOD = 4093
"""A prime, so that elements with the same noise line up in neither a row nor a column."""
_FIRST, _SECOND = 0x7FEB352D, 0x846CA68B - 2**32
_QUANTILES = 4096
# bfloat16's spacing doubles at each power of two, which biases rounding to nearest downwards by
# 1/32 of a squared spacing in each octave. The factors' mean lies above 1 to cancel that bias.
_FACTOR = NormalDist(1 + 2**-14 / 32 / math.log(2), 2**-8)


def stream_words(noise: Noise, step: Tensor, streams: int) -> Tensor:
    return _mix(_mix(_range(4 * step.int(), streams)) + _signed(noise.key))


def batch_words(keys: Tensor, steps: Tensor, streams: int) -> Tensor:
    """`stream_words` for vectors of keys and steps, with one row for each key."""
    numbers = torch.arange(streams, dtype=torch.int32, device=steps.device)
    return _mix(_mix(4 * steps.int()[:, None] + numbers) + keys.int()[:, None])


def hashed_bits(noise: Noise, word: Tensor, count: int) -> Tensor:
    """The fused kernels' 16 bits for each of `count` elements."""
    return _shifted(_mix(_range(word + _signed(noise.offset), count)), 16)


def periodic_bits(noise: Noise, word: Tensor, count: int, values: int = 1 << 16) -> Tensor:
    """One period of random integers below `values`, or `count` of them if that is fewer."""
    first = noise.offset % PERIOD
    return _row(word.device, values)[first : first + min(count, PERIOD)] ^ (word & values - 1)


def periodic_factors(noise: Noise, word: Tensor, count: int) -> Tensor:
    """One period of normal factors around 1, whose deviation is half of bfloat16's epsilon.

    That is wide enough to smooth out rounding to nearest, wherever in an octave a value lies. The
    bias left is under 0.005 of a spacing, or 0.07 beside a power of two, and zero over an octave.
    """
    return _factors(word.device).index_select(0, periodic_bits(noise, word, count, _QUANTILES))


@functools.cache
def periodic_table(device: torch.device, count: int) -> Tensor:
    """`periodic_bits` for a word of zero, long enough for `count` elements from any offset."""
    return _row(device, 1 << 16)[:PERIOD].repeat(count // PERIOD + 2)


@functools.cache
def _row(device: torch.device, values: int) -> Tensor:
    """Two periods, so that a view of one may start anywhere."""
    row = _mix(torch.arange(PERIOD, dtype=torch.int32, device=device)).bitwise_and_(values - 1)
    return torch.cat([row, row])


@functools.cache
def _factors(device: torch.device) -> Tensor:
    if device.type != "cpu":
        return _factors(torch.device("cpu")).to(device, non_blocking=True)
    quantiles = [_FACTOR.inv_cdf((i + 0.5) / _QUANTILES) for i in range(_QUANTILES)]
    return torch.tensor(quantiles, dtype=torch.float32, device=device)


def _range(start: Tensor, count: int) -> Tensor:
    return torch.arange(count, dtype=torch.int32, device=start.device).add_(start)


def _mix(x: Tensor) -> Tensor:
    """Chris Wellons' 32-bit integer hash, lowbias32. Overwrites `x`."""
    return _xorshift_(_xorshift_(_xorshift_(x, 16).mul_(_FIRST), 15).mul_(_SECOND), 16)


def _xorshift_(x: Tensor, bits: int) -> Tensor:
    return x.bitwise_xor_(_shifted(x, bits))


def _shifted(x: Tensor, bits: int) -> Tensor:
    """A logical right shift: zeros come in, whatever the sign."""
    if x.device.type == "npu":
        # Ascend runs shifts, and divisions by a Python int, on its slow AI CPU. So divide by a
        # tensor. With the low bits cleared, the quotient is exact even if computed in float32.
        shifted = (x & -(1 << bits)).floor_divide_(x.new_full((), 1 << bits))
    else:
        shifted = x >> bits
    return shifted.bitwise_and_((1 << 32 - bits) - 1)


def _signed(word: int) -> int:
    return (word + 2**31) % 2**32 - 2**31
