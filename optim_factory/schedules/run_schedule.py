"""A run's whole schedule as functions of the update: each lr group's curve, and the ramps."""

from __future__ import annotations

import bisect
import copy
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple, cast

from optim_factory.config import LRGroupConfig, SchedulerConfig
from optim_factory.config.scheduler import check_order, percentage
from optim_factory.config.values import under
from optim_factory.errors import ConfigError
from optim_factory.plan.records import BASE_GROUP
from optim_factory.schedules.curves import Curve
from optim_factory.schedules.warmup import full_curve


class Ramp(NamedTuple):
    """A setting of the parameter groups, as a piecewise-linear function of the update."""

    name: str
    """A key, or an item of one: `momentum`, `betas.0`."""
    updates: tuple[float, ...]
    values: tuple[float, ...]
    config_key: str
    """Where the config has it, for errors."""

    @property
    def key(self) -> str:
        return self.name.partition(".")[0]

    def at(self, t: int) -> float:
        """The first value holds before the first point, and the last after the last."""
        after = bisect.bisect_right(self.updates, t)
        if after in (0, len(self.updates)):
            return self.values[max(0, after - 1)]
        (t0, t1), (v0, v1) = self.updates[after - 1 : after + 1], self.values[after - 1 : after + 1]
        return v0 + (v1 - v0) * ((t - t0) / (t1 - t0))


class GroupSchedule(NamedTuple):
    """When an lr group trains, and its own curve. By default it follows the run's throughout."""

    start_step: int = 0
    stop_step: int | None = None
    scheduler: SchedulerConfig | None = None
    learning_rate: float = 0.0
    """The learning rate that `min_lr` and `lr_start` refer to in its own `scheduler`."""

    @classmethod
    def of(cls, group: LRGroupConfig, learning_rate: float) -> GroupSchedule:
        if group.scheduler is None:
            return cls(group.start_step, group.stop_step)
        scale = 1.0 if group.lr_scale is None else group.lr_scale
        rate = learning_rate * scale if group.lr is None else group.lr
        return cls(group.start_step, group.stop_step, group.scheduler, rate)

    @property
    def is_staged(self) -> bool:
        return self.start_step > 0 or self.stop_step is not None

    @property
    def is_plain(self) -> bool:
        return not self.is_staged and self.scheduler is None

    def is_active(self, t: int) -> bool:
        return self.start_step <= t and (self.stop_step is None or t < self.stop_step)


class Track(NamedTuple):
    """One curve, over updates that count from `start`."""

    start: int
    section: SchedulerConfig
    curve: Curve


class RunSchedule:
    """Pure functions of the update, checked against the total training steps.

    Attributes:
        groups: Every lr group, in the config's order.
        kept_warmups: By group, the length of a warm-up that was over when the run was extended.
        tracks: The curves of `base` and of each group that has another.
    """

    def __init__(
        self,
        config: SchedulerConfig,
        learning_rate: float,
        groups: Mapping[str, GroupSchedule] | None = None,
        kept_warmups: Mapping[str, int] | None = None,
    ) -> None:
        self.config, self.learning_rate = config, learning_rate
        self.groups, self.kept_warmups = dict(groups or {}), dict(kept_warmups or {})
        with under("scheduler"):
            self.tracks = {BASE_GROUP: self._track(BASE_GROUP, 0, config, learning_rate)}
        self._ramps = {BASE_GROUP: _ramps_of(config, "scheduler")}
        for index, (name, group) in enumerate(self.groups.items()):
            self._add(name, group, _key_of(index))

    def schedule_of(self, group: str) -> GroupSchedule:
        return self.groups.get(group, GroupSchedule())

    def multiplier(self, t: int, group: str = BASE_GROUP) -> float:
        """The factor on a group's learning rate at update t: 0 while the group is inactive."""
        if group in self.groups and not self.groups[group].is_active(t):
            return 0.0
        start, _, curve = self.track_of(group)
        return curve(t - start)

    def track_of(self, group: str) -> Track:
        return self.tracks.get(group, self.tracks[BASE_GROUP])

    def ends_before(self, length: float, groups: Iterable[str]) -> bool:
        """Whether a run of so many updates would end with a learning rate of 0 in all groups."""
        horizon = self.config.num_training_steps
        if not horizon or length <= horizon:
            return False
        return not any(self.multiplier(horizon, group) for group in groups)

    def ramps(self, group: str) -> dict[str, Ramp]:
        """The ramps that apply to a group. Its own replace the run's of the same name."""
        return self._ramps[BASE_GROUP] | self.own_ramps(group)

    def own_ramps(self, group: str) -> dict[str, Ramp]:
        return {} if group == BASE_GROUP else self._ramps.get(group, {})

    def all_ramps(self) -> Iterator[tuple[str, Ramp]]:
        """Each ramp, with the name of the group whose section has it."""
        return ((group, ramp) for group, own in self._ramps.items() for ramp in own.values())

    @property
    def is_one_curve(self) -> bool:
        """Whether there are no ramps, and all groups share one multiplier."""
        return not any(self.all_ramps()) and all(each.is_plain for each in self.groups.values())

    def key_that_counts_the_run(self) -> str | None:
        """A config key that needs the whole run's update count, if the schedule has one."""
        for index, group in enumerate(self.groups.values()):
            if group.is_staged:
                return f"{_key_of(index)}.{'start_step' if group.start_step else 'stop_step'}"
        return "scheduler.hold_on_skip" if self.config.hold_on_skip else None

    def _add(self, name: str, group: GroupSchedule, key: str) -> None:
        start, horizon = group.start_step, self.config.num_training_steps
        if horizon and start >= horizon:
            raise ConfigError(
                f"the run ends after {horizon} updates, so the group would never train",
                fix="Lower it, or raise scheduler.num_training_steps.",
                key=f"{key}.start_step",
                value=start,
            )
        left = horizon - start if horizon else None
        if group.scheduler:
            with under(f"{key}.scheduler"):
                section = self._own_section(group.scheduler, left)
                self.tracks[name] = self._track(name, start, section, group.learning_rate)
            self._ramps[name] = _ramps_of(section, f"{key}.scheduler", start)
        elif start:
            with under("scheduler"):
                section = self._inherited_section(start, left)
                self.tracks[name] = self._track(name, start, section, self.learning_rate)

    def _own_section(self, given: SchedulerConfig, updates_left: int | None) -> SchedulerConfig:
        if given.scheduler_type == "reduce_on_plateau":
            fix = "Use it in the top `scheduler` section, or give the group another type."
            problem = "only the run's schedule is given a metric"
            raise ConfigError(problem, fix=fix, key="scheduler_type", value=given.scheduler_type)
        if given.hold_on_skip and not self.config.hold_on_skip:
            problem, fix = (
                "all groups share one count of the updates",
                "Move it to the top `scheduler` section.",
            )
            raise ConfigError(problem, fix=fix, key="hold_on_skip", value=True)
        section = copy.copy(given)
        section.num_training_steps = given.num_training_steps or updates_left
        return section

    def _inherited_section(self, start: int, updates_left: int | None) -> SchedulerConfig:
        """The run's section, restarted for a late group. The decay keeps its place in the run."""
        section: Any = copy.copy(self.config)
        section.num_training_steps = updates_left
        if (end := getattr(section, "decay_end_step", None)) is not None:
            if end <= start:
                raise ConfigError(
                    f"the decay is over before a group starts, at update {start}",
                    fix="Give that group its own `scheduler`, or an earlier start_step.",
                    key="decay_end_step",
                    value=end,
                )
            section.decay_end_step = end - start
        if (stable := getattr(section, "num_stable_steps", None)) is not None:
            lost = start + section.warmup_length() - self.config.warmup_length()
            section.num_stable_steps = max(0, round(stable - lost))
        return cast(SchedulerConfig, section)

    def _track(self, name: str, start: int, section: SchedulerConfig, rate: float) -> Track:
        if name in self.kept_warmups:
            section = copy.copy(section)
            section.num_warmup_steps, section.warmup_ratio = self.kept_warmups[name], None
        return Track(start, section, full_curve(section, rate))


def _key_of(index: int) -> str:
    return f"optimizer.lr_groups[{index}]"


def _ramps_of(section: SchedulerConfig, section_key: str, start: int = 0) -> dict[str, Ramp]:
    """A section's ramps in the run's updates. The section counts from update `start`."""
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
    """The `check` command uses `sys.maxsize` for a length that the trainer will give."""
    return section.num_training_steps == sys.maxsize - start
