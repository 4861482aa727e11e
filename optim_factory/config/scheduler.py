"""The keys of each schedule. The formulas are in `optim_factory.schedules.curves`."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

from optim_factory.config.settings import Settings, at_most_one, setting, type_name
from optim_factory.errors import ConfigError
from optim_factory.registry import SCHEDULERS, register_scheduler_config

_ROUNDINGS: dict[str, Callable[[float], float]] = {
    "up": math.ceil,
    "down": math.floor,
    "exact": float,
}


@dataclass
class SchedulerConfig(Settings):
    """What every schedule takes: the horizon and the warm-up."""

    scheduler_type: str = setting("cosine", "The registered schedule.")
    num_warmup_steps: int = setting(0, "Updates of warm-up.", ge=0)
    num_training_steps: int | None = setting(
        None, "The horizon, in updates. Omitted or 0: given to `build_scheduler`, or none.", ge=0
    )
    warmup_ratio: float | None = setting(None, "Warm-up as a share of the horizon.", ge=0, le=1)
    warmup_rounding: str = setting(
        "up", "How `warmup_ratio` becomes a number of updates.", choices=tuple(_ROUNDINGS)
    )
    warmup_shape: str = setting(
        "linear", "The shape of the warm-up.", choices=("linear", "cosine", "1-sqrt")
    )
    lr_start: float | None = setting(
        None, "The first update's rate. Omitted: one warm-up step above zero.", ge=0
    )
    peak_scale: float = setting(1.0, "Multiplies the whole curve, warm-up included.", gt=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.scheduler_type = type_name(self, SCHEDULERS)
        if self.num_warmup_steps and self.warmup_ratio:
            at_most_one(self, "num_warmup_steps", "warmup_ratio")

    def horizon(self) -> int:
        """`num_training_steps`, for a formula that cannot do without it."""
        if not self.num_training_steps:
            raise ConfigError(
                f"this {self.scheduler_type} schedule needs a horizon",
                fix="Set it, or pass num_training_steps= to build_scheduler.",
                key="num_training_steps",
                value=self.num_training_steps,
            )
        return self.num_training_steps

    def warmup_length(self) -> float:
        """The warm-up in updates, whichever way it was given."""
        if not self.warmup_ratio:
            return self.num_warmup_steps
        return _ROUNDINGS[self.warmup_rounding](self.horizon() * self.warmup_ratio)


@dataclass
class FloorKeys(SchedulerConfig):
    """A schedule with a lowest rate."""

    default_floor: ClassVar[float] = 0.0

    min_lr: float | None = setting(None, "The lowest rate, on the scale of `learning_rate`.", ge=0)
    min_lr_ratio: float | None = setting(None, "The lowest rate as a multiplier.", ge=0, le=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        at_most_one(self, "min_lr", "min_lr_ratio")

    def floor(self) -> float:
        """The lowest multiplier. A curve's builder finds `min_lr` turned into `min_lr_ratio`."""
        return self.default_floor if self.min_lr_ratio is None else self.min_lr_ratio


@dataclass
class DecayKeys(FloorKeys):
    """A schedule that reaches its lowest rate at a known update."""

    decay_end_step: int | None = setting(
        None, "The update at which the decay ends. Omitted: the horizon.", ge=0
    )

    def decay_end(self) -> int:
        return self.horizon() if self.decay_end_step is None else self.decay_end_step


@register_scheduler_config("constant")
@dataclass
class ConstantSchedulerConfig(SchedulerConfig):
    """The full rate after warm-up."""

    scheduler_type: str = setting("constant", "The registered schedule.")


@register_scheduler_config("step")
@dataclass
class StepSchedulerConfig(SchedulerConfig):
    """Multiplies the rate by `gamma` at fixed intervals."""

    scheduler_type: str = setting("step", "The registered schedule.")
    step_size: int = setting(10_000, "Updates between cuts.", gt=0)
    gamma: float = setting(0.1, "The factor of each cut.", ge=0, le=1)


@register_scheduler_config("cosine")
@dataclass
class CosineSchedulerConfig(DecayKeys):
    """Half a cosine wave down to `min_lr`, or to a tenth of the rate."""

    default_floor: ClassVar[float] = 0.1

    num_cycles: float = setting(0.5, "Full waves between the warm-up and the end.", gt=0, le=1e9)


@register_scheduler_config("linear")
@dataclass
class LinearSchedulerConfig(DecayKeys):
    """A straight line down to `min_lr`, or to zero."""

    scheduler_type: str = setting("linear", "The registered schedule.")
    clip_at_min_lr: bool = setting(
        False, "Aim at zero and stop at `min_lr`, rather than aim at it."
    )


@register_scheduler_config("polynomial")
@dataclass
class PolynomialSchedulerConfig(DecayKeys):
    """A power of the remaining share of the decay, down to `min_lr` or zero."""

    scheduler_type: str = setting("polynomial", "The registered schedule.")
    power: float = setting(1.0, "The exponent.", gt=0)


@register_scheduler_config("inverse_sqrt")
@dataclass
class InverseSqrtSchedulerConfig(DecayKeys):
    """Falls with the square root of the update index, and needs no horizon."""

    scheduler_type: str = setting("inverse_sqrt", "The registered schedule.")
    timescale: int | None = setting(
        None, "Updates after warm-up until the rate is 1/√2. Omitted: the warm-up's length.", gt=0
    )


@register_scheduler_config("cosine_with_restarts")
@dataclass
class CosineRestartsSchedulerConfig(DecayKeys):
    """Equal cosine decays, each from the full rate."""

    scheduler_type: str = setting("cosine_with_restarts", "The registered schedule.")
    num_cycles: float = setting(1.0, "The number of decays.", gt=0)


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


@register_scheduler_config("warmup_stable_decay")
@dataclass
class WarmupStableDecaySchedulerConfig(DecayKeys):
    """The full rate for most of the run, then a short decay."""

    scheduler_type: str = setting("warmup_stable_decay", "The registered schedule.")
    num_decay_steps: int | None = setting(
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

    def __post_init__(self) -> None:
        super().__post_init__()
        at_most_one(self, "num_stable_steps", "stable_ratio")
        if self.num_decay_steps is not None:
            at_most_one(self, "decay_end_step", "num_stable_steps", "stable_ratio")


@register_scheduler_config("reduce_on_plateau")
@dataclass
class PlateauSchedulerConfig(FloorKeys):
    """Cuts the rate when the metric given to `scheduler.step(metric)` stops improving."""

    scheduler_type: str = setting("reduce_on_plateau", "The registered schedule.")
    mode: str = setting(
        "min", "The direction in which the metric improves.", choices=("min", "max")
    )
    factor: float = setting(0.1, "The factor of each cut.", ge=0, lt=1)
    patience: int = setting(10, "Metrics without improvement that pass before a cut.", ge=0)
    threshold: float = setting(1e-4, "The least change that counts as improvement.", ge=0)
    threshold_mode: str = setting(
        "rel", "Whether `threshold` is a share of the best metric.", choices=("rel", "abs")
    )
    cooldown: int = setting(0, "Metrics to let pass after a cut.", ge=0)
    eps: float = setting(1e-8, "A cut that moves `learning_rate` by less is not made.", ge=0)
