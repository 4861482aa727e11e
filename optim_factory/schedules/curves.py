"""What schedules share. A curve maps the 0-based update index t to a multiplier on the rate.

W is the warm-up's length. A registered curve covers t ≥ W; `full_curve` adds the rest.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass

from optim_factory.config import SchedulerConfig
from optim_factory.config.scheduler import DecayKeys, FloorKeys
from optim_factory.errors import ConfigError
from optim_factory.registry import SCHEDULERS

Curve = Callable[[int], float]


@dataclass
class OwnWarmupKeys(FloorKeys):
    """A schedule whose curve covers the warm-up too. Its builder gets `lr_start` as a ratio."""


def half_cosine(p: float) -> float:
    return (1 + math.cos(math.pi * p)) / 2


# From 0 to 1, as p goes from 0 to 1.
RISES: dict[str, Callable[[float], float]] = {
    "linear": lambda p: p,
    "cosine": lambda p: 1 - half_cosine(p),
    "1-sqrt": lambda p: 1 - math.sqrt(1 - p),
}


def full_curve(settings: SchedulerConfig, learning_rate: float) -> Curve:
    """Warm-up, then the registered curve, then its last value.

    A curve's builder knows no rate, so it gets a copy of the settings with every ratio worked out.
    """
    config = copy.copy(settings)
    config.num_warmup_steps = math.ceil(config.warmup_length())
    start = _share(config, "lr_start", learning_rate)
    if isinstance(config, FloorKeys):
        config.min_lr_ratio = floor_of(config, learning_rate)
    if has_own_warmup := isinstance(config, OwnWarmupKeys):
        config.lr_start = start
    curve = SCHEDULERS.builder(config.scheduler_type)(config)
    if not callable(curve):
        raise TypeError(
            f"The builder of the schedule {config.scheduler_type!r} must return a function from "
            f"the update to a multiplier, not {type(curve).__name__}."
        )
    warmup = config.warmup_length()
    # A warm-up that fills the whole horizon still hands over to the curve.
    last = max(config.num_training_steps, int(warmup) + 1) if config.num_training_steps else None

    def multiplier(t: int) -> float:
        if t >= warmup or has_own_warmup:
            return float(curve(min(t, last or t)))
        rise = RISES[config.warmup_shape]
        if start is None:
            return rise((t + 1) / (warmup + 1))
        return start + (1 - start) * rise(t / warmup)

    def checked(t: int) -> float:
        factor = config.peak_scale * multiplier(t)
        if not 0 <= factor < math.inf:
            raise ConfigError(
                f"gives the multiplier {factor} at update {t}",
                fix="Its function must return a finite number that is at least 0.",
                key="scheduler_type",
                value=config.scheduler_type,
            )
        return factor

    return checked


def floor_of(config: FloorKeys, learning_rate: float) -> float:
    """r, the lowest multiplier."""
    share = _share(config, "min_lr", learning_rate)
    return config.floor() if share is None else share


def _share(config: SchedulerConfig, key: str, learning_rate: float) -> float | None:
    rate: float | None = getattr(config, key)
    if rate and rate > learning_rate:
        problem = f"is above the learning rate, {learning_rate}"
        raise ConfigError(problem, fix="Lower it, or raise the rate.", key=key, value=rate)
    return rate and rate / learning_rate


def above_floor(config: FloorKeys, height: float) -> float:
    return config.floor() + (1 - config.floor()) * height


def progress_of(config: DecayKeys) -> Curve:
    """p: 0 where the warm-up ends, and 1 from the end of the decay on."""
    warmup, end = config.warmup_length(), config.decay_end()
    if end < warmup and config.decay_end_step is not None:
        return lambda t: 1.0
    return lambda t: min(1.0, (t - warmup) / (end - warmup if end > warmup else 1))


def remaining_of(config: DecayKeys) -> Curve:
    """1 − p, and 0 where the warm-up leaves no room for a decay."""
    warmup, end = config.warmup_length(), config.decay_end()
    return lambda t: (end - t) / (end - warmup) if t < end else 0.0
