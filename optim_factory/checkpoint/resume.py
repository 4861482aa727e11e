"""Decides what a checkpoint would change, or refuses it. Nothing here changes the optimizer."""

from __future__ import annotations

import copy
import dataclasses
import itertools
from collections.abc import Collection, Container, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from optim_factory._compat import local
from optim_factory.checkpoint import format
from optim_factory.checkpoint.format import Live, Progress, Saved, SavedParam
from optim_factory.checkpoint.run_start import Difference, Precedence, as_json
from optim_factory.checkpoint.settings import (
    ResumedGroup,
    comparable,
    group_label,
    resume_group,
    resume_options,
)
from optim_factory.distributed.layouts import is_dtensor
from optim_factory.errors import CheckpointError, as_lines, changed_settings, listed, logger
from optim_factory.optimizer.options import Options
from optim_factory.optimizer.params.param import ParamInfo
from optim_factory.optimizer.state.blank import is_blank
from optim_factory.optimizer.state.int8 import SCALES
from optim_factory.optimizer.state.tensors import (
    AVERAGE,
    State,
    TensorSpec,
    is_own_shard,
    scales_spec,
)
from optim_factory.rules.base import Rule


class Resumed(NamedTuple):
    state: dict[str, State]
    """By name. These are still the checkpoint's own tensors."""
    groups: list[ResumedGroup]
    options: Options
    added: dict[str, Any]
    """New values for the rule's `added_keys`."""
    progress: Progress
    stages: dict[str, Any]
    calls: list[int | None]
    extras: Mapping[Any, Any]
    step: int
    """The most updates that any parameter has had."""
    precedence: Precedence


def resume(saved: Saved, live: Live) -> Resumed:
    precedence = live.precedence(saved)
    options, differences = resume_options(live.options, saved.options, precedence)
    _refuse(list(_other_run(saved, live, options)))
    known = [info for info in live.params if info.name in saved.params]
    by_group: list[dict[int, SavedParam]] = [{} for _ in live.groups]
    calls: list[int | None] = [None] * len(live.groups)
    for info in known:
        param = saved.params[info.name]
        calls[info.group] = param.call
        by_group[info.group].setdefault(id(param.settings), param)
    ramped = {*saved.ramped, *live.timeline.ramped}
    groups = [
        _group(index, list(found.values()), live, precedence, ramped)
        for index, found in enumerate(by_group)
    ]
    rules = [live.rules.of(group.settings) for group in groups]
    stored = dataclasses.replace(options, precision=saved.options.get("precision") or "native")
    _refuse(
        [
            f"{info.name}: {problem}"
            for info in known
            for problem in _misfits(saved, info, rules[info.group], live, stored)
        ]
    )
    added = {
        k: saved.options[k] for k in live.added() if not (saved.foreign or precedence.takes(k))
    }
    stages = {} if precedence.takes("lr_groups") else _stages(saved, live)
    differences += itertools.chain(*(group.differences for group in groups))
    precedence.report([*differences, *_other_differences(saved, live, precedence)])
    if left_out := "; ".join(_other_parameters(saved, live)):
        logger.warning("Part of the checkpoint was loaded: %s. New ones start afresh.", left_out)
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
    return Resumed(
        state, groups, options, added, saved.progress, stages, calls, saved.extras, step, precedence
    )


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
        lines = as_lines(problems)
        raise CheckpointError(
            f"The checkpoint does not fit, and nothing was loaded:{lines}\n"
            "Build the optimizer from the model and the config that wrote it."
        )


def _other_run(saved: Saved, live: Live, options: Options) -> Iterator[str]:
    if saved.algorithm != live.algorithm:
        yield f"its algorithm is {saved.algorithm}, not {live.algorithm}"
    asked, dtypes = live.options, {info.param.dtype for info in live.params}
    is_overruled = any(options.precision_of(t) != asked.precision_of(t) for t in dtypes)
    if is_overruled and asked.precision != "auto":
        yield (
            f"its precision is {options.precision}, not {asked.precision} "
            "(`resume_settings: config` converts it)"
        )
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
    if missing := sorted({"step", *written} - state.keys()):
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


def _group(
    index: int, found: list[SavedParam], live: Live, precedence: Precedence, ramped: Collection[str]
) -> ResumedGroup:
    """Live group `index`. `found` has one of its parameters for each saved group that had any."""
    ours, label = format.settings_of(live.groups[index]), group_label(index, live.groups[index])
    if not found:
        return ResumedGroup(ours, comparable(ours), [])
    first, *others = (
        resume_group(ours, p.settings, p.configured, precedence, label=label, ramped=ramped)
        for p in found
    )
    if any(comparable(other.settings) != comparable(first.settings) for other in others):
        raise CheckpointError(
            f"The parameters of {label} had different settings in the checkpoint, "
            "and nothing was loaded. Restore the old groups, or set `resume_settings: config`."
        )
    return first._replace(differences=[d for each in (first, *others) for d in each.differences])


def _other_differences(saved: Saved, live: Live, precedence: Precedence) -> Iterator[Difference]:
    for key, how in changed_settings(saved.options, as_json(live.added())).items():
        yield Difference(key, f"{key}: {how}", precedence.takes(key))
    for name, how in changed_settings(_stages(saved, live), live.timeline.stages()).items():
        text = f"start_step and stop_step of {name}: {how}"
        yield Difference("lr_groups", text, precedence.takes("lr_groups"))
    views = {name: param.view for name, param in saved.params.items() if param.view}
    for name, how in changed_settings(views, live.views).items():
        yield Difference("splits", f"{name}: {how}", True)
