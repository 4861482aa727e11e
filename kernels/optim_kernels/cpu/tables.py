"""Checks tensors, and lists their addresses for native code. No unchecked pointer gets past."""

from __future__ import annotations

import ctypes
import math
from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from torch import Tensor

from optim_kernels.cpu.columns import (
    BFLOAT16,
    FLOAT16,
    FLOAT32,
    FORMATS,
    INT8,
    INT16,
    INT64,
    is_plain,
    read,
)
from optim_kernels.operands import ParamShard, memory_order, outruns_storage
from optim_kernels.quantization import BLOCK

_FLOATS = {FLOAT32, BFLOAT16, FLOAT16}
_MASTERS = {BFLOAT16: INT16, FLOAT16: FLOAT32}
_ARRAY_FIELDS, _SHARD_FIELDS = 16, 19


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
    for weight, grad, step, moments, _, _, _ in shards:  # Shard by shard, as in memory.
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
    coded = {i: shard for i, shard in enumerate(shards) if shard.scales}
    for place, column in enumerate((weights, *others), -2):  # The first moment is at place 0.
        fields += column.addresses, column.formats
        in_codes = {i for i, shard in coded.items() if 0 <= place < len(shard.scales)}
        left += set(column.misfits(weights.sizes, _FLOATS)) - in_codes
        left += in_codes.intersection(column.misfits(weights.sizes, {INT8})) if in_codes else ()
    gap = len(fields) - 2 * averages
    fields[gap:gap] = [_repeat(0, count)] * (_ARRAY_FIELDS - len(fields))
    if coded:
        fields += (_repeat(0, count) for _ in range(_SHARD_FIELDS - _ARRAY_FIELDS))
        left += _add_scales(coded, *fields[_ARRAY_FIELDS:])
    for shard in (shards[i] for i in set(left)):
        arrays = shard.grad, *outputs(shard._replace(scales=()))
        if len(shapes := {tuple(tensor.shape) for tensor in arrays}) > 1:
            raise ValueError(f"A weight, its gradient and its state differ in shape: {shapes}.")
        if any(map(outruns_storage, outputs(shard))):
            raise RuntimeError("The storage of the optimizer's state was freed. Restore it first.")
    return _table(fields, left, _SHARD_FIELDS)


def _add_scales(
    shards: Mapping[int, ParamShard], widths: array[int], *addresses: array[int]
) -> list[int]:
    """Fills in the last fields of these rows. Returns those whose scales do not fit."""
    misfits = []
    for i, shard in shards.items():
        scales = [each for each in shard.scales if each is not None]
        shape, start = shard.weight.shape, scales[0].ndim - 1
        widths[i] = math.prod(shape[start:])
        blocks = math.prod(shape[:start]) * -(-widths[i] // BLOCK)
        column = read(scales)
        wanted = _repeat(blocks, len(shard.scales))
        if len(scales) < len(shard.scales) or column.misfits(wanted, {BFLOAT16}):
            misfits.append(i)
        for field, address in zip(addresses, column.addresses, strict=False):
            field[i] = address
    return misfits


@contextmanager
def staged(shard: ParamShard, written: Sequence[Tensor]) -> Iterator[ParamShard]:
    """The shard in row-major form, so that every layout gets the same kernel and the same bits.

    Tensors that share the weight's order of dimensions are viewed, and the others are copied.
    """
    weight = shard.weight
    if not all(map(is_plain, (shard.grad, *outputs(shard)))):
        yield shard
        return
    order = None if shard.noise or shard.scales else memory_order(weight)  # Those go by index.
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


def outputs(shard: ParamShard) -> tuple[Tensor, ...]:
    if shard.master is None and not shard.scales:
        return (shard.weight, *shard.moments)
    extras = (each for each in (shard.master, *shard.scales) if each is not None)
    return (shard.weight, *shard.moments, *extras)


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
