"""AdamW (Loshchilov and Hutter, arXiv 1711.05101)."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from optim_factory.config.optimizer import OptimizerConfig
from optim_factory.config.settings import setting
from optim_factory.registry import register_optimizer_config
from optim_factory.rules.base import ParamView, Rule, StateSpec, register_rule
from optim_kernels.backends.portable.backend import Backend
from optim_kernels.ops import updates
from optim_kernels.ops.updates import debias


@register_optimizer_config("adamw", "fused_adamw", "fused_torch_adamw")
@dataclass
class AdamWConfig(OptimizerConfig):
    """The formula of `torch.optim.AdamW`, with other defaults for `betas` and `weight_decay`."""

    build_only_keys = ("fused", "foreach")

    betas: tuple[float, float] = setting(
        (0.9, 0.98), "The decay rates of the first and second moments.", ge=0, lt=1
    )
    weight_decay: float = setting(
        1e-8, "Decoupled weight decay, scaled by the learning rate.", ge=0
    )
    eps: float = setting(1e-8, "Added to the root of the second moment.", ge=0)
    fused: bool = setting(True, "Update in one pass over memory where a kernel exists.")
    foreach: bool | None = setting(None, "Use torch's foreach operators, even if `fused` is set.")


@register_rule("adamw", "fused_adamw", "fused_torch_adamw")
class AdamW(Rule):
    """m ← β₁m + (1−β₁)g; v ← β₂v + (1−β₂)g²; u = m̂/(√v̂ + eps), with m̂ and v̂ debiased."""

    config: AdamWConfig
    has_amsgrad = True

    def state(self, shape: tuple[int, ...]) -> dict[str, StateSpec]:
        peak = {"max_exp_avg_sq": StateSpec()} if self.uses_amsgrad else {}
        return {"exp_avg": StateSpec(), "exp_avg_sq": StateSpec(), **peak}

    def direction(self, p: ParamView) -> Tensor:
        return self.follow(p.grad, p)

    def follow(self, g: Tensor, p: ParamView) -> Tensor:
        beta1, beta2 = self.config.betas
        m = p.state["exp_avg"].lerp_(g, 1 - beta1)
        v = p.state["exp_avg_sq"].mul_(beta2).addcmul_(g, g, value=1 - beta2)
        if self.uses_amsgrad:
            v = p.state["max_exp_avg_sq"].clamp_min_(v)
        root = (v / debias(beta2, p.step)).sqrt_().add_(self.config.eps)
        return m / root.mul_(debias(beta1, p.step))

    def fused_update(self) -> updates.Adam:
        beta1, beta2 = map(float, self.config.betas)
        return updates.Adam(beta1, beta2, self.config.eps)

    def select_backend(self, device: torch.device) -> Backend:
        fused, foreach = self.config.fused, self.config.foreach
        if fused and not foreach:
            return super().select_backend(device)
        foreach = device.type != "cpu" if foreach is None else foreach
        return Backend(device, "foreach" if foreach else "loop")
