"""Cuts large tensors into chunks, so that a step's scratch memory does not grow with a tensor."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence

from torch import Tensor

from optim_kernels.ops.lists import batched
from optim_kernels.ops.operands import Index, ParamShard
from optim_kernels.ops.quantization import BLOCK, CHUNK_ELEMENTS


def cut(shape: Sequence[int], limit: int, deepest: int, above: Index = ()) -> Iterator[Index]:
    """The indices of chunks of about `limit` elements, in row-major order.

    No dimension after `deepest` is cut, and that one is cut only between quantization blocks.
    """
    dim = len(above)
    inner = math.prod(shape[dim + 1 :])
    unit = BLOCK // math.gcd(BLOCK, inner) if 0 < dim == deepest else 1
    length = max(1, limit // inner // unit) * unit
    for first in range(0, shape[dim], length):
        index = (*above, slice(first, min(first + length, shape[dim])))
        yield from cut(shape, limit, deepest, index) if inner > limit and dim < deepest else [index]


def chunk_indices(shard: ParamShard, limit: int) -> Iterable[Index | None]:
    """The indices of chunks of at most `limit` elements. None stands for the whole shard."""
    shape, start = shard.weight.shape, shard.row_start
    limit = min(limit, CHUNK_ELEMENTS) if shard.scales else limit
    if shape.numel() <= limit:
        return [None]
    return cut(shape, limit, len(shape) - 1 if start is None else start)


def chunks_of(shard: ParamShard, limit: int) -> Iterator[tuple[Index | None, ParamShard]]:
    """Each of the `chunk_indices`, with its chunk."""
    for index in chunk_indices(shard, limit):
        yield index, shard if index is None else shard.take(index)


def extent(index: Index, shape: Sequence[int]) -> tuple[int, tuple[int, ...]]:
    """The row-major position of a chunk's first element, and the chunk's shape."""
    first = sum(part.start * math.prod(shape[dim + 1 :]) for dim, part in enumerate(index))
    return first, (*(part.stop - part.start for part in index), *shape[len(index) :])


def batches(shards: Iterable[ParamShard], limit: int) -> Iterator[list[ParamShard]]:
    """Lists of chunks with at most `limit` elements in all. No shard may be quantized."""
    parts = (chunk for shard in shards for _, chunk in chunks_of(_flat(shard, limit), limit))
    return batched(parts, lambda chunk: chunk.weight.numel(), limit)


def split(tensors: Iterable[Tensor], limit: int) -> Iterator[Tensor]:
    """Each tensor whole, or in views of at most `limit` elements."""
    for tensor in tensors:
        if tensor.numel() <= limit:
            yield tensor
        elif tensor.is_contiguous():
            yield from tensor.view(-1).split(limit)
        else:
            yield from (tensor[index] for index in cut(tensor.shape, limit, tensor.ndim - 1))


def _flat(shard: ParamShard, limit: int) -> ParamShard:
    """Flat chunks end on whole SIMD vectors, so cutting a tensor does not change its result."""
    tensors = shard.weight, shard.grad, shard.master, *shard.moments
    if shard.weight.numel() > limit and all(t is None or t.is_contiguous() for t in tensors):
        return shard.view(Tensor.flatten)
    return shard
