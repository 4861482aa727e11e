"""From a checkpoint, ours or torch's, to its settings and state by live parameter name."""

from __future__ import annotations

import dataclasses
import numbers
from collections.abc import Mapping
from typing import Any

import torch

from optim_factory.config.settings import default_of
from optim_factory.engine.checkpoint import format, from_torch
from optim_factory.engine.checkpoint.format import RECORD, Live, Saved
from optim_factory.engine.checkpoint.names import REGROUPED, live_names
from optim_factory.engine.checkpoint.template import saved_groups
from optim_factory.engine.options import Options
from optim_factory.errors import CheckpointError


def read(checkpoint: Mapping[str, Any], live: Live) -> Saved:
    try:
        if not (groups := saved_groups(checkpoint["param_groups"])):
            raise KeyError("param_groups")
        keys = {key for group in groups for key in group["params"]}
        state = {key: _with_tensor_step(s) for key, s in checkpoint["state"].items() if key in keys}
        extras = {key: value for key, value in checkpoint["state"].items() if key not in keys}
        saved = _read({"state": state, "param_groups": groups}, live)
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


def _read(checkpoint: Mapping[str, Any], live: Live) -> Saved:
    groups = checkpoint["param_groups"]
    if all(RECORD in group for group in groups):
        return format.read(checkpoint, live_names(groups, live))
    if any(RECORD in group for group in groups):
        raise CheckpointError(REGROUPED)
    if from_torch.is_torchs(checkpoint):
        return from_torch.read(checkpoint, live_names(groups, live), live)
    raise CheckpointError(
        f"The checkpoint's groups lack the key {RECORD!r}, and are not those of torch's AdamW or "
        "Muon either. Load it into the optimizer that wrote it."
    )


def _with_tensor_step(state: Any) -> Any:
    """Older versions of torch, and other libraries, count in a Python number."""
    step = state.get("step")
    return {**state, "step": torch.tensor(int(step))} if isinstance(step, numbers.Real) else state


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
