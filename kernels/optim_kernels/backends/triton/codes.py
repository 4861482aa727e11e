# mypy: disable-error-code="import-untyped, no-untyped-def, no-untyped-call, untyped-decorator"
"""Loads and stores a moment: as floats, or by the bit rules of `optim_kernels.ops.quantization`."""

import triton
import triton.language as tl

from optim_kernels.backends.triton.formats import load, read, store, write
from optim_kernels.ops import quantization

_SMALLEST, _LARGEST = tl.constexpr(quantization.SMALLEST), tl.constexpr(quantization.LARGEST)


@triton.jit
def load_moment(moment, coding, tile, CODED: tl.constexpr):
    if CODED:
        bits = tl.load(coding[0] + tile[2], mask=tile[3], other=0).to(tl.int32) << 16
        a = bits.to(tl.float32, bitcast=True)[:, None]
        q = read(moment, tile, tl.int8).to(tl.float32)
        root = tl.where(tile[1], q + 128, 0.0) * tl.div_rn(a, 255.0)
        value = tl.where(a < 0, root * root, tl.div_rn(q, 254 - tl.abs(q)) * a)
    else:
        value = load(moment, tile)
    return value


@triton.jit
def store_moment(moment, coding, tile, value, seed, CODED: tl.constexpr):
    if CODED:
        _encode(moment, coding, tile, tl.where(tile[1], value, 0.0))
    else:
        store(moment, tile, value, seed)


@triton.jit
def _encode(moment, coding, tile, x):
    scales, threshold = coding
    is_signed = tl.max((x < 0).to(tl.int32), 1) > 0
    size = tl.where(tl.abs(x) < _LARGEST, tl.abs(x), _LARGEST)
    size = tl.where(is_signed[:, None], size, tl.sqrt_rn(size))
    peak = tl.maximum(tl.max(size, 1), _SMALLEST)
    high = (peak.to(tl.int32, bitcast=True) + 0xFFF0) >> 16
    a = (high << 16).to(tl.float32, bitcast=True)[:, None]
    signed = tl.minimum((tl.div_rn(254 * size, a + size) + threshold).to(tl.int32), 127)
    root = (size * (tl.div_rn(1.0, a) * 255) + threshold).to(tl.int32)
    root = tl.minimum(tl.maximum(root, (size > 0).to(tl.int32)), 255) - 128
    q = tl.where(is_signed[:, None], tl.where(x < 0, -signed, signed), root)
    write(moment, tile, q.to(tl.int8))
    tl.store(scales + tile[2], tl.where(is_signed, high, high - 0x8000).to(tl.int16), mask=tile[3])
