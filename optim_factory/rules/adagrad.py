"""Adagrad (Duchi, Hazan and Singer, 2011)."""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor

from optim_factory.config.optimizer import OptimizerConfig
from optim_factory.config.settings import setting
from optim_factory.registry import register_optimizer_config
from optim_factory.rules.base import ParamView, Rule, StateSpec, register_rule
from optim_kernels.ops import updates


@register_optimizer_config("adagrad")
@dataclass
class AdagradConfig(OptimizerConfig):
    """The formula of `torch.optim.Adagrad`: divides by the root of all squared gradients."""

    optimizer_type: str = setting("adagrad", "The registered update rule.")
    eps: float = setting(1e-10, "Added to the root of the sum of squares.", ge=0)
    weight_decay: float = setting(0.0, "An L2 penalty, which is added to the gradient.", ge=0)


@register_rule("adagrad")
class Adagrad(Rule):
    """g ← g + wd·w; s ← s + g²; u = g/(√s + eps)."""

    config: AdagradConfig
    decoupled_decay = False

    def state(self, shape: tuple[int, ...]) -> dict[str, StateSpec]:
        return {"sum": StateSpec()}

    def direction(self, p: ParamView) -> Tensor:
        decay = self.config.weight_decay
        g = p.grad.add(p.weight, alpha=decay) if decay else p.grad
        return g / p.state["sum"].addcmul_(g, g).sqrt().add_(self.config.eps)

    def fused_update(self) -> updates.Adagrad:
        return updates.Adagrad(self.config.eps, self.config.weight_decay)
