"""What one step needs to know of a group, and of each parameter in it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from optim_factory.engine.options import Options
from optim_factory.engine.param import ParamInfo
from optim_factory.engine.rule import Axes, ParamView, Rule, fused_kernel
from optim_factory.engine.state import average_decay, declared_state
from optim_factory.engine.table import Group
from optim_kernels.operands import ParamShard, StepDecision
from optim_kernels.precision import Fp32View
from optim_kernels.updates import Scalar, Update

Job = tuple[ParamInfo, ParamShard]


class StateNames(NamedTuple):
    moments: tuple[str, ...]
    """The tensors that are shaped like the parameter, in the order that kernels take them."""
    reduced: dict[str, Axes]
    """The others, with the axes that each keeps."""


class Stepper:
    """A group's rule and settings at this step, on one device."""

    def __init__(
        self, rule: Rule, index: int, group: Group, device: torch.device, options: Options
    ) -> None:
        self.rule, self.index, self.device = rule, index, device
        self.state_names = functools.cache(functools.partial(_state_names, rule, options))
        fused, lr = fused_kernel(rule), _rate(group, device)
        self.update = Update(
            type(fused).__name__.lower() if fused else rule.name,
            functools.partial(_direction, rule, self.state_names, lr, None),
            lr,
            group.get("weight_decay", 0.0) if rule.decoupled_decay else 0.0,
            options.cautious_weight_decay,
            average_decay(rule, options),
            fused,
            options.weight_average is None or options.weight_average.warmup,
        )
        self.maximizes = bool(group.get("maximize")) and not hasattr(rule.config, "maximize")

    def decision(self, shared: StepDecision) -> StepDecision:
        """The step's decision, for this group on its device."""
        scale, skip = (None if scalar is None else scalar.to(self.device) for scalar in shared)
        if self.maximizes:
            minus = torch.full((), -1.0, dtype=torch.float32, device=self.device)
            scale = minus if scale is None else -scale
        return StepDecision(scale, skip)

    def update_for(self, shape: tuple[int, ...]) -> Update:
        """`update`, for a rule that may ask for the whole parameter's shape. Fused ones do not."""
        if self.update.fused:
            return self.update
        arguments = self.rule, self.state_names, self.update.lr, shape
        return self.update._replace(direction=functools.partial(_direction, *arguments))


def _state_names(rule: Rule, options: Options, shape: tuple[int, ...]) -> StateNames:
    specs = declared_state(rule, shape, options)
    return StateNames(
        tuple(name for name, spec in specs.items() if spec.axes is None),
        {name: spec.axes for name, spec in specs.items() if spec.axes is not None},
    )


def _direction(
    rule: Rule,
    state_names: Callable[[tuple[int, ...]], StateNames],
    lr: Scalar,
    shape: tuple[int, ...] | None,
    view: Fp32View,
) -> Tensor:
    shape = tuple(view.grad.shape) if shape is None else shape
    state = dict(zip(state_names(shape).moments, view.moments, strict=False))
    direction = rule.direction(p := ParamView(view, state, shape, lr, {}))
    p._keep_assignments()
    return direction


def _rate(group: Group, device: torch.device) -> Scalar:
    """A group's lr: a float wherever reading it is free."""
    lr = group["lr"]
    if isinstance(lr, Tensor) and "cpu" not in (lr.device.type, device.type):
        return lr.to(device, torch.float32).reshape(())
    return float(lr)
