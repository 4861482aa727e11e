"""Checks tensors, and lists their addresses for native code. No unchecked pointer gets past."""

from __future__ import annotations

import ctypes
from array import array
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from optim_kernels.operands import Slot

_FORMATS = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}  # As in csrc/formats.h.
_MASTERS = {torch.bfloat16: torch.int16, torch.float16: torch.float32}
_PLAIN = (Tensor, torch.nn.Parameter)  # A subclass may keep its data elsewhere, or have none.
_MOMENTS = 3
_ABSENT = (0, 0)


def integers(values: list[int]) -> ctypes.Array[ctypes.c_int64]:
    return (ctypes.c_int64 * len(values)).from_buffer(array("q", values))


def doubles(values: Iterable[float | Tensor]) -> ctypes.Array[ctypes.c_double]:
    items = array("d", map(float, values))
    return (ctypes.c_double * len(items)).from_buffer(items)


def address(tensor: Tensor) -> int:
    """Where an ordinary tensor starts in host memory; 0 for any other."""
    if type(tensor) in _PLAIN and tensor.is_cpu and tensor.layout is torch.strided:
        return 0 if tensor.is_neg() else tensor.data_ptr()
    return 0


def is_float32(tensor: Tensor) -> bool:
    return tensor.dtype is torch.float32 and address(tensor) != 0


def gradient_row(tensor: Tensor) -> tuple[int, int, int] | None:
    """`Gradient` of csrc/norm.c, or None unless the tensor is dense and of a native format."""
    start, code = address(tensor), _FORMATS.get(tensor.dtype)
    if not start or code is None or not _is_dense(tensor):
        return None
    return tensor.numel(), start, code


def slot_row(slot: Slot, any_order: bool = False) -> list[int] | None:
    """`Slot` of csrc/slot.h, or None unless its tensors are row-major and of native formats.

    With `any_order`, another dense layout will do if all of them share it.
    """
    weight, grad, step, moments, master, noise = slot
    if not address(weight):
        return None
    shape, strides = weight.shape, None
    if not weight.is_contiguous():
        if not (any_order and noise is None and _is_dense(weight)):
            return None
        strides = weight.stride()
    row = [weight.numel(), int(step), 0, 0, 0, 0]
    for tensor in (weight, grad, *moments):
        start, code = _start(tensor, shape, strides), _FORMATS.get(tensor.dtype)
        if not start or code is None:
            return None
        row += start, code
    row += _ABSENT * (_MOMENTS - len(moments))
    if noise is not None:
        row[2:5] = 1, noise.key & 0xFFFFFFFF, noise.offset & 0xFFFFFFFF
    if master is not None:
        row[5] = _start(master, shape, strides)
        if not row[5] or master.dtype is not _MASTERS.get(weight.dtype):
            return None
    return row


def _start(tensor: Tensor, shape: torch.Size, strides: tuple[int, ...] | None) -> int:
    start = address(tensor)
    if not start or tensor.shape != shape:
        return 0
    return start if (tensor.stride() == strides if strides else tensor.is_contiguous()) else 0


def _is_dense(tensor: Tensor) -> bool:
    """Whether the elements fill one stretch of memory, in some order of the dimensions."""
    if tensor.is_contiguous():
        return True
    span = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride != span:
            return False
        span *= size
    return True


def can_stage(slot: Slot) -> bool:
    """Whether nothing but the strides keeps the slot from native code."""
    weight, master = slot.weight, slot.master
    floats = (weight, slot.grad, *slot.moments)
    return (
        all(address(t) and t.shape == weight.shape for t in tensors(slot))
        and all(t.dtype in _FORMATS for t in floats)
        and (master is None or master.dtype is _MASTERS.get(weight.dtype))
    )


@contextmanager
def staged(slot: Slot, written: Sequence[Tensor]) -> Iterator[list[int]]:
    """A row for a slot of odd strides, with copies standing in for the tensors that differ.

    Going through the same kernel, every layout gets the same bits.
    """
    weight = slot.weight
    keeps_order = slot.noise is None and _is_dense(weight) and not weight.is_contiguous()
    strides = weight.stride() if keeps_order else None
    copies: dict[int, Tensor] = {}

    def conform(tensor: Tensor) -> Tensor:
        if id(tensor) not in copies and not _start(tensor, weight.shape, strides):
            shape = tensor.shape
            copy = tensor.new_empty_strided(shape, strides) if strides else tensor.new_empty(shape)
            copies[id(tensor)] = copy.copy_(tensor)
        return copies.get(id(tensor), tensor)

    row = slot_row(slot.view(conform), any_order=True)
    assert row is not None
    yield row
    for tensor in written:
        if id(tensor) in copies:
            tensor.copy_(copies[id(tensor)])


def tensors(slot: Slot) -> tuple[Tensor, ...]:
    return (slot.grad, *outputs(slot))


def outputs(slot: Slot) -> tuple[Tensor, ...]:
    kept = (slot.weight, *slot.moments)
    return kept if slot.master is None else (*kept, slot.master)
