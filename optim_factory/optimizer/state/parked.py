"""Copies of tensors that take no memory on the tensors' device."""

from __future__ import annotations

import contextlib
import ctypes
import tempfile
from collections.abc import Iterator, Sequence
from typing import IO, NamedTuple

import torch
from torch import Tensor

from optim_factory.errors import logger
from optim_kernels.ops.operands import is_plain


class _InFile(NamedTuple):
    file: IO[bytes]
    offset: int
    shape: torch.Size
    dtype: torch.dtype

    @classmethod
    def append(cls, file: IO[bytes], tensor: Tensor) -> _InFile:
        entry, dense = cls(file, file.tell(), tensor.shape, tensor.dtype), tensor.contiguous()
        file.write(_memory_of(dense))
        file.flush()
        return entry

    def read(self) -> Tensor:
        tensor = torch.empty(self.shape, dtype=self.dtype, device="cpu")
        self.file.seek(self.offset)
        self.file.readinto(_memory_of(tensor))  # type: ignore[attr-defined]
        return tensor


def _memory_of(dense: Tensor) -> ctypes.Array[ctypes.c_char]:
    """Valid while the tensor lives. A tensor gives no buffer of its own without NumPy."""
    return (ctypes.c_char * dense.nbytes).from_address(dense.data_ptr())


class Parked:
    """A context manager. Iterating gives the copies, one at a time and as often as needed.

    An accelerator's tensors are kept in host memory, and the CPU's in a temporary file.
    """

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._file: IO[bytes] | None = None
        self._copies: list[Tensor | _InFile]
        try:
            self._copies = list(map(self._park, tensors))
        except OSError as error:
            logger.warning("The live weights stay in memory: no temporary file (%s).", error)
            self._close()
            self._copies = [tensor.clone() for tensor in tensors]

    def _park(self, tensor: Tensor) -> Tensor | _InFile:
        if not (tensor.is_cpu and is_plain(tensor)):
            return tensor.to("cpu", copy=True)
        self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115
        return _InFile.append(self._file, tensor)

    def __iter__(self) -> Iterator[Tensor]:
        return (copy.read() if isinstance(copy, _InFile) else copy for copy in self._copies)

    def __enter__(self) -> Parked:
        return self

    def __exit__(self, *_: object) -> None:
        self._close()

    def _close(self) -> None:
        if self._file:
            with contextlib.suppress(OSError):  # On a full disk, closing repeats the failed write.
                self._file.close()
