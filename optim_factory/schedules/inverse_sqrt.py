"""Inverse square-root decay."""

from __future__ import annotations

import math
from dataclasses import dataclass

from optim_factory.config import setting
from optim_factory.config.scheduler import DecayKeys
from optim_factory.registry import register_scheduler, register_scheduler_config
from optim_factory.schedules.curves import (
    Curve,
)


@register_scheduler_config("inverse_sqrt")
@dataclass
class InverseSqrtSchedulerConfig(DecayKeys):
    """Falls with the square root of the update index, and needs no horizon."""

    scheduler_type: str = setting("inverse_sqrt", "The registered schedule.")
    timescale: int | None = setting(
        None, "Updates after warm-up until the rate is 1/√2. Omitted: the warm-up's length.", gt=0
    )


@register_scheduler("inverse_sqrt")
def inverse_sqrt(config: InverseSqrtSchedulerConfig) -> Curve:
    """max(r, √(τ / (τ + t − W))), which is √(W/t) for the default τ = W."""
    warmup = config.warmup_length()
    timescale = config.timescale or max(warmup, 1)
    shift = config.timescale - warmup if config.timescale else 0
    end = math.inf if config.decay_end_step is None else config.decay_end_step
    return lambda t: max(config.floor(), math.sqrt(timescale / max(t + shift, 1)) * (t <= end))
