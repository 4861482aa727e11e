"""Newton-Schulz orthogonalization, written over two matrix products that a back end supplies."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from optim_kernels.newton_schulz import fast
from optim_kernels.newton_schulz.coefficients import Coefficients, Row, resolve, top_singular_values

METHODS = ("gram", "direct", "fast")

# Between restarts, Q grows by the product of the steps' `a`, and the rounding errors in R by its
# square. These are the gains that each dtype bears; bfloat16 bears none.
_MAX_GAIN = {torch.float64: 1e6, torch.float32: 1e3, torch.float16: 35.0, torch.bfloat16: 0.0}
_NEARLY_SQUARE = 1.1
_THIN = 32
_FLOAT16_ROOT = 2**7.5  # Its square is half of the largest float16.


class Recipe(NamedTuple):
    """How to orthogonalize. `dtype` None leaves the choice to the back end."""

    coefficients: tuple[Row, ...]
    method: str = "gram"
    dtype: torch.dtype | None = None


def make_recipe(
    steps: int, coefficients: Coefficients, method: str, dtype: torch.dtype | None
) -> Recipe:
    if method not in METHODS:
        raise ValueError(f"the Newton-Schulz backend is one of {METHODS}, not {method!r}")
    if dtype is not None and dtype not in _MAX_GAIN:
        raise ValueError(f"Newton-Schulz runs in one of {tuple(_MAX_GAIN)}, not {dtype!r}")
    rows = resolve(coefficients, steps)
    if method == "fast" and rows != resolve("default", 5):
        raise ValueError(
            "the fast backend has its own polynomial, so it takes no other steps or coefficients"
        )
    return Recipe(rows, method, dtype)


def is_fast(recipe: Recipe, rows: int, cols: int) -> bool:
    """Whether the fast method runs. On a small or thin matrix it means `gram`."""
    return recipe.method == "fast" and min(rows, cols) >= fast.MIN_SIDE


class Products(Protocol):
    """Batched products of 3-D tensors, which may be transposed views. No input is changed."""

    def product(self, a: Tensor, b: Tensor, beta: float = 0.0) -> Tensor:
        """ab + beta·b for a symmetric `a`, laid out in memory like `b`."""

    def symmetric(self, a: Tensor, b: Tensor, alpha: float = 1.0, beta: float = 0.0) -> Tensor:
        """alpha·ab + beta·a, known to be symmetric: one triangle, mirrored exactly."""


class _Step(NamedTuple):
    """A row of coefficients, and the powers of two by which X and R are stored before it."""

    row: Row
    x_scale: float
    r_scale: float


def newton_schulz(x: Tensor, recipe: Recipe, ops: Products) -> Tensor:
    """Orthogonalize a batch of matrices that comes from `normalized`."""
    rows, cols = x.shape[-2:]
    if is_fast(recipe, rows, cols):
        turn, scale = rows >= cols, _scale(x.dtype)  # The native code's side of a square.
        wide = fast.iterate(x.mT if turn else x, scale, ops)
    else:
        turn = rows > cols
        wide, scale = _quintics(x.mT if turn else x, recipe, ops)
    if scale != 1:  # Not in the last product, which may flush a low-rank result.
        wide.mul_(1 / scale)
    return (wide.mT if turn else wide).contiguous()


def _quintics(x: Tensor, recipe: Recipe, ops: Products) -> tuple[Tensor, float]:
    """The recipe's steps on a wide X, and the scale by which the result is stored."""
    steps = _scaled_steps(recipe.coefficients, x.dtype)
    for run in runs(recipe, *x.shape[-2:], x.dtype):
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
    """The same polynomial on the small side: Z = aI + bR + cR², Q ← QZ, R ← ZRZ; then QX.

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
    return tuple(_Step(row, _scale(dtype, top), _scale(dtype, top * top)) for row, top in tops)


def _scale(dtype: torch.dtype, top: float = 1.0) -> float:
    """The power of two by which to store a matrix whose spectral norm is at most `top`.

    At norm 1 the elements of a large matrix are subnormal in float16, and some devices multiply
    those as zeros. Others round a product before they apply alpha, so the square must fit too.
    """
    if dtype != torch.float16 or top >= _FLOAT16_ROOT:
        return 1.0
    return 2.0 ** math.floor(math.log2(_FLOAT16_ROOT / max(top, 1.0)))


@functools.lru_cache(maxsize=1024)
def runs(recipe: Recipe, rows: int, cols: int, dtype: torch.dtype) -> tuple[tuple[Row, ...], ...]:
    """The steps, cut at each restart. A run of one step is a direct step.

    On a square a restart costs nothing and rounds less, so every step gets one. So does a thin
    16-bit matrix, where too few errors add up to average out.
    """
    n, m = sorted((rows, cols))
    direct = recipe.method == "direct" or m < _NEARLY_SQUARE * n
    limit = 0.0 if direct or (dtype.itemsize == 2 and n < _THIN) else _MAX_GAIN[dtype]
    cut: list[list[Row]] = []
    gain = 1.0
    for row in recipe.coefficients:
        growth = max(abs(row[0]), 1.0)
        gain *= growth
        if not cut or gain > limit:
            cut.append([])
            gain = growth
        cut[-1].append(row)
    return tuple(map(tuple, cut))


def multiply_adds(recipe: Recipe, rows: int, cols: int, dtype: torch.dtype) -> int:
    """The work for one matrix, with each symmetric product at half price."""
    n, m = sorted((rows, cols))
    if is_fast(recipe, rows, cols):
        return fast.multiply_adds(n, m, dtype)
    cut = runs(recipe, rows, cols, dtype)
    return sum(3 * n * n * m + (4 * len(run) - 3) * n**3 for run in cut) // 2


def normalized(batch: Tensor, dtype: torch.dtype, inverse_norms: Tensor | None = None) -> Tensor:
    """What `newton_schulz` takes, in the dtype of its products. `batch` may be overwritten.

    Each matrix has a Frobenius norm of 1, or of 128 in float16.
    """
    scale = _scale(dtype)
    if inverse_norms is None:
        return normalize_(batch, scale).to(dtype)
    if scale != 1:
        inverse_norms = (scale * inverse_norms).clamp_max(torch.finfo(inverse_norms.dtype).max)
    unit = batch if dtype == batch.dtype else torch.empty_like(batch, dtype=dtype)
    return torch.mul(batch, inverse_norms, out=unit)


def normalize_(x: Tensor, norm: float = 1.0) -> Tensor:
    """Give each matrix this Frobenius norm, at any input scale. Zero stays zero."""
    tiny, dims = torch.finfo(x.dtype).tiny, (-2, -1)
    peak = torch.maximum(x.amax(dims, keepdim=True), -x.amin(dims, keepdim=True))
    x.div_(peak.clamp_min_(tiny))  # Now the squares neither overflow nor vanish.
    by_row = torch.linalg.vector_norm(x, dim=-1, keepdim=True)  # Two short sums round less.
    total = torch.linalg.vector_norm(by_row, dim=-2, keepdim=True)
    return x.div_((total if norm == 1 else total / norm).clamp_min_(tiny))
