"""Stochastic gradient descent."""

from __future__ import annotations

from dataclasses import dataclass

from optim_factory.config import OptimizerConfig, setting
from optim_factory.errors import ConfigError
from optim_factory.optimizers.groups import group_defaults
from optim_factory.optimizers.pipeline import Pipeline
from optim_factory.optimizers.roster import Group
from optim_factory.registry import register_optimizer, register_optimizer_config
from optim_kernels import rules


@register_optimizer_config("sgd")
@dataclass
class SgdConfig(OptimizerConfig):
    """SGD with momentum; equal to `torch.optim.SGD`."""

    optimizer_type: str = setting("sgd", "The registered update rule.")
    momentum: float = setting(0.0, "The decay rate of the momentum buffer.", ge=0, lt=1)
    nesterov: bool = setting(False, "Step along the look-ahead rather than the buffer.")
    weight_decay: float = setting(0.0, "The weight times this is added to the gradient.", ge=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.nesterov and not self.momentum:
            fix = "Set `momentum`, or leave this out."
            raise ConfigError("does nothing without momentum", fix=fix, key="nesterov", value=True)


class Sgd(Pipeline):
    algorithm = "sgd"
    config_class = SgdConfig

    def moments(self, group: Group) -> tuple[str, ...]:
        return ("momentum_buffer",) if group["momentum"] else ()

    def rule(self, group: Group, lr: rules.Scalar) -> rules.Sgd:
        return rules.Sgd(lr, group["momentum"], group["nesterov"], group["weight_decay"])


@register_optimizer("sgd")
def build(groups: list[Group], config: SgdConfig) -> Sgd:
    return Sgd(groups, group_defaults(config))
