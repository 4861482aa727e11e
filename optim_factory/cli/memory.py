"""How many bytes a model and its optimizer's state take, found without allocating them."""

from __future__ import annotations

import copy
import dataclasses
import math
import os
from collections import defaultdict

import torch
from rich.filesize import decimal
from torch import Tensor, nn
from torch.optim import Optimizer

from optim_factory.cli.reporting import CommandError
from optim_factory.config import OptimizerConfig
from optim_factory.config.normalize import normalize
from optim_factory.optimizer.building import make_optimizer
from optim_factory.optimizer.optimizer import RuleOptimizer
from optim_factory.optimizer.options import Options
from optim_factory.optimizer.params.table import Group
from optim_factory.optimizer.state.specs import tensor_specs, wants_int8
from optim_factory.plan import Plan, param_groups
from optim_factory.rules.adafactor import AdafactorConfig


@dataclasses.dataclass(frozen=True)
class Memory:
    """Bytes on the fullest rank, where FSDP2 shards everything over `ranks`."""

    weights: int
    gradients: int
    state: int | None
    """None for another package's optimizer that cannot step on the meta device."""
    ranks: int = 1

    @property
    def total(self) -> int:
        return self.weights + self.gradients + (self.state or 0)

    def __str__(self) -> str:
        state = "unknown" if self.state is None else decimal(self.state)
        weights, gradients = decimal(self.weights), decimal(self.gradients)
        label = "memory" if self.ranks == 1 else f"memory on each of {self.ranks} ranks under FSDP2"
        return f"{label}: weights {weights}, gradients {gradients}, optimizer state {state}"

    def check_fit(self, device: torch.device) -> None:
        """Refuses a step that cannot fit, before the system kills the process for trying."""
        if device.type != "cpu" or not hasattr(os, "sysconf"):
            return  # An accelerator raises instead.
        capacity = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        if self.total > capacity:
            raise CommandError(
                f"A step needs {decimal(self.total)}, and {device} has {decimal(capacity)}. "
                "Use a model with fewer of the same layers."
            )


def estimate(model: nn.Module, plan: Plan, config: OptimizerConfig, ranks: int = 1) -> Memory:
    return _estimate(model, param_groups(plan, model), config, ranks)


def savings(model: nn.Module, plan: Plan, config: OptimizerConfig, now: Memory) -> dict[str, int]:
    """The bytes that each change would free on a rank, if it were the only one."""
    if not normalize(config).rule:
        return {}

    def total(dtype: torch.dtype | None = None, **keys: str) -> int:
        changed = dataclasses.replace(config, **keys)  # type: ignore[arg-type]
        return _estimate(model, param_groups(plan, model), changed, now.ranks, dtype).total

    params = [param for group in param_groups(plan, model) for param in group["params"]]
    group = {"params": params, "param_names": list(map(str, range(len(params))))}
    adafactor = AdafactorConfig(precision=config.precision, weight_average=config.weight_average)
    is_bfloat16 = all(param.dtype == torch.bfloat16 for param in params)
    stochastic = "precision: stochastic" + ("" if is_bfloat16 else ", on bfloat16 weights")
    totals = {
        "state_dtype: int8": total(state_dtype="int8"),
        stochastic: total(torch.bfloat16, precision="stochastic"),
        "optimizer_type: adafactor": _estimate(model, [group], adafactor, now.ranks).total,
        f"FSDP2 on {2 * now.ranks} ranks": estimate(model, plan, config, 2 * now.ranks).total,
        "FSDP2's CPU offload": 0,
    }
    return {change: now.total - after for change, after in totals.items() if after < now.total}


def describe_savings(freed: dict[str, int]) -> list[str]:
    return [f"  {decimal(size)} less with {change}" for change, size in freed.items()]


def _estimate(
    model: nn.Module,
    groups: list[Group],
    config: OptimizerConfig,
    ranks: int,
    dtype: torch.dtype | None = None,
) -> Memory:
    """`dtype` is that of the floating-point weights, if they were cast."""
    copies = {
        param: n for group in groups for param, n in _keep_one_of_each_kind(group, dtype).items()
    }
    try:
        optimizer = make_optimizer(groups, copy.deepcopy(config))
    except ValueError as error:  # How torch's optimizers refuse their settings.
        raise CommandError(f"Cannot build {config.optimizer_type}: {error}") from None
    if isinstance(optimizer, RuleOptimizer):
        sizes: dict[Tensor, int] | None = _state_bytes(optimizer, Options.of(config, seed=0))
    else:
        sizes = _state_after_a_step(optimizer)
        if sizes and config.weight_average:  # The average has at least 32 bits.
            sizes = {p: size + p.numel() * max(4, p.itemsize) for p, size in sizes.items()}
    states = (_share(sizes[p], p, ranks) * n for p, n in copies.items()) if sizes else ()
    weights = (_stand_in(param, dtype) for param in model.parameters())
    return Memory(
        weights=sum(_share(param.nbytes, param, ranks) for param in weights),
        gradients=sum(_share(p.nbytes, p, ranks) * count for p, count in copies.items()),
        state=None if sizes is None else sum(states),
        ranks=ranks,
    )


def _state_bytes(optimizer: RuleOptimizer, options: Options) -> dict[Tensor, int]:
    """What each parameter's state would take in all, found without allocating it."""
    run, sizes = optimizer.optim_factory_run, {}
    for group in optimizer.param_groups:
        rule, is_int8 = run.rules.of(group), wants_int8(group, options)
        for name, param in zip(group["param_names"], group["params"], strict=True):
            specs = tensor_specs(
                rule, (*param.shape,), param.dtype, run.view(name), options, is_int8
            )
            sizes[param] = sum(math.prod(s.shape) * s.dtype.itemsize for s in specs.values())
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
        optimizer.step()
    except Exception:  # The step reads a tensor's value, or needs a closure.
        return None
    return {
        param: sum(t.nbytes for t in optimizer.state[param].values() if isinstance(t, Tensor))
        for param in params
    }
