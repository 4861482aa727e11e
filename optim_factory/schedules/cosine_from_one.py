"""Cosine decay whose count starts at one: transformers' `cosine_warmup_with_min_lr`."""

from __future__ import annotations

from dataclasses import dataclass

from optim_factory.config import setting
from optim_factory.registry import register_scheduler, register_scheduler_config
from optim_factory.schedules.curves import RISES, Curve, OwnWarmupKeys, above_floor, half_cosine


@register_scheduler_config("cosine_from_one")
@dataclass
class CosineFromOneSchedulerConfig(OwnWarmupKeys):
    """A cosine that is one update ahead, so that the last update runs at `min_lr`."""

    scheduler_type: str = setting("cosine_from_one", "The registered schedule.")
    num_cycles: float = setting(0.5, "Full waves between the warm-up and the end.", gt=0, le=1e9)


@register_scheduler("cosine_from_one")
def cosine_from_one(config: CosineFromOneSchedulerConfig) -> Curve:
    """(t + 1)/W, then r + (1 − r)(1 + cos πp)/2 with p = (t + 1 − W)/(T − W)."""
    warmup, start, rise = config.num_warmup_steps, config.lr_start, RISES[config.warmup_shape]
    length = max(1, config.horizon() - warmup)

    def curve(t: int) -> float:
        if t >= warmup:
            progress = min(1.0, (t + 1 - warmup) / length)
            return above_floor(config, half_cosine(2 * config.num_cycles * progress))
        if start is None:
            return rise((t + 1) / warmup)
        return start + (1 - start) * rise(t / max(1, warmup - 1))

    return curve
