"""The C functions for a rule that has no kernel of its own.

csrc/packing.c moves its tensors into flat buffers and back, so that torch's operators can step many
at once. csrc/interpreter.c steps them where they are, if the rule is simple arithmetic.
"""

from __future__ import annotations

import ctypes
import enum
import functools
import math
import struct
from array import array
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from ctypes import POINTER, c_bool, c_double, c_int, c_int64, c_void_p
from itertools import accumulate, starmap
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from optim_kernels import _compat
from optim_kernels.backends.addresses import Addresses, interleaved, locate
from optim_kernels.backends.cpu.library import open_library
from optim_kernels.backends.metadata import read
from optim_kernels.backends.portable.backend import Backend
from optim_kernels.ops.columns import FORMATS, UNUSABLE, Column
from optim_kernels.ops.lists import pick
from optim_kernels.ops.noise import periodic_table
from optim_kernels.ops.operands import ParamShard, StepDecision
from optim_kernels.ops.quantization import BLOCK
from optim_kernels.ops.shards import Shards

_PIECE = 1 << 13  # As in csrc/packing.c, which reads so much noise from any offset.


def pack(tensors: Sequence[Tensor], backend: Backend) -> Tensor:
    """The elements of tensors of one dtype, in a new vector."""
    if (column := _addresses(tensors, backend)) is None:
        return torch.cat(list(map(Tensor.flatten, tensors)))
    flat = tensors[0].new_empty(sum(column.sizes))
    _copy(column, flat, backend, unpacks=False)
    return flat


def unpack(flat: Tensor, tensors: Sequence[Tensor], backend: Backend) -> None:
    """Copies what `pack` returned back into the tensors."""
    if (column := _addresses(tensors, backend)) is None:
        parts = flat.view(-1).split(list(map(Tensor.numel, tensors)))
        _compat.foreach_copy_(list(tensors), list(map(Tensor.view_as, parts, tensors)))
        return
    assert (flat.dtype, flat.numel()) == (tensors[0].dtype, sum(column.sizes))
    _copy(column, flat.contiguous(), backend, unpacks=True)
    increment_version(tensors)


class Access(NamedTuple):
    """A flag for the gradient, for the weight and for each moment."""

    reads: bytes
    writes: bytes


class Opcode(enum.IntEnum):
    """As in csrc/interpreter.c. Those from `ADD` on are arithmetic on registers."""

    READ, BORROW, WRITE, CONSTANT, READ_SUM, ADD_UP = range(6)
    ADD, MULTIPLY, DIVIDE, MULTIPLY_ADD, LERP, SQRT, ABS, SIGN, MINIMUM, MAXIMUM = range(6, 16)
    LESS, LESS_EQUAL, EQUAL, WHERE, SECOND = range(16, 21)


class Instruction(NamedTuple):
    """Sets the register `out`, except that `WRITE` and `ADD_UP` read it.

    For `READ`, `BORROW` and `WRITE`, `a` is a tensor's place in `Access`. `BORROW` may skip the
    copy, so that changing the register changes the tensor. For `ADD_UP` and `READ_SUM`, `a` is the
    number of a sum. Pass n over the elements may add up the sums 2n and 2n + 1.
    """

    opcode: Opcode
    out: int
    a: int = 0
    b: int = 0
    c: int = 0
    constant: float = 0.0


MAX_REGISTERS = 64
"""They lie on a thread's stack, and take 4 KiB each."""

_INSTRUCTION = struct.Struct("5id")


def assemble(instructions: Sequence[Instruction]) -> bytes:
    return b"".join(starmap(_INSTRUCTION.pack, instructions))


class _Table(ctypes.Structure):
    _fields_ = (
        ("rows", c_void_p),
        ("streams", c_int64),
        ("noise", c_void_p),
        ("grad_scale", c_double),
    )


class _Window(ctypes.Structure):
    _fields_ = (
        ("table", POINTER(_Table)),
        ("flat", c_void_p),
        ("stride", c_int64),
        ("members", c_void_p),
        ("starts", c_void_p),
        ("count", c_int64),
        ("begin", c_int64),
        ("end", c_int64),
    )


class Scratch:
    """The memory that all `Float32Buffers` of one step share: a row for each tensor of a shard."""

    def __init__(self) -> None:
        self.rows = torch.empty(0, 0, dtype=torch.float32, device="cpu")
        self._views: dict[tuple[int, tuple[int, ...]], ParamShard] = {}

    def view(self, streams: int, shape: tuple[int, ...]) -> ParamShard:
        """The first rows as a gradient, a weight and moments. Growing frees the earlier views."""
        if (streams, shape) not in self._views:
            count, (height, width) = math.prod(shape), self.rows.shape
            if streams > height or count > width:
                stride = -(-count // 1024) * 1024 + 80  # The rows then use different cache sets.
                self.rows = self.rows.new_empty(max(streams, height), max(stride, width))
                self._views.clear()
            grad, weight, *moments = self.rows[:streams, :count].view(streams, *shape).unbind()
            step = weight.new_zeros((), dtype=torch.int64)
            self._views[streams, shape] = ParamShard(weight, grad, step, tuple(moments))
        return self._views[streams, shape]


class Float32Buffers:
    """Shows parts of some shards as float32 tensors that stay in the CPU's cache.

    The C functions clip, convert and quantize many times faster than torch's operators, compiled or
    not, and give the same results. Make one for each step: it holds the tensors' addresses.
    """

    def __init__(
        self, shards: Shards, decision: StepDecision, backend: Backend, scratch: Scratch
    ) -> None:
        self._shards, self._decision, self._scratch = shards, decision, scratch
        self._device, self._native = backend.device, _library(backend.name)
        self._streams = 2 + len(shards.moments)

    @functools.cached_property
    def _located(self) -> Addresses:
        return locate(self._shards, self._device)

    @functools.cached_property
    def _left(self) -> frozenset[int]:
        return frozenset(self._located.left)

    @functools.cached_property
    def _rows(self) -> array[int]:
        """One `Row` of csrc/packing.h for each shard."""
        at = self._located
        fields = [at.weights.sizes, at.steps.addresses, *(at.noises or [None] * 3), at.widths]
        fields.append(at.masters.addresses if at.masters else None)
        scales = [None, None, *(each.addresses for each in at.scales)]
        for place, column in enumerate([at.grads, at.weights, *at.moments]):
            fields += (
                column.addresses,
                column.formats,
                scales[place] if place < len(scales) else None,
            )
        return interleaved(fields)

    @functools.cached_property
    def _table(self) -> object:
        """A pointer, for the C functions."""
        noise, scale = periodic_table(self._device, _PIECE + BLOCK), self._decision.scale
        factor = 1.0 if scale is None else float(scale)
        return ctypes.pointer(_Table(_address(self._rows), self._streams, noise.data_ptr(), factor))

    def takes(self, members: Sequence[int]) -> bool:
        """Whether the C functions are there, and can read the shards at these positions."""
        return bool(self._native) and not self._decision.skip and self._left.isdisjoint(members)

    @contextmanager
    def widened(
        self, members: Sequence[int], shape: tuple[int, ...], begin: int, access: Access
    ) -> Iterator[ParamShard]:
        """Yields a float32 shard with a clipped gradient, and then stores what was written to it.

        Args:
            members: The positions of shards that it `takes`. Several are taken whole, end to end.
            shape: The shape to give their elements.
            begin: Where the part of a single shard starts, at the start of a quantization block.
            access: Which tensors to load, and which to store. The others hold anything.
        """
        assert self._native
        assert len(access.reads) == len(access.writes) == self._streams
        shard = self._scratch.view(self._streams, shape)
        sizes = pick(self._located.weights.sizes, members)
        lengths = sizes if len(members) > 1 else [math.prod(shape)]
        assert sum(lengths) == math.prod(shape)
        rows, starts = array("q", members), array("q", accumulate(lengths, initial=0))
        flat, threads = self._scratch.rows, torch.get_num_threads()
        window = _Window(
            self._table, flat.data_ptr(), flat.stride(0), *map(_address, (rows, starts))
        )
        window.count, window.begin, window.end = len(members), begin, begin + max(lengths)
        self._native.transfer_window(threads, window, access.reads, False)
        yield shard._replace(step=self._shards.steps[members[0]])
        self._native.transfer_window(threads, window, access.writes, True)
        if access.writes[1]:
            increment_version(pick(self._shards.weights, members))

    def interpret(self, members: Sequence[int], passes: Sequence[bytes]) -> None:
        """Runs the assembled instructions of each pass on some shards that it `takes`."""
        assert self._native
        count, sizes = len(members), self._located.weights.sizes
        own = sizes if members == range(len(sizes)) else array("q", pick(sizes, members))
        rows = interleaved([own, array("q", members)])
        sums = array("d", [0.0]) * (2 * count * len(passes))
        for number, code in enumerate(passes):
            length = len(code) // _INSTRUCTION.size
            operands = self._table, _address(rows), count, code, length, _address(sums)
            self._native.interpret(torch.get_num_threads(), *operands, number)
        increment_version(pick(self._shards.weights, members))


def _address(values: array[int] | array[float]) -> int:
    return values.buffer_info()[0]


def _addresses(tensors: Sequence[Tensor], backend: Backend) -> Column | None:
    """None where the C function cannot take these tensors."""
    if _library(backend.name) is None:
        return None
    column = read(tensors, backend.device)
    return (
        None if column.outside({FORMATS.get(tensors[0].dtype, UNUSABLE)} - {UNUSABLE}) else column
    )


def _copy(column: Column, flat: Tensor, backend: Backend, unpacks: bool) -> None:
    native = _library(backend.name)
    assert native
    addresses, sizes = _address(column.addresses), _address(column.sizes)
    native.copy_packed(len(column.sizes), addresses, sizes, flat.itemsize, flat.data_ptr(), unpacks)


@functools.cache
def _library(backend: str) -> ctypes.CDLL | None:
    """The C functions of the back end with this name, if it has any."""
    kind, _, instruction_set = backend.partition("/")
    if kind != "cpu":
        return None
    library = open_library(instruction_set)
    library.copy_packed.argtypes = c_int64, c_void_p, c_void_p, c_int64, c_void_p, c_bool
    library.transfer_window.argtypes = c_int, POINTER(_Window), c_void_p, c_bool
    library.interpret.argtypes = c_int, POINTER(_Table), *(c_void_p, c_int64) * 3
    return library
