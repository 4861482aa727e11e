# mypy: disable-error-code="import-untyped, no-untyped-def, no-untyped-call, untyped-decorator"
"""Adafactor's kernels. `portable.adafactor` has the formulas, and `elementwise` the operands.

`factors` is a second table, with one row for each shard: see `FactorTable`. A matrix's programs
share out its rows and columns, and each sum has one order, so no kernel needs an atomic.
"""

from __future__ import annotations

from array import array
from itertools import accumulate
from operator import floordiv
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from optim_kernels.backends.addresses import Addresses, interleaved
from optim_kernels.backends.triton.elementwise import (
    average_of,
    decayed,
    kernel,
    parameter_of,
    update_average,
)
from optim_kernels.backends.triton.formats import load, load_weight, store, store_weight
from optim_kernels.backends.triton.rows import upload
from optim_kernels.backends.triton.table import (
    TILE,
    index_of,
    locate,
    operand,
    programs_of,
    seed,
    step_of,
    tile,
)
from optim_kernels.ops.columns import repeated

_BAND = tl.constexpr(512)  # A column is summed in bands of so many rows, and then over the bands.
_SHORT = tl.constexpr(16)  # One thread sums a whole line of up to so many terms.
_ROW_VAR, _COL_VAR, _MEANS, _COUNT, _HEIGHT, _WIDTH, _PARTS, _FIELDS = map(tl.constexpr, range(8))


class FactorTable(NamedTuple):
    cells: Tensor
    """For each shard: the addresses of its three `reduced` tensors, how many matrices it stacks,
    their height and width, and where its bands' sums start. A vector's row is all zeros."""
    parts: int
    """How many floats the bands' sums of all shards take."""


def factor_table(at: Addresses, device: torch.device) -> FactorTable:
    if not at.reduced:
        return FactorTable(upload(repeated(0, _FIELDS.value * len(at.weights.sizes)), device), 0)
    row_var, col_var, means = at.reduced
    counts = [count or 1 for count in means.sizes]  # An unusable tensor has the size 0.
    heights, widths = (array("q", map(floordiv, each.sizes, counts)) for each in (row_var, col_var))
    bands = [-(-height // _BAND.value) for height in heights]
    parts = (n * columns if n > 1 else 0 for n, columns in zip(bands, col_var.sizes, strict=True))
    starts = array("q", accumulate(parts, initial=0))
    total = starts.pop()
    fields = [*(each.addresses for each in at.reduced), means.sizes, heights, widths, starts]
    return FactorTable(upload(interleaved(fields), device), total)


@kernel
def sum_factors(table, rows, skip, factors, parts, beta2_decay, scale, ALIGNED: tl.constexpr):
    """Advances `row_var`, and a `col_var` of one band. `parts` gets the sums of several bands."""
    if tl.load(skip):
        return
    row, _, _ = locate(table, rows, ALIGNED)
    stack, gain = _stack_of(factors, row), _gain(row, beta2_decay)
    source, parts = (operand(row, 0, ALIGNED), tl.load(scale)), parts + stack[_PARTS]
    if stack[_WIDTH] <= _SHORT:
        _sum_rows(row, stack, source, gain, TILE)
    else:
        _sum_rows(row, stack, source, gain, TILE // 128)
    if stack[_HEIGHT] <= _SHORT:
        _sum_columns(row, stack, source, gain, parts, TILE)
    else:
        _sum_columns(row, stack, source, gain, parts, TILE // 32)


@kernel
def join_factors(table, rows, skip, factors, parts, beta2_decay, ALIGNED: tl.constexpr):
    """After `sum_factors`: advances a `col_var` of several bands, and takes each matrix's mean."""
    if tl.load(skip):
        return
    row, _, _ = locate(table, rows, ALIGNED)
    stack = _stack_of(factors, row)
    if stack[_HEIGHT] > _BAND:
        _join_bands(row, stack, _gain(row, beta2_decay), parts + stack[_PARTS], TILE // 32)
    if stack[_HEIGHT] <= _SHORT:
        _take_means(row, stack, TILE)
    else:
        _take_means(row, stack, TILE // 128)


@kernel
def adafactor_measure(
    table, rows, skip, scale, sums, factors, beta2_decay, least_mean, least_variance,
    ALIGNED: tl.constexpr,
):  # fmt: skip
    """Advances a vector's V. `sums` gets each program's ‖w‖² and ‖a‖²."""
    if tl.load(skip):
        return
    row, start, stop = locate(table, rows, ALIGNED)
    weight, master, grad = parameter_of(row, ALIGNED)
    moment, stack = operand(row, 3, ALIGNED), _stack_of(factors, row)
    factor, gain = tl.load(scale), _gain(row, beta2_decay)
    w_squares, a_squares = tl.zeros((TILE,), tl.float64), tl.zeros((TILE,), tl.float64)
    for offset in range(start, stop, TILE):
        at = tile(offset, stop)
        g, w = load(grad, at) * factor, load_weight(weight, master, at)
        v = _variance(moment, stack, least_mean, offset, at)
        if stack[_COUNT] == 0:
            v = _lerp(v, g * g, gain)
            store(moment, at, v, seed(row, 1))
        a = tl.where(at[1], _normalized(g, v, least_variance), 0.0)
        w_squares = tl.fma(w.to(tl.float64), w.to(tl.float64), w_squares)
        a_squares = tl.fma(a.to(tl.float64), a.to(tl.float64), a_squares)
    tl.store(sums + 2 * tl.program_id(0), tl.sum(w_squares))
    tl.store(sums + 2 * tl.program_id(0) + 1, tl.sum(a_squares))


@kernel
def adafactor_descend(
    table, rows, skip, lr, lr_factor, trusts, scale, factors, least_mean, least_variance,
    relative_step, weight_decay, cautious, ema_rest, ema_warmup, ALIGNED: tl.constexpr,
):  # fmt: skip
    if tl.load(skip):
        return
    row, start, stop = locate(table, rows, ALIGNED)
    weight, master, grad = parameter_of(row, ALIGNED)
    moment, stack = operand(row, 3, ALIGNED), _stack_of(factors, row)
    average, weight_seed = average_of(row, ema_rest, ema_warmup, ALIGNED), seed(row, 0)
    factor, lr = tl.load(scale), lr * tl.load(lr_factor)
    held = tl.minimum(lr, tl.div_rn(1.0, tl.sqrt_rn(step_of(row).to(tl.float32))))
    step_size = tl.where(relative_step != 0, held, lr) * tl.load(trusts + index_of(row))
    for offset in range(start, stop, TILE):
        at = tile(offset, stop)
        g, w = load(grad, at) * factor, load_weight(weight, master, at)
        a = _normalized(g, _variance(moment, stack, least_mean, offset, at), least_variance)
        new = decayed(w, a, 1 - lr * weight_decay, cautious) - step_size * a
        store_weight(weight, master, at, new, weight_seed)
        update_average(average, at, w, new)


@triton.jit
def _stack_of(factors, row):
    own = factors + _FIELDS * index_of(row)
    return (
        tl.load(own + _ROW_VAR).to(tl.pointer_type(tl.float32)),
        tl.load(own + _COL_VAR).to(tl.pointer_type(tl.float32)),
        tl.load(own + _MEANS).to(tl.pointer_type(tl.float32)),
        tl.load(own + _COUNT),
        tl.load(own + _HEIGHT),
        tl.load(own + _WIDTH),
        tl.load(own + _PARTS),
    )


@triton.jit
def _share(row, lines, LINES: tl.constexpr):
    """The range of a shard's `lines` that this program sums, LINES at a time. It may be empty."""
    first, last = programs_of(row)
    each = tl.cdiv(tl.cdiv(lines, last - first), LINES) * LINES
    start = (tl.program_id(0) - first) * each
    return start, tl.minimum(start + each, lines)


@triton.jit
def _sum_rows(row, stack, source, gain, LINES: tl.constexpr):
    width = stack[_WIDTH]
    start, stop = _share(row, stack[_COUNT] * stack[_HEIGHT], LINES)
    for offset in range(start, stop, LINES):
        line = offset + tl.arange(0, LINES).to(tl.int64)
        total = _sums(source, line * width, tl.where(line < stop, width, 0), 1, width, LINES, True)
        _advance(stack[_ROW_VAR] + line, line < stop, total / width, gain)


@triton.jit
def _sum_columns(row, stack, source, gain, parts, LINES: tl.constexpr):
    height, width = stack[_HEIGHT], stack[_WIDTH]
    bands = tl.cdiv(height, _BAND)
    start, stop = _share(row, stack[_COUNT] * bands * width, LINES)
    for offset in range(start, stop, LINES):
        line = offset + tl.arange(0, LINES).to(tl.int64)
        top = line // width % bands * _BAND
        first = (line // width // bands * height + top) * width + line % width
        length = tl.where(line < stop, tl.minimum(height - top, _BAND), 0)
        total = _sums(source, first, length, width, tl.minimum(height, _BAND), LINES, True)
        if bands == 1:
            _advance(stack[_COL_VAR] + line, line < stop, total / height, gain)
        else:
            tl.store(parts + line, total.to(tl.float32), mask=line < stop)


@triton.jit
def _join_bands(row, stack, gain, parts, LINES: tl.constexpr):
    bands, width = tl.cdiv(stack[_HEIGHT], _BAND), stack[_WIDTH]
    start, stop = _share(row, stack[_COUNT] * width, LINES)
    for offset in range(start, stop, LINES):
        line = offset + tl.arange(0, LINES).to(tl.int64)
        first = line // width * bands * width + line % width
        total = _sums(parts, first, tl.where(line < stop, bands, 0), width, bands, LINES, False)
        _advance(stack[_COL_VAR] + line, line < stop, total / stack[_HEIGHT], gain)


@triton.jit
def _take_means(row, stack, LINES: tl.constexpr):
    height = stack[_HEIGHT]
    start, stop = _share(row, stack[_COUNT], LINES)
    for offset in range(start, stop, LINES):
        line = offset + tl.arange(0, LINES).to(tl.int64)
        length = tl.where(line < stop, height, 0)
        total = _sums(stack[_ROW_VAR], line * height, length, 1, height, LINES, False)
        tl.store(stack[_MEANS] + line, (total / height).to(tl.float32), mask=line < stop)


@triton.jit
def _sums(source, first, length, stride, longest, LINES: tl.constexpr, SQUARES: tl.constexpr):
    """For each line, the float64 sum of `length` terms, which lie `stride` apart from `first` on.

    `source` points to floats. With SQUARES it is the gradient and its scale, and the terms are g².
    """
    total = tl.zeros((LINES, TILE // LINES), tl.float64)
    for offset in tl.range(0, longest, TILE // LINES, loop_unroll_factor=4):
        term = offset + tl.arange(0, TILE // LINES).to(tl.int64)[None, :]
        at = first[:, None] + term * stride, term < length[:, None]
        if SQUARES:
            g = load(source[0], at) * source[1]
            total += (g * g).to(tl.float64)
        else:
            total += tl.load(source + at[0], mask=at[1], other=0.0).to(tl.float64)
    return tl.sum(total, 1)


@triton.jit
def _advance(kept, inside, mean, gain):
    old = tl.load(kept, mask=inside, other=0.0)
    tl.debug_barrier()  # Several threads may hold one line. All must read it before one writes.
    tl.store(kept, _lerp(old, mean.to(tl.float32), gain), mask=inside)


@triton.jit
def _variance(moment, stack, least_mean, offset, at):
    """A vector's moment, or the product of a matrix's factors."""
    if stack[_COUNT] == 0:
        v = load(moment, at)
    else:
        # Counted from the tile's first row and matrix, the elements' divisions need only 32 bits.
        height, width = stack[_HEIGHT], stack[_WIDTH]
        top = offset // width
        across = (offset % width + tl.arange(0, TILE)).to(tl.uint32)
        down = across // width.to(tl.uint32)
        matrix = top // height + ((top % height).to(tl.uint32) + down) // height.to(tl.uint32)
        column = matrix * width + (across - down * width.to(tl.uint32))
        mean = tl.load(stack[_MEANS] + matrix, mask=at[1], other=1.0)
        row_var = tl.load(stack[_ROW_VAR] + top + down.to(tl.int64), mask=at[1], other=0.0)
        col_var = tl.load(stack[_COL_VAR] + column, mask=at[1], other=0.0)
        v = tl.div_rn(row_var, tl.where(mean < least_mean, least_mean, mean)) * col_var
    return v


@triton.jit
def _normalized(g, v, least_variance):
    return tl.div_rn(g, tl.sqrt_rn(tl.where(v < least_variance, least_variance, v)))


@triton.jit
def _gain(row, beta2_decay):
    """The newest value's share in a running mean: 1 − β₂."""
    return tl.exp(tl.log(step_of(row).to(tl.float64)) * beta2_decay).to(tl.float32)


@triton.jit
def _lerp(old, new, gain):
    """As torch's, it starts from the nearer end, so that a gain of 1 leaves nothing of `old`."""
    return tl.where(gain < 0.5, old + gain * (new - old), new + (gain - 1) * (new - old))
