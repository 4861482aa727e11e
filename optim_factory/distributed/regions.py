"""The part of a tensor that one rank holds: some ranges of each dimension, side by side.

Most shards have one range in each dimension, and so are one box. Packed tensor parallelism gives a
rank one range of each projection in a fused weight, such as of the gate and the up projection.
"""

from __future__ import annotations

import itertools
from collections.abc import Container, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from optim_factory.distributed import boxes
from optim_factory.distributed.boxes import Box

Ranges = tuple[tuple[int, int], ...]
"""Ascending (start, stop) pairs that do not touch. Holding nothing is one empty range."""
Region = tuple[Ranges, ...]


class Tile(NamedTuple):
    """One box of a region."""

    box: Box
    frame: Box
    """The box that the shard would be, if it were in one piece around this tile.

    So `boxes.slices(part, frame)` takes any part of the tile out of the shard.
    """


def of(box: Box) -> Region:
    return tuple((span,) for span in box)


def extents(region: Region) -> tuple[int, ...]:
    return tuple(map(_length, region))


def first_box(region: Region) -> Box:
    return tuple(ranges[0] for ranges in region)


def collapsed(region: Region, dims: Container[int]) -> Region:
    """The matching region of a tensor that has size 1 along `dims`."""
    return tuple(((0, 1),) if dim in dims else ranges for dim, ranges in enumerate(region))


def tiles(region: Region) -> Iterator[Tile]:
    for spans in itertools.product(*map(_framed, region)):
        yield Tile(tuple(span for span, _ in spans), tuple(frame for _, frame in spans))


def take(whole: Tensor, region: Region) -> Tensor:
    """The shard that holds this region of `whole`. It is a view if the region is one box."""
    for dim, ranges in enumerate(region):
        parts = [whole.narrow(dim, start, stop - start) for start, stop in ranges]
        whole = parts[0] if len(parts) == 1 else torch.cat(parts, dim)
    return whole


def put(whole: Tensor, region: Region, shard: Tensor) -> None:
    """Writes a shard into its region of `whole`."""
    for box, frame in tiles(region):
        whole[boxes.slices(box, boxes.whole(whole.shape))] = shard[boxes.slices(box, frame)]


def chunk(ranges: Ranges, count: int, index: int, packs: int = 1) -> Ranges:
    """Cuts `ranges` into `packs` chunks, and takes the `index`-th of `count` chunks of each."""
    wanted = (_chunk(_chunk((0, _length(ranges)), packs, i), count, index) for i in range(packs))
    found: list[tuple[int, int]] = []
    for (first, last), ((start, stop), (origin, _)) in itertools.product(wanted, _framed(ranges)):
        start, stop = max(start, origin + first), min(stop, origin + last)
        if start < stop:
            found.append((found.pop()[0] if found and found[-1][1] == start else start, stop))
    return tuple(found) or ((ranges[-1][1], ranges[-1][1]),)


def _chunk(span: tuple[int, int], count: int, index: int) -> tuple[int, int]:
    """As `torch.chunk` cuts: the last chunks may be short or empty."""
    start, stop = span
    size = -(-(stop - start) // count)
    return min(start + index * size, stop), min(start + (index + 1) * size, stop)


def _length(ranges: Sequence[tuple[int, int]]) -> int:
    return sum(stop - start for start, stop in ranges)


def _framed(ranges: Ranges) -> Iterator[tuple[tuple[int, int], tuple[int, int]]]:
    """Each range, with its `Tile.frame` in this dimension."""
    length, before = _length(ranges), 0
    for start, stop in ranges:
        yield (start, stop), (start - before, start - before + length)
        before += stop - start
