"""What native code must know of a list of tensors. With thousands, this is much of a step."""

from __future__ import annotations

import contextlib
import ctypes
import functools
from array import array
from collections.abc import Callable, Sequence
from ctypes import PYFUNCTYPE, c_char_p, c_int64, c_void_p, py_object
from typing import NamedTuple

import torch
from torch import Tensor

from optim_kernels.cpu.library import open_library
from optim_kernels.operands import PLAIN_TYPES

UNUSABLE, FLOAT32, BFLOAT16, FLOAT16, INT16, INT64, INT8 = range(-1, 6)  # As in csrc/formats.h.
FORMATS = {
    torch.float32: FLOAT32,
    torch.bfloat16: BFLOAT16,
    torch.float16: FLOAT16,
    torch.int16: INT16,
    torch.int64: INT64,
    torch.int8: INT8,
}


class Column(NamedTuple):
    """A format is UNUSABLE unless the tensor is a plain row-major array in host memory."""

    addresses: array[int]
    sizes: array[int]
    formats: array[int]

    def deal(self, count: int) -> list[Column]:
        """Every `count`-th tensor, from each start."""
        return [Column(*(facts[start::count] for facts in self)) for start in range(count)]

    def misfits(self, sizes: array[int], formats: set[int]) -> list[int]:
        """The indices of the tensors that have another size or format."""
        if self.sizes == sizes and formats.issuperset(self.formats):
            return []
        facts = enumerate(zip(self.sizes, sizes, self.formats, strict=True))
        return [i for i, (size, wanted, code) in facts if size != wanted or code not in formats]


def read(tensors: Sequence[Tensor]) -> Column:
    column = Column(*(array("q", [0]) * len(tensors) for _ in Column._fields))
    describe = _native_reader()
    # DLPack says nothing of subclasses or lazy negation, and raises on sparse or meta tensors.
    if (
        describe
        and PLAIN_TYPES.issuperset(map(type, tensors))
        and not any(map(Tensor.is_neg, tensors))
    ):
        with contextlib.suppress(BufferError, RuntimeError):
            describe(tuple(tensors), len(tensors), *(facts.buffer_info()[0] for facts in column))
            return column
    for i, tensor in enumerate(tensors):
        usable = is_plain(tensor) and tensor.is_contiguous() and not tensor.is_neg()
        column.addresses[i] = address = tensor.data_ptr() if usable else 0
        column.sizes[i] = size = tensor.numel()
        column.formats[i] = FORMATS.get(tensor.dtype, UNUSABLE) if address and size else UNUSABLE
    return column


def is_plain(tensor: Tensor) -> bool:
    return type(tensor) in PLAIN_TYPES and tensor.is_cpu and tensor.layout is torch.strided


@functools.cache
def _native_reader() -> Callable[..., None] | None:
    """None where torch has no DLPack exchange table. A PYFUNCTYPE keeps the GIL."""
    capsule = getattr(Tensor, "__dlpack_c_exchange_api__", None)
    if type(capsule).__name__ != "PyCapsule":
        return None
    unwrap = PYFUNCTYPE(c_void_p, py_object, c_char_p)(("PyCapsule_GetPointer", ctypes.pythonapi))
    exchange, library = unwrap(capsule, b"dlpack_exchange_api"), open_library("plain")
    if not library.knows_exchange(exchange):
        return None
    signature = PYFUNCTYPE(None, c_void_p, c_void_p, py_object, c_int64, *[c_void_p] * 3)
    get_item = ctypes.cast(ctypes.pythonapi.PyTuple_GetItem, c_void_p)
    return functools.partial(signature(("describe", library)), exchange, get_item)
