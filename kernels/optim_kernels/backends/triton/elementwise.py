# mypy: disable-error-code="import-untyped, no-untyped-def, no-untyped-call, untyped-decorator"
"""The multi-tensor kernels. `optim_kernels.ops.updates` describes their settings.

An update's operands are the weight, its master, the gradient, two moments and the weights' average.
`skip`, `scale` and `lr_factor` point to scalars on the device, and the learning rate is `lr` times
`lr_factor`. Divisions and roots are correctly rounded, so that replicas stay equal on GPUs of
different generations.
"""

import inspect

import triton
import triton.language as tl

from optim_kernels.backends.triton.formats import (
    ABSENT,
    load,
    load_moment,
    load_weight,
    saturated,
    store,
    store_moment,
    store_weight,
)
from optim_kernels.backends.triton.table import (
    TILE,
    index_of,
    locate,
    operand,
    programs_of,
    row_at,
    scales_of,
    seed,
    step_of,
    tile,
    tile_of,
)


def kernel(function):
    """`triton.jit`, without a recompile for each argument that is 1 or a multiple of 16."""
    names = [name for name in inspect.signature(function).parameters if name.islower()]
    return triton.jit(function, do_not_specialize=names)


@kernel
def sum_squares(table, rows, sums, ALIGNED: tl.constexpr):
    """One sum for each program, in float64, where no square overflows or vanishes."""
    row, start, stop = locate(table, rows, ALIGNED)
    source = operand(row, 0, ALIGNED)
    total = tl.zeros((TILE,), tl.float64)
    for offset in tl.range(start, stop, TILE, loop_unroll_factor=4):  # Keeps loads in flight.
        x = load(source, tile(offset, stop)).to(tl.float64)
        total = tl.fma(x, x, total)
    tl.store(sums + tl.program_id(0), tl.sum(total))


@kernel
def adam(
    table,
    rows,
    skip,
    scale,
    lr,
    lr_factor,
    log_beta1,
    log_beta2,
    rest1,
    beta2,
    rest2,
    eps,
    l2,
    weight_decay,
    cautious,
    ema_rest,
    ema_warmup,
    QUANTIZED: tl.constexpr,
    ALIGNED: tl.constexpr,
):
    """Each `rest` is 1 − β. The host computes it in float64, where no digits cancel."""
    if tl.load(skip):
        return
    row, start, stop = locate(table, rows, ALIGNED)
    weight, master, grad = parameter_of(row, ALIGNED)
    first, second = operand(row, 3, ALIGNED), operand(row, 4, ALIGNED)
    average = average_of(row, ema_rest, ema_warmup, ALIGNED)
    seeds = seed(row, 0), seed(row, 1), seed(row, 2)
    factor, lr, step = tl.load(scale), lr * tl.load(lr_factor), step_of(row)
    step_size = tl.div_rn(lr, _debias(log_beta1, step))
    root_factor = tl.div_rn(1.0, tl.sqrt_rn(_debias(log_beta2, step)))
    scalings = scales_of(row, 0), scales_of(row, 1)
    for offset in range(start, stop, TILE):
        at = tile_of(row, offset, stop, ALIGNED, QUANTIZED)
        m = load_moment(first, scalings[0], at, QUANTIZED)
        v = load_moment(second, scalings[1], at, QUANTIZED)
        g, w = load(grad, at), load_weight(weight, master, at)
        g = _with_l2(g * factor, w, l2)
        m += rest1 * (g - m)
        v = beta2 * v + rest2 * g * g
        update = tl.div_rn(m, tl.sqrt_rn(v) * root_factor + eps)
        new = decayed(w, update, 1 - lr * weight_decay, cautious) - step_size * update
        store_moment(first, scalings[0], at, m, seeds[1], QUANTIZED)
        store_moment(second, scalings[1], at, v, seeds[2], QUANTIZED)
        store_weight(weight, master, at, new, seeds[0])
        update_average(average, at, w, new)


@kernel
def lion(
    table, rows, skip, scale, lr, lr_factor, rest1, rest2, weight_decay, cautious,
    ema_rest, ema_warmup, QUANTIZED: tl.constexpr, ALIGNED: tl.constexpr,
):  # fmt: skip
    if tl.load(skip):
        return
    row, start, stop = locate(table, rows, ALIGNED)
    weight, master, grad = parameter_of(row, ALIGNED)
    moment, scaling = operand(row, 3, ALIGNED), scales_of(row, 0)
    average = average_of(row, ema_rest, ema_warmup, ALIGNED)
    seeds = seed(row, 0), seed(row, 1)
    factor, lr = tl.load(scale), lr * tl.load(lr_factor)
    for offset in range(start, stop, TILE):
        at = tile_of(row, offset, stop, ALIGNED, QUANTIZED)
        m = load_moment(moment, scaling, at, QUANTIZED)
        gap, w = load(grad, at) * factor - m, load_weight(weight, master, at)
        mixed = m + rest1 * gap
        update = (mixed > 0).to(tl.float32) - (mixed < 0).to(tl.float32)
        new = decayed(w, update, 1 - lr * weight_decay, cautious) - lr * update
        store_moment(moment, scaling, at, m + rest2 * gap, seeds[1], QUANTIZED)
        store_weight(weight, master, at, new, seeds[0])
        update_average(average, at, w, new)


@kernel
def sgd(
    table,
    rows,
    skip,
    scale,
    lr,
    lr_factor,
    momentum,
    nesterov,
    l2,
    ema_rest,
    ema_warmup,
    ALIGNED: tl.constexpr,
):
    if tl.load(skip):
        return
    row, start, stop = locate(table, rows, ALIGNED)
    weight, master, grad = parameter_of(row, ALIGNED)
    buffer = operand(row, 3, ALIGNED)
    average = average_of(row, ema_rest, ema_warmup, ALIGNED)
    seeds = seed(row, 0), seed(row, 1)
    factor, lr = tl.load(scale), lr * tl.load(lr_factor)
    for offset in range(start, stop, TILE):
        at = tile(offset, stop)
        g, w = load(grad, at), load_weight(weight, master, at)
        g = _with_l2(g * factor, w, l2)
        if buffer[1] != ABSENT:
            b, g = _accumulate(load(buffer, at), g, momentum, nesterov)
            store(buffer, at, b, seeds[1])
        new = w - lr * g
        store_weight(weight, master, at, new, seeds[0])
        update_average(average, at, w, new)


@kernel
def adagrad(
    table, rows, skip, scale, lr, lr_factor, eps, l2, ema_rest, ema_warmup, ALIGNED: tl.constexpr
):
    if tl.load(skip):
        return
    row, start, stop = locate(table, rows, ALIGNED)
    weight, master, grad = parameter_of(row, ALIGNED)
    squares = operand(row, 3, ALIGNED)
    average = average_of(row, ema_rest, ema_warmup, ALIGNED)
    seeds = seed(row, 0), seed(row, 1)
    factor, lr = tl.load(scale), lr * tl.load(lr_factor)
    for offset in range(start, stop, TILE):
        at = tile(offset, stop)
        g, total, w = load(grad, at), load(squares, at), load_weight(weight, master, at)
        g = _with_l2(g * factor, w, l2)
        total += g * g
        store(squares, at, total, seeds[1])
        new = w - lr * tl.div_rn(g, tl.sqrt_rn(total) + eps)
        store_weight(weight, master, at, new, seeds[0])
        update_average(average, at, w, new)


@kernel
def lamb_measure(
    table, rows, skip, scale, sums, log_beta1, log_beta2, eps, weight_decay,
    rest1, beta2, rest2, ALIGNED: tl.constexpr,
):  # fmt: skip
    """Advances the moments. `sums` gets each program's ‖w‖² and ‖a‖²."""
    if tl.load(skip):
        return
    row, start, stop = locate(table, rows, ALIGNED)
    weight, master, grad = parameter_of(row, ALIGNED)
    first, second = operand(row, 3, ALIGNED), operand(row, 4, ALIGNED)
    factor, seeds = tl.load(scale), (seed(row, 1), seed(row, 2))
    constants = _lamb_constants(row, log_beta1, log_beta2, eps, weight_decay)
    w_squares, a_squares = tl.zeros((TILE,), tl.float64), tl.zeros((TILE,), tl.float64)
    for offset in range(start, stop, TILE):
        at = tile(offset, stop)
        m, v = load(first, at), load(second, at)
        g, w = load(grad, at) * factor, load_weight(weight, master, at)
        store(first, at, m + rest1 * (g - m), seeds[0])
        store(second, at, beta2 * v + rest2 * g * g, seeds[1])
        tl.debug_barrier()  # Read the moments back, so that both passes see the rounded values.
        a = tl.where(at[1], _lamb_direction(load(first, at), load(second, at), w, constants), 0.0)
        w_squares = tl.fma(w.to(tl.float64), w.to(tl.float64), w_squares)
        a_squares = tl.fma(a.to(tl.float64), a.to(tl.float64), a_squares)
    tl.store(sums + 2 * tl.program_id(0), tl.sum(w_squares))
    tl.store(sums + 2 * tl.program_id(0) + 1, tl.sum(a_squares))


@kernel
def totals(table, sums, squares):
    """Adds up the `sums` of a measuring kernel for each tensor, always in the same order."""
    row = row_at(table, tl.program_id(0))
    first, last = programs_of(row)
    total, pair = tl.zeros((TILE // 2, 2), tl.float64), tl.arange(0, 2)
    for offset in range(first, last, TILE // 2):
        program = (offset + tl.arange(0, TILE // 2))[:, None]
        total += tl.load(sums + 2 * program + pair[None, :], mask=program < last, other=0.0)
    tl.store(squares + 2 * index_of(row) + pair, tl.sum(total, 0))


@kernel
def lamb_descend(
    table, rows, skip, lr, lr_factor, trusts, log_beta1, log_beta2, eps, weight_decay,
    ema_rest, ema_warmup, ALIGNED: tl.constexpr,
):  # fmt: skip
    if tl.load(skip):
        return
    row, start, stop = locate(table, rows, ALIGNED)
    weight, master, _ = parameter_of(row, ALIGNED)
    first, second = operand(row, 3, ALIGNED), operand(row, 4, ALIGNED)
    average, weight_seed = average_of(row, ema_rest, ema_warmup, ALIGNED), seed(row, 0)
    lr = lr * tl.load(lr_factor) * tl.load(trusts + index_of(row))
    constants = _lamb_constants(row, log_beta1, log_beta2, eps, weight_decay)
    for offset in range(start, stop, TILE):
        at = tile(offset, stop)
        m, v, w = load(first, at), load(second, at), load_weight(weight, master, at)
        new = w - lr * _lamb_direction(m, v, w, constants)
        store_weight(weight, master, at, new, weight_seed)
        update_average(average, at, w, new)


@kernel
def muon_direction(
    table, rows, skip, scale, momentum, nesterov, QUANTIZED: tl.constexpr, ALIGNED: tl.constexpr
):
    """The operands are the gradient, the momentum and, if it is wanted, the direction."""
    if tl.load(skip):
        return
    row, start, stop = locate(table, rows, ALIGNED)
    grad, buffer, out = operand(row, 0, ALIGNED), operand(row, 1, ALIGNED), operand(row, 2, ALIGNED)
    factor, buffer_seed, scaling = tl.load(scale), seed(row, 1), scales_of(row, 0)
    for offset in range(start, stop, TILE):
        at = tile_of(row, offset, stop, ALIGNED, QUANTIZED)
        g, b = load(grad, at) * factor, load_moment(buffer, scaling, at, QUANTIZED)
        b, direction = _accumulate(b, g, momentum, nesterov)
        store_moment(buffer, scaling, at, saturated(buffer, b), buffer_seed, QUANTIZED)
        if out[1] != ABSENT:
            store(out, at, direction, buffer_seed)


@kernel
def muon_descend(
    table,
    rows,
    skip,
    lr,
    lr_factor,
    weight_decay,
    cautious,
    update_scale,
    ema_rest,
    ema_warmup,
    ALIGNED: tl.constexpr,
):
    """The orthogonalized update is passed as the gradient operand."""
    if tl.load(skip):
        return
    row, start, stop = locate(table, rows, ALIGNED)
    weight, master, update = parameter_of(row, ALIGNED)
    average = average_of(row, ema_rest, ema_warmup, ALIGNED)
    lr, weight_seed = lr * tl.load(lr_factor), seed(row, 0)
    for offset in range(start, stop, TILE):
        at = tile(offset, stop)
        o, w = load(update, at), load_weight(weight, master, at)
        new = decayed(w, o, 1 - lr * weight_decay, cautious) - lr * update_scale * o
        store_weight(weight, master, at, new, weight_seed)
        update_average(average, at, w, new)


@triton.jit
def parameter_of(row, ALIGNED: tl.constexpr):
    return operand(row, 0, ALIGNED), operand(row, 1, ALIGNED), operand(row, 2, ALIGNED)


@triton.jit
def average_of(row, rest, warmup, ALIGNED: tl.constexpr):
    """The average's operand, the new weight's share in it, and whether this is update 1."""
    step = step_of(row)
    share = tl.maximum(tl.div_rn(9.0 * warmup, 10 + step.to(tl.float32)), rest)
    return operand(row, 5, ALIGNED), share, step == 1


@triton.jit
def update_average(average, at, old, new):
    """Moves the average, if any, towards the new weight. At update 1 it starts from the old one."""
    target, share, is_first = average
    if target[1] != ABSENT:
        s = tl.where(is_first, old, load(target, at))
        store(target, at, s + share * (new - s), 0)


@triton.jit
def _with_l2(g, w, l2):
    if l2 != 0:
        g += l2 * w
    return g


@triton.jit
def decayed(w, update, shrink, cautious):
    """Decoupled weight decay. If cautious, not for weights that the update moves away from zero."""
    return tl.where((cautious == 0) | (update * w >= 0), w * shrink, w)


@triton.jit
def _accumulate(buffer, g, momentum, nesterov):
    """The new momentum buffer, and the direction."""
    b = g + momentum * buffer
    return b, tl.where(nesterov != 0, g + momentum * b, b)


@triton.jit
def _debias(log_beta, step):
    """1 − β^step. In float32 the subtraction would cancel."""
    return (1 - tl.exp(step.to(tl.float64) * log_beta)).to(tl.float32)


@triton.jit
def _lamb_constants(row, log_beta1, log_beta2, eps, weight_decay):
    step = step_of(row)
    root_factor = tl.div_rn(1.0, tl.sqrt_rn(_debias(log_beta2, step)))
    return tl.div_rn(1.0, _debias(log_beta1, step)), root_factor, eps, weight_decay


@triton.jit
def _lamb_direction(m, v, w, constants):
    factor, root_factor, eps, weight_decay = constants
    return factor * tl.div_rn(m, tl.sqrt_rn(v) * root_factor + eps) + weight_decay * w
