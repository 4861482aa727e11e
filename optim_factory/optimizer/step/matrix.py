"""Runs a matrix rule's step on one device: batches of equal shape, and the exchange around them."""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.profiler import record_function

from optim_factory.config import MatrixKeys
from optim_factory.distributed import boxes
from optim_factory.distributed.blocks import Block
from optim_factory.distributed.exchange import Bucket, Route, routes
from optim_factory.distributed.owners import Matrices, Round, plan_exchange
from optim_factory.distributed.rank_group import RankGroup
from optim_factory.optimizer.params.param import ParamInfo
from optim_factory.optimizer.params.storage import in_turn
from optim_factory.optimizer.params.table import ParamTable
from optim_factory.optimizer.state.specs import State, TensorSpec
from optim_factory.optimizer.step.jobs import Jobs, Stepper
from optim_factory.optimizer.step.matrix_batches import (
    Batcher,
    GroupKeys,
    Kind,
    Parts,
    Return,
    RoundPlan,
    Tile,
)
from optim_factory.optimizer.step.matrix_state import MatrixState, SmallTensor
from optim_factory.optimizer.step.stats import Meter
from optim_factory.plan import MatrixView
from optim_factory.rules.base import MatrixRule, fused_kernel
from optim_kernels.backends.portable.backend import Backend
from optim_kernels.newton_schulz.iteration import NewtonSchulz, direction_dtype
from optim_kernels.ops.lists import pick
from optim_kernels.ops.operands import StepDecision
from optim_kernels.ops.shards import MatrixJobs, Shards
from optim_kernels.ops.updates import Update


class MatrixParam(NamedTuple):
    info: ParamInfo
    rule: MatrixRule
    view: MatrixView
    specs: Mapping[str, TensorSpec]


class _Plan(NamedTuple):
    wanted: list[tuple[GroupKeys, Sequence[int]]]
    """What it was made for: each group's settings, and its parameters that have a gradient."""
    names: frozenset[str]
    in_place: list[tuple[Kind, Parts]]
    rounds: list[RoundPlan]


def recipe_of(config: MatrixKeys) -> NewtonSchulz:
    dtype = None if config.ns_dtype == "auto" else getattr(torch, config.ns_dtype)
    return NewtonSchulz.of(config.ns_steps, config.ns_coefficients, config.ns_backend, dtype)


class MatrixStep:
    """Holds what is the same at every step: who owns which block, and what travels."""

    def __init__(
        self, params: Sequence[MatrixParam], table: ParamTable, device: torch.device
    ) -> None:
        self._backend, self._device, self._ranks = table.backend(device), device, table.ranks
        self._params = table.params
        self._held = {p.info.name: _tiles(p.info, table.ranks) for p in params}
        matrices = {
            info.name: Matrices(
                info.shape, view, recipe_of(rule.config), info.layout, bool(fused_kernel(rule))
            )
            for info, rule, view, _ in params
        }
        exchange = plan_exchange(matrices, self._backend)
        self._local = list(exchange.private)
        self._rounds: list[tuple[Round, Route, list[Route]]] = []
        if ranks := table.ranks:
            self._local += [task.block for task in exchange.resident if task.owner == ranks.rank]
            self._rounds = [(r, *routes(r, ranks, exchange.cap)) for r in exchange.rounds]
        moving = {task.block.name for round in exchange.rounds for task in round.tasks}
        self._small = [
            SmallTensor(info, name, dims, info.name in moving or _is_cut(info, dims))
            for info, _, _, specs in params
            for name, spec in specs.items()
            if (dims := spec.reduced) is not None
        ]
        self._plan: _Plan | None = None

    def run(
        self,
        jobs: Mapping[Stepper, Jobs],
        state: Mapping[Tensor, State],
        decision: StepDecision,
        aliased: frozenset[str],
        meter: Meter,
    ) -> None:
        """`jobs` are those of the matrix rule's groups on this device."""
        plan = self._plan_for([(_keys(stepper), own.places) for stepper, own in jobs.items()])
        updates: list[Update] = []
        for stepper, own in jobs.items():
            if stepper.update.fused:
                updates += [stepper.update] * len(own.places)
            else:
                updates += (stepper.update_for(self._params[place].shape) for place in own.places)
        shards = Shards.joined([own.shards for own in jobs.values()])
        rules = {s.index: s.rule for s in jobs if isinstance(s.rule, MatrixRule)}
        small = MatrixState(self._small, state, self._ranks)
        work = _Work(self._backend, shards, updates, rules, small, decision, aliased, meter)
        self._exchange(plan, work)
        small.store(plan.names, decision)

    def _plan_for(self, wanted: list[tuple[GroupKeys, Sequence[int]]]) -> _Plan:
        if self._plan is None or self._plan.wanted != wanted:
            named = ((self._params[p].name, keys) for keys, places in wanted for p in places)
            asked = {name: (row, keys) for row, (name, keys) in enumerate(named)}
            batcher = Batcher(asked, self._held, self._backend)
            rounds = [batcher.round(*each) for each in self._rounds]
            self._plan = _Plan(wanted, frozenset(asked), batcher.in_place(self._local), rounds)
        return self._plan

    def _exchange(self, plan: _Plan, work: _Work) -> None:
        """While a round is transformed, the next is on its way in, and the last on its way out."""
        gathers = (work.gather(self._bucket(each.route), each) for each in plan.rounds)
        arriving = next(gathers, None)
        work.step_in_place(plan.in_place)
        returning: deque[tuple[Bucket, Return]] = deque()
        for round in plan.rounds:
            assert arriving
            arrived, arriving = arriving, next(gathers, None)
            results = work.transform(arrived, round)
            del arrived
            for back in round.returns:
                returning.append((work.scatter(self._bucket(back.route), back, results), back))
                if len(returning) > 1:
                    work.descend(*returning.popleft())
            del results
        while returning:
            work.descend(*returning.popleft())

    def _bucket(self, route: Route) -> Bucket:
        assert self._ranks
        return Bucket(route, self._ranks, self._device)


class _Work(NamedTuple):
    """The stages of one step."""

    backend: Backend
    shards: Shards
    updates: Sequence[Update]
    rules: Mapping[int, MatrixRule]
    small: MatrixState
    decision: StepDecision
    aliased: frozenset[str]
    meter: Meter

    @record_function("optim_factory.muon")
    def step_in_place(self, batches: Sequence[tuple[Kind, Parts]]) -> None:
        """The whole update of blocks that lie on this rank alone."""
        for kind, parts in batches:
            rows, cols, recipe, own_transform, _ = kind
            for run, jobs in self._in_turn(parts):
                if own_transform is None:
                    self.backend.muon(jobs, rows, cols, recipe, self.decision)
                    continue
                transform = functools.partial(self._transformed, kind, pick(parts.blocks, run))
                dtype = direction_dtype(recipe)
                self.backend.matrix_update(jobs, rows, cols, dtype, transform, self.decision)

    @record_function("optim_factory.gather")
    def gather(self, bucket: Bucket, round: RoundPlan) -> Bucket:
        """Advance the state of all that this rank holds, and send the owners their parts."""
        unsent = [None] * len(round.kept.rows)
        for parts, outs in ((round.sent, round.outs.on(bucket.outgoing)), (round.kept, unsent)):
            if outs:
                jobs = parts.jobs(self.shards, self.updates)
                self.backend.muon_direction(jobs, outs, self.decision)
        return bucket.start()

    @record_function("optim_factory.muon")
    def transform(self, bucket: Bucket, round: RoundPlan) -> list[Tensor]:
        arrived, results = bucket.incoming(), []
        for kind, blocks, shape, copies in round.batches:
            x = arrived.new_empty(shape)
            copies.unpack(arrived, x)
            results.append(self._transformed(kind, blocks, x).contiguous())
        return results

    @record_function("optim_factory.scatter")
    def scatter(self, bucket: Bucket, back: Return, results: Sequence[Tensor]) -> Bucket:
        for copies, result in zip(back.copies, results, strict=True):
            copies.pack(bucket.outgoing, result)
        return bucket.start()

    @record_function("optim_factory.descend")
    def descend(self, bucket: Bucket, back: Return) -> None:
        updates = back.updates.on(bucket.incoming())
        for run, jobs in self._in_turn(back.parts):
            self.backend.muon_descend(jobs, pick(updates, run), self.decision)

    def _in_turn(self, parts: Parts) -> Iterator[tuple[Sequence[int], MatrixJobs]]:
        """Runs of jobs whose weights may move at once. The meter watches each as it does."""
        jobs = parts.jobs(self.shards, self.updates)
        for run in in_turn(range(len(jobs)), self.aliased, lambda i: parts.blocks[i].name):
            some = jobs.select(run)
            with self.meter.watching(some.shards):
                yield run, some

    def _transformed(self, kind: Kind, blocks: Sequence[Block], x: Tensor) -> Tensor:
        if kind.own_transform is None:
            return self.backend.orthogonalize(x, kind.recipe)

        def orthogonalize(matrices: Tensor) -> Tensor:
            copy = matrices.new_empty(matrices.shape, dtype=x.dtype).copy_(matrices)
            return self.backend.orthogonalize(copy, kind.recipe).to(x.dtype)

        rule, given = self.rules[kind.own_transform], x.mT if kind.inputs_first else x
        with self.small.batched(blocks, x.dtype) as state:
            result = rule.transform(given, state, orthogonalize)
        if result.shape != given.shape:
            raise ValueError(
                f"The transform of {rule.name} turned the shape {tuple(given.shape)} into "
                f"{tuple(result.shape)}. It must keep it."
            )
        return result.mT if kind.inputs_first else result


def _keys(stepper: Stepper) -> GroupKeys:
    config, own_transform = stepper.rule.config, None if stepper.update.fused else stepper.index
    return GroupKeys(
        recipe_of(config), config.update_scale, config.matched_adamw_rms, own_transform
    )


def _tiles(info: ParamInfo, ranks: RankGroup | None) -> list[Tile]:
    if not (info.is_flat and info.layout and ranks):
        return [Tile(info.box, None)]
    whole, ((first, _),) = boxes.whole(info.shape), info.box
    held = info.layout.tiles[ranks.rank]
    return [Tile(box, boxes.first_index(box, whole) - first) for box in held]


def _is_cut(info: ParamInfo, dims: tuple[int, ...]) -> bool:
    return info.layout is not None and not info.layout.cut_dims.isdisjoint(dims)
