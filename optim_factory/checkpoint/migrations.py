"""All that reads what an earlier release stored differently: names, routing, 8-bit state, pickles.

A release may correct a guess about a model. A run that began before goes on as it began, with the
routing and the groups of its checkpoint.
"""

from __future__ import annotations

import copy
import functools
import itertools
import json
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import astuple
from typing import Any

import torch
from torch import Tensor

from optim_factory._compat import hook_attribute, local
from optim_factory.checkpoint.contents import Live, Saved
from optim_factory.distributed import regions
from optim_factory.distributed.layouts import is_dtensor, like
from optim_factory.errors import listed, warn
from optim_factory.optimizer.params.groups import RECORD
from optim_factory.optimizer.params.param import ParamInfo
from optim_factory.optimizer.params.table import Group
from optim_factory.optimizer.state.int8 import SCALES, chunk_indices, is_quantized, scales_region
from optim_factory.optimizer.state.specs import State
from optim_factory.plan import MatrixView, canonical_name
from optim_factory.registry import OPTIMIZERS
from optim_factory.rules.base import Rule
from optim_kernels.ops.quantization import BLOCK, encode

_VIEW = re.compile(r"out_dim=(\d+) stacked=(\w+) splits=(\[.*?\])")
_OLD_ATTRIBUTE = re.compile(
    r"_(rules|options|views|wrapping|watch|guard|planner|timeline|calls|optimizer_\w+_hooks)"
    r"|__[gs]etstate__|grad_norm|skipped_steps|add_param_group|load_state_dict|ema_weights|stats"
)


def saved_routing(saved: Saved, live: Live) -> tuple[list[Group] | None, dict[str, MatrixView]]:
    """The groups to go on with, or None for the live ones; and their matrices' views."""
    precedence, views = saved.record.precedence(live.run), live.run.views
    is_rerouted = not precedence.changed.isdisjoint({"muon_include", "muon_exclude"})
    groups = None
    if _has_the_same_lr_groups(saved, live) and not (is_rerouted and precedence.mode == "auto"):
        groups = _groups(saved, live, precedence.takes("lr") or precedence.takes("weight_decay"))
    if saved.record.config is not None and not precedence.takes("splits"):
        views = {
            n: v for n, v in views.items() if n not in saved.params or not saved.params[n].view
        }
    kept = {}
    for group in groups or live.groups:
        is_matrix = live.run.rules.fallback and group["algorithm"] == live.algorithm
        for name in group.get("param_names", ()) if is_matrix else ():
            if not live.run.planner.plans and name in saved.params and not saved.params[name].view:
                continue  # Up to format 3 the class `Muon` read it as one (out, rest) matrix.
            if name in views:
                kept[name] = views[name]
            elif name in saved.params and (found := _VIEW.match(saved.params[name].view or "")):
                splits = tuple(json.loads(found[3]))
                kept[name] = MatrixView(int(found[1]), found[2] == "True", splits)
    return groups, kept


def renumbered(saved: Saved, before: Sequence[ParamInfo], after: Sequence[ParamInfo]) -> Saved:
    """Parameters without names go by their positions, which other groups have changed."""
    now = {id(info.param): info.name for info in after}
    names = {info.name: now[id(info.param)] for info in before}
    return saved._replace(params={names.get(name, name): p for name, p in saved.params.items()})


def _has_the_same_lr_groups(saved: Saved, live: Live) -> bool:
    """If not, the config was edited, and `resume_settings` decides as it does for any edit."""
    plans = live.run.planner.plans
    if saved.is_torchs or saved.record.algorithm != live.algorithm:
        return False
    if not plans:  # Without a config, only a move between Muon and AdamW can matter.
        return bool(_moved(saved, live))
    return all(
        f"{param.group.name}/".startswith(f"{plans[info.name].group}/")
        or param.group.name == live.groups[info.group].get("name")
        or param.group.is_numbered
        for info in live.params
        if info.name in plans and (param := saved.params.get(info.name))
    )


def _moved(saved: Saved, live: Live) -> list[ParamInfo]:
    return [
        info
        for info in live.params
        if (param := saved.params.get(info.name))
        and param.group.settings.get("algorithm") != live.groups[info.group].get("algorithm")
    ]


def _groups(saved: Saved, live: Live, follows_config: bool) -> list[Group] | None:
    known, moved = [info for info in live.params if info.name in saved.params], _moved(saved, live)
    pairs = {(saved.params[info.name].group.place, info.group) for info in known}
    is_alike = len(pairs) == len(dict(pairs)) == len({now for _, now in pairs})
    if not moved and (is_alike or follows_config):
        return None
    what = f"another algorithm for {listed(p.name for p in moved)}" if moved else "other groups"
    warn(
        f"The checkpoint has {what} than the plan has now, and the run goes on with the "
        "checkpoint's. `explain` shows what a new run would get. If a scheduler of torch's has "
        "a setting for each group, build it after this load."
    )
    as_saved = {info.name for info in (moved if follows_config else known)}
    old, new = defaultdict(list), defaultdict(list)
    for info in live.params if live.run.planner.plans else live.in_given_order():
        if info.name in as_saved:
            old[saved.params[info.name].group.place].append(info)
        else:
            new[info.group].append(info)
    restored = [_restored(old[index], saved, live, follows_config) for index in sorted(old)]
    rest = [_with_members(live.groups[index], members) for index, members in new.items()]
    return [*rest, *restored] if follows_config else [*restored, *rest]


def _restored(members: list[ParamInfo], saved: Saved, live: Live, follows_config: bool) -> Group:
    """A saved group, with the live settings of a member that has kept its algorithm."""
    param = saved.params[members[0].name]
    mates = (
        live.groups[info.group]
        for info in live.params
        if info.name in saved.params and saved.params[info.name].group.place == param.group.place
    )
    algorithm = param.group.settings.get("algorithm")
    unmoved = next((group for group in mates if group.get("algorithm") == algorithm), None)
    if unmoved is None and follows_config:
        names = listed(info.name for info in members)
        warn(f"The config has no {algorithm} settings for {names}, so those keep the saved ones.")
    group = unmoved or {**live.groups[members[0].group], **param.group.settings}
    return _with_members(group, members) | ({"name": param.group.name} if "name" in group else {})


def _with_members(group: Group, members: list[ParamInfo]) -> Group:
    names = {"param_names": [info.name for info in members]} if "param_names" in group else {}
    return {**group, "params": [info.param for info in members], **names}


def names_of_numbered(groups: Sequence[Group], live: Live) -> dict[str, str]:
    """Commit 4223888 named an added parameter `#4` if it was frozen or left out at the build."""
    saved = {canonical_name(name) for group in groups for name in group.get("param_names", ())}
    numbers = sorted((name for name in saved if re.fullmatch(r"#\d+", name)), key=_number)
    others = [
        p for p in live.in_given_order() if p.name in numbers or canonical_name(p.name) not in saved
    ]
    if len(numbers) != len(others) or {info.name for info in others} == set(numbers):
        return {}
    return {number: info.name for number, info in zip(numbers, others, strict=True)}


def _number(name: str) -> int:
    return int(name[1:])


def matched_by_shape(groups: Sequence[Group], live: Live) -> list[list[str]] | None:
    """Up to format 3 the class `Muon` took every matrix. None if the groups differ otherwise."""
    sizes, ours = ([len(group["params"]) for group in side] for side in (groups, live.groups))
    if sizes == ours or not (live.run.rules.fallback and all(RECORD in group for group in groups)):
        return None
    waiting = defaultdict(list)
    for info in reversed(live.in_given_order()):
        waiting[info.shape].append(info)
    shapes = [[tuple(each or ()) for each in json.loads(g[RECORD])["shapes"]] for g in groups]
    if Counter(itertools.chain(*shapes)) != Counter(info.shape for info in live.params):
        return None
    found = [[waiting[shape].pop() for shape in each] for each in shapes]
    pairs = {
        (index, info.group)
        for index, members in enumerate(found)
        for info in members
        if groups[index].get("algorithm") == live.groups[info.group].get("algorithm")
    }
    is_alike = len(pairs) == len(dict(pairs)) == len({now for _, now in pairs})
    return [[info.name for info in members] for members in found] if is_alike else None


def with_known_precision(saved: Saved) -> Saved:
    """Commit 4223888 took a spelling such as "Master" from `AdamW`, and ran it as native."""
    if (options := saved.record.options)["precision"] in ("auto", "native", "master", "stochastic"):
        return saved
    record = saved.record._replace(options={**options, "precision": None})
    return saved._replace(record=record, is_loose=True)


def with_current_int8(states: dict[str, State], saved: Saved, live: Live) -> dict[str, State]:
    """Format 3 has the same names, shapes and dtypes for 8-bit state, but other formulas."""
    if saved.record.progress.get("format", 1) > 3:
        return states
    return {p.name: _requantized(states[p.name], p) for p in live.params if p.name in states}


@torch.inference_mode(False)
def _requantized(state: State, info: ParamInfo | None = None) -> State:
    """With new tensors for the quantized moments, since the caller may load the old ones again."""
    found = dict(state)
    for name in (name for name in state if is_quantized(state, name)):
        whole, whole_scales = state[name], state[name + SCALES]
        old, old_scales = local(whole), local(whole_scales)
        if info and is_dtensor(whole) and not is_dtensor(whole_scales):
            # DCP had no sharded scales to load into, because this optimizer keeps floats.
            old_scales = regions.take(whole_scales, scales_region(info))
        new, scales = (
            old.new_empty(old.shape),
            old.new_empty(old_scales.shape, dtype=torch.bfloat16),
        )
        for index, blocks in chunk_indices(old, scales):
            values = _decoded_format_3(old[index], old_scales[blocks].to(old.device))
            new[index], scales[blocks] = encode(values, scales[blocks], 0.5)
        found |= {name: like(new, whole), name + SCALES: like(scales, whole, whole_scales.shape)}
    return found


def _decoded_format_3(quantized: Tensor, scales: Tensor) -> Tensor:
    q = quantized.float().flatten(scales.ndim - 1)
    a = scales.float().repeat_interleave(BLOCK, -1)[..., : q.shape[-1]]
    values = torch.where(a < 0, (a * (q + 128) / 255).square(), a * q / (254 - q.abs()))
    return values.reshape(quantized.shape)


def upgraded_pickle(state: dict[str, Any], rule: type[Rule] | None) -> dict[str, Any]:
    """An optimizer's attributes in commit 4223888 or a236ec6, as `pickled_run` writes them now.

    The objects among them are stand-ins from `old_pickles`, which only hold attributes.
    """
    # Another package's optimizer had an object with those attributes among its hooks.
    old = state if rule else vars(state[hook_attribute("step_pre")]["optim_factory"])
    guard, planner = vars(old["_guard"]), old.get("_planner")
    timeline = vars(old["_timeline"]) if "_timeline" in old else {}
    lr_groups = list(timeline.get("groups", {}).values())
    progress = {"skipped_steps": guard["skipped"], "streak": guard["_streak"]}
    if spikes := guard.get("_spikes"):
        # The tensor is not read here: torch's older file format fills it after the unpickling.
        progress["spikes"] = {"norms": vars(spikes)["_norms"], "trained": vars(spikes)["_trained"]}
    stored = {
        "rule_config": rule and _rule_config(old, rule),
        "options": vars(old["_options"]),
        "wrapping": old["_wrapping"],
        "config": planner and planner.arguments[1],
        "schedules": {group.name: group.scheduler for group in lr_groups},
        "plans": timeline.get("plans", {}),
        "ramped": timeline.get("ramped", ()),
        "stages": {group.name: (group.start_step, group.stop_step) for group in lr_groups},
        "progress": progress | {"update": timeline.get("update", 0)},
        "grad_norm": guard["norm"],
        "resumed_at": guard["resumed_at"],
        "start": None,
        "views": {name: astuple(view) for name, view in old.get("_views", {}).items()},
        "calls": old.get("_calls", ()),
        "must_rebase": False,
    }
    rest = {key: value for key, value in state.items() if not _OLD_ATTRIBUTE.fullmatch(key)}
    if rule:
        # In torch's older file format, tensors get their values only after all else is unpickled.
        rest["state"] = functools.partial(_all_requantized, rest["state"])
    return {**rest, RECORD: stored}


def _all_requantized(old: dict[Any, Any]) -> dict[Any, Any]:
    held = copy.copy(old)
    held.update({key: _requantized(own) for key, own in old.items() if isinstance(key, Tensor)})
    return held


def _rule_config(old: dict[str, Any], rule: type[Rule]) -> Any:
    if "_rules" in old:
        return old["_rules"].main.config
    cls, defaults = OPTIMIZERS.classes[rule.name], old["defaults"]  # Commit 4223888 had only keys.
    keys = {key: old[f"_{key}"] for key in cls.build_only_keys if f"_{key}" in old}
    keys |= {key: value for key, value in defaults.items() if key != "lr"}
    return cls(learning_rate=float(defaults["lr"]), **keys)
