"""torch's Optimizer contract, less the step and the checkpoint: groups, state and copies."""

from __future__ import annotations

import math
from collections import defaultdict
from typing import Any, ClassVar

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import ParamsT

from optim_factory import checkpoint
from optim_factory._compat import is_fsdp1_parameter
from optim_factory.checkpoint.settings import record_groups
from optim_factory.config import OptimizerConfig
from optim_factory.distributed.layouts import is_dtensor
from optim_factory.distributed.wrapping import Wrapping, flattened
from optim_factory.errors import ConfigError
from optim_factory.optimizer.grads.clipping import Guard
from optim_factory.optimizer.options import Options, check_clip_scope
from optim_factory.optimizer.params.groups import GroupRules, Planner, complete_groups, listed_group
from optim_factory.optimizer.params.model_watch import ModelWatch
from optim_factory.optimizer.params.param import ParamInfo
from optim_factory.optimizer.params.split_groups import AddedPieces, name_pieces
from optim_factory.optimizer.params.table import Group, ParamTable
from optim_factory.optimizer.params.torch_keys import MomentumCycle, refuse_unknown
from optim_factory.optimizer.state import int8 as small_state
from optim_factory.optimizer.state import tensors as state
from optim_factory.optimizer.state.average import AveragedWeights
from optim_factory.optimizer.state.tensors import State, TensorSpec
from optim_factory.optimizer.timeline import Timeline
from optim_factory.plan import MatrixView
from optim_factory.registry import OPTIMIZERS
from optim_factory.rules.base import MatrixRule, Rule
from optim_kernels.ops.operands import Noise

_OUTPUTS_FIRST = MatrixView()
_COPIED = ("_rules", "_options", "_views", "_wrapping", "_watch", "_guard", "_planner", "_timeline")


class StatefulOptimizer(Optimizer):
    """Keeps complete state for the parameters as they are now, however they have changed."""

    _rule: ClassVar[type[Rule]]
    """In the class that carries a rule's name."""
    _is_packing = False
    """True while torch packs the checkpoint of an optimizer that has allocated no state."""

    def __init__(
        self,
        params: ParamsT,
        rule: type[Rule],
        config: OptimizerConfig,
        options: Options,
        lr: float | Tensor,
        switches: Group | None = None,
    ) -> None:
        self._rules = GroupRules(rule, config)
        self._options = options
        self._views: dict[str, MatrixView] = {}
        self._wrapping = Wrapping()
        self._watch = ModelWatch()
        self._guard = Guard()
        self._timeline = Timeline()
        self._planner: Planner | None = None
        self._forget_bindings()
        super().__init__(params, {**self._rules.defaults(), "lr": lr, **(switches or {})})
        self._pieces = AddedPieces()  # The constructor's groups are each their own.
        check_options(self._rules, options)

    def _forget_bindings(self) -> None:
        self._table: ParamTable | None = None
        self._noises: list[Noise | None] | None = None
        self._has_codes = False
        self._cycling = MomentumCycle()
        self._added: dict[int, None] = {}
        """The ids of the parameters that `add_param_group` has seen, in the order given."""
        self._pieces = AddedPieces()
        self._averaged = AveragedWeights()
        self._planned_matrices: set[str] = set()
        self._is_bound = False
        self._ranks_agree = False

    def _attach(
        self,
        options: Options,
        wrapping: Wrapping,
        watch: ModelWatch,
        planner: Planner,
        timeline: Timeline,
    ) -> None:
        """Take what only the factory knows, and refuse now what the first step would."""
        self._forget_bindings()
        self._options, self._wrapping, self._watch = options, wrapping, watch
        self._planner, self._timeline = planner, timeline
        check_options(self._rules, options)
        table = self._new_table()  # Not kept: a trainer may yet replace the weights that it holds.
        self._added = dict.fromkeys(id(info.param) for info in table.params)
        self._planned_matrices = {info.name for info in table.params if len(info.shape) > 1}

    @property
    def state(self) -> defaultdict[Tensor, Any]:
        """Allocated when it is first read, and complete from then on.

        DCP takes a real step on an optimizer whose state is empty; yet at construction the
        parameters may still be swapped or on the meta device.
        """
        table = self._table
        is_complete = table and self._is_bound and len(vars(self)["state"]) >= len(table.params)
        if not (is_complete or self._is_packing):
            self._bind(recheck=True)
        return vars(self)["state"]  # type: ignore[no-any-return]

    @state.setter
    def state(self, value: defaultdict[Tensor, Any]) -> None:
        vars(self)["state"] = value

    def _new_table(self) -> ParamTable:
        rule, groups = self._rules.main, self.param_groups
        table = ParamTable(groups, self._wrapping, rule._backend, self._table)
        rules = list(map(self._rules.of, groups))
        for info in table.params:
            state.check_dtype(info.name, info.param, self._options.precision)
            self._check_shape(info, rules[info.group])
        return table

    def _check_shape(self, info: ParamInfo, rule: Rule) -> None:
        """A range of a parameter's elements must never pass for a whole tensor."""
        is_matrix_rule = isinstance(rule, MatrixRule)
        is_slice = is_fsdp1_parameter(info.param) and not info.is_flat and self._wrapping.group
        if (is_slice and (is_matrix_rule or rule.passes())) or (
            len(info.shape) == 1 and info.name in self._planned_matrices and not is_slice
        ):
            raise flattened(info.name)
        if is_matrix_rule and len(info.shape) < 2:
            raise self._rules.not_a_matrix(info.name)
        if self._wrapping.fsdp1 and state.wants_int8(rule, self._options):
            raise small_state.flat_refusal("FSDP1")
        specs = self._specs(info, rule).values()
        if any(spec.is_scales for spec in specs):
            small_state.check_layout(info)
        if info.param.is_complex() and not state.is_frozen(info.param):
            is_elementwise = not (rule.passes() or any(s.reduced is not None for s in specs))
            if is_matrix_rule or not is_elementwise or is_dtensor(info.param) or info.is_flat:
                raise TypeError(
                    f"Parameter {info.name!r} is {info.param.dtype}, which only an elementwise "
                    "rule can step, and only unsharded. Use adamw for it, or store it as pairs of "
                    "real numbers (see torch.view_as_real)."
                )

    def _bind(self, recheck: bool = False) -> ParamTable:
        """The current table, with state for all of it. `recheck` looks for edits to the state."""
        table = previous = self._table
        if table is None or not table.matches(self.param_groups):
            table = self._new_table()
        elif not recheck:
            return table
        held = vars(self)["state"]
        if previous and previous is not table:
            self._follow_swaps(previous, table)
        rules = list(map(self._rules.of, self.param_groups))
        for info in table.params:
            held[info.param] = self._carry_over(info, rules[info.group], held.get(info.param))
        self._table, self._is_bound = table, True
        self._has_codes = any(state.wants_int8(rule, self._options) for rule in rules)
        self._noises = None
        if "stochastic" in map(self._options.precision_of, table.dtypes):
            self._noises = [state.noise(info, self._options.seed) for info in table.params]
        return table

    def _follow_swaps(self, previous: ParamTable, table: ParamTable) -> None:
        """One that was swapped in inherits the state. One that was only taken out keeps it."""
        held, before = vars(self)["state"], {id(info.param) for info in previous.params}
        staying = {id(info.param) for info in table.params}
        gone = {info.name: info.param for info in previous.params if id(info.param) not in staying}
        for info in table.params:
            is_new = id(info.param) not in before and id(info.param) not in self._added
            if is_new and (old := gone.get(info.name)) is not None:
                self._added.pop(id(old), None)
                inherited = held.pop(old, {})
                held[info.param] = held.get(info.param) or inherited

    def _carry_over(self, info: ParamInfo, rule: Rule, old: State | None) -> State:
        old, specs = old or {}, self._specs(info, rule)
        if state.fits(old, info, specs):
            return old
        if "step" in old and (old["step"].is_meta or not old["step"]):
            old = {}
        if "step" not in old and not self._needs_state(info):
            return old
        state.check_dtype(info.name, info.param, self._options.precision)
        if any(old[name].shape != spec.shape for name, spec in specs.items() if name in old):
            raise RuntimeError(
                f"Parameter {info.name!r} changed its shape during training. "
                "Build the optimizer after the model is final."
            )
        return state.make_state(info, specs, old)

    def _view(self, name: str) -> MatrixView:
        return self._views.get(name, _OUTPUTS_FIRST)

    def _specs(
        self, info: ParamInfo, rule: Rule, options: Options | None = None
    ) -> dict[str, TensorSpec]:
        view, options = self._view(info.name), options or self._options
        specs = state.tensor_specs(rule, info.shape, info.param.dtype, view, options)
        return state.flat_specs(specs, rule, tuple(info.param.shape)) if info.is_flat else specs

    def _state_bytes(self, config: OptimizerConfig) -> dict[Tensor, int]:
        """What each parameter's state would take in all, found without allocating it."""
        sizes, options = {}, Options.of(config, seed=0)
        for group in self.param_groups:
            rule = self._rules.of(group)
            for name, param in zip(group["param_names"], group["params"], strict=True):
                shape, view = tuple(param.shape), self._view(name)
                specs = state.tensor_specs(rule, shape, param.dtype, view, options).values()
                sizes[param] = sum(math.prod(spec.shape) * spec.dtype.itemsize for spec in specs)
        return sizes

    def add_param_group(self, param_group: Group) -> None:
        """Adds parameters. Those of the model are planned like the rest.

        Args:
            param_group: `params`, and any settings that shall overrule the plan's.
        """
        # torch's own method walks all earlier groups at each call.
        param_group = listed_group(param_group)
        planned = complete_groups(param_group, self.param_groups, self._planner)
        groups = [self._rules.checked(each, self._options) for each in self._rules.routed(planned)]
        new: set[int] = set()
        for group in groups:
            self._check_group(group, new)
        for group in groups:
            views = group.pop("matrices", ())
            self._views.update(zip(group.get("param_names", ()), views, strict=False))
            group[checkpoint.RECORD] = checkpoint.LIVE_RECORD
            self.param_groups.append({**group, **self.defaults, **group})
        given = (item[1] if isinstance(item, tuple) else item for item in param_group["params"])
        self._added |= dict.fromkeys(map(id, given))
        self._is_bound = False
        pieces = self.param_groups[len(self.param_groups) - len(groups) :]
        if len(pieces) > 1 and self._timeline.have_one_schedule(pieces):
            self._pieces.link(self.param_groups, pieces)
        name_pieces(self.param_groups, self._options, self._timeline)
        record_groups(self._timeline, self.param_groups, len(pieces))

    def _follow_edits(self) -> None:
        """Completes what callbacks and torch's schedulers have written to the groups."""
        self._pieces.follow(self.param_groups)
        self._cycling.follow(self.param_groups, self._rules.main.name)

    def _check_group(self, group: Group, new: set[int]) -> None:
        rule = self._rules.of(complete := {**self.defaults, **group})
        refuse_unknown(complete, rule, self._rules.keys)
        takes_matrices = isinstance(rule, MatrixRule)
        names = group.get("param_names")
        for place, param in enumerate(group["params"]):
            name = names[place] if names else f"#{len(self._added) + len(new)}"
            state.check_dtype(name, param, self._options.precision)
            if takes_matrices and param.ndim < 2 and "matrices" not in group:
                raise self._rules.not_a_matrix(name)
            if not (param.is_leaf or param.retains_grad):
                raise ValueError(f"can't optimize a non-leaf Tensor, and {name!r} is one.")
            if id(param) in new or (id(param) in self._added and self._holds(param)):
                raise ValueError(f"Parameter {name!r} is in the optimizer twice. Pass it once.")
            new.add(id(param))

    def _holds(self, param: Tensor) -> bool:
        return any(param is other for group in self.param_groups for other in group["params"])

    def _needs_state(self, info: ParamInfo) -> bool:
        """`model.parameters()` may hold a frozen backbone; a plan holds only what is to train."""
        return not state.is_frozen(info.param) or (
            self._planner is not None and state.can_thaw(info.param)
        )

    def __getstate__(self) -> dict[str, Any]:
        self._averaged.start_late(vars(self)["state"])
        ours = {name: vars(self)[name] for name in _COPIED}
        calls = list(map(self._pieces.call_of, self.param_groups))
        return {**super().__getstate__(), **ours, "_calls": calls}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._forget_bindings()
        self._timeline = Timeline()
        super().__setstate__(state if "_rules" in state else _upgraded(self._rule, state))
        self._pieces.restore(self.param_groups, vars(self).pop("_calls", ()))
        self.defaults.pop("differentiable")  # torch adds it, and it would become a group key.
        self._added = dict.fromkeys(id(p) for group in self.param_groups for p in group["params"])


def _upgraded(rule: type[Rule], state: dict[str, Any]) -> dict[str, Any]:
    """The first release pickled an optimizer's keys where we have its config."""
    cls = OPTIMIZERS.classes[rule.name]
    keys = {key: state[f"_{key}"] for key in cls._build_keys if f"_{key}" in state}
    keys |= {key: value for key, value in state["defaults"].items() if key != "lr"}
    config = cls(learning_rate=float(state["defaults"]["lr"]), **keys)
    return {"_views": {}, **state, "_rules": GroupRules(rule, config)}


def check_options(rules: GroupRules, options: Options) -> None:
    check_clip_scope(options, has_halves=rules.fallback is not None)
    rule = rules.fallback if rules.fallback and rules.main.decoupled_decay else rules.main
    if options.cautious_weight_decay and not rule.decoupled_decay:
        raise ConfigError(
            f"it is a form of decoupled decay, which {rule.name} does not have",
            fix="Remove it, or use a rule such as adamw, muon or lion.",
            key="optimizer.cautious_weight_decay",
            value=True,
        )
