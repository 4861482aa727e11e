"""Carries a plan over to the model's own tensors."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from torch import nn

from optim_factory.errors import listed
from optim_factory.plan.records import BASE_GROUP, ParamPlan, Plan
from optim_factory.plan.tree import named_parameters


def param_groups(
    plan: Plan, model: nn.Module, names: Iterable[str] | None = None
) -> list[dict[str, Any]]:
    """torch's groups for the planned parameters, or for those in `names`.

    Trainers log the first group's rate, so `base` comes first: decayed before undecayed, Muon
    before AdamW, and the top layer before those beneath it.
    """
    chosen = plan.params.keys() if names is None else _planned_names(plan, list(names))
    alike: dict[object, list[ParamPlan]] = {}
    for p in plan.params.values():
        if p.name in chosen:
            alike.setdefault((p.group, p.algorithm, p.lr, p.weight_decay), []).append(p)
    tensors = named_parameters(model)
    has_muon = any(p.matrix for p in plan.params.values())
    groups = []
    for members in sorted(alike.values(), key=lambda members: _order(members[0])):
        first = members[0]
        group: dict[str, Any] = {
            "params": [tensors[p.name] for p in members],
            "param_names": [p.name for p in members],
            "name": first.group,
            "lr": first.lr,
        }
        if first.weight_decay is not None:
            group["weight_decay"] = first.weight_decay
        if has_muon:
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


def _planned_names(plan: Plan, names: list[str]) -> set[str]:
    if missing := [name for name in names if name not in plan.params]:
        raise ValueError(
            f"The plan does not train {listed(missing)}. Set requires_grad, and under "
            "train_action_expert_only name the parameters in an lr group."
        )
    return {plan.params[name].name for name in names}


def _order(param: ParamPlan) -> tuple[bool, bool, bool, int]:
    return param.group != BASE_GROUP, param.weight_decay == 0, not param.matrix, param.depth or 0
