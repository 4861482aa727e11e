"""The tensors of one parameter as a kernel takes them, and questions about their memory."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import NamedTuple

import torch
from torch import Tensor, nn

from optim_kernels.ops.quantization import BLOCK

Index = tuple[slice, ...]
"""Slices of a tensor's leading dimensions, each with an explicit start and stop."""

PLAIN_TYPES = frozenset({Tensor, nn.Parameter})
"""The only types whose address a kernel may take: a subclass may keep its data elsewhere."""


class Noise(NamedTuple):
    """The seed of a tensor's stochastic rounding; see `ops.noise`."""

    key: int
    offset: int = 0
    """Added to each element's row-major index, so that a shard rounds as the whole tensor would."""
    as_fused: bool = False
    """Makes the portable kernels draw the fused kernels' noise. It is slow, and only for checks."""


class ParamShard(NamedTuple):
    """One parameter, or a part of one: plain tensors of one shape and device, with any strides."""

    weight: Tensor
    grad: Tensor
    """No kernel writes to it."""
    step: Tensor
    """The number of updates, this one included: an int64 scalar on the weight's device."""
    moments: tuple[Tensor, ...]
    """The rule's state, each in the weight's dtype, in float32, or quantized to int8."""
    master: Tensor | None = None
    """The int16 remainder of a bfloat16 weight, or the float32 copy of a float16 one."""
    noise: Noise | None = None
    """Set where the bfloat16 weight and moments are rounded stochastically."""
    scales: tuple[Tensor | None, ...] = ()
    """Each moment's block scales, or None if it is not quantized. Trailing Nones are left out."""
    reduced: tuple[Tensor, ...] = ()
    """State that has size 1 along some dimensions. A view or a part of the shard has all of it."""

    def view(
        self,
        view: Callable[[Tensor], Tensor],
        offset: int = 0,
        view_scales: Callable[[Tensor], Tensor] | None = None,
    ) -> ParamShard:
        """Applies `view` to every tensor. The result starts `offset` elements into this shard."""
        return ParamShard(
            view(self.weight),
            view(self.grad),
            self.step,
            tuple(map(view, self.moments)),
            None if self.master is None else view(self.master),
            self.noise and self.noise._replace(offset=self.noise.offset + offset),
            tuple(None if each is None else (view_scales or view)(each) for each in self.scales),
            self.reduced,
        )

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        """Every tensor that an update may write to."""
        extras = (each for each in (self.master, *self.scales) if each is not None)
        return (self.weight, *self.moments, *extras)

    @property
    def is_plain(self) -> bool:
        """Whether none of its tensors is sparse or of a subclass."""
        return all(map(is_plain, (self.grad, *self.outputs)))

    @property
    def is_order_sensitive(self) -> bool:
        """Whether permuting it would change the result, through its noise, blocks or rows."""
        return bool(self.noise or self.scales or self.reduced)

    @property
    def row_start(self) -> int | None:
        """The `quantization.row_start` of its quantized moments, or None if it has none."""
        return next((each.ndim - 1 for each in self.scales if each is not None), None)

    def take(self, index: Index) -> ParamShard:
        """The part at `index`, which must not cut through a quantization block."""
        shape, start = self.weight.shape, self.row_start
        offset = sum(part.start * math.prod(shape[dim + 1 :]) for dim, part in enumerate(index))
        blocks = None if start is None else itemgetter(scales_index(index, shape, start))
        return self.view(itemgetter(index), offset, blocks)


def scales_index(index: Index, shape: Sequence[int], start: int) -> Index:
    """The index of the scales for `quantized[index]`. Rows begin at the dimension `start`."""
    if len(index) <= start:
        return index
    part, inner = index[start], math.prod(shape[start + 1 :])
    return (*index[:start], slice(part.start * inner // BLOCK, -(-part.stop * inner // BLOCK)))


class StepDecision(NamedTuple):
    """Whether to skip the step and how to clip it. Both stay on the device, to avoid a sync."""

    scale: Tensor | None = None
    """A float32 factor on every gradient: the clip coefficient over any loss scale."""
    skip: Tensor | None = None
    """A bool. If it is true, the step changes nothing. None means that the step is taken."""

    def write(self, stored: Tensor, value: Tensor) -> None:
        """Copy `value` into `stored`, unless the step is skipped."""
        stored.copy_(value if self.skip is None else torch.where(self.skip, stored, value))


def is_plain(tensor: Tensor) -> bool:
    return type(tensor) in PLAIN_TYPES and tensor.layout is torch.strided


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
    """The tensor's dimensions, from the largest stride to the smallest."""
    return sorted(range(tensor.ndim), key=tensor.stride().__getitem__, reverse=True)
