"""Linear decay."""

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


@register_scheduler_config("linear")
@dataclass
class LinearSchedulerConfig(DecayKeys):
    """A straight line down to `min_lr`, or to zero."""

    scheduler_type: str = setting("linear", "The registered schedule.")
    clip_at_min_lr: bool = setting(
        False, "Aim at zero and stop at `min_lr`, rather than aim at it."
    )


@register_scheduler("linear")
def linear(config: LinearSchedulerConfig) -> Curve:
    """r + (1 − r)(1 − p), or max(r, 1 − p)."""
    remaining = remaining_of(config)
    if config.clip_at_min_lr:
        return lambda t: max(config.floor(), remaining(t))
    return lambda t: above_floor(config, remaining(t))
