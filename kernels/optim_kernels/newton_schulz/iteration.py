"""Newton-Schulz orthogonalization, written over two matrix products that a back end supplies."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from optim_kernels.newton_schulz import fast
from optim_kernels.newton_schulz.coefficients import Coefficients, Row, resolve, top_singular_values
from optim_kernels.newton_schulz.products import Products, storage_scale

METHODS = ("auto", "gram", "direct", "fast")

# Gram steps amplify the rounding errors in R by the square of the gain, which is the product of
# their coefficients `a`. Past these gains, the iteration restarts: it computes R from X again.
_MAX_GAIN = {torch.float64: 1e6, torch.float32: 1e3, torch.float16: 35.0, torch.bfloat16: 0.0}
_NEARLY_SQUARE = 1.1
_THIN = 32


class NewtonSchulz(NamedTuple):
    """The settings of an orthogonalization. With `dtype` None, the back end chooses the dtype."""

    coefficients: tuple[Row, ...]
    method: str = "gram"
    dtype: torch.dtype | None = None

    @classmethod
    def of(
        cls,
        steps: int,
        coefficients: Coefficients,
        method: str,
        dtype: torch.dtype | None,
        prefers_fast: bool = False,
    ) -> NewtonSchulz:
        """Checks the settings as a user gives them.

        The method "auto" is "fast" if that is preferred and no polynomial was chosen, else "gram".
        """
        if method not in METHODS:
            raise ValueError(f"the Newton-Schulz backend is one of {METHODS}, not {method!r}")
        if dtype is not None and dtype not in _MAX_GAIN:
            raise ValueError(f"Newton-Schulz runs in one of {tuple(_MAX_GAIN)}, not {dtype!r}")
        rows = resolve(coefficients, steps)
        if method == "auto":
            method = "fast" if prefers_fast and (coefficients, steps) == ("default", 5) else "gram"
        if method == "fast" and rows != resolve("default", 5):
            raise ValueError(
                "the fast backend has its own polynomial, "
                "so it takes no other steps or coefficients"
            )
        return cls(rows, method, dtype)


def direction_dtype(ns: NewtonSchulz) -> torch.dtype:
    """The dtype of Newton-Schulz's input: never 16 bits, as it is not yet normalized."""
    return torch.float64 if ns.dtype == torch.float64 else torch.float32


def is_fast(ns: NewtonSchulz, rows: int, cols: int) -> bool:
    """Whether the fast method runs. A small or thin matrix gets `gram` instead."""
    return ns.method == "fast" and min(rows, cols) >= fast.MIN_SIDE


class _Step(NamedTuple):
    """A step's coefficients, and the `storage_scale` of X and of R before that step."""

    row: Row
    x_scale: float
    r_scale: float


def newton_schulz(x: Tensor, ns: NewtonSchulz, ops: Products) -> Tensor:
    """Orthogonalize a batch of matrices that comes from `products.normalized`."""
    rows, cols = x.shape[-2:]
    if is_fast(ns, rows, cols):
        turn, scale = rows >= cols, storage_scale(x.dtype)  # The C code transposes squares too.
        wide = fast.iterate(x.mT if turn else x, scale, ops)
    else:
        turn = rows > cols
        wide, scale = _quintics(x.mT if turn else x, ns, ops)
    if scale != 1:  # Folded into the last product, this could flush a low-rank result to zero.
        wide.mul_(1 / scale)
    return (wide.mT if turn else wide).contiguous()


def _quintics(x: Tensor, ns: NewtonSchulz, ops: Products) -> tuple[Tensor, float]:
    """Runs the `gram` or `direct` steps on a wide X. Returns the result and its storage scale."""
    steps = _scaled_steps(ns.coefficients, x.dtype)
    for run in runs(ns, *x.shape[-2:], x.dtype):
        now, steps = steps[: len(run)], steps[len(run) :]
        scale = now[0].x_scale
        r = ops.symmetric(x, x.mT, alpha=now[0].r_scale / scale**2)
        rescale = steps[0].x_scale / scale if steps else 1.0
        x = (_direct if len(run) == 1 else _gram)(x, r, now, rescale, ops)
    return x, scale


def _direct(x: Tensor, r: Tensor, steps: Sequence[_Step], rescale: float, ops: Products) -> Tensor:
    """From R = XXᵀ: X ← aX + (bR + cR²)X, times `rescale`."""
    (((a, b, c), _, scale),) = steps
    z = ops.symmetric(r, r, alpha=rescale * c / scale**2, beta=rescale * b / scale)
    return ops.product(z, x, beta=rescale * a)


def _gram(x: Tensor, r: Tensor, steps: Sequence[_Step], rescale: float, ops: Products) -> Tensor:
    """Several steps on the Gram matrix R: Z = aI + bR + cR², Q ← QZ, R ← ZRZ; then QX.

    `z` leaves out aI, which each product adds in its accumulator, where it rounds less.
    """
    for done, ((a, b, c), _, scale) in enumerate(steps, 1):
        z = ops.symmetric(r, r, alpha=c / scale**2, beta=b / scale)
        if done == 1:
            q = z.clone()
            q.diagonal(dim1=-2, dim2=-1).add_(a)
        else:
            by = rescale if done == len(steps) else 1.0
            q = ops.symmetric(q, z, alpha=by, beta=by * a)
        if done < len(steps):
            by = steps[done].r_scale / scale
            r = ops.symmetric(ops.symmetric(r, z, beta=a), z, alpha=by, beta=by * a)
    return ops.product(q, x)


@functools.lru_cache(maxsize=64)
def _scaled_steps(rows: tuple[Row, ...], dtype: torch.dtype) -> tuple[_Step, ...]:
    tops = zip(rows, top_singular_values(rows), strict=True)
    return tuple(
        _Step(row, storage_scale(dtype, top), storage_scale(dtype, top * top)) for row, top in tops
    )


@functools.lru_cache(maxsize=1024)
def runs(ns: NewtonSchulz, rows: int, cols: int, dtype: torch.dtype) -> tuple[tuple[Row, ...], ...]:
    """The steps, grouped into the runs between restarts. A run of one step is a direct step.

    A square matrix restarts at every step, which costs nothing there and is more accurate. So does
    a thin 16-bit matrix, whose sums have too few terms for rounding errors to average out.
    """
    n, m = sorted((rows, cols))
    direct = ns.method == "direct" or m < _NEARLY_SQUARE * n
    limit = 0.0 if direct or (dtype.itemsize == 2 and n < _THIN) else _MAX_GAIN[dtype]
    cut: list[list[Row]] = []
    gain = 1.0
    for row in ns.coefficients:
        growth = max(abs(row[0]), 1.0)
        gain *= growth
        if not cut or gain > limit:
            cut.append([])
            gain = growth
        cut[-1].append(row)
    return tuple(map(tuple, cut))


def multiply_adds(ns: NewtonSchulz, rows: int, cols: int, dtype: torch.dtype) -> int:
    """The work for one matrix, counting a symmetric product as half of a full one."""
    n, m = sorted((rows, cols))
    if is_fast(ns, rows, cols):
        return fast.multiply_adds(n, m, dtype)
    cut = runs(ns, rows, cols, dtype)
    return sum(3 * n * n * m + (4 * len(run) - 3) * n**3 for run in cut) // 2
