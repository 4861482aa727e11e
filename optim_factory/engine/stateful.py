"""torch's Optimizer contract, less the step: groups, state, checkpoints and copies."""

from __future__ import annotations

import dataclasses
import logging
import math
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import ParamsT

from optim_factory._compat import load_hooks
from optim_factory.config import OptimizerConfig
from optim_factory.distributed.wrapping import WHAT_WORKS, Wrapping
from optim_factory.engine import checkpoint, state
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
from optim_kernels.operands import Noise

logger = logging.getLogger("optim_factory")

_OUTPUTS_FIRST = MatrixView()
_COPIED = ("_rules", "_options", "_views", "_wrapping", "_watch", "_guard", "_planner")


class StatefulOptimizer(Optimizer):
    """Keeps complete state for the parameters as they are now, however they have changed."""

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
        self._is_bound = False
        self._ranks_agree = False

    def _attach(
        self, options: Options, wrapping: Wrapping, watch: ModelWatch, planner: Planner
    ) -> None:
        """Take what only the factory knows, and refuse now what the first step would."""
        self._forget_bindings()
        self._options, self._wrapping, self._watch = options, wrapping, watch
        self._planner = planner
        table = self._new_table()
        self._added = {id(info.param) for info in table.params}
        rules = list(map(self._rules.of, self.param_groups))
        for info in table.params:
            self._specs(info, rules[info.group])
        if options.precision == "native" and any(p.param.itemsize == 2 for p in table.params):
            logger.warning(
                "Under `precision: native`, 16-bit weights lose small updates and most weight "
                "decay. `master` and `stochastic` keep them."
            )

    @property
    def state(self) -> defaultdict[Tensor, Any]:
        """Complete whenever anyone looks, and not allocated before.

        DCP takes a real step on an optimizer whose state is empty; yet at construction the
        parameters may still be swapped or on the meta device.
        """
        table = self._table
        if not (table and self._is_bound) or len(vars(self)["state"]) < len(table.params):
            self._bind(recheck=True)
        return vars(self)["state"]  # type: ignore[no-any-return]

    @state.setter
    def state(self, value: defaultdict[Tensor, Any]) -> None:
        vars(self)["state"] = value

    def _new_table(self) -> ParamTable:
        rule, groups = self._rules.main, self.param_groups
        table = ParamTable(groups, self._wrapping, rule._backend, self._table)
        if self._wrapping.fsdp1 and (isinstance(rule, MatrixRule) or rule.passes()):
            raise ValueError(f"{rule.name} cannot use FSDP1's flattened weights. {WHAT_WORKS}")
        check_cautious_decay(rule, self._options)
        for group in groups:
            self._rules.refuse_vectors(group)
        for info in table.params:
            state.check_dtype(info.name, info.param, self._options.precision)
        return table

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
        # `model.parameters()` may hold a frozen backbone; a plan holds only what is meant to train.
        if state.is_frozen(info.param) and "step" not in old and self._planner is None:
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
        return state.tensor_specs(rule, info.shape, info.param.dtype, view, precision)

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
        groups = list(map(self._rules.checked, self._rules.routed(planned)))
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
        self._rules.refuse_vectors(group)
        names = group.get("param_names")
        for place, param in enumerate(group["params"]):
            name = names[place] if names else f"#{len(self._added) + len(new)}"
            state.check_dtype(name, param, self._options.precision)
            if not (param.is_leaf or param.retains_grad):
                raise ValueError(f"can't optimize a non-leaf Tensor, and {name!r} is one.")
            if id(param) in new or (id(param) in self._added and self._holds(param)):
                raise ValueError(f"Parameter {name!r} is in the optimizer twice. Pass it once.")
            new.add(id(param))

    def _holds(self, param: Tensor) -> bool:
        return any(param is other for group in self.param_groups for other in group["params"])

    def state_dict(self) -> dict[str, Any]:
        """Plain data, in the format of docs/checkpoints.md. It involves no other rank."""
        table = self._bind(recheck=True)
        # As a hook, so that the users' own hooks see the finished checkpoint.
        with self.register_state_dict_post_hook(
            lambda _, packed: checkpoint.finish(packed, self._snapshot(table)), prepend=True
        ):
            return super().state_dict()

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
        table = self._bind()
        resumed = checkpoint.resume(state_dict, self._snapshot(table))
        write_settings(self.param_groups, resumed.groups)
        if resumed.added:
            self._rules.main.config = dataclasses.replace(self._rules.main.config, **resumed.added)
        self._options, self._guard.skipped = resumed.options, resumed.skipped_steps
        self._guard.resumed_at = resumed.step
        rules = list(map(self._rules.of, self.param_groups))
        for info in table.params:  # One at a time, so that memory never doubles.
            if (source := resumed.state.get(info.name)) is not None:
                specs = self._specs(info, rules[info.group])
                loaded = state.make_state(info, specs, source) if source else {}
                vars(self)["state"][info.param] = loaded
        self._bind(recheck=True)
        for hook in post_hooks:
            hook(self)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), **{name: vars(self)[name] for name in _COPIED}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._forget_bindings()
        super().__setstate__(state)
        self.defaults.pop("differentiable")  # torch adds it, and it would become a group key.
        self._added = {id(param) for group in self.param_groups for param in group["params"]}


def check_cautious_decay(rule: Rule | type[Rule], options: Options) -> None:
    if options.cautious_weight_decay and not rule.decoupled_decay:
        raise ConfigError(
            f"it is a form of decoupled decay, which {rule.name} does not have",
            fix="Remove it, or use a rule such as adamw, muon or lion.",
            key="optimizer.cautious_weight_decay",
            value=True,
        )
