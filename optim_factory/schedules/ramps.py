"""Writes the ramps' values into those parameter groups that follow them."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch.optim import Optimizer

from optim_factory.errors import ConfigError
from optim_factory.optimizer.params.groups import allows_average
from optim_factory.optimizer.params.table import Group
from optim_factory.optimizer.run import lr_group_names, run_of
from optim_factory.plan import ParamPlan
from optim_factory.plan.records import BASE_GROUP
from optim_factory.schedules.run_schedule import Ramp, RunSchedule

DECAY = "weight_decay"
AVERAGE_DECAY = "weight_average.decay"
"""The one ramp whose value goes to the `Run`, since no parameter group has that setting."""

Followers = list[dict[str, bool]]
"""For each parameter group, whether it follows the ramps of each key."""


@dataclasses.dataclass(eq=False)
class _Notes:
    """Kept beside a parameter group, since a new key in the group would break old checkpoints.

    Attributes:
        follows: By key. Decided once, since a ramp then overwrites the value that decided it.
        unramped: By the name of each ramp, the value that it has overwritten.
    """

    group: Group
    follows: dict[str, bool] = dataclasses.field(default_factory=dict)
    unramped: dict[str, Any] = dataclasses.field(default_factory=dict)

    def write(self, name: str, value: float) -> None:
        key, _, index = name.partition(".")
        self.unramped.setdefault(name, self.group[key][int(index)] if index else self.group[key])
        self.group[key] = with_value(name, value, self.group)

    def undo(self) -> None:
        for name, value in self.unramped.items():
            self.group[name.partition(".")[0]] = with_value(name, value, self.group)
        self.unramped = {}


def with_value(name: str, value: float, settings: Mapping[str, Any]) -> Any:
    """The whole setting that a ramp gives: for `betas.0`, `betas` with its first item replaced."""
    key, _, index = name.partition(".")
    if not index:
        return value
    return (*settings[key][: int(index)], value, *settings[key][int(index) + 1 :])


class RampWriter:
    def __init__(
        self,
        optimizer: Optimizer,
        notes: Sequence[tuple[Any, ...]] = (),
        resumed: tuple[Followers, bool] | None = None,
    ) -> None:
        """The arguments after the optimizer are what `pickled` returns."""
        self._optimizer, self._run = optimizer, run_of(optimizer)
        self._notes = [_Notes(*each) for each in notes]
        self._resumed = resumed
        """The arguments of `resume`, while they await a load that regroups the parameters."""
        self._mixed_group: str | None = None
        self._average_decays: dict[str, float] = {}

    def pickled(self) -> tuple[Any, ...]:
        return [(each.group, each.follows, each.unramped) for each in self._notes], self._resumed

    def write(self, schedule: RunSchedule, t: int) -> None:
        if t < 0:
            return
        self._write_average_decays(schedule, t)
        if not any(schedule.all_ramps()):
            return
        self.decide(schedule)
        for notes, name in zip(self._notes, lr_group_names(self._optimizer), strict=True):
            plan = next(self._plans(notes.group), None)
            # A key that the lr group sets is moved only by that group's own ramps.
            own_keys, decay_scale = (dict(plan.settings), plan.decay_scale) if plan else ({}, 1.0)
            for ramp in (r for r in schedule.ramps(name).values() if r.name != AVERAGE_DECAY):
                is_open = ramp.key not in own_keys or ramp.name in schedule.own_ramps(name)
                if is_open and notes.follows.get(ramp.key) and ramp.key in notes.group:
                    value = ramp.at(t) * (decay_scale if ramp.key == DECAY else 1)
                    notes.write(ramp.name, round(value) if self._is_integer(ramp) else value)

    def _write_average_decays(self, schedule: RunSchedule, t: int) -> None:
        """It first takes back its own values, since a load may have removed the ramp."""
        if self._run:
            for name in self._average_decays:
                self._run.average_decays.pop(name, None)
            ramps = {
                g: schedule.ramps(g).get(AVERAGE_DECAY) for g in (BASE_GROUP, *schedule.groups)
            }
            self._average_decays = {name: ramp.at(t) for name, ramp in ramps.items() if ramp}
            self._run.average_decays |= self._average_decays

    def followers(self) -> Followers:
        self._match_groups()
        return [notes.follows for notes in self._notes]

    def resume(self, followers: Followers, follows_config: bool) -> None:
        """Takes back what was written, and goes on with a checkpoint's followers.

        Under `follows_config`, the config decides for the groups that were planned from it.
        """
        self._match_groups()
        for notes in self._notes:
            notes.undo()
        fits, self._mixed_group = len(followers) == len(self._notes), None
        self._resumed = None if fits else (followers, follows_config)
        for notes, saved in zip(self._notes, followers, strict=True) if fits else ():
            if not (follows_config and any(self._plans(notes.group))):
                notes.follows |= saved

    def after_optimizer_load(self) -> None:
        """The loaded values are the ones to go back to, and the groups may be the checkpoint's."""
        for notes in self._notes:
            notes.unramped = {}
        if self._resumed:
            self.resume(*self._resumed)

    def refuse_mixed_groups(self) -> None:
        """Not called at a load, since the optimizer's own load may yet split such a group."""
        if self._mixed_group:
            raise ConfigError(
                f"the parameters of the group {self._mixed_group!r} would need different values, "
                "and build_optimizer did not know to keep them apart",
                fix="Pass build_optimizer the whole config, with its scheduler section.",
                key="scheduler.ramps.weight_decay",
            )

    def decide(self, schedule: RunSchedule) -> None:
        """Settles which ramps a group follows, where that is still open."""
        self._match_groups()
        self._mixed_group = None
        undecided: dict[str, list[_Notes]] = {}
        for notes, name in zip(self._notes, lr_group_names(self._optimizer), strict=True):
            ramps = schedule.ramps(name)
            if average := ramps.get(AVERAGE_DECAY):
                notes.follows[average.key] = allows_average(notes.group)
            for key in {ramp.key for ramp in ramps.values()} - notes.follows.keys():
                is_own = any(ramp.key == key for ramp in schedule.own_ramps(name).values())
                is_free = key in notes.group and self._is_free(notes.group, key, is_own)
                if is_free and not is_own:
                    undecided.setdefault(key, []).append(notes)
                elif is_free is not None:
                    notes.follows[key] = is_free
        for key, candidates in undecided.items():
            followers = set(self._without_own_value(key, candidates))
            for notes in candidates:
                notes.follows[key] = notes in followers

    def _match_groups(self) -> None:
        groups = self._optimizer.param_groups
        known = {id(notes.group): notes for notes in self._notes}
        if len(groups) == len(known) and known.keys().isdisjoint(map(id, groups)):
            for notes, group in zip(self._notes, groups, strict=True):
                notes.group = group  # torch's load replaces every group by a copy.
            return
        self._notes = [known.pop(id(g)) if id(g) in known else _Notes(g) for g in groups]
        for removed in known.values():
            removed.undo()

    def _plans(self, group: Group) -> Iterator[ParamPlan]:
        """Those of the group's parameters. It is lazy, since each update needs only the first."""
        plans = self._run.planner.plans if self._run else {}
        return (plans[name] for name in group.get("param_names", ()) if plans and name in plans)

    def _is_free(self, group: Group, key: str, is_own_ramp: bool) -> bool | None:
        """Whether the config leaves a group's `key` to a ramp; None if its parameters differ."""
        if not (plans := list(self._plans(group))):
            return True
        if key != DECAY:
            return is_own_ramp or key not in dict(plans[0].settings)
        scales = {None if self._keeps_decay(plan) else plan.decay_scale for plan in plans}
        if len(scales) > 1:
            self._mixed_group = plans[0].group
            return None
        return None not in scales

    def _keeps_decay(self, plan: ParamPlan) -> bool:
        """A matrix rule's AdamW parameters may have a weight decay that the plan does not mark."""
        rules = self._run and self._run.rules
        if plan.own_decay or plan.matrix or not (rules and rules.fallback):
            return plan.own_decay
        config = rules.main.config
        is_set = getattr(config, "adamw_weight_decay", None) is not None
        return is_set or plan.weight_decay != getattr(config, DECAY, None)

    def _without_own_value(self, key: str, candidates: list[_Notes]) -> list[_Notes]:
        """Leaves out the groups that the program, not the config, gave a value or exempted."""
        is_first = not any(notes.follows.get(key) for notes in self._notes)
        if key == DECAY:
            candidates = [notes for notes in candidates if not self._is_exempt(notes, is_first)]
        usual = [notes for notes in candidates if self._has_usual_value(notes.group, key)]
        # Where every group has a value of its own, or a checkpoint's, the ramp is meant for those.
        return usual or (candidates if is_first else [])

    def _is_exempt(self, notes: _Notes, is_first: bool) -> bool:
        """Without a plan, a weight decay of 0 is an exemption if other groups have another."""
        if notes.group[DECAY] or any(self._plans(notes.group)):
            return False
        if is_first:
            return any(each.group.get(DECAY) for each in self._notes)
        aside = (each.group for each in self._notes if each.follows.get(DECAY) is False)
        return any(not (group.get(DECAY) or any(self._plans(group))) for group in aside)

    def _has_usual_value(self, group: Group, key: str) -> bool:
        usual, value = self._optimizer.defaults.get(key), group[key]
        plan = next(self._plans(group), None)
        if key == DECAY and plan and plan.weight_decay is not None:
            usual = plan.weight_decay
        if isinstance(value, list | tuple) and isinstance(usual, list | tuple):
            return list(value) == list(usual)
        return bool(value == usual)

    def _is_integer(self, ramp: Ramp) -> bool:
        """Whether the key takes whole numbers. torch spells a float's default of zero as 0."""
        default = self._optimizer.defaults.get(ramp.key)
        if type(default) is not int or ramp.key == DECAY:
            return False
        is_whole = all(value.is_integer() for value in ramp.values)
        return is_whole and bool(default or (self._run and self._run.rules))
