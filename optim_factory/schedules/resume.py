"""A recipe in a checkpoint: what is saved of it, and which recipe a resumed run goes on with."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, SupportsFloat

from optim_factory.config import SchedulerConfig
from optim_factory.config.sections import SCHEDULER_SECTION
from optim_factory.config.values import field_types
from optim_factory.engine.table import Group
from optim_factory.errors import CheckpointError, changed_settings, listed
from optim_factory.plan.records import BASE_GROUP
from optim_factory.schedules.recipe import GroupSchedule, Recipe
from optim_factory.schedules.state import Details, settings_of

_NEWER_KEYS: Details = {"ramps": None, "hold_on_skip": False, "decay_ratio": None}
"""The keys that format 1 may lack, each with the value that it had there."""
_WARMUP_KEYS = ("num_warmup_steps", "num_training_steps", "warmup_ratio", "warmup_rounding")
_OUTCOMES = {
    "config": "The config's schedule holds, from the checkpoint's update on.",
    "checkpoint": "The checkpoint's schedule holds. To take the new one, set "
    "`optimizer.resume_settings: config`.",
}


class Resumed(NamedTuple):
    recipe: Recipe
    """The one to go on with."""
    edits: list[str]
    """Lines that tell of edited settings."""
    rates: list[float]
    initial_rates: list[float]
    followers: list[dict[str, bool]]
    is_due: bool
    is_idle: bool

    def restore_initial_rates(self, groups: Sequence[Group]) -> None:
        """Puts right the groups that took a scheduled rate for their `initial_lr`.

        torch.distributed.checkpoint restores only the keys that a group already has, so an
        optimizer that is loaded before its scheduler exists gets `lr` back without `initial_lr`.
        """
        if len(groups) == len(self.rates):
            for group, rate, initial in zip(groups, self.rates, self.initial_rates, strict=True):
                if group.get("initial_lr") == rate:
                    group["initial_lr"] = initial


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


def fits_format_1(recipe: Recipe) -> bool:
    """Whether a reader that skips every newer key would still go on alike."""
    config = recipe.config
    has_ratio = hasattr(config, "decay_ratio") and config._shared_key("decay_ratio") is not None
    return recipe.is_one_curve and not (recipe.kept_warmups or recipe.holds_on_skip or has_ratio)


def read(live: Recipe, details: Details, step: int, resume_settings: str) -> Resumed:
    """What a saved state means for a scheduler whose recipe is `live`. It changes nothing."""
    rates = [(float(rate), float(initial)) for rate, initial in details["rates"]]
    recipe, edits = live, []
    if details["settings"] is not None:
        recipe = _continued(live, details, step, resume_settings)
        edits = _report(live, recipe, details, resume_settings)
    return Resumed(
        recipe,
        edits,
        [rate for rate, _ in rates],
        [initial for _, initial in rates],
        [dict(keys) for keys in details.get("followers", ())],
        bool(details.get("is_due")),
        bool(details.get("is_idle")),
    )


def is_same(rate: SupportsFloat, other: SupportsFloat) -> bool:
    return math.isclose(rate, other, rel_tol=1e-5)  # A tensor rate is rounded.


def jumps(step: int, names: Sequence[str], old: Sequence[float], new: Sequence[float]) -> list[str]:
    """A line that tells of the groups whose rate is not the checkpoint's, if there are any."""
    rates = list(zip(names, old, new, strict=False))
    changes = {
        f"from {before:.6g} to {after:.6g} in the group {name!r}": None
        for name, before, after in (rates if len(old) == len(names) else rates[:1])
        if not is_same(before, after)
    }
    return [f"At update {step} the rate jumps {listed(changes)}."] if changes else []


def _continued(live: Recipe, details: Details, step: int, resume_settings: str) -> Recipe:
    if resume_settings == "config":
        recipe = Recipe(live.config, live.learning_rate, live.groups)
    else:
        recipe = _checkpoints(live, details)
    kept = dict(_finished_warmups(recipe, details, step))
    return Recipe(recipe.config, recipe.learning_rate, recipe.groups, kept) if kept else recipe


def _report(live: Recipe, recipe: Recipe, details: Details, resume_settings: str) -> list[str]:
    if not (edits := [f"  {edit}" for edit in _edits(live, details)]):
        return []
    lines = ["The schedule differs from the checkpoint's:", *edits, _OUTCOMES[resume_settings]]
    for name, length in recipe.kept_warmups.items():
        whose = "" if name == BASE_GROUP else f" of the group {name!r}"
        lines.append(f"The warm-up{whose} is over, and keeps its length of {length} updates.")
    return lines


def _record(group: GroupSchedule) -> dict[str, Any]:
    return group._asdict() | {"scheduler": group.scheduler and settings_of(group.scheduler)}


def _saved_group(details: Details, name: str) -> dict[str, Any]:
    record: dict[str, Any] = details.get("groups", {}).get(name, _record(GroupSchedule()))
    return record


def _checkpoints(live: Recipe, details: Details) -> Recipe:
    saved = details["settings"]
    if saved["scheduler_type"] != live.config.scheduler_type:
        raise CheckpointError(
            f"The checkpoint's schedule is {saved['scheduler_type']}, not "
            f"{live.config.scheduler_type}, and nothing was loaded. To switch at this update, set "
            "`optimizer.resume_settings: config`."
        )
    groups = {}
    for name, group in live.groups.items():
        record = _saved_group(details, name)
        start, stop, section = record["start_step"], record["stop_step"], record["scheduler"]
        own = section and _section(section, group.scheduler)
        groups[name] = GroupSchedule(int(start), stop and int(stop), own, record["learning_rate"])
    return Recipe(_section(saved, live.config), float(details["learning_rate"]), groups)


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


def _edits(live: Recipe, details: Details) -> Iterator[str]:
    ours = details_of(live)
    for key, how in _section_edits(details, ours, "settings").items():
        yield f"{key}: {how}"
    for name in dict.fromkeys([*details.get("groups", ()), *ours["groups"]]):
        saved, now = _saved_group(details, name), _saved_group(ours, name)
        edits = changed_settings(_outline(saved), _outline(now))
        if saved["scheduler"] and now["scheduler"] and "scheduler" not in edits:
            edits |= _section_edits(saved, now, "scheduler")
        for key, how in edits.items():
            yield f"{key} of the group {name!r}: {how}"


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
