"""Cosine decay with hard restarts."""

from __future__ import annotations

from dataclasses import dataclass

from optim_factory.config import setting
from optim_factory.config.scheduler import DecayKeys
from optim_factory.registry import register_scheduler, register_scheduler_config
from optim_factory.schedules.curves import (
    Curve,
    above_floor,
    half_cosine,
    progress_of,
)


@register_scheduler_config("cosine_with_restarts")
@dataclass
class CosineRestartsSchedulerConfig(DecayKeys):
    """Equal cosine decays, each from the full rate."""

    scheduler_type: str = setting("cosine_with_restarts", "The registered schedule.")
    num_cycles: float = setting(1.0, "The number of decays.", gt=0)


@register_scheduler("cosine_with_restarts")
def cosine_with_restarts(config: CosineRestartsSchedulerConfig) -> Curve:
    """A cosine decay over each of `num_cycles` equal parts of p, and r at the end."""
    progress = progress_of(config)

    def curve(t: int) -> float:
        p = progress(t)
        return above_floor(config, half_cosine(config.num_cycles * p % 1) if p < 1 else 0.0)

    return curve
