"""Cuts a parameter, by its global shape, into the blocks of matrices that ranks can own."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

from optim_factory.distributed import boxes
from optim_factory.distributed.boxes import Box
from optim_factory.distributed.layouts import Layout
from optim_factory.plan import MatrixView


class Block(NamedTuple):
    """A box of a parameter that holds `count` matrices of rows × cols."""

    name: str
    box: Box
    count: int  # type: ignore[assignment]
    rows: int
    cols: int
    out_dim: int
    stacked: bool

    @property
    def numel(self) -> int:
        return self.count * self.rows * self.cols

    @property
    def swapped(self) -> bool:
        """Whether it is a transposed convolution's (in, out, …) kernel, read as (out, in, …)."""
        return self.out_dim == 1 and not self.stacked and len(self.box) > 2

    @property
    def inputs_first(self) -> bool:
        """Whether the rows count inputs, and the columns outputs."""
        return self.out_dim > self.stacked and not self.swapped

    def as_matrices(self, tensor: Tensor) -> Tensor:
        """The view of the block's elements whose row-major order is that of its matrices."""
        return tensor.transpose(0, 1) if self.swapped else tensor

    def as_parameter(self, matrices: Tensor) -> Tensor:
        """The inverse of `as_matrices`: from [count, rows, cols] to the shape of the box."""
        shape = boxes.extents(self.box)
        if self.swapped:
            shape = (shape[1], shape[0], *shape[2:])
        return self.as_matrices(matrices.reshape(shape))


def cut_blocks(
    name: str, shape: tuple[int, ...], view: MatrixView, layout: Layout | None, limit: int
) -> Iterator[Block]:
    """One block for each split. A stack of experts is also cut into runs of `limit` elements."""
    if 0 in shape:
        return
    edges = [0, *itertools.accumulate(view.splits or (shape[view.out_dim],))]
    for start, stop in itertools.pairwise(edges):
        box = boxes.narrowed(boxes.whole(shape), view.out_dim, start, stop)
        sizes = boxes.extents(box)
        if view.stacked:
            _, rows, cols = sizes
            for first, last in _runs(shape[0], layout, max(1, limit // (rows * cols))):
                run = boxes.narrowed(box, 0, first, last)
                yield Block(name, run, last - first, rows, cols, view.out_dim, True)
        else:
            rows = sizes[view.out_dim == 1 and len(shape) > 2]
            yield Block(name, box, 1, rows, boxes.volume(box) // rows, view.out_dim, False)


def _runs(count: int, layout: Layout | None, longest: int) -> Iterator[tuple[int, int]]:
    """Ranges of experts within one shard, short enough that each of its holders gets one."""
    spans = sorted({box[0] for held in layout.tiles for box in held}) if layout else [(0, count)]
    holders = max(1, len(layout.grid.position) // len(spans)) if layout else 1
    for start, stop in spans:
        length = max(1, min(longest, (stop - start) // holders))
        for first in range(start, stop, length):
            yield first, min(first + length, stop)
