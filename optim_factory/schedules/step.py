"""Step decay."""

from __future__ import annotations

from dataclasses import dataclass

from optim_factory.config import SchedulerConfig, setting
from optim_factory.registry import register_scheduler, register_scheduler_config
from optim_factory.schedules.curves import (
    Curve,
)


@register_scheduler_config("step")
@dataclass
class StepSchedulerConfig(SchedulerConfig):
    """Multiplies the rate by `gamma` at fixed intervals."""

    scheduler_type: str = setting("step", "The registered schedule.")
    step_size: int = setting(10_000, "Updates between cuts.", gt=0)
    gamma: float = setting(0.1, "The factor of each cut.", ge=0, le=1)


@register_scheduler("step")
def step(config: StepSchedulerConfig) -> Curve:
    """γ^⌊t / step_size⌋"""
    return lambda t: config.gamma ** (t // config.step_size)
