"""What `step_in_backward` cannot work with, each refused as early as it can be seen."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import product
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor

from optim_factory._compat import StoragelessTensor, is_fsdp1_parameter, local
from optim_factory.call_stack import lightning_trainer
from optim_factory.distributed.layouts import is_dtensor, like
from optim_factory.errors import ConfigError, listed
from optim_factory.optimizer.params.param import ParamInfo
from optim_factory.optimizer.params.table import Group, ParamTable
from optim_factory.optimizer.run import AnyRun

STRAY_PASS = (
    "If that backward() was for another network, as when a generator's loss passes through a "
    "discriminator, leave these parameters out with backward(inputs=...) or requires_grad_(False)."
)
_SCALER_PROBLEM = (
    "backward() updates the weights before the loss scaler can unscale the gradients or find an "
    "overflow"
)
_SCALER_FIX = "Train in bfloat16 or float32 without a scaler, or turn step_in_backward off."
_ACCUMULATIONS = (torch.ops.aten.add_, torch.ops.aten.add)


def check_at_build(run: AnyRun, table: ParamTable | None = None) -> None:
    """Refuses `step_in_backward` where other code would still change the gradients."""
    if not run.options.step_in_backward:
        return
    if trainer := lightning_trainer():
        _check_lightning(trainer)
    check_wrapping(run, table)


def _check_lightning(trainer: Any) -> None:
    if trainer.gradient_clip_val:
        _refuse(
            "it frees the gradients before Lightning's gradient_clip_val can clip them",
            "Remove gradient_clip_val, and set the optimizer's max_grad_norm.",
        )
    if (count := trainer.accumulate_grad_batches) > 1:
        _refuse(
            f"it frees each gradient at once, and Lightning's accumulate_grad_batches is {count}",
            "Set accumulate_grad_batches to 1, or turn step_in_backward off.",
        )
    if trainer.scaler and trainer.scaler.is_enabled():
        _refuse(_SCALER_PROBLEM, _SCALER_FIX)


def check_wrapping(run: AnyRun, table: ParamTable | None) -> None:
    """Refuses the wrappers under which a gradient is not final when its hook runs."""
    wrapping, params = run.wrapping, table.params if table else ()
    copies = [p.name for p in params if p.layout and (p.layout.assumed or not is_dtensor(p.param))]
    if wrapping.fsdp1 or any(is_fsdp1_parameter(info.param) for info in params):
        problem = "FSDP1 gives the parameters their gradients only as the backward pass ends"
    elif wrapping.ddps or copies:
        what = f"the gradients of {listed(copies, 3)} are" if copies else "the gradients are"
        problem = f"under DDP {what} averaged over the ranks after the update would have run"
    elif wrapping.norm_group:
        problem = "pipeline stages and ZeroRedundancyOptimizer complete a gradient too late for it"
    else:
        return
    fix = "Shard all parameters with FSDP2 (fully_shard) alone, or turn step_in_backward off."
    _refuse(problem, fix)


def _refuse(problem: str, fix: str) -> NoReturn:
    raise ConfigError(problem, fix=fix, key="optimizer.step_in_backward", value=True)


class Tripwire:
    """From `backward()` to `step()`, one parameter has a `grad` that raises when it is used.

    Code that clips or measures the gradients skips each that is None, and so would do nothing.
    """

    def __init__(self, info: ParamInfo, dtype: torch.dtype) -> None:
        part = torch.empty(local(info.param).shape, dtype=dtype, device="meta")
        self._param = info.param
        self._grad = like(_FreedGradient(part, info.device, info.name), info.param)
        # transformers' Trainer wraps even a lone rank in DDP. That does no harm if DDP's own hook
        # finds no gradient, so the placeholder waits for the next parameter's hook.
        self._waits = dist.is_available() and dist.is_initialized() and dist.get_world_size() == 1

    def set(self) -> None:
        if self._param.grad is None and not self._waits:
            self._param.grad = self._grad
        self._waits = False

    def remove(self) -> None:
        if self._param.grad is self._grad:
            self._param.grad = None

    __del__ = remove


class _FreedGradient(StoragelessTensor):
    def __init__(self, like: Tensor, device: torch.device, param_name: str) -> None:
        self.param_name = param_name

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> NoReturn:
        if operator.overloadpacket in _ACCUMULATIONS and isinstance(args[0], cls):
            raise second_gradient(args[0].param_name)
        if "unscale" in operator.name():
            raise scaler_error()
        raise RuntimeError(
            "The gradients cannot be clipped, averaged or read, because step_in_backward has "
            "already taken them for its update. In place of clip_grad_norm_, set the optimizer's "
            "max_grad_norm, and read optimizer.grad_norm after step(). In place of DDP, use FSDP2 "
            "(fully_shard). In place of transformers' Trainer, use ConfiguredTrainer. Or turn "
            "step_in_backward off."
        )

    def __repr__(self) -> str:  # type: ignore[override]
        return "<a gradient that step_in_backward has freed>"


def scaler_error() -> RuntimeError:
    return RuntimeError(
        f"step_in_backward cannot work with a GradScaler: {_SCALER_PROBLEM}. {_SCALER_FIX}"
    )


def second_gradient(name: str) -> RuntimeError:
    return RuntimeError(
        f"{name!r} got a second gradient before step(), and step_in_backward may have updated it "
        "with the first. Call step() after every backward(): gradients cannot be accumulated. If "
        "the weight is used in a reentrant activation checkpoint and also elsewhere, pass "
        f"use_reentrant=False. {STRAY_PASS}"
    )


def refuse_taken_gradients(table: ParamTable, theirs: set[int]) -> None:
    if taken := [info.name for info in table.params if id(info.param) in theirs]:
        raise RuntimeError(
            f"Another optimizer with step_in_backward also holds {listed(taken, 3)}, and has used "
            "the gradients for its own update. Give each parameter to one optimizer, or call an "
            "optimizer's zero_grad() right before each backward() that is meant for it."
        )


def refuse_late_gradients(taken: Sequence[ParamInfo]) -> None:
    if late := [info.name for info in taken if info.param.grad is not None]:
        raise RuntimeError(
            f"The gradients of {listed(late, 3)} were written after step_in_backward had taken "
            "them. DDP does that when it averages gradients. Use FSDP2 (fully_shard) in place of "
            "DDP, leave `p.grad` alone, or turn step_in_backward off."
        )


def refuse_late_settings(used: Sequence[Group], groups: Sequence[Group], keys: list[str]) -> None:
    for (before, now), key in product(zip(used, groups, strict=False), ["lr", *keys]):
        if before[key] is not now[key] and before[key] != now[key]:
            raise RuntimeError(
                f"A parameter group's {key} changed from {before[key]} to {now[key]} between "
                "backward() and step(), but step_in_backward had already made this update with the "
                "old value. Set it before backward(), and call scheduler.step() after "
                "optimizer.step()."
            )
