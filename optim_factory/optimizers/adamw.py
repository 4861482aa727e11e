"""AdamW (Loshchilov and Hutter, arXiv 1711.05101)."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch.optim.optimizer import ParamsT

from optim_factory.config import AdamWConfig
from optim_factory.optimizers.options import OptionKeys
from optim_factory.optimizers.pipeline import Pipeline
from optim_factory.optimizers.roster import Group
from optim_factory.registry import register_optimizer
from optim_kernels import rules
from optim_kernels.backend import Backend

if TYPE_CHECKING:
    from typing_extensions import Unpack

MOMENTS = ("exp_avg", "exp_avg_sq")


class AdamW(Pipeline):
    """`torch.optim.AdamW`, with its defaults, on the shared step.

    Also takes `max_grad_norm` (here 0: off), `skip_nonfinite`, `precision`, `resume_settings` and
    `seed`, which mean what the config keys mean.
    """

    algorithm = "adamw"
    config_class = AdamWConfig
    _copied = ("_fused", "_foreach")

    def __init__(
        self,
        params: ParamsT,
        lr: rules.Scalar = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        *,
        fused: bool = True,
        foreach: bool | None = None,
        **options: Unpack[OptionKeys],
    ) -> None:
        # Not in the groups, where a checkpoint from another machine would overwrite them.
        self._fused, self._foreach = fused, foreach
        defaults = {"lr": lr, "betas": tuple(betas), "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, defaults, **options)

    def moments(self, group: Group) -> tuple[str, ...]:
        return MOMENTS

    def rule(self, group: Group, lr: rules.Scalar) -> rules.Adam:
        return adam_rule(group, lr)

    def _select(self, device: torch.device) -> Backend:
        if self._fused and not self._foreach:
            return super()._select(device)
        foreach = device.type != "cpu" if self._foreach is None else self._foreach
        return Backend(device, "foreach" if foreach else "loop")


def adam_rule(group: Group, lr: rules.Scalar) -> rules.Adam:
    beta1, beta2 = group["betas"]
    return rules.Adam(lr, float(beta1), float(beta2), group["eps"], group["weight_decay"])


@register_optimizer("adamw", "fused_adamw", "fused_torch_adamw")
def build(groups: list[Group], config: AdamWConfig, cls: type[AdamW] = AdamW) -> AdamW:
    settings = config.learning_rate, config.betas, config.eps, config.weight_decay
    return cls(groups, *settings, fused=config.fused, foreach=config.foreach)
