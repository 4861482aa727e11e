"""Views of bounded size, so that a step's scratch memory does not grow with a tensor."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from torch import Tensor

from optim_kernels.ops.operands import Index, ParamShard, chunks, cut
from optim_kernels.ops.quantization import PIECE_ELEMENTS


def pieces(shard: ParamShard, limit: int) -> Iterator[tuple[Index | None, ParamShard]]:
    """Parts of at most `limit` elements. Codes are cut finer than that, and between blocks."""
    shape, start = shard.weight.shape, shard.row_start
    limit = min(limit, PIECE_ELEMENTS) if shard.scales else limit
    if shape.numel() <= limit:
        yield None, shard
        return
    for index in cut(shape, limit, len(shape) - 1 if start is None else start):
        yield index, shard.take(index)


def batches(shards: Iterable[ParamShard], limit: int) -> Iterator[list[ParamShard]]:
    """Lists of pieces with at most `limit` elements in all. No shard may have codes."""
    parts = (piece for shard in shards for _, piece in pieces(_flat(shard, limit), limit))
    return chunks(parts, lambda piece: piece.weight.numel(), limit)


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
    """Flat pieces are aligned, and end in no partial vector that the whole would not have."""
    tensors = shard.weight, shard.grad, shard.master, *shard.moments
    if shard.weight.numel() > limit and all(t is None or t.is_contiguous() for t in tensors):
        return shard.view(Tensor.flatten)
    return shard
