"""What a kernel that takes addresses must know of each tensor in a list.

Everything is read afresh at each step, so no edit goes unseen and no tensor is kept alive. Native
code does the reading, since with thousands of tensors Python would take most of the step.
"""

from __future__ import annotations

import ctypes
import functools
import os
from array import array
from collections.abc import Callable, Collection, Iterable, Sequence
from ctypes import PYFUNCTYPE, c_int64, c_void_p, py_object
from typing import Any, NamedTuple

import torch
from torch import Tensor

from optim_kernels import _compat
from optim_kernels.ops.operands import PLAIN_TYPES, outruns_storage

# As in cpu/csrc/formats.h. None is ABSENT.
ABSENT, UNUSABLE, FLOAT32, BFLOAT16, FLOAT16, INT16, INT64, INT8 = _CODES = range(-2, 6)
FORMATS = {
    torch.float32: FLOAT32,
    torch.bfloat16: BFLOAT16,
    torch.float16: FLOAT16,
    torch.int16: INT16,
    torch.int64: INT64,
    torch.int8: INT8,
}
FLOATS = frozenset({FLOAT32, BFLOAT16, FLOAT16})
USABLE = frozenset(FORMATS.values())


class Column(NamedTuple):
    """Only a plain row-major array that has elements, within its storage, has a usable format.

    The other facts of any other tensor are zero.
    """

    addresses: array[int]
    sizes: array[int]
    formats: array[int]
    shapes: array[int]
    """A hash of each."""
    found: frozenset[int]
    """The formats that occur, and in a part of a column perhaps more."""

    def outside(self, formats: Collection[int]) -> list[int]:
        """The indices of the tensors in any other format."""
        if self.found.issubset(formats):
            return []
        return [i for i, code in enumerate(self.formats) if code not in formats]

    def misfits(self, like: Column, formats: Collection[int]) -> list[int]:
        """Those, and the tensors that are shaped unlike their counterparts."""
        if self.shapes == like.shapes:
            return self.outside(formats)
        facts = enumerate(zip(self.formats, self.shapes, like.shapes, strict=True))
        return [i for i, (f, a, b) in facts if f not in formats or (a != b and f != ABSENT)]


class Described(list[Any]):
    """Tensors with their column, which `read` then reuses. Keep it for one step, and unchanged."""

    def __init__(self, tensors: Iterable[Any], device: torch.device, column: Column) -> None:
        super().__init__(tensors)
        self.device, self.column = device, column

    def part(self, span: slice) -> Described:
        addresses, sizes, formats, shapes, found = self.column
        column = Column(addresses[span], sizes[span], formats[span], shapes[span], found)
        return Described(self[span], self.device, column)


def repeated(value: int, count: int) -> array[int]:
    return array("q", [value]) * count


def read(tensors: Sequence[Tensor | None], device: torch.device) -> Column:
    """A tensor on another device is unusable."""
    if isinstance(tensors, Described) and tensors.device == device:
        return tensors.column
    like = torch.empty(0, device=device)
    is_native = type(like) is Tensor and os.environ.get("OPTIM_KERNEL") != "portable"
    describe = _native_reader() if is_native else None
    return _read_natively(describe, tensors, like) if describe else _read_in_python(tensors, like)


def _read_natively(
    describe: Callable[..., int], tensors: Sequence[Tensor | None], like: Tensor
) -> Column:
    facts = addresses, sizes, formats, shapes = [repeated(0, len(tensors)) for _ in range(4)]
    items = tensors if isinstance(tensors, list) else list(tensors)
    bits = describe(items, len(items), like, *(each.buffer_info()[0] for each in facts))
    return Column(addresses, sizes, formats, shapes, _formats_of(bits))


def _read_in_python(tensors: Sequence[Tensor | None], like: Tensor) -> Column:
    addresses, sizes, formats, shapes = (repeated(0, len(tensors)) for _ in range(4))
    device = like.device if type(like) is Tensor else None  # Under a fake mode nothing is usable.
    for i, tensor in enumerate(tensors):
        if tensor is None or not _is_array(tensor, device):
            formats[i] = ABSENT if tensor is None else UNUSABLE
            continue
        addresses[i], sizes[i] = tensor.data_ptr(), tensor.numel()
        formats[i], shapes[i] = FORMATS[tensor.dtype], hash(tensor.shape)
    return Column(addresses, sizes, formats, shapes, frozenset(formats))


def is_plain(tensor: Tensor) -> bool:
    return type(tensor) in PLAIN_TYPES and tensor.layout is torch.strided


def _is_array(tensor: Tensor, device: torch.device | None) -> bool:
    return (
        is_plain(tensor)
        and (tensor.device == device and tensor.dtype in FORMATS)
        and (tensor.is_contiguous() and not tensor.is_neg())
        and (tensor.numel() > 0 and not outruns_storage(tensor) and tensor.data_ptr() != 0)
    )


@functools.cache
def _formats_of(bits: int) -> frozenset[int]:
    return frozenset(code for place, code in enumerate(_CODES) if bits >> place & 1)


_GETTERS = "dtype device_type device_index dim storage_offset storage_size data_ptr sizes strides"


@functools.cache
def _native_reader() -> Callable[..., int] | None:
    """None without the native library, or where torch is laid out in a way that we do not know."""
    # The CPU back end holds the library, and itself imports this module.
    from optim_kernels.backends.cpu.library import instruction_sets, open_library

    if not (instruction_sets() and (interface := _interface())):
        return None
    # A PYFUNCTYPE keeps the GIL.
    signature = PYFUNCTYPE(c_int64, c_void_p, py_object, c_int64, py_object, *[c_void_p] * 4)
    describe = functools.partial(signature(("describe", open_library("plain"))), interface)
    x = torch.empty(3, 5, dtype=torch.float32, device="cpu")
    samples = [x, x[1:], x.T, None, *(torch.empty_like(x, dtype=dtype) for dtype in FORMATS)]
    agrees = _read_natively(describe, samples, x)[:3] == _read_in_python(samples, x)[:3]
    return describe if agrees else None


def _interface() -> ctypes.Array[c_int64] | None:
    """`Interface` of cpu/csrc/describe.c."""
    library, offset = ctypes.CDLL(_compat.TORCH_EXTENSION), _compat.tensor_offset()
    try:
        getters = [library[f"aoti_torch_get_{name}"] for name in _GETTERS.split()]
        getters.append(getattr(library, "aoti_torch_get_layout", 0))  # type: ignore[arg-type]
        functions = *getters, library[_compat.IS_NEG_SYMBOL], ctypes.pythonapi.PyList_GetItem
        dtypes = [library[f"aoti_torch_dtype_{str(d).removeprefix('torch.')}"]() for d in FORMATS]
        strided = library.aoti_torch_layout_strided()
    except AttributeError:
        return None
    if offset is None or ctypes.sizeof(c_void_p) != ctypes.sizeof(c_int64):
        return None
    fields = (
        *(ctypes.cast(function, c_void_p).value or 0 for function in functions),
        *map(id, (None, *PLAIN_TYPES)),
        object.__basicsize__ - ctypes.sizeof(c_void_p),  # A Python object's type comes last.
        offset,
        strided,
        *dtypes,
    )
    return (c_int64 * len(fields))(*fields)
