# mypy: disable-error-code="import-untyped, no-untyped-def, no-untyped-call, untyped-decorator"
"""One launch covers many tensors: each program finds its own in a table that `rows` builds.

A row describes tensors that line up element for element. Their formats are data in the row, not
compile-time constants, so a kernel has few compiled variants and the self-check can run them all:
with and without 16-byte alignment, and with and without quantized moments.
"""

from __future__ import annotations

import triton
import triton.language as tl

from optim_kernels.backends.triton import formats
from optim_kernels.ops import quantization

# With four elements a thread, 16-bit and 32-bit accesses share one layout of the registers.
WARPS = 8
TILE = tl.constexpr(4 * 32 * WARPS)
SPAN = tl.constexpr(16 * TILE.value)  # The elements of one program.
BLOCK = tl.constexpr(quantization.BLOCK)

# A row's columns. Each operand takes two: its address and its format.
_FIRST_PROGRAM, _INDEX, _NUMEL, _STEP, _NOISE_KEY, _NOISE_OFFSET = map(tl.constexpr, range(6))
_ROW_LENGTH, _SCALES, _OPERANDS = map(tl.constexpr, (6, 7, 9))
MAX_OPERANDS = 6
_WIDTH = tl.constexpr(_OPERANDS.value + 2 * MAX_OPERANDS)


@triton.jit
def locate(table, rows, ALIGNED: tl.constexpr):
    """This program's row, and the range of elements that it covers there, in 64 bits."""
    program = tl.program_id(0)
    low = tl.zeros_like(rows)
    high = rows
    while high - low > 1:
        middle = (low + high) // 2
        begun = tl.load(table + middle * _WIDTH + _FIRST_PROGRAM) <= program
        low = tl.where(begun, middle, low)
        high = tl.where(begun, high, middle)
    row = row_at(table, low)
    start = (program - tl.load(row + _FIRST_PROGRAM)) * SPAN
    stop = tl.minimum(start + SPAN, tl.load(row + _NUMEL))
    if ALIGNED:
        stop = tl.multiple_of(stop, 4)
    return row, start, stop


@triton.jit
def row_at(table, place):
    return table + place * _WIDTH


@triton.jit
def index_of(row):
    """The index of this row's shard in the list that the back end was given."""
    return tl.load(row + _INDEX)


@triton.jit
def programs_of(row):
    first = tl.load(row + _FIRST_PROGRAM)
    return first, first + tl.cdiv(tl.load(row + _NUMEL), SPAN)


@triton.jit
def tile(start, stop):
    index = start + tl.arange(0, TILE).to(tl.int64)
    return index, index < stop


@triton.jit
def tile_of(row, start, stop, ALIGNED: tl.constexpr, QUANTIZED: tl.constexpr):
    """`tile`, or if QUANTIZED a 2-D tile with one block a line, plus the blocks' index and mask."""
    if QUANTIZED:
        length = tl.load(row + _ROW_LENGTH)
        per_row = tl.cdiv(length, BLOCK)
        block = start // BLOCK + tl.arange(0, TILE // BLOCK).to(tl.int64)
        exists, column = block * BLOCK < stop, block % per_row * BLOCK
        first, size = block // per_row * length + column, tl.where(exists, length - column, 0)
        if ALIGNED:
            first, size = tl.multiple_of(first, 4), tl.multiple_of(size, 4)
        lane = tl.arange(0, BLOCK)[None, :]
        at = first[:, None] + lane, lane < size[:, None], block, exists
    else:
        at = tile(start, stop)
    return at


@triton.jit
def scales_of(row, PLACE: tl.constexpr):
    """A quantized moment's scales, and 2¹⁶ times `quantization.threshold`."""
    threshold = (step_of(row) % 65536 * 40503 % 65536).to(tl.int32)
    return tl.load(row + _SCALES + PLACE).to(tl.pointer_type(tl.int16)), threshold


@triton.jit
def step_of(row):
    return tl.load(tl.load(row + _STEP).to(tl.pointer_type(tl.int64)))


@triton.jit
def operand(row, PLACE: tl.constexpr, ALIGNED: tl.constexpr):
    """A tensor's address and format, for `formats.load` and `formats.store`."""
    base = tl.load(row + _OPERANDS + 2 * PLACE).to(tl.pointer_type(tl.int8))
    if ALIGNED:
        base = tl.multiple_of(base, 16)
    return base, tl.load(row + _OPERANDS + 2 * PLACE + 1).to(tl.int32)


@triton.jit
def seed(row, STREAM: tl.constexpr):
    """The seed of one tensor's stochastic rounding; see `ops.noise`."""
    key = tl.load(row + _NOISE_KEY).to(tl.uint32)
    offset = tl.load(row + _NOISE_OFFSET).to(tl.uint32)
    return formats.mix(formats.mix((4 * step_of(row) + STREAM).to(tl.uint32)) + key) + offset
