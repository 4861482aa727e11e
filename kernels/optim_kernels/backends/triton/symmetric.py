# mypy: disable-error-code="import-untyped, no-untyped-def, no-untyped-call, untyped-decorator"
"""A batched matrix product whose result is symmetric, so only one triangle is computed."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from optim_kernels.backends.triton.formats import only_if
from optim_kernels.backends.triton.tilings import Tiling

_MIN_SIDE = 256  # With one tile there is no triangle to save.
_FILLING_SIDE = 2048  # From here one triangle has a tile for each of an H100's 132 processors.
_MAX_ASPECT = 16
_MAX_SIDE = 2**31 // 256  # Offsets within the largest tile fit in 32 bits.


def suits(a: Tensor, b: Tensor, beta: float) -> bool:
    """Whether the kernel takes this product. The batch size is ignored: it must not change bits."""
    _, n, k = a.shape
    if not (a.dtype == b.dtype == torch.float16 and n >= _MIN_SIDE and max(n, k) < _MAX_SIDE):
        return False
    if n < _FILLING_SIDE and k > _MAX_ASPECT * n:  # A few long sums: the vendor's GEMM splits them.
        return False
    if (n | k | a.data_ptr() | b.data_ptr()) % 16:  # Triton could not pipeline its loads.
        return False
    # The three layouts that Newton-Schulz has: two squares, XXᵀ and XᵀX.
    if a.is_contiguous() and b.is_contiguous():
        return n == k or not beta
    wide, tall = (x.is_contiguous() and y.mT.is_contiguous() for x, y in ((a, b), (b, a)))
    return (wide or tall) and not beta


def symmetric(a: Tensor, b: Tensor, alpha: float, beta: float, tiling: Tiling) -> Tensor:
    """alpha·ab + beta·a, accumulated in float32 and rounded once."""
    count, n, k = a.shape
    rows, cols, depth, warps, stages, group = tiling
    out = a.new_empty(count, n, n)
    launch = _lower_triangle[(count * triton.cdiv(n, rows) * triton.cdiv(n, cols),)]
    build = not a.is_contiguous(), not b.is_contiguous(), rows, cols, depth
    scalars = n, k, float(alpha), float(beta), group
    launch(a, b, out, *scalars, *build, num_warps=warps, num_stages=stages, enable_fp_fusion=True)
    return out


@triton.jit(do_not_specialize=["group"])
def _lower_triangle(
    a, b, out, n, k, alpha, beta, group,
    A_TRANSPOSED: tl.constexpr, B_TRANSPOSED: tl.constexpr,
    ROWS: tl.constexpr, COLS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    tl.assume(k > 0)
    matrix, top, left = _place(n, group, ROWS, COLS)
    if left >= top + ROWS:
        return
    a += matrix * n * k
    b += matrix * n * k
    out += matrix * n * n
    rows, cols, depth = tl.arange(0, ROWS), tl.arange(0, COLS), tl.arange(0, DEPTH)

    a_tile = _block(a, top, 0, rows, depth, n, k, A_TRANSPOSED)
    b_tile = _block(b, 0, left, depth, cols, k, n, B_TRANSPOSED)
    total = tl.zeros((ROWS, COLS), tl.float32)
    for done in range(0, k, DEPTH):
        x = tl.load(a_tile, mask=_inside(rows, depth, n - top, k - done), other=0.0)
        y = tl.load(b_tile, mask=_inside(depth, cols, k - done, n - left), other=0.0)
        total = tl.dot(x, y, total)
        a_tile += DEPTH * n if A_TRANSPOSED else DEPTH
        b_tile += DEPTH if B_TRANSPOSED else DEPTH * n

    inside = _inside(rows, cols, n - top, n - left)
    total *= alpha
    if not (A_TRANSPOSED or B_TRANSPOSED):
        addend = _block(a, top, left, rows, cols, n, k, False)
        total += beta * tl.load(addend, mask=only_if(beta != 0, inside), other=0.0).to(tl.float32)
    result = total.to(tl.float16)
    mirror = tl.trans(result)
    here = _block(out, top, left, rows, cols, n, n, False)
    across = _block(out, left, top, cols, rows, n, n, False)
    inside_across = _inside(cols, rows, n - left, n - top)
    is_lower = top + rows[:, None] >= left + cols[None, :]
    if ROWS == COLS:  # A tile on the diagonal takes its upper half from its own mirror image.
        tl.store(here, tl.where(is_lower, result, mirror), mask=inside)
        tl.store(across, mirror, mask=only_if(left != top, inside_across))
    elif left + COLS <= top:
        tl.store(here, result, mask=inside)
        tl.store(across, mirror, mask=inside_across)
    else:  # Only the tiles that the diagonal crosses store element by element.
        tl.store(here, result, mask=inside & is_lower)
        tl.store(across, mirror, mask=inside_across & (left + cols[:, None] < top + rows[None, :]))


@triton.jit
def _place(n, group, ROWS: tl.constexpr, COLS: tl.constexpr):
    """This program's matrix, and its tile's corner. A group of rows is run column by column."""
    down, across = tl.cdiv(n, ROWS), tl.cdiv(n, COLS)
    matrix, tile = tl.program_id(0) // (down * across), tl.program_id(0) % (down * across)
    first = tile // (group * across) * group
    within, height = tile - first * across, tl.minimum(group, down - first)
    return matrix.to(tl.int64), (first + within % height) * ROWS, within // height * COLS


@triton.jit
def _block(matrix, top, left, rows, cols, height, width, TRANSPOSED: tl.constexpr):
    """Pointers to a block of a matrix. Its corner needs 64 bits; offsets from there do not."""
    if TRANSPOSED:
        corner = matrix + top + left * height.to(tl.int64)
        block = corner + (rows[:, None] + cols[None, :] * height)
    else:
        corner = matrix + top * width.to(tl.int64) + left
        block = corner + (rows[:, None] * width + cols[None, :])
    return block


@triton.jit
def _inside(rows, cols, height, width):
    return (rows[:, None] < height) & (cols[None, :] < width)
