"""Warmup-stable-decay."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass

from optim_factory.config import setting
from optim_factory.config.scheduler import DecayKeys
from optim_factory.config.settings import at_most_one
from optim_factory.errors import ConfigError
from optim_factory.registry import register_scheduler, register_scheduler_config
from optim_factory.schedules.curves import (
    Curve,
    above_floor,
    half_cosine,
)

# From 1 to 0, as p goes from 0 to 1.
FALLS: dict[str, Callable[[float], float]] = {
    "linear": lambda p: 1 - p,
    "cosine": half_cosine,
    "1-sqrt": lambda p: 1 - math.sqrt(p),
    "exponential": lambda p: 2 * 0.5**p - 1,
}


@register_scheduler_config("warmup_stable_decay")
@dataclass
class WarmupStableDecaySchedulerConfig(DecayKeys):
    """The full rate for most of the run, then a short decay."""

    scheduler_type: str = setting("warmup_stable_decay", "The registered schedule.")
    num_decay_steps: int | float | None = setting(
        None,
        "The decay's length. Omitted: what the stable part leaves, or a tenth of the horizon.",
        ge=0,
    )
    num_stable_steps: int | None = setting(
        None, "Updates at the full rate. Omitted: as many as fit before the decay.", ge=0
    )
    stable_ratio: float | None = setting(
        None, "`num_stable_steps` as a share of the updates after warm-up.", ge=0, le=1
    )
    decay_shape: str = setting(
        "cosine", "The shape of the decay.", choices=("cosine", "linear", "1-sqrt", "exponential")
    )
    _: KW_ONLY
    decay_ratio: float | None = setting(
        None, "`num_decay_steps` as a share of the horizon, to the nearest update.", ge=0, le=1
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if 0 < (length := self.num_decay_steps or 0) < 1:
            problem, fix = "is less than one update", "For a share of the horizon, use decay_ratio."
            raise ConfigError(problem, fix=fix, key="num_decay_steps", value=length)
        at_most_one(self, "num_stable_steps", "stable_ratio")
        if has_ratio := self.decay_ratio is not None:
            at_most_one(self, "num_decay_steps", "decay_ratio")
        if has_ratio or self.num_decay_steps is not None:
            at_most_one(self, "decay_end_step", "num_stable_steps", "stable_ratio")


@register_scheduler("warmup_stable_decay")
def warmup_stable_decay(config: WarmupStableDecaySchedulerConfig) -> Curve:
    """1, then a fall to r."""
    start, length = _final_decay(config)

    def curve(t: int) -> float:
        if t >= start + length:
            return config.floor()
        if t < start:
            return 1.0
        return above_floor(config, FALLS[config.decay_shape]((t - start) / length))

    return curve


def _final_decay(config: WarmupStableDecaySchedulerConfig) -> tuple[float, float]:
    """Where the decay starts, and its length."""
    warmup, stable, length = config.warmup_length(), config.num_stable_steps, config.num_decay_steps
    if (ratio := config.decay_ratio) is not None:
        length = round(ratio * config.horizon())
    if config.stable_ratio is not None:
        stable = int(config.stable_ratio * max(0, config.decay_end() - warmup))
    if stable is not None:
        return warmup + stable, config.decay_end() - warmup - stable if length is None else length
    length = config.horizon() // 10 if length is None else length
    return config.decay_end() - length, length
