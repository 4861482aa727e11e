"""Reads the `Column` of a list of tensors on any device: in C where that is built, else in Python.

It is read anew at each step, so a replaced or freed tensor is noticed and none is kept alive.
"""

from __future__ import annotations

import ctypes
import functools
import os
from collections.abc import Callable, Sequence
from ctypes import PYFUNCTYPE, c_int64, c_void_p, py_object

import torch
from torch import Tensor

from optim_kernels import _compat
from optim_kernels.backends.cpu.library import instruction_sets, open_library
from optim_kernels.ops.columns import (
    ABSENT,
    ALL_FORMATS,
    FORMATS,
    UNUSABLE,
    Column,
    Described,
    repeated,
)
from optim_kernels.ops.operands import PLAIN_TYPES, is_plain

_GETTERS = "dtype device_type device_index dim storage_offset storage_size data_ptr sizes strides"


def read(tensors: Sequence[Tensor | None], device: torch.device) -> Column:
    """The tensors' metadata. A tensor that is not on `device` has the format UNUSABLE."""
    if isinstance(tensors, Described) and tensors.device == device:
        return tensors.column
    like = torch.empty(0, device=device)
    is_native = type(like) is Tensor and os.environ.get("OPTIM_KERNEL") != "portable"
    describe = native_reader() if is_native else None
    return _read_natively(describe, tensors, like) if describe else _read_in_python(tensors, like)


def _read_natively(
    describe: Callable[..., int], tensors: Sequence[Tensor | None], like: Tensor
) -> Column:
    zeros = repeated(0, len(tensors))
    facts = zeros, zeros[:], zeros[:], zeros[:]
    items = tensors if isinstance(tensors, list) else list(tensors)
    bits = describe(items, len(items), like, *[each.buffer_info()[0] for each in facts])
    return Column(*facts, _formats_of(bits))


def _read_in_python(tensors: Sequence[Tensor | None], like: Tensor) -> Column:
    addresses, sizes, formats, shapes = (repeated(0, len(tensors)) for _ in range(4))
    device = like.device if type(like) is Tensor else None  # Under a fake mode nothing is usable.
    for i, tensor in enumerate(tensors):
        formats[i] = ABSENT if tensor is None else UNUSABLE
        if tensor is None or not (is_plain(tensor) and tensor.device == device):
            continue
        code, size = FORMATS.get(tensor.dtype), tensor.numel()
        if code is None or not (size and tensor.is_contiguous()) or tensor.is_neg():
            continue
        end = (tensor.storage_offset() + size) * tensor.itemsize
        if end <= tensor.untyped_storage().nbytes() and (address := tensor.data_ptr()):
            addresses[i], sizes[i], formats[i], shapes[i] = address, size, code, hash(tensor.shape)
    return Column(addresses, sizes, formats, shapes, frozenset(formats))


@functools.cache
def _formats_of(bits: int) -> frozenset[int]:
    return frozenset(each for place, each in enumerate(ALL_FORMATS) if bits >> place & 1)


@functools.cache
def native_reader() -> Callable[..., int] | None:
    """The C reader, or None if it is not built or misreads this release's tensors."""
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
    """The struct `Interface` of cpu/csrc/describe.c, or None if torch lacks a part of it."""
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
