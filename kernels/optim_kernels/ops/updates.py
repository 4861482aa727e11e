"""What a back end is asked to do: a rule's direction, and the step along it.

A learning rate is a float, or a scalar tensor on the weights' device, which is never synced.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from optim_kernels.ops.operands import ParamShard
from optim_kernels.ops.precision import Fp32View

Scalar = float | Tensor


# The settings of the fused kernels. `l2` times the weight is added to the gradient. If a weight
# average is kept, it is one more moment, after those that each class lists.


class Adam(NamedTuple):
    """Moments: m and v. The kernels also apply decoupled weight decay, plain or cautious."""

    beta1: float
    beta2: float
    eps: float
    l2: float = 0.0


class Sgd(NamedTuple):
    """Moments: the momentum buffer, or none."""

    momentum: float
    nesterov: bool
    l2: float


class Adagrad(NamedTuple):
    """Moments: the sum of squares."""

    eps: float
    l2: float


class Lion(NamedTuple):
    """Moments: m. The kernels also apply decoupled weight decay, plain or cautious."""

    beta1: float
    beta2: float


class Lamb(NamedTuple):
    """Moments: m and v. One pass measures the weight w and Adam's update a, and a second steps."""

    beta1: float
    beta2: float
    eps: float
    weight_decay: float
    bias_correction: bool
    max_weight_norm: float

    def trusts(self, squares: Tensor) -> Tensor:
        """From rows of ‖w‖² and ‖a‖²: min(‖w‖, cap)/(‖a‖ + eps), or 1 where either norm is 0."""
        w_norm, a_norm = squares.sqrt().unbind(-1)
        trust = w_norm.clamp_max(self.max_weight_norm) / (a_norm + self.eps)
        return torch.where((w_norm > 0) & (a_norm > 0), trust, 1.0)


class Adafactor(NamedTuple):
    """One pass measures the weight w and a = g/√V, and a second steps. A vector's moment is V.

    A matrix has no moment. Its `reduced` tensors are `row_var`, `col_var` and room for the mean of
    `row_var`, and an earlier pass, `advance_factors`, writes all three.
    """

    beta2_decay: float
    eps1: float | None
    eps2: float
    d: float
    scale_parameter: bool
    relative_step: bool

    def floors(self, dtype: torch.dtype) -> tuple[float, float]:
        """The least that the mean of `row_var` and that V count as, in arithmetic of `dtype`."""
        limits = torch.finfo(dtype)
        floor = limits.eps if self.eps1 is None else self.eps1
        return max(floor, limits.tiny), max(floor**2, limits.tiny)

    def trusts(self, mean_squares: Tensor) -> Tensor:
        """From rows of mean(w²) and mean(a²): max(eps₂, RMS(w)) / max(1, RMS(a)/d)."""
        w_rms, a_rms = mean_squares.sqrt().unbind(-1)
        size = w_rms.clamp_min(self.eps2) if self.scale_parameter else 1.0
        return size / (a_rms / self.d).clamp_min(1)


class Muon(NamedTuple):
    """Moments: the momentum buffer."""

    momentum: float
    nesterov: bool


TwoPass = Lamb | Adafactor
"""The rules that run `measure`, turn its sums into a trust ratio for each tensor, and `descend`."""
Fused = Adam | Sgd | Adagrad | Lion | TwoPass | Muon


class Update(NamedTuple):
    """One group's step: w ← w(1 − lr·weight_decay) − lr·u."""

    name: str
    """The operation's name in `Backend.ran`."""
    direction: Callable[[Fp32View], Tensor]
    """Advances the moments and returns u."""
    lr: Scalar
    weight_decay: float = 0.0
    cautious: bool = False
    """Whether weight decay applies only to the elements where u·w ≥ 0."""
    ema_decay: float | None = None
    """If set, the last moment is the weight average: float32, or float64 for float64 weights."""
    fused: Fused | None = None
    """If set, a back end may run this kernel in place of `direction`."""
    ema_warmup: bool = True
    """Whether update k keeps at most (1+k)/(10+k) of the average."""

    @property
    def averages(self) -> bool:
        return self.ema_decay is not None

    @property
    def jitters(self) -> bool:
        """Whether the moments decay fast enough for `precision.round_with_jitter`."""
        return isinstance(self.fused, Adam) and max(self.fused.beta1, self.fused.beta2) <= 0.999

    def split_moments(self, shard: ParamShard) -> tuple[tuple[Tensor, ...], tuple[Tensor, ...]]:
        """The rule's own moments, and the average if one is kept."""
        count = len(shard.moments) - self.averages
        return shard.moments[:count], shard.moments[count:]

    def apply(self, p: Fp32View) -> None:
        with self.averaging([p]):
            self.descend(p, self.direction(p))

    def descend(self, p: Fp32View, direction: Tensor, scale: float = 1.0) -> None:
        shrink, lr = 1 - self.lr * self.weight_decay, self.lr * scale
        if self.weight_decay and not self.cautious:
            p.shrink_weight(shrink)
        w = p.weight
        if self.weight_decay and self.cautious:
            torch.where(direction * w >= 0, w * shrink, w, out=w)
        if isinstance(lr, Tensor):
            w.addcmul_(direction.to(w.dtype), lr, value=-1)
        else:
            w.sub_(direction, alpha=lr)

    @contextmanager
    def averaging(self, views: Sequence[Fp32View]) -> Iterator[None]:
        """Wraps update k, then sets s ← d·s + (1−d)·w with d = min(ema_decay, (1+k)/(10+k))."""
        if self.ema_decay is None:
            yield
            return
        for p in views:  # The average starts at the first update, so it sees loaded weights.
            if isinstance(p.step, Tensor):
                torch.where(p.step == 1, p.weight, p.moments[-1], out=p.moments[-1])
            elif p.step == 1:
                p.moments[-1].copy_(p.weight)
        yield
        for p in views:
            least = 9 / (10 + p.step) if self.ema_warmup else 0.0
            p.moments[-1].lerp_(p.weight, _at_least(least, 1 - self.ema_decay))


class MatrixJob(NamedTuple):
    """A shard of a matrix, with the factor on its transformed direction."""

    shard: ParamShard
    update: Update
    scale: float


def debias(beta: float, step: Scalar) -> Scalar:
    """1 − β^step, without the cancellation that float32 would suffer."""
    if isinstance(step, Tensor) and beta > 0:
        return -torch.expm1(step * math.log(beta))
    return 1 - beta**step


def _at_least(value: Scalar, floor: float) -> Scalar:
    return value.clamp_min(floor) if isinstance(value, Tensor) else max(value, floor)
