"""The private names of torch, OmegaConf and transformers that this package relies on.

tests/test_compat.py fails when one of them moves, or when one is used anywhere else. The kernels
import nothing from here, so their operators are listed in `optim_kernels._compat`.
"""

from __future__ import annotations

import sys
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping
from types import FrameType
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch._compile import _disable_dynamo
from torch.nn.modules.conv import _ConvNd
from torch.optim import Optimizer

if TYPE_CHECKING:
    import torch.distributed as dist
    from omegaconf import DictConfig, ListConfig

disable_dynamo = _disable_dynamo
"""Unlike `torch.compiler.disable`, it does not import the compiler, which takes seconds."""

ConvNd = _ConvNd

WRAPPED_MODULE_KEYS = frozenset(
    {
        "_orig_mod",
        "_checkpoint_wrapped_module",
        "_fsdp_wrapped_module",
        "_forward_module",
        "_original_module",
    }
)
"""Where torch.compile, activation checkpointing, FSDP1 and Lightning Fabric keep what they wrap."""

SHARD_PLACEMENTS = ("Shard", "_StridedShard")
"""The second, which FSDP2 uses over tensor parallel, is no subclass of the first."""


def own_parameters(module: nn.Module) -> Mapping[str, nn.Parameter | None]:
    """Unlike `named_parameters`, with each name of a tied weight, and with no wrapper's say."""
    return module._parameters


def own_modules(module: nn.Module) -> Mapping[str, nn.Module | None]:
    return module._modules


def local(tensor: Tensor) -> Tensor:
    """The part of a tensor that this rank stores."""
    return getattr(tensor, "_local_tensor", tensor)


def is_fsdp1_parameter(param: Tensor) -> bool:
    """Whether it is a flat parameter of FSDP1, or under `use_orig_params` a slice of one."""
    return hasattr(param, "_fsdp_flattened") or hasattr(param, "_is_flat_param")


def is_hidden_dtensor(param: Tensor) -> bool:
    """Whether DDP has replaced a DTensor by its local part."""
    return hasattr(param, "_st_info")


def joins_silently(ddp: nn.parallel.DistributedDataParallel) -> bool:
    """Whether the model runs under `join()` without `throw_on_early_termination`."""
    return bool(ddp._join_config.enable and not ddp._join_config.throw_on_early_termination)


def device_types(group: dist.ProcessGroup) -> list[str]:
    """Those that a process group has a backend for."""
    return [device.type for device in group._device_types]


def scaler_overflows(scaler: Any, optimizer: Optimizer) -> tuple[bool, list[Tensor]]:
    """Whether a GradScaler has unscaled this optimizer's gradients, and what it found by device."""
    record = scaler._per_optimizer_states[id(optimizer)]
    return record["stage"].name != "READY", list(record["found_inf_per_device"].values())


class UnscalesInStep:
    """Tells a GradScaler to call `step()` with scaled gradients, and after an overflow too."""

    _step_supports_amp_scaling = True


def load_hooks(optimizer: Optimizer) -> tuple[Iterable[Any], Iterable[Any]]:
    """The hooks that `load_state_dict` runs before it loads, and those that it runs after."""
    before = optimizer._optimizer_load_state_dict_pre_hooks
    return before.values(), optimizer._optimizer_load_state_dict_post_hooks.values()


def hook_attributes(**hooks: Callable[..., Any]) -> dict[str, Any]:
    """The attributes of an optimizer that has these hooks alone, such as `step_pre`."""
    return {
        f"_optimizer_{kind}_hooks": OrderedDict(optim_factory=hook) for kind, hook in hooks.items()
    }


_HOOKED_STEP = Optimizer.profile_hook_step(print).__code__


def step_depth(optimizer: Optimizer) -> int:
    """How many calls of this optimizer's `step` are under way: 2 inside `super().step()`."""
    frame: FrameType | None = sys._getframe()
    depth = 0
    while frame is not None:
        depth += frame.f_code is _HOOKED_STEP and frame.f_locals.get("self") is optimizer
        frame = frame.f_back
    return depth


class SchedulerBase(torch.optim.lr_scheduler.LRScheduler):
    """The attributes by which torch's and Accelerate's wrappers drive a scheduler."""

    _step_count = 1

    @property
    def calls(self) -> int:
        """The number of steps, from 1. Accelerate compares it with `total_steps`."""
        return self._step_count

    def count_call(self) -> None:
        self._step_count += 1

    def set_last_lr(self, rates: list[float | Tensor]) -> None:
        self._last_lr = rates

    def _update_lr(self, epoch: int | None = None) -> None:
        """How `SequentialLR` starts a stage."""
        self.step(epoch)


class TrainerOverrides:
    """The private parts of transformers' Trainer that `ConfiguredTrainer` replaces."""

    def _get_grad_norm(self, *_: Any, **__: Any) -> None:
        """Spares two passes over the gradients: the optimizer has the norm."""

    def own_scheduler(self) -> None:
        """Has the next `train()` build a new scheduler."""
        self._created_lr_scheduler = True


def model_from_config(cls: Any, config: Any) -> Any:
    """A model of one of transformers' own classes. Only the `Auto` classes have a public way."""
    return cls._from_config(config)


def is_root(node: DictConfig | ListConfig) -> bool:
    return node._get_parent() is None
