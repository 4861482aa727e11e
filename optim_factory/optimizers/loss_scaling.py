"""The two ways in which a GradScaler talks to an optimizer."""

from __future__ import annotations

from typing import Any, NamedTuple

from torch import Tensor
from torch.optim import Optimizer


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
    record = grad_scaler._per_optimizer_states[id(optimizer)]
    if record["stage"].name == "READY":
        grad_scaler.unscale_(optimizer)  # Nothing else tells that scaler to back off.
    found = list(record["found_inf_per_device"].values())
    return LossScale(None, sum(found[1:], found[0]) if found else None)
