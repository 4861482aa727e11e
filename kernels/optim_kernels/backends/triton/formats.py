# mypy: disable-error-code="import-untyped, no-untyped-def, no-untyped-call, untyped-decorator"
"""Loads to float32 and stores from it, rounding like `ops.precision` and `ops.quantization`.

bfloat16 is handled as integers. Two of its three roundings need that, and it lets Triton's
interpreter, whose bfloat16 casts are wrong, run the code that a GPU runs.
"""

import torch
import triton
import triton.language as tl

from optim_kernels.ops import quantization

ABSENT, _FLOAT32, _FLOAT16, _BFLOAT16, _BFLOAT16_STOCHASTIC, _REMAINDER, _INT8 = map(
    tl.constexpr, range(7)
)
NEAREST = {
    torch.float32: _FLOAT32.value,
    torch.float16: _FLOAT16.value,
    torch.bfloat16: _BFLOAT16.value,
    torch.int16: _REMAINDER.value,
    torch.int8: _INT8.value,
}
STOCHASTIC = NEAREST | {torch.bfloat16: _BFLOAT16_STOCHASTIC.value}
_SMALLEST, _LARGEST = tl.constexpr(quantization.SMALLEST), tl.constexpr(quantization.LARGEST)
_OCTAVE, _SIXTEENTH = tl.constexpr(quantization.OCTAVE), tl.constexpr(quantization.SIXTEENTH)
_ONE, _REACH = tl.constexpr(quantization.ONE), tl.constexpr(quantization.REACH)


@triton.jit
def only_if(condition, mask):
    """`mask & condition`. With a scalar condition, the interpreter would make that an integer."""
    return tl.where(condition, mask, False)


@triton.jit
def load(operand, tile):
    """Elements past the end read as zero.

    Both a 32-bit and a 16-bit load are issued, and one is masked off. A branch between them would
    make each load wait for the previous one.
    """
    index, inside = tile[0], tile[1]
    kind = operand[1]
    wide = read(operand, (index, only_if(kind == _FLOAT32, inside)), tl.float32)
    narrow = read(operand, (index, only_if(kind != _FLOAT32, inside)), tl.int16)
    half = narrow.to(tl.float16, bitcast=True).to(tl.float32)
    brain = (narrow.to(tl.int32) << 16).to(tl.float32, bitcast=True)
    return tl.where(kind == _FLOAT32, wide, tl.where(kind == _FLOAT16, half, brain))


@triton.jit
def store(operand, tile, value, seed):
    kind = operand[1]
    if kind == _FLOAT32:
        write(operand, tile, value)
    elif kind == _FLOAT16:
        write(operand, tile, value.to(tl.float16))
    else:
        if kind == _BFLOAT16_STOCHASTIC:
            carry = (mix(tile[0].to(tl.uint32) + seed) >> 16).to(tl.int32)
        else:  # To the nearest, and ties to even.
            carry = 0x7FFF + ((value.to(tl.int32, bitcast=True) >> 16) & 1)
        write(operand, tile, _high_half(value, carry))


@triton.jit
def saturated(operand, value):
    """Clamped to float16's range if that is the operand's format. NaN stays NaN."""
    held = tl.where(value > 65504, 65504.0, tl.where(value < -65504, -65504.0, value))
    return tl.where(operand[1] == _FLOAT16, held, value)


@triton.jit
def load_weight(weight, master, tile):
    """`precision.join_master`, where there is a master."""
    value = load(weight, tile)
    if master[1] == _REMAINDER:
        bits = value.to(tl.int32, bitcast=True) + read(master, tile, tl.int16).to(tl.int32)
        joined = bits.to(tl.float32, bitcast=True)
        value = tl.where(joined == joined, joined, value)
    elif master[1] == _FLOAT32:
        copy = read(master, tile, tl.float32)
        value = tl.where(copy.to(tl.float16).to(tl.float32) == value, copy, value)
    return value


@triton.jit
def store_weight(weight, master, tile, value, seed):
    """`precision.split_master`, where there is a master."""
    if master[1] == _REMAINDER:
        remainder = tl.where(value == value, value.to(tl.int32, bitcast=True), 0)
        write(weight, tile, _high_half(value, 0x8000))
        write(master, tile, remainder.to(tl.int16))
    else:
        store(weight, tile, value, seed)
        if master[1] == _FLOAT32:
            write(master, tile, value)


@triton.jit
def load_moment(moment, scaling, tile, QUANTIZED: tl.constexpr):
    return _decode(moment, scaling[0], tile) if QUANTIZED else load(moment, tile)


@triton.jit
def store_moment(moment, scaling, tile, value, seed, QUANTIZED: tl.constexpr):
    if QUANTIZED:
        _encode(moment, scaling, tile, tl.where(tile[1], value, 0.0))
    else:
        store(moment, tile, value, seed)


@triton.jit
def _decode(moment, scales, tile):
    scale = tl.load(scales + tile[2], mask=tile[3], other=0).to(tl.int32)[:, None]
    mantissa, tail = _format(scale >= 0, scale & 7)
    q = read(moment, tile, tl.int8).to(tl.int32)
    q = tl.where(scale >= 0, q, q & 255)
    n = tl.abs(q) - tail
    in_tail = _float((tl.minimum(n, 1) - 1) * _OCTAVE + _ONE)
    size = tl.maximum(_above_tail(n, mantissa), in_tail) * _float((scale & 0x7FF8) << 16)
    return tl.where(q == 0, 0.0, tl.where(q < 0, -size, size))


@triton.jit
def _encode(moment, scaling, tile, x):
    scales, threshold = scaling
    is_signed, size = tl.min(_bits(x), 1) < 0, _bits(x) & 0x7FFFFFFF
    peak = tl.maximum(tl.max(size, 1), _SMALLEST) & -0x10000
    level = _level(peak[:, None] - (size & -0x10000), is_signed)
    mantissa, tail = _format(is_signed, level)
    grain = tl.where(is_signed, _SIXTEENTH, _OCTAVE)
    bound = _float(tl.minimum(peak, _LARGEST) + 0x10000)
    unit = (_bits(tl.div_rn(bound, _above_tail(7 * (tail + 1), mantissa))) + grain - 1) & -grain

    in_units = _float(tl.minimum(size, _LARGEST)) * tl.div_rn(1.0, _float(unit))[:, None]
    q = ((_position(in_units, mantissa[:, None]) + threshold) >> 16) + tail[:, None]
    q = tl.maximum(q, tl.where(is_signed[:, None], 0, tl.minimum(size, 1)))
    write(moment, tile, tl.where(x < 0, -q, q).to(tl.int8))
    scale = (unit >> 16) + level - tl.where(is_signed, 0, 0x8000)
    tl.store(scales + tile[2], scale.to(tl.int16), mask=tile[3])


@triton.jit
def _level(depths, is_signed):
    near = tl.where(depths < _REACH, depths >> 16, 0)
    total = tl.where(is_signed, tl.sum(near, 1), tl.max(near, 1))
    count = tl.where(is_signed, tl.maximum(tl.sum((depths < _REACH).to(tl.int32), 1), 1), 1)
    spread = tl.div_rn((total - 128 * count).to(tl.float32), (96 * count).to(tl.float32))
    return tl.minimum((_bits(tl.maximum(spread, 1.0)) - _ONE) >> 23, 4)


@triton.jit
def _format(is_signed, level):
    """The knee's base-2 logarithm, and the length of the tail."""
    return tl.where(is_signed, 6, 7) - level, tl.where(is_signed, 15, 31)


@triton.jit
def _above_tail(n, mantissa):
    knee = mantissa * _OCTAVE + _ONE
    return _float(knee + (n << (23 - mantissa))) - _float(knee)


@triton.jit
def _position(size, mantissa):
    """In fixed point, with 16 binary places."""
    knee = mantissa * _OCTAVE + _ONE
    above = _bits(tl.maximum(size, 1.0) + _float(knee)) - knee
    return (above >> (7 - mantissa)) + ((_bits(tl.minimum(size, 1.0)) - _ONE) >> 7)


@triton.jit
def _bits(floats):
    return floats.to(tl.int32, bitcast=True)


@triton.jit
def _float(bits):
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def mix(x):
    """The hash of `ops.noise`, on uint32."""
    x = (x ^ (x >> 16)) * 0x7FEB352D
    x = (x ^ (x >> 15)) * 0x846CA68B
    return x ^ (x >> 16)


@triton.jit
def _high_half(value, carry):
    """The bfloat16 bits that are left once `carry` is added to the low half. NaN stays NaN."""
    bits = (value.to(tl.int32, bitcast=True) + carry) >> 16
    return tl.where(value == value, bits, 0x7FC0).to(tl.int16)


@triton.jit
def read(operand, tile, DTYPE: tl.constexpr):
    index, inside = tile[0], tile[1]
    return tl.load(operand[0].to(tl.pointer_type(DTYPE)) + index, mask=inside, other=0)


@triton.jit
def write(operand, tile, value):
    index, inside = tile[0], tile[1]
    tl.store(operand[0].to(tl.pointer_type(value.dtype)) + index, value, mask=inside)
