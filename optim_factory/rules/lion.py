"""Lion (Chen et al., arXiv 2302.06675)."""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor

from optim_factory.config.optimizer import OptimizerConfig
from optim_factory.config.settings import setting
from optim_factory.registry import register_optimizer_config
from optim_factory.rules.base import ParamView, Rule, StateSpec, register_rule
from optim_kernels.ops import updates


@register_optimizer_config("lion")
@dataclass
class LionConfig(OptimizerConfig):
    """Steps along the sign of the momentum. Use a tenth to a third of AdamW's learning rate."""

    optimizer_type: str = setting("lion", "The registered update rule.")
    betas: tuple[float, float] = setting(
        (0.9, 0.99), "The momentum's share in the direction, and its decay rate.", ge=0, lt=1
    )
    weight_decay: float = setting(0.0, "Decoupled weight decay, scaled by the learning rate.", ge=0)


@register_rule("lion")
class Lion(Rule):
    """u = sign(β₁m + (1−β₁)g); m ← β₂m + (1−β₂)g."""

    config: LionConfig

    def state(self, shape: tuple[int, ...]) -> dict[str, StateSpec]:
        return {"exp_avg": StateSpec()}

    def direction(self, p: ParamView) -> Tensor:
        m, (beta1, beta2) = p.state["exp_avg"], self.config.betas
        u = m.lerp(p.grad, 1 - beta1).sign_()
        m.lerp_(p.grad, 1 - beta2)
        return u

    def fused_update(self) -> updates.Lion:
        return updates.Lion(*self.config.betas)
