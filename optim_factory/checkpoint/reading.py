"""From a checkpoint, ours or torch's, to its settings and state by live parameter name."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from optim_factory.checkpoint import format, from_torch
from optim_factory.checkpoint.format import RECORD, Live, Saved
from optim_factory.checkpoint.names import REGROUPED, match_groups
from optim_factory.checkpoint.template import unpack_groups
from optim_factory.config.settings import default_of
from optim_factory.errors import CheckpointError
from optim_factory.optimizer.options import Options
from optim_factory.optimizer.params.table import Group


def read(checkpoint: Mapping[str, Any], live: Live) -> Saved:
    try:
        groups, all_saved = unpack_groups(checkpoint["param_groups"])
        if not groups:
            raise KeyError("param_groups")
        keys = {key for group in groups for key in group["params"]}
        state = {key: _with_tensor_step(s) for key, s in checkpoint["state"].items() if key in keys}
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
    state: Mapping[Any, Any], groups: Sequence[Group], all_saved: Sequence[Group], live: Live
) -> Saved:
    is_ours = any(RECORD in group for group in groups)
    if is_ours or from_torch.is_torchs(groups):
        groups, names = match_groups(groups, all_saved, live)
        if is_ours and not all(RECORD in group for group in groups):
            raise CheckpointError(REGROUPED)
        reader = format.read if is_ours else functools.partial(from_torch.read, live=live)
        return reader({"state": state, "param_groups": groups}, names)
    raise CheckpointError(
        f"The checkpoint's groups lack the key {RECORD!r}, and are not those of torch's AdamW or "
        "Muon either. Load it into the optimizer that wrote it."
    )


def _with_tensor_step(state: Any) -> Any:
    """Older versions of torch, and other libraries, count in a Python number."""
    step = state.get("step")
    return {**state, "step": torch.tensor(int(step))} if isinstance(step, int | float) else state


def _with_defaults(saved: Saved, live: Live) -> Saved:
    """A setting that is newer than the checkpoint has its default there."""
    config = live.rules.main.config
    defaults = {field.name: default_of(field) for field in dataclasses.fields(config)}
    for key in live.rules.keys:
        absent = getattr(config, key) if saved.foreign else defaults[key]
        for param in saved.params.values():
            param.settings.setdefault(key, absent)
    if saved.foreign:
        return saved
    added = {key: defaults[key] for key in live.added()}
    return saved._replace(options=Options().saved() | added | saved.options)
