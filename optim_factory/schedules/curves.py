"""The schedule types, each with its config. A curve maps an update to a learning-rate multiplier.

The symbols are those of the manual's formulas: t is the 0-based update, W the warm-up's length,
p the share of the decay that is over, and r the lowest multiplier. `warmup.py` adds the warm-up.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import ClassVar

from optim_factory.config import SchedulerConfig, setting
from optim_factory.config.scheduler import DecayKeys, FloorKeys
from optim_factory.config.settings import at_most_one
from optim_factory.errors import ConfigError
from optim_factory.registry import register_scheduler, register_scheduler_config

Curve = Callable[[int], float]


def half_cosine(p: float) -> float:
    return (1 + math.cos(math.pi * p)) / 2


# From 1 to 0, as p goes from 0 to 1.
DECAY_SHAPES: dict[str, Callable[[float], float]] = {
    "linear": lambda p: 1 - p,
    "cosine": half_cosine,
    "1-sqrt": lambda p: 1 - math.sqrt(p),
    "exponential": lambda p: 2 * 0.5**p - 1,
}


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


@register_scheduler_config("cosine")
@dataclass
class CosineSchedulerConfig(DecayKeys):
    """Half a cosine wave down to `min_lr`, or to a tenth of the peak learning rate."""

    default_floor: ClassVar[float] = 0.1

    num_cycles: float = setting(
        0.5, "Full cosine periods from the warm-up to the end.", gt=0, le=1e9
    )


@register_scheduler("cosine")
def cosine(config: CosineSchedulerConfig) -> Curve:
    """r + (1 − r)(1 + cos πp)/2, for the default half cycle."""
    progress = progress_of(config)
    return lambda t: above_floor(config, half_cosine(2 * config.num_cycles * progress(t)))


@register_scheduler_config("constant")
@dataclass
class ConstantSchedulerConfig(SchedulerConfig):
    """The peak learning rate after warm-up."""

    scheduler_type: str = setting("constant", "The registered schedule.")


@register_scheduler("constant")
def constant(config: SchedulerConfig) -> Curve:
    """1"""
    return lambda t: 1.0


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


@register_scheduler_config("step")
@dataclass
class StepSchedulerConfig(SchedulerConfig):
    """Multiplies the learning rate by `gamma` at fixed intervals."""

    scheduler_type: str = setting("step", "The registered schedule.")
    step_size: int = setting(10_000, "Updates between cuts.", gt=0)
    gamma: float = setting(0.1, "Each cut multiplies the learning rate by this.", ge=0, le=1)


@register_scheduler("step")
def step(config: StepSchedulerConfig) -> Curve:
    """γ^⌊t / step_size⌋"""
    return lambda t: config.gamma ** (t // config.step_size)


@register_scheduler_config("inverse_sqrt")
@dataclass
class InverseSqrtSchedulerConfig(DecayKeys):
    """Falls with the square root of the update index, and needs no `num_training_steps`."""

    scheduler_type: str = setting("inverse_sqrt", "The registered schedule.")
    timescale: int | None = setting(
        None,
        "Updates after warm-up until the multiplier is 1/√2. Omitted: the warm-up's length.",
        gt=0,
    )


@register_scheduler("inverse_sqrt")
def inverse_sqrt(config: InverseSqrtSchedulerConfig) -> Curve:
    """max(r, √(τ / (τ + t − W))), which is √(W/t) for the default τ = W."""
    warmup = config.warmup_length()
    timescale = config.timescale or max(warmup, 1)
    shift = config.timescale - warmup if config.timescale else 0
    end = math.inf if config.decay_end_step is None else config.decay_end_step
    return lambda t: max(config.floor(), math.sqrt(timescale / max(t + shift, 1)) * (t <= end))


@register_scheduler_config("cosine_with_restarts")
@dataclass
class CosineRestartsSchedulerConfig(DecayKeys):
    """Equal cosine decays, each from the peak learning rate."""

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


@register_scheduler_config("cyclic_cosine")
@dataclass
class CyclicCosineSchedulerConfig(FloorKeys):
    """One long cosine decay, then shorter ones, each from the peak learning rate."""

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


@register_scheduler_config("warmup_stable_decay")
@dataclass
class WarmupStableDecaySchedulerConfig(DecayKeys):
    """The peak learning rate for most of the run, then a short decay."""

    scheduler_type: str = setting("warmup_stable_decay", "The registered schedule.")
    num_decay_steps: int | float | None = setting(
        None,
        "The decay's length. Omitted: what the stable part leaves, or a tenth of the run.",
        ge=0,
    )
    num_stable_steps: int | None = setting(
        None, "Updates at the peak learning rate. Omitted: as many as fit before the decay.", ge=0
    )
    stable_ratio: float | None = setting(
        None, "`num_stable_steps` as a share of the updates after warm-up.", ge=0, le=1
    )
    decay_shape: str = setting(
        "cosine", "The shape of the decay.", choices=("cosine", "linear", "1-sqrt", "exponential")
    )
    _: KW_ONLY
    decay_ratio: float | None = setting(
        None, "`num_decay_steps` as a share of the run, to the nearest update.", ge=0, le=1
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if 0 < (length := self.num_decay_steps or 0) < 1:
            problem, fix = "is less than one update", "For a share of the run, use decay_ratio."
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
        return above_floor(config, DECAY_SHAPES[config.decay_shape]((t - start) / length))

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
