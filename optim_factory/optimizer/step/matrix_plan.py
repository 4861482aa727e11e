"""Which matrices are updated together, and where each lies in a batch or a bucket.

A plan holds no tensor. It is reused while the same parameters have gradients and their groups have
the same settings.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from optim_factory.distributed import boxes, regions
from optim_factory.distributed.blocks import Block
from optim_factory.distributed.boxes import Box
from optim_factory.distributed.exchange import Packing, Route, Transfer, routes
from optim_factory.distributed.owners import Matrices, Round, plan_exchange
from optim_factory.distributed.rank_group import RankGroup
from optim_factory.distributed.views import Copies, Views
from optim_factory.optimizer.params.param import ParamInfo
from optim_factory.optimizer.params.table import ParamTable
from optim_factory.optimizer.run import RuleRun
from optim_factory.optimizer.state.specs import param_specs
from optim_factory.optimizer.step.group_step import GroupStep
from optim_factory.optimizer.step.matrix_state import ReducedState, StateLayout
from optim_factory.rules.base import MatrixRule, Rule
from optim_factory.rules.muon import Muon
from optim_factory.rules.normuon import NorMuon
from optim_kernels.newton_schulz.iteration import NewtonSchulz
from optim_kernels.ops.lists import batched, pick
from optim_kernels.ops.operands import ParamShard
from optim_kernels.ops.shards import MatrixJobs, Shards
from optim_kernels.ops.updates import Update


class _GroupSettings(NamedTuple):
    """The settings of a group that decide how its matrices are batched and scaled."""

    ns: NewtonSchulz
    update_scale: str
    matched_adamw_rms: float
    transform_group: int | None
    normuon_beta2: float | None

    @classmethod
    def of(cls, step: GroupStep, ns: NewtonSchulz) -> _GroupSettings:
        config, group = step.rule.config, None if step.update.fused else step.index
        beta2 = float(config.normuon_beta2) if type(step.rule) is NorMuon else None
        return cls(ns, config.update_scale, config.matched_adamw_rms, group, beta2)

    def scale(self, block: Block) -> float:
        """The factor on a matrix's update: for AdamW's RMS, √(out/in), or √max(1, out/in)."""
        if self.update_scale == "match_adamw":
            return self.matched_adamw_rms * math.sqrt(max(block.rows, block.cols))
        ratio = block.cols / block.rows if block.inputs_first else block.rows / block.cols
        return math.sqrt(ratio if self.update_scale == "spectral_unclamped" else max(1.0, ratio))


class BatchKey(NamedTuple):
    """What the matrices of one batch have in common."""

    rows: int
    cols: int
    ns: NewtonSchulz
    transform_group: int | None
    """The group whose rule's `transform` runs. None for Muon and NorMuon, which mix groups."""
    normuon_beta2: float | None
    inputs_first: bool


class _Tile(NamedTuple):
    """A box of a parameter that this rank holds. A flat or an interleaved shard has several."""

    box: Box
    frame: Box
    """See `regions.Tile`."""
    flat_start: int | None
    """Where the box starts in a flat shard."""


class LocalBlocks(NamedTuple):
    """This rank's parts of some blocks, with one entry in each list for each part."""

    blocks: list[Block]
    indices: list[int]
    """The position of the parameter in the table."""
    shards: list[int]
    """The position of the parameter among the step's shards."""
    scales: list[float]
    cuts: dict[int, tuple[Box, _Tile]]
    """For each entry that is not a whole shard: its box, and the tile that holds the box."""

    def jobs(self, shards: Shards, updates: Sequence[Update]) -> MatrixJobs:
        own = shards.select(self.shards)
        if self.cuts:
            own = Shards.of([self._cut(entry, shard) for entry, shard in enumerate(own)])
        return MatrixJobs(own, pick(updates, self.shards), self.scales)

    def _cut(self, entry: int, shard: ParamShard) -> ParamShard:
        if entry not in self.cuts:
            return shard
        block, (part, (held, frame, start)) = self.blocks[entry], self.cuts[entry]
        if start is not None:
            flat, extents = slice(start, start + boxes.volume(held)), boxes.extents(held)
            shard = shard.view(lambda tensor: tensor[flat].view(extents), start)
        if part != frame:
            shard = shard.take(boxes.slices(part, frame))
        return shard.view(block.as_matrices) if block.swapped else shard


class OwnedBatch(NamedTuple):
    """Matrices that arrive in parts, and that this rank transforms."""

    key: BatchKey
    blocks: list[Block]
    shape: tuple[int, int, int]
    copies: Copies


class ScatterPlan(NamedTuple):
    """One bucket of updates, from the owners to the ranks that hold the weights."""

    route: Route
    copies: list[Copies]
    """From each of the round's batches into the outgoing buffer."""
    received: LocalBlocks
    updates: Views
    """Where each entry of `received` lies in the incoming buffer."""


class RoundPlan(NamedTuple):
    """One bucket of directions to the owners, and the buckets of updates that come back."""

    route: Route
    sent: LocalBlocks
    directions: Views
    """Where each entry of `sent` lies in the outgoing buffer."""
    unsent: LocalBlocks
    """Their momentum advances here too, but another replica sends their direction."""
    batches: list[OwnedBatch]
    scatters: list[ScatterPlan]


class MatrixPlan(NamedTuple):
    names: frozenset[str]
    """The parameters that have a gradient."""
    in_place: list[tuple[BatchKey, LocalBlocks]]
    rounds: list[RoundPlan]
    reduced_state: StateLayout


class MatrixPlanner:
    """Assigns the owners of one device's matrices, and plans the batches when they change.

    A parameter without a gradient joins no batch, but keeps its place in the buckets.

    With `experts`, a (count, index) pair, it plans only that run of each rank's part of a stack.
    """

    def __init__(
        self,
        run: RuleRun,
        table: ParamTable,
        rules: Sequence[Rule],
        device: torch.device,
        experts: tuple[int, int] | None = None,
    ) -> None:
        self._run, self._params, self._backend = run, table.params, table.backend(device)
        self._ranks, self._auto = table.ranks, run.progress.newton_schulz
        self._backends = list(map(table.backend, table.devices))
        self._matrices = [
            (_run_of_experts(info, *experts) if experts else info, rule)
            for info in table.params
            if info.device == device and isinstance(rule := rules[info.group], MatrixRule)
        ]
        self._tiles = {info.name: _tiles(info, table.ranks) for info, _ in self._matrices}
        self._ns: dict[int, NewtonSchulz] = {}
        """By group, the settings for which the owners were assigned."""
        self._stepped: dict[str, tuple[int, int, _GroupSettings]] = {}
        """By name: the position in the table, that among the step's shards, and the settings."""
        self._last: tuple[object, MatrixPlan] | None = None

    def plan(self, steps: Sequence[GroupStep]) -> MatrixPlan:
        """Raises for Newton-Schulz settings that are not valid."""
        self._auto.settle(self._backends)
        configs = {step.index: step.rule.config for step in steps}
        ns = {group: self._auto.resolve(each, self._backend) for group, each in configs.items()}
        if (
            ns != self._ns
        ):  # They decide a matrix's cost, and the dtype in which its update returns.
            self._assign_owners(ns)
        wanted = [(_GroupSettings.of(step, ns[step.index]), step.indices) for step in steps]
        if self._last is None or self._last[0] != wanted:
            stepped = ((index, settings) for settings, indices in wanted for index in indices)
            self._stepped = {
                self._params[index].name: (index, shard, settings)
                for shard, (index, settings) in enumerate(stepped)
            }
            in_place = [
                (key, self._local([(block, block.box) for block in blocks]))
                for key, blocks in self._batches(self._in_place, self._backend.muon_batch_bytes)
            ]
            rounds = [self._round(*each) for each in self._rounds]
            plan = MatrixPlan(frozenset(self._stepped), in_place, rounds, self._reduced_state)
            self._last = wanted, plan
        return self._last[1]

    def _assign_owners(self, ns: dict[int, NewtonSchulz]) -> None:
        matrices = {
            info.name: Matrices(
                info.shape,
                self._run.view(info.name),
                ns[info.group],
                info.layout,
                type(rule) is Muon,
            )
            for info, rule in self._matrices
        }
        exchange = plan_exchange(matrices, self._backend)
        self._in_place = list(exchange.private)
        self._rounds: list[tuple[Round, Route, list[Route]]] = []
        if ranks := self._ranks:
            self._in_place += [task.block for task in exchange.resident if task.owner == ranks.rank]
            self._rounds = [(r, *routes(r, ranks, exchange.cap)) for r in exchange.rounds]
        moving = {task.block.name for round in exchange.rounds for task in round.tasks}
        self._reduced_state = StateLayout(
            ReducedState(info, name, spec.reduced, info.name in moving)
            for info, rule in self._matrices
            for name, spec in param_specs(self._run, info, rule, int8=False).items()
            if spec.reduced is not None
        )
        self._ns, self._last = ns, None

    def _round(self, round: Round, inbound: Route, outbound: Sequence[Route]) -> RoundPlan:
        outs = {(t.task.block, t.part.box): view for t, view in self._as_matrices(inbound.send)}
        held = [
            (block, part)
            for block in (task.block for task in round.tasks)
            if block.name in self._stepped
            for tile in self._tiles[block.name]
            if (part := boxes.overlap(block.box, tile.box))
        ]
        sent = [each for each in held if each in outs]
        owned, batches = dict.fromkeys(t.task.block for t in inbound.receive.transfers), []
        for key, blocks in self._batches(owned, self._backend.batch_bytes):
            shape = sum(block.count for block in blocks), key.rows, key.cols
            batches.append(OwnedBatch(key, blocks, shape, _copies(inbound.receive, blocks, shape)))
        return RoundPlan(
            inbound,
            self._local(sent),
            Views.of(outs[each] for each in sent),
            self._local([each for each in held if each not in outs]),
            batches,
            [self._scatter(route, batches) for route in outbound],
        )

    def _scatter(self, route: Route, batches: Sequence[OwnedBatch]) -> ScatterPlan:
        arrived = list(self._as_matrices(route.receive))
        return ScatterPlan(
            route,
            [_copies(route.send, batch.blocks, batch.shape) for batch in batches],
            self._local([(t.task.block, t.part.box) for t, _ in arrived]),
            Views.of(view for _, view in arrived),
        )

    def _as_matrices(self, packing: Packing) -> Iterator[tuple[Transfer, Tensor]]:
        for transfer, view in packing.views():
            if transfer.task.block.name in self._stepped:
                yield transfer, transfer.task.block.as_matrices(view)

    def _batches(
        self, blocks: Iterable[Block], muon_bytes: int
    ) -> Iterator[tuple[BatchKey, list[Block]]]:
        alike: dict[BatchKey, list[Block]] = defaultdict(list)
        for block in (block for block in blocks if block.name in self._stepped):
            _, _, (ns, _, _, group, beta2) = self._stepped[block.name]
            inputs_first = block.inputs_first and not (group is beta2 is None)
            alike[BatchKey(block.rows, block.cols, ns, group, beta2, inputs_first)].append(block)
        for key, same in alike.items():
            limit = muon_bytes if key.transform_group is None else self._backend.batch_bytes
            for batch in batched(same, lambda block: 4 * block.numel, limit):
                yield key, batch

    def _local(self, parts: Sequence[tuple[Block, Box]]) -> LocalBlocks:
        local = LocalBlocks([], [], [], [], {})
        for entry, (block, box) in enumerate(parts):
            index, shard, settings = self._stepped[block.name]
            tile = next(tile for tile in self._tiles[block.name] if boxes.overlap(box, tile.box))
            local.blocks.append(block)
            local.indices.append(index)
            local.shards.append(shard)
            local.scales.append(settings.scale(block))
            if block.swapped or tile != (box, box, None):
                local.cuts[entry] = box, tile
        return local


def _run_of_experts(info: ParamInfo, count: int, index: int) -> ParamInfo:
    """The stack, as if each rank held only one of `count` runs of its experts."""

    def narrowed(region: regions.Region) -> regions.Region:
        return regions.chunk(region[0], count, index), *region[1:]

    if info.layout is None:
        shape = regions.extents(narrowed(info.region))
        return info._replace(shape=shape, region=regions.of(boxes.whole(shape)))
    layout = replace(info.layout, regions=tuple(map(narrowed, info.layout.regions)))
    return info._replace(layout=layout, region=narrowed(info.region))


def _tiles(info: ParamInfo, ranks: RankGroup | None) -> list[_Tile]:
    if not (info.is_flat and info.layout and ranks):
        return [_Tile(*tile, None) for tile in regions.tiles(info.region)]
    whole, ((first, _),) = boxes.whole(info.shape), regions.first_box(info.region)
    held = info.layout.tiles[ranks.rank]
    return [_Tile(box, box, boxes.first_index(box, whole) - first) for box in held]


def _copies(packing: Packing, blocks: Sequence[Block], shape: tuple[int, int, int]) -> Copies:
    counts = [block.count for block in blocks]
    matrices = dict(zip(blocks, torch.empty(shape, device="meta").split(counts), strict=True))
    ours = ((t, view) for t, view in packing.views() if t.task.block in matrices)
    return Copies.of([(view, t.within(matrices[t.task.block])) for t, view in ours])
