"""What the update kernels take."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, TypeVar

from torch import Tensor, nn

T = TypeVar("T")

PLAIN_TYPES = frozenset({Tensor, nn.Parameter})
"""Kernels that take addresses serve only these: a subclass may keep its data elsewhere."""


class Noise(NamedTuple):
    """Where a tensor's stochastic rounding draws its bits; see `precision.random_bits`."""

    key: int
    offset: int = 0
    """Added to each element's row-major index, so that a part draws what the whole would."""


class Slot(NamedTuple):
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

    def view(self, view: Callable[[Tensor], Tensor], offset: int = 0) -> Slot:
        """The same view of every tensor; it starts `offset` elements into this one."""
        return Slot(
            view(self.weight),
            view(self.grad),
            self.step,
            tuple(map(view, self.moments)),
            None if self.master is None else view(self.master),
            self.noise and Noise(self.noise.key, self.noise.offset + offset),
        )


class Gate(NamedTuple):
    """The step's decision, as scalars on the device so that nothing waits for it."""

    scale: Tensor | None = None
    """float32 factor on every gradient: the clip, and the inverse of any loss scale."""
    skip: Tensor | None = None
    """bool; where true no bit changes. A caller that can read it for free passes None."""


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
