"""Checks on the memory behind tensors, for kernels that take bare addresses."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from optim_factory._compat import local
from optim_factory.engine.param import ParamInfo
from optim_kernels.operands import PLAIN_TYPES, outruns_storage, span

T = TypeVar("T")


def check_gradients(params: Sequence[ParamInfo], grads: Sequence[Tensor | None]) -> None:
    """Of this rank's parts, which are dense."""
    for info, grad in zip(params, grads, strict=True):
        if grad is not None and outruns_storage(grad):
            raise _freed("gradient", info)


def _freed(kind: str, info: ParamInfo) -> RuntimeError:
    return RuntimeError(
        f"The {kind} of {info.name!r} is a view of storage that was freed or shrunk, and nothing "
        "was changed. Keep that storage until step() returns."
    )


class WeightMemory:
    """Finds the weights whose storage is gone, and those that share memory and so would race."""

    def __init__(self, params: Sequence[ParamInfo]) -> None:
        self._params = [info for info in params if _has_address(local(info.param))]
        self._tensors = [info.param for info in self._params]
        self._are_local = all(local(param) is param for param in self._tensors)
        self._addresses: list[int] = []
        self._aliased: frozenset[str] = frozenset()
        self._freed: list[ParamInfo] = []

    def aliased(self) -> frozenset[str]:
        """The names of those that share memory. They are sought anew once a weight has moved."""
        weights = self._tensors if self._are_local else list(map(local, self._tensors))
        if (addresses := list(map(Tensor.data_ptr, weights))) != self._addresses:
            self._freed = list(itertools.compress(self._params, map(outruns_storage, weights)))
            self._aliased = frozenset(_overlapping(self._params, weights, addresses))
            self._addresses = addresses
        for info in self._freed:
            if info.param.grad is not None:
                raise _freed("weight", info)
        return self._aliased


def in_turn(
    items: list[T], aliased: Collection[str], name: Callable[[T], str]
) -> Iterator[list[T]]:
    """Consecutive runs with at most one aliased parameter each. No items give no run."""
    if not (aliased and items):
        yield from filter(None, [items])
        return
    starts = [index for index, item in enumerate(items) if name(item) in aliased][1:]
    for start, stop in zip([0, *starts], [*starts, len(items)], strict=True):
        yield items[start:stop]


def _has_address(weight: Tensor) -> bool:
    return type(weight) in PLAIN_TYPES and weight.layout is torch.strided


def _overlapping(
    params: Sequence[ParamInfo], weights: Sequence[Tensor], addresses: Sequence[int]
) -> Iterator[str]:
    ranges = defaultdict(list)
    for info, weight, address in zip(params, weights, addresses, strict=True):
        if address and weight.numel():
            ranges[info.device].append((address, address + span(weight), info.name))
    for on_device in ranges.values():
        reach, farthest = 0, ""
        for start, stop, name in sorted(on_device):
            if start < reach:
                yield from (farthest, name)
            reach, farthest = max((reach, farthest), (stop, name))
