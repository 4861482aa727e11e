"""An optimizer's parameters: adding groups of them, their table, and their gradients."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from optim_factory._compat import all_local
from optim_factory.call_stack import lightning_monitors_groups
from optim_factory.optimizer.params import groups as grouping
from optim_factory.optimizer.params.model_watch import ModelWatch
from optim_factory.optimizer.params.param import check_dtype
from optim_factory.optimizer.params.storage import check_gradients
from optim_factory.optimizer.params.table import Group, ParamTable, make_table, real, with_storage
from optim_factory.optimizer.params.torch_keys import refuse_unknown
from optim_factory.optimizer.progress import WHOLE_RUN
from optim_factory.optimizer.run import AnyRun
from optim_factory.rules.base import MatrixRule
from optim_kernels.backends.metadata import read
from optim_kernels.ops.columns import ABSENT, FLOATS, Described


class Parameters:
    """The groups are passed to each call, since trainers replace `optimizer.param_groups`.

    Attributes:
        table: The table of the last step, or the one that the state was last laid out for.
        given_order: The ids of the parameters, in the order in which they were added.
        planned_matrices: The names of those that had two dimensions or more at the build.
    """

    def __init__(self, run: AnyRun) -> None:
        self._run = run
        self.watch = ModelWatch(run.planner.model, run.planner.plans)
        self.table: ParamTable | None = None
        self.given_order: dict[int, None] = {}
        self.planned_matrices: set[str] = set()

    def register(self, groups: Sequence[Group], built: ParamTable | None = None) -> None:
        """Takes on groups that did not come through `add_group`."""
        self.given_order = dict.fromkeys(id(p) for group in groups for p in group["params"])
        if built:
            self.planned_matrices = {info.name for info in built.params if len(info.shape) > 1}

    def new_table(self, groups: Sequence[Group]) -> ParamTable:
        run = self._run
        return make_table(groups, run.wrapping, run.backends, self.table, run.options.offload_state)

    def add_group(self, given: Group, groups: list[Group], defaults: Group) -> None:
        """Appends a group, split as the plan has it. torch's method would rescan every group."""
        run, rules, first = self._run, self._run.rules, len(groups)
        assert rules
        given = grouping.listed_group(given)
        grouping.refuse_run_keys(given, run.options, rules.keys)
        planned = run.planner.complete_groups(given, groups)
        added = [rules.checked(group) for group in rules.routed(planned)]
        seen: set[int] = set()
        for group in added:
            self._check_group({**defaults, **group}, groups, seen)
        for group in added:
            views = group.pop("matrices", ())
            run.views.update(zip(group.get("param_names", ()), views, strict=False))
            group[grouping.RECORD] = grouping.LIVE_RECORD
            groups.append({**group, **defaults, **group})
        self.given_order |= dict.fromkeys(map(id, grouping.members_of(given)[0]))
        if len(added) > 1 and self._have_one_schedule(added):
            run.edits.link(groups, groups[first:])
        self.note_groups(groups, first)

    def note_groups(self, groups: Sequence[Group], first: int = 0) -> None:
        """Names the groups from index `first` on, and records the settings that they start with."""
        self.name_apart(groups)
        if self._run.start:
            self._run.start.add_groups(groups, first)

    def name_apart(self, groups: Sequence[Group]) -> None:
        """Where names must differ, the first keeps its own and the others grow: `base/no_decay`."""
        if not (self._run.options.unique_group_names or lightning_monitors_groups()):
            return
        taken = {group.get("name") for group in groups}
        firsts: dict[str, Group] = {}
        for group in (group for group in groups if "name" in group):
            if (first := firsts.setdefault(group["name"], group)) is not group:
                stem = "/".join([str(group["name"]), *self._differences(group, first)])
                names = itertools.chain([stem], (f"{stem}/{n}" for n in itertools.count(2)))
                group["name"] = next(name for name in names if name not in taken)
                taken.add(group["name"])

    def gradients(self, table: ParamTable, groups: Sequence[Group]) -> list[Tensor | None]:
        """This rank's part of each gradient, dense and real; None if its group does not train."""
        grads = table.gradients()
        if table.has_dtensors:
            grads = all_local(grads)
        grads = Described(grads, table.home, column := read(grads, table.home))
        if not self._run.options.step_in_backward:  # That sees all gradients only at its end.
            self.watch.check(table.params, grads)
        unusual = column.outside({ABSENT, *FLOATS})
        if not (unusual or self._run.progress.has_stages):
            return grads
        trains = list(map(self._run.is_training, groups))
        grads = [g if trains[p.group] else None for p, g in zip(table.params, grads, strict=True)]
        for index in unusual:
            grads[index] = _dense(grads[index], table.params[index].name)
        check_gradients(table.params, grads, unusual)
        return [None if g is None else real(g) for g in grads] if table.has_complex else grads

    def _check_group(self, group: Group, groups: Sequence[Group], seen: set[int]) -> None:
        rules = self._run.rules
        assert rules
        refuse_unknown(group, rule := rules.of(group), rules.keys)
        names = group.get("param_names")
        for place, param in enumerate(group["params"]):
            name = names[place] if names else f"#{len(self.given_order) + len(seen)}"
            check_dtype(name, param, self._run.options.precision)
            if isinstance(rule, MatrixRule) and param.ndim < 2 and "matrices" not in group:
                raise rules.not_a_matrix(name)
            if not (param.is_leaf or param.retains_grad):
                raise ValueError(f"can't optimize a non-leaf Tensor, and {name!r} is one.")
            held = (other for each in groups for other in each["params"])
            if id(param) in seen or (id(param) in self.given_order and id(param) in map(id, held)):
                raise ValueError(f"Parameter {name!r} is in the optimizer twice. Pass it once.")
            seen.add(id(param))

    def _have_one_schedule(self, groups: Sequence[Group]) -> bool:
        planner, stages = self._run.planner, self._run.progress.stages
        names = set(map(planner.lr_group_of, groups))
        return len(names) == 1 or not any(
            planner.schedules.get(name) or stages.get(name, WHOLE_RUN) != WHOLE_RUN
            for name in names
        )

    def _differences(self, group: Group, first: Group) -> list[str]:
        words = []
        if group.get("algorithm") != first.get("algorithm"):
            words.append(str(group.get("algorithm")))
        if first.get("weight_decay") and group.get("weight_decay") == 0:
            words.append("no_decay")
        depths = [p.depth for p in self._run.planner.plans_of(group) if p.depth is not None]
        return [*words, f"depth{depths[0]}"] if depths else words


def _dense(grad: Tensor | None, name: str) -> Tensor | None:
    if grad is not None and grad.layout is not torch.strided:
        raise TypeError(
            f"The gradient of {name!r} is sparse. Make it dense: build its embedding with "
            "sparse=False."
        )
    return with_storage(grad)
