"""Stochastic gradient descent."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from optim_factory.config.optimizer import OptimizerConfig
from optim_factory.config.settings import setting
from optim_factory.errors import ConfigError
from optim_factory.registry import register_optimizer_config
from optim_factory.rules.base import ParamView, Rule, StateSpec, register_rule
from optim_kernels.ops import updates


@register_optimizer_config("sgd")
@dataclass
class SgdConfig(OptimizerConfig):
    """The formula of `torch.optim.SGD`, with optional momentum."""

    optimizer_type: str = setting("sgd", "The registered update rule.")
    momentum: float = setting(0.0, "The decay rate of the momentum buffer.", ge=0, lt=1)
    nesterov: bool = setting(False, "Use Nesterov momentum.")
    weight_decay: float = setting(0.0, "An L2 penalty, which is added to the gradient.", ge=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.nesterov and not self.momentum:
            fix = "Set `momentum`, or leave this out."
            raise ConfigError("does nothing without momentum", fix=fix, key="nesterov", value=True)


@register_rule("sgd")
class Sgd(Rule):
    """g ← g + wd·w; B ← μB + g; u = g + μB with Nesterov, else B."""

    config: SgdConfig
    decoupled_decay = False

    def state(self, shape: tuple[int, ...]) -> dict[str, StateSpec]:
        return {"momentum_buffer": StateSpec()} if self.config.momentum else {}

    def direction(self, p: ParamView) -> Tensor:
        momentum, decay = self.config.momentum, self.config.weight_decay
        g = p.grad.add(p.weight, alpha=decay) if decay else p.grad
        if not momentum:
            return g
        buffer = p.state["momentum_buffer"]
        torch.add(g, buffer, alpha=momentum, out=buffer)
        return g.add(buffer, alpha=momentum) if self.config.nesterov else buffer

    def fused_update(self) -> updates.Sgd:
        return updates.Sgd(self.config.momentum, self.config.nesterov, self.config.weight_decay)
