"""A run's schedules as functions of the update: each lr group's curve, and the ramps."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple, cast

from optim_factory.config import LRGroupConfig, SchedulerConfig
from optim_factory.config.values import under
from optim_factory.errors import ConfigError
from optim_factory.plan.records import BASE_GROUP
from optim_factory.schedules.curves import Curve, full_curve
from optim_factory.schedules.ramps import Ramp, ramps_of


class GroupSchedule(NamedTuple):
    """What an lr group says about time. The default follows the run from start to end."""

    start_step: int = 0
    stop_step: int | None = None
    scheduler: SchedulerConfig | None = None
    learning_rate: float = 0.0
    """The rate that `min_lr` and `lr_start` refer to in its own `scheduler`."""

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


class Recipe:
    """Checks the schedules against the horizon, and knows no optimizer.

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
        self.holds_on_skip: bool = config.hold_on_skip
        with under("scheduler"):
            self.tracks = {BASE_GROUP: self._track(BASE_GROUP, 0, config, learning_rate)}
        self._ramps = {BASE_GROUP: ramps_of(config, "scheduler")}
        for index, (name, group) in enumerate(self.groups.items()):
            self._add(name, group, _key_of(index))

    def __reduce__(self) -> tuple[Any, ...]:
        return Recipe, (self.config, self.learning_rate, self.groups, self.kept_warmups)

    def schedule_of(self, group: str) -> GroupSchedule:
        return self.groups.get(group, GroupSchedule())

    def multiplier(self, t: int, group: str = BASE_GROUP) -> float:
        """The factor on a group's rate at update t: 0 where it waits or has stopped."""
        if group in self.groups and not self.groups[group].is_active(t):
            return 0.0
        start, _, curve = self.tracks.get(group, self.tracks[BASE_GROUP])
        return curve(t - start)

    def is_warming_up(self, t: int, group: str) -> bool:
        start, section, _ = self.tracks.get(group, self.tracks[BASE_GROUP])
        return t - start < section.warmup_length()

    def peak_scale(self, group: str) -> float:
        return self.tracks.get(group, self.tracks[BASE_GROUP]).section.peak_scale

    def ends_before(self, length: float, groups: Iterable[str]) -> bool:
        """Whether a run of so many updates would end with a learning rate of 0 in all groups."""
        horizon = self.config.num_training_steps
        if not horizon or length <= horizon:
            return False
        return not any(self.multiplier(horizon, group) for group in groups)

    def ramps(self, group: str) -> dict[str, Ramp]:
        """The run's ramps, and over them the group's own."""
        return self._ramps[BASE_GROUP] | self.own_ramps(group)

    def own_ramps(self, group: str) -> dict[str, Ramp]:
        return {} if group == BASE_GROUP else self._ramps.get(group, {})

    def all_ramps(self) -> Iterator[tuple[str, Ramp]]:
        """Each ramp, after the group whose section has it."""
        return ((group, ramp) for group, own in self._ramps.items() for ramp in own.values())

    @property
    def is_one_curve(self) -> bool:
        """Whether one multiplier on every rate is all that it does."""
        return not any(self.all_ramps()) and all(each.is_plain for each in self.groups.values())

    def key_on_the_runs_count(self) -> str | None:
        """A key that means nothing where something else counts the run's updates."""
        for index, group in enumerate(self.groups.values()):
            if group.is_staged:
                return f"{_key_of(index)}.{'start_step' if group.start_step else 'stop_step'}"
        return "scheduler.hold_on_skip" if self.holds_on_skip else None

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
            self._ramps[name] = ramps_of(section, f"{key}.scheduler", start)
        elif start:
            with under("scheduler"):
                section = self._inherited_section(start, left)
                self.tracks[name] = self._track(name, start, section, self.learning_rate)

    def _own_section(self, given: SchedulerConfig, updates_left: int | None) -> SchedulerConfig:
        if given.scheduler_type == "reduce_on_plateau":
            fix = "Use it in the top `scheduler` section, or give the group another type."
            problem = "only the run's schedule is given a metric"
            raise ConfigError(problem, fix=fix, key="scheduler_type", value=given.scheduler_type)
        if given.hold_on_skip and not self.holds_on_skip:
            problem, fix = "all groups share one count", "Move it to the top `scheduler` section."
            raise ConfigError(problem, fix=fix, key="hold_on_skip", value=True)
        section = copy.copy(given)
        section.num_training_steps = given.num_training_steps or updates_left
        return section

    def _inherited_section(self, start: int, updates_left: int | None) -> SchedulerConfig:
        """The run's section on a late group's count. The updates that it fixes stay in place."""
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
