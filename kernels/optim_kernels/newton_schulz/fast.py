"""`ns_backend: fast`: nearer to the polar factor than five quintic steps, in fewer products.

Five quintic steps converge for singular values down to 1/1,000 of the Frobenius norm. In a
gradient, a few large singular values, the spikes, use up a factor of 10 of that range. Cheap
products with thin matrices clip the spikes, and two steps of degree 17 cover the remaining range.

X is wide, n × m. Matrices are stored multiplied by `scale`; see `products.storage_scale`.
"""

from __future__ import annotations

import torch
from torch import Tensor

from optim_kernels.newton_schulz.coefficients import BASIS, CLIP, OCTICS, OPENING, Octic, Row
from optim_kernels.newton_schulz.products import Products, baddbmm, bmm, padded

MIN_SIDE = 256
"""With a shorter side, clipping the spikes would cost most of the time that it saves."""
_ALIGNED = 16  # A BLAS's rounding depends on alignment, so each matrix of a batch is aligned.


def spike_count(n: int) -> int:
    """How many directions are searched for spikes."""
    return 32 if n <= 512 else 48


def iterate(x: Tensor, scale: float, ops: Products) -> Tensor:
    """Orthogonalize wide matrices whose Frobenius norms are at most `scale`."""
    _, n, m = x.shape
    return _iterate(padded(x, _ALIGNED), scale, ops)[:, :n, :m]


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
    if x.dtype == torch.float16:  # Too imprecise for a Gram step, so R is computed anew from X.
        return _direct(ops.product(q.mul_(gain), x), last, scale, ops)
    r = ops.symmetric(ops.symmetric(r, q), q)
    z = _octic(r, ops.symmetric(r, r), last, scale, ops)
    # After rounding, Z and Q commute only roughly, so their product is not taken as symmetric.
    return _times(ops.product(z, q, beta=last.a).mul_(gain), x, x, beta=0.0)


def multiply_adds(n: int, m: int, dtype: torch.dtype) -> int:
    """The work for one matrix, counting a symmetric product as half of a full one."""
    if dtype.itemsize == 2:
        long, cubic = (6, 6) if dtype == torch.float16 else (9, 5)
        return (long * n * n * m + cubic * n**3) // 2 + 6 * spike_count(n) * n * m
    return (3 * n * n * m + 10 * n**3) // 2 + 6 * spike_count(n) * n * n


def _clip_spikes(x: Tensor, scale: float) -> Tensor:
    """Clip the singular values at about a twelfth of the Frobenius norm.

    Subspace iteration finds orthonormal rows V that span the spikes. They are clipped in B = VX,
    which is thin.
    """
    wide = torch.promote_types(x.dtype, torch.float32)
    v = _signs(spike_count(x.shape[1]), x.shape[1], x.device).to(wide).expand(len(x), -1, -1)
    v = v * x.shape[1] ** -0.5
    for rows in BASIS:
        v = bmm(bmm(v.to(x.dtype), x), x.mT).to(wide)
        v = _quintics(v / _norm(v).clamp_min(torch.finfo(wide).tiny), rows)
    v = v.to(x.dtype)
    b = bmm(v, x).to(wide)
    change = (_quintics(b / scale, CLIP) * scale - b).to(x.dtype)
    return _times(v.mT, change, x, beta=1.0)


def _times(a: Tensor, b: Tensor, x: Tensor, beta: float) -> Tensor:
    """ab + beta·x, laid out in memory like `x`."""
    if x.is_contiguous():
        return baddbmm(x, a, b, beta=beta)
    return baddbmm(x.mT, b.mT, a.mT, beta=beta).mT


def _signs(count: int, n: int, device: torch.device) -> Tensor:
    """Rows of ±1 from a hash of each position. They match `fill_signs` in csrc/fast.c."""
    mixed = (torch.arange(count * n, device=device) * 0x9E3779B1) & 0x7FFFFFFF
    return (((mixed * mixed) & (1 << 40)) != 0).float().view(n, count).mT * 2 - 1


def _quintics(x: Tensor, rows: tuple[Row, ...]) -> Tensor:
    """Direct steps on a thin matrix, where kernel launches cost more than arithmetic."""
    for a, b, c in rows:
        r = bmm(x, x.mT)
        x = baddbmm(x, baddbmm(r, r, r, beta=b, alpha=c), x, beta=a)
    return x


def _bounded_gram(x: Tensor, scale: float, ops: Products) -> tuple[Tensor, Tensor, Tensor]:
    """R and R² of gX, and the gain g, which keeps every singular value of gX at or below 1.

    Each eigenvalue has λ² − cλ ≤ ‖R² − cR‖, for any c. A c near the largest makes that tight.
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
    """Z − aI of `Octic`. Unlike its inputs, the result is not multiplied by `scale`."""
    w, t = torch.add(square, r, alpha=-row.w), torch.add(square, r, alpha=-row.t)
    y = ops.symmetric(w, t, alpha=1 / scale, beta=row.y_w)
    f = torch.add(y, w, alpha=row.f_w).add_(t, alpha=row.f_t)
    z = ops.symmetric(y, f, alpha=row.z_yf / scale**2, beta=row.z_y / scale)
    return z.add_(w, alpha=row.z_w / scale).add_(t, alpha=row.z_t / scale)


def _plus_identity(z: Tensor, a: float) -> Tensor:
    z.diagonal(dim1=-2, dim2=-1).add_(a)
    return z


def _norm(x: Tensor) -> Tensor:
    """Each matrix's Frobenius norm, in at least float32. Two short sums beat one long one."""
    wide = torch.promote_types(x.dtype, torch.float32)
    by_row = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=wide)
    norm: Tensor = torch.linalg.vector_norm(by_row, dim=-2, keepdim=True)
    return norm
