"""A constant rate."""

from __future__ import annotations

from dataclasses import dataclass

from optim_factory.config import SchedulerConfig, setting
from optim_factory.registry import register_scheduler, register_scheduler_config
from optim_factory.schedules.curves import (
    Curve,
)


@register_scheduler_config("constant")
@dataclass
class ConstantSchedulerConfig(SchedulerConfig):
    """The full rate after warm-up."""

    scheduler_type: str = setting("constant", "The registered schedule.")


@register_scheduler("constant")
def constant(config: SchedulerConfig) -> Curve:
    """1"""
    return lambda t: 1.0
