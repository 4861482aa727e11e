"""How many bytes a model and its optimizer's state take, found without allocating them."""

from __future__ import annotations

import copy
import dataclasses
import os
from collections import defaultdict

import torch
from rich.filesize import decimal
from torch import Tensor, nn
from torch.optim import Optimizer

from optim_factory.cli.reporting import CommandError
from optim_factory.config import OptimizerConfig
from optim_factory.engine.optimizer import RuleOptimizer
from optim_factory.engine.table import Group
from optim_factory.plan import Plan, param_groups
from optim_factory.registry import OPTIMIZERS


@dataclasses.dataclass(frozen=True)
class Memory:
    """Bytes for the whole model, before any sharding."""

    weights: int
    gradients: int
    state: int | None
    """None for another package's optimizer that cannot step on the meta device."""

    def __str__(self) -> str:
        state = "unknown" if self.state is None else decimal(self.state)
        weights, gradients = decimal(self.weights), decimal(self.gradients)
        return f"memory: weights {weights}, gradients {gradients}, optimizer state {state}"

    def check_fit(self, device: torch.device) -> None:
        """Refuses a step that cannot fit, before the system kills the process for trying."""
        if device.type != "cpu" or not hasattr(os, "sysconf"):
            return  # An accelerator raises instead.
        capacity = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        if (needed := self.weights + self.gradients + (self.state or 0)) > capacity:
            raise CommandError(
                f"A step needs {decimal(needed)}, and {device} has {decimal(capacity)}. "
                "Use a model with fewer of the same layers."
            )


def estimate(model: nn.Module, plan: Plan, config: OptimizerConfig) -> Memory:
    groups = param_groups(plan, model)
    copies = {param: count for group in groups for param, count in _thin_out(group).items()}
    builder = OPTIMIZERS.builder(config.optimizer_type)
    try:
        optimizer = builder(groups, copy.deepcopy(config))
    except ValueError as error:  # How torch's optimizers refuse their settings.
        raise CommandError(f"Cannot build {config.optimizer_type}: {error}") from None
    if isinstance(optimizer, RuleOptimizer):
        sizes: dict[Tensor, int] | None = optimizer._state_bytes(config)
    else:
        sizes = _state_after_a_step(optimizer)
        if sizes and config._shared_key("weight_average"):  # The hooks keep it in 32 bits or more.
            sizes = {p: size + p.numel() * max(4, p.itemsize) for p, size in sizes.items()}
    return Memory(
        weights=sum(param.nbytes for param in model.parameters()),
        gradients=sum(param.nbytes * count for param, count in copies.items()),
        state=None if sizes is None else sum(sizes[param] * n for param, n in copies.items()),
    )


def _thin_out(group: Group) -> dict[Tensor, int]:
    """Leaves one meta stand-in for each shape and dtype, and returns how many each stands for."""
    alike: dict[object, list[int]] = defaultdict(list)
    for place, param in enumerate(group["params"]):
        alike[param.shape, param.dtype].append(place)
    for key in group.keys() & {"params", "param_names", "matrices"}:
        group[key] = [group[key][places[0]] for places in alike.values()]
    group["params"] = [nn.Parameter(param.detach().to("meta")) for param in group["params"]]
    return dict(zip(group["params"], map(len, alike.values()), strict=True))


def _state_after_a_step(optimizer: Optimizer) -> dict[Tensor, int] | None:
    params = [param for group in optimizer.param_groups for param in group["params"]]
    for param in params:
        param.grad = torch.empty_like(param)
    try:
        optimizer.step()
    except Exception:  # It reads a value, or wants a closure.
        return None
    return {
        param: sum(t.nbytes for t in optimizer.state[param].values() if isinstance(t, Tensor))
        for param in params
    }
