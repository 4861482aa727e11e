"""What a back end is asked to do: a rule's direction, and the step along it.

A rate is a float, or a scalar tensor on the weights' device that no kernel reads on the host.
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


# The settings of the fused kernels. `l2` times the weight is added to the gradient. Each kernel
# also keeps the average of the weights, which follows the moments that are listed here.


class Adam(NamedTuple):
    """Moments: m and v. The kernels also cover both kinds of decoupled decay."""

    beta1: float
    beta2: float
    eps: float
    l2: float = 0.0


class Sgd(NamedTuple):
    """Moments: the buffer, or none."""

    momentum: float
    nesterov: bool
    l2: float


class Adagrad(NamedTuple):
    """Moments: the sum of squares."""

    eps: float
    l2: float


class Lion(NamedTuple):
    """Moments: m. The kernels also cover both kinds of decoupled decay."""

    beta1: float
    beta2: float


class Lamb(NamedTuple):
    """Moments: m and v. It takes two passes; see `trust_ratio`."""

    beta1: float
    beta2: float
    eps: float
    weight_decay: float
    bias_correction: bool
    max_weight_norm: float


class Muon(NamedTuple):
    """Moments: the buffer."""

    momentum: float
    nesterov: bool


Fused = Adam | Sgd | Adagrad | Lion | Lamb | Muon


class Update(NamedTuple):
    """One group's step: w ← w(1 − lr·weight_decay) − lr·u."""

    name: str
    """What `Backend.ran` counts it as."""
    direction: Callable[[Fp32View], Tensor]
    """Advances the moments and returns u."""
    lr: Scalar
    weight_decay: float = 0.0
    cautious: bool = False
    """An element decays only where u·w ≥ 0."""
    ema_decay: float | None = None
    """If set, the last moment is an average of the weights, in float32 or in their float64."""
    fused: Fused | None = None
    """If set, a back end may run this kernel in place of `direction`."""
    ema_warmup: bool = True
    """Whether update k keeps at most (1+k)/(10+k) of the average."""

    @property
    def averages(self) -> bool:
        return self.ema_decay is not None

    @property
    def jitters(self) -> bool:
        """Whether the moments forget soon enough for `precision.round_with_jitter`."""
        return isinstance(self.fused, Adam) and max(self.fused.beta1, self.fused.beta2) <= 0.999

    def split_moments(self, shard: ParamShard) -> tuple[tuple[Tensor, ...], tuple[Tensor, ...]]:
        """The rule's own moments, and the average if one is kept."""
        count = len(shard.moments) - self.averages
        return shard.moments[:count], shard.moments[count:]

    def apply(self, p: Fp32View) -> None:
        with self.averaging([p]):
            self.descend(p, self.direction(p))

    def descend(self, p: Fp32View, direction: Tensor, scale: float = 1.0) -> None:
        shrink, rate = 1 - self.lr * self.weight_decay, self.lr * scale
        if self.weight_decay and not self.cautious:
            p.shrink_weight(shrink)
        w = p.weight
        if self.weight_decay and self.cautious:
            torch.where(direction * w >= 0, w * shrink, w, out=w)
        if isinstance(rate, Tensor):
            w.addcmul_(direction.to(w.dtype), rate, value=-1)
        else:
            w.sub_(direction, alpha=rate)

    @contextmanager
    def averaging(self, views: Sequence[Fp32View]) -> Iterator[None]:
        """Around update k: s ← d·s + (1−d)·w with d = min(ema_decay, (1+k)/(10+k))."""
        if self.ema_decay is None:
            yield
            return
        for p in views:  # s starts from the weights as they are now, not as at the build.
            if isinstance(p.step, Tensor) or p.step == 1:
                p.moments[-1].add_(p.weight * (p.step == 1))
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
