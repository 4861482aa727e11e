"""The one schedule with a memory: it cuts the learning rate when a metric stops improving."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple, SupportsFloat

from torch.optim.lr_scheduler import ReduceLROnPlateau

from optim_factory.config import setting
from optim_factory.config.scheduler import FloorKeys
from optim_factory.plan.records import BASE_GROUP
from optim_factory.registry import register_scheduler, register_scheduler_config
from optim_factory.schedules.curves import Curve
from optim_factory.schedules.lr_scheduler import Scheduler
from optim_factory.schedules.run_schedule import RunSchedule
from optim_factory.schedules.saved_state import Details, settings_of
from optim_factory.schedules.warmup import floor_of


@register_scheduler_config("reduce_on_plateau")
@dataclass
class PlateauSchedulerConfig(FloorKeys):
    """Cuts the learning rate when the metric given to `scheduler.step(metric)` stops improving."""

    scheduler_type: str = setting("reduce_on_plateau", "The registered schedule.")
    mode: str = setting(
        "min", "The direction in which the metric improves.", choices=("min", "max")
    )
    factor: float = setting(0.1, "Each cut multiplies the learning rate by this.", ge=0, lt=1)
    patience: int = setting(10, "Evaluations without improvement before a cut.", ge=0)
    threshold: float = setting(1e-4, "The least change that counts as improvement.", ge=0)
    threshold_mode: str = setting(
        "rel", "Whether `threshold` is a share of the best metric.", choices=("rel", "abs")
    )
    cooldown: int = setting(0, "Evaluations to ignore after a cut.", ge=0)
    eps: float = setting(1e-8, "A cut that moves every learning rate by less is not made.", ge=0)


@register_scheduler("reduce_on_plateau")
def before_cuts(config: PlateauSchedulerConfig) -> Curve:
    """1. The cuts depend on metrics, so the scheduler applies them."""
    return lambda t: 1.0


class History(NamedTuple):
    scale: float = 1.0
    best: float | None = None
    misses: int = 0
    cooldown_left: int = 0


class PlateauScheduler(Scheduler, ReduceLROnPlateau):
    """Follows torch's `ReduceLROnPlateau`, with one multiplier for all groups and a warm-up.

    Trainers look for that class, and then call `step(metric)` after an evaluation and never after
    an update. So this one counts updates from the optimizer itself.
    """

    config: PlateauSchedulerConfig
    _history = History()

    def step(self, metrics: SupportsFloat | None = None) -> None:  # type: ignore[override]
        """Takes a metric. Without one, it moves on only if the optimizer has never stepped."""
        if metrics is not None:
            self._catch_up()
            self._updates_since_step = 0
            self._history = self._history_after(float(metrics))
            self._write()
        elif not self._has_seen_update:
            self._advance()

    def multiplier(self, t: int) -> float:
        return super().multiplier(t) * self._history.scale

    def _multiplier_of(self, group: str) -> float:
        is_cut = self._schedule.schedule_of(group).scheduler is None
        scale = self._history.scale if is_cut else 1
        return self._schedule.multiplier(self.last_epoch, group) * scale

    def _history_after(self, metric: float) -> History:
        scale, best, misses, cooldown_left = self._history
        best, misses = (metric, 0) if self._improves(metric) else (best, misses + 1)
        if cooldown_left:
            return History(scale, best, 0, cooldown_left - 1)
        if misses > self.config.patience:
            return History(self._cut(scale), best, 0, self.config.cooldown)
        return History(scale, best, misses, 0)

    def _cut(self, scale: float) -> float:
        config, rate = self.config, self._schedule.learning_rate
        lower = max(scale * config.factor, floor_of(config, rate))
        is_warm = self.last_epoch >= self._schedule.track_of(BASE_GROUP).section.warmup_length()
        highest = max(rate, *map(float, self.base_lrs))
        return lower if is_warm and (scale - lower) * highest > config.eps else scale

    def _improves(self, metric: float) -> bool:
        config, best = self.config, self._history.best
        sign = 1 if config.mode == "max" else -1
        if best is None:
            return sign * metric > -math.inf
        margin = config.threshold * (abs(best) if config.threshold_mode == "rel" else 1)
        return sign * (metric - best) > margin

    def _end_update(self) -> None:
        super()._end_update()
        self._follow_edits()
        self._advance()

    def _warn_if_not_stepped(self) -> None:
        """Updates move this schedule on their own."""

    def _details(self) -> Details:
        return super()._details() | {"plateau": self._history._asdict()}

    def _read(self, details: Details, schedule: RunSchedule) -> dict[str, Any]:
        if (settings := details["settings"]) is None:
            return {}
        if settings["scheduler_type"] != self.config.scheduler_type:
            return {"_history": History()}
        saved = details["plateau"]
        is_comparable = settings["mode"] == settings_of(schedule.config)["mode"]
        best = float(saved["best"]) if is_comparable and saved["best"] is not None else None
        counts = int(saved["misses"]), int(saved["cooldown_left"])
        return {"_history": History(float(saved["scale"]), best, *counts)}

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_history": tuple(self._history)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"_history": History(*state["_history"])})
