"""What one step needs to know of a group, and of each parameter in it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from optim_factory._compat import all_local, local
from optim_factory.optimizer.options import Options
from optim_factory.optimizer.params.param import NARROW, ParamInfo
from optim_factory.optimizer.params.storage import check_state, in_turn
from optim_factory.optimizer.params.table import Group, ParamTable, real
from optim_factory.optimizer.state.int8 import scales_of
from optim_factory.optimizer.state.specs import State, average_decay, declared_state
from optim_factory.optimizer.step.stats import Meter
from optim_factory.rules.base import Axes, ParamView, Rule, fused_kernel
from optim_kernels.backends.metadata import read
from optim_kernels.ops.columns import ABSENT, USABLE, Described
from optim_kernels.ops.lists import pick
from optim_kernels.ops.operands import Noise, ParamShard, StepDecision
from optim_kernels.ops.precision import Fp32View
from optim_kernels.ops.shards import Shards, moments_by_place, transposed
from optim_kernels.ops.updates import Scalar, Update

_READABLE = USABLE | {ABSENT}

Job = tuple[ParamInfo, ParamShard]


class Jobs(NamedTuple):
    """The parameters of one group and device that have a gradient."""

    places: Sequence[int]
    """Their indices in the table."""
    shards: Shards

    def each(self, table: ParamTable) -> list[Job]:
        return list(zip(pick(table.params, self.places), self.shards, strict=True))

    def with_elements(self, table: ParamTable) -> Jobs:
        """Less those of which this rank holds nothing."""
        if not table.empty or table.empty.isdisjoint(self.places):
            return self
        kept = [index for index, place in enumerate(self.places) if place not in table.empty]
        return Jobs(pick(self.places, kept), self.shards.select(kept))

    def in_turn(
        self, table: ParamTable, aliased: frozenset[str], meter: Meter
    ) -> Iterator[Sequence[int]]:
        """Consecutive runs of shards whose weights may move at once."""
        indices = range(len(self.places))
        for run in in_turn(indices, aliased, lambda index: table.params[self.places[index]].name):
            limit = table.backend(table.params[self.places[0]].device).batch_bytes
            yield from meter.runs(run, self.shards, limit)


class Operands(NamedTuple):
    """What a step reads of every parameter in the table."""

    table: ParamTable
    weights: Sequence[Tensor]
    grads: Sequence[Any]
    states: Sequence[State]
    noises: Sequence[Noise | None] | None
    has_codes: bool

    def jobs(self, stepper: Stepper, places: Sequence[int]) -> Jobs:
        """Raises a KeyError where some state is missing."""
        table, states = self.table, pick(self.states, places)
        if stepper.update.fused:  # Its state is the same for every shape.
            names = [stepper.state_names(()).moments] * len(places)
            moments = tuple(_entries(states, name) for name in names[0]) if places else ()
        else:
            shapes = (table.params[place].shape for place in places)
            names = list(map(_moment_names, states, map(stepper.state_names, shapes)))
            moments = moments_by_place(map(pick, states, names))  # type: ignore[arg-type]
        has_masters = not table.dtypes.isdisjoint(NARROW)
        shards = Shards(
            pick(self.weights, places),
            pick(self.grads, places),
            _entries(states, "step"),
            moments,
            [s.get("remainder", s.get("master")) for s in states] if has_masters else None,
            pick(self.noises, places) if self.noises else None,
            transposed(map(scales_of, states, names)) if self.has_codes else (),
        )
        if table.has_dtensors:
            shards = shards.with_state(all_local)
        if table.has_complex:
            moments = tuple(
                [real(m) if isinstance(m, Tensor) else m for m in each] for each in shards.moments
            )
            shards = replace(shards, weights=list(map(real, shards.weights)), moments=moments)
        return Jobs(places, self._checked(stepper, places, shards))

    def _checked(self, stepper: Stepper, places: Sequence[int], shards: Shards) -> Shards:
        """Refuses state that no kernel could step. The kernels reuse what is read here."""
        suspects: Iterable[int] = range(len(places))
        if stepper.update.fused:
            device, weights = stepper.device, read(shards.weights, stepper.device)
            shards = shards.with_state(lambda each: Described(each, device, read(each, device)))
            shaped = (read(each, device) for each in (*shards.moments, shards.masters) if each)
            others = [read(shards.steps, device), *(read(each, device) for each in shards.scales)]
            suspects = {
                *chain.from_iterable(column.misfits(weights, _READABLE) for column in shaped),
                *chain.from_iterable(column.outside(_READABLE) for column in others),
            }
        for index in suspects:
            info, shard = self.table.params[places[index]], shards[index]
            reduced = stepper.state_names(info.shape).reduced
            check_state(info, shard, [local(self.states[places[index]][name]) for name in reduced])
        return shards


def _entries(states: Sequence[State], name: str) -> list[Any]:
    return list(map(itemgetter(name), states))


def _moment_names(state: State, names: StateNames) -> tuple[str, ...]:
    if missing := names.reduced.keys() - state.keys():
        raise KeyError(*missing)
    return names.moments


class StateNames(NamedTuple):
    moments: tuple[str, ...]
    """The tensors that are shaped like the parameter, in the order that kernels take them."""
    reduced: dict[str, Axes]
    """The others, with the axes that each keeps."""


class Stepper:
    """A group's rule and settings at this step, on one device."""

    def __init__(
        self, rule: Rule, index: int, group: Group, device: torch.device, options: Options
    ) -> None:
        self.rule, self.index, self.device = rule, index, device
        self.state_names = functools.cache(functools.partial(_state_names, rule, options))
        fused, lr = fused_kernel(rule), _rate(group, device)
        self.update = Update(
            type(fused).__name__.lower() if fused else rule.name,
            functools.partial(_direction, rule, self.state_names, lr, None),
            lr,
            group.get("weight_decay", 0.0) if rule.decoupled_decay else 0.0,
            options.cautious_weight_decay,
            average_decay(rule, options),
            fused,
            options.weight_average is None or options.weight_average.warmup,
        )
        self._by_shape: dict[tuple[int, ...], Update] = {}
        self.maximizes = bool(group.get("maximize")) and not hasattr(rule.config, "maximize")

    def decision(self, shared: StepDecision) -> StepDecision:
        """The step's decision, for this group on its device."""
        scale, skip = (None if scalar is None else scalar.to(self.device) for scalar in shared)
        if self.maximizes:
            minus = torch.full((), -1.0, dtype=torch.float32, device=self.device)
            scale = minus if scale is None else -scale
        return StepDecision(scale, skip)

    def update_for(self, shape: tuple[int, ...]) -> Update:
        """`update`, for a rule that may ask for the whole parameter's shape."""
        if shape not in self._by_shape:
            arguments = self.rule, self.state_names, self.update.lr, shape
            direction = functools.partial(_direction, *arguments)
            self._by_shape[shape] = self.update._replace(direction=direction)
        return self._by_shape[shape]


def _state_names(rule: Rule, options: Options, shape: tuple[int, ...]) -> StateNames:
    specs = declared_state(rule, shape, options)
    return StateNames(
        tuple(name for name, spec in specs.items() if spec.axes is None),
        {name: spec.axes for name, spec in specs.items() if spec.axes is not None},
    )


def _direction(
    rule: Rule,
    state_names: Callable[[tuple[int, ...]], StateNames],
    lr: Scalar,
    shape: tuple[int, ...] | None,
    view: Fp32View,
) -> Tensor:
    shape = tuple(view.grad.shape) if shape is None else shape
    state = dict(zip(state_names(shape).moments, view.moments, strict=False))
    direction = rule.direction(p := ParamView(view, state, shape, lr, {}))
    p._keep_assignments()
    return direction


def _rate(group: Group, device: torch.device) -> Scalar:
    """A group's lr: a float wherever reading it is free."""
    lr = group["lr"]
    if isinstance(lr, Tensor) and "cpu" not in (lr.device.type, device.type):
        return lr.to(device, torch.float32).reshape(())
    return float(lr)
