"""The two ways in which a GradScaler talks to an optimizer."""

from __future__ import annotations

from typing import Any, NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from optim_factory._compat import calling_scaler, report_overflow, scaler_overflows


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
    if not scaler_overflows(grad_scaler, optimizer)[0]:
        grad_scaler.unscale_(optimizer)  # Otherwise that scaler never learns of an overflow.
    _, found = scaler_overflows(grad_scaler, optimizer)
    return LossScale(None, sum(found[1:], found[0]) if found else None, optimizer, grad_scaler)
