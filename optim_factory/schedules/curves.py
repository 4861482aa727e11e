"""The schedules: pure functions from the 0-based update index t to a multiplier on the rate.

W is the warm-up's length. A registered curve covers t ≥ W; `full_curve` adds the rest.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Callable

from optim_factory.config import (
    CosineRestartsSchedulerConfig,
    CosineSchedulerConfig,
    CyclicCosineSchedulerConfig,
    InverseSqrtSchedulerConfig,
    LinearSchedulerConfig,
    PolynomialSchedulerConfig,
    SchedulerConfig,
    StepSchedulerConfig,
    WarmupStableDecaySchedulerConfig,
)
from optim_factory.config.scheduler import DecayKeys, FloorKeys
from optim_factory.errors import ConfigError
from optim_factory.registry import SCHEDULERS, register_scheduler

Curve = Callable[[int], float]


def half_cosine(p: float) -> float:
    return (1 + math.cos(math.pi * p)) / 2


# Shapes between 0 and 1, as p goes from 0 to 1.
RISES: dict[str, Callable[[float], float]] = {
    "linear": lambda p: p,
    "cosine": lambda p: 1 - half_cosine(p),
    "1-sqrt": lambda p: 1 - math.sqrt(1 - p),
}
FALLS: dict[str, Callable[[float], float]] = {
    "linear": lambda p: 1 - p,
    "cosine": half_cosine,
    "1-sqrt": lambda p: 1 - math.sqrt(p),
    "exponential": lambda p: 2 * 0.5**p - 1,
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
    curve = SCHEDULERS.builder(config.scheduler_type)(config)
    if not callable(curve):
        raise TypeError(
            f"The builder of the schedule {config.scheduler_type!r} must return a function from "
            f"the update to a multiplier, not {type(curve).__name__}."
        )
    warmup, rise = config.warmup_length(), RISES[config.warmup_shape]
    # A warm-up that fills the whole horizon still hands over to the curve.
    last = max(config.num_training_steps, int(warmup) + 1) if config.num_training_steps else None

    def multiplier(t: int) -> float:
        if t >= warmup:
            return float(curve(min(t, last or t)))
        if start is None:
            return rise((t + 1) / (warmup + 1))
        return start + (1 - start) * rise(t / warmup)

    return lambda t: config.peak_scale * multiplier(t)


def floor_of(config: FloorKeys, learning_rate: float) -> float:
    """r, the lowest multiplier."""
    share = _share(config, "min_lr", learning_rate)
    return config.floor() if share is None else share


@register_scheduler("constant", "reduce_on_plateau")
def constant(config: SchedulerConfig) -> Curve:
    """1. A plateau's cuts depend on metrics, so its scheduler applies them."""
    return lambda t: 1.0


@register_scheduler("step")
def step(config: StepSchedulerConfig) -> Curve:
    """γ^⌊t / step_size⌋"""
    return lambda t: config.gamma ** (t // config.step_size)


@register_scheduler("cosine")
def cosine(config: CosineSchedulerConfig) -> Curve:
    """r + (1 − r)(1 + cos πp)/2, for the default half cycle."""
    progress = _progress(config)
    return lambda t: _above_floor(config, half_cosine(2 * config.num_cycles * progress(t)))


@register_scheduler("linear")
def linear(config: LinearSchedulerConfig) -> Curve:
    """r + (1 − r)(1 − p), or max(r, 1 − p)."""
    remaining = _remaining(config)
    if config.clip_at_min_lr:
        return lambda t: max(config.floor(), remaining(t))
    return lambda t: _above_floor(config, remaining(t))


@register_scheduler("polynomial")
def polynomial(config: PolynomialSchedulerConfig) -> Curve:
    """r + (1 − r)(1 − p)^power"""
    remaining = _remaining(config)
    return lambda t: _above_floor(config, remaining(t) ** config.power)


@register_scheduler("inverse_sqrt")
def inverse_sqrt(config: InverseSqrtSchedulerConfig) -> Curve:
    """max(r, √(τ / (τ + t − W))), which is √(W/t) for the default τ = W."""
    warmup = config.warmup_length()
    timescale = config.timescale or max(warmup, 1)
    shift = config.timescale - warmup if config.timescale else 0
    end = math.inf if config.decay_end_step is None else config.decay_end_step
    return lambda t: max(config.floor(), math.sqrt(timescale / max(t + shift, 1)) * (t <= end))


@register_scheduler("cosine_with_restarts")
def cosine_with_restarts(config: CosineRestartsSchedulerConfig) -> Curve:
    """A cosine decay over each of `num_cycles` equal parts of p, and r at the end."""
    progress = _progress(config)

    def curve(t: int) -> float:
        p = progress(t)
        return _above_floor(config, half_cosine(config.num_cycles * p % 1) if p < 1 else 0.0)

    return curve


@register_scheduler("cyclic_cosine")
def cyclic_cosine(config: CyclicCosineSchedulerConfig) -> Curve:
    """A cosine decay over the first cycle, then one over each later cycle."""
    warmup = config.warmup_length()
    first = config.first_cycle_steps or max(1, (config.horizon() - warmup) // 2)
    later = config.cycle_steps or max(1, (config.horizon() - warmup) // 4)

    def curve(t: int) -> float:
        elapsed = t - warmup
        p = elapsed / first if elapsed < first else (elapsed - first) % later / later
        return _above_floor(config, half_cosine(p))

    return curve


@register_scheduler("warmup_stable_decay")
def warmup_stable_decay(config: WarmupStableDecaySchedulerConfig) -> Curve:
    """1, then a fall to r."""
    start, length = _final_decay(config)

    def curve(t: int) -> float:
        if t >= start + length:
            return config.floor()
        if t < start:
            return 1.0
        return _above_floor(config, FALLS[config.decay_shape]((t - start) / length))

    return curve


def _final_decay(config: WarmupStableDecaySchedulerConfig) -> tuple[float, float]:
    """Where the decay starts, and its length."""
    warmup, stable, length = config.warmup_length(), config.num_stable_steps, config.num_decay_steps
    if config.stable_ratio is not None:
        stable = int(config.stable_ratio * max(0, config.decay_end() - warmup))
    if stable is not None:
        return warmup + stable, config.decay_end() - warmup - stable if length is None else length
    length = config.horizon() // 10 if length is None else length
    return config.decay_end() - length, length


def _share(config: SchedulerConfig, key: str, learning_rate: float) -> float | None:
    rate: float | None = getattr(config, key)
    if rate and rate > learning_rate:
        problem = f"is above the learning rate, {learning_rate}"
        raise ConfigError(problem, fix="Lower it, or raise the rate.", key=key, value=rate)
    return rate and rate / learning_rate


def _above_floor(config: FloorKeys, height: float) -> float:
    return config.floor() + (1 - config.floor()) * height


def _progress(config: DecayKeys) -> Curve:
    """p: 0 where the warm-up ends, and 1 from the end of the decay on."""
    warmup, end = config.warmup_length(), config.decay_end()
    if end < warmup and config.decay_end_step is not None:
        return lambda t: 1.0
    return lambda t: min(1.0, (t - warmup) / (end - warmup if end > warmup else 1))


def _remaining(config: DecayKeys) -> Curve:
    """1 − p, and 0 where the warm-up leaves no room for a decay."""
    warmup, end = config.warmup_length(), config.decay_end()
    return lambda t: (end - t) / (end - warmup) if t < end else 0.0
