"""Runs a Muon step on one device: batches of equal shape, and the exchange around them."""

from __future__ import annotations

import math
import operator
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor
from torch.profiler import record_function

from optim_factory.distributed import boxes
from optim_factory.distributed.blocks import Block
from optim_factory.distributed.exchange import Bucket, Route, routes
from optim_factory.distributed.owners import Round, Schedule
from optim_factory.optimizers.roster import Roster
from optim_kernels import rules
from optim_kernels.newton_schulz import Recipe
from optim_kernels.operands import Gate, Slot, chunks
from optim_kernels.rules import MuonJob


class Request(NamedTuple):
    """A group's settings for this step."""

    rule: rules.Muon
    recipe: Recipe
    matched_rms: float | None
    """None for the original scale."""

    def scale(self, block: Block) -> float:
        """s: an update with the RMS of AdamW's, or √max(1, out/in)."""
        if self.matched_rms is not None:
            return self.matched_rms * math.sqrt(max(block.rows, block.cols))
        inputs = block.rows * block.cols // block.outputs
        return math.sqrt(max(1.0, block.outputs / inputs))


Requests = Mapping[str, tuple[Slot, Request]]
"""By name, the parameters that have a gradient. The buckets keep their size without the others."""


class Orthogonalizer:
    def __init__(self, schedule: Schedule, roster: Roster, device: torch.device) -> None:
        self._backend, self._device, self._peers = roster.backend(device), device, roster.peers
        self._held = {member.name: member.box for member in roster.members}
        self._local = list(schedule.private)
        self._rounds: list[tuple[Round, Route, list[Route]]] = []
        if peers := roster.peers:
            self._local += [task.block for task in schedule.resident if task.owner == peers.rank]
            self._rounds = [(r, *routes(r, peers, schedule.cap)) for r in schedule.rounds]

    def step(self, requests: Requests, gate: Gate) -> None:
        """While a round is orthogonalized, the next is on its way in, the last on its way out."""
        gathers = (self._gather(inbound, each, requests, gate) for each, inbound, _ in self._rounds)
        arriving = next(gathers, None)
        with record_function("optim_factory.muon"):
            for (rows, cols, recipe), blocks in self._batches(self._local, requests):
                jobs = [self._job(block, requests) for block in blocks]
                self._backend.muon(jobs, rows, cols, recipe, gate)
        returning: deque[Bucket] = deque()
        for _, _, outbound in self._rounds:
            assert arriving
            arrived, arriving = arriving, next(gathers, None)
            updates = self._orthogonalize(arrived, requests)
            del arrived
            for route in outbound:
                returning.append(self._scatter(route, updates))
                if len(returning) > 1:
                    self._descend(returning.popleft(), requests, gate)
            del updates
        while returning:
            self._descend(returning.popleft(), requests, gate)

    def _batches(
        self, blocks: Iterable[Block], requests: Requests
    ) -> Iterator[tuple[tuple[int, int, Recipe], list[Block]]]:
        alike: dict[tuple[int, int, Recipe], list[Block]] = defaultdict(list)
        for block in blocks:
            if block.name in requests:
                alike[block.rows, block.cols, requests[block.name][1].recipe].append(block)
        for key, same in alike.items():
            for batch in chunks(same, lambda block: 4 * block.numel, self._backend.batch_bytes):
                yield key, batch

    def _job(self, block: Block, requests: Requests) -> MuonJob:
        """This rank's part of a block."""
        (slot, request), held = requests[block.name], self._held[block.name]
        if block.box != held and (part := boxes.overlap(block.box, held)):
            take = operator.itemgetter(boxes.slices(part, held))
            slot = slot.view(take, boxes.first_index(part, held))
        if block.swapped:
            slot = slot.view(block.as_matrices)
        return MuonJob(slot, request.rule, request.scale(block))

    def _bucket(self, route: Route) -> Bucket:
        assert self._peers
        return Bucket(route, self._peers, self._device)

    @record_function("optim_factory.gather")
    def _gather(self, route: Route, round: Round, requests: Requests, gate: Gate) -> Bucket:
        """Advance the momentum of all that this rank holds, and send the owners their parts."""
        bucket = self._bucket(route)
        outs = {t.task.block: t.task.block.as_matrices(out) for t, out in bucket.outgoing()}
        blocks = [
            block
            for block in (task.block for task in round.tasks)
            if block.name in requests and boxes.overlap(block.box, self._held[block.name])
        ]
        if blocks:
            jobs = [self._job(block, requests) for block in blocks]
            self._backend.muon_direction(jobs, [outs.get(block) for block in blocks], gate)
        return bucket.start()

    @record_function("optim_factory.muon")
    def _orthogonalize(self, bucket: Bucket, requests: Requests) -> dict[Block, Tensor]:
        parts = defaultdict(list)
        for transfer, part in bucket.incoming():
            parts[transfer.task.block].append((transfer, part))
        updates: dict[Block, Tensor] = {}
        for (rows, cols, recipe), blocks in self._batches(parts, requests):
            counts = [block.count for block in blocks]
            batch = parts[blocks[0]][0][1].new_empty(sum(counts), rows, cols)
            for block, matrices in zip(blocks, batch.split(counts), strict=True):
                for transfer, part in parts[block]:
                    transfer.within(matrices).copy_(part)
            orthogonal = self._backend.orthogonalize(batch, recipe).contiguous()
            updates.update(zip(blocks, orthogonal.split(counts), strict=True))
        return updates

    @record_function("optim_factory.scatter")
    def _scatter(self, route: Route, updates: Mapping[Block, Tensor]) -> Bucket:
        bucket = self._bucket(route)
        for transfer, out in bucket.outgoing():
            if transfer.task.block in updates:
                out.copy_(transfer.within(updates[transfer.task.block]))
        return bucket.start()

    @record_function("optim_factory.descend")
    def _descend(self, bucket: Bucket, requests: Requests, gate: Gate) -> None:
        arrived = [(t.task.block, u) for t, u in bucket.incoming() if t.task.block.name in requests]
        if arrived:
            jobs = [self._job(block, requests) for block, _ in arrived]
            self._backend.muon_descend(jobs, [block.as_matrices(u) for block, u in arrived], gate)
