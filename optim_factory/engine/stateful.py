"""torch's Optimizer contract, less the step: groups, state, checkpoints and copies."""

from __future__ import annotations

import dataclasses
import functools
import logging
import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import ParamsT

from optim_factory._compat import is_fsdp1_parameter, load_hooks, local
from optim_factory.config import OptimizerConfig
from optim_factory.distributed.layouts import like
from optim_factory.distributed.wrapping import Wrapping, flattened
from optim_factory.engine import checkpoint, state
from optim_factory.engine.blank import BlankTensor, is_blank
from optim_factory.engine.groups import GroupRules, Planner, complete_groups, write_settings
from optim_factory.engine.guard import Guard
from optim_factory.engine.model_watch import ModelWatch
from optim_factory.engine.options import Options
from optim_factory.engine.param import ParamInfo
from optim_factory.engine.rule import MatrixRule, Rule
from optim_factory.engine.state import State, TensorSpec
from optim_factory.engine.table import Group, ParamTable
from optim_factory.errors import ConfigError
from optim_factory.plan import MatrixView
from optim_factory.registry import OPTIMIZERS
from optim_kernels.operands import Noise

logger = logging.getLogger("optim_factory")

_OUTPUTS_FIRST = MatrixView()
_COPIED = ("_rules", "_options", "_views", "_wrapping", "_watch", "_guard", "_planner")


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
    ) -> None:
        self._rules = GroupRules(rule, config)
        self._options = options
        self._views: dict[str, MatrixView] = {}
        self._wrapping = Wrapping()
        self._watch = ModelWatch()
        self._guard = Guard()
        self._planner: Planner | None = None
        self._forget_bindings()
        super().__init__(params, {**self._rules.defaults(), "lr": lr})

    def _forget_bindings(self) -> None:
        self._table: ParamTable | None = None
        self._noise: dict[str, Noise] = {}
        self._added: set[int] = set()
        """The ids of the parameters that `add_param_group` has seen."""
        self._planned_matrices: set[str] = set()
        self._is_bound = False
        self._ranks_agree = False

    def _attach(
        self, options: Options, wrapping: Wrapping, watch: ModelWatch, planner: Planner
    ) -> None:
        """Take what only the factory knows, and refuse now what the first step would."""
        self._forget_bindings()
        self._options, self._wrapping, self._watch = options, wrapping, watch
        self._planner = planner
        table = self._new_table()  # Not kept: a trainer may yet replace the weights that it holds.
        self._added = {id(info.param) for info in table.params}
        self._planned_matrices = {info.name for info in table.params if len(info.shape) > 1}
        if options.precision == "native" and any(p.param.itemsize == 2 for p in table.params):
            logger.warning(
                "Under `precision: native`, 16-bit weights lose small updates and most weight "
                "decay. `master` and `stochastic` keep them."
            )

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
        check_cautious_decay(self._rules, self._options)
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
        self._specs(info, rule)

    def _bind(self, recheck: bool = False) -> ParamTable:
        """The current table, with state for all of it. `recheck` looks for edits to the state."""
        table = previous = self._table
        if table is None or not table.matches(self.param_groups):
            table = self._new_table()
        elif not recheck:
            return table
        held = vars(self)["state"]
        # A parameter that was swapped in inherits the state of the one that it replaced.
        staying = {id(info.param) for info in table.params}
        gone = [p for p in previous.params if id(p.param) not in staying] if previous else []
        by_name = {info.name: held.get(info.param) for info in gone}
        rules = list(map(self._rules.of, self.param_groups))
        bound = {
            p.param: self._carry_over(p, rules[p.group], held.get(p.param) or by_name.get(p.name))
            for p in table.params
        }
        held.clear()
        held.update(bound)
        self._table, self._is_bound = table, True
        stochastic = self._options.precision == "stochastic"
        self._noise = {
            info.name: state.noise(info, self._options.seed)
            for info in table.params
            if stochastic and info.param.dtype == torch.bfloat16
        }
        return table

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

    def _specs(self, info: ParamInfo, rule: Rule) -> dict[str, TensorSpec]:
        view, precision = self._view(info.name), self._options.precision
        specs = state.tensor_specs(rule, info.shape, info.param.dtype, view, precision)
        return state.flat_specs(specs, rule, tuple(info.param.shape)) if info.is_flat else specs

    def _state_bytes(self, precision: str) -> dict[Tensor, int]:
        """What each parameter's state would take in all, found without allocating it."""
        sizes = {}
        for group in self.param_groups:
            rule = self._rules.of(group)
            for name, param in zip(group["param_names"], group["params"], strict=True):
                shape, view = tuple(param.shape), self._view(name)
                specs = state.tensor_specs(rule, shape, param.dtype, view, precision).values()
                sizes[param] = sum(math.prod(spec.shape) * spec.dtype.itemsize for spec in specs)
        return sizes

    def add_param_group(self, param_group: Group) -> None:
        """Adds parameters. Those of the model are planned like the rest.

        Args:
            param_group: `params`, and any settings that shall overrule the plan's.
        """
        # torch's own method walks all earlier groups at each call.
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
        self._added |= new
        self._is_bound = False

    def _check_group(self, group: Group, new: set[int]) -> None:
        for key in checkpoint.TORCH_VARIANTS:
            if group.get(key) and key not in self.defaults:
                raise ValueError(f"No built-in rule has {key}=True. Use torch's optimizer for it.")
        takes_matrices = isinstance(self._rules.of({**self.defaults, **group}), MatrixRule)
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

    def state_dict(self) -> dict[str, Any]:
        """Plain data, in the format of docs/checkpoints.md. It involves no other rank."""
        is_allocated = self._is_allocated()
        table = self._bind(recheck=True) if is_allocated else self._new_table()

        def finish(_: Optimizer, packed: dict[str, Any]) -> dict[str, Any]:
            if not is_allocated:
                packed["state"] = dict(enumerate(self._blank_state(table)))
            return checkpoint.finish(packed, self._snapshot(table))

        # As a hook, so that the users' own hooks see the finished checkpoint.
        with self.register_state_dict_post_hook(finish, prepend=True):
            self._is_packing = not is_allocated
            try:
                return super().state_dict()
            finally:
                self._is_packing = False

    def _is_allocated(self) -> bool:
        return self._table is not None or bool(vars(self)["state"])

    def _blank_state(self, table: ParamTable) -> Iterator[State]:
        rules, meta = list(map(self._rules.of, self.param_groups)), torch.device("meta")
        for info in table.params:
            blanks: State = {}
            specs = self._specs(info, rules[info.group])
            for name in ("step", *specs) if self._needs_state(info) else ():
                whole = state.zeros(info, specs.get(name), meta)
                find = functools.partial(self._find_state, info.param, name)
                blanks[name] = like(BlankTensor(local(whole), info.device, find), whole)
            yield blanks

    def _find_state(self, param: Tensor, name: str, allocate: bool) -> Tensor | None:
        held = self.state if allocate and not self._is_allocated() else vars(self)["state"]
        return local(held[param][name]) if name in held.get(param, ()) else None

    def _needs_state(self, info: ParamInfo) -> bool:
        """`model.parameters()` may hold a frozen backbone; a plan holds only what is to train."""
        return self._planner is not None or not state.is_frozen(info.param)

    def _snapshot(self, table: ParamTable) -> checkpoint.Live:
        return checkpoint.Live(
            self._rules,
            self._options,
            self._guard.settled().skipped,
            self.param_groups,
            table.params,
            self._specs,
            self._watch.model,
            self._describe_views(),
            self._wrapping.fsdp1,
        )

    def _describe_views(self) -> dict[str, str]:
        """By parameter, how it is read as matrices. A checkpoint cannot change that."""
        return {
            name: f"out_dim={view.out_dim} stacked={view.stacked} splits={list(view.splits)}"
            for name, view in self._views.items()
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Resumes.

        Args:
            state_dict: What `state_dict()` returned, here or on torch's AdamW or Adam.

        Raises:
            CheckpointError: The checkpoint does not fit. Nothing has changed.
        """
        pre_hooks, post_hooks = load_hooks(self)
        for hook in pre_hooks:
            state_dict = hook(self, dict(state_dict)) or state_dict
        table = self._bind() if self._is_allocated() else self._new_table()
        resumed = checkpoint.resume(state_dict, self._snapshot(table))
        write_settings(self.param_groups, resumed.groups)
        if resumed.added:
            self._rules.main.config = dataclasses.replace(self._rules.main.config, **resumed.added)
        self._options, self._guard.skipped = resumed.options, resumed.skipped_steps
        self._guard.resumed_at = resumed.step
        tensors = (value for source in resumed.state.values() for value in source.values())
        if self._is_allocated() or not all(map(is_blank, tensors)):
            self._load_state(table, resumed.state)
        for hook in post_hooks:
            hook(self)

    def _load_state(self, table: ParamTable, sources: dict[str, State]) -> None:
        """Each parameter's old state goes before its new one comes, so memory never grows.

        Nothing is overwritten, since an earlier `state_dict()` may still hold it.
        """
        held, rules = vars(self)["state"], list(map(self._rules.of, self.param_groups))
        for info in table.params:
            if (source := sources.get(info.name)) is None:
                continue
            specs = self._specs(info, rules[info.group])
            kept = state.already_loaded(held.pop(info.param, {}), source)
            held[info.param] = state.make_state(info, specs, source, kept) if source else {}
        self._table = table
        self._bind(recheck=True)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), **{name: vars(self)[name] for name in _COPIED}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._forget_bindings()
        super().__setstate__(state if "_rules" in state else _upgraded(self._rule, state))
        self.defaults.pop("differentiable")  # torch adds it, and it would become a group key.
        self._added = {id(param) for group in self.param_groups for param in group["params"]}


def _upgraded(rule: type[Rule], state: dict[str, Any]) -> dict[str, Any]:
    """The first release pickled an optimizer's keys where we have its config."""
    cls = OPTIMIZERS.classes[rule.name]
    keys = {key: state[f"_{key}"] for key in cls._build_keys if f"_{key}" in state}
    keys |= {key: value for key, value in state["defaults"].items() if key != "lr"}
    config = cls(learning_rate=float(state["defaults"]["lr"]), **keys)
    return {"_views": {}, **state, "_rules": GroupRules(rule, config)}


def check_cautious_decay(rules: GroupRules, options: Options) -> None:
    rule = rules.fallback if rules.fallback and rules.main.decoupled_decay else rules.main
    if options.cautious_weight_decay and not rule.decoupled_decay:
        raise ConfigError(
            f"it is a form of decoupled decay, which {rule.name} does not have",
            fix="Remove it, or use a rule such as adamw, muon or lion.",
            key="optimizer.cautious_weight_decay",
            value=True,
        )
