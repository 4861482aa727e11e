"""Cosine decay."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from optim_factory.config import setting
from optim_factory.config.scheduler import DecayKeys
from optim_factory.registry import register_scheduler, register_scheduler_config
from optim_factory.schedules.curves import (
    Curve,
    above_floor,
    half_cosine,
    progress_of,
)


@register_scheduler_config("cosine")
@dataclass
class CosineSchedulerConfig(DecayKeys):
    """Half a cosine wave down to `min_lr`, or to a tenth of the rate."""

    default_floor: ClassVar[float] = 0.1

    num_cycles: float = setting(0.5, "Full waves between the warm-up and the end.", gt=0, le=1e9)


@register_scheduler("cosine")
def cosine(config: CosineSchedulerConfig) -> Curve:
    """r + (1 − r)(1 + cos πp)/2, for the default half cycle."""
    progress = progress_of(config)
    return lambda t: above_floor(config, half_cosine(2 * config.num_cycles * progress(t)))
