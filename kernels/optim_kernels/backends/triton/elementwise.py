# mypy: disable-error-code="import-untyped, no-untyped-def, no-untyped-call, untyped-decorator"
"""The multi-tensor kernels. `optim_kernels.ops.updates` describes their settings.

An update's operands are the weight, its master, the gradient, two moments and the weights' average.
`skip`, `scale` and `lr_factor` point to scalars on the device, and the rate is `lr` times
`lr_factor`. Divisions and roots are correctly rounded, so that replicas stay equal on GPUs of
different generations.
"""

import inspect

import triton
import triton.language as tl

from optim_kernels.backends.triton.codes import load_moment, store_moment
from optim_kernels.backends.triton.formats import (
    ABSENT,
    load,
    load_weight,
    saturated,
    store,
    store_weight,
)
from optim_kernels.backends.triton.table import (
    TILE,
    locate,
    operand,
    scales_of,
    seed,
    step_of,
    tile,
    tile_of,
)


def kernel(function):
    """Triton would build anew for each argument that is 1, or a multiple of 16."""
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
    decay,
    cautious,
    ema_rest,
    ema_warmup,
    CODED: tl.constexpr,
    ALIGNED: tl.constexpr,
):
    """A `rest` is 1 − β, taken on the host, where the subtraction loses no digits."""
    if tl.load(skip):
        return
    row, start, stop = locate(table, rows, ALIGNED)
    weight, master, grad = parameter_of(row, ALIGNED)
    first, second = operand(row, 3, ALIGNED), operand(row, 4, ALIGNED)
    average = average_of(row, ema_rest, ema_warmup, ALIGNED)
    seeds = seed(row, 0), seed(row, 1), seed(row, 2)
    factor, rate, step = tl.load(scale), lr * tl.load(lr_factor), step_of(row)
    step_size = tl.div_rn(rate, debias(log_beta1, step))
    root_factor = tl.div_rn(1.0, tl.sqrt_rn(debias(log_beta2, step)))
    codings = scales_of(row, 0), scales_of(row, 1)
    for offset in range(start, stop, TILE):
        at = tile_of(row, offset, stop, ALIGNED, CODED)
        m, v = load_moment(first, codings[0], at, CODED), load_moment(second, codings[1], at, CODED)
        g, w = load(grad, at), load_weight(weight, master, at)
        g = _decayed(g * factor, w, l2)
        m += rest1 * (g - m)
        v = beta2 * v + rest2 * g * g
        update = tl.div_rn(m, tl.sqrt_rn(v) * root_factor + eps)
        new = _shrunk(w, update, 1 - rate * decay, cautious) - step_size * update
        store_moment(first, codings[0], at, m, seeds[1], CODED)
        store_moment(second, codings[1], at, v, seeds[2], CODED)
        store_weight(weight, master, at, new, seeds[0])
        follow(average, at, w, new)


@kernel
def lion(
    table, rows, skip, scale, lr, lr_factor, rest1, rest2, decay, cautious, ema_rest, ema_warmup,
    CODED: tl.constexpr, ALIGNED: tl.constexpr,
):  # fmt: skip
    if tl.load(skip):
        return
    row, start, stop = locate(table, rows, ALIGNED)
    weight, master, grad = parameter_of(row, ALIGNED)
    moment, coding = operand(row, 3, ALIGNED), scales_of(row, 0)
    average = average_of(row, ema_rest, ema_warmup, ALIGNED)
    seeds = seed(row, 0), seed(row, 1)
    factor, rate = tl.load(scale), lr * tl.load(lr_factor)
    for offset in range(start, stop, TILE):
        at = tile_of(row, offset, stop, ALIGNED, CODED)
        m = load_moment(moment, coding, at, CODED)
        gap, w = load(grad, at) * factor - m, load_weight(weight, master, at)
        mixed = m + rest1 * gap
        update = (mixed > 0).to(tl.float32) - (mixed < 0).to(tl.float32)
        new = _shrunk(w, update, 1 - rate * decay, cautious) - rate * update
        store_moment(moment, coding, at, m + rest2 * gap, seeds[1], CODED)
        store_weight(weight, master, at, new, seeds[0])
        follow(average, at, w, new)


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
    factor, rate = tl.load(scale), lr * tl.load(lr_factor)
    for offset in range(start, stop, TILE):
        at = tile(offset, stop)
        g, w = load(grad, at), load_weight(weight, master, at)
        g = _decayed(g * factor, w, l2)
        if buffer[1] != ABSENT:
            b, g = _accumulate(load(buffer, at), g, momentum, nesterov)
            store(buffer, at, b, seeds[1])
        new = w - rate * g
        store_weight(weight, master, at, new, seeds[0])
        follow(average, at, w, new)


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
    factor, rate = tl.load(scale), lr * tl.load(lr_factor)
    for offset in range(start, stop, TILE):
        at = tile(offset, stop)
        g, total, w = load(grad, at), load(squares, at), load_weight(weight, master, at)
        g = _decayed(g * factor, w, l2)
        total += g * g
        store(squares, at, total, seeds[1])
        new = w - rate * tl.div_rn(g, tl.sqrt_rn(total) + eps)
        store_weight(weight, master, at, new, seeds[0])
        follow(average, at, w, new)


@kernel
def muon_direction(
    table, rows, skip, scale, momentum, nesterov, CODED: tl.constexpr, ALIGNED: tl.constexpr
):
    """The operands are the gradient, the momentum and, if it is wanted, the direction."""
    if tl.load(skip):
        return
    row, start, stop = locate(table, rows, ALIGNED)
    grad, buffer, out = operand(row, 0, ALIGNED), operand(row, 1, ALIGNED), operand(row, 2, ALIGNED)
    factor, buffer_seed, coding = tl.load(scale), seed(row, 1), scales_of(row, 0)
    for offset in range(start, stop, TILE):
        at = tile_of(row, offset, stop, ALIGNED, CODED)
        g, b = load(grad, at) * factor, load_moment(buffer, coding, at, CODED)
        b, direction = _accumulate(b, g, momentum, nesterov)
        store_moment(buffer, coding, at, saturated(buffer, b), buffer_seed, CODED)
        if out[1] != ABSENT:
            store(out, at, direction, buffer_seed)


@kernel
def muon_descend(
    table,
    rows,
    skip,
    lr,
    lr_factor,
    decay,
    cautious,
    update_scale,
    ema_rest,
    ema_warmup,
    ALIGNED: tl.constexpr,
):
    """The orthogonal update stands in the gradient's place."""
    if tl.load(skip):
        return
    row, start, stop = locate(table, rows, ALIGNED)
    weight, master, update = parameter_of(row, ALIGNED)
    average = average_of(row, ema_rest, ema_warmup, ALIGNED)
    rate, weight_seed = lr * tl.load(lr_factor), seed(row, 0)
    for offset in range(start, stop, TILE):
        at = tile(offset, stop)
        o, w = load(update, at), load_weight(weight, master, at)
        new = _shrunk(w, o, 1 - rate * decay, cautious) - rate * update_scale * o
        store_weight(weight, master, at, new, weight_seed)
        follow(average, at, w, new)


@triton.jit
def parameter_of(row, ALIGNED: tl.constexpr):
    return operand(row, 0, ALIGNED), operand(row, 1, ALIGNED), operand(row, 2, ALIGNED)


@triton.jit
def average_of(row, rest, warmup, ALIGNED: tl.constexpr):
    """What `follow` takes: the operand, the new weight's share, and whether this is update 1."""
    step = step_of(row)
    share = tl.maximum(tl.div_rn(9.0 * warmup, 10 + step.to(tl.float32)), rest)
    return operand(row, 5, ALIGNED), share, step == 1


@triton.jit
def follow(average, at, old, new):
    """Moves the average, if there is one, towards the new weight. It starts as the old one."""
    target, share, is_first = average
    if target[1] != ABSENT:
        s = load(target, at) + tl.where(is_first, old, 0.0)
        store(target, at, s + share * (new - s), 0)


@triton.jit
def _decayed(g, w, l2):
    if l2 != 0:
        g += l2 * w
    return g


@triton.jit
def _shrunk(w, update, shrink, cautious):
    """Decoupled decay. Cautious decay leaves the weights that the update moves away from zero."""
    return tl.where((cautious == 0) | (update * w >= 0), w * shrink, w)


@triton.jit
def _accumulate(buffer, g, momentum, nesterov):
    """The new buffer, and the direction."""
    b = g + momentum * buffer
    return b, tl.where(nesterov != 0, g + momentum * b, b)


@triton.jit
def debias(log_beta, step):
    """1 − β^step. In float32 the subtraction would cancel."""
    return (1 - tl.exp(step.to(tl.float64) * log_beta)).to(tl.float32)
