"""Builds the tables of pointers that the C kernels read, and contiguous copies where needed."""

from __future__ import annotations

import ctypes
from array import array
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from optim_kernels.backends.addresses import interleaved, invalid_steps, locate
from optim_kernels.backends.metadata import read
from optim_kernels.ops.columns import FLOAT32, FLOATS, FORMATS, Column
from optim_kernels.ops.lists import without
from optim_kernels.ops.operands import ParamShard, is_plain, memory_order
from optim_kernels.ops.shards import Shards

_CPU = torch.device("cpu")
_SCALES = 2  # A row has room for the scales of two quantized moments.
_REDUCED = 3


class Table(NamedTuple):
    """One row of int64 for each item in `taken`. The C kernels cannot take those in `left`."""

    rows: ctypes.Array[ctypes.c_int64]
    taken: Sequence[int]
    left: Sequence[int]
    sizes: array[int]
    """The number of elements of every item, taken or not."""


def doubles(values: Iterable[float | Tensor]) -> ctypes.Array[ctypes.c_double]:
    items = array("d", map(float, values))
    return (ctypes.c_double * len(items)).from_buffer(items)


def is_float32(tensor: Tensor) -> bool:
    """Whether it is an ordinary, row-major float32 tensor with elements."""
    return read([tensor], _CPU).found == {FLOAT32}


def step_table(steps: Sequence[Tensor]) -> Table:
    column = read(steps, _CPU)
    return _table([column.addresses], invalid_steps(column), column.sizes)


def gradient_table(tensors: Sequence[Tensor]) -> Table:
    """Each row is a `Gradient` of csrc/norm.c."""
    column = read(tensors, _CPU)
    return _table([column.sizes, *_array(column)], column.outside(FLOATS), column.sizes)


def shard_table(shards: Shards, averages: bool = False) -> Table:
    """Each row is a `ParamShard` of csrc/shard.h. `averages`: the last moment is the average."""
    at = locate(shards, _CPU)
    fields = [at.weights.sizes, at.steps.addresses, *(at.noises or [None] * 3)]
    fields.append(at.masters.addresses if at.masters else None)
    for column in (at.weights, at.grads, *at.moment_slots(averages)):
        fields += _array(column)
    fields += at.widths, *(each.addresses for each in at.scales)
    fields += [None] * (_SCALES - len(at.scales))
    for column in at.reduced:
        fields += column.addresses, column.sizes
    return _table(fields + [None] * 2 * (_REDUCED - len(at.reduced)), at.left, at.weights.sizes)


@contextmanager
def staged(shard: ParamShard, written: Sequence[Tensor]) -> Iterator[ParamShard]:
    """The shard with contiguous tensors, so that every memory layout gives the same result.

    Tensors that are laid out like the weight are viewed, and the others are copied. On exit, the
    copies of the tensors in `written` are copied back.
    """
    if not shard.is_plain:
        yield shard
        return
    order = None if shard.is_order_sensitive else memory_order(shard.weight)
    copies: dict[int, tuple[Tensor, Tensor]] = {}

    def conform(tensor: Tensor) -> Tensor:
        view = tensor.permute(*order) if order else tensor
        if view.is_contiguous() and not view.is_neg():
            return view
        if id(tensor) not in copies:
            copies[id(tensor)] = view, view.resolve_neg().contiguous()
        return copies[id(tensor)][1]

    yield shard.view(conform)
    for view, copy in (copies[id(tensor)] for tensor in written if id(tensor) in copies):
        view.copy_(copy)


def in_memory_order(tensor: Tensor) -> Tensor:
    """The same elements in a contiguous tensor, in any order. It is a view if they are dense."""
    if not (is_plain(tensor) and tensor.ndim and tensor.dtype in FORMATS):
        return tensor
    return tensor.permute(memory_order(tensor)).resolve_neg().contiguous()


def _array(column: Column | None) -> Sequence[array[int] | None]:
    """The two fields of an `Array` of csrc/formats.h."""
    return (column.addresses, column.formats) if column else (None, None)


def _table(fields: Sequence[array[int] | None], left: Sequence[int], sizes: array[int]) -> Table:
    cells = interleaved(fields, left)
    rows = (ctypes.c_int64 * len(cells)).from_buffer(cells)
    return Table(rows, without(range(len(sizes)), left), left, sizes)
