"""Muon (Jordan et al., 2024) for hidden matrices, with AdamW for the rest."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from optim_factory.config.matrix import MatrixKeys, ns_backend_setting
from optim_factory.config.settings import setting
from optim_factory.registry import register_optimizer_config
from optim_factory.rules.base import MatrixRule, ParamView, StateSpec, register_rule
from optim_kernels.ops import updates


@register_optimizer_config("muon")
@dataclass
class MuonConfig(MatrixKeys):
    """Muon for hidden matrices and AdamW for the other parameters, with shared settings."""

    optimizer_type: str = setting("muon", "The registered update rule.")
    ns_backend: str = ns_backend_setting("auto")
    weight_decay: float = setting(0.0, "Decoupled weight decay, scaled by the learning rate.", ge=0)
    betas: tuple[float, float] = setting((0.9, 0.95), "AdamW's moment decay rates.", ge=0, lt=1)
    eps: float = setting(1e-8, "Added to the root of AdamW's second moment.", ge=0)
    adamw_lr: float | None = setting(None, "AdamW's learning rate. Omitted: `learning_rate`.", ge=0)
    adamw_weight_decay: float | None = setting(
        None, "AdamW's weight decay. Omitted: `weight_decay`.", ge=0
    )


@register_rule("muon", "dmuon")
class Muon(MatrixRule):
    """B ← μB + g; O = NS(g + μB with Nesterov, else B); w ← w(1 − lr·wd) − lr·s·O."""

    config: MuonConfig

    def state(self, shape: tuple[int, ...]) -> dict[str, StateSpec]:
        return {"momentum_buffer": StateSpec()}

    def direction(self, p: ParamView) -> Tensor:
        buffer, momentum = p.state["momentum_buffer"], self.config.momentum
        torch.add(p.grad, buffer, alpha=momentum, out=buffer)
        return p.grad.add(buffer, alpha=momentum) if self.config.nesterov else buffer

    def fused_update(self) -> updates.Muon:
        return updates.Muon(self.config.momentum, self.config.nesterov)
