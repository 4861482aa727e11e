"""The tables that native code reads, and copies that bring other layouts into its form."""

from __future__ import annotations

import ctypes
from array import array
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from optim_kernels.ops.addresses import interleaved, locate, uncounted
from optim_kernels.ops.columns import FLOAT32, FLOATS, FORMATS, Column, is_plain, read
from optim_kernels.ops.lists import without
from optim_kernels.ops.operands import ParamShard, memory_order
from optim_kernels.ops.shards import Shards

_CPU = torch.device("cpu")
_MOMENTS, _SCALES = 3, 2


class Table(NamedTuple):
    """Rows of int64 for the items that native code can take, and the indices of the others."""

    rows: ctypes.Array[ctypes.c_int64]
    taken: Sequence[int]
    left: Sequence[int]
    sizes: array[int]
    """Of all the items."""


def doubles(values: Iterable[float | Tensor]) -> ctypes.Array[ctypes.c_double]:
    items = array("d", map(float, values))
    return (ctypes.c_double * len(items)).from_buffer(items)


def is_float32(tensor: Tensor) -> bool:
    """Whether it is an ordinary, row-major float32 tensor with elements."""
    return read([tensor], _CPU).found == {FLOAT32}


def step_table(steps: Sequence[Tensor]) -> Table:
    column = read(steps, _CPU)
    return _table([column.addresses], uncounted(column), column.sizes)


def gradient_table(tensors: Sequence[Tensor]) -> Table:
    """`Gradient` of csrc/norm.c."""
    column = read(tensors, _CPU)
    return _table([column.sizes, *_array(column)], column.outside(FLOATS), column.sizes)


def shard_table(shards: Shards, averages: bool = False) -> Table:
    """`ParamShard` of csrc/shard.h. With `averages`, the last moment takes the last place."""
    at = locate(shards, _CPU)
    own = len(at.moments) - averages
    moments = *at.moments[:own], *[None] * (_MOMENTS - len(at.moments)), *at.moments[own:]
    fields = [at.weights.sizes, at.steps.addresses, *(at.noises or [None] * 3)]
    fields.append(at.masters.addresses if at.masters else None)
    for column in (at.weights, at.grads, *moments):
        fields += _array(column)
    fields += at.widths, *(each.addresses for each in at.scales)
    return _table(fields + [None] * (_SCALES - len(at.scales)), at.left, at.weights.sizes)


@contextmanager
def staged(shard: ParamShard, written: Sequence[Tensor]) -> Iterator[ParamShard]:
    """The shard in row-major form, so that every layout gets the same kernel and the same bits.

    Tensors that share the weight's order of dimensions are viewed, and the others are copied.
    """
    if not all(map(is_plain, (shard.grad, *shard.outputs))):
        yield shard
        return
    # Random bits and blocks of codes follow the row-major order, so there memory must too.
    order = None if shard.noise or shard.scales else memory_order(shard.weight)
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
    """The same elements, in a tensor that is row-major; a view wherever they are dense."""
    if not (is_plain(tensor) and tensor.ndim and tensor.dtype in FORMATS):
        return tensor
    return tensor.permute(memory_order(tensor)).resolve_neg().contiguous()


def _array(column: Column | None) -> Sequence[array[int] | None]:
    """`Array` of csrc/formats.h."""
    return (column.addresses, column.formats) if column else (None, None)


def _table(fields: Sequence[array[int] | None], left: Sequence[int], sizes: array[int]) -> Table:
    cells = interleaved(fields, left)
    rows = (ctypes.c_int64 * len(cells)).from_buffer(cells)
    return Table(rows, without(range(len(sizes)), left), left, sizes)
