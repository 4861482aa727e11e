"""Adam (Kingma and Ba, arXiv 1412.6980), whose weight decay is an L2 term in the gradient."""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor

from optim_factory.config.settings import setting
from optim_factory.registry import register_optimizer_config
from optim_factory.rules.adamw import AdamW, AdamWConfig
from optim_factory.rules.base import ParamView, register_rule
from optim_kernels.ops import updates


@register_optimizer_config("adam")
@dataclass
class AdamConfig(AdamWConfig):
    """The formula of `torch.optim.Adam`, whose weight decay is an L2 penalty."""

    optimizer_type: str = setting("adam", "The registered update rule.")
    betas: tuple[float, float] = setting(
        (0.9, 0.999), "The decay rates of the first and second moments.", ge=0, lt=1
    )
    weight_decay: float = setting(0.0, "An L2 penalty, which is added to the gradient.", ge=0)


@register_rule("adam")
class Adam(AdamW):
    """AdamW's direction for g + wd·w."""

    decoupled_decay = False

    def direction(self, p: ParamView) -> Tensor:
        return self.follow(p.grad.add(p.weight, alpha=self.config.weight_decay), p)

    def fused_update(self) -> updates.Adam:
        return super().fused_update()._replace(l2=self.config.weight_decay)
