"""Adagrad (Duchi, Hazan and Singer, 2011)."""

from __future__ import annotations

from dataclasses import dataclass

from optim_factory.config import OptimizerConfig, setting
from optim_factory.optimizers.groups import group_defaults
from optim_factory.optimizers.pipeline import Pipeline
from optim_factory.optimizers.roster import Group
from optim_factory.registry import register_optimizer, register_optimizer_config
from optim_kernels import rules


@register_optimizer_config("adagrad")
@dataclass
class AdagradConfig(OptimizerConfig):
    """Adagrad; equal to `torch.optim.Adagrad`."""

    optimizer_type: str = setting("adagrad", "The registered update rule.")
    eps: float = setting(1e-10, "Added to the root of the sum of squares.", ge=0)
    weight_decay: float = setting(0.0, "The weight times this is added to the gradient.", ge=0)


class Adagrad(Pipeline):
    algorithm = "adagrad"
    config_class = AdagradConfig

    def moments(self, group: Group) -> tuple[str, ...]:
        return ("sum",)

    def rule(self, group: Group, lr: rules.Scalar) -> rules.Adagrad:
        return rules.Adagrad(lr, group["eps"], group["weight_decay"])


@register_optimizer("adagrad")
def build(groups: list[Group], config: AdagradConfig) -> Adagrad:
    return Adagrad(groups, group_defaults(config))
