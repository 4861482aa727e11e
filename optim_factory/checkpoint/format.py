"""Our format: torch's two keys, with all that is ours in one JSON string in each group.

DCP keeps nothing but `state` and `param_groups`, and raises on a key that a checkpoint lacks. So
the keys of both are frozen, and whatever a later release adds goes into the string.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from optim_factory._compat import is_fsdp1_parameter, local
from optim_factory.checkpoint.run_start import Precedence
from optim_factory.distributed.layouts import like
from optim_factory.errors import CheckpointError
from optim_factory.optimizer.grads.clipping import Guard
from optim_factory.optimizer.options import Options
from optim_factory.optimizer.params.groups import GroupRules
from optim_factory.optimizer.params.param import ParamInfo
from optim_factory.optimizer.params.table import Group
from optim_factory.optimizer.state.blank import BlankTensor, backing, is_blank
from optim_factory.optimizer.state.tensors import State, TensorSpec, is_in_codes
from optim_factory.optimizer.timeline import Timeline
from optim_factory.rules.base import Rule

VERSION = 4
"""The format that this release writes. It reads all earlier ones."""
RECORD = "optim_factory"
LIVE_RECORD = json.dumps({"format": 1})
"""A live group holds the key too, since DCP's flat form restores only the keys that it finds."""

NOT_SETTINGS = ("norm_group", "matrices", "params", "param_names", "name", RECORD)

Progress = dict[str, Any]
"""How far a run has come: `update`, `skipped_steps`, their `streak` and the window of `spikes`."""
_PROGRESS = ("update", "skipped_steps", "streak", "spikes")


class Live(NamedTuple):
    """The optimizer that writes or reads."""

    rules: GroupRules
    options: Options
    guard: Guard
    timeline: Timeline
    groups: Sequence[Group]
    calls: Sequence[int | None]
    """For each group, the call of `add_param_group` that it is one piece of."""
    params: Sequence[ParamInfo]
    given_order: Sequence[int]
    """The parameters' ids, in the order in which they were added."""
    specs: Callable[[ParamInfo, Rule, Options], Mapping[str, TensorSpec]]
    model: nn.Module | None
    views: Mapping[str, str]
    fsdp1: bool

    @property
    def algorithm(self) -> str:
        return self.rules.main.name

    def precedence(self, saved: Saved) -> Precedence:
        return Precedence(self.options.resume_settings, self.timeline.start, saved.config)

    def added(self) -> dict[str, Any]:
        """The values of the rule's `added_keys`."""
        rule = self.rules.main
        return {key: plain(getattr(rule.config, key)) for key in rule.added_keys}


class SavedParam(NamedTuple):
    settings: Group
    state: State | None
    """Empty for a parameter that had none; None where it is missing."""
    shape: tuple[int, ...] | None = None
    view: str | None = None
    group: int = 0
    group_name: str | None = None
    call: int | None = None
    was_unplanned: bool = False
    """Whether it had only a number for a name."""
    in_codes: Sequence[str] = ()
    """The moments that were saved in int8."""
    configured: Group | None = None
    """Its group's settings at the run's last start."""


class Saved(NamedTuple):
    """A checkpoint, by parameter name."""

    algorithm: str
    params: dict[str, SavedParam]
    options: dict[str, Any]
    progress: Progress
    foreign: bool = False
    uniform: bool = False
    """Whether its state may have other dtypes than the optimizer's, and tensors to spare."""
    ramped: Collection[str] = ()
    stages: Mapping[str, Sequence[int | None]] = MappingProxyType({})
    extras: Mapping[Any, Any] = MappingProxyType({})
    """What a program has put into `state` under keys that are no parameters."""
    config: Mapping[str, Any] | None = None
    """The config at the run's last start. Formats 1 to 3 lack it."""


def finish(packed: dict[str, Any], live: Live) -> dict[str, Any]:
    """Turn what torch packed into our format."""
    infos = iter(live.params)
    keys = {key for group in packed["param_groups"] for key in group["params"]}
    groups: list[Group] = []
    state = {key: value for key, value in packed["state"].items() if key not in keys}
    states = (value for key, value in packed["state"].items() if key in keys)
    names = _names_to_unify(states) if live.fsdp1 else []
    progress = {"update": live.timeline.update, **live.guard.progress(live.options)}
    shared = {
        "format": VERSION,
        "algorithm": live.algorithm,
        "options": live.options.saved() | live.added(),
        "ramped": sorted(live.timeline.ramped),
        **({"stages": live.timeline.stages()} if live.timeline.has_stages else {}),
        **({"uniform": True} if names else {}),
    }
    for group, call in zip(packed["param_groups"], live.calls, strict=True):
        own = [next(infos) for _ in group["params"]]
        group = {key: plain(value) for key, value in group.items() if key != "norm_group"}
        record = {
            **shared,
            **progress,
            **(start.record(len(groups), group) if (start := live.timeline.start) else {}),
            "added_with": call,
            # DCP drops the group's own key where the scheduler is built after the load.
            "initial_lr": group.get("initial_lr"),
            "shapes": [
                None if is_fsdp1_parameter(p.param) and not p.is_flat else p.shape for p in own
            ],
            "views": [live.views.get(info.name) for info in own],
            "has_state": ["step" in packed["state"].get(key, ()) for key in group["params"]],
        }
        held = (packed["state"].get(key, {}) for key in group["params"])
        if any(coded := [[name for name in each if is_in_codes(each, name)] for each in held]):
            record["in_codes"] = coded
        progress.pop("spikes", None)  # It is long, so only the first group has it.
        groups.append({**group, RECORD: json.dumps(record)})
        for key, info in zip(group["params"], own, strict=True):
            if (tensors := packed["state"].get(key)) and not info.is_elsewhere:
                state[key] = _uniform(tensors, names, info.param) if names else _stored(tensors)
    return {"state": state, "param_groups": groups}


def _names_to_unify(states: Iterable[State]) -> list[str]:
    """FSDP1 gathers state only where all parameters have the same tensors, all of one dtype.

    Empty where that holds already.
    """
    shaped = [{n: t for n, t in each.items() if getattr(t, "ndim", 0)} for each in states]
    dtypes = {tensor.dtype for each in shaped for tensor in each.values()}
    names = sorted({name for each in shaped for name in each})
    return names if len(dtypes) > 1 or any(len(each) < len(names) for each in shaped) else []


def _stored(state: State) -> State:
    return {name: _as_bytes(t) if name == "remainder" else t for name, t in state.items()}


def _uniform(state: State, names: Sequence[str], param: Tensor) -> State:
    """With each of `names` in float32 at least, and zeros for those that the parameter lacks."""
    dtype = torch.promote_types(param.dtype, torch.float32)
    zeros = param.new_zeros((), dtype=dtype).expand(param.shape)
    return {**state, **{name: state.get(name, zeros).to(dtype) for name in names}}


def read(checkpoint: Mapping[str, Any], names: Sequence[Sequence[str]]) -> Saved:
    """`names` are those of each saved group's parameters."""
    params, config = {}, None
    progress: Progress = {}
    for index, (group, group_names) in enumerate(
        zip(checkpoint["param_groups"], names, strict=True)
    ):
        record = json.loads(group[RECORD])
        progress |= {key: record[key] for key in record.keys() & _PROGRESS}
        config = record.get("config", config)
        if record["format"] > VERSION:
            raise CheckpointError(
                f"The checkpoint has format {record['format']}, and this release reads up to "
                f"format {VERSION}. Upgrade optim-factory."
            )
        settings = settings_of(group)
        if record["initial_lr"] is not None:
            settings.setdefault("initial_lr", record["initial_lr"])
        # DCP lists `params` in the live order, and leaves all else in the saved one.
        coded = record.get("in_codes", [()] * len(record["shapes"]))
        described = zip(record["shapes"], record["views"], record["has_state"], coded, strict=True)
        by_key = any(isinstance(key, str) for key in group["params"])
        order = group.get("param_names", group_names) if by_key else group_names
        details = dict(zip(order, described, strict=False))
        is_numbered = any(name.startswith("#") for name in group.get("param_names", ()))
        place = index, group.get("name"), record.get("added_with"), is_numbered
        for key, name in zip(group["params"], group_names, strict=True):
            shape, view, has_state, in_codes = details.get(name, (None, None, True, ()))
            state = (checkpoint["state"].get(key) or None) if has_state else {}
            if state and "remainder" in state:
                state = {**state, "remainder": _from_bytes(state["remainder"])}
            shape = None if shape is None else (*shape,)
            params[name] = SavedParam(
                settings, state, shape, view, *place, in_codes, record.get("configured")
            )
    options = dict(record["options"])
    is_loose = "uniform" in record
    # The first release took a spelling such as "Master" from `AdamW`, and ran it as native.
    if options["precision"] not in ("auto", "native", "master", "stochastic"):
        options["precision"], is_loose = None, True
    moving = record.get("ramped", ()), record.get("stages", {})
    return Saved(
        record["algorithm"], params, options, progress, False, is_loose, *moving, config=config
    )


def settings_of(group: Group) -> Group:
    return {key: plain(value) for key, value in group.items() if key not in NOT_SETTINGS}


def plain(value: Any) -> Any:
    """A copy that `weights_only=True` loads, whatever the user put into a group."""
    if getattr(value, "ndim", None) == 0:  # A scalar of torch or NumPy.
        return value.item()
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return (tuple if isinstance(value, tuple) else list)(map(plain, value))
    return value


def _as_bytes(remainder: Tensor) -> Tensor:
    """int16 as a last dimension of two bytes: gloo and NCCL cannot gather int16."""
    part = _reinterpreted(local(remainder), lambda t: t.unsqueeze(-1).view(torch.uint8))
    return like(part, remainder, (*remainder.shape, 2))


def _from_bytes(pairs: Tensor) -> Tensor:
    if pairs.dtype != torch.uint8:
        return pairs  # The check of dtypes reports it.

    def joined(part: Tensor) -> Tensor:
        is_viewable = part.stride(-1) == 1 and not any(
            n % 2 for n in (part.storage_offset(), *part.stride()[:-1])
        )
        part = part if is_viewable else part.clone(memory_format=torch.contiguous_format)
        return part.view(torch.int16).squeeze(-1)

    return like(_reinterpreted(local(pairs), joined), pairs, pairs.shape[:-1])


def _reinterpreted(part: Tensor, view: Callable[[Tensor], Tensor]) -> Tensor:
    return (
        part.viewed(view)
        if isinstance(part, BlankTensor) and is_blank(part)
        else view(backing(part))
    )
