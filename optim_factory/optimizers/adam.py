"""Adam (Kingma and Ba, arXiv 1412.6980), whose decay is an L2 term in the gradient."""

from __future__ import annotations

from dataclasses import dataclass

from optim_factory.config import AdamWConfig, setting
from optim_factory.optimizers import adamw
from optim_factory.optimizers.roster import Group
from optim_factory.registry import register_optimizer, register_optimizer_config
from optim_kernels import rules


@register_optimizer_config("adam")
@dataclass
class AdamConfig(AdamWConfig):
    """Adam with coupled L2 decay; equal to `torch.optim.Adam`."""

    optimizer_type: str = setting("adam", "The registered update rule.")
    betas: tuple[float, float] = setting((0.9, 0.999), "Decay rates of the moments.", ge=0, lt=1)
    weight_decay: float = setting(0.0, "The weight times this is added to the gradient.", ge=0)


class Adam(adamw.AdamW):
    algorithm = "adam"

    def rule(self, group: Group, lr: rules.Scalar) -> rules.Adam:
        return super().rule(group, lr)._replace(decoupled=False)


@register_optimizer("adam")
def build(groups: list[Group], config: AdamConfig) -> adamw.AdamW:
    return adamw.build(groups, config, Adam)
