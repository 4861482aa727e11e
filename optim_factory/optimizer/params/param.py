"""One parameter as the optimizer sees it, and whether it can be trained."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from optim_factory.distributed.layouts import Layout
from optim_factory.distributed.regions import Region
from optim_factory.errors import ConfigError

NARROW = (torch.bfloat16, torch.float16)
_STEPPED = (*NARROW, torch.float32, torch.float64, torch.complex64, torch.complex128)


class ParamInfo(NamedTuple):
    name: str
    param: Tensor
    group: int
    device: torch.device
    shape: tuple[int, ...]
    """The whole parameter's."""
    layout: Layout | None
    """None where no other rank holds any of it."""
    region: Region
    """The part that this rank holds: for a flat one, a range of its elements."""
    is_offloaded: bool = False
    """Whether the state that is as large as the parameter lives on the host."""

    @property
    def state_device(self) -> torch.device:
        return torch.device("cpu") if self.is_offloaded else self.device

    @property
    def largest_shard(self) -> int:
        """The most elements that any rank holds. All ranks get the same answer."""
        return self.layout.largest_shard if self.layout else math.prod(self.shape)

    @property
    def replicas(self) -> int:
        return self.layout.grid.replicas if self.layout else 1

    def is_first_replica(self, rank: int) -> bool:
        return self.layout is not None and self.layout.grid.position[rank][0] == 0

    @property
    def is_flat(self) -> bool:
        return self.layout is not None and self.layout.flattened is not None

    @property
    def stored_shape(self) -> tuple[int, ...]:
        """The shape that `region` is a part of."""
        return (math.prod(self.shape),) if self.is_flat else self.shape

    @property
    def is_elsewhere(self) -> bool:
        """Whether it is flat and this rank holds none of it. FSDP1 then gives it no gradient."""
        return self.is_flat and not self.param.numel()


def is_frozen(param: Tensor) -> bool:
    return not param.requires_grad and param.grad is None


def can_train(param: Tensor) -> bool:
    return param.dtype in _STEPPED


def check_dtype(name: str, param: Tensor, precision: str) -> None:
    if is_frozen(param):
        return
    if param.dtype not in _STEPPED or param.layout != torch.strided:
        raise TypeError(
            f"Parameter {name!r} is {param.layout} {param.dtype}, and only dense floating-point "
            "ones of 16 bits or more can be stepped. Freeze it, or store it as one."
        )
    if precision == "stochastic" and param.dtype == torch.float16:
        problem, fix = f"it rounds to bfloat16, and {name!r} is float16", "Use `master`."
        raise ConfigError(problem, fix=fix, key="optimizer.precision", value=precision)
