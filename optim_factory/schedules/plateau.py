"""The one schedule with a memory: it cuts the rate when a metric stops improving."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, SupportsFloat

from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from optim_factory.config import PlateauSchedulerConfig
from optim_factory.errors import CheckpointError
from optim_factory.schedules.scheduler import Scheduler


@dataclasses.dataclass
class _History:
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

    def __init__(
        self,
        optimizer: Optimizer,
        config: PlateauSchedulerConfig,
        start: float | None,
        learning_rate: float,
    ) -> None:
        self._history = _History()
        self._learning_rate = learning_rate
        self._is_updating = False
        super().__init__(optimizer, config, start)

    def step(self, metrics: SupportsFloat | None = None) -> None:  # type: ignore[override]
        """Takes a metric. Without one it does nothing in training, and previews the warm-up."""
        if metrics is not None:
            self._update_is_pending = False
            self._observe(float(metrics))
            self._write_rates()
        elif not self._has_seen_update:
            self._move_to(self.last_epoch + 1)

    def multiplier(self, t: int) -> float:
        is_warm = t >= self.config.warmup_length()
        return super().multiplier(t) * (self._history.scale if is_warm else 1.0)

    def _observe(self, metric: float) -> None:
        config, history = self.config, self._history
        if self._improves(metric):
            history.best, history.misses = metric, 0
        else:
            history.misses += 1
        if history.cooldown_left:
            history.cooldown_left, history.misses = history.cooldown_left - 1, 0
        if history.misses > config.patience:
            history.cooldown_left, history.misses = config.cooldown, 0
            scale = max(history.scale * config.factor, config.floor())
            if (history.scale - scale) * self._learning_rate > config.eps:
                history.scale = scale

    def _improves(self, metric: float) -> bool:
        config, best = self.config, self._history.best
        sign = 1 if config.mode == "max" else -1
        if best is None:
            return sign * metric > -math.inf
        margin = config.threshold * (abs(best) if config.threshold_mode == "rel" else 1)
        return sign * (metric - best) > margin

    def _attach(self) -> None:
        super()._attach()
        self._hook(Optimizer.register_step_post_hook, self._after_update)

    def _before_update(self) -> None:
        self._is_updating = not self._is_dry_run()
        super()._before_update()

    def _after_update(self) -> None:
        if self._is_updating:
            self._is_updating = False
            self._move_to(self.last_epoch + 1)

    def _details(self) -> dict[str, Any]:
        return super()._details() | {"plateau": dataclasses.asdict(self._history)}

    def _read_details(self, details: Mapping[str, Any]) -> dict[str, Any]:
        settings = details.get("settings", {})
        if (
            "plateau" not in details
            and settings.get("scheduler_type") != self.config.scheduler_type
        ):
            return {"_history": _History()}  # The run switches to this schedule now.
        try:
            saved = details["plateau"]
            best = saved["best"] if settings.get("mode") == self.config.mode else None
            history = _History(
                float(saved["scale"]),
                None if best is None else float(best),
                int(saved["misses"]),
                int(saved["cooldown_left"]),
            )
        except (KeyError, TypeError, ValueError) as error:
            message = f"The scheduler's state has a missing or damaged plateau history ({error!r})."
            raise CheckpointError(message) from None
        return {"_history": history}
