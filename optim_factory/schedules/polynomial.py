"""Polynomial decay."""

from __future__ import annotations

from dataclasses import dataclass

from optim_factory.config import setting
from optim_factory.config.scheduler import DecayKeys
from optim_factory.registry import register_scheduler, register_scheduler_config
from optim_factory.schedules.curves import (
    Curve,
    above_floor,
    remaining_of,
)


@register_scheduler_config("polynomial")
@dataclass
class PolynomialSchedulerConfig(DecayKeys):
    """A power of the remaining share of the decay, down to `min_lr` or zero."""

    scheduler_type: str = setting("polynomial", "The registered schedule.")
    power: float = setting(1.0, "The exponent.", gt=0)


@register_scheduler("polynomial")
def polynomial(config: PolynomialSchedulerConfig) -> Curve:
    """r + (1 − r)(1 − p)^power"""
    remaining = remaining_of(config)
    return lambda t: above_floor(config, remaining(t) ** config.power)
