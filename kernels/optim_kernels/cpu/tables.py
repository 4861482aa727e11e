"""Checks tensors, and lists their addresses for native code. No unchecked pointer gets past."""

from __future__ import annotations

import ctypes
from array import array
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from torch import Tensor

from optim_kernels.cpu.columns import (
    BFLOAT16,
    FLOAT16,
    FLOAT32,
    FORMATS,
    INT16,
    INT64,
    is_plain,
    read,
)
from optim_kernels.operands import ParamShard, memory_order, outruns_storage

_FLOATS = {FLOAT32, BFLOAT16, FLOAT16}
_MASTERS = {BFLOAT16: INT16, FLOAT16: FLOAT32}
_SHARD_FIELDS = 16


class Table(NamedTuple):
    """Rows of int64 for the items that native code can take, and the indices of the others."""

    rows: ctypes.Array[ctypes.c_int64]
    taken: Sequence[int]
    left: Sequence[int]


def integers(values: Iterable[int]) -> ctypes.Array[ctypes.c_int64]:
    items = array("q", values)
    return (ctypes.c_int64 * len(items)).from_buffer(items)


def doubles(values: Iterable[float | Tensor]) -> ctypes.Array[ctypes.c_double]:
    items = array("d", map(float, values))
    return (ctypes.c_double * len(items)).from_buffer(items)


def is_float32(tensor: Tensor) -> bool:
    """Whether it is an ordinary, row-major float32 tensor with elements."""
    return read([tensor]).formats[0] == FLOAT32


def step_table(steps: Sequence[Tensor]) -> Table:
    column = read(steps)
    return _table([column.addresses], column.misfits(_repeat(1, len(steps)), {INT64}), width=1)


def gradient_table(tensors: Sequence[Tensor]) -> Table:
    """`Gradient` of csrc/norm.c."""
    column = read(tensors)
    fields = column.sizes, column.addresses, column.formats
    return _table(fields, column.misfits(column.sizes, _FLOATS), width=3)


def shard_table(shards: Sequence[ParamShard], averages: bool = False) -> Table:
    """`ParamShard` of csrc/shard.h, for those that are row-major. All have equally many moments.

    With `averages`, the last moment takes the row's last place.
    """
    count = len(shards)
    tensors: list[Tensor] = []
    for weight, grad, step, moments, _, _ in shards:  # Shard by shard, as they lie in memory.
        tensors += (step, weight, grad, *moments)
    steps, weights, *others = read(tensors).deal(3 + len(shards[0].moments))
    left = steps.misfits(_repeat(1, count), {INT64})
    stochastic, keys, offsets, masters = (_repeat(0, count) for _ in range(4))
    for i, noise in ((i, shard.noise) for i, shard in enumerate(shards) if shard.noise):
        stochastic[i], keys[i], offsets[i] = 1, noise.key & 0xFFFFFFFF, noise.offset & 0xFFFFFFFF
    if held := {i: shard.master for i, shard in enumerate(shards) if shard.master is not None}:
        for i, address, size, code in zip(held, *read(list(held.values())), strict=True):
            masters[i] = address
            if size != weights.sizes[i] or code != _MASTERS.get(weights.formats[i]):
                left.append(i)
    fields = [weights.sizes, steps.addresses, stochastic, keys, offsets, masters]
    for column in (weights, *others):
        fields += column.addresses, column.formats
        left += column.misfits(weights.sizes, _FLOATS)
    if averages:
        fields[-2:-2] = [_repeat(0, count)] * (_SHARD_FIELDS - len(fields))
    for shard in (shards[i] for i in set(left)):
        if len(shapes := {tuple(tensor.shape) for tensor in (shard.grad, *outputs(shard))}) > 1:
            raise ValueError(f"A weight, its gradient and its state differ in shape: {shapes}.")
        if any(map(outruns_storage, outputs(shard))):
            raise RuntimeError("The storage of the optimizer's state was freed. Restore it first.")
    return _table(fields, left, _SHARD_FIELDS)


@contextmanager
def staged(shard: ParamShard, written: Sequence[Tensor]) -> Iterator[ParamShard]:
    """The shard in row-major form, so that every layout gets the same kernel and the same bits.

    Tensors that share the weight's order of dimensions are viewed, and the others are copied.
    """
    weight = shard.weight
    if not all(map(is_plain, (shard.grad, *outputs(shard)))):
        yield shard
        return
    order = range(weight.ndim) if shard.noise else memory_order(weight)  # Noise goes by index.
    copies: dict[int, tuple[Tensor, Tensor]] = {}

    def conform(tensor: Tensor) -> Tensor:
        view = tensor.permute(*order) if tensor.ndim else tensor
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


def outputs(shard: ParamShard) -> tuple[Tensor, ...]:
    if shard.master is None:
        return (shard.weight, *shard.moments)
    return (shard.weight, *shard.moments, shard.master)


def _table(fields: Sequence[array[int]], left: Iterable[int], width: int) -> Table:
    """One array for each of a row's first fields. The others are zero."""
    taken: Sequence[int] = range(len(fields[0]))
    if refused := set(left):
        taken = [i for i in taken if i not in refused]
        fields = [array("q", [field[i] for i in taken]) for field in fields]
    items = _repeat(0, width * len(taken))
    for place, field in enumerate(fields):
        items[place::width] = field
    return Table((ctypes.c_int64 * len(items)).from_buffer(items), taken, sorted(refused))


def _repeat(value: int, count: int) -> array[int]:
    return array("q", [value]) * count
