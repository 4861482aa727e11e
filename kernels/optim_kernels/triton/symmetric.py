# mypy: disable-error-code="import-untyped, no-untyped-def, no-untyped-call, untyped-decorator"
"""A batched product that is known to be symmetric, at half the price."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

_SIDE = tl.constexpr(128)
_DEPTH = tl.constexpr(64)
_MIN_SIDE = 256  # With one tile there is no triangle to save.
_FILLING_SIDE = 2048  # From here one triangle has a tile for each of an H100's 132 processors.
_MAX_ASPECT = 16
_MAX_SIDE = 2**31 // _SIDE.value


def suits(a: Tensor, b: Tensor, beta: float) -> bool:
    """Whether the kernel takes this product. The batch size has no say, nor then in the result."""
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


def symmetric(a: Tensor, b: Tensor, alpha: float, beta: float) -> Tensor:
    """alpha·ab + beta·a, accumulated in float32 and rounded once."""
    count, n, k = a.shape
    out = a.new_empty(count, n, n)
    programs = count * triton.cdiv(n, _SIDE.value) ** 2
    transposed = not a.is_contiguous(), not b.is_contiguous()
    _lower_triangle[(programs,)](
        a, b, out, n, k, float(alpha), float(beta), *transposed, num_warps=4, num_stages=3
    )
    return out


@triton.jit
def _lower_triangle(
    a, b, out, n, k, alpha, beta, A_TRANSPOSED: tl.constexpr, B_TRANSPOSED: tl.constexpr
):
    tl.assume(k > 0)
    tiles = tl.cdiv(n, _SIDE)
    program = tl.program_id(0)
    top, left = program // tiles % tiles * _SIDE, program % tiles * _SIDE
    if left > top:
        return
    matrix = (program // (tiles * tiles)).to(tl.int64)
    a += matrix * n * k
    b += matrix * n * k
    out += matrix * n * n
    side, depth = tl.arange(0, _SIDE), tl.arange(0, _DEPTH)

    a_tile = _block(a, top, 0, side, depth, n, k, A_TRANSPOSED)
    b_tile = _block(b, 0, left, depth, side, k, n, B_TRANSPOSED)
    total = tl.zeros((_SIDE, _SIDE), tl.float32)
    for done in range(0, k, _DEPTH):
        x = tl.load(a_tile, mask=_inside(side, depth, n - top, k - done), other=0.0)
        y = tl.load(b_tile, mask=_inside(depth, side, k - done, n - left), other=0.0)
        total = tl.dot(x, y, total)
        a_tile += _DEPTH * n if A_TRANSPOSED else _DEPTH
        b_tile += _DEPTH if B_TRANSPOSED else _DEPTH * n

    inside = _inside(side, side, n - top, n - left)
    total *= alpha
    if not (A_TRANSPOSED or B_TRANSPOSED):
        addend = _block(a, top, left, side, side, n, k, False)
        total += beta * tl.load(addend, mask=inside & (beta != 0), other=0.0).to(tl.float32)
    result = total.to(tl.float16)
    mirror = tl.trans(result)
    # A tile on the diagonal is its own mirror image, so its upper half gives way.
    result = tl.where(top + side[:, None] >= left + side[None, :], result, mirror)
    tl.store(_block(out, top, left, side, side, n, n, False), result, mask=inside)
    above = _inside(side, side, n - left, n - top) & (left != top)
    tl.store(_block(out, left, top, side, side, n, n, False), mirror, mask=above)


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
