"""Validates shards for the C and Triton kernels, which take raw pointers and check nothing."""

from __future__ import annotations

import math
from array import array
from collections.abc import Iterable, Iterator, Sequence
from operator import attrgetter
from typing import NamedTuple

import torch
from torch import Tensor

from optim_kernels.backends.metadata import read
from optim_kernels.ops.columns import (
    ABSENT,
    BFLOAT16,
    FLOAT16,
    FLOAT32,
    FLOATS,
    INT8,
    INT16,
    INT64,
    Column,
    repeated,
)
from optim_kernels.ops.lists import pick, where_none, without
from optim_kernels.ops.operands import Noise, ParamShard, outruns_storage
from optim_kernels.ops.quantization import scales_shape
from optim_kernels.ops.shards import Shards

_MASTERS = {(BFLOAT16, INT16), (FLOAT16, FLOAT32)}
_FACTORS = 3  # Only Adafactor has so many `reduced` tensors, and only its kernels read them.
_NO_NOISE = Noise(0)


class Addresses(NamedTuple):
    """The `Column` of each field of `Shards`. A tensor that a shard lacks has the address 0."""

    weights: Column
    grads: Column
    steps: Column
    moments: list[Column]
    masters: Column | None
    noises: tuple[array[int], array[int], array[int]] | None
    """Whether each shard rounds stochastically, then its key and its offset."""
    scales: list[Column]
    widths: array[int]
    """The row length of each shard's quantized moments, or 0 if it has none."""
    reduced: list[Column]
    left: list[int]
    """The indices of the shards that a kernel cannot take as they are."""

    def moment_slots(self, averages: bool) -> list[Column | None]:
        """The three moments that a kernel takes. A weight average is the third under any rule."""
        own = len(self.moments) - averages
        return [*self.moments[:own], *[None] * (3 - len(self.moments)), *self.moments[own:]]


def locate(shards: Shards, device: torch.device) -> Addresses:
    weights, grads, steps = (read(t, device) for t in (shards.weights, shards.grads, shards.steps))
    moments = [read(each, device) for each in shards.moments]
    masters = read(shards.masters, device) if shards.masters else None
    scales = [read(each, device) for each in shards.scales]
    reduced = [read(each, device) for each in shards.reduced]
    widths = repeated(0, len(shards))

    left = {*weights.outside(FLOATS), *grads.misfits(weights, FLOATS), *invalid_steps(steps)}
    for place, column in enumerate(moments):
        left.update(column.misfits(weights, FLOATS | {INT8} if place < len(scales) else FLOATS))
    if masters:
        left.update(_invalid_masters(weights, masters))
    if scales:
        left.update(_invalid_scales(shards, moments, scales, widths))
    if len(reduced) == _FACTORS:
        left.update(_invalid_factors(weights, reduced))
    for index in left:
        check_shard(shards[index])
    noises = _noises(shards.noises) if shards.noises else None
    columns = weights, grads, steps, moments, masters, noises, scales, widths, reduced
    return Addresses(*columns, sorted(left))


def invalid_steps(steps: Column) -> list[int]:
    """The indices of the step counts that are not a single int64."""
    if steps.sizes == repeated(1, len(steps.sizes)):
        return steps.outside({INT64})
    facts = enumerate(zip(steps.sizes, steps.formats, strict=True))
    return [i for i, fact in facts if fact != (1, INT64)]


def _invalid_masters(weights: Column, masters: Column) -> list[int]:
    misfits = masters.misfits(weights, {ABSENT, INT16, FLOAT32})
    if any(weights.found == {a} and masters.found == {b} for a, b in _MASTERS):
        return misfits
    pairs = enumerate(zip(weights.formats, masters.formats, strict=True))
    return misfits + [i for i, pair in pairs if pair[1] != ABSENT and pair not in _MASTERS]


def _invalid_scales(
    shards: Shards, moments: Sequence[Column], scales: Sequence[Column], widths: array[int]
) -> Iterator[int]:
    """Yields the indices of shards whose scales do not match their moments. Fills in `widths`."""
    for i, first in enumerate(shards.scales[0]):
        is_int8 = [each.formats[i] == INT8 for each in moments[: len(scales)]]
        has_scales = [each.formats[i] != ABSENT for each in scales]
        if is_int8 != has_scales or is_int8 != sorted(is_int8, reverse=True):
            yield i
        elif first is not None:
            shape, start = shards.weights[i].shape, first.ndim - 1
            widths[i] = math.prod(shape[start:])
            wanted = BFLOAT16, math.prod(scales_shape(shape, start))
            if any((each.formats[i], each.sizes[i]) != wanted for each in scales[: sum(is_int8)]):
                yield i


def _invalid_factors(weights: Column, reduced: Sequence[Column]) -> Iterator[int]:
    """Yields the indices of shards that lack a float32 for each row, each column and each matrix.

    The Triton kernels count rows and columns in 32 bits.
    """
    for column in reduced:
        yield from column.outside({FLOAT32})
    sizes = zip(weights.sizes, *(column.sizes for column in reduced), strict=True)
    for i, (size, rows, columns, count) in enumerate(sizes):
        fits = count and rows * columns == size * count and rows % count == columns % count == 0
        if not fits or rows + columns >= 2**31:
            yield i


def _noises(noises: Sequence[Noise | None]) -> tuple[array[int], array[int], array[int]]:
    rounds, filled = repeated(1, len(noises)), list(noises)
    for index in where_none(noises):
        rounds[index], filled[index] = 0, _NO_NOISE
    keys, offsets = (array("q", map(attrgetter(field), filled)) for field in ("key", "offset"))
    return rounds, keys, offsets


def check_shard(shard: ParamShard, owner: str = "a parameter") -> None:
    """Raises for a shard that the portable kernels could not update either."""
    arrays = shard.grad, *shard._replace(scales=()).outputs
    if len(shapes := {tuple(tensor.shape) for tensor in arrays}) > 1:
        raise ValueError(
            f"The weight, the gradient and the state of {owner} differ in shape: {shapes}. "
            "Nothing was changed."
        )
    check_storage((shard.step, *shard.outputs, *shard.reduced), owner)


def check_storage(state: Iterable[Tensor], owner: str = "a parameter") -> None:
    if any(map(outruns_storage, state)):
        raise RuntimeError(
            f"The state of {owner} is a view of storage that was freed or shrunk, and nothing was "
            "changed. Keep that storage until step() returns."
        )


def interleaved(fields: Sequence[array[int] | None], left: Sequence[int] = ()) -> array[int]:
    """A row-major table of `fields`, without the rows in `left`. A None field is all zeros."""
    assert fields[0] is not None
    taken, width = without(range(len(fields[0])), left), len(fields)
    cells = repeated(0, width * len(taken))
    for place, field in enumerate(fields):
        if field is not None:
            cells[place::width] = array("q", pick(field, taken)) if left else field
    return cells
