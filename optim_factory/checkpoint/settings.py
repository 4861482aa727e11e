"""The settings that a run goes on with after a load: the checkpoint's, or this process's."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from optim_factory.checkpoint.format import settings_of
from optim_factory.checkpoint.run_start import Difference, Precedence, as_json
from optim_factory.errors import changed_settings
from optim_factory.optimizer.options import Options
from optim_factory.optimizer.params.table import Group
from optim_factory.optimizer.params.torch_keys import SWITCHES, cycled_keys
from optim_factory.optimizer.timeline import Timeline


class ResumedGroup(NamedTuple):
    settings: Group
    configured: Group
    """Its settings as of this start."""
    differences: list[Difference]


def resume_group(
    ours: Group,
    theirs: Group,
    configured: Group | None,
    precedence: Precedence,
    *,
    label: str,
    ramped: Collection[str],
) -> ResumedGroup:
    """`theirs` are the saved settings, and `configured` those at that run's last start."""
    theirs = _with_switches(theirs, ours)
    now, saved = comparable(_with_switches(ours, theirs)), comparable(theirs)
    configured = as_json(saved) | (configured or {})
    taken = precedence.taken(now, configured)
    settings = ours | {key: value for key, value in theirs.items() if key not in taken}
    settings.pop("initial_lr", None)
    base = now["lr"] if "lr" in taken else saved["lr"]
    if "lr" in taken:  # At the point that the schedule had reached.
        scheduled = theirs.get("initial_lr")
        settings["lr"] = theirs["lr"] * (base / scheduled) if scheduled else ours["lr"]
    if "initial_lr" in ours.keys() | theirs.keys():
        settings["initial_lr"] = base
    moving = {*ramped, *cycled_keys(theirs)}
    differences = [
        Difference(key, f"{key} of {label}: {how}", key in taken)
        for key, how in changed_settings(saved, now).items()
        if key not in moving
    ]
    return ResumedGroup(settings, configured | {k: now[k] for k in taken & now.keys()}, differences)


def resume_options(
    ours: Options, theirs: Mapping[str, Any], precedence: Precedence
) -> tuple[Options, list[Difference]]:
    """`theirs` are the saved ones. A checkpoint of torch's has none."""
    kept = {key for key in ours.saved() if key in theirs and not precedence.takes(key)}
    is_left_out = ours.precision == "auto" and not precedence.states("precision")
    if not theirs.get("precision"):
        kept -= {"precision"}
    elif is_left_out:  # Even under `config`, since it decides what the state consists of.
        kept |= {"precision"}
    options = dataclasses.replace(ours, **{key: theirs[key] for key in kept})
    shown = ours.effective().keys() & options.effective().keys()
    if is_left_out or not theirs.get("precision"):
        shown -= {"precision", "seed"}
    changes = changed_settings(theirs, {key: ours.saved()[key] for key in sorted(shown)})
    return options, [Difference(k, f"{k}: {how}", k not in kept) for k, how in changes.items()]


def record_groups(timeline: Timeline, groups: Sequence[Group], count: int) -> None:
    """Notes the settings that the last `count` groups start with."""
    if start := timeline.start:
        for index in range(len(groups) - count, len(groups)):
            start.set_group(index, groups[index], comparable(groups[index]))


def record_resume(
    timeline: Timeline, groups: Sequence[Group], resumed: Sequence[ResumedGroup], how: Precedence
) -> None:
    """Once a load has succeeded."""
    how.record_start()
    differences = (difference for each in resumed for difference in each.differences)
    timeline.needs_rebase |= any(d.setting == "lr" and d.is_taken for d in differences)
    if start := timeline.start:
        for index, (group, each) in enumerate(zip(groups, resumed, strict=True)):
            start.set_group(index, group, each.configured)


def comparable(group: Group) -> Group:
    """A schedule moves `lr` by design, so what counts is the learning rate that it multiplies."""
    settings = {key: (*v,) if isinstance(v, list) else v for key, v in settings_of(group).items()}
    settings["lr"] = settings.pop("initial_lr", settings.get("lr"))
    return settings


def group_label(index: int, group: Group) -> str:
    return f"group {index} ({group['name']})" if group.get("name") else f"group {index}"


def _with_switches(theirs: Group, ours: Group) -> Group:
    """A saved group that lacks one of them had it off, or inherited it."""
    absent = {**dict.fromkeys(SWITCHES, False), "state_dtype": None}
    return {key: value for key, value in absent.items() if key in ours} | theirs
