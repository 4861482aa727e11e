"""What a scheduler can learn of an optimizer, which may be anyone's."""

from __future__ import annotations

import copy

from torch import Tensor
from torch.optim import Optimizer

from optim_factory.checkpoint.run_start import RunStart
from optim_factory.optimizer.optimizer import RuleOptimizer
from optim_factory.optimizer.options import Options
from optim_factory.optimizer.params.groups import GroupRules
from optim_factory.optimizer.params.table import Group
from optim_factory.optimizer.schedulers import innermost
from optim_factory.optimizer.timeline import Timeline
from optim_factory.plan import ParamPlan
from optim_factory.plan.records import BASE_GROUP
from optim_factory.schedules.recipe import Recipe


def timeline_of(optimizer: Optimizer) -> Timeline | None:
    """Only our own optimizers, and those from `build_optimizer`, have one."""
    while not isinstance(timeline := getattr(optimizer, "_timeline", None), Timeline):
        if not isinstance(inner := getattr(optimizer, "optimizer", None), Optimizer):
            return None
        optimizer = inner
    return timeline


def asks_its_clock(optimizer: Optimizer) -> bool:
    """Whether each `step()` begins an update on a timeline. DeepSpeed's only runs the hooks."""
    if rules_of(optimizer):
        return isinstance(innermost(optimizer), RuleOptimizer)
    return timeline_of(optimizer) is not None


def rules_of(optimizer: Optimizer) -> GroupRules | None:
    rules = getattr(innermost(optimizer), "_rules", None)
    return rules if isinstance(rules, GroupRules) else None


def resumes_with_config(optimizer: Optimizer) -> bool:
    """Whether its own load keeps the live settings."""
    holder = start_of(optimizer) or getattr(innermost(optimizer), "_options", None)
    return isinstance(holder, Options | RunStart) and holder.resume_settings == "config"


def start_of(optimizer: Optimizer) -> RunStart | None:
    timeline = timeline_of(optimizer)
    return timeline.start if timeline else None


def complete_edits(optimizer: Optimizer) -> None:
    """An edit of one of our optimizer's groups may be meant for others too."""
    if isinstance(inner := innermost(optimizer), RuleOptimizer):
        inner._follow_edits()


def may_write_rates(optimizer: Optimizer) -> bool:
    """Whether its own `step()` may set `lr`, as some packages' do for a warm-up of their own."""
    inner = innermost(optimizer)
    return not (rules_of(inner) or type(inner).__module__.startswith("torch.optim."))


def plans_of(optimizer: Optimizer, group: Group) -> list[ParamPlan]:
    timeline = timeline_of(optimizer)
    return timeline.plans_of(group) if timeline else []


def group_name(optimizer: Optimizer, group: Group) -> str:
    """The lr group that a parameter group is a piece of."""
    timeline = timeline_of(optimizer)
    config = timeline.config_of(group) if timeline else None
    return config.name if config else BASE_GROUP


def share_recipe(timeline: Timeline, recipe: Recipe) -> None:
    """Has the optimizer start and stop its groups as the recipe does, and expect the ramps."""
    timeline.ramped.update(ramp.key for _, ramp in recipe.all_ramps())
    for name in recipe.groups.keys() & timeline.groups.keys():
        group = timeline.groups[name] = copy.copy(timeline.groups[name])
        group.start_step, group.stop_step = recipe.groups[name][:2]


def write_rates(optimizer: Optimizer, rates: list[float | Tensor]) -> None:
    groups = optimizer.param_groups
    _separate_tensors([*groups, optimizer.defaults])
    for group, rate in zip(groups, rates, strict=True):
        if "initial_lr" not in group:
            group["initial_lr"] = float(group["lr"])
        if isinstance(group["lr"], Tensor):
            group["lr"].fill_(rate)
        else:
            group["lr"] = rate


def _separate_tensors(holders: list[Group]) -> None:
    """torch hands one tensor lr to every group. The first keeps it, and the others get copies."""
    seen = set()
    for holder in holders:
        if isinstance(holder.get("lr"), Tensor):
            if id(holder["lr"]) in seen:
                holder["lr"] = holder["lr"].clone()
            seen.add(id(holder["lr"]))
