"""Carries a plan over to the model's own tensors."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from typing import Any

from torch import Tensor, nn

from optim_factory.plan.records import BASE_GROUP, ParamPlan
from optim_factory.plan.structure.tree import named_parameters
from optim_factory.plan.table import Plan


def param_groups(
    plan: Plan, model: nn.Module, ramped: Collection[str] = ()
) -> list[dict[str, Any]]:
    """torch's groups for the planned parameters."""
    has_matrices = any(p.matrix for p in plan.params.values())
    return group_alike(plan.params.values(), named_parameters(model), has_matrices, ramped)


def group_alike(
    params: Iterable[ParamPlan],
    tensors: Mapping[str, Tensor],
    name_algorithms: bool,
    ramped: Collection[str] = (),
) -> list[dict[str, Any]]:
    """One parameter group for each combination of settings.

    Trainers log the first group's learning rate, so `base` comes first. Then the order is: with
    weight decay before without, matrices before other parameters, and higher layers before lower.
    If `ramped` has `weight_decay`, parameters that the ramp will treat differently are kept apart.
    """
    alike: dict[object, list[ParamPlan]] = {}
    for p in params:
        under_ramp = (p.own_decay, p.decay_scale) if "weight_decay" in ramped else ()
        alike.setdefault((p.group, p.algorithm, p.lr, p.weight_decay, under_ramp), []).append(p)
    groups = []
    for members in sorted(alike.values(), key=lambda members: _order(members[0], ramped)):
        first = members[0]
        group: dict[str, Any] = {
            "params": [tensors[p.name] for p in members],
            "param_names": [p.name for p in members],
            "name": first.group,
            "lr": first.lr,
            **dict(first.settings),
        }
        if first.weight_decay is not None:
            group["weight_decay"] = first.weight_decay
        if name_algorithms:
            group["algorithm"] = first.algorithm
        if first.matrix:
            group["matrices"] = [p.matrix for p in members]
        groups.append(group)
    return groups


def freeze(plan: Plan, model: nn.Module) -> None:
    """Stops the gradients of the parameters that the plan leaves out."""
    tensors = named_parameters(model) if plan.frozen else {}
    for name in plan.frozen:
        if tensors[name].requires_grad:
            tensors[name].requires_grad_(False)
            tensors[name].grad = None


def _order(param: ParamPlan, ramped: Collection[str]) -> tuple[bool, bool, bool, int]:
    is_undecayed = param.weight_decay == 0 and (param.own_decay or "weight_decay" not in ramped)
    return param.group != BASE_GROUP, is_undecayed, not param.matrix, param.depth or 0
