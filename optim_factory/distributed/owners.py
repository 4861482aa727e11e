"""Which rank owns and orthogonalizes each block, in which round. All ranks compute the same."""

from __future__ import annotations

import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from optim_factory.distributed import boxes
from optim_factory.distributed.blocks import Block, cut_blocks
from optim_factory.distributed.boxes import Box
from optim_factory.distributed.layouts import Grid, Layout
from optim_factory.plan import MatrixView, RankLoad
from optim_kernels.backends.portable.backend import Backend
from optim_kernels.newton_schulz.iteration import NewtonSchulz, direction_dtype, multiply_adds


class Matrices(NamedTuple):
    """A parameter under a matrix rule. Without a layout, no other rank holds any of it."""

    shape: tuple[int, ...]
    view: MatrixView
    ns: NewtonSchulz
    layout: Layout | None
    is_orthogonal: bool = True
    """Whether the update is Newton-Schulz's own result, and so can be sent back in its dtype."""


class Part(NamedTuple):
    """A box of a block, and the shard that holds it."""

    shard: int
    box: Box
    numel: int


@dataclass
class Task:
    """A block, the multiply-adds that it costs, and the dtype in which its update is sent back."""

    block: Block
    parts: Sequence[Part]
    cost: int
    dtype: torch.dtype
    owner: int = -1


@dataclass
class Round:
    """Blocks that travel together: one bucket in to their owners, then buckets back out.

    An owner gathers from the shards of its own replica. The updates go back in shifts: under shift
    k, an owner in replica r sends to replica r + k. So no replica receives from all owners at once.
    """

    grid: Grid
    inbound: torch.dtype
    tasks: list[Task] = field(default_factory=list)
    peak: int = 0
    """The most elements that any rank sends or receives under one shift."""

    @property
    def outbound(self) -> torch.dtype:
        return functools.reduce(torch.promote_types, {task.dtype for task in self.tasks})

    def outbound_shifts(self, cap: int) -> list[range]:
        """The shifts that each outbound bucket carries: as many as fit in `cap` bytes."""
        count, width = self.grid.replicas, max(1, cap // (self.peak * self.outbound.itemsize))
        return [range(first, min(first + width, count)) for first in range(0, count, width)]


@dataclass
class ExchangePlan:
    cap: int
    """The most bytes in a bucket, unless twice its largest block is more."""
    private: list[Block] = field(default_factory=list)
    """Blocks that no other rank has a part or a copy of."""
    resident: list[Task] = field(default_factory=list)
    """Blocks that lie whole on one rank only, and so never move."""
    rounds: list[Round] = field(default_factory=list)

    def loads(self, size: int) -> tuple[RankLoad, ...]:
        matrices, work, sent, received = (Counter[int]() for _ in range(4))
        for task in (*self.resident, *(task for round in self.rounds for task in round.tasks)):
            matrices[task.owner] += task.block.count
            work[task.owner] += task.cost
        for round in self.rounds:
            grid, inbound, outbound = round.grid, round.inbound.itemsize, round.outbound.itemsize
            for task in round.tasks:
                row = grid.ranks[grid.position[task.owner][0]]
                for shard, _, numel in task.parts:
                    if row[shard] != task.owner:
                        sent[row[shard]] += numel * inbound
                        received[task.owner] += numel * inbound
                    for ranks in grid.ranks:
                        if ranks[shard] != task.owner:
                            sent[task.owner] += numel * outbound
                            received[ranks[shard]] += numel * outbound
        return tuple(RankLoad(matrices[r], work[r], sent[r], received[r]) for r in range(size))


def plan_exchange(params: Mapping[str, Matrices], backend: Backend) -> ExchangePlan:
    exchange = ExchangePlan(cap=backend.batch_bytes)
    parts_of = functools.cache(_parts)  # Layers repeat.
    by_grid: dict[tuple[Grid, torch.dtype], list[Task]] = defaultdict(list)
    for name, (shape, view, ns, layout, is_orthogonal) in params.items():
        blocks = cut_blocks(name, shape, view, layout, exchange.cap // 4)
        if layout is None:
            exchange.private += blocks
            continue
        for block in blocks:
            dtype = backend.ns_dtype(ns, block.rows, block.cols)
            cost = block.count * multiply_adds(ns, block.rows, block.cols, dtype)
            dtype = dtype if is_orthogonal else direction_dtype(ns)
            task = Task(block, parts_of(layout, block.box), cost, dtype)
            by_grid[layout.grid, direction_dtype(ns)].append(task)
    for (grid, inbound), tasks in by_grid.items():
        resident, moving = _assign(tasks, grid, lambda task: params[task.block.name].view.stacked)
        exchange.resident += resident
        exchange.rounds += _rounds(moving, grid, inbound, exchange.cap // inbound.itemsize)
    return exchange


def _parts(layout: Layout, box: Box) -> list[Part]:
    return [
        Part(shard, part, boxes.volume(part))
        for shard, held in enumerate(layout.tiles)
        for tile in held
        if (part := boxes.overlap(box, tile))
    ]


def _assign(
    tasks: Sequence[Task], grid: Grid, is_expert: Callable[[Task], bool]
) -> tuple[list[Task], list[Task]]:
    """Gives each task, costliest first, to the least loaded rank. Returns (resident, moving)."""

    def stays(task: Task) -> bool:
        return grid.replicas == len(task.parts) == 1

    load = dict.fromkeys(sorted(grid.position), 0)
    ordered = sorted(tasks, key=lambda task: (not stays(task), -task.cost))
    for task in ordered:
        # Experts, and blocks within one shard, are owned by a rank that already holds them.
        shards = dict.fromkeys(part.shard for part in task.parts)
        near = len(shards) == 1 or is_expert(task)
        candidates = [row[shard] for row in grid.ranks for shard in shards] if near else load
        task.owner = min(candidates, key=load.__getitem__)
        load[task.owner] += task.cost
    return [task for task in ordered if stays(task)], [task for task in ordered if not stays(task)]


def _rounds(tasks: Sequence[Task], grid: Grid, inbound: torch.dtype, cap: int) -> Iterator[Round]:
    """Fills rounds in the order of assignment, so that each round has work for many owners."""
    round, largest = Round(grid, inbound), 0
    owned, held = Counter[int](), Counter[int]()
    for task in tasks:
        row, numel = grid.ranks[grid.position[task.owner][0]], task.block.numel
        adds = Counter[int]()
        for part in task.parts:
            adds[row[part.shard]] += part.numel
        largest = max(largest, numel)
        owning, holding = owned[task.owner] + numel, max(held[rank] + n for rank, n in adds.items())
        # Uneven shards of one large block for each owner add up to a little over one block.
        if owning > max(cap, largest) or holding > max(cap, 2 * largest):
            yield round
            round, largest = Round(grid, inbound), numel
            owned, held = Counter[int](), Counter[int]()
            owning = holding = numel
        owned[task.owner] = owning
        held.update(adds)
        round.tasks.append(task)
        round.peak = max(round.peak, owning, holding)
    if round.tasks:
        yield round
