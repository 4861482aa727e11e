# mypy: disable-error-code="import-untyped, no-untyped-def, no-untyped-call, untyped-decorator"
"""NorMuon's normalization in two launches. `backends.normuon` has the formula.

A program takes a strip of one matrix's outputs. Every sum has one order, whatever the batch.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from optim_kernels.backends.triton import formats
from optim_kernels.backends.triton.elementwise import kernel
from optim_kernels.backends.triton.table import TILE, WARPS

_RUN = tl.constexpr(64)  # The consecutive elements in each line of a tile.
_LINES = tl.constexpr(4 * TILE.value // _RUN.value)
_TINY = tl.constexpr(torch.finfo(torch.float32).tiny)


def normalize_outputs(
    batch: Tensor, addresses: Tensor, beta2: float, inputs_first: bool, skip: Tensor
) -> Tensor:
    """`addresses` has one for each matrix of the contiguous batch: that of its variances."""
    count, rows, cols = batch.shape
    outputs, inputs = (cols, rows) if inputs_first else (rows, cols)
    result = torch.empty_like(batch, dtype=torch.float32)
    squares, gains = result.new_empty(count, outputs), result.new_empty(count, outputs)
    # As in the tables, the format is data, so that each layout has a single compiled variant.
    source = batch.view(torch.int8), formats.NEAREST[batch.dtype]
    shared = *source, squares, gains, outputs, inputs, skip
    grid = (count * triton.cdiv(outputs, _RUN.value if inputs_first else _LINES.value),)
    options = {"INPUTS_FIRST": inputs_first, "num_warps": WARPS, "enable_fp_fusion": False}
    advance_variances[grid](*shared, addresses, 1.0 - beta2, **options)
    scale_outputs[grid](*shared, result, **options)
    return result


@kernel
def advance_variances(
    batch, format, squares, gains, outputs, inputs, skip, addresses, rest,
    INPUTS_FIRST: tl.constexpr,
):  # fmt: skip
    """Also stores each output's mean square, and its gain before the norm is restored."""
    if tl.load(skip):
        return
    matrix, output = _strip(outputs, INPUTS_FIRST)
    total = tl.zeros((_LINES, _RUN), tl.float32)
    for first in range(0, inputs, _LINES if INPUTS_FIRST else _RUN):
        x = formats.load(
            (batch, format), _tile(matrix, output, first, outputs, inputs, INPUTS_FIRST)
        )
        total = tl.fma(x, x, total)
    mean = tl.div_rn(tl.sum(total, 0 if INPUTS_FIRST else 1), inputs.to(tl.float32))
    exists = output < outputs
    stored = tl.load(addresses + matrix).to(tl.pointer_type(tl.float32)) + output
    variance = tl.load(stored, mask=exists, other=0.0)
    variance += rest * (mean - variance)
    tl.debug_barrier()  # Several threads may hold one variance, and all must read the old value.
    tl.store(stored, variance, mask=exists)
    tl.store(squares + matrix * outputs + output, mean, mask=exists)
    gain = tl.div_rn(1.0, tl.sqrt_rn(variance) + 1e-8)
    tl.store(gains + matrix * outputs + output, gain, mask=exists)


@kernel
def scale_outputs(
    batch, format, squares, gains, outputs, inputs, skip, result, INPUTS_FIRST: tl.constexpr
):
    if tl.load(skip):
        return
    matrix, output = _strip(outputs, INPUTS_FIRST)
    squares += matrix * outputs
    gains += matrix * outputs
    gain = tl.load(gains + output, mask=output < outputs, other=0.0)
    gain *= _restoring_factor(squares, gains, outputs)
    gain = tl.expand_dims(gain, 0 if INPUTS_FIRST else 1)
    for first in range(0, inputs, _LINES if INPUTS_FIRST else _RUN):
        at = _tile(matrix, output, first, outputs, inputs, INPUTS_FIRST)
        tl.store(result + at[0], gain * formats.load((batch, format), at), mask=at[1])


@triton.jit
def _restoring_factor(squares, gains, outputs):
    """‖O‖/‖P‖, from the outputs' mean squares."""
    before, after = tl.zeros((TILE,), tl.float32), tl.zeros((TILE,), tl.float32)
    for first in range(0, outputs, TILE):
        output = first + tl.arange(0, TILE)
        mean = tl.load(squares + output, mask=output < outputs, other=0.0)
        gain = tl.load(gains + output, mask=output < outputs, other=0.0)
        before += mean
        after += mean * gain * gain
    return tl.sqrt_rn(tl.div_rn(tl.sum(before), tl.maximum(tl.sum(after), _TINY)))


@triton.jit
def _strip(outputs, INPUTS_FIRST: tl.constexpr):
    """This program's matrix, and the indices of its outputs there."""
    WIDTH: tl.constexpr = _RUN if INPUTS_FIRST else _LINES
    program, strips = tl.program_id(0).to(tl.int64), tl.cdiv(outputs, WIDTH)
    return program // strips, program % strips * WIDTH + tl.arange(0, WIDTH)


@triton.jit
def _tile(matrix, output, first, outputs, inputs, INPUTS_FIRST: tl.constexpr):
    """The index in the batch and the mask of a strip's elements, from the input `first` on."""
    if INPUTS_FIRST:
        row, col, rows, cols = first + tl.arange(0, _LINES), output, inputs, outputs
    else:
        row, col, rows, cols = output, first + tl.arange(0, _RUN), outputs, inputs
    index = (matrix * rows + row[:, None]) * cols + col[None, :]
    return index, (row[:, None] < rows) & (col[None, :] < cols)
