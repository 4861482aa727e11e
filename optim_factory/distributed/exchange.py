"""Moves matrices to their owners and updates back, in asynchronous all-to-all buckets."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from optim_factory.distributed import boxes
from optim_factory.distributed.owners import Part, Round, Task
from optim_factory.distributed.rank_group import RankGroup


class Transfer(NamedTuple):
    """A part of a task's block, going to or coming from `peer`."""

    peer: int
    task: Task
    part: Part

    def within(self, block: Tensor) -> Tensor:
        """This part of the whole block, which is [count, rows, cols]."""
        index = boxes.slices(self.part.box, self.task.block.box)
        return self.task.block.as_parameter(block)[index]


class Packing:
    """Where each transfer lies in a flat buffer that is ordered by peer."""

    def __init__(self, transfers: Sequence[Transfer], ranks: RankGroup) -> None:
        self.transfers = sorted(transfers, key=lambda transfer: transfer.peer)
        # HCCL is not known to take an empty split, so there each peer gets a spare element.
        spare = int(ranks.device.type == "npu")
        self.splits = [spare] * ranks.size
        self._offsets, packed = [], 0
        for peer, _, part in self.transfers:
            self._offsets.append(packed + peer * spare)
            self.splits[peer] += part.numel
            packed += part.numel

    def views(self) -> Iterator[tuple[Transfer, Tensor]]:
        """Each transfer's view of a buffer on the meta device."""
        buffer = torch.empty(sum(self.splits), device="meta")
        for transfer, offset in zip(self.transfers, self._offsets, strict=True):
            flat = buffer[offset : offset + transfer.part.numel]
            yield transfer, flat.view(boxes.extents(transfer.part.box))


class Route(NamedTuple):
    """What one bucket carries for this rank. It is the same at every step."""

    ranks: RankGroup
    send: Packing
    receive: Packing
    dtype: torch.dtype
    remote: bool
    """False where every rank sends only to itself, as when a replica gathers a whole matrix."""


def routes(round: Round, ranks: RankGroup, cap: int) -> tuple[Route, list[Route]]:
    """This rank's route for the bucket to the owners, and its routes for the buckets back."""
    grid = round.grid
    my_row, my_shard = grid.position[ranks.rank]
    sharded = len(grid.ranks[0]) > 1

    def as_owner(shifts: range) -> Packing:
        transfers = [
            Transfer(grid.ranks[(my_row + shift) % grid.replicas][part.shard], task, part)
            for task in round.tasks
            if task.owner == ranks.rank
            for shift in shifts
            for part in task.parts
        ]
        return Packing(transfers, ranks)

    def as_holder(shifts: range) -> Packing:
        transfers = [
            Transfer(task.owner, task, part)
            for task in round.tasks
            if (my_row - grid.position[task.owner][0]) % grid.replicas in shifts
            for part in task.parts
            if part.shard == my_shard
        ]
        return Packing(transfers, ranks)

    own_row = range(1)
    inbound = Route(ranks, as_holder(own_row), as_owner(own_row), round.inbound, sharded)
    return inbound, [
        Route(ranks, as_owner(each), as_holder(each), round.outbound, sharded or each != own_row)
        for each in round.outbound_shifts(cap)
    ]


class Bucket:
    """A route's buffers for one step: fill `outgoing`, `start`, then read `incoming`."""

    def __init__(self, route: Route, device: torch.device) -> None:
        self._route, self._device = route, device
        self._buffer = torch.empty(sum(route.send.splits), dtype=route.dtype, device=device)
        self._work: dist.Work | None = None

    @property
    def outgoing(self) -> Tensor:
        return self._buffer

    def start(self) -> Bucket:
        route = self._route
        if route.remote:
            sent = self._buffer.to(route.ranks.device)
            self._buffer = sent.new_empty(sum(route.receive.splits))
            # Nothing is added up, so the bits can go as a dtype that gloo, NCCL and HCCL all have.
            wire = torch.float16 if route.dtype.itemsize == 2 else torch.float32
            words = route.dtype.itemsize // wire.itemsize
            self._work = dist.all_to_all_single(
                self._buffer.view(wire),
                sent.view(wire),
                [split * words for split in route.receive.splits],
                [split * words for split in route.send.splits],
                group=route.ranks.group,
                async_op=True,
            )
        return self

    def incoming(self) -> Tensor:
        if self._work is not None:
            self._work.wait()
            self._work = None  # It keeps the send buffer alive.
        return self._buffer.to(self._device)
