"""Decides what a checkpoint would change, or refuses it. Nothing here changes the optimizer."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch

from optim_factory.config.provenance import warn
from optim_factory.distributed.layouts import is_dtensor, local
from optim_factory.errors import CheckpointError, listed
from optim_factory.optimizers.checkpoint import format, torch_adam
from optim_factory.optimizers.checkpoint.format import RECORD, Live, Saved, SavedParam
from optim_factory.optimizers.checkpoint.names import REGROUPED, live_names
from optim_factory.optimizers.options import Options
from optim_factory.optimizers.roster import Group, Member
from optim_factory.optimizers.state import State, same_shard

_SHOWN = 12


class Resumed(NamedTuple):
    state: dict[str, State]
    """By name. These are still the checkpoint's own tensors."""
    groups: list[Group]
    options: Options
    skipped_steps: int
    step: int
    """The most updates that any parameter has had."""


def resume(checkpoint: Mapping[str, Any], live: Live) -> Resumed:
    saved = _read(checkpoint, live)
    _refuse(list(_other_run(saved, live)))
    by_group: list[list[Group]] = [[] for _ in live.groups]
    for member in live.members:
        settings = saved.params[member.name].settings
        if settings not in by_group[member.group]:
            by_group[member.group].append(settings)
    groups = [_settings(index, found, live) for index, found in enumerate(by_group)]
    _refuse(
        [
            f"{member.name}: {problem}"
            for member in live.members
            for problem in _misfits(saved, member, live.dtypes(member, groups[member.group]), live)
        ]
    )
    options = live.options
    if options.resume_settings == "checkpoint":
        options = dataclasses.replace(options, **saved.options)
    _report(list(dict.fromkeys(_edits(saved, by_group, live))), options)
    state = {name: p.state for name, p in saved.params.items() if p.state is not None}
    steps = [tensors["step"] for tensors in state.values() if "step" in tensors]
    step = max((int(local(count)) for count in steps if not count.is_meta), default=0)
    return Resumed(state, groups, options, saved.skipped_steps, step)


def _read(checkpoint: Mapping[str, Any], live: Live) -> Saved:
    try:
        if not (groups := checkpoint["param_groups"]):
            raise KeyError("param_groups")
        if all(RECORD in group for group in groups):
            return format.read(checkpoint, live_names(groups, live))
        if any(RECORD in group for group in groups):
            raise CheckpointError(REGROUPED)
        if torch_adam.is_torch_adam(checkpoint):
            return torch_adam.read(checkpoint, live_names(groups, live), live)
    except CheckpointError:
        raise
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise CheckpointError(
            f"The checkpoint is missing a part or is damaged ({error!r}). "
            "Pass all that optimizer.state_dict() returned."
        ) from error
    raise CheckpointError(
        f"The checkpoint's groups lack the key {RECORD!r}, and are not those of torch.optim.AdamW "
        "either. Load it into the optimizer that wrote it."
    )


def _refuse(problems: list[str]) -> None:
    if problems:
        lines = listed([f"\n  {problem}" for problem in problems], _SHOWN)
        raise CheckpointError(
            f"The checkpoint does not fit, and nothing was loaded:{lines}\n"
            "Build the optimizer from the model and the config that wrote it."
        )


def _other_run(saved: Saved, live: Live) -> Iterator[str]:
    if saved.algorithm != live.algorithm:
        yield f"its algorithm is {saved.algorithm}, not {live.algorithm}"
    if (precision := saved.options.get("precision")) not in (None, live.options.precision):
        yield f"its precision is {precision}, not {live.options.precision}"
    ours = {member.name: live.groups[member.group].get("algorithm") for member in live.members}
    if missing := [name for name in ours if name not in saved.params]:
        yield f"it lacks {listed(missing)}"
    if extra := [name for name in saved.params if name not in ours]:
        yield f"it has {listed(extra)}, which this optimizer lacks"
    if saved.algorithm == live.algorithm:
        absent = {key for p in saved.params.values() for key in live.keys if key not in p.settings}
        if absent:
            yield f"its groups lack {', '.join(sorted(absent))}"
    for name, algorithm in ours.items():
        was = saved.params[name].settings.get("algorithm") if name in saved.params else None
        if was and algorithm and was != algorithm:
            yield f"{name}: its algorithm is {was}, not {algorithm}"


def _misfits(
    saved: Saved, member: Member, dtypes: Mapping[str, torch.dtype], live: Live
) -> Iterator[str]:
    param: SavedParam = saved.params[member.name]
    if param.shape not in (None, member.shape):
        yield f"its shape is {param.shape}, not {member.shape}"
        return
    state = param.state or {}
    # DCP leaves out what has been frozen since the build.
    if param.state == {} or (param.state is None and not member.param.requires_grad):
        return
    written = dtypes.keys() & live.dtypes(member, param.settings).keys()
    needed = {"step", *(written - {"remainder", "master"} if saved.foreign else written)}
    if missing := sorted(needed - state.keys()):
        yield f"its state lacks {', '.join(missing)}"
    for name in sorted(({"step"} | dtypes.keys()) & state.keys()):
        tensor, shape = state[name], () if name == "step" else member.shape
        if not isinstance(tensor, torch.Tensor) or (tensor.is_meta and not member.param.is_meta):
            yield f"its {name} is not a tensor with data"
        elif tensor.shape != shape:
            yield f"its {name} has the shape {tuple(tensor.shape)}, not {shape}"
        elif tensor.dtype != dtypes.get(name, tensor.dtype) and not saved.foreign:
            yield f"its {name} is {tensor.dtype}, not {dtypes[name]}"
        elif is_dtensor(tensor) and not same_shard(tensor, member.param):
            yield f"its {name} is not this rank's shard; use torch.distributed.checkpoint"


def _settings(index: int, found: list[Group], live: Live) -> Group:
    """The settings that live group `index` goes on with; `found` are those its members had."""
    ours = format.settings_of(live.groups[index])
    if not found:
        return ours
    theirs = found[0]
    if live.options.resume_settings == "config":
        if not theirs.get("initial_lr"):
            return ours
        # The new rate, at the point that the schedule had reached.
        lr = theirs["lr"] * (_base_lr(ours) / theirs["initial_lr"])
        return {**ours, "lr": lr, "initial_lr": _base_lr(ours)}
    if len(found) > 1:
        raise CheckpointError(
            f"The parameters of {_label(index, live)} had different settings in the checkpoint, "
            "and nothing was loaded. Restore the old groups, or set `resume_settings: config`."
        )
    scheduled = {"initial_lr": _base_lr(theirs)} if "initial_lr" in ours else {}
    return {**ours, **theirs, **scheduled}


def _edits(saved: Saved, by_group: list[list[Group]], live: Live) -> Iterator[str]:
    for key, value in live.options.effective().items():
        if saved.options.get(key, value) != value:
            yield f"{key}: {saved.options[key]} in the checkpoint, {value} here"
    for index, found in enumerate(by_group):
        ours = _comparable(format.settings_of(live.groups[index]))
        for theirs in map(_comparable, found):
            for key in ours:
                if key in theirs and theirs[key] != ours[key]:
                    values = f"{theirs[key]} in the checkpoint, {ours[key]} here"
                    yield f"{key} of {_label(index, live)}: {values}"
    for name, view in live.views.items():
        if (was := saved.params[name].view) not in (None, view):
            yield f"{name}: {was} in the checkpoint, {view} here (this always follows the config)"


def _report(edits: list[str], options: Options) -> None:
    if edits:
        outcome = (
            "The config's settings hold, with the checkpoint's moments."
            if options.resume_settings == "config"
            else "The checkpoint's settings hold. To take the new ones and keep the moments, set "
            "`resume_settings: config`."
        )
        lines = listed([f"\n  {edit}" for edit in edits], _SHOWN)
        warn(f"Settings differ from the checkpoint's:{lines}\n{outcome}")


def _comparable(settings: Group) -> Group:
    """A schedule moves `lr` by design, so what counts is the rate that it starts from."""
    rest = {key: (*v,) if isinstance(v, list) else v for key, v in settings.items()}
    rest.pop("initial_lr", None)
    return {**rest, "lr": _base_lr(settings)}


def _base_lr(settings: Group) -> Any:
    return settings.get("initial_lr", settings.get("lr"))


def _label(index: int, live: Live) -> str:
    name = live.groups[index].get("name")
    return f"group {index} ({name})" if name else f"group {index}"
