"""The two ways in which a GradScaler talks to an optimizer."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from optim_factory._compat import (
    UNSCALES_IN_STEP,
    check_overflows,
    report_overflow,
    scaler_overflows,
)
from optim_factory.call_stack import calling_scaler
from optim_factory.distributed.wrapping import Wrapping
from optim_factory.optimizer.params.table import Group


class LossScale(NamedTuple):
    scale: Tensor | None = None
    """The factor that the gradients still carry."""
    overflows: Tensor | None = None
    """Above zero where the scaler found a gradient that is not finite."""
    optimizer: Optimizer | None = None
    scaler: Any = None

    def report(self, overflow: Tensor) -> None:
        """Tells this rank's scaler of an overflow on any rank, so that all keep one scale."""
        if self.optimizer is not None and (scaler := self.scaler or calling_scaler()) is not None:
            report_overflow(scaler, self.optimizer, overflow)


def read_loss_scale(optimizer: Optimizer, grad_scaler: Any = None) -> LossScale:
    """torch's scaler sets two attributes around step(); torch-npu's passes itself in."""
    if grad_scaler is None:
        scale, overflows = (getattr(optimizer, name, None) for name in ("grad_scale", "found_inf"))
        return LossScale(scale, overflows, None if overflows is None else optimizer)
    is_unscaled, _ = scaler_overflows(grad_scaler, optimizer)
    scale = None if is_unscaled else check_overflows(grad_scaler, optimizer)
    _, found = scaler_overflows(grad_scaler, optimizer)
    overflows = sum((flag.to(found[0]) for flag in found[1:]), found[0]) if found else None
    return LossScale(scale, overflows, optimizer, grad_scaler)


def must_unscale(groups: Sequence[Group], wrapping: Wrapping) -> bool:
    """Whether a scaler would refuse these gradients, or skip the step on some ranks only."""
    return _skips_alone(wrapping) or _has_float16(groups)


def must_unscale_for(optimizer: Optimizer, wrapping: Wrapping) -> bool:
    """Whether we unscale for another package's optimizer, so that every rank calls `step()`.

    That happens in place, where float16 would underflow, so the scaler still refuses that dtype.
    """
    return (
        _skips_alone(wrapping)
        and not inspect.getattr_static(optimizer, UNSCALES_IN_STEP, False)
        and not _has_float16(optimizer.param_groups)
    )


def take_loss_scale(optimizer: Optimizer, step_kwargs: dict[str, Any]) -> LossScale:
    """Reads what a scaler has handed over, and hides it from a class that does not expect it."""
    loss = read_loss_scale(optimizer, step_kwargs.pop("grad_scaler", None))
    if hasattr(optimizer, "found_inf"):  # The scaler deletes both after the step.
        vars(optimizer).update(grad_scale=None, found_inf=None)
    return loss


def _skips_alone(wrapping: Wrapping) -> bool:
    if wrapping.norm_group or wrapping.local_names or wrapping.private:
        return True
    # Only ShardedGradScaler tells the other ranks of an overflow.
    scaler = calling_scaler() if wrapping.fsdp1 else None
    return scaler is not None and not hasattr(scaler, "process_group")


def _has_float16(groups: Sequence[Group]) -> bool:
    params = (param for group in groups for param in group["params"])
    return any(param.dtype == torch.float16 and param.requires_grad for param in params)
