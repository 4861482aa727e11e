"""Decides what a checkpoint would change, or refuses it. Nothing here changes the optimizer."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Collection, Container, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from optim_factory._compat import local
from optim_factory.config.provenance import offering_former_reading
from optim_factory.distributed.layouts import is_dtensor
from optim_factory.engine.blank import is_blank
from optim_factory.engine.checkpoint import format
from optim_factory.engine.checkpoint.format import Live, Progress, Saved, SavedParam
from optim_factory.engine.options import Options
from optim_factory.engine.param import ParamInfo
from optim_factory.engine.rule import Rule
from optim_factory.engine.small_state import SCALES
from optim_factory.engine.state import AVERAGE, State, TensorSpec, is_own_shard, scales_spec
from optim_factory.engine.table import Group
from optim_factory.engine.torch_keys import SWITCHES, cycled_keys
from optim_factory.errors import CheckpointError, changed_settings, listed, warn

_SHOWN = 12


class Resumed(NamedTuple):
    state: dict[str, State]
    """By name. These are still the checkpoint's own tensors."""
    groups: list[Group]
    options: Options
    added: dict[str, Any]
    """New values for the rule's `added_keys`."""
    progress: Progress
    stages: dict[str, Any]
    calls: list[int | None]
    extras: Mapping[Any, Any]
    step: int
    """The most updates that any parameter has had."""


def resume(saved: Saved, live: Live) -> Resumed:
    with offering_former_reading(live.rules.main.config):
        return _resume(saved, live)


def _resume(saved: Saved, live: Live) -> Resumed:
    _refuse(list(_other_run(saved, live)))
    known = [info for info in live.params if info.name in saved.params]
    by_group: list[list[Group]] = [[] for _ in live.groups]
    calls: list[int | None] = [None] * len(live.groups)
    for info in known:
        param = saved.params[info.name]
        calls[info.group] = param.call
        if param.settings not in by_group[info.group]:
            by_group[info.group].append(param.settings)
    groups = [_settings(index, found, live) for index, found in enumerate(by_group)]
    rules = list(map(live.rules.of, groups))
    options, added, stages = live.options, {}, {}
    if options.resume_settings == "checkpoint" and not saved.foreign:
        theirs = {key: saved.options[key] for key in options.saved() if key != "precision"}
        options = dataclasses.replace(options, **theirs)
        added = {key: saved.options[key] for key in live.added()}
        stages = _stages(saved, live)
    _refuse(
        [
            f"{info.name}: {problem}"
            for info in known
            for problem in _misfits(saved, info, rules[info.group], live, options)
        ]
    )
    report(list(dict.fromkeys(_edits(saved, by_group, live))), options)
    if differences := list(_other_parameters(saved, live)):
        warn(f"Part of the checkpoint was loaded: {'; '.join(differences)}. New ones start afresh.")
    state: dict[str, State] = {
        info.name: {} for info in live.params if info.name not in saved.params
    }
    for info in known:
        if (held := saved.params[info.name].state) is not None and not info.is_elsewhere:
            specs = live.specs(info, rules[info.group], options)
            state[info.name] = _own(held, specs) if saved.uniform else held
    steps = [tensors["step"] for tensors in state.values() if "step" in tensors]
    step = max(
        (int(local(count)) for count in steps if not (count.is_meta or is_blank(count))), default=0
    )
    return Resumed(state, groups, options, added, saved.progress, stages, calls, saved.extras, step)


def _stages(saved: Saved, live: Live) -> dict[str, Any]:
    """The checkpoint's `start_step` and `stop_step`, for each lr group that it had too."""
    plans = live.timeline.plans
    names = {plans[name].group for name in plans.keys() & saved.params.keys()}
    had = () if saved.foreign else names & live.timeline.groups.keys()
    return {name: tuple(saved.stages.get(name, (0, None))) for name in had}


def _own(state: State, names: Container[str]) -> State:
    return {name: tensor for name, tensor in state.items() if name == "step" or name in names}


def _refuse(problems: list[str]) -> None:
    if problems:
        lines = _lines(problems)
        raise CheckpointError(
            f"The checkpoint does not fit, and nothing was loaded:{lines}\n"
            "Build the optimizer from the model and the config that wrote it."
        )


def _lines(items: list[str]) -> str:
    more = [f"and {len(items) - _SHOWN} more"] * (len(items) > _SHOWN)
    return "".join(f"\n  {item}" for item in (*items[:_SHOWN], *more))


def _other_run(saved: Saved, live: Live) -> Iterator[str]:
    if saved.algorithm != live.algorithm:
        yield f"its algorithm is {saved.algorithm}, not {live.algorithm}"
    if (precision := saved.options.get("precision")) not in (None, live.options.precision):
        yield f"its precision is {precision}, not {live.options.precision}"
    ours = {info.name: live.groups[info.group].get("algorithm") for info in live.params}
    if not (live.options.resume_partial and ours.keys() & saved.params.keys()):
        if differences := list(_other_parameters(saved, live)):
            differences[-1] += " (`resume_partial: true` loads what both have)"
        yield from differences
    if any("lr" not in param.settings for param in saved.params.values()):
        yield "its groups lack lr"
    for name, algorithm in ours.items():
        was = saved.params[name].settings.get("algorithm") if name in saved.params else None
        if was and algorithm and was != algorithm:
            yield f"{name}: its algorithm is {was}, not {algorithm}"


def _other_parameters(saved: Saved, live: Live) -> Iterator[str]:
    ours = dict.fromkeys(info.name for info in live.params)
    if missing := [name for name in ours if name not in saved.params]:
        yield f"it lacks {listed(missing)}"
    if extra := [name for name in saved.params if name not in ours]:
        yield f"it has {listed(extra)}, which this optimizer lacks"


def _misfits(
    saved: Saved, info: ParamInfo, rule: Rule, live: Live, options: Options
) -> Iterator[str]:
    param: SavedParam = saved.params[info.name]
    if param.shape not in (None, info.shape):
        yield f"its shape is {param.shape}, not {info.shape}"
        return
    state = param.state or {}
    # DCP leaves out what has been frozen since the build, and FSDP1 what other ranks hold.
    if (
        info.is_elsewhere
        or param.state == {}
        or (param.state is None and not info.param.requires_grad)
    ):
        return
    specs = _as_stored(param, info, rule, live, options)
    wrote = live.rules.of({**live.groups[info.group], "amsgrad": False, **param.settings})
    written = specs.keys() & _as_stored(param, info, wrote, live, options).keys()
    if not saved.options.get("weight_average") and wrote._average_decay() is None:
        written -= {AVERAGE}
    needed = {
        "step",
        *(written - {"remainder", "master"} if not saved.options.get("precision") else written),
    }
    if missing := sorted(needed - state.keys()):
        yield f"its state lacks {', '.join(missing)}"
    for name in sorted(({"step"} | specs.keys()) & state.keys()):
        tensor, spec = state[name], specs.get(name)
        shape = spec.shape if spec else ()
        if not isinstance(tensor, torch.Tensor) or (
            tensor.is_meta and not info.param.is_meta and not is_blank(tensor)
        ):
            yield f"its {name} is not a tensor with data"
        elif tensor.shape != shape:
            yield f"its {name} has the shape {tuple(tensor.shape)}, not {shape}"
        elif spec and tensor.dtype != spec.dtype and not (saved.foreign or saved.uniform):
            yield f"its {name} is {tensor.dtype}, not {spec.dtype}"
        elif spec and is_dtensor(tensor) and not is_own_shard(tensor, info.param, spec):
            yield f"its {name} is not this rank's shard; use torch.distributed.checkpoint"


def _as_stored(
    param: SavedParam, info: ParamInfo, rule: Rule, live: Live, options: Options
) -> Mapping[str, TensorSpec]:
    """The rule's state in the form that the checkpoint has it: the load converts codes."""
    in_floats = copy.copy(rule)
    in_floats._state_dtype = "auto"
    specs = dict(live.specs(info, in_floats, options))
    for name in specs.keys() & param.in_codes:
        specs |= {name: TensorSpec(torch.int8, info.shape), name + SCALES: scales_spec(info.shape)}
    return specs


def _settings(index: int, found: list[Group], live: Live) -> Group:
    """The settings that live group `index` goes on with; `found` are those its parameters had."""
    ours = format.settings_of(live.groups[index])
    if not found:
        return ours
    if len(found) > 1 and live.options.resume_settings == "checkpoint":
        raise CheckpointError(
            f"The parameters of {_label(index, live)} had different settings in the checkpoint, "
            "and nothing was loaded. Restore the old groups, or set `resume_settings: config`."
        )
    return continued(ours, _with_switches(found[0], ours), live.options)


def _with_switches(theirs: Group, ours: Group) -> Group:
    """A saved group that lacks one of them had it off, or inherited it."""
    absent = {**dict.fromkeys(SWITCHES, False), "state_dtype": None}
    return {key: value for key, value in absent.items() if key in ours} | theirs


def continued(ours: Group, theirs: Group, options: Options) -> Group:
    """A live group's settings, after a load of the saved ones."""
    if options.resume_settings == "checkpoint":
        scheduled = {"initial_lr": _base_lr(theirs)} if "initial_lr" in ours else {}
        return {**ours, **theirs, **scheduled}
    if not theirs.get("initial_lr"):
        return ours
    # The new rate, at the point that the schedule had reached.
    lr = theirs["lr"] * (_base_lr(ours) / theirs["initial_lr"])
    return {**ours, "lr": lr, "initial_lr": _base_lr(ours)}


def _edits(saved: Saved, by_group: list[list[Group]], live: Live) -> Iterator[str]:
    shared = comparable(live.options.effective() | live.added())
    for key, how in changed_settings(comparable(saved.options), shared).items():
        yield f"{key}: {how}"
    for index, found in enumerate(by_group):
        ours = format.settings_of(live.groups[index])
        for theirs in found:
            for key, how in group_edits(theirs, ours, {*saved.ramped, *live.timeline.ramped}):
                yield f"{key} of {_label(index, live)}: {how}"
    for name, how in changed_settings(_stages(saved, live), live.timeline.stages()).items():
        yield f"start_step and stop_step of {name}: {how}"
    views = {name: param.view for name, param in saved.params.items() if param.view}
    for name, how in changed_settings(views, live.views).items():
        yield f"{name}: {how} (this always follows the config)"


def group_edits(theirs: Group, ours: Group, ramped: Collection[str]) -> Iterator[tuple[str, str]]:
    """The settings that differ, and how, less those that a schedule moves."""
    moving = {*ramped, *cycled_keys(theirs)}
    sides = _with_switches(theirs, ours), _with_switches(ours, theirs)
    changes = changed_settings(*map(comparable, sides))
    return ((key, how) for key, how in changes.items() if key not in moving)


def report(edits: list[str], options: Options) -> None:
    if edits:
        outcome = (
            "The config's settings hold, with the checkpoint's moments."
            if options.resume_settings == "config"
            else "The checkpoint's settings hold. To take the new ones and keep the moments, set "
            "`resume_settings: config`."
        )
        lines = _lines(edits)
        warn(f"Settings differ from the checkpoint's:{lines}\n{outcome}")


def comparable(settings: Group) -> Group:
    """A schedule moves `lr` by design, so what counts is the rate that it starts from."""
    rest = {key: (*v,) if isinstance(v, list) else v for key, v in settings.items()}
    rest.pop("initial_lr", None)
    return {**rest, "lr": _base_lr(settings)}


def _base_lr(settings: Group) -> Any:
    return settings.get("initial_lr", settings.get("lr"))


def _label(index: int, live: Live) -> str:
    name = live.groups[index].get("name")
    return f"group {index} ({name})" if name else f"group {index}"
