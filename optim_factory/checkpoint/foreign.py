"""What is added to the checkpoint of an optimizer that is not ours: how far the run has come.

DCP keeps only group keys, and refuses a checkpoint that lacks one. So that goes in the groups,
except where a builder's optimizer may have older checkpoints without the key. Then the count of
skips and the run's start are attributes of `state`, which `torch.save` keeps and DCP passes over.
"""

from __future__ import annotations

import copy
import dataclasses
import itertools
import json
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import Any

from optim_factory.checkpoint.format import RECORD, Progress, settings_of
from optim_factory.checkpoint.run_start import Precedence, RunStart
from optim_factory.checkpoint.settings import (
    group_label,
    record_resume,
    resume_group,
)
from optim_factory.errors import CheckpointError, changed_settings
from optim_factory.optimizer.params.groups import write_settings
from optim_factory.optimizer.params.table import Group
from optim_factory.optimizer.timeline import Timeline


def add_record(groups: Sequence[Group]) -> None:
    for group in groups:
        group[RECORD] = "{}"


def write_progress(groups: Sequence[Group], progress: Progress, start: RunStart | None) -> None:
    for group, own in zip(groups, _start_records(groups, start), strict=True):
        if RECORD in group:
            group[RECORD] = json.dumps(progress | own)


def _start_records(groups: Sequence[Group], start: RunStart | None) -> list[dict[str, Any]]:
    return [start.record(index, group) if start else {} for index, group in enumerate(groups)]


def progress_in(groups: Sequence[Group]) -> Progress:
    return json.loads(groups[0].get(RECORD, "{}")) if groups else {}


def progress_beside(packed: Mapping[str, Any]) -> Progress:
    state = packed.get("state")
    return {
        "skipped_steps": getattr(state, "skipped_steps", 0),
        "start": getattr(state, "start", ()),
    }


def finish(packed: dict[str, Any], progress: Progress, start: RunStart | None) -> dict[str, Any]:
    """Adds the progress, and turns the plan's matrix views into data that `weights_only` loads."""
    write_progress(groups := packed.get("param_groups", ()), progress, start)
    for group in groups:
        if all(map(dataclasses.is_dataclass, views := group.get("matrices", [None]))):
            group["matrices"] = list(map(dataclasses.astuple, views))
    if "state" in packed and not all(RECORD in group for group in groups):
        packed["state"] = OrderedDict(packed["state"])
        packed["state"].skipped_steps = progress["skipped_steps"]
        packed["state"].start = _start_records(groups, start)
    return packed


def restore(loaded: Sequence[Group], live: Sequence[Group]) -> None:
    """torch replaces the groups by the saved ones, which may lack what we keep in them."""
    for new, old in zip(loaded, live, strict=False):
        if "matrices" in old:
            new["matrices"] = old["matrices"]
        if RECORD in old:
            new.setdefault(RECORD, "{}")


def resume_settings(
    loaded: list[Group], live: Sequence[Group], beside: Progress, timeline: Timeline
) -> list[Group]:
    """The saved groups for torch to load, with the settings for which the config holds."""
    if (start := timeline.start) is None or not loaded:
        return loaded
    records = beside.get("start") or [json.loads(group.get(RECORD, "{}")) for group in loaded]
    precedence = Precedence(start.resume_settings, start, records[0].get("config"))
    if (split := _split_as(live, loaded)) is not None:
        loaded, records = [group for _, group in split], [records[index] for index, _ in split]
    if len(loaded) != len(live):
        raise CheckpointError(
            f"The checkpoint has {len(loaded)} parameter groups, and this optimizer {len(live)}, "
            "so nothing was loaded. Build it with the groups and no-decay keys that wrote it."
        )
    named = {"lr", "initial_lr", "weight_decay", *start.values, *start.values.get("args", ())}
    resumed = []
    for index, (theirs, group, record) in enumerate(zip(loaded, live, records, strict=True)):
        # Some optimizers keep their state in the groups too, such as Prodigy's estimate `d`.
        configured, started = record.get("configured"), start.record(index, group)["configured"]
        keys = named | changed_settings(configured or {}, started or {}).keys()
        ours, saved = (
            {k: v for k, v in settings_of(g).items() if k in keys} for g in (group, theirs)
        )
        label = group_label(index, group)
        resumed.append(
            resume_group(ours, saved, configured, precedence, label=label, ramped=timeline.ramped)
        )
    precedence.report(difference for group in resumed for difference in group.differences)
    loaded = [{**group, "lr": copy.deepcopy(group["lr"])} for group in loaded]
    write_settings(loaded, [group.settings for group in resumed])
    record_resume(timeline, loaded, resumed, precedence)
    return loaded


def _split_as(live: Sequence[Group], saved: Sequence[Group]) -> list[tuple[int, Group]] | None:
    """Where each live group is a part of a saved one: that one's index, and that part of it."""
    places = {
        name: (index, key)
        for index, group in enumerate(saved)
        for name, key in zip(group.get("param_names", ()), group["params"], strict=False)
    }
    names = [group.get("param_names", ()) for group in live]
    if len(live) <= len(saved) or sorted(places) != sorted(itertools.chain(*names)):
        return None
    parts = []
    for group, own in zip(live, names, strict=True):
        if len(indices := {places[name][0] for name in own}) != 1:
            return None
        members = {key: group[key] for key in group.keys() & {"name", "param_names"}}
        members["params"] = [places[name][1] for name in own]
        parts.append((min(indices), saved[min(indices)] | members))
    return parts
