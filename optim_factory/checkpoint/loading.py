"""`load_state_dict()` of a rule: every check first, and only then the changes."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from optim_factory._compat import local
from optim_factory.checkpoint import migrations, reading
from optim_factory.checkpoint.contents import Live, Saved, SavedGroup, SavedParam
from optim_factory.checkpoint.precedence import Difference, Precedence
from optim_factory.checkpoint.saving import describe_view
from optim_factory.checkpoint.settings import ResumedSettings
from optim_factory.distributed.layouts import is_dtensor
from optim_factory.errors import CheckpointError, as_lines, changed_settings, listed, logger
from optim_factory.optimizer.options import Options
from optim_factory.optimizer.params.groups import allows_average, settings_of
from optim_factory.optimizer.params.param import ParamInfo
from optim_factory.optimizer.params.parameters import Parameters
from optim_factory.optimizer.params.table import Group
from optim_factory.optimizer.progress import WHOLE_RUN, Stage
from optim_factory.optimizer.run import RuleRun
from optim_factory.optimizer.run_start import as_json
from optim_factory.optimizer.state.blank import BlankTensor, is_blank
from optim_factory.optimizer.state.int8 import SCALES
from optim_factory.optimizer.state.specs import (
    AVERAGE,
    Specs,
    State,
    TensorSpec,
    param_specs,
    scales_spec,
    wants_int8,
)
from optim_factory.optimizer.state.store import StateStore
from optim_factory.optimizer.state.tensors import is_own_shard
from optim_factory.rules.base import Rule, own_average_decay


def load(
    run: RuleRun,
    groups: list[Group],
    params: Parameters,
    store: StateStore,
    checkpoint: Mapping[str, Any],
) -> None:
    table, written = store.current_table(groups), list[BlankTensor]()
    live = Live(run, groups, table.params, params.given_order)
    saved = reading.read(checkpoint, live, written)
    regrouped, views = migrations.saved_routing(saved, live)
    live = live._replace(run=dataclasses.replace(run, views=views))
    if regrouped is not None:
        table = store.new_table(regrouped, live.run)
        saved = migrations.renumbered(saved, live.params, table.params)
        live = live._replace(groups=regrouped, params=table.params)

    settings = ResumedSettings(run, saved.record)
    precedence = settings.precedence
    _refuse(list(_other_run(saved, live, settings.options)))
    were = _saved_groups(saved, live)
    for group, own in zip(live.groups, were, strict=True):
        settings.add_group(group.get("name"), settings_of(group), own)
    states = migrations.with_current_int8(_checked_states(saved, live, settings), saved, live)
    added = () if saved.is_torchs else run.rules.main.added_keys
    kept = {key: saved.record.options[key] for key in added if not precedence.takes(key)}
    config = dataclasses.replace(run.rules.main.config, **kept) if kept else run.rules.main.config
    stages = {} if precedence.takes("lr_groups") else _stages(saved, live)
    settings.report(_other_differences(saved, live, precedence))
    if left_out := "; ".join(_other_parameters(saved, live)):
        logger.warning(
            "Part of the checkpoint was loaded: %s. New parameters start with fresh state.",
            left_out,
        )
    counts = (state["step"] for state in states.values() if "step" in state)
    steps = max((int(local(n)) for n in counts if not (n.is_meta or is_blank(n))), default=0)

    with run.progress.changing("load_state_dict()"):
        groups[:], run.views, run.rules.main.config = live.groups, views, config
        run.must_rebase |= regrouped is not None
        settings.apply(groups)
        run.edits.restore(groups, [own[-1].call if own else None for own in were])
        run.progress.stages |= stages
        run.progress.resume(saved.record.progress, steps)
        params.name_apart(groups)
        store.load(table, groups, states, written)
        store.held.update(copy.deepcopy(dict(saved.extras)))


def _refuse(problems: list[str]) -> None:
    if problems:
        raise CheckpointError(
            f"The checkpoint does not fit, and nothing was loaded:{as_lines(problems)}\n"
            "Build the optimizer from the model and the config that wrote it."
        )


def _other_run(saved: Saved, live: Live, options: Options) -> Iterator[str]:
    """The signs that another kind of run wrote the checkpoint."""
    if saved.record.algorithm != live.algorithm:
        yield f"its algorithm is {saved.record.algorithm}, not {live.algorithm}"
    asked, dtypes = live.run.options, {info.param.dtype for info in live.params}
    is_overruled = any(options.precision_of(t) != asked.precision_of(t) for t in dtypes)
    if is_overruled and asked.precision != "auto":
        yield (
            f"its precision is {options.precision}, not {asked.precision} "
            "(`resume_settings: config` converts it)"
        )
    ours = {info.name: live.groups[info.group].get("algorithm") for info in live.params}
    if not (asked.resume_partial and ours.keys() & saved.params.keys()):
        if differences := list(_other_parameters(saved, live)):
            differences[-1] += " (`resume_partial: true` loads what both have)"
        yield from differences
    if any("lr" not in param.group.settings for param in saved.params.values()):
        yield "its groups lack lr"
    for name, algorithm in ours.items():
        was = saved.params[name].group.settings.get("algorithm") if name in saved.params else None
        if was and algorithm and was != algorithm:
            yield f"{name}: its algorithm is {was}, not {algorithm}"


def _other_parameters(saved: Saved, live: Live) -> Iterator[str]:
    ours = dict.fromkeys(info.name for info in live.params)
    if missing := [name for name in ours if name not in saved.params]:
        yield f"it lacks {listed(missing)}"
    if extra := [name for name in saved.params if name not in ours]:
        yield f"it has {listed(extra)}, which this optimizer lacks"


def _saved_groups(saved: Saved, live: Live) -> list[list[SavedGroup]]:
    """For each live group, the saved groups that its parameters were in."""
    found: list[dict[int, SavedGroup]] = [{} for _ in live.groups]
    for info in live.params:
        if param := saved.params.get(info.name):
            found[info.group].setdefault(param.group.place, param.group)
    return [list(each.values()) for each in found]


def _checked_states(saved: Saved, live: Live, settings: ResumedSettings) -> dict[str, State]:
    """By name, the checkpoint's own tensors. A parameter that keeps its live state is left out."""
    resumed = dataclasses.replace(live.run, options=settings.options)
    precision = saved.record.options.get("precision") or "native"
    wrote = dataclasses.replace(
        live.run, options=dataclasses.replace(settings.options, precision=precision)
    )
    rules = [live.run.rules.of(group.settings) for group in settings.groups]
    states, problems = dict[str, State](), list[str]()
    for info in live.params:
        if (param := saved.params.get(info.name)) is None:
            states[info.name] = {}
            continue
        rule, group = rules[info.group], settings.groups[info.group].settings
        misfits = _misfits(saved, info, rule, wrote, live.groups[info.group])
        problems += (f"{info.name}: {problem}" for problem in misfits)
        if param.state is None or info.is_elsewhere:
            continue
        states[info.name] = param.state
        if saved.is_loose:
            own = {"step", *param_specs(resumed, info, rule, wants_int8(group, resumed.options))}
            own -= set() if _had_average(saved, param, rule) else {AVERAGE}
            states[info.name] = {name: t for name, t in param.state.items() if name in own}
    _refuse(problems)
    return states


def _misfits(
    saved: Saved, info: ParamInfo, rule: Rule, wrote: RuleRun, group: Group
) -> Iterator[str]:
    """What is wrong with one parameter's state. `wrote` has the precision of the checkpoint."""
    param = saved.params[info.name]
    if param.shape not in (None, info.shape):
        yield f"its shape is {param.shape}, not {info.shape}"
        return
    state = param.state or {}
    # DCP leaves out what has been frozen since the build, and FSDP1 what other ranks hold.
    is_frozen = param.state is None and not info.param.requires_grad
    if info.is_elsewhere or param.state == {} or is_frozen:
        return
    specs = _as_stored(param, info, rule, wrote)
    old_rule = wrote.rules.of({**group, "amsgrad": False, **param.group.settings})
    expected = specs.keys() & _as_stored(param, info, old_rule, wrote).keys()
    if not _had_average(saved, param, old_rule):
        expected -= {AVERAGE}
    if missing := sorted({"step", *expected} - state.keys()):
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
        elif spec and tensor.dtype != spec.dtype and not (saved.is_torchs or saved.is_loose):
            yield f"its {name} is {tensor.dtype}, not {spec.dtype}"
        elif spec and is_dtensor(tensor) and not is_own_shard(tensor, info.param, spec):
            yield f"its {name} is not this rank's shard; use torch.distributed.checkpoint"


def _had_average(saved: Saved, param: SavedParam, rule: Rule) -> bool:
    is_kept = saved.record.options.get("weight_average") or own_average_decay(rule) is not None
    return bool(is_kept) and allows_average(param.group.settings)


def _as_stored(param: SavedParam, info: ParamInfo, rule: Rule, wrote: RuleRun) -> Specs:
    """The rule's state in the form that the checkpoint has: the load converts to and from int8."""
    specs = dict(param_specs(wrote, info, rule, int8=False))
    for name in specs.keys() & param.quantized:
        specs |= {name: TensorSpec(torch.int8, info.shape), name + SCALES: scales_spec(info.shape)}
    return specs


def _stages(saved: Saved, live: Live) -> dict[str, Stage]:
    """The checkpoint's `start_step` and `stop_step`, for each lr group that it had too."""
    plans = live.run.planner.plans
    names = {plans[name].group for name in plans.keys() & saved.params.keys()}
    had = () if saved.is_torchs else names & live.run.progress.stages.keys()
    return {name: saved.record.stages.get(name, WHOLE_RUN) for name in had}


def _other_differences(saved: Saved, live: Live, precedence: Precedence) -> Iterator[Difference]:
    run = live.run
    for key, how in changed_settings(saved.record.options, as_json(run.rules.added_keys())).items():
        yield Difference(key, f"{key}: {how}", precedence.takes(key))
    for name, how in changed_settings(_stages(saved, live), run.progress.stages).items():
        text = f"start_step and stop_step of {name}: {how}"
        yield Difference("lr_groups", text, precedence.takes("lr_groups"))
    theirs = {name: param.view for name, param in saved.params.items() if param.view}
    ours = {name: describe_view(view) for name, view in run.views.items()}
    for name, how in changed_settings(theirs, ours).items():
        yield Difference("splits", f"{name}: {how}", True)
