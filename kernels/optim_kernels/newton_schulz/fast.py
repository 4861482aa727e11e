"""`ns_backend: fast`: nearer to the polar factor than five quintic steps, in fewer products.

Five steps span a factor of 1,000 below the Frobenius norm. A gradient spends a factor of 10 of it
on a few spikes, which thin products can clip. Two steps of degree 17 span the rest.

Here X is wide, n × m. Every matrix that is multiplied is stored times `scale`, for float16's sake.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from optim_kernels.newton_schulz.coefficients import BASIS, CLIP, OCTICS, OPENING, Octic, Row

if TYPE_CHECKING:
    from optim_kernels.newton_schulz.iteration import Products

MIN_SIDE = 256
"""On a shorter side, clipping would cost most of what it saves."""
_ALIGNED = 16  # A BLAS rounds by alignment, which must not depend on the place in the batch.


def spike_count(n: int) -> int:
    """How many directions are searched for spikes."""
    return 32 if n <= 512 else 48


def iterate(x: Tensor, scale: float, ops: Products) -> Tensor:
    """Orthogonalize wide matrices whose Frobenius norms are at most `scale`."""
    count, n, m = x.shape
    if n % _ALIGNED == m % _ALIGNED == 0:
        return _iterate(x, scale, ops)
    padded = x.new_zeros(count, n + -n % _ALIGNED, m + -m % _ALIGNED)
    padded[:, :n, :m] = x
    return _iterate(padded, scale, ops)[:, :n, :m]


def _iterate(x: Tensor, scale: float, ops: Products) -> Tensor:
    x = _clip_spikes(x, scale)
    r, square, gain = _bounded_gram(x, scale, ops)
    first, last = OCTICS
    if x.dtype == torch.bfloat16:  # Its `scale` is 1.
        (a, b, c), (next_a, next_b, next_c) = OPENING
        x = ops.product(_plus_identity(torch.add(r * b, square, alpha=c), a).mul_(gain), x)
        r = ops.symmetric(x, x.mT)
        x = ops.product(ops.symmetric(r, r, alpha=next_c, beta=next_b), x, beta=next_a)
        return _direct(x, last, scale, ops)
    q = _plus_identity(_octic(r, square, first, scale, ops), first.a)
    if x.dtype == torch.float16:  # Too narrow to go on without a restart.
        return _direct(ops.product(q.mul_(gain), x), last, scale, ops)
    r = ops.symmetric(ops.symmetric(r, q), q)
    z = _octic(r, ops.symmetric(r, r), last, scale, ops)
    # After rounding, the two steps commute too roughly for their product to be mirrored.
    return _times(ops.product(z, q, beta=last.a).mul_(gain), x, x, beta=0.0)


def multiply_adds(n: int, m: int, dtype: torch.dtype) -> int:
    """The work for one matrix, with each symmetric product at half price."""
    if dtype.itemsize == 2:
        long, cubic = (6, 6) if dtype == torch.float16 else (9, 5)
        return (long * n * n * m + cubic * n**3) // 2 + 6 * spike_count(n) * n * m
    return (3 * n * n * m + 10 * n**3) // 2 + 6 * spike_count(n) * n * n


def _clip_spikes(x: Tensor, scale: float) -> Tensor:
    """Bring singular values above a twelfth of the norm down to about that.

    Subspace iteration finds orthonormal rows V that span them. Then B = VX is small, and has them.
    """
    wide = torch.promote_types(x.dtype, torch.float32)
    v = _signs(spike_count(x.shape[1]), x.shape[1], x.device).to(wide).expand(len(x), -1, -1)
    v = v * x.shape[1] ** -0.5
    for rows in BASIS:
        v = torch.bmm(torch.bmm(v.to(x.dtype), x), x.mT).to(wide)
        v = _quintics(v / _norm(v).clamp_min(torch.finfo(wide).tiny), rows)
    v = v.to(x.dtype)
    b = torch.bmm(v, x).to(wide)
    change = (_quintics(b / scale, CLIP) * scale - b).to(x.dtype)
    return _times(v.mT, change, x, beta=1.0)


def _times(a: Tensor, b: Tensor, x: Tensor, beta: float) -> Tensor:
    """ab + beta·x, laid out in memory like `x`."""
    if x.is_contiguous():
        return torch.baddbmm(x, a, b, beta=beta)
    return torch.baddbmm(x.mT, b.mT, a.mT, beta=beta).mT


def _signs(count: int, n: int, device: torch.device) -> Tensor:
    """Rows of ±1 from a hash of each position. `fill_signs` in cpu/csrc/fast.c has the same."""
    mixed = (torch.arange(count * n, device=device) * 0x9E3779B1) & 0x7FFFFFFF
    return (((mixed * mixed) & (1 << 40)) != 0).float().view(n, count).mT * 2 - 1


def _quintics(x: Tensor, rows: tuple[Row, ...]) -> Tensor:
    """Direct steps on a thin matrix, where launches count for more than multiply-adds."""
    for a, b, c in rows:
        r = torch.bmm(x, x.mT)
        x = torch.baddbmm(x, torch.baddbmm(r, r, r, beta=b, alpha=c), x, beta=a)
    return x


def _bounded_gram(x: Tensor, scale: float, ops: Products) -> tuple[Tensor, Tensor, Tensor]:
    """R and R² of gX, and the gain g, which keeps every singular value of gX at or below 1.

    Each eigenvalue has λ² − cλ ≤ ‖R² − cR‖, for any c. One near the top makes that tight.
    """
    floor = 0.25 / x.shape[1]  # Below the top eigenvalue of any input but zero.
    r = ops.symmetric(x, x.mT)
    size = (_norm(r) / scale**2).clamp_min(floor)
    r.div_(size * scale)
    square = ops.symmetric(r, r)
    c = _norm(square) / scale**2
    rest = _norm(square - c * scale * r) / scale**2
    top = (c / 2 + (c * c / 4 + rest).sqrt()).clamp_min(floor)
    return r.div_(top), square.div_(top * top * scale), (size * top).sqrt().reciprocal()


def _direct(x: Tensor, row: Octic, scale: float, ops: Products) -> Tensor:
    r = ops.symmetric(x, x.mT, alpha=1 / scale)
    z = _octic(r, ops.symmetric(r, r, alpha=1 / scale), row, scale, ops)
    return ops.product(z, x, beta=row.a)


def _octic(r: Tensor, square: Tensor, row: Octic, scale: float, ops: Products) -> Tensor:
    """Z − aI, not times `scale`. See `Octic`."""
    w, t = torch.add(square, r, alpha=-row.w), torch.add(square, r, alpha=-row.t)
    y = ops.symmetric(w, t, alpha=1 / scale, beta=row.y_w)
    f = torch.add(y, w, alpha=row.f_w).add_(t, alpha=row.f_t)
    z = ops.symmetric(y, f, alpha=row.z_yf / scale**2, beta=row.z_y / scale)
    return z.add_(w, alpha=row.z_w / scale).add_(t, alpha=row.z_t / scale)


def _plus_identity(z: Tensor, a: float) -> Tensor:
    z.diagonal(dim1=-2, dim2=-1).add_(a)
    return z


def _norm(x: Tensor) -> Tensor:
    """Each matrix's Frobenius norm, in at least float32. Two short sums round less."""
    wide = torch.promote_types(x.dtype, torch.float32)
    by_row = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=wide)
    norm: Tensor = torch.linalg.vector_norm(by_row, dim=-2, keepdim=True)
    return norm
