"""Adafactor (Shazeer and Stern, arXiv 1804.04235)."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from optim_factory.config.optimizer import OptimizerConfig
from optim_factory.config.settings import setting
from optim_factory.registry import register_optimizer_config
from optim_factory.rules.base import ParamView, Rule, StateSpec, register_rule
from optim_kernels.ops import updates


@register_optimizer_config("adafactor")
@dataclass
class AdafactorConfig(OptimizerConfig):
    """The formula of `torch.optim.Adafactor`: a second moment for each row and each column."""

    optimizer_type: str = setting("adafactor", "The registered update rule.")
    beta2_decay: float = setting(-0.8, "β₂ at update t is 1 − t^beta2_decay.", le=0)
    eps: tuple[float | None, float] = setting(
        (None, 1e-3),
        "The floors of the second moment's root (null: float32's epsilon) and of the weight's RMS.",
        ge=0,
    )
    d: float = setting(1.0, "The limit on the RMS of a tensor's update.", ge=1)
    weight_decay: float = setting(0.0, "Decoupled weight decay, scaled by the learning rate.", ge=0)
    scale_parameter: bool = setting(True, "Multiply a tensor's update by the RMS of its weight.")
    relative_step: bool = setting(True, "Hold the learning rate of update t to at most 1/√t.")


@register_rule("adafactor")
class Adafactor(Rule):
    """R and C are running means of g² by row and by column; V = RC/mean(R); a = g/√V.

    u = a / max(1, RMS(a)/d) · max(eps₂, RMS(w)). A vector keeps V itself.
    """

    config: AdafactorConfig

    def state(self, shape: tuple[int, ...]) -> dict[str, StateSpec]:
        if len(shape) < 2:
            return {"variance": StateSpec(dtype=torch.float32)}
        return {"row_var": StateSpec(("out",)), "col_var": StateSpec(("in",))}

    def passes(self) -> list[Callable[[ParamView], None]]:
        return [self.measure_gradient, self.measure_update]

    def measure_gradient(self, p: ParamView) -> None:
        squares, gain = p.grad.square(), p.step**self.config.beta2_decay
        if len(p.shape) < 2:
            p.state["variance"].lerp_(squares, gain)
            return
        p.add_up("rows", squares, ("out",))
        p.add_up("columns", squares, ("in",))
        p.add_up("old mean", p.state["row_var"], ())
        p.add_up("new mean", squares, ())

    def measure_update(self, p: ParamView) -> None:
        if len(p.shape) > 1:
            gain, (height, width) = p.step**self.config.beta2_decay, p.shape[-2:]
            p.state["row_var"].lerp_(p.sums["rows"] / width, gain)
            p.state["col_var"].lerp_(p.sums["columns"] / height, gain)
        p.add_up("update", self.normalized(p).square_())
        p.add_up("weight", p.weight.square())

    def direction(self, p: ParamView) -> Tensor:
        size, config = math.prod(p.shape), self.config
        factor = 1 / ((p.sums["update"] / size).sqrt() / config.d).clamp_min(1)
        if config.scale_parameter:
            factor *= (p.sums["weight"] / size).sqrt().clamp_min(config.eps[1])
        if config.relative_step:
            factor /= (torch.ones_like(factor) * p.lr * p.step**0.5).clamp_min(1)
        return self.normalized(p).mul_(factor)

    def normalized(self, p: ParamView) -> Tensor:
        limits = torch.finfo(p.grad.dtype)
        floor = limits.eps if self.config.eps[0] is None else self.config.eps[0]
        if len(p.shape) < 2:
            variance = p.state["variance"].clone()
        else:
            mean = p.sums["old mean"].lerp(p.sums["new mean"], p.step**self.config.beta2_decay)
            mean = (mean / math.prod(p.shape[-2:])).clamp_min(max(floor, limits.tiny))
            variance = p.state["row_var"] / mean * p.state["col_var"]
        return variance.clamp_min_(max(floor**2, limits.tiny)).rsqrt_().mul_(p.grad)

    def fused_update(self) -> updates.Adafactor:
        c = self.config
        return updates.Adafactor(c.beta2_decay, *c.eps, c.d, c.scale_parameter, c.relative_step)
