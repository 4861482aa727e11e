"""Owns the state tensors, and keeps them complete for the parameters as they are now."""

from __future__ import annotations

import functools
import weakref
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from optim_factory._compat import is_fsdp1_parameter
from optim_factory.distributed.layouts import is_dtensor
from optim_factory.distributed.wrapping import flattened
from optim_factory.optimizer.params.param import ParamInfo, can_train, check_dtype, is_frozen
from optim_factory.optimizer.params.parameters import Parameters
from optim_factory.optimizer.params.table import Group, ParamTable
from optim_factory.optimizer.run import RuleRun
from optim_factory.optimizer.state import int8, tensors
from optim_factory.optimizer.state.average import AveragedWeights, start_average
from optim_factory.optimizer.state.blank import BlankTensor, blank_like, is_blank, is_zero
from optim_factory.optimizer.state.specs import AVERAGE, Specs, State, param_specs, wants_int8
from optim_factory.rules.base import MatrixRule, Rule
from optim_kernels.ops.operands import Noise

Held = defaultdict[Tensor, Any]


class StateStore:
    """Allocates nothing until the state is read, stepped or loaded.

    Attributes:
        unpickled: What `held` starts as, or a function that makes it when it is first needed.
        is_complete: False once a group is added.
        noises: For each parameter in the table, the noise of its stochastic rounding.
        offloaded_bytes: For each parameter in the table, the size of its state on the host.
    """

    def __init__(self, run: RuleRun, params: Parameters) -> None:
        self._run, self._params = run, params
        self.unpickled: Held | Callable[[], Held] | None = None
        self.average = AveragedWeights()
        self.is_complete = self.has_int8 = False
        self.noises: list[Noise | None] | None = None
        self.offloaded_bytes: list[int] = []
        self._int8: dict[str, bool] = {}
        """By name. Only a step or a load follows a group's new `state_dtype`, never a save."""
        self._state_keys: list[object] = []
        self._snapshots: list[weakref.ref[State]] = []

    @functools.cached_property
    def held(self) -> Held:
        """What `optimizer.state` gives."""
        held = self.unpickled() if callable(self.unpickled) else self.unpickled
        self.unpickled = None
        return defaultdict(dict) if held is None else held

    @property
    def is_allocated(self) -> bool:
        return self._params.table is not None or bool(self.held)

    @property
    def is_fresh(self) -> bool:
        """Whether no parameter has had an update."""
        states = (state for key, state in self.held.items() if isinstance(key, Tensor))
        return all(is_zero(state["step"]) for state in states if "step" in state)

    def snapshot(self, state: State) -> State:
        """A checkpoint's entry for state that is fresh but allocated, as DCP's helpers leave it.

        It shares the memory, so that DCP loads in place, until `part_from_snapshots`.
        """
        self._snapshots.append(weakref.ref(state := OrderedDict(state)))
        return state

    @torch.inference_mode(False)
    def part_from_snapshots(self) -> None:
        """Stops sharing memory with the checkpoints from `snapshot`, so that no step shows in them.

        It does nothing where DCP has loaded a run into them.
        """
        snapshots, self._snapshots = self._snapshots, []
        if not (snapshots and self.is_fresh):
            return
        pins = self._run.options.offload_state
        for state in filter(None, (alive() for alive in snapshots)):
            state.update({n: blank_like(t) for n, t in _tensors(state) if is_zero(t)})
        for state in (state for key, state in self.held.items() if isinstance(key, Tensor)):
            state.update({name: tensors.cloned(tensor, pins) for name, tensor in _tensors(state)})

    def completed(self, groups: Sequence[Group]) -> Held:
        table = self._params.table
        if not (table and self.is_complete and len(self.held) >= len(table.params)):
            self.lay_out(groups)
        return self.held

    def before_step(self, groups: Sequence[Group]) -> ParamTable:
        """The current table, with state for all of it. Nearly always nothing has changed."""
        table = self._params.table
        if self._state_keys != _state_keys(groups):
            self._int8, table = {}, None
        if table is None or not table.matches(groups):
            table = self.lay_out(groups)
        self.average.before_step(self.held)
        if self._snapshots:
            self.part_from_snapshots()
        return table

    def current_table(self, groups: Sequence[Group]) -> ParamTable:
        """With the state laid out for it, unless none is allocated."""
        return self.lay_out(groups) if self.is_allocated else self.new_table(groups)

    def new_table(self, groups: Sequence[Group], run: RuleRun | None = None) -> ParamTable:
        """Refuses parameters that their group's rule cannot step. A load passes its own `run`."""
        run, table = run or self._run, self._params.new_table(groups)
        rules = list(map(run.rules.of, groups))
        for info in table.params:
            check_dtype(info.name, info.param, run.options.precision)
            self._check_layout(run, info, rules[info.group], groups[info.group])
        return table

    def lay_out(self, groups: Sequence[Group]) -> ParamTable:
        """Gives every parameter the state that it needs now, and keeps the values that it has."""
        table = previous = self._params.table
        if table is None or not table.matches(groups):
            table = self.new_table(groups)
        if previous and previous is not table:
            self._follow_swaps(previous, table)
        sizes = []
        for info, specs in self._specs(table, groups):
            self.held[info.param] = self._carried_over(info, specs, self.held.get(info.param) or {})
            sizes.append(tensors.offloaded_bytes(info, specs))
        self.offloaded_bytes = sizes
        self._params.table, self.is_complete, options = table, True, self._run.options
        self.has_int8, self.noises = any(self._int8.values()), None
        if "stochastic" in map(options.precision_of, table.dtypes):
            self.noises = [tensors.noise(info, options.seed) for info in table.params]
        return table

    def blanks(self, table: ParamTable, groups: Sequence[Group]) -> Iterator[State]:
        """Each parameter's state before its first step, in tensors that take no memory."""
        for info, specs in self._specs(table, groups):
            names = ("step", *specs) if self._needs_state(info) else ()
            wholes = {n: tensors.zeros(info, specs.get(n), torch.device("meta")) for n in names}
            yield {
                n: blank_like(t, tensors.device_of(info, specs.get(n))) for n, t in wholes.items()
            }

    def load(
        self,
        table: ParamTable,
        groups: Sequence[Group],
        sources: Mapping[str, State],
        written: Sequence[BlankTensor],
    ) -> None:
        """Each parameter's old state goes before its new state comes, so memory never grows.

        Nothing is overwritten, since an earlier `state_dict()` may still hold it. The blanks that
        DCP has `written` into become the state without a copy.
        """
        tensors_given = (tensor for source in sources.values() for tensor in source.values())
        if not self.is_allocated and all(map(is_blank, tensors_given)):
            return
        adoptable = {b.untyped_storage().data_ptr() for b in written if not b.is_adopted}
        for blank in written:
            blank.is_adopted = True
        self.average.missing, self._int8 = [], {}
        for info, specs in self._specs(table, groups):
            if (source := sources.get(info.name)) is None:
                continue
            kept = tensors.reusable(info, specs, source, self.held.pop(info.param, {}), adoptable)
            self.held[info.param] = tensors.make_state(info, specs, source, kept) if source else {}
            if source and AVERAGE in specs.keys() - source.keys():
                self.average.missing.append(info.param)
        self._params.table = table
        self.lay_out(groups)

    def _specs(
        self, table: ParamTable, groups: Sequence[Group]
    ) -> Iterator[tuple[ParamInfo, Specs]]:
        run, rules = self._run, list(map(self._run.rules.of, groups))
        if not self._int8:
            self._state_keys = _state_keys(groups)
        for info in table.params:
            wanted = wants_int8(groups[info.group], run.options)
            yield (
                info,
                param_specs(run, info, rules[info.group], self._int8.setdefault(info.name, wanted)),
            )

    def _check_layout(self, run: RuleRun, info: ParamInfo, rule: Rule, group: Group) -> None:
        """Raises if the rule or the state's format cannot serve this shape or this sharding."""
        is_matrix_rule, is_int8 = isinstance(rule, MatrixRule), wants_int8(group, run.options)
        is_slice = is_fsdp1_parameter(info.param) and not info.is_flat and run.wrapping.group
        if (is_slice and (is_matrix_rule or rule.passes())) or (
            len(info.shape) == 1 and info.name in self._params.planned_matrices and not is_slice
        ):
            raise flattened(info.name)
        if is_matrix_rule and len(info.shape) < 2:
            raise run.rules.not_a_matrix(info.name)
        if run.wrapping.fsdp1 and is_int8:
            raise int8.flat_refusal("FSDP1")
        specs = param_specs(run, info, rule, is_int8).values()
        if any(spec.is_scales for spec in specs):
            int8.check_layout(info)
        if info.param.is_complex() and not is_frozen(info.param):
            is_elementwise = not (rule.passes() or any(s.reduced is not None for s in specs))
            if is_matrix_rule or not is_elementwise or is_dtensor(info.param) or info.is_flat:
                raise TypeError(
                    f"Parameter {info.name!r} is {info.param.dtype}, which only an elementwise "
                    "rule can step, and only unsharded. Use adamw for it, or store it as pairs of "
                    "real numbers (see torch.view_as_real)."
                )

    def _follow_swaps(self, previous: ParamTable, table: ParamTable) -> None:
        """A parameter that replaces another inherits its state. One that is taken out keeps it."""
        added, before = self._params.given_order, {id(info.param) for info in previous.params}
        staying = {id(info.param) for info in table.params}
        gone = {info.name: info.param for info in previous.params if id(info.param) not in staying}
        for info in table.params:
            is_new = id(info.param) not in before and id(info.param) not in added
            if is_new and (old := gone.get(info.name)) is not None:
                added.pop(id(old), None)
                inherited = self.held.pop(old, {})
                self.held[info.param] = self.held.get(info.param) or inherited

    def _carried_over(self, info: ParamInfo, specs: Specs, old: State) -> State:
        if tensors.fits(old, info, specs):
            return old
        if "step" in old and (old["step"].is_meta or not old["step"]):
            old = {}
        if "step" not in old and not self._needs_state(info):
            return old
        check_dtype(info.name, info.param, self._run.options.precision)
        if any(old[name].shape != spec.shape for name, spec in specs.items() if name in old):
            raise RuntimeError(
                f"Parameter {info.name!r} changed its shape during training. "
                "Build the optimizer after the model is final."
            )
        state = tensors.make_state(info, specs, old)
        if "step" in old and AVERAGE in specs.keys() - old.keys():
            start_average(state[AVERAGE], info.param)
        return state

    def _needs_state(self, info: ParamInfo) -> bool:
        """`model.parameters()` may hold a frozen backbone; a plan holds only what is to train."""
        is_planned = self._run.planner.config is not None
        return not is_frozen(info.param) or (is_planned and can_train(info.param))


def _state_keys(groups: Sequence[Group]) -> list[object]:
    """The groups' keys that decide which state they have."""
    return [(group.get("state_dtype"), group.get("weight_average")) for group in groups]


def _tensors(state: State) -> list[tuple[str, Tensor]]:
    return [(name, value) for name, value in state.items() if isinstance(value, Tensor)]
