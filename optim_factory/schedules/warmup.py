"""The warm-up that precedes every curve, and the three schedule types that bring their own."""

from __future__ import annotations

import bisect
import copy
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass

from optim_factory.config import SchedulerConfig, setting
from optim_factory.config.scheduler import DecayKeys, FloorKeys
from optim_factory.errors import ConfigError
from optim_factory.registry import SCHEDULERS, register_scheduler, register_scheduler_config
from optim_factory.schedules.curves import (
    DECAY_SHAPES,
    Curve,
    above_floor,
    half_cosine,
    progress_of,
)

# From 0 to 1, as p goes from 0 to 1.
WARMUP_SHAPES: dict[str, Callable[[float], float]] = {
    "linear": lambda p: p,
    "cosine": lambda p: 1 - half_cosine(p),
    "1-sqrt": lambda p: 1 - math.sqrt(1 - p),
}


@dataclass
class OwnWarmupKeys(FloorKeys):
    """A schedule whose curve covers the warm-up too. Its builder gets `lr_start` as a ratio."""


def _warm_up(shape: str, start: float | None, t: float, length: float) -> float:
    """Without a multiplier to start from, the first update is already above zero."""
    if start is None:
        return WARMUP_SHAPES[shape]((t + 1) / (length + 1))
    return start + (1 - start) * WARMUP_SHAPES[shape](t / length)


def full_curve(settings: SchedulerConfig, learning_rate: float) -> Curve:
    """Warm-up, then the registered curve, then its last value.

    A curve's builder is given no learning rate, so its copy of the config has `min_lr` as a ratio.
    """
    config = copy.copy(settings)
    config.num_warmup_steps = math.ceil(config.warmup_length())
    start = _as_multiplier(config, "lr_start", learning_rate)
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
    # A warm-up that fills the whole run still hands over to the curve.
    last = max(config.num_training_steps, int(warmup) + 1) if config.num_training_steps else None

    def multiplier(t: int) -> float:
        if t >= warmup or has_own_warmup:
            return float(curve(min(t, last or t)))
        return _warm_up(config.warmup_shape, start, t, warmup)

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
    share = _as_multiplier(config, "min_lr", learning_rate)
    return config.floor() if share is None else share


def _as_multiplier(config: SchedulerConfig, key: str, learning_rate: float) -> float | None:
    rate: float | None = getattr(config, key)
    if rate and rate > learning_rate:
        problem = f"is above the learning rate, {learning_rate}"
        raise ConfigError(problem, fix="Lower it, or raise the learning rate.", key=key, value=rate)
    return rate and rate / learning_rate


@register_scheduler_config("cosine_from_one")
@dataclass
class CosineFromOneSchedulerConfig(OwnWarmupKeys):
    """A cosine that is one update ahead, so that the last update runs at `min_lr`."""

    scheduler_type: str = setting("cosine_from_one", "The registered schedule.")
    num_cycles: float = setting(
        0.5, "Full cosine periods from the warm-up to the end.", gt=0, le=1e9
    )


@register_scheduler("cosine_from_one")
def cosine_from_one(config: CosineFromOneSchedulerConfig) -> Curve:
    """(t + 1)/W, then r + (1 − r)(1 + cos πp)/2 with p = (t + 1 − W)/(T − W).

    This is transformers' `cosine_warmup_with_min_lr`.
    """
    warmup, start = config.num_warmup_steps, config.lr_start
    rise = WARMUP_SHAPES[config.warmup_shape]
    length = max(1, config.horizon() - warmup)

    def curve(t: int) -> float:
        if t >= warmup:
            progress = min(1.0, (t + 1 - warmup) / length)
            return above_floor(config, half_cosine(2 * config.num_cycles * progress))
        if start is None:
            return rise((t + 1) / warmup)
        return start + (1 - start) * rise(t / max(1, warmup - 1))

    return curve


@register_scheduler_config("deepspeed_warmup")
@dataclass
class DeepSpeedWarmupSchedulerConfig(OwnWarmupKeys):
    """DeepSpeed's schedules: a warm-up that is logarithmic by default and runs one update late."""

    scheduler_type: str = setting("deepspeed_warmup", "The registered schedule.")
    warmup_shape: str = setting("log", "The shape of the warm-up.", choices=("log", "linear"))
    decay_shape: str = setting(
        "cosine", "What follows the warm-up.", choices=("constant", "linear", "cosine")
    )


@register_scheduler("deepspeed_warmup")
def deepspeed_warmup(config: DeepSpeedWarmupSchedulerConfig) -> Curve:
    """ln t/ln W or (t − 1)/W up to t = W, where W is at least 2. Then the decay."""
    warmup, start, shape = max(2, config.num_warmup_steps), config.lr_start or 0, config.decay_shape
    end = 0 if shape == "constant" else config.horizon()
    length = max(1, end - warmup)

    def curve(t: int) -> float:
        if t == 0:
            return 0.0 if shape == "cosine" else start
        if t <= warmup:
            height = math.log(t, warmup) if config.warmup_shape == "log" else (t - 1) / warmup
            return start + (1 - start) * height
        if shape == "cosine":
            return above_floor(config, half_cosine(min(1.0, (t - warmup) / length)))
        return above_floor(config, max(0, end + 1 - t) / length) if shape == "linear" else 1.0

    return curve


@register_scheduler_config("growing_batch")
@dataclass
class GrowingBatchSchedulerConfig(DecayKeys, OwnWarmupKeys):
    """Megatron's warm-up and decay, whose lengths count batches of the final size."""

    scheduler_type: str = setting("growing_batch", "The registered schedule.")
    batch_sizes: list[list[int]] | None = setting(
        None, "Pairs of [update, the batch size from then on], from update 0. Omitted: one size."
    )
    decay_shape: str = setting(
        "cosine", "What follows the warm-up.", choices=("constant", "linear", "cosine")
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        pairs = self.batch_sizes or [[0, 1]]
        starts = [pair[0] for pair in pairs if len(pair) == 2 and pair[1] > 0]
        if len(starts) < len(pairs) or starts[0] != 0 or starts != sorted(set(starts)):
            problem = "needs rising updates from 0 on, each with a positive size"
            fix = "Write pairs such as [[0, 16], [100, 32]]."
            raise ConfigError(problem, fix=fix, key="batch_sizes", value=pairs)


@register_scheduler("growing_batch")
def growing_batch(config: GrowingBatchSchedulerConfig) -> Curve:
    """The usual warm-up and decay, with t the samples so far over the final batch size."""
    starts, sizes = zip(*config.batch_sizes or [[0, 1]], strict=True)
    spans = (size * (end - at) for at, end, size in zip(starts, starts[1:], sizes, strict=False))
    samples = [0, *itertools.accumulate(spans)]
    warmup = config.warmup_length()
    progress = None if config.decay_shape == "constant" else progress_of(config)

    def curve(t: int) -> float:
        index = bisect.bisect(starts, t) - 1
        batches = (samples[index] + (t - starts[index]) * sizes[index]) / sizes[-1]
        if batches < warmup:
            return _warm_up(config.warmup_shape, config.lr_start, batches, warmup)
        if progress is None:
            return 1.0
        return above_floor(config, DECAY_SHAPES[config.decay_shape](progress(batches)))

    return curve
