"""Resumes from the `optimizer` entry of a torch.distributed.checkpoint folder, or refuses to."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.filesystem import FileSystemReader
from torch.distributed.checkpoint.metadata import STORAGE_TYPES, TensorStorageMetadata
from torch.distributed.checkpoint.state_dict import (
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch.distributed.checkpoint.state_dict_loader import load
from torch.optim import Optimizer

from optim_factory.errors import CheckpointError
from optim_factory.optimizer.optimizer import RuleOptimizer
from optim_factory.optimizer.params.groups import RECORD
from optim_factory.plan import canonical_name, named_parameters

_STATE, _GROUPS = "optimizer.state.", "optimizer.param_groups."


def load_optimizer(model: nn.Module, optimizer: Optimizer, folder: str) -> None:
    """Loads what one of our optimizers saved, or torch's AdamW. All ranks must call it."""
    stored = FileSystemReader(folder).read_metadata().state_dict_metadata
    if not any(key.startswith(_GROUPS) for key in stored):
        raise CheckpointError("The checkpoint holds no optimizer state.")
    try:
        if isinstance(optimizer, RuleOptimizer) and f"{_GROUPS}0.{RECORD}" in stored:
            saved = {"optimizer": get_optimizer_state_dict(model, optimizer)}
            load(saved, checkpoint_id=folder)
            set_optimizer_state_dict(model, optimizer, saved["optimizer"])
        else:
            optimizer.load_state_dict(_read_stored(model, optimizer, folder, stored))
    except CheckpointException as error:
        cause, _ = next(iter(error.failures.values()))
        raise CheckpointError(f"The optimizer's state cannot be read: {cause}") from error


def _read_stored(
    model: nn.Module, optimizer: Optimizer, folder: str, stored: Mapping[str, STORAGE_TYPES]
) -> dict[str, Any]:
    """A `state_dict` by parameter name, with exactly what is stored.

    Unlike a rule, other optimizers keep no state for a parameter that never had a gradient, so
    their own `state_dict` does not tell what to read.
    """
    params = named_parameters(model)
    entries: dict[str, Any] = {key: None for key in stored if key.startswith((_STATE, _GROUPS))}
    for key in entries:
        if isinstance(item := stored[key], TensorStorageMetadata):
            name, _, part = key.removeprefix(_STATE).rpartition(".")
            param = params.get(canonical_name(name))
            entries[key] = _target(item, param, optimizer.state.get(param, {}).get(part))  # type: ignore[arg-type]
    load(entries, checkpoint_id=folder)
    found = _by_owner(entries, _GROUPS)
    if all("params" in group for group in found.values()):
        groups = [found[index] for index in sorted(found, key=int)]
    else:  # In the flat form, each parameter has a copy of its group's settings.
        groups = [group | {"params": [name]} for name, group in found.items()]
    return {"state": _by_owner(entries, _STATE), "param_groups": groups}


def _target(item: TensorStorageMetadata, param: Tensor | None, live: Tensor | None) -> Tensor:
    """The tensor to read into: the optimizer's own if that fits, so that no state is held twice."""
    dtype = item.properties.dtype
    if param is None or param.shape != item.size:
        return torch.zeros(item.size, dtype=dtype)
    if live is not None and (live.shape, live.dtype) == (item.size, dtype):
        return live
    return torch.zeros_like(param, dtype=dtype)


def _by_owner(entries: Mapping[str, Any], prefix: str) -> dict[str, dict[str, Any]]:
    """The entries `PREFIX.OWNER.KEY` as nested dicts. An owner's name may hold dots."""
    found: dict[str, dict[str, Any]] = defaultdict(dict)
    for path, value in entries.items():
        if path.startswith(prefix):
            owner, _, key = path.removeprefix(prefix).rpartition(".")
            found[owner][key] = value
    return dict(found)
