"""The update rules that back ends fuse. `apply` is the formula that each fused kernel must equal.

A rate is a float, or a scalar tensor on the weights' device that no kernel reads on the host.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from optim_kernels.operands import Slot
from optim_kernels.precision import Work

Scalar = float | Tensor


class Rule(Protocol):
    """An elementwise update."""

    def apply(self, work: Work) -> None: ...


class Adam(NamedTuple):
    """m ← β₁m + (1−β₁)g; v ← β₂v + (1−β₂)g²; w ← w − lr·m̂/(√v̂ + eps).

    Decay shrinks the weight first where `decoupled` (AdamW), and is added to g otherwise.
    Moments: m, v, and with `ema_decay` the float32 average of the weights.
    """

    lr: Scalar
    beta1: float
    beta2: float
    eps: float
    weight_decay: float
    decoupled: bool = True
    ema_decay: float | None = None

    def apply(self, work: Work) -> None:
        w, g, (m, v, *_) = work.weight, work.grad(), work.moments
        with self.averaging([work]):
            if self.decoupled:
                w.mul_(1 - self.lr * self.weight_decay)
            else:
                g = g.add(w, alpha=self.weight_decay)
            m.lerp_(g, 1 - self.beta1)
            v.mul_(self.beta2).addcmul_(g, g, value=1 - self.beta2)
            root = (v / debias(self.beta2, work.step)).sqrt_().add_(self.eps)
            subtract_(w, m / root, self.lr / debias(self.beta1, work.step))

    @contextmanager
    def averaging(self, works: Sequence[Work]) -> Iterator[None]:
        """Around update k: s ← d·s + (1−d)·w with d = min(ema_decay, (1+k)/(10+k))."""
        if self.ema_decay is None:
            yield
            return
        for work in works:  # s starts from the weights as they are now, not as at the build.
            if isinstance(work.step, Tensor) or work.step == 1:
                work.moments[2].add_(work.weight * (work.step == 1))
        yield
        for work in works:
            work.moments[2].lerp_(work.weight, _at_least(9 / (10 + work.step), 1 - self.ema_decay))


class Sgd(NamedTuple):
    """g ← g + wd·w; B ← μB + g; w ← w − lr·(g + μB with Nesterov, else B). Moments: B, or none."""

    lr: Scalar
    momentum: float
    nesterov: bool
    weight_decay: float

    def apply(self, work: Work) -> None:
        w, g = work.weight, work.grad()
        if self.weight_decay:
            g = g.add(w, alpha=self.weight_decay)
        if work.moments:
            g = accumulate_(work.moments[0], g, self.momentum, self.nesterov)
        subtract_(w, g, self.lr)


class Adagrad(NamedTuple):
    """g ← g + wd·w; s ← s + g²; w ← w − lr·g/(√s + eps). Moments: s."""

    lr: Scalar
    eps: float
    weight_decay: float

    def apply(self, work: Work) -> None:
        w, g, (total,) = work.weight, work.grad(), work.moments
        if self.weight_decay:
            g = g.add(w, alpha=self.weight_decay)
        total.addcmul_(g, g)
        subtract_(w, g / total.sqrt().add_(self.eps), self.lr)


class Muon(NamedTuple):
    """B ← μB + g; O = NS(g + μB with Nesterov, else B); w ← w(1 − lr·wd) − lr·s·O. Moments: B."""

    lr: Scalar
    momentum: float
    nesterov: bool
    weight_decay: float

    def direction(self, work: Work) -> Tensor:
        return accumulate_(work.moments[0], work.grad(), self.momentum, self.nesterov)

    def descend(self, work: Work, orthogonal: Tensor, scale: float) -> None:
        w = work.weight.mul_(1 - self.lr * self.weight_decay)
        subtract_(w, orthogonal, self.lr * scale)


class MuonJob(NamedTuple):
    """A slot under Muon, with s, the scale of its update."""

    slot: Slot
    rule: Muon
    scale: float


def accumulate_(buffer: Tensor, grad: Tensor, momentum: float, nesterov: bool) -> Tensor:
    torch.add(grad, buffer, alpha=momentum, out=buffer)
    return grad.add(buffer, alpha=momentum) if nesterov else buffer


def subtract_(weight: Tensor, update: Tensor, rate: Scalar) -> None:
    if isinstance(rate, Tensor):
        weight.addcmul_(update.to(weight.dtype), rate, value=-1)
    else:
        weight.sub_(update, alpha=rate)


def debias(beta: float, step: Scalar) -> Scalar:
    """1 − β^step, without the cancellation that float32 would suffer."""
    if isinstance(step, Tensor) and beta > 0:
        return -torch.expm1(step * math.log(beta))
    return 1 - beta**step


def _at_least(value: Scalar, floor: float) -> Scalar:
    return value.clamp_min(floor) if isinstance(value, Tensor) else max(value, floor)
