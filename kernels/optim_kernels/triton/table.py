# mypy: disable-error-code="import-untyped, no-untyped-def, no-untyped-call, untyped-decorator"
"""One launch over many tensors: the table that the host writes and each program reads.

A row describes tensors that line up element for element. Their formats are data in the row, not
compile-time constants, so a kernel has few builds and the self-check can run them all: one for
rows that allow 16-byte accesses and one for the rest, and the same again where it takes int8 codes.
"""

from __future__ import annotations

import math
from array import array
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from optim_kernels import quantization
from optim_kernels.operands import Noise
from optim_kernels.triton import formats

# With four elements a thread, 16-bit and 32-bit accesses share one layout of the registers.
WARPS = 8
TILE = tl.constexpr(4 * 32 * WARPS)
SPAN = tl.constexpr(16 * TILE.value)  # The elements of one program.
BLOCK = tl.constexpr(quantization.BLOCK)

# A row's columns. Each operand takes two: its address and its format.
_FIRST_PROGRAM, _NUMEL, _STEP, _NOISE_KEY, _NOISE_OFFSET = map(tl.constexpr, range(5))
_ROW_LENGTH, _SCALES, _OPERANDS = map(tl.constexpr, (5, 6, 8))
_MAX_OPERANDS = 6
_WIDTH = tl.constexpr(_OPERANDS.value + 2 * _MAX_OPERANDS)


class Row(NamedTuple):
    """Dense tensors of one size and element order. Any but the first may be absent."""

    operands: Sequence[Tensor | None]
    step: Tensor | None = None
    noise: Noise | None = None
    scales: Sequence[Tensor] = ()
    """Of the moments, if they are in codes. The row then counts each block as a full one."""


class Table(NamedTuple):
    cells: Tensor
    rows: int
    programs: int
    aligned: bool


def tables(rows: Sequence[Row], device: torch.device) -> Iterator[Table]:
    """The rows that are aligned, then the others, each in the order given."""
    span, width = SPAN.value, _WIDTH.value
    cells = {True: array("q"), False: array("q")}
    programs = {True: 0, False: 0}
    for operands, step, noise, scales in rows:
        assert operands[0] is not None
        numel = operands[0].numel()
        coding = [0, 0, 0]
        if scales:
            coding[: 1 + len(scales)] = (
                math.prod(operands[0].shape[scales[0].ndim - 1 :]),
                *(each.data_ptr() for each in scales),
            )
            numel = BLOCK.value * scales[0].numel()
        codes = formats.NEAREST if noise is None else formats.STOCHASTIC
        pairs, low_bits = [0] * (2 * _MAX_OPERANDS), 4 * (coding[0] or numel)
        for place, tensor in enumerate(operands):
            if tensor is not None:
                pairs[2 * place] = address = tensor.data_ptr()
                pairs[2 * place + 1] = codes[tensor.dtype]
                low_bits |= address
        aligned = low_bits % 16 == 0
        key, offset = noise or (0, 0)
        counter = 0 if step is None else step.data_ptr()
        cells[aligned].extend((programs[aligned], numel, counter, key % 2**32, offset))
        cells[aligned].extend((*coding, *pairs))
        programs[aligned] += -(-numel // span)
    for aligned, flat in cells.items():
        if programs[aligned]:
            yield Table(_upload(flat, device), len(flat) // width, programs[aligned], aligned)


def _upload(cells: array[int], device: torch.device) -> Tensor:
    if torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            "The triton back end cannot be captured in a CUDA graph, whose replays would read "
            "stale addresses. Call it outside the graph."
        )
    # From pageable memory the copy would wait for the stream. torch keeps pinned memory out of
    # use until the copy is done.
    return torch.frombuffer(cells, dtype=torch.int64).pin_memory().to(device, non_blocking=True)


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
    row = table + low * _WIDTH
    start = (program - tl.load(row + _FIRST_PROGRAM)) * SPAN
    stop = tl.minimum(start + SPAN, tl.load(row + _NUMEL))
    if ALIGNED:
        stop = tl.multiple_of(stop, 4)
    return row, start, stop


@triton.jit
def tile(start, stop):
    index = start + tl.arange(0, TILE).to(tl.int64)
    return index, index < stop


@triton.jit
def tile_of(row, start, stop, ALIGNED: tl.constexpr, CODED: tl.constexpr):
    """`tile`; or for codes one line for each block, then the blocks' numbers and which exist."""
    if CODED:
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
    """What `codes.load_moment` and `codes.store_moment` take: the scales and the threshold."""
    turn = (step_of(row) % 4096 * 2531 % 4096).to(tl.float32)
    return tl.load(row + _SCALES + PLACE).to(tl.pointer_type(tl.int16)), (turn + 0.5) * (1 / 4096)


@triton.jit
def step_of(row):
    return tl.load(tl.load(row + _STEP).to(tl.pointer_type(tl.int64)))


@triton.jit
def operand(row, PLACE: tl.constexpr, ALIGNED: tl.constexpr):
    """What `formats.load` and `formats.store` take: a tensor's first byte and its format."""
    base = tl.load(row + _OPERANDS + 2 * PLACE).to(tl.pointer_type(tl.int8))
    if ALIGNED:
        base = tl.multiple_of(base, 16)
    return base, tl.load(row + _OPERANDS + 2 * PLACE + 1).to(tl.int32)


@triton.jit
def seed(row, STREAM: tl.constexpr):
    """Where one tensor's random bits start; see `precision.random_bits`."""
    key = tl.load(row + _NOISE_KEY).to(tl.uint32)
    offset = tl.load(row + _NOISE_OFFSET).to(tl.uint32)
    return formats.mix(formats.mix((4 * step_of(row) + STREAM).to(tl.uint32)) + key) + offset
