"""Moves tensors into flat buffers and back, for a rule that has no kernel. See csrc/packing.c."""

from __future__ import annotations

import ctypes
import functools
import math
from array import array
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from ctypes import POINTER, c_bool, c_double, c_int, c_int64, c_void_p
from itertools import accumulate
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


class _Window(ctypes.Structure):
    _fields_ = (
        ("table", c_void_p),
        ("streams", c_int64),
        ("noise", c_void_p),
        ("grad_scale", c_double),
        ("flat", c_void_p),
        ("stride", c_int64),
        ("members", POINTER(c_int64)),
        ("starts", POINTER(c_int64)),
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
    def _table(self) -> array[int]:
        """One `Row` of csrc/packing.c for each shard."""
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
        shard = self._view(*shape)._replace(step=self._shards.steps[members[0]])
        sizes = pick(self._located.weights.sizes, members)
        lengths = sizes if len(members) > 1 else [math.prod(shape)]
        assert sum(lengths) == math.prod(shape)
        window, transfer = self._window(members, lengths, access)
        window.begin, window.end = begin, begin + max(lengths)
        transfer(access.reads, False)
        yield shard
        transfer(access.writes, True)
        if access.writes[1]:
            increment_version(pick(self._shards.weights, members))

    def sweep(self, member: int, limit: int, access: Access) -> Iterator[ParamShard]:
        """`widened` for each run of one large shard, with less overhead.

        Runs of one length are given as the same tensors, and without the shard's `step`.
        """
        size, width = self._located.weights.sizes[member], self._located.widths[member]
        limit = max(BLOCK, limit)
        self._view(limit)
        window, transfer = self._window([member], [limit], access)
        begin = 0
        while begin < size:
            end = min(begin + limit, size)
            end -= end % width % BLOCK if width else 0
            window.begin, window.end = begin, end
            transfer(access.reads, False)
            yield self._view(end - begin)
            transfer(access.writes, True)
            begin = end
        increment_version(self._shards.weights[member])

    def _window(
        self, members: Sequence[int], lengths: Sequence[int], access: Access
    ) -> tuple[_Window, Callable[[bytes, bool], None]]:
        """A window on the scratch as it is now, and the function that converts its streams."""
        assert self._native
        assert len(access.reads) == len(access.writes) == self._streams
        flat, scale = self._scratch.rows, self._decision.scale
        window = _Window(
            streams=self._streams,
            flat=flat.data_ptr(),
            stride=flat.stride(0),
        )
        window.table, window.count = self._table.buffer_info()[0], len(members)
        window.noise = periodic_table(flat.device, _PIECE + BLOCK).data_ptr()
        window.grad_scale = 1.0 if scale is None else float(scale)
        window.members = (c_int64 * len(members)).from_buffer(array("q", members))
        starts = array("q", accumulate(lengths, initial=0))
        window.starts = (c_int64 * len(starts)).from_buffer(starts)
        threads = torch.get_num_threads()
        return window, functools.partial(
            self._native.transfer_window, threads, ctypes.byref(window)
        )

    def _view(self, *shape: int) -> ParamShard:
        return self._scratch.view(self._streams, shape)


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
    addresses, sizes = column.addresses.buffer_info()[0], column.sizes.buffer_info()[0]
    native.copy_packed(len(column.sizes), addresses, sizes, flat.itemsize, flat.data_ptr(), unpacks)


@functools.cache
def _library(backend: str) -> ctypes.CDLL | None:
    """The C functions of the back end with this name, if it has any."""
    kind, _, instruction_set = backend.partition("/")
    if kind != "cpu":
        return None
    library = open_library(instruction_set)
    library.copy_packed.argtypes = c_int64, c_void_p, c_void_p, c_int64, c_void_p, c_bool
    library.transfer_window.argtypes = c_int, c_void_p, c_void_p, c_bool
    return library
