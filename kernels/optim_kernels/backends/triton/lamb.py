# mypy: disable-error-code="import-untyped, no-untyped-def, no-untyped-call, untyped-decorator"
"""The two passes of the portable `trust_ratio`, on the operands that `elementwise` has."""

import triton
import triton.language as tl

from optim_kernels.backends.triton.elementwise import (
    average_of,
    debias,
    follow,
    kernel,
    parameter_of,
)
from optim_kernels.backends.triton.formats import load, load_weight, store, store_weight
from optim_kernels.backends.triton.table import (
    TILE,
    index_of,
    locate,
    operand,
    programs_of,
    row_at,
    seed,
    step_of,
    tile,
)


@kernel
def lamb_measure(
    table, rows, skip, scale, sums, log_beta1, log_beta2, eps, decay, rest1, beta2, rest2,
    ALIGNED: tl.constexpr,
):  # fmt: skip
    """Advances the moments. `sums` gets each program's ‖w‖² and ‖a‖²."""
    if tl.load(skip):
        return
    row, start, stop = locate(table, rows, ALIGNED)
    weight, master, grad = parameter_of(row, ALIGNED)
    first, second = operand(row, 3, ALIGNED), operand(row, 4, ALIGNED)
    factor, seeds = tl.load(scale), (seed(row, 1), seed(row, 2))
    constants = _constants(row, log_beta1, log_beta2, eps, decay)
    w_squares, a_squares = tl.zeros((TILE,), tl.float64), tl.zeros((TILE,), tl.float64)
    for offset in range(start, stop, TILE):
        at = tile(offset, stop)
        m, v = load(first, at), load(second, at)
        g, w = load(grad, at) * factor, load_weight(weight, master, at)
        store(first, at, m + rest1 * (g - m), seeds[0])
        store(second, at, beta2 * v + rest2 * g * g, seeds[1])
        tl.debug_barrier()  # They are read back, so that both passes see them as they are stored.
        a = tl.where(at[1], _direction(load(first, at), load(second, at), w, constants), 0.0)
        w_squares = tl.fma(w.to(tl.float64), w.to(tl.float64), w_squares)
        a_squares = tl.fma(a.to(tl.float64), a.to(tl.float64), a_squares)
    tl.store(sums + 2 * tl.program_id(0), tl.sum(w_squares))
    tl.store(sums + 2 * tl.program_id(0) + 1, tl.sum(a_squares))


@kernel
def lamb_totals(table, sums, squares):
    """One program for each row adds up that row's `sums`, always in the same order."""
    row = row_at(table, tl.program_id(0))
    first, last = programs_of(row)
    total, pair = tl.zeros((TILE // 2, 2), tl.float64), tl.arange(0, 2)
    for offset in range(first, last, TILE // 2):
        program = (offset + tl.arange(0, TILE // 2))[:, None]
        total += tl.load(sums + 2 * program + pair[None, :], mask=program < last, other=0.0)
    tl.store(squares + 2 * index_of(row) + pair, tl.sum(total, 0))


@kernel
def lamb_descend(
    table, rows, skip, lr, lr_factor, trusts, log_beta1, log_beta2, eps, decay,
    ema_rest, ema_warmup, ALIGNED: tl.constexpr,
):  # fmt: skip
    if tl.load(skip):
        return
    row, start, stop = locate(table, rows, ALIGNED)
    weight, master, _ = parameter_of(row, ALIGNED)
    first, second = operand(row, 3, ALIGNED), operand(row, 4, ALIGNED)
    average, weight_seed = average_of(row, ema_rest, ema_warmup, ALIGNED), seed(row, 0)
    rate = lr * tl.load(lr_factor) * tl.load(trusts + index_of(row))
    constants = _constants(row, log_beta1, log_beta2, eps, decay)
    for offset in range(start, stop, TILE):
        at = tile(offset, stop)
        m, v, w = load(first, at), load(second, at), load_weight(weight, master, at)
        new = w - rate * _direction(m, v, w, constants)
        store_weight(weight, master, at, new, weight_seed)
        follow(average, at, w, new)


@triton.jit
def _constants(row, log_beta1, log_beta2, eps, decay):
    step = step_of(row)
    root_factor = tl.div_rn(1.0, tl.sqrt_rn(debias(log_beta2, step)))
    return tl.div_rn(1.0, debias(log_beta1, step)), root_factor, eps, decay


@triton.jit
def _direction(m, v, w, constants):
    factor, root_factor, eps, decay = constants
    return factor * tl.div_rn(m, tl.sqrt_rn(v) * root_factor + eps) + decay * w
