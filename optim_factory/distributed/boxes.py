"""Rectangular parts of a tensor: one slice for each dimension."""

from __future__ import annotations

import math
from collections.abc import Container

Box = tuple[tuple[int, int], ...]
"""(start, stop) in each dimension."""


def whole(shape: tuple[int, ...]) -> Box:
    return tuple((0, size) for size in shape)


def extents(box: Box) -> tuple[int, ...]:
    return tuple(stop - start for start, stop in box)


def volume(box: Box) -> int:
    return math.prod(extents(box))


def narrowed(box: Box, dim: int, start: int, stop: int) -> Box:
    return (*box[:dim], (start, stop), *box[dim + 1 :])


def collapsed(box: Box, dims: Container[int]) -> Box:
    """The matching box of a tensor that has size 1 along `dims`."""
    return tuple((0, 1) if dim in dims else span for dim, span in enumerate(box))


def overlap(a: Box, b: Box) -> Box | None:
    box = tuple((max(p[0], q[0]), min(p[1], q[1])) for p, q in zip(a, b, strict=True))
    return box if all(start < stop for start, stop in box) else None


def slices(part: Box, within: Box) -> tuple[slice, ...]:
    """The index that takes `part` out of a tensor that holds `within`."""
    return tuple(slice(p[0] - w[0], p[1] - w[0]) for p, w in zip(part, within, strict=True))


def first_index(part: Box, within: Box) -> int:
    """The row-major position of `part`'s first element in a tensor that holds `within`."""
    index = 0
    for (start, _), (origin, stop) in zip(part, within, strict=True):
        index = index * (stop - origin) + start - origin
    return index


def tiles(start: int, stop: int, shape: tuple[int, ...]) -> list[Box]:
    """The fewest boxes that make up a range of a tensor's elements in row-major order."""
    if start >= stop:
        return []
    if len(shape) < 2:
        return [((start, stop),) if shape else ()]
    width = math.prod(shape[1:])
    first, last = -(-start // width), stop // width  # The rows that it holds whole.

    def within(row: int, begin: int, end: int) -> list[Box]:
        inner = tiles(begin - row * width, end - row * width, shape[1:])
        return [((row, row + 1), *box) for box in inner]

    if first > last:
        return within(last, start, stop)
    middle = [((first, last), *whole(shape[1:]))] if first < last else []
    return within(first - 1, start, first * width) + middle + within(last, last * width, stop)
