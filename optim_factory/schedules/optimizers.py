"""What a scheduler can learn of an optimizer, which may be anyone's."""

from __future__ import annotations

from torch import Tensor
from torch.optim import Optimizer

from optim_factory.optimizer.optimizer import RuleOptimizer
from optim_factory.optimizer.params.groups import GroupRules
from optim_factory.optimizer.params.table import Group
from optim_factory.optimizer.run import AnyRun, run_of
from optim_factory.optimizer.run_start import RunStart
from optim_factory.optimizer.torch_schedulers import innermost
from optim_factory.plan import ParamPlan
from optim_factory.plan.records import BASE_GROUP
from optim_factory.schedules.recipe import Recipe


def asks_its_clock(optimizer: Optimizer) -> bool:
    """Whether each `step()` begins an update of a run. DeepSpeed's only runs the hooks."""
    if rules_of(optimizer):
        return isinstance(innermost(optimizer), RuleOptimizer)
    return run_of(optimizer) is not None


def rules_of(optimizer: Optimizer) -> GroupRules | None:
    return run.rules if (run := run_of(optimizer)) else None


def resumes_with_config(optimizer: Optimizer) -> bool:
    """Whether its own load keeps the live settings."""
    return (run := run_of(optimizer)) is not None and run.options.resume_settings == "config"


def start_of(optimizer: Optimizer) -> RunStart | None:
    return run.start if (run := run_of(optimizer)) else None


def complete_edits(optimizer: Optimizer) -> None:
    """An edit of one of our optimizer's groups may be meant for others too."""
    if run := run_of(optimizer):
        run.follow_edits(optimizer.param_groups)


def may_write_rates(optimizer: Optimizer) -> bool:
    """Whether its own `step()` may set `lr`, as some packages' do for a warm-up of their own."""
    inner = innermost(optimizer)
    return not (rules_of(inner) or type(inner).__module__.startswith("torch.optim."))


def plans_of(optimizer: Optimizer, group: Group) -> list[ParamPlan]:
    return run.planner.plans_of(group) if (run := run_of(optimizer)) else []


def group_name(optimizer: Optimizer, group: Group) -> str:
    """The lr group that a parameter group is a part of."""
    return run.planner.lr_group_of(group) if (run := run_of(optimizer)) else BASE_GROUP


def share_recipe(run: AnyRun, recipe: Recipe) -> None:
    """Has the optimizer start and stop its groups as the recipe does, and expect the ramps."""
    run.planner.ramped.update(ramp.key for _, ramp in recipe.all_ramps())
    for name in recipe.groups.keys() & run.progress.stages.keys():
        run.progress.stages[name] = recipe.groups[name][:2]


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
