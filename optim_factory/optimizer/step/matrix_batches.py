"""Which matrices are stepped together, and where each lies in a batch or a bucket.

All of it is worked out once, and holds while the same parameters have gradients under the same
settings. It keeps no tensor.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from optim_factory.distributed import boxes
from optim_factory.distributed.blocks import Block
from optim_factory.distributed.boxes import Box
from optim_factory.distributed.exchange import Packing, Route, Transfer
from optim_factory.distributed.owners import Round
from optim_factory.distributed.views import Copies, Views
from optim_kernels.backends.portable.backend import Backend
from optim_kernels.newton_schulz.iteration import NewtonSchulz
from optim_kernels.ops.lists import batched, pick
from optim_kernels.ops.operands import ParamShard
from optim_kernels.ops.shards import MatrixJobs, Shards
from optim_kernels.ops.updates import Update


class GroupKeys(NamedTuple):
    """The settings of a group that decide how its matrices are batched and scaled."""

    recipe: NewtonSchulz
    update_scale: str
    matched_adamw_rms: float
    own_transform: int | None
    """The group's index. None for Muon itself, whose batches may mix groups and orientations."""

    def scale(self, block: Block) -> float:
        """s: an update with the RMS of AdamW's, or √max(1, out/in)."""
        if self.update_scale == "match_adamw":
            return self.matched_adamw_rms * math.sqrt(max(block.rows, block.cols))
        ratio = block.cols / block.rows if block.inputs_first else block.rows / block.cols
        return math.sqrt(max(1.0, ratio))


class Tile(NamedTuple):
    """A box of a parameter that this rank holds."""

    box: Box
    start: int | None
    """Where it starts in a flat shard. None where it is all of an ordinary one."""


class Kind(NamedTuple):
    """What matrices have in common that are transformed together."""

    rows: int
    cols: int
    recipe: NewtonSchulz
    own_transform: int | None
    inputs_first: bool


class Parts(NamedTuple):
    """Boxes of blocks, each in one of this rank's tiles."""

    blocks: list[Block]
    rows: list[int]
    """Where each one's parameter stands among the step's shards."""
    scales: list[float]
    cuts: dict[int, tuple[Box, Tile]]
    """Those that are not simply a whole shard."""

    def jobs(self, shards: Shards, updates: Sequence[Update]) -> MatrixJobs:
        own = shards.select(self.rows)
        if self.cuts:
            own = Shards.of([self._cut(index, shard) for index, shard in enumerate(own)])
        return MatrixJobs(own, pick(updates, self.rows), self.scales)

    def _cut(self, index: int, shard: ParamShard) -> ParamShard:
        if index not in self.cuts:
            return shard
        block, (part, (held, start)) = self.blocks[index], self.cuts[index]
        if start is not None:
            flat, extents = slice(start, start + boxes.volume(held)), boxes.extents(held)
            shard = shard.view(lambda tensor: tensor[flat].view(extents), start)
        if part != held:
            shard = shard.take(boxes.slices(part, held))
        return shard.view(block.as_matrices) if block.swapped else shard


class OwnedBatch(NamedTuple):
    """Matrices that arrive in parts, and that this rank transforms."""

    kind: Kind
    blocks: list[Block]
    shape: tuple[int, int, int]
    inbound: Copies


class Return(NamedTuple):
    """One bucket on its way back from the owners."""

    route: Route
    copies: list[Copies]
    """For each of the round's batches."""
    parts: Parts
    updates: Views


class RoundPlan(NamedTuple):
    route: Route
    sent: Parts
    outs: Views
    kept: Parts
    """Their state advances, but another replica sends them."""
    batches: list[OwnedBatch]
    returns: list[Return]


class Batcher(NamedTuple):
    """A parameter without a gradient is not `asked` for. It keeps its place in the buckets."""

    asked: Mapping[str, tuple[int, GroupKeys]]
    """By name, where the parameter stands among the step's shards, and its group's settings."""
    held: Mapping[str, Sequence[Tile]]
    backend: Backend

    def in_place(self, blocks: Iterable[Block]) -> list[tuple[Kind, Parts]]:
        return [
            (kind, self._parts([(block, block.box) for block in alike]))
            for kind, alike in self._batches(blocks, self.backend.muon_batch_bytes)
        ]

    def round(self, round: Round, inbound: Route, outbound: Sequence[Route]) -> RoundPlan:
        outs = {(t.task.block, t.part.box): view for t, view in self._as_matrices(inbound.send)}
        held = [
            (block, part)
            for block in (task.block for task in round.tasks)
            if block.name in self.asked
            for tile in self.held[block.name]
            if (part := boxes.overlap(block.box, tile.box))
        ]
        sent = [each for each in held if each in outs]
        owned, batches = dict.fromkeys(t.task.block for t in inbound.receive.transfers), []
        for kind, blocks in self._batches(owned, self.backend.batch_bytes):
            shape = sum(block.count for block in blocks), kind.rows, kind.cols
            batches.append(OwnedBatch(kind, blocks, shape, _copies(inbound.receive, blocks, shape)))
        return RoundPlan(
            inbound,
            self._parts(sent),
            Views.of(outs[each] for each in sent),
            self._parts([each for each in held if each not in outs]),
            batches,
            [self._return(route, batches) for route in outbound],
        )

    def _return(self, route: Route, batches: Sequence[OwnedBatch]) -> Return:
        arrived = list(self._as_matrices(route.receive))
        return Return(
            route,
            [_copies(route.send, batch.blocks, batch.shape) for batch in batches],
            self._parts([(t.task.block, t.part.box) for t, _ in arrived]),
            Views.of(view for _, view in arrived),
        )

    def _as_matrices(self, packing: Packing) -> Iterator[tuple[Transfer, Tensor]]:
        for transfer, view in packing.places():
            if transfer.task.block.name in self.asked:
                yield transfer, transfer.task.block.as_matrices(view)

    def _batches(
        self, blocks: Iterable[Block], muon_bytes: int
    ) -> Iterator[tuple[Kind, list[Block]]]:
        alike: dict[Kind, list[Block]] = defaultdict(list)
        for block in (block for block in blocks if block.name in self.asked):
            _, keys = self.asked[block.name]
            inputs_first = block.inputs_first and keys.own_transform is not None
            kind = Kind(block.rows, block.cols, keys.recipe, keys.own_transform, inputs_first)
            alike[kind].append(block)
        for kind, same in alike.items():
            limit = muon_bytes if kind.own_transform is None else self.backend.batch_bytes
            for chunk in batched(same, lambda block: 4 * block.numel, limit):
                yield kind, chunk

    def _parts(self, wanted: Sequence[tuple[Block, Box]]) -> Parts:
        parts = Parts([], [], [], {})
        for index, (block, box) in enumerate(wanted):
            (row, keys), tiles = self.asked[block.name], self.held[block.name]
            tile = next(tile for tile in tiles if boxes.overlap(box, tile.box))
            parts.blocks.append(block)
            parts.rows.append(row)
            parts.scales.append(keys.scale(block))
            if block.swapped or tile != (box, None):
                parts.cuts[index] = box, tile
        return parts


def _copies(packing: Packing, blocks: Sequence[Block], shape: tuple[int, int, int]) -> Copies:
    counts = [block.count for block in blocks]
    matrices = dict(zip(blocks, torch.empty(shape, device="meta").split(counts), strict=True))
    ours = ((t, view) for t, view in packing.places() if t.task.block in matrices)
    return Copies.of([(view, t.within(matrices[t.task.block])) for t, view in ours])
