"""Every place where this package looks up the call stack, because its caller tells it nothing.

tests/test_call_stack.py runs each function under the real caller.
"""

from __future__ import annotations

import dataclasses
import sys
import traceback
from collections.abc import Iterator, Mapping
from types import FrameType
from typing import Any

import torch


def calling_scaler() -> Any:
    """The GradScaler whose `step` has called ours, or None.

    It passes only the overflow that it found itself, and must learn of one on another rank.
    """
    return _caller(torch.amp.GradScaler, "step")


def calling_zero() -> Any:
    """The ZeroRedundancyOptimizer that is building its local optimizer, or None.

    It passes on neither its process group, which the gradient norm must cover, nor the parameters
    of the other ranks.
    """
    module = sys.modules.get("torch.distributed.optim")
    return module and _caller(module.ZeroRedundancyOptimizer, "_init_local_optimizer")


def lightning_monitors_groups() -> bool:
    """Whether a Lightning Trainer with a LearningRateMonitor is running.

    That callback refuses parameter groups with equal names, and the optimizer never sees it.
    """
    return any(
        isinstance(callback, package.callbacks.LearningRateMonitor)
        for package, trainer in _lightning_trainers()
        for callback in trainer.callbacks
    )


def lightning_trainer() -> Any:
    """The Lightning Trainer that is running, or None.

    It clips, accumulates and unscales gradients without telling the optimizer.
    """
    return next((trainer for _, trainer in _lightning_trainers()), None)


def planned_dcp_load() -> tuple[Mapping[str, Any], Mapping[str, Any]] | None:
    """While `dcp.load` plans: the dict that it will fill, and the checkpoint's metadata by key.

    DCP reads exactly the keys of that dict, and never tells an optimizer which ones are stored.
    """
    given = next((f.f_locals for f in _frames() if f.f_code.co_name == "set_up_planner"), {})
    stored = getattr(given.get("metadata"), "state_dict_metadata", None)
    return (given["state_dict"], stored) if stored and "state_dict" in given else None


def in_dcps_dummy_step() -> bool:
    """Whether DCP is filling an optimizer's empty state, by a step that must not count as one.

    Its zero learning rates and gradients prove nothing: a real first step may have them too, on
    one rank alone.
    """
    return any(frame.f_code.co_name == "_init_optim_state" for frame in _frames())


def replaced_object() -> Any:
    """Called from a `__new__`: the object that `dataclasses.replace` is copying, or None.

    `replace` passes every field, so the arguments alone do not show which ones were changed.
    """
    caller = sys._getframe(2)
    if caller.f_globals is not vars(dataclasses):
        return None
    return caller.f_locals[caller.f_code.co_varnames[0]]


def users_stack_level() -> int:
    """The `stacklevel` that makes the calling function's warning point at the user's own line."""
    names = (frame.f_globals.get("__name__", "") for frame in _frames())
    return next((n for n, name in enumerate(names) if not name.startswith("optim_factory.")), 1)


def _lightning_trainers() -> Iterator[tuple[Any, Any]]:
    """Each of Lightning's two packages whose Trainer is running, with that Trainer."""
    for package in filter(None, map(sys.modules.get, ("lightning.pytorch", "pytorch_lightning"))):
        if trainer := _caller(package.Trainer, "_run"):
            yield package, trainer


def _caller(cls: type, method: str) -> Any:
    owners = (f.f_locals.get("self") for f in _frames() if f.f_code.co_name == method)
    return next((owner for owner in owners if isinstance(owner, cls)), None)


def _frames() -> Iterator[FrameType]:
    """From the function in this module that asks, outwards."""
    return (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))
