"""How many bytes a model and its optimizer's state take, found without allocating them."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import math
import os
import sys
from collections import defaultdict
from typing import NamedTuple

import torch
from rich.filesize import decimal
from torch import Tensor, nn
from torch.optim import Optimizer

from optim_factory.cli.reporting import CommandError
from optim_factory.config import OptimizerConfig
from optim_factory.optimizer.building import make_optimizer
from optim_factory.optimizer.foreign.checks import refuse_engine_options
from optim_factory.optimizer.optimizer import RuleOptimizer
from optim_factory.optimizer.options import Options
from optim_factory.optimizer.params.groups import allows_average
from optim_factory.optimizer.params.table import Group
from optim_factory.optimizer.state.specs import tensor_specs, wants_int8
from optim_factory.optimizer.step.backward import BUCKET_BYTES
from optim_factory.optimizer.step.offload import DEVICE_BYTES, smallest_part
from optim_factory.plan import Plan, param_groups


@dataclasses.dataclass(frozen=True)
class Memory:
    """Bytes on the fullest rank, where FSDP2 shards everything over `ranks`."""

    weights: int
    gradients: int
    """Those that exist at one time."""
    state: int | None
    """On the device. None for another package's optimizer that cannot step on the meta device."""
    offloaded_state: int = 0
    """In host memory, and so no part of `total`."""
    ranks: int = 1

    @property
    def total(self) -> int:
        return self.weights + self.gradients + (self.state or 0)

    def __str__(self) -> str:
        state = "unknown" if self.state is None else decimal(self.state)
        weights, gradients = decimal(self.weights), decimal(self.gradients)
        label = "memory" if self.ranks == 1 else f"memory on each of {self.ranks} ranks under FSDP2"
        if self.offloaded_state:
            state += f" (and {decimal(self.offloaded_state)} in host memory)"
        return f"{label}: weights {weights}, gradients {gradients}, optimizer state {state}"

    def check_fit(self, device: torch.device) -> None:
        """Refuses a step that cannot fit, before the system kills the process for trying."""
        if device.type != "cpu" or not hasattr(os, "sysconf"):
            return  # An accelerator raises instead.
        capacity = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        if (needed := self.total + self.offloaded_state) > capacity:
            raise CommandError(
                f"A step needs {decimal(needed)} of memory, and this machine has "
                f"{decimal(capacity)}. Use a model with fewer of the same layers."
            )


def estimate(
    model: nn.Module,
    plan: Plan,
    config: OptimizerConfig,
    ranks: int = 1,
    dtype: torch.dtype | None = None,
) -> Memory:
    """`dtype` is that of the floating-point weights, if they were cast."""
    groups = param_groups(plan, model)
    tied_weights = [
        _stand_in(param, dtype)
        for group in groups
        for name, param in zip(group["param_names"], group["params"], strict=True)
        if plan.params[name].aliases
    ]
    copies = {
        param: n for group in groups for param, n in _keep_one_of_each_kind(group, dtype).items()
    }
    weights = (_stand_in(param, dtype) for param in model.parameters())
    gradients = {param: _share(param.nbytes, param, ranks) for param in copies}
    alive = sum(gradients[param] * count for param, count in copies.items())
    if config.step_in_backward:
        # Autograd holds both parts of a tied weight's gradient while it forms their sum.
        tied = (3 * _share(p.nbytes, p, ranks) + BUCKET_BYTES for p in tied_weights)
        alive = max([min(alive, max(gradients.values()) + BUCKET_BYTES), *tied])
    memory = Memory(sum(_share(p.nbytes, p, ranks) for p in weights), alive, None, ranks=ranks)
    if (sizes := _state_sizes(groups, config)) is None:
        return memory
    resident, offloaded, streamed = 0, 0, DEVICE_BYTES
    for param, size in sizes.items():
        resident += _share(size.resident, param, ranks) * copies[param]
        offloaded += (own := _share(size.offloaded, param, ranks)) * copies[param]
        streamed = max(streamed, min(own, size.indivisible))
    state = resident + min(offloaded, streamed)
    return dataclasses.replace(memory, state=state, offloaded_state=offloaded)


class _StateSize(NamedTuple):
    resident: int
    offloaded: int = 0
    indivisible: int = 0
    """The offloaded bytes that have to come to the device together."""


def _state_sizes(groups: list[Group], config: OptimizerConfig) -> dict[Tensor, _StateSize] | None:
    """The bytes of each parameter's state on all ranks together, or None if they are unknown."""
    try:
        with contextlib.redirect_stdout(sys.stderr):  # What a class prints would spoil JSON.
            optimizer = make_optimizer(groups, copy.deepcopy(config))
    except ValueError as error:  # How torch's optimizers refuse their settings.
        raise CommandError(f"Cannot build {config.optimizer_type}: {error}") from None
    options = Options.of(config, seed=0)
    if isinstance(optimizer, RuleOptimizer):
        return _state_bytes(optimizer, options)
    refuse_engine_options(config, options)
    sizes = _state_after_a_step(optimizer)
    if sizes and config.weight_average:  # The average has at least 32 bits.
        for param in (p for group in filter(allows_average, groups) for p in group["params"]):
            sizes[param] += param.numel() * max(4, param.itemsize)
    return None if sizes is None else {param: _StateSize(size) for param, size in sizes.items()}


def _state_bytes(optimizer: RuleOptimizer, options: Options) -> dict[Tensor, _StateSize]:
    """What each parameter's state would take in all, found without allocating it."""
    run, sizes = optimizer.optim_factory_run, {}
    for group in optimizer.param_groups:
        rule, is_int8 = run.rules.of(group), wants_int8(group, options)
        for name, param in zip(group["param_names"], group["params"], strict=True):
            shape, view = tuple(param.shape), run.view(name)
            resident = offloaded = 0
            for spec in tensor_specs(rule, shape, param.dtype, view, options, is_int8).values():
                nbytes = math.prod(spec.shape) * spec.dtype.itemsize
                if options.offload_state and spec.reduced is None:
                    offloaded += nbytes
                else:
                    resident += nbytes
            indivisible = offloaded * smallest_part(rule, shape, view) // max(1, param.numel())
            sizes[param] = _StateSize(resident, offloaded, indivisible)
    return sizes


def _share(size: int, param: Tensor, ranks: int) -> int:
    """FSDP2 deals out whole rows, and the first rank gets the most."""
    rows = len(param) if param.ndim and param.numel() else 1
    return size * -(-rows // ranks) // rows


def _stand_in(param: Tensor, dtype: torch.dtype | None) -> Tensor:
    dtype = dtype if dtype and param.is_floating_point() else param.dtype
    return torch.empty(param.shape, dtype=dtype, device="meta")


def _keep_one_of_each_kind(group: Group, dtype: torch.dtype | None) -> dict[Tensor, int]:
    """Leaves one meta stand-in for each shape and dtype, and returns how many each stands for."""
    alike: dict[object, list[int]] = defaultdict(list)
    for place, param in enumerate(group["params"]):
        view = group["matrices"][place] if "matrices" in group else None
        alike[param.shape, param.dtype, view].append(place)
    for key in group.keys() & {"params", "param_names", "matrices"}:
        group[key] = [group[key][places[0]] for places in alike.values()]
    group["params"] = [nn.Parameter(_stand_in(param, dtype)) for param in group["params"]]
    return dict(zip(group["params"], map(len, alike.values()), strict=True))


def _state_after_a_step(optimizer: Optimizer) -> dict[Tensor, int] | None:
    params = [param for group in optimizer.param_groups for param in group["params"]]
    for param in params:
        param.grad = torch.empty_like(param)
    try:
        getattr(optimizer, "train", lambda: None)()  # A schedule-free optimizer has a mode.
        optimizer.step()
    except Exception:  # The step reads a tensor's value, or needs a closure.
        return None
    return {
        param: sum(t.nbytes for t in optimizer.state[param].values() if isinstance(t, Tensor))
        for param in params
    }
