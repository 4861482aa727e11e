"""A ramp: the value of one of the optimizer's keys, as a piecewise-linear function of time."""

from __future__ import annotations

import bisect
import sys
from typing import Any, NamedTuple

from optim_factory.config import SchedulerConfig
from optim_factory.config.scheduler import check_order, percentage
from optim_factory.config.values import under


class Ramp(NamedTuple):
    name: str
    """A key, or an item of one: `momentum`, `betas.0`."""
    updates: tuple[float, ...]
    values: tuple[float, ...]
    config_key: str
    """Where the config has it, for errors."""

    @property
    def key(self) -> str:
        return self.name.partition(".")[0]

    @property
    def item(self) -> int | None:
        item = self.name.partition(".")[2]
        return int(item) if item else None

    def at(self, t: int) -> float:
        """The first value holds before the first point, and the last after the last."""
        after = bisect.bisect_right(self.updates, t)
        if after in (0, len(self.updates)):
            return self.values[max(0, after - 1)]
        (t0, t1), (v0, v1) = self.updates[after - 1 : after + 1], self.values[after - 1 : after + 1]
        return v0 + (v1 - v0) * ((t - t0) / (t1 - t0))

    def put(self, value: float, setting: Any) -> Any:
        """The key's whole `setting`, with `value` in this ramp's place."""
        if (item := self.item) is None:
            return value
        return (*setting[:item], value, *setting[item + 1 :])


def ramps_of(section: SchedulerConfig, section_key: str, start: int = 0) -> dict[str, Ramp]:
    """A section's ramps on the run's count, where the section's own count begins at `start`."""
    ramps = {}
    for name, points in (section.ramps or {}).items():
        with under(section_key):
            updates = tuple(start + _update_of(place, section) for place, _ in points)
        key = f"{section_key}.ramps.{name}"
        if not _is_open_ended(section, start):
            check_order(key, points, updates)
        ramps[name] = Ramp(name, updates, tuple(value for _, value in points), key)
    return ramps


def _update_of(place: int | str, section: SchedulerConfig) -> float:
    share = percentage(place)
    return float(place) if share is None else section.horizon() * share / 100


def _is_open_ended(section: SchedulerConfig, start: int) -> bool:
    """`check` stands in the largest horizon for one that the trainer will give."""
    return section.num_training_steps == sys.maxsize - start
