"""A recipe in a checkpoint: what is saved of it, and which recipe a resumed run goes on with."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, SupportsFloat

from optim_factory.checkpoint.precedence import Difference, Precedence
from optim_factory.config import SchedulerConfig
from optim_factory.config.scheduler import SPELLINGS, DecayKeys
from optim_factory.config.sections import SCHEDULER_SECTION
from optim_factory.config.values import field_types
from optim_factory.errors import CheckpointError, ConfigError, changed_settings, listed
from optim_factory.optimizer.params.table import Group
from optim_factory.optimizer.run_start import RunStart
from optim_factory.plan.records import BASE_GROUP
from optim_factory.schedules.recipe import GroupSchedule, Recipe
from optim_factory.schedules.state import Details, settings_of

_NEWER_KEYS: Details = {"ramps": None, "hold_on_skip": False, "decay_ratio": None}
"""The keys that format 1 may lack, each with the value that it had there."""
_WARMUP_KEYS = ("num_warmup_steps", "num_training_steps", "warmup_ratio", "warmup_rounding")


class Resumed(NamedTuple):
    recipe: Recipe
    """The one to go on with."""
    differences: list[Difference]
    rates: list[float]
    initial_rates: list[float]
    followers: list[dict[str, bool]]
    is_due: bool
    is_idle: bool
    edited: dict[int, tuple[float, float]]

    def restore_initial_rates(self, groups: Sequence[Group], start: RunStart | None) -> None:
        """Puts right the groups that took a scheduled rate for their `initial_lr`.

        torch.distributed.checkpoint restores only the keys that a group already has, so an
        optimizer that is loaded before its scheduler exists gets `lr` back without `initial_lr`.
        """
        for index, group in enumerate(groups) if len(groups) == len(self.rates) else ():
            configured = (start and start.settings_of(index, group)) or {}
            if group.get("initial_lr") == self.rates[index] != configured.get("lr"):
                group["initial_lr"] = self.initial_rates[index]


def details_of(recipe: Recipe) -> Details:
    groups = {name: group for name, group in recipe.groups.items() if not group.is_plain}
    return {
        "settings": settings_of(recipe.config),
        "learning_rate": recipe.learning_rate,
        "groups": {name: _record(group) for name, group in groups.items()},
        "warmups": {
            name: math.ceil(t.section.warmup_length()) for name, t in recipe.tracks.items()
        },
        "kept_warmups": list(recipe.kept_warmups),
    }


def start_of(recipe: Recipe, resume_settings: str, optimizers: RunStart | None) -> RunStart:
    """The learning rate counts as stated only where the optimizer too would take a new one."""
    outside = {"lr_groups": details_of(recipe)["groups"]}
    if optimizers and "learning_rate" in optimizers.stated:
        outside["learning_rate"] = recipe.learning_rate
    return RunStart.of(recipe.config, resume_settings, **outside)


def values_of(recipe: Recipe) -> Details:
    return settings_of(recipe.config) | {"learning_rate": recipe.learning_rate}


def read(live: Recipe, details: Details, step: int, precedence: Precedence) -> Resumed:
    """What a saved state means for a scheduler whose recipe is `live`. It changes nothing."""
    rates = [(float(rate), float(initial)) for rate, initial in details["rates"]]
    recipe, differences = live, []
    if details["settings"] is not None:
        recipe = _continued(live, details, step, precedence)
        differences = list(_differences(live, recipe, details, precedence))
    return Resumed(
        recipe,
        differences,
        [rate for rate, _ in rates],
        [initial for _, initial in rates],
        [dict(keys) for keys in details.get("followers", ())],
        bool(details.get("is_due")),
        bool(details.get("is_idle")),
        {int(i): (float(initial), float(rate)) for i, initial, rate in details.get("edited", ())},
    )


def is_same(rate: SupportsFloat, other: SupportsFloat) -> bool:
    return math.isclose(rate, other, rel_tol=1e-5)  # A tensor rate is rounded.


def jumps(step: int, names: Sequence[str], old: Sequence[float], new: Sequence[float]) -> str:
    """A sentence on the groups whose learning rate is not the checkpoint's, if there are any."""
    rates = list(zip(names, old, new, strict=False))
    changes = {
        f"from {before:.6g} to {after:.6g} in the group {name!r}": None
        for name, before, after in (rates if len(old) == len(names) else rates[:1])
        if not is_same(before, after)
    }
    return f"At update {step} the rate jumps {listed(changes)}." if changes else ""


def _continued(live: Recipe, details: Details, step: int, precedence: Precedence) -> Recipe:
    if precedence.mode == "config":
        recipe = Recipe(live.config, live.learning_rate, live.groups)
    else:
        try:
            recipe = _merged(live, details, precedence)
        except ConfigError as error:
            if not precedence.changed:
                raise
            raise CheckpointError(
                "The config's changes do not fit the checkpoint's other settings, and nothing was "
                f"loaded: {error}"
            ) from None
    kept = dict(_finished_warmups(recipe, details, step))
    return Recipe(recipe.config, recipe.learning_rate, recipe.groups, kept) if kept else recipe


def _record(group: GroupSchedule) -> dict[str, Any]:
    return group._asdict() | {"scheduler": group.scheduler and settings_of(group.scheduler)}


def _saved_group(details: Details, name: str) -> dict[str, Any]:
    record: dict[str, Any] = details.get("groups", {}).get(name, _record(GroupSchedule()))
    return record


def _merged(live: Recipe, details: Details, precedence: Precedence) -> Recipe:
    """The checkpoint's recipe, with the keys for which the config holds."""
    saved, ours = details["settings"], settings_of(live.config)
    types = {saved["scheduler_type"], live.config.scheduler_type}
    # Except to or from a plateau schedule, which is another class of scheduler.
    may_keep_type = precedence.mode == "auto" and "scheduler_type" not in precedence.dropped
    if len(types) > 1 and precedence.takes("scheduler_type"):
        saved = {key: saved[key] for key in saved.keys() & field_types(DecayKeys)}
    elif len(types) > 1 and not (may_keep_type and "reduce_on_plateau" not in types):
        raise CheckpointError(
            f"The checkpoint's schedule is {saved['scheduler_type']}, not "
            f"{live.config.scheduler_type}, and nothing was loaded. To switch at this update, "
            "set `optimizer.resume_settings: config`."
        )
    taken = set(filter(precedence.takes, ours))
    taken.update(*(pair for pair in SPELLINGS if not taken.isdisjoint(pair)))
    section = _section(saved | {key: ours[key] for key in taken & ours.keys()}, live.config)
    groups = dict(live.groups)
    for name in () if precedence.takes("lr_groups") else groups:
        record = _saved_group(details, name)
        start, stop, own = record["start_step"], record["stop_step"], record["scheduler"]
        own = own and _section(own, groups[name].scheduler)
        groups[name] = GroupSchedule(int(start), stop and int(stop), own, record["learning_rate"])
    rate = live.learning_rate if precedence.takes("learning_rate") else details["learning_rate"]
    return Recipe(section, float(rate), groups)


def _section(saved: Mapping[str, Any], live: SchedulerConfig | None) -> SchedulerConfig:
    """The saved section. What JSON cannot hold comes from the live one, if it is of that type."""
    if live and live.scheduler_type == saved["scheduler_type"]:
        saved = _NEWER_KEYS | dict(saved)
        edited = changed_settings(saved, settings_of(live))
        return dataclasses.replace(live, **{key: saved[key] for key in edited})
    known = field_types(SCHEDULER_SECTION.config_class(saved["scheduler_type"]))
    section: SchedulerConfig = SCHEDULER_SECTION.build({k: saved[k] for k in saved if k in known})
    return section


def _finished_warmups(recipe: Recipe, details: Details, step: int) -> Iterator[tuple[str, int]]:
    """The saved length of each warm-up that is over, and that `recipe` would go back into.

    One that an earlier resume kept stays kept, since the decay is measured from its end.
    """
    if (lengths := details.get("warmups")) is None:
        saved = {key: value for key, value in details["settings"].items() if key in _WARMUP_KEYS}
        lengths = {BASE_GROUP: math.ceil(SchedulerConfig(**saved).warmup_length())}
    for name, (start, section, _) in recipe.tracks.items():
        # A group that had no curve of its own was on that of `base`.
        was_on = name if name in lengths else BASE_GROUP
        length, elapsed = int(lengths[was_on]), step - start
        if start != _saved_group(details, name)["start_step"] or elapsed < max(length, 1):
            continue
        if name in details.get("kept_warmups", ()) or elapsed < section.warmup_length():
            yield name, length


def _differences(
    live: Recipe, chosen: Recipe, details: Details, precedence: Precedence
) -> Iterator[Difference]:
    ours = details_of(live)
    unused = _section_edits(details_of(chosen), ours, "settings")
    for key, how in _section_edits(details, ours, "settings").items():
        yield Difference(key, f"{key}: {how}", key not in unused)
    for name in dict.fromkeys([*details.get("groups", ()), *ours["groups"]]):
        saved, now = _saved_group(details, name), _saved_group(ours, name)
        edits = changed_settings(_outline(saved), _outline(now))
        if saved["scheduler"] and now["scheduler"] and "scheduler" not in edits:
            edits |= _section_edits(saved, now, "scheduler")
        for key, how in edits.items():
            text = f"{key} of the group {name!r}: {how}"
            yield Difference("lr_groups", text, precedence.takes("lr_groups"))
    for name in chosen.kept_warmups.keys() - details.get("kept_warmups", ()):
        whose = "" if name == BASE_GROUP else f" of the group {name!r}"
        length = chosen.kept_warmups[name]
        text = f"The warm-up{whose} is over, and keeps its length of {length} updates."
        yield Difference("num_warmup_steps", text, True)


def _outline(record: Mapping[str, Any]) -> dict[str, Any]:
    kind = record["scheduler"]["scheduler_type"] if record["scheduler"] else "the run's"
    return {key: record[key] for key in ("start_step", "stop_step")} | {"scheduler": kind}


def _section_edits(saved: Details, live: Details, key: str) -> dict[str, str]:
    """Any other key that is on one side only is from a later release, or from another type."""
    theirs, ours = _NEWER_KEYS | saved[key], live[key]
    # Only these two depend on the rate.
    if any(side.get(name) for side in (theirs, ours) for name in ("min_lr", "lr_start")):
        theirs = {**theirs, "learning_rate": saved["learning_rate"]}
        ours = {**ours, "learning_rate": live["learning_rate"]}
    return changed_settings(theirs, ours)
