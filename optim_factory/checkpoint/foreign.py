"""The record in the checkpoint of another package's optimizer, which keeps its own format.

DCP keeps only group keys, and refuses a checkpoint that lacks one. So the record is in the groups,
except where a builder's optimizer may have older checkpoints without that key. Then it is an
attribute of `state`, which `torch.save` keeps and DCP passes over.
"""

from __future__ import annotations

import copy
import dataclasses
import itertools
import json
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from optim_factory.checkpoint import record
from optim_factory.checkpoint.contents import Record, SavedGroup
from optim_factory.checkpoint.settings import ResumedSettings
from optim_factory.checkpoint.template import as_template, unpack_groups
from optim_factory.errors import CheckpointError, changed_settings, listed
from optim_factory.optimizer.params.groups import (
    LIVE_RECORD,
    RECORD,
    allows_average,
    settings_of,
    without_ignored,
    write_settings,
)
from optim_factory.optimizer.params.table import Group
from optim_factory.optimizer.progress import WHOLE_RUN
from optim_factory.optimizer.run import AnyRun
from optim_factory.optimizer.state.average import AVERAGE_COUNT
from optim_factory.optimizer.state.specs import AVERAGE


def keep_record_in(groups: Sequence[Group]) -> None:
    for group in groups:
        group[RECORD] = LIVE_RECORD


def has_torchs_keys(packed: Mapping[str, Any]) -> bool:
    return {"state", "param_groups"} <= packed.keys()


def save(run: AnyRun, live: Sequence[Group], own: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """Calls `own`, the optimizer's own `state_dict`, which copies the record with the groups."""
    run.progress.require_whole()
    records = list(record.write(run, live))
    for group, fields in zip(live, records, strict=True):
        if RECORD in group:
            group[RECORD] = json.dumps(fields)
    if not has_torchs_keys(packed := own()):
        return packed
    groups = [dict(group) for group in packed["param_groups"]]
    packed = {**packed, "param_groups": groups}
    for group in groups:
        if RECORD in group:
            held = _state_keys(packed["state"], group["params"])
            shared = set.intersection(*held) if held else ()
            group[RECORD] = json.dumps(json.loads(group[RECORD]) | {"state_keys": sorted(shared)})
        if all(map(dataclasses.is_dataclass, views := group.get("matrices", [None]))):
            group["matrices"] = list(map(dataclasses.astuple, views))  # For `weights_only`.
    if not all(RECORD in group for group in groups):
        packed["state"] = OrderedDict(packed["state"])
        packed["state"].records = json.dumps(records)
    if run.progress.update or not (run.progress.has_stages or run.options.weight_average):
        return packed
    # torch keeps no state for a group that has not started yet.
    stages = (run.progress.stages.get(run.planner.lr_group_of(g), WHOLE_RUN) for g in groups)
    waiting = [index for index, (start, _) in enumerate(stages) if start]
    return as_template(packed, waiting, can_regroup=False)


def prepare(
    packed: Mapping[str, Any], live: Sequence[Group], run: AnyRun
) -> tuple[list[Group], ResumedSettings, Record]:
    """The saved groups for the optimizer to load, with the settings that the run goes on with."""
    saved = unpack_groups(packed["param_groups"])[0]
    recorded = read_record(packed["state"], saved)
    parts = _split_as(live, saved) or list(enumerate(saved))
    if len(parts) != len(live):
        raise CheckpointError(
            f"The checkpoint has {len(saved)} parameter groups, and this optimizer {len(live)}, "
            "so nothing was loaded. Build it with the groups and no-decay keys that wrote it."
        )
    settings, values = ResumedSettings(run, recorded), run.start.values if run.start else {}
    named = {"lr", "initial_lr", "weight_decay", *values, *values.get("args", ())}
    for index, (group, (place, theirs)) in enumerate(zip(live, parts, strict=True)):
        # Some optimizers keep their state in the groups too, such as Prodigy's estimate `d`.
        configured = recorded.groups[place].get("configured")
        started = run.start and run.start.settings_of(index, group)
        keys = named | changed_settings(configured or {}, started or {}).keys()
        ours, was = (
            {k: v for k, v in settings_of(g).items() if k in keys} for g in (group, theirs)
        )
        settings.add_group(group.get("name"), ours, [SavedGroup(was, configured)])
    # A changed argument, such as `amsgrad`, may leave some of the saved state unused.
    is_reconfigured = any(map(settings.precedence.takes, ("args", "lr_groups")))
    if not (run.options.resume_partial or is_reconfigured):
        for group, (place, theirs) in zip(live, parts, strict=True):
            saved_keys = recorded.groups[place].get("state_keys", ())
            is_averaged = run.options.weight_average and allows_average(group)
            unused = () if is_averaged else (AVERAGE, AVERAGE_COUNT)
            _refuse_lost_state(packed["state"], theirs, group, {*saved_keys} - {*unused})
    settings.report()
    groups = [without_ignored(theirs, ours) for (_, theirs), ours in zip(parts, live, strict=True)]
    for group in groups:
        group["lr"] = copy.deepcopy(group["lr"])
        group.pop("weight_average", None)  # The resumed settings have it only where it holds.
    write_settings(groups, [each.settings for each in settings.groups])
    return groups, settings, recorded


def restore_keys(loaded: Sequence[Group], live: Sequence[Group]) -> None:
    """torch replaces the groups by the saved ones, which may lack the keys that we keep there."""
    for new, old in zip(loaded, live, strict=False):
        new.update({key: old[key] for key in old.keys() & {"matrices", RECORD}})


def read_record(state: Any, groups: Sequence[Group]) -> Record:
    if hasattr(state, "records"):
        return record.read(json.loads(state.records))
    beside = {"skipped_steps": getattr(state, "skipped_steps", 0)}  # Where formats 1 to 3 have it.
    return record.read(beside | json.loads(group.get(RECORD, "{}")) for group in groups)


def _state_keys(state: Mapping[Any, Any], params: Iterable[Any]) -> list[set[str]]:
    held = (state.get(param) for param in params)
    return [set(map(str, each)) if isinstance(each, Mapping) else set() for each in held]


def _refuse_lost_state(
    state: Mapping[Any, Any], loaded: Group, live: Group, saved_keys: set[str]
) -> None:
    """DCP reads only the state that the live optimizer has, and passes over the rest in silence."""
    is_from_dcp = all(isinstance(key, str) for key in loaded["params"])
    trains = any(param.requires_grad and param.numel() for param in live["params"])
    lost = saved_keys.difference(*_state_keys(state, loaded["params"]))
    if lost and is_from_dcp and trains:
        raise CheckpointError(
            f"torch.distributed.checkpoint left out the saved {listed(sorted(lost))} of "
            f"{listed(loaded['params'], 3)}, since it reads only the state that this optimizer has "
            "already. Build a new optimizer, and load it before any backward pass and, under a "
            "ramp, after the scheduler. To go on without that state, set `resume_partial: true`."
        )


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
