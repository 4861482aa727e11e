"""One parameter group's part in a step: its rule, its settings, and the tensors to update."""

from __future__ import annotations

import functools
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, groupby
from operator import attrgetter, itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from optim_factory._compat import all_local, local
from optim_factory.optimizer.options import Options
from optim_factory.optimizer.params.param import NARROW, ParamInfo
from optim_factory.optimizer.params.table import Group, ParamTable, real
from optim_factory.optimizer.run import RuleRun
from optim_factory.optimizer.state.int8 import scales_of
from optim_factory.optimizer.state.specs import State, average_decay, declared_state
from optim_factory.optimizer.state.store import StateStore
from optim_factory.rules.base import Axes, ParamView, Rule, fused_kernel, keep_assignments
from optim_kernels.backends.addresses import check_shard, invalid_steps
from optim_kernels.backends.metadata import read
from optim_kernels.backends.portable.backend import Backend
from optim_kernels.ops.columns import ABSENT, USABLE, Described
from optim_kernels.ops.lists import pick, where_none, without
from optim_kernels.ops.operands import ParamShard, StepDecision
from optim_kernels.ops.precision import Fp32View
from optim_kernels.ops.shards import Shards, Tensors, moments_by_place, transposed
from optim_kernels.ops.updates import Adafactor, Scalar, Update

Shape = tuple[int, ...]

_OPTIONAL = USABLE | {ABSENT}


class StateNames(NamedTuple):
    moments: tuple[str, ...]
    """The state that is shaped like the parameter, in the order in which kernels take it."""
    reduced: dict[str, Axes]
    """The state that is kept by row, by column or as a scalar, with the axes that each keeps."""


@dataclass(eq=False)
class GroupStep:
    """The parameters of one group that lie on one device and have a gradient.

    Attributes:
        index: The group's position in `param_groups`.
        state_names: The names of the state of a parameter with the given shape.
        members: The table positions of its parameters, including those that lack a gradient.
        indices: The positions of those that have a gradient.
        shards: This rank's part of each parameter, with its gradient and its state.
        decision: The factor on the gradients and the skip flag. `decide` sets it.
    """

    index: int
    device: torch.device
    backend: Backend
    rule: Rule
    update: Update
    state_names: Callable[[Shape], StateNames]
    maximizes: bool
    members: Sequence[int]
    indices: Sequence[int]
    shards: Shards
    decision: StepDecision = StepDecision()  # noqa: RUF009

    def decide(self, decision: StepDecision) -> None:
        """Moves the clipper's decision to this device. `maximize` negates the gradients' factor."""
        scale, skip = (None if scalar is None else scalar.to(self.device) for scalar in decision)
        if self.maximizes:
            minus = torch.full((), -1.0, dtype=torch.float32, device=self.device)
            scale = minus if scale is None else -scale
        self.decision = StepDecision(scale, skip)

    def cut_by(self, decisions: Sequence[StepDecision]) -> Iterator[GroupStep]:
        """One step for each run of parameters that share a decision. The table has one for each."""
        first = place = 0
        for _, run in groupby(self.members, lambda index: id(decisions[index])):
            members = list(run)
            first, place = place, bisect_right(self.indices, members[-1])
            indices, shards = self.indices[first:place], self.shards.select(range(first, place))
            step = replace(self, members=members, indices=indices, shards=shards)
            step.decide(decisions[members[0]])
            yield step

    def without_empty(self, table: ParamTable) -> GroupStep:
        """Leaves out the parameters of which this rank holds no element."""
        if not table.empty or table.empty.isdisjoint(self.indices):
            return self
        kept = [i for i, index in enumerate(self.indices) if index not in table.empty]
        return replace(self, indices=pick(self.indices, kept), shards=self.shards.select(kept))

    def shard_updates(self, table: ParamTable) -> list[Update]:
        """The `Update` of each shard. A rule that is not fused sees its whole parameter's shape."""
        if self.update.fused:
            return [self.update] * len(self.indices)

        def direction(shape: Shape, view: Fp32View) -> Tensor:
            view.hide_skip()
            return _direction(self.rule, self.state_names, self.update.lr, shape, view)

        @functools.cache
        def update_for(shape: Shape) -> Update:
            return self.update._replace(direction=functools.partial(direction, shape))

        return [update_for(table.params[index].shape) for index in self.indices]


def group_steps(
    table: ParamTable,
    groups: Sequence[Group],
    rules: Sequence[Rule],
    grads: Sequence[Any],
    store: StateStore,
    run: RuleRun,
) -> list[GroupStep]:
    """Collects and checks the tensors of every group. Missing state raises a KeyError."""
    weights, states, absent = table.weights(), table.states(store.held), where_none(grads)
    noises = store.noises and pick(store.noises, table.positions)
    has_masters, found = not table.dtypes.isdisjoint(NARROW), []
    for (index, device), members in _by_state(table, rules):
        rule, group, indices = rules[index], groups[index], without(members, absent)
        update = make_update(rule, group, device, run.options, run.ramped_decay(group))
        state_names, own = _state_names(rule, run.options), pick(states, indices)
        reduced: Iterable[str] = ()
        if update.fused:
            moments, reduced = state_names(table.params[members[0]].shape)
            names = [moments] * len(indices)
        else:
            shapes = list(map(attrgetter("shape"), pick(table.params, indices)))
            known = {shape: state_names(shape) for shape in set(shapes)}
            names = list(map(attrgetter("moments"), map(known.__getitem__, shapes)))
        shards = Shards(
            pick(weights, indices),
            pick(grads, indices),
            list(map(itemgetter("step"), own)),
            _moments(own, names),
            [s.get("remainder", s.get("master")) for s in own] if has_masters else None,
            pick(noises, indices) if noises else None,
            transposed(map(scales_of, own, names)) if store.has_int8 else (),
            tuple(list(map(itemgetter(name), own)) for name in reduced),
        )
        shards = _local_and_real(shards, table)
        shards, suspects = _screened(shards, device)
        has_reduced = not update.fused and any(each.reduced for each in known.values())
        for i in range(len(indices)) if has_reduced else suspects:
            info = table.params[indices[i]]
            _check(info, shards[i], own[i], state_names(info.shape).reduced)
        maximizes = bool(group.get("maximize")) and not hasattr(rule.config, "maximize")
        backend = table.backend(device)
        found.append(
            GroupStep(
                index,
                device,
                backend,
                rule,
                update,
                state_names,
                maximizes,
                members,
                indices,
                shards,
            )
        )
    return found


def _by_state(
    table: ParamTable, rules: Sequence[Rule]
) -> Iterator[tuple[tuple[int, torch.device], Sequence[int]]]:
    """`table.by_group`, cut so that all parameters of one fused kernel have the same state."""
    for key, members in table.by_group.items():
        if isinstance(fused_kernel(rules[key[0]]), Adafactor):
            matrices = [index for index in members if len(table.params[index].shape) > 1]
            yield from ((key, each) for each in (matrices, without(members, matrices)) if each)
        else:
            yield key, members


def make_update(
    rule: Rule,
    group: Group,
    device: torch.device,
    options: Options,
    ramped_decay: float | None = None,
) -> Update:
    """A group's rule and settings, as the kernels take them."""
    fused, lr = fused_kernel(rule), group["lr"]
    # Reading a learning rate that is on an accelerator would wait for that device.
    stays_tensor = isinstance(lr, Tensor) and "cpu" not in (lr.device.type, device.type)
    lr = lr.to(device, torch.float32).reshape(()) if stays_tensor else float(lr)
    return Update(
        type(fused).__name__.lower() if fused else rule.name,
        functools.partial(_direction, rule, _state_names(rule, options), lr, None),
        lr,
        group.get("weight_decay", 0.0) if rule.decoupled_decay else 0.0,
        options.cautious_weight_decay,
        average_decay(rule, options, ramped_decay),
        fused,
        options.weight_average is None or options.weight_average.warmup,
    )


def _moments(states: Sequence[State], names: Sequence[tuple[str, ...]]) -> tuple[Tensors, ...]:
    """One list for each moment. It is fast where all parameters have the same moments."""
    if names and names.count(names[0]) == len(names):
        return tuple(list(map(itemgetter(name), states)) for name in names[0])
    return moments_by_place(map(pick, states, names))  # type: ignore[arg-type]


def _state_names(rule: Rule, options: Options) -> Callable[[Shape], StateNames]:
    known: dict[Shape, StateNames] = {}

    def state_names(shape: Shape) -> StateNames:
        if shape not in known:
            specs = declared_state(rule, shape, options)
            known[shape] = StateNames(
                tuple(name for name, spec in specs.items() if spec.axes is None),
                {name: spec.axes for name, spec in specs.items() if spec.axes is not None},
            )
        return known[shape]

    return state_names


def _direction(
    rule: Rule,
    state_names: Callable[[Shape], StateNames],
    lr: Scalar,
    shape: Shape | None,
    view: Fp32View,
) -> Tensor:
    shape = tuple(view.grad.shape) if shape is None else shape
    state = dict(zip(state_names(shape).moments, view.moments, strict=False))
    p = ParamView(view, state, shape, lr, {})
    return keep_assignments(p, rule.direction(p))


def _local_and_real(shards: Shards, table: ParamTable) -> Shards:
    """Unwraps DTensor state, and views complex tensors as pairs of real numbers."""
    if table.has_dtensors:
        shards = shards.with_state(all_local)
    if table.has_complex:
        moments = tuple(
            [real(m) if isinstance(m, Tensor) else m for m in each] for each in shards.moments
        )
        shards = replace(shards, weights=list(map(real, shards.weights)), moments=moments)
    return shards


def _screened(shards: Shards, device: torch.device) -> tuple[Shards, list[int]]:
    """The shards with their metadata, and the indices of the unusual ones, which need `_check`.

    The metadata is read in C and the kernels reuse it, so an ordinary tensor costs nothing here.
    """

    def described(tensors: list[Any]) -> list[Any]:
        return Described(tensors, device, read(tensors, device))

    shards = replace(shards.with_state(described), grads=described(shards.grads))
    weights = read(shards.weights, device)
    required: list[Sequence[Tensor | None]] = [shards.grads, *shards.moments]
    suspects = chain(
        invalid_steps(read(shards.steps, device)),
        *(read(each, device).misfits(weights, USABLE) for each in required),
        read(shards.masters, device).misfits(weights, _OPTIONAL) if shards.masters else (),
        *(read(each, device).outside(_OPTIONAL) for each in shards.scales),
        *(read(each, device).outside(USABLE) for each in shards.reduced),
    )
    return shards, sorted(set(suspects))


def _check(info: ParamInfo, shard: ParamShard, state: State, reduced: Iterable[str]) -> None:
    """Refuses a parameter's tensors if a kernel would fail on them, after moving other weights."""
    others = [state[name] for name in reduced]
    if not all(isinstance(each, Tensor) for each in (shard.step, *shard.outputs, *others)):
        raise ValueError(
            f"An entry of the optimizer's state is None, or not a tensor, for {info.name!r}. "
            "Nothing was changed. To reset the entry, delete it."
        )
    others = list(map(local, others))
    for tensors, device in ((shard.outputs[1:], info.state_device), (others, info.device)):
        if strays := {each.device for each in tensors} - {device}:
            raise ValueError(
                f"{info.name!r} is on {info.device}, and some of its state is on {strays.pop()}. "
                f"Nothing was changed. Move that state back to {device} before step()."
            )
    check_shard(shard._replace(reduced=tuple(others)), repr(info.name))
