"""The two ways in which a GradScaler talks to an optimizer."""

from __future__ import annotations

from typing import Any, NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from optim_factory._compat import scaler_overflows


class LossScale(NamedTuple):
    scale: Tensor | None = None
    """The factor that the gradients still carry."""
    overflows: Tensor | None = None
    """Above zero where the scaler found a gradient that is not finite."""


def read_loss_scale(optimizer: Optimizer, grad_scaler: Any = None) -> LossScale:
    """torch's scaler sets two attributes around step(); torch-npu's passes itself in."""
    if grad_scaler is None:
        return LossScale(
            getattr(optimizer, "grad_scale", None), getattr(optimizer, "found_inf", None)
        )
    if not scaler_overflows(grad_scaler, optimizer)[0]:
        grad_scaler.unscale_(optimizer)  # Otherwise that scaler never learns of an overflow.
    _, found = scaler_overflows(grad_scaler, optimizer)
    return LossScale(None, sum(found[1:], found[0]) if found else None)
