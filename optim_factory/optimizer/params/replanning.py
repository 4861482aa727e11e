"""Plans the parameters that `add_param_group` is given, such as a newly unfrozen layer."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from operator import attrgetter
from typing import Any, NamedTuple

from torch import Tensor, nn

from optim_factory.config import OptimizerConfig
from optim_factory.distributed.wrapping import reshard
from optim_factory.errors import ConfigError, warn
from optim_factory.optimizer.params.table import Group
from optim_factory.optimizer.state.tensors import can_thaw
from optim_factory.optimizer.timeline import Timeline
from optim_factory.plan import ParamPlan, make_plan, named_parameters
from optim_factory.plan.apply import group_alike


class _Known(NamedTuple):
    param: weakref.ref[Tensor]
    path: str
    place: int
    plan: ParamPlan


class Replanner:
    """One plan of the model, as if all of it trained, serves until an unknown parameter comes."""

    def __init__(
        self, model: nn.Module | None, config: OptimizerConfig, timeline: Timeline | None = None
    ) -> None:
        self.model, self.config, self._timeline = model, config, timeline or Timeline()
        self._known: dict[int, _Known] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Replanner, (None, self.config)  # A copy's parameters are not this model's.

    def __call__(self, params: Sequence[Tensor]) -> list[Group]:
        if self.model is None:
            warn(
                "A copied optimizer has no model, so the config's routing, rates and no-decay "
                "rules do not reach the added parameters. Set those in the group."
            )
            return []
        # One that is frozen now may be thawed later, unless its dtype rules that out.
        training = [param for param in params if param.requires_grad or can_thaw(param)]
        if not all(map(self._knows, training)):
            self._plan(self.model, training)
        known = {self._known[id(p)].place: p for p in training if self._is_listed(p)}
        plans = [self._known[id(known[place])].plan for place in sorted(known)]
        tensors = {self._known[id(param)].plan.name: param for param in known.values()}
        self._timeline.plans |= {plan.name: plan for plan in plans}
        has_halves = len(self.config._algorithms()) > 1
        return group_alike(plans, tensors, has_halves, self._timeline.ramped)

    def _is_listed(self, param: Tensor) -> bool:
        return id(param) in self._known and self._known[id(param)].param() is param

    def _knows(self, param: Tensor) -> bool:
        if not self._is_listed(param):
            return False
        try:  # Modules may have been renumbered since.
            return attrgetter(self._known[id(param)].path)(self.model) is param
        except AttributeError:
            return False

    def _plan(self, model: nn.Module, wanted: Sequence[Tensor]) -> None:
        reshard(model)
        if set(map(id, wanted)).isdisjoint(map(id, model.parameters())):
            return
        try:
            plan = make_plan(model, self.config, strict=False, thawed=True)
        except ConfigError:  # The config need not fit the parameters that stay frozen.
            plan = make_plan(model, self.config, strict=False)
        tensors = named_parameters(model)
        paths = {id(param): path for path, param in model.named_parameters()}
        self._known = {
            id(tensors[name]): _Known(
                weakref.ref(tensors[name]), paths.get(id(tensors[name]), name), place, planned
            )
            for place, (name, planned) in enumerate(plan.params.items())
        }
