"""Cosine decay in a long cycle, then in short ones."""

from __future__ import annotations

from dataclasses import dataclass

from optim_factory.config import setting
from optim_factory.config.scheduler import FloorKeys
from optim_factory.registry import register_scheduler, register_scheduler_config
from optim_factory.schedules.curves import (
    Curve,
    above_floor,
    half_cosine,
)


@register_scheduler_config("cyclic_cosine")
@dataclass
class CyclicCosineSchedulerConfig(FloorKeys):
    """One long cosine decay, then shorter ones, each from the full rate."""

    scheduler_type: str = setting("cyclic_cosine", "The registered schedule.")
    first_cycle_steps: int | None = setting(
        None, "The first decay's length. Omitted: half of the updates after warm-up.", gt=0
    )
    cycle_steps: int | None = setting(
        None, "The later decays' length. Omitted: a quarter of the updates after warm-up.", gt=0
    )


@register_scheduler("cyclic_cosine")
def cyclic_cosine(config: CyclicCosineSchedulerConfig) -> Curve:
    """A cosine decay over the first cycle, then one over each later cycle."""
    warmup = config.warmup_length()
    first = config.first_cycle_steps or max(1, (config.horizon() - warmup) // 2)
    later = config.cycle_steps or max(1, (config.horizon() - warmup) // 4)

    def curve(t: int) -> float:
        elapsed = t - warmup
        p = elapsed / first if elapsed < first else (elapsed - first) % later / later
        return above_floor(config, half_cosine(p))

    return curve
