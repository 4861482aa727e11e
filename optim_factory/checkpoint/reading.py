"""From a checkpoint, ours or torch's, to its settings and state by live parameter name."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from optim_factory._compat import local
from optim_factory.checkpoint import from_torch, migrations, record
from optim_factory.checkpoint.contents import Live, Saved, SavedGroup, SavedParam
from optim_factory.checkpoint.names import REGROUPED, match_groups
from optim_factory.checkpoint.template import unpack_groups
from optim_factory.config.settings import default_of
from optim_factory.distributed.layouts import like
from optim_factory.errors import CheckpointError
from optim_factory.optimizer.options import Options
from optim_factory.optimizer.params.groups import RECORD, settings_of
from optim_factory.optimizer.params.table import Group
from optim_factory.optimizer.state.blank import BlankTensor, unwrapped, viewed
from optim_factory.optimizer.state.specs import State


def read(checkpoint: Mapping[str, Any], live: Live, written: list[BlankTensor]) -> Saved:
    """The blank tensors that DCP has written into are appended to `written`."""
    try:
        groups, all_saved = unpack_groups(checkpoint["param_groups"])
        if not groups:
            raise KeyError("param_groups")
        keys = {key for group in groups for key in group["params"]}
        state = {key: _state(s, written) for key, s in checkpoint["state"].items() if key in keys}
        extras = {key: value for key, value in checkpoint["state"].items() if key not in keys}
        saved = _read(state, groups, all_saved, live)
    except CheckpointError:
        raise
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise CheckpointError(
            f"The checkpoint is missing a part or is damaged ({error!r}). "
            "Pass all that optimizer.state_dict() returned."
        ) from error
    # DCP's form names all parameters, so what is left over there is one that the run has dropped.
    is_named = any(isinstance(key, str) for key in keys)
    return _with_defaults(saved, live)._replace(extras={} if is_named else extras)


def _read(
    state: Mapping[Any, State], groups: Sequence[Group], all_saved: Sequence[Group], live: Live
) -> Saved:
    is_ours = any(RECORD in group for group in groups)
    if not (is_ours or from_torch.is_torchs(groups)):
        raise CheckpointError(
            f"The checkpoint's groups lack the key {RECORD!r}, and are not those of torch's AdamW "
            "or Muon either. Load it into the optimizer that wrote it."
        )
    groups, names = match_groups(groups, all_saved, live)
    if not is_ours:
        return from_torch.read(state, groups, names, live)
    if not all(RECORD in group for group in groups):
        raise CheckpointError(REGROUPED)
    return read_ours(state, groups, names)


def read_ours(
    states: Mapping[Any, State], groups: Sequence[Group], names: Sequence[Sequence[str]]
) -> Saved:
    """The inverse of `saving.save`. `names` are those of each saved group's parameters."""
    recorded, params = record.read(json.loads(group[RECORD]) for group in groups), {}
    for place, (group, fields, own) in enumerate(zip(groups, recorded.groups, names, strict=True)):
        settings = settings_of(group)
        if fields["initial_lr"] is not None:
            settings.setdefault("initial_lr", fields["initial_lr"])
        is_numbered = any(name.startswith("#") for name in group.get("param_names", ()))
        saved_group = SavedGroup(
            settings,
            fields.get("configured"),
            place,
            group.get("name"),
            fields.get("added_with"),
            is_numbered,
        )
        quantized = fields.get("in_codes", [()] * len(fields["shapes"]))
        rows = zip(fields["shapes"], fields["views"], fields["has_state"], quantized, strict=True)
        # DCP lists `params` in the live order, and leaves all else in the saved order.
        is_named = any(isinstance(key, str) for key in group["params"])
        described = dict(
            zip(group.get("param_names", own) if is_named else own, rows, strict=False)
        )
        for key, name in zip(group["params"], own, strict=True):
            shape, view, has_state, in_int8 = described.get(name, (None, None, True, ()))
            state = (states.get(key) or None) if has_state else {}
            if state and "remainder" in state:
                state = {**state, "remainder": _from_bytes(state["remainder"])}
            shape = None if shape is None else (*shape,)
            params[name] = SavedParam(saved_group, state, shape, view, in_int8)
    is_loose = any("uniform" in fields for fields in recorded.groups)
    return migrations.with_known_precision(Saved(recorded, params, is_loose=is_loose))


def _state(state: Mapping[str, Any], written: list[BlankTensor]) -> State:
    state = {name: unwrapped(value, written) for name, value in state.items()}
    if isinstance(step := state.get("step"), int | float):  # As in older versions of torch.
        state["step"] = torch.tensor(int(step))
    return state


def _from_bytes(pairs: Tensor) -> Tensor:
    if pairs.dtype != torch.uint8:
        return pairs  # The check of dtypes reports it.

    def joined(part: Tensor) -> Tensor:
        is_viewable = part.stride(-1) == 1 and not any(
            n % 2 for n in (part.storage_offset(), *part.stride()[:-1])
        )
        part = part if is_viewable else part.clone(memory_format=torch.contiguous_format)
        return part.view(torch.int16).squeeze(-1)

    return like(viewed(local(pairs), joined), pairs, pairs.shape[:-1])


def _with_defaults(saved: Saved, live: Live) -> Saved:
    """A setting that is newer than the checkpoint has its default there."""
    rules = live.run.rules
    config = rules.main.config
    defaults = {field.name: default_of(field) for field in dataclasses.fields(config)}
    for key in rules.keys:
        absent = getattr(config, key) if saved.is_torchs else defaults[key]
        for param in saved.params.values():
            param.group.settings.setdefault(key, absent)
    if saved.is_torchs:
        return saved
    options = Options().saved() | {key: defaults[key] for key in rules.main.added_keys}
    return saved._replace(record=saved.record._replace(options={**options, **saved.record.options}))
