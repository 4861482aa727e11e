"""Checks on the memory behind tensors, for kernels that take bare addresses."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from operator import is_
from typing import TypeVar

import torch
from torch import Tensor

from optim_factory._compat import all_local, all_specs, local
from optim_factory.distributed.layouts import is_dtensor
from optim_factory.optimizer.params.param import ParamInfo
from optim_kernels.backends.metadata import read
from optim_kernels.ops.columns import USABLE, Described
from optim_kernels.ops.operands import is_plain, outruns_storage, span

T = TypeVar("T")


def check_gradients(
    params: Sequence[ParamInfo], grads: Sequence[Tensor | None], suspects: Iterable[int]
) -> None:
    """Refuses a gradient whose storage was freed. `grads` are this rank's parts, all dense."""
    for index in suspects:
        if (grad := grads[index]) is not None and outruns_storage(grad):
            raise _freed("gradient", params[index])


def _freed(kind: str, info: ParamInfo) -> RuntimeError:
    return RuntimeError(
        f"The {kind} of {info.name!r} is a view of storage that was freed or shrunk, and nothing "
        "was changed. Keep that storage until step() returns."
    )


class WeightMemory:
    """Finds the weights that have changed, have lost their storage, or share it and would race."""

    def __init__(self, params: Sequence[ParamInfo], device: torch.device) -> None:
        self._params, self._device = params, device
        self._tensors = [info.param if is_plain(local(info.param)) else None for info in params]
        self._specs = all_specs(self._tensors) if any(is_dtensor(p.param) for p in params) else None
        self._first = self._now = read(self._weights(), device)
        self._unread = self._first.outside(USABLE)
        self._addresses: object = None
        self._aliased: frozenset[str] = frozenset()
        self._freed: list[ParamInfo] = []

    def _weights(self) -> list[Tensor | None]:
        return self._tensors if self._specs is None else all_local(self._tensors)

    def suspects(self) -> Sequence[int]:
        """Reads the weights. Returns those whose dtype, device or shape may have changed."""
        first, self._now = self._first, read(self._weights(), self._device)
        is_same = (first.formats, first.shapes) == (self._now.formats, self._now.shapes)
        if is_same and (not self._specs or all(map(is_, self._specs, all_specs(self._tensors)))):
            return self._unread
        return range(len(self._params))

    def described(self, weights: Sequence[Tensor]) -> Sequence[Tensor]:
        """This rank's parts, with what was last read of them."""
        return weights if self._unread else Described(weights, self._device, self._now)

    def aliased(self) -> frozenset[str]:
        """The names of the parameters that share memory. Recomputed when an address changes."""
        unread = (self._tensors[index] for index in self._now.outside(USABLE))
        addresses = self._now.addresses, [local(t).data_ptr() for t in unread if t is not None]
        if addresses != self._addresses:
            pairs = zip(self._params, self._weights(), strict=True)
            weights = [(info, weight) for info, weight in pairs if weight is not None]
            self._freed = [info for info, weight in weights if outruns_storage(weight)]
            self._aliased, self._addresses = frozenset(_overlapping(weights)), addresses
        for info in self._freed:
            if info.param.grad is not None:
                raise _freed("weight", info)
        return self._aliased


def in_turn(
    items: Sequence[T], aliased: Collection[str], name: Callable[[T], str]
) -> Iterator[Sequence[T]]:
    """Consecutive runs with at most one aliased parameter each. No items give no run."""
    if not (aliased and items):
        yield from filter(None, [items])
        return
    starts = [index for index, item in enumerate(items) if name(item) in aliased][1:]
    for start, stop in zip([0, *starts], [*starts, len(items)], strict=True):
        yield items[start:stop]


def _overlapping(weights: Sequence[tuple[ParamInfo, Tensor]]) -> Iterator[str]:
    ranges = defaultdict(list)
    for info, weight in weights:
        if (address := weight.data_ptr()) and weight.numel():
            ranges[info.device].append((address, address + span(weight), info.name))
    for on_device in ranges.values():
        reach, farthest = 0, ""
        for start, stop, name in sorted(on_device):
            if start < reach:
                yield from (farthest, name)
            reach, farthest = max((reach, farthest), (stop, name))
