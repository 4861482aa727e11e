"""The keys that schedules share. Each schedule's own are beside its curve."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar

from optim_factory.config.settings import Settings, at_most_one, setting, type_name
from optim_factory.config.values import coerce, is_none, under
from optim_factory.errors import ConfigError
from optim_factory.registry import SCHEDULERS

_ROUNDINGS: dict[str, Callable[[float], float]] = {
    "up": math.ceil,
    "down": math.floor,
    "exact": float,
}

SPELLINGS = (
    ("num_warmup_steps", "warmup_ratio"),
    ("min_lr", "min_lr_ratio"),
    ("num_stable_steps", "stable_ratio"),
    ("num_decay_steps", "decay_ratio"),
)
"""Pairs of keys that say one thing in two ways."""

Point = tuple[int | float | str, float]
"""A ramp's value at an update, or at a share of the total training steps such as "50%"."""


@dataclass
class SchedulerConfig(Settings):
    """The keys that every schedule takes: the total training steps, the warm-up and the ramps."""

    _type_keys: ClassVar[tuple[str, ...]] = ("scheduler_type",)

    scheduler_type: str = setting(
        "cosine",
        "The learning-rate schedule. Omitted: `cosine`, or `constant` for a schedule-free "
        "optimizer.",
    )
    num_warmup_steps: int = setting(0, "The length of the warm-up, in optimizer steps.", ge=0)
    num_training_steps: int | None = setting(
        None,
        "The total training steps. If it is omitted or 0, the trainer or the caller of "
        "`build_scheduler` supplies it.",
        ge=0,
    )
    warmup_ratio: float | None = setting(
        None, "The length of the warm-up, as a fraction of `num_training_steps`.", ge=0, le=1
    )
    warmup_rounding: str = setting(
        "up", "How `warmup_ratio` is rounded to a number of steps.", choices=tuple(_ROUNDINGS)
    )
    warmup_shape: str = setting(
        "linear",
        "The curve along which the learning rate rises during the warm-up.",
        choices=("linear", "cosine", "1-sqrt"),
    )
    lr_start: float | None = setting(
        None,
        "The learning rate at the start of the warm-up. Omitted: one warm-up step above zero.",
        ge=0,
    )
    peak_scale: float = setting(
        1.0, "Multiplies the learning rate at every step, during the warm-up too.", gt=0
    )
    _: KW_ONLY
    # Each value is a list[Point], which OmegaConf.structured would refuse.
    ramps: dict[str, Any] | None = setting(
        None,
        "Changes optimizer keys during the run, such as `momentum: [[0, 0.85], [300, 0.95]]`. Each "
        "point is a step or a percentage of the run, and a value. Between points the value is "
        "interpolated linearly.",
    )
    hold_on_skip: bool = setting(
        False, "Do not advance the schedule when the optimizer skips a step."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        self._respell("scheduler_type", type_name(self, SCHEDULERS))
        if self.num_warmup_steps and self.warmup_ratio:
            at_most_one(self, "num_warmup_steps", "warmup_ratio")
        if ramps := self.ramps:
            with under("ramps"):
                kept = {key: _checked_ramp(key, v) for key, v in ramps.items() if not is_none(v)}
            self._respell("ramps", kept or None)

    def horizon(self) -> int:
        """`num_training_steps`, for a formula that cannot do without it."""
        if not self.num_training_steps:
            raise ConfigError(
                f"this {self.scheduler_type} schedule needs the total training steps",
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
    """The lowest learning rate of a schedule, given in one of two ways."""

    default_floor: ClassVar[float] = 0.0

    min_lr: float | None = setting(
        None,
        "The lowest learning rate. A group with another learning rate keeps the ratio of `min_lr` "
        "to `learning_rate`.",
        ge=0,
    )
    min_lr_ratio: float | None = setting(
        None, "The lowest learning rate, as a fraction of each group's own.", ge=0, le=1
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        at_most_one(self, "min_lr", "min_lr_ratio")

    def floor(self) -> float:
        """The lowest multiplier. A curve's builder finds `min_lr` turned into `min_lr_ratio`."""
        return self.default_floor if self.min_lr_ratio is None else self.min_lr_ratio


@dataclass
class DecayKeys(FloorKeys):
    """The end of the learning-rate decay, for a schedule that has one."""

    decay_end_step: int | float | None = setting(
        None, "The step at which the learning-rate decay ends. Omitted: `num_training_steps`.", ge=0
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if 0 < (end := self.decay_end_step or 0) < 1:
            problem, fix = (
                "counts steps, and is no fraction of the run",
                "Write a step such as 1000.",
            )
            raise ConfigError(problem, fix=fix, key="decay_end_step", value=end)

    def decay_end(self) -> float:
        return self.horizon() if self.decay_end_step is None else self.decay_end_step


def percentage(place: int | float | str) -> float | None:
    """50 for the place "50%", and None for an update."""
    return float(place[:-1]) if isinstance(place, str) else None


def check_order(key: str, points: Sequence[Point], places: Sequence[float]) -> None:
    if any(later <= earlier for earlier, later in itertools.pairwise(places)):
        fix = "Put each point after the one before it. For a jump, use two updates in a row."
        raise ConfigError("the points are out of order", fix=fix, key=key, value=points)


def _checked_ramp(key: str, given: object) -> list[Point]:
    is_group_key = isinstance(key, str) and re.fullmatch(r"\w+(\.(0|[1-9]\d*))?", key)
    if not (is_group_key or key == "weight_average.decay"):
        fix = "Name a key such as momentum, an item such as betas.0, or weight_average.decay."
        raise ConfigError("not a key of an optimizer", fix=fix, key=str(key))
    if key in ("lr", "learning_rate", "initial_lr"):
        fix = "Shape it with scheduler_type and that type's keys."
        raise ConfigError("the learning rate follows the schedule's curve", fix=fix, key=key)
    if isinstance(given, Mapping):  # What an override makes of the name `betas.0`.
        name = f"{key}.{next(iter(given), 0)}"
        fix = f"Write the name in one piece: ramps={{{name}: [[0, 0.8], [100, 0.9]]}}."
        raise ConfigError("expected a list of points", fix=fix, key=key, value=given)
    with under(key):
        points: list[Point] = coerce(given, list[Point])
    if not points or not all(math.isfinite(value) for _, value in points):
        fix = 'Write points such as [[0, 0.85], [300, 0.95]] or [[0, 0.1], ["100%", 0]].'
        raise ConfigError("needs points with finite values", fix=fix, key=key, value=points)
    with under(key):
        points = [(_checked_place(place), value) for place, value in points]
    # Updates cannot be compared with percentages until num_training_steps is known.
    check_order(key, points, [place for place, _ in points if not isinstance(place, str)])
    check_order(key, points, [p for place, _ in points if (p := percentage(place)) is not None])
    return points


def _checked_place(place: int | float | str) -> int | str:
    is_share = isinstance(place, str) and place.strip().endswith("%")
    try:
        number = coerce(str(place).strip()[:-1], float) if is_share else coerce(place, int)
    except ConfigError:
        number = -1
    if not 0 <= number <= (100 if is_share else 2**63):
        fix = 'Write an update such as 300, or a share of the run from "0%" to "100%".'
        raise ConfigError("is neither a step nor a percentage of the run", fix=fix, value=place)
    return str(place).strip() if is_share else int(number)
