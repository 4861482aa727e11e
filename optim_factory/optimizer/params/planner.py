"""The plan of each parameter, including those that `add_param_group` is given later."""

from __future__ import annotations

import weakref
from collections.abc import Collection, Mapping, Sequence
from operator import attrgetter
from typing import NamedTuple

from torch import Tensor, nn

from optim_factory.config import OptimizerConfig, SchedulerConfig
from optim_factory.config.normalize import normalize
from optim_factory.distributed.wrapping import reshard
from optim_factory.errors import ConfigError, warn
from optim_factory.optimizer.params.groups import members_of, spare_names
from optim_factory.optimizer.params.param import can_train
from optim_factory.optimizer.params.table import Group
from optim_factory.plan import ParamPlan, group_alike, make_plan, named_parameters
from optim_factory.plan.records import BASE_GROUP


class _Known(NamedTuple):
    param: weakref.ref[Tensor]
    path: str
    place: int
    plan: ParamPlan


class Planner:
    """One plan of the model, as if all of it trained, serves until an unknown parameter comes.

    Attributes:
        config: None for an optimizer that was built without one, which plans nothing.
        model: None for those too, and for a copy, whose parameters are not the model's.
        plans: By name, the plans of the optimizer's parameters.
        ramped: The group settings that a schedule moves, such as `momentum` or `betas.0`.
        schedules: By the name of each lr group, its own `scheduler` section if it has one.
    """

    def __init__(
        self,
        config: OptimizerConfig | None = None,
        model: nn.Module | None = None,
        plans: Mapping[str, ParamPlan] | None = None,
        ramped: Collection[str] = (),
    ) -> None:
        self.config, self.model = config, model
        self.plans, self.ramped = dict(plans or {}), set(ramped)
        lr_groups = config.lr_groups if config else None
        self.schedules: dict[str, SchedulerConfig | None] = {
            group.name: group.scheduler for group in lr_groups or ()
        }
        self._known: dict[int, _Known] = {}

    @property
    def ramped_keys(self) -> set[str]:
        return {name.partition(".")[0] for name in self.ramped}

    def plans_of(self, group: Group) -> list[ParamPlan]:
        """The plans of those of a group's parameters that have one. All are in one lr group."""
        return [self.plans[name] for name in group.get("param_names", ()) if name in self.plans]

    def lr_group_of(self, group: Group) -> str:
        """The name of the lr group that a parameter group is a part of, or `base`."""
        names = group.get("param_names")
        plan = self.plans.get(names[0]) if names else None
        return plan.group if plan and plan.group in self.schedules else BASE_GROUP

    def complete_groups(self, given: Group, existing: Sequence[Group]) -> list[Group]:
        """A listed group, split and named as the plan has it. The group's own settings win."""
        params, names = members_of(given)
        settings = {k: value for k, value in given.items() if k not in ("params", "param_names")}
        groups = [{**group, **settings} for group in self._planned_groups(params)]
        planned = {id(param) for group in groups for param in group["params"]}
        rest = [param for param in params if id(param) not in planned]
        if groups and not rest:
            return groups
        group = {**({"name": BASE_GROUP} if self.config else {}), **settings, "params": rest}
        # torch wants names on every group or on none.
        if "param_names" in existing[0] if existing else names:
            spare = spare_names(existing)
            group["param_names"] = [names.get(id(param)) or next(spare) for param in rest]
        return [*groups, group]

    def _planned_groups(self, params: Sequence[Tensor]) -> list[Group]:
        if self.config is None:
            return []
        if self.model is None:
            warn(
                "A copied optimizer has no model, so the config's routing, learning rates and "
                "weight decay exemptions do not reach the added parameters. Set them in the new "
                "group."
            )
            return []
        # One that is frozen now may be unfrozen later, unless its dtype rules that out.
        training = [param for param in params if param.requires_grad or can_train(param)]
        if not all(map(self._knows, training)):
            self._plan(self.model, self.config, training)
        known = {self._known[id(p)].place: p for p in training if self._is_listed(p)}
        plans = [self._known[id(known[place])].plan for place in sorted(known)]
        tensors = {self._known[id(param)].plan.name: param for param in known.values()}
        self.plans |= {plan.name: plan for plan in plans}
        return group_alike(plans, tensors, normalize(self.config).has_fallback, self.ramped_keys)

    def _is_listed(self, param: Tensor) -> bool:
        return id(param) in self._known and self._known[id(param)].param() is param

    def _knows(self, param: Tensor) -> bool:
        if not self._is_listed(param):
            return False
        try:  # Modules may have been renumbered since.
            return attrgetter(self._known[id(param)].path)(self.model) is param
        except AttributeError:
            return False

    def _plan(self, model: nn.Module, config: OptimizerConfig, wanted: Sequence[Tensor]) -> None:
        reshard(model)
        if set(map(id, wanted)).isdisjoint(map(id, model.parameters())):
            return
        try:
            plan = make_plan(model, config, strict=False, include_frozen=True)
        except ConfigError:  # The config need not fit the parameters that stay frozen.
            plan = make_plan(model, config, strict=False)
        tensors = named_parameters(model)
        paths = {id(param): path for path, param in model.named_parameters()}
        self._known = {
            id(tensors[name]): _Known(
                weakref.ref(tensors[name]), paths.get(id(tensors[name]), name), place, planned
            )
            for place, (name, planned) in enumerate(plan.params.items())
        }
