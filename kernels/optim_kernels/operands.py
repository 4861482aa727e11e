"""What the update kernels take."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from operator import itemgetter
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor, nn

T = TypeVar("T")

PLAIN_TYPES = frozenset({Tensor, nn.Parameter})
"""Kernels that take addresses serve only these: a subclass may keep its data elsewhere."""


class Noise(NamedTuple):
    """Where a tensor's stochastic rounding draws its bits; see `precision.random_bits`."""

    key: int
    offset: int = 0
    """Added to each element's row-major index, so that a part draws what the whole would."""


class ParamShard(NamedTuple):
    """One parameter, or a part of one: plain tensors of one shape and device, with any strides."""

    weight: Tensor
    grad: Tensor
    """Only ever read."""
    step: Tensor
    """The number of updates, this one included: an int64 scalar on the weight's device."""
    moments: tuple[Tensor, ...]
    """The rule's state, each in the weight's dtype or in float32."""
    master: Tensor | None = None
    """The int16 remainder of a bfloat16 weight, or the float32 copy of a float16 one."""
    noise: Noise | None = None
    """Set where the bfloat16 weight and moments are rounded stochastically."""

    def view(self, view: Callable[[Tensor], Tensor], offset: int = 0) -> ParamShard:
        """The same view of every tensor; it starts `offset` elements into this one."""
        return ParamShard(
            view(self.weight),
            view(self.grad),
            self.step,
            tuple(map(view, self.moments)),
            None if self.master is None else view(self.master),
            self.noise and Noise(self.noise.key, self.noise.offset + offset),
        )

    def pieces(self, limit: int) -> Iterator[tuple[slice | None, ParamShard]]:
        """Runs of rows of at most `limit` elements, or of one row. A small shard stays whole."""
        if self.weight.numel() <= limit:
            yield None, self
            return
        height = len(self.weight)
        width = self.weight.numel() // height
        step = max(1, limit // width)
        for top in range(0, height, step):
            rows = slice(top, min(top + step, height))
            yield rows, self.view(itemgetter(rows), top * width)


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
