"""NorMuon (Li et al., arXiv 2510.05491): Muon, with each output's update normalized."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from torch import Tensor

from optim_factory.config.settings import setting
from optim_factory.registry import register_optimizer_config
from optim_factory.rules.base import MatrixRule, ParamView, StateSpec, register_rule
from optim_factory.rules.muon import MuonConfig
from optim_kernels.backends.normuon import normalize_outputs_
from optim_kernels.ops import updates


@register_optimizer_config("normuon")
@dataclass
class NorMuonConfig(MuonConfig):
    """Muon, with a running second moment for each output that evens out their updates."""

    optimizer_type: str = setting("normuon", "The registered update rule.")
    normuon_beta2: float = setting(
        0.95, "The decay rate of each output's second moment.", ge=0, lt=1
    )


@register_rule("normuon")
class NorMuon(MatrixRule):
    """O is Muon's; v ← β₂v + (1−β₂)·mean(O²) by output; P = O/(√v + 1e-8); u = P·‖O‖/‖P‖."""

    config: NorMuonConfig

    def state(self, shape: tuple[int, ...]) -> dict[str, StateSpec]:
        return {"momentum_buffer": StateSpec(), "output_var": StateSpec(("out",))}

    def direction(self, p: ParamView) -> Tensor:
        momentum = self.config.momentum
        buffer = p.state["momentum_buffer"].mul_(momentum).add_(p.grad)
        return p.grad.add(buffer, alpha=momentum) if self.config.nesterov else buffer

    def transform(
        self, x: Tensor, state: Mapping[str, Tensor], orthogonalize: Callable[[Tensor], Tensor]
    ) -> Tensor:
        return normalize_outputs_(orthogonalize(x), state["output_var"], self.config.normuon_beta2)

    def fused_update(self) -> updates.Muon:
        """The matrix path adds the normalization to this kernel."""
        return updates.Muon(self.config.momentum, self.config.nesterov)
