"""What the update kernels take."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from operator import itemgetter
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from optim_kernels.ops.quantization import BLOCK

T = TypeVar("T")
Index = tuple[slice, ...]
"""Ranges of a tensor's leading dimensions, each with both its ends."""

PLAIN_TYPES = frozenset({Tensor, nn.Parameter})
"""Kernels that take addresses serve only these: a subclass may keep its data elsewhere."""


class Noise(NamedTuple):
    """Where a tensor's stochastic rounding draws its bits; see `noise`."""

    key: int
    offset: int = 0
    """Added to each element's row-major index, so that a part draws what the whole would."""
    as_fused: bool = False
    """For checks: torch's operators round to the bits of the fused kernels, which is slow."""


class ParamShard(NamedTuple):
    """One parameter, or a part of one: plain tensors of one shape and device, with any strides."""

    weight: Tensor
    grad: Tensor
    """Only ever read."""
    step: Tensor
    """The number of updates, this one included: an int64 scalar on the weight's device."""
    moments: tuple[Tensor, ...]
    """The rule's state, each in the weight's dtype, in float32 or in int8 codes."""
    master: Tensor | None = None
    """The int16 remainder of a bfloat16 weight, or the float32 copy of a float16 one."""
    noise: Noise | None = None
    """Set where the bfloat16 weight and moments are rounded stochastically."""
    scales: tuple[Tensor | None, ...] = ()
    """From the first moment to the last that is in codes, each one's scales; see `quantization`."""

    def view(
        self,
        view: Callable[[Tensor], Tensor],
        offset: int = 0,
        view_scales: Callable[[Tensor], Tensor] | None = None,
    ) -> ParamShard:
        """The same view of every tensor; it starts `offset` elements into this one."""
        return ParamShard(
            view(self.weight),
            view(self.grad),
            self.step,
            tuple(map(view, self.moments)),
            None if self.master is None else view(self.master),
            self.noise and self.noise._replace(offset=self.noise.offset + offset),
            tuple(None if each is None else (view_scales or view)(each) for each in self.scales),
        )

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        """All that an update may write."""
        extras = (each for each in (self.master, *self.scales) if each is not None)
        return (self.weight, *self.moments, *extras)

    @property
    def row_start(self) -> int | None:
        """The first dimension of a row of codes. None without codes."""
        return next((each.ndim - 1 for each in self.scales if each is not None), None)

    def take(self, index: Index) -> ParamShard:
        """A box of it, which must not cut through a block."""
        shape, start = self.weight.shape, self.row_start
        offset = sum(part.start * math.prod(shape[dim + 1 :]) for dim, part in enumerate(index))
        blocks = None if start is None else itemgetter(scales_index(index, shape, start))
        return self.view(itemgetter(index), offset, blocks)


def cut(shape: Sequence[int], limit: int, deepest: int, above: Index = ()) -> Iterator[Index]:
    """Ranges in row-major order, down to the dimension `deepest`, where they keep blocks whole."""
    dim = len(above)
    inner = math.prod(shape[dim + 1 :])
    unit = BLOCK // math.gcd(BLOCK, inner) if 0 < dim == deepest else 1
    length = max(1, limit // inner // unit) * unit
    for first in range(0, shape[dim], length):
        index = (*above, slice(first, min(first + length, shape[dim])))
        yield from cut(shape, limit, deepest, index) if inner > limit and dim < deepest else [index]


def scales_index(index: Index, shape: Sequence[int], start: int) -> Index:
    """Where the scales of a box of codes lie. Its rows begin at the dimension `start`."""
    if len(index) <= start:
        return index
    part, inner = index[start], math.prod(shape[start + 1 :])
    return (*index[:start], slice(part.start * inner // BLOCK, -(-part.stop * inner // BLOCK)))


class StepDecision(NamedTuple):
    """Whether to skip the step and how to clip it, as scalars on the device: nothing waits."""

    scale: Tensor | None = None
    """float32 factor on every gradient: the clip, and the inverse of any loss scale."""
    skip: Tensor | None = None
    """bool; where true no bit changes. A caller that can read it for free passes None."""

    def write(self, stored: Tensor, value: Tensor) -> None:
        """Copy `value` into `stored`, unless the step is skipped."""
        stored.copy_(value if self.skip is None else torch.where(self.skip, stored, value))


def outruns_storage(tensor: Tensor) -> bool:
    """Whether a plain tensor's storage was freed or shrunk under it. Reading it would crash."""
    if type(tensor) not in PLAIN_TYPES:
        return False
    held, offset = tensor.untyped_storage().nbytes(), tensor.storage_offset()
    if held >= tensor.nbytes and not offset and tensor.is_contiguous():
        return False
    return tensor.numel() > 0 and held < offset * tensor.itemsize + span(tensor)


def span(tensor: Tensor) -> int:
    """The bytes from a tensor's first element to the end of its last."""
    if tensor.is_contiguous():
        return tensor.nbytes
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    last = sum((size - 1) * stride for size, stride in steps)
    return (last + 1) * tensor.itemsize


def memory_order(tensor: Tensor) -> list[int]:
    """The dimensions, from the widest stride to the narrowest."""
    return sorted(range(tensor.ndim), key=tensor.stride().__getitem__, reverse=True)


def chunks(items: Iterable[T], size: Callable[[T], int], limit: int) -> Iterator[list[T]]:
    """Consecutive items up to a total size of `limit`; a larger item comes alone."""
    chunk: list[T] = []
    total = 0
    for item in items:
        if chunk and total + size(item) > limit:
            yield chunk
            chunk, total = [], 0
        chunk.append(item)
        total += size(item)
    if chunk:
        yield chunk
