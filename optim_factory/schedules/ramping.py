"""Writes the ramps' values into those parameter groups that follow them."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from torch.optim import Optimizer

from optim_factory.errors import ConfigError
from optim_factory.optimizer.params.table import Group
from optim_factory.plan import ParamPlan
from optim_factory.schedules.optimizers import group_name, plans_of, rules_of
from optim_factory.schedules.ramps import Ramp
from optim_factory.schedules.recipe import Recipe

DECAY = "weight_decay"


@dataclasses.dataclass
class _Notes:
    """What is known of one parameter group. Its own keys are frozen by the checkpoint format."""

    group: Group
    decay_scale: float = 1.0
    own_keys: frozenset[str] = frozenset()
    """Those that its lr group sets. Only that group's own ramps move them."""
    follows: dict[str, bool] = dataclasses.field(default_factory=dict)
    """By key. Decided once, since a group's value tells no more after a ramp has moved it."""
    unramped: dict[str, Any] = dataclasses.field(default_factory=dict)

    def undo(self) -> None:
        self.group.update(self.unramped)
        self.unramped = {}


class RampWriter:
    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._notes: list[_Notes] = []

    def write(self, recipe: Recipe, t: int) -> None:
        if not any(recipe.all_ramps()):
            return
        self.decide(recipe)
        for notes in self._notes:
            group, name = notes.group, group_name(self._optimizer, notes.group)
            for ramp in recipe.ramps(name).values():
                key, is_own = ramp.key, ramp.name in recipe.own_ramps(name)
                if notes.follows[key] and (is_own or key not in notes.own_keys):
                    value = ramp.at(t) * (notes.decay_scale if key == DECAY else 1)
                    notes.unramped.setdefault(key, group[key])
                    group[key] = ramp.put(round(value) if self._counts(ramp) else value, group[key])

    def followers(self) -> list[dict[str, bool]]:
        """For each group, whether it follows the ramps of each key."""
        self._match_groups()
        return [notes.follows for notes in self._notes]

    def restart(self, followers: Sequence[Mapping[str, bool]], follows_config: bool) -> None:
        """Takes back what was written, and goes on with a checkpoint's followers.

        Where the config's settings hold, they have the say over the groups that they planned.
        """
        self._match_groups()
        for notes in self._notes:
            notes.undo()
        if len(followers) == len(self._notes):
            for notes, saved in zip(self._notes, followers, strict=True):
                if not (follows_config and plans_of(self._optimizer, notes.group)):
                    notes.follows |= saved

    def forget_values(self) -> None:
        """After the optimizer's load, its values are the ones to go back to."""
        for notes in self._notes:
            notes.unramped = {}

    def _match_groups(self) -> None:
        groups = self._optimizer.param_groups
        known = {id(notes.group): notes for notes in self._notes}
        if len(groups) == len(known) and known.keys().isdisjoint(map(id, groups)):
            for notes, group in zip(self._notes, groups, strict=True):
                notes.group = group  # torch's load replaces every group by a copy.
            return
        self._notes = [
            known.pop(id(group)) if id(group) in known else self._new_notes(group)
            for group in groups
        ]
        for removed in known.values():
            removed.undo()

    def _new_notes(self, group: Group) -> _Notes:
        if not (plans := plans_of(self._optimizer, group)):
            return _Notes(group)
        return _Notes(group, plans[0].decay_scale, frozenset(dict(plans[0].settings)))

    def decide(self, recipe: Recipe) -> None:
        """Settles which ramps a group follows, where that is still open."""
        self._match_groups()
        undecided: dict[str, list[_Notes]] = {}
        for notes in self._notes:
            name = group_name(self._optimizer, notes.group)
            for key in {ramp.key for ramp in recipe.ramps(name).values()} - notes.follows.keys():
                is_own = any(ramp.key == key for ramp in recipe.own_ramps(name).values())
                is_free = key in notes.group and self._is_free(notes.group, key, is_own)
                if is_free and not is_own:
                    undecided.setdefault(key, []).append(notes)
                else:
                    notes.follows[key] = is_free
        for key, candidates in undecided.items():
            followers = self._without_own_value(key, candidates)
            for notes in candidates:
                notes.follows[key] = any(notes is each for each in followers)

    def _is_free(self, group: Group, key: str, is_own_ramp: bool) -> bool:
        """Whether the config leaves a group's value of `key` to a ramp."""
        if not (plans := plans_of(self._optimizer, group)):
            return True
        if key != DECAY:
            return is_own_ramp or key not in dict(plans[0].settings)
        scales = {None if self._keeps_decay(plan) else plan.decay_scale for plan in plans}
        if len(scales) > 1:
            raise ConfigError(
                f"the parameters of the group {plans[0].group!r} would need different values, and "
                "build_optimizer did not know to keep them apart",
                fix="Pass build_optimizer the whole config, with its scheduler section.",
                key="scheduler.ramps.weight_decay",
            )
        return None not in scales

    def _keeps_decay(self, plan: ParamPlan) -> bool:
        """Beside what the plan knows, a matrix rule's AdamW half may have a decay of its own."""
        rules = rules_of(self._optimizer)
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
        """Without a plan, a decay of 0 is an exemption wherever it sets groups apart."""
        if notes.group[DECAY] or plans_of(self._optimizer, notes.group):
            return False
        if is_first:
            return any(each.group.get(DECAY) for each in self._notes)
        aside = (each.group for each in self._notes if each.follows.get(DECAY) is False)
        return any(not (group.get(DECAY) or plans_of(self._optimizer, group)) for group in aside)

    def _has_usual_value(self, group: Group, key: str) -> bool:
        usual, value = self._optimizer.defaults.get(key), group[key]
        plans = plans_of(self._optimizer, group)
        if key == DECAY and plans and plans[0].weight_decay is not None:
            usual = plans[0].weight_decay
        if isinstance(value, list | tuple) and isinstance(usual, list | tuple):
            return list(value) == list(usual)
        return bool(value == usual)

    def _counts(self, ramp: Ramp) -> bool:
        """Whether the key takes whole numbers. torch spells a float's default of zero as 0."""
        default = self._optimizer.defaults.get(ramp.key)
        if type(default) is not int or ramp.key == DECAY:
            return False
        is_whole = all(value.is_integer() for value in ramp.values)
        return is_whole and bool(default or rules_of(self._optimizer))
