"""The keys that schedules share. Each schedule's own are beside its curve."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

from optim_factory.config.settings import Settings, at_most_one, setting, type_name
from optim_factory.errors import ConfigError
from optim_factory.registry import SCHEDULERS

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
        self._respell("scheduler_type", type_name(self, SCHEDULERS))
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
