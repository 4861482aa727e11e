"""`state_dict()` of a rule: torch's two keys, with a record in each group."""

from __future__ import annotations

import itertools
import json
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from optim_factory._compat import is_fsdp1_parameter, local
from optim_factory.checkpoint import record
from optim_factory.checkpoint.template import as_template
from optim_factory.distributed.layouts import like
from optim_factory.optimizer.params.groups import RECORD, plain
from optim_factory.optimizer.params.param import ParamInfo
from optim_factory.optimizer.params.table import Group
from optim_factory.optimizer.run import RuleRun
from optim_factory.optimizer.state.blank import viewed
from optim_factory.optimizer.state.int8 import is_quantized
from optim_factory.optimizer.state.specs import State
from optim_factory.optimizer.state.store import StateStore
from optim_factory.plan import MatrixView


def save(run: RuleRun, groups: list[Group], store: StateStore) -> dict[str, Any]:
    run.progress.require_whole()
    table = store.current_table(groups)
    run.follow_edits(groups)
    store.part_from_snapshots()
    is_fresh = store.is_fresh
    store.average.start_missing(store.held)
    if store.is_allocated:
        states = [store.held[info.param] for info in table.params]
    else:
        states = list(store.blanks(table, groups))
    unified = _names_to_unify(states) if run.wrapping.fsdp1 else []

    packed_groups, places = [], itertools.count()
    for group, fields in zip(groups, record.write(run, groups), strict=True):
        own = list(itertools.islice(places, len(group["params"])))
        kept = {k: plain(v) for k, v in group.items() if k not in ("params", "norm_group")}
        fields |= _describe(run, [table.params[i] for i in own], [states[i] for i in own])
        # DCP drops the group's own `initial_lr` where the scheduler is built after the load.
        fields |= {"added_with": run.edits.call_of(group), "initial_lr": kept.get("initial_lr")}
        fields |= {"uniform": True} if unified else {}
        packed_groups.append({**kept, RECORD: json.dumps(fields), "params": own})

    # A parameter that is in no group keeps its state, but a checkpoint leaves it out.
    packed: dict[Any, Any] = {
        key: value for key, value in store.held.items() if not isinstance(key, Tensor)
    }
    for place, (info, state) in enumerate(zip(table.params, states, strict=True)):
        if state and not info.is_elsewhere:
            stored = _unified(state, unified, info.param) if unified else _stored(state)
            packed[place] = store.snapshot(stored) if is_fresh and store.is_allocated else stored

    checkpoint = {"state": packed, "param_groups": packed_groups}
    if not is_fresh:
        return checkpoint
    optional = range(len(groups)) if run.options.resume_partial else ()
    return as_template(checkpoint, optional, can_regroup=True)


def describe_view(view: MatrixView) -> str:
    return f"out_dim={view.out_dim} stacked={view.stacked} splits={list(view.splits)}"


def _describe(run: RuleRun, infos: Sequence[ParamInfo], states: Sequence[State]) -> record.Fields:
    """The fields that have an entry for each of a group's parameters."""
    fields: record.Fields = {
        "shapes": [
            None if is_fsdp1_parameter(p.param) and not p.is_flat else p.shape for p in infos
        ],
        "views": [describe_view(run.views[p.name]) if p.name in run.views else None for p in infos],
        "has_state": ["step" in state for state in states],
    }
    if any(quantized := [[name for name in s if is_quantized(s, name)] for s in states]):
        fields["in_codes"] = quantized
    return fields


def _names_to_unify(states: Iterable[State]) -> list[str]:
    """FSDP1 gathers state only where all parameters have the same tensors, all of one dtype.

    Empty where that holds already.
    """
    shaped = [{n: t for n, t in each.items() if getattr(t, "ndim", 0)} for each in states]
    dtypes = {tensor.dtype for each in shaped for tensor in each.values()}
    names = sorted({name for each in shaped for name in each})
    return names if len(dtypes) > 1 or any(len(each) < len(names) for each in shaped) else []


def _unified(state: State, names: Sequence[str], param: Tensor) -> State:
    """With each of `names` in float32 at least, and zeros for those that the parameter lacks."""
    dtype = torch.promote_types(param.dtype, torch.float32)
    zeros = param.new_zeros((), dtype=dtype).expand(param.shape)
    return {**state, **{name: state.get(name, zeros).to(dtype) for name in names}}


def _stored(state: State) -> State:
    """The int16 remainder gets a last dimension of two bytes: gloo and NCCL cannot gather int16."""
    if (remainder := state.get("remainder")) is None:
        return dict(state)
    part = viewed(local(remainder), lambda tensor: tensor.unsqueeze(-1).view(torch.uint8))
    return {**state, "remainder": like(part, remainder, (*remainder.shape, 2))}
