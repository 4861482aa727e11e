"""Runs a matrix rule's step on one device: batches of equal shape, and the exchange around them."""

from __future__ import annotations

import functools
import math
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.profiler import record_function

from optim_factory.config import MatrixKeys
from optim_factory.distributed import boxes
from optim_factory.distributed.blocks import Block
from optim_factory.distributed.boxes import Box
from optim_factory.distributed.exchange import Bucket, Route, routes
from optim_factory.distributed.owners import Matrices, Round, plan_exchange
from optim_factory.distributed.rank_group import RankGroup
from optim_factory.engine.jobs import Job, Stepper
from optim_factory.engine.matrix_state import MatrixState, SmallTensor
from optim_factory.engine.param import ParamInfo
from optim_factory.engine.rule import MatrixRule, fused_kernel
from optim_factory.engine.state import State, TensorSpec
from optim_factory.engine.stats import Meter
from optim_factory.engine.storage import in_turn
from optim_factory.engine.table import ParamTable
from optim_factory.plan import MatrixView
from optim_kernels.backend import Backend, direction_dtype
from optim_kernels.newton_schulz import Recipe, make_recipe
from optim_kernels.operands import ParamShard, StepDecision, chunks
from optim_kernels.updates import MatrixJob, Update


class MatrixParam(NamedTuple):
    info: ParamInfo
    rule: MatrixRule
    view: MatrixView
    specs: Mapping[str, TensorSpec]


class _Request(NamedTuple):
    """A parameter that has a gradient. One without keeps its place in the buckets, unused."""

    shard: ParamShard
    update: Update
    rule: MatrixRule
    recipe: Recipe


class _Tile(NamedTuple):
    """A box of a parameter that this rank holds."""

    box: Box
    start: int | None
    """Where it starts in a flat shard. None where it is all of an ordinary one."""


class _Batch(NamedTuple):
    """What matrices have in common that are transformed together."""

    rows: int
    cols: int
    recipe: Recipe
    rule: MatrixRule | None = None
    """None for Muon itself, whose batches may mix groups and orientations."""
    inputs_first: bool = False


def recipe_of(config: MatrixKeys) -> Recipe:
    dtype = None if config.ns_dtype == "auto" else getattr(torch, config.ns_dtype)
    return make_recipe(config.ns_steps, config.ns_coefficients, config.ns_backend, dtype)


class MatrixStep:
    """Holds what is the same at every step: who owns which block, and what travels."""

    def __init__(
        self, params: Sequence[MatrixParam], table: ParamTable, device: torch.device
    ) -> None:
        self._backend, self._device, self._ranks = table.backend(device), device, table.ranks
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

    def run(
        self,
        jobs: Mapping[Stepper, Sequence[Job]],
        state: Mapping[Tensor, State],
        decision: StepDecision,
        aliased: frozenset[str],
        meter: Meter,
    ) -> None:
        requests = {}
        for stepper, own in jobs.items():
            if stepper.device == self._device and isinstance(rule := stepper.rule, MatrixRule):
                recipe = recipe_of(rule.config)
                for info, shard in own:
                    update = stepper.update_for(info.shape)
                    requests[info.name] = _Request(shard, update, rule, recipe)
        small = MatrixState(self._small, state, self._ranks)
        self._exchange(_Work(self._backend, requests, self._held, small, decision, aliased, meter))
        small.store(requests, decision)

    def _exchange(self, work: _Work) -> None:
        """While a round is transformed, the next is on its way in, and the last on its way out."""
        gathers = (work.gather(self._bucket(inbound), each) for each, inbound, _ in self._rounds)
        arriving = next(gathers, None)
        work.step_in_place(self._local)
        returning: deque[Bucket] = deque()
        for _, _, outbound in self._rounds:
            assert arriving
            arrived, arriving = arriving, next(gathers, None)
            updates = work.transform(arrived)
            del arrived
            for route in outbound:
                returning.append(work.scatter(self._bucket(route), updates))
                if len(returning) > 1:
                    work.descend(returning.popleft())
            del updates
        while returning:
            work.descend(returning.popleft())

    def _bucket(self, route: Route) -> Bucket:
        assert self._ranks
        return Bucket(route, self._ranks, self._device)


class _Work(NamedTuple):
    """The stages of one step."""

    backend: Backend
    requests: Mapping[str, _Request]
    held: Mapping[str, Sequence[_Tile]]
    small: MatrixState
    decision: StepDecision
    aliased: frozenset[str]
    meter: Meter

    @record_function("optim_factory.muon")
    def step_in_place(self, blocks: Iterable[Block]) -> None:
        """The whole update of blocks that lie on this rank alone."""
        for batch, alike in self._batches(blocks):
            for run in in_turn(alike, self.aliased, lambda block: block.name):
                jobs = [self._job(block, block.box) for block in run]
                with self.meter.watching(job.shard for job in jobs):
                    self._step_batch(batch, run, jobs)

    def _step_batch(self, batch: _Batch, blocks: list[Block], jobs: list[MatrixJob]) -> None:
        rows, cols, recipe, rule, _ = batch
        if rule is None:
            self.backend.muon(jobs, rows, cols, recipe, self.decision)
            return
        transform, dtype = (
            functools.partial(self._transformed, batch, blocks),
            direction_dtype(recipe),
        )
        self.backend.matrix_update(jobs, rows, cols, dtype, transform, self.decision)

    @record_function("optim_factory.gather")
    def gather(self, bucket: Bucket, round: Round) -> Bucket:
        """Advance the state of all that this rank holds, and send the owners their parts."""
        outs = {
            (t.task.block, t.part.box): t.task.block.as_matrices(out)
            for t, out in bucket.outgoing()
        }
        parts = [
            (block, part)
            for block in (task.block for task in round.tasks)
            if block.name in self.requests
            for tile in self.held[block.name]
            if (part := boxes.overlap(block.box, tile.box))
        ]
        if parts:
            jobs = [self._job(*each) for each in parts]
            self.backend.muon_direction(jobs, list(map(outs.get, parts)), self.decision)
        return bucket.start()

    @record_function("optim_factory.muon")
    def transform(self, bucket: Bucket) -> dict[Block, Tensor]:
        parts = defaultdict(list)
        for transfer, part in bucket.incoming():
            parts[transfer.task.block].append((transfer, part))
        updates: dict[Block, Tensor] = {}
        for batch, blocks in self._batches(parts):
            counts = [block.count for block in blocks]
            x = parts[blocks[0]][0][1].new_empty(sum(counts), batch.rows, batch.cols)
            for block, matrices in zip(blocks, x.split(counts), strict=True):
                for transfer, part in parts[block]:
                    transfer.within(matrices).copy_(part)
            results = self._transformed(batch, blocks, x).contiguous()
            updates.update(zip(blocks, results.split(counts), strict=True))
        return updates

    @record_function("optim_factory.scatter")
    def scatter(self, bucket: Bucket, updates: Mapping[Block, Tensor]) -> Bucket:
        for transfer, out in bucket.outgoing():
            if transfer.task.block in updates:
                out.copy_(transfer.within(updates[transfer.task.block]))
        return bucket.start()

    @record_function("optim_factory.descend")
    def descend(self, bucket: Bucket) -> None:
        arrived = [(t.task.block, t.part.box, update) for t, update in bucket.incoming()]
        arrived = [each for each in arrived if each[0].name in self.requests]
        for run in in_turn(arrived, self.aliased, lambda each: each[0].name):
            jobs = [self._job(block, part) for block, part, _ in run]
            updates = [block.as_matrices(update) for block, _, update in run]
            with self.meter.watching(job.shard for job in jobs):
                self.backend.muon_descend(jobs, updates, self.decision)

    def _transformed(self, batch: _Batch, blocks: Sequence[Block], x: Tensor) -> Tensor:
        if batch.rule is None:
            return self.backend.orthogonalize(x, batch.recipe)

        def orthogonalize(matrices: Tensor) -> Tensor:
            copy = matrices.new_empty(matrices.shape, dtype=x.dtype).copy_(matrices)
            return self.backend.orthogonalize(copy, batch.recipe).to(x.dtype)

        given = x.mT if batch.inputs_first else x
        with self.small.batched(blocks, x.dtype) as state:
            result = batch.rule.transform(given, state, orthogonalize)
        if result.shape != given.shape:
            raise ValueError(
                f"The transform of {batch.rule.name} turned the shape {tuple(given.shape)} into "
                f"{tuple(result.shape)}. It must keep it."
            )
        return result.mT if batch.inputs_first else result

    def _batches(self, blocks: Iterable[Block]) -> Iterator[tuple[_Batch, list[Block]]]:
        alike: dict[_Batch, list[Block]] = defaultdict(list)
        for block in blocks:
            if request := self.requests.get(block.name):
                details = () if request.update.fused else (request.rule, block.inputs_first)
                alike[_Batch(block.rows, block.cols, request.recipe, *details)].append(block)
        for batch, same in alike.items():
            for chunk in chunks(same, lambda block: 4 * block.numel, self.backend.batch_bytes):
                yield batch, chunk

    def _job(self, block: Block, part: Box) -> MatrixJob:
        """The job for a box of a block, which lies in one of this rank's tiles."""
        (shard, update, rule, _), tiles = self.requests[block.name], self.held[block.name]
        held, start = (
            tiles[0] if len(tiles) == 1 else next(t for t in tiles if boxes.overlap(part, t.box))
        )
        if start is not None:
            flat, extents = slice(start, start + boxes.volume(held)), boxes.extents(held)
            shard = shard.view(lambda tensor: tensor[flat].view(extents), start)
        if part != held:
            shard = shard.take(boxes.slices(part, held))
        if block.swapped:
            shard = shard.view(block.as_matrices)
        return MatrixJob(shard, update, _scale(rule.config, block))


def _scale(config: MatrixKeys, block: Block) -> float:
    """s: an update with the RMS of AdamW's, or √max(1, out/in)."""
    if config.update_scale == "match_adamw":
        return config.matched_adamw_rms * math.sqrt(max(block.rows, block.cols))
    ratio = block.cols / block.rows if block.inputs_first else block.rows / block.cols
    return math.sqrt(max(1.0, ratio))


def _tiles(info: ParamInfo, ranks: RankGroup | None) -> list[_Tile]:
    if not (info.is_flat and info.layout and ranks):
        return [_Tile(info.box, None)]
    whole, ((first, _),) = boxes.whole(info.shape), info.box
    held = info.layout.tiles[ranks.rank]
    return [_Tile(box, boxes.first_index(box, whole) - first) for box in held]


def _is_cut(info: ParamInfo, dims: tuple[int, ...]) -> bool:
    return info.layout is not None and not info.layout.cut_dims.isdisjoint(dims)
