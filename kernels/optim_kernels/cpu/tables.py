"""Checks tensors, and lists their addresses for native code. No unchecked pointer gets past.

A table is built column by column: with thousands of tensors, this is most of a step's time.
"""

from __future__ import annotations

import ctypes
from array import array
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from optim_kernels.operands import Slot

_FORMATS = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}  # As in csrc/formats.h.
_MASTERS = {torch.bfloat16: torch.int16, torch.float16: torch.float32}
_PLAIN = {Tensor, torch.nn.Parameter}  # A subclass may keep its data elsewhere, or have none.
_STRIDED = torch.strided
_SLOT_FIELDS = 16
_REFUSED = -1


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
    return tensor.dtype is torch.float32 and _addresses([tensor], [tensor.numel()]) != [_REFUSED]


def step_table(steps: Sequence[Tensor]) -> Table:
    sizes = [1 if step.dtype is torch.int64 else _REFUSED for step in steps]
    return _table({0: _addresses(steps, sizes)}, width=1)


def gradient_table(tensors: Sequence[Tensor]) -> Table:
    """`Gradient` of csrc/norm.c."""
    sizes = [tensor.numel() for tensor in tensors]
    return _table({0: sizes, 1: _addresses(tensors, sizes), 2: _formats(tensors)}, width=3)


def slot_table(slots: Sequence[Slot]) -> Table:
    """`Slot` of csrc/slot.h, for those that are row-major. All have equally many moments."""
    weights = [slot.weight for slot in slots]
    sizes = [weight.numel() for weight in weights]
    columns: dict[int, list[Any]] = {0: sizes, 1: [slot.step.item() for slot in slots]}
    if any(noises := [slot.noise for slot in slots]):
        columns[2] = [noise is not None for noise in noises]
        columns[3] = [noise.key & 0xFFFFFFFF if noise else 0 for noise in noises]
        columns[4] = [noise.offset & 0xFFFFFFFF if noise else 0 for noise in noises]
    if masters := {i: slot.master for i, slot in enumerate(slots) if slot.master is not None}:
        columns[5] = [0] * len(slots)
        starts = _addresses(masters.values(), [sizes[i] for i in masters])
        for (i, master), start in zip(masters.items(), starts, strict=True):
            columns[5][i] = start if master.dtype is _MASTERS.get(weights[i].dtype) else _REFUSED
    moments = [[slot.moments[i] for slot in slots] for i in range(len(slots[0].moments))]
    for index, tensors in enumerate([weights, [slot.grad for slot in slots], *moments]):
        columns[6 + 2 * index] = _addresses(tensors, sizes)
        columns[7 + 2 * index] = _formats(tensors)
    table = _table(columns, _SLOT_FIELDS)
    for slot in (slots[i] for i in table.left):
        if len(shapes := {tuple(tensor.shape) for tensor in (slot.grad, *outputs(slot))}) > 1:
            raise ValueError(f"A weight, its gradient and its state differ in shape: {shapes}.")
    return table


@contextmanager
def staged(slot: Slot, written: Sequence[Tensor]) -> Iterator[Slot]:
    """The slot in row-major form, so that every layout gets the same kernel and the same bits.

    Tensors that share the weight's order of dimensions are viewed, and the others are copied.
    """
    weight = slot.weight
    if not all(map(_is_plain, (slot.grad, *outputs(slot)))):
        yield slot
        return
    order = range(weight.ndim) if slot.noise else _memory_order(weight)  # Noise goes by index.
    copies: dict[int, tuple[Tensor, Tensor]] = {}

    def conform(tensor: Tensor) -> Tensor:
        view = tensor.permute(*order) if tensor.ndim else tensor
        if view.is_contiguous() and not view.is_neg():
            return view
        if id(tensor) not in copies:
            copies[id(tensor)] = view, view.resolve_neg().contiguous()
        return copies[id(tensor)][1]

    yield slot.view(conform)
    for view, copy in (copies[id(tensor)] for tensor in written if id(tensor) in copies):
        view.copy_(copy)


def in_memory_order(tensor: Tensor) -> Tensor:
    """The same elements, in a tensor that is row-major; a view wherever they are dense."""
    if not (_is_plain(tensor) and tensor.ndim and tensor.dtype in _FORMATS):
        return tensor
    return tensor.permute(_memory_order(tensor)).resolve_neg().contiguous()


def outputs(slot: Slot) -> tuple[Tensor, ...]:
    if slot.master is None:
        return (slot.weight, *slot.moments)
    return (slot.weight, *slot.moments, slot.master)


def _table(columns: dict[int, list[int]], width: int) -> Table:
    """Columns go by their place in a row; the places without one hold zeros."""
    count = len(columns[0])
    taken: Sequence[int] = range(count)
    left = []
    if any(_REFUSED in column for column in columns.values()):
        usable = [_REFUSED not in row for row in zip(*columns.values(), strict=True)]
        taken, left = [i for i in taken if usable[i]], [i for i in taken if not usable[i]]
        columns = {place: [column[i] for i in taken] for place, column in columns.items()}
    items = array("q", [0]) * (width * len(taken))
    for place, column in columns.items():
        items[place::width] = array("q", column)
    return Table((ctypes.c_int64 * len(items)).from_buffer(items), taken, left)


def _addresses(tensors: Iterable[Tensor], sizes: Iterable[int]) -> list[int]:
    """Where each starts, if it is `size` elements in a row in host memory. `_is_plain`, inlined."""
    return [
        (tensor.data_ptr() or _REFUSED)
        if type(tensor) in _PLAIN
        and tensor.is_cpu
        and tensor.layout is _STRIDED
        and tensor.is_contiguous()
        and tensor.numel() == size
        and not tensor.is_neg()
        else _REFUSED
        for tensor, size in zip(tensors, sizes, strict=True)
    ]


def _formats(tensors: Iterable[Tensor]) -> list[int]:
    return [_FORMATS.get(tensor.dtype, _REFUSED) for tensor in tensors]


def _is_plain(tensor: Tensor) -> bool:
    return type(tensor) in _PLAIN and tensor.is_cpu and tensor.layout is _STRIDED


def _memory_order(tensor: Tensor) -> list[int]:
    return sorted(range(tensor.ndim), key=tensor.stride().__getitem__, reverse=True)
