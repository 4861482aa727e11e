"""LAMB (You et al., arXiv 1904.00962): Adam's direction, at a length set by the weight's norm."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from optim_factory.config.optimizer import OptimizerConfig
from optim_factory.config.settings import setting
from optim_factory.registry import register_optimizer_config
from optim_factory.rules.base import ParamView, Rule, StateSpec, register_rule
from optim_kernels.ops import updates
from optim_kernels.ops.updates import debias

_BIAS_CORRECTION = "Correct the moments for starting at zero, as Adam does."
_MAX_WEIGHT_NORM = "The cap on the weight's norm in the trust ratio. None: no cap."


@register_optimizer_config("lamb")
@dataclass
class LambConfig(OptimizerConfig):
    """LAMB as in its paper: each tensor moves by lr times its own norm."""

    optimizer_type: str = setting("lamb", "The registered update rule.")
    betas: tuple[float, float] = setting(
        (0.9, 0.999), "The decay rates of the first and second moments.", ge=0, lt=1
    )
    eps: float = setting(1e-6, "Added to the second moment's root and the update's norm.", ge=0)
    weight_decay: float = setting(
        0.01, "Weight decay, added to the update before it is scaled.", ge=0
    )
    bias_correction: bool = setting(True, _BIAS_CORRECTION)
    max_weight_norm: float | None = setting(None, _MAX_WEIGHT_NORM, gt=0)


@register_optimizer_config("jitlamb")
@dataclass
class JitLambConfig(LambConfig):
    """LAMB as archai runs it: no bias correction, and the weight's norm capped at 10."""

    optimizer_type: str = setting("jitlamb", "The registered update rule.")
    weight_decay: float = setting(
        0.0, "Weight decay, added to the update before it is scaled.", ge=0
    )
    bias_correction: bool = setting(False, _BIAS_CORRECTION)
    max_weight_norm: float | None = setting(10.0, _MAX_WEIGHT_NORM, gt=0)


@register_rule("lamb", "jitlamb")
class Lamb(Rule):
    """a = m/(√v + eps) + wd·w; u = a·min(‖w‖, cap)/(‖a‖ + eps), or a where either norm is 0."""

    config: LambConfig
    decoupled_decay = False

    def state(self, shape: tuple[int, ...]) -> dict[str, StateSpec]:
        return {"exp_avg": StateSpec(), "exp_avg_sq": StateSpec()}

    def passes(self) -> list[Callable[[ParamView], None]]:
        return [self.advance, self.measure]  # Two passes, so that the norm is of stored values.

    def advance(self, p: ParamView) -> None:
        beta1, beta2 = self.config.betas
        p.state["exp_avg"].lerp_(p.grad, 1 - beta1)
        p.state["exp_avg_sq"].mul_(beta2).addcmul_(p.grad, p.grad, value=1 - beta2)

    def measure(self, p: ParamView) -> None:
        p.add_up("weight", p.weight.square())
        p.add_up("adam", self.adam(p).square_())

    def direction(self, p: ParamView) -> Tensor:
        w_norm, a_norm = p.sums["weight"].sqrt(), p.sums["adam"].sqrt()
        trust = w_norm.clamp_max(self.config.max_weight_norm or torch.inf) / (
            a_norm + self.config.eps
        )
        return self.adam(p).mul_(torch.where((w_norm > 0) & (a_norm > 0), trust, 1.0))

    def adam(self, p: ParamView) -> Tensor:
        m, v, (beta1, beta2) = p.state["exp_avg"], p.state["exp_avg_sq"], self.config.betas
        if self.config.bias_correction:
            root = (v / debias(beta2, p.step)).sqrt_().add_(self.config.eps)
            root.mul_(debias(beta1, p.step))
        else:
            root = v.sqrt().add_(self.config.eps)
        return (m / root).add_(p.weight, alpha=self.config.weight_decay)

    def fused_update(self) -> updates.Lamb:
        c, cap = self.config, self.config.max_weight_norm or torch.inf
        return updates.Lamb(*c.betas, c.eps, c.weight_decay, c.bias_correction, cap)
