"""Where each parameter lies in the float32 tensors that DeepSpeed hands to an optimizer.

This reads DeepSpeed's internals, so it checks its answer against the weights' values.
"""

from __future__ import annotations

import importlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from optim_factory.distributed.layouts import FlatShards


class Piece(NamedTuple):
    """This rank's range of a parameter's elements, and where that starts in the partition."""

    param: Tensor
    shards: FlatShards
    start: int


class Partition(NamedTuple):
    tensor: Tensor
    group: dist.ProcessGroup
    pieces: list[Piece]

    def range_of(self, piece: Piece) -> slice:
        first, last = piece.shards.range_of(self.group.rank())
        return slice(piece.start, piece.start + last - first)


def stepped_tensors(engine: Any) -> list[Tensor]:
    """All that the optimizer is given in the course of one update."""
    if engine.zero_optimization_stage() == 3:
        return list(engine.optimizer.fp32_partitioned_groups_flat)
    return [tensor for group in engine.basic_optimizer.param_groups for tensor in group["params"]]


def find_partitions(engine: Any) -> list[Partition]:
    """Raises `LookupError`, `AttributeError` or `ValueError` where the internals have moved."""
    if engine.zero_optimization_stage() == 3:
        return list(_of_stage_3(engine.optimizer))
    return list(_of_stages_1_and_2(engine.optimizer, stepped_tensors(engine)))


def _of_stages_1_and_2(zero: Any, tensors: list[Tensor]) -> Iterator[Partition]:
    """A group's weights are views of one flat buffer, of which each rank steps an equal share."""
    kind = "bit16" if hasattr(zero, "bit16_groups") else "bf16"
    members, buffers = getattr(zero, f"{kind}_groups"), getattr(zero, f"{kind}_groups_flat")
    groups = zero.real_dp_process_group
    for tensor, group, params, flat in zip(tensors, groups, members, buffers, strict=True):
        partition, size = Partition(tensor, group, []), tensor.numel()
        _expect(size * group.size() == flat.numel(), "a partition is no equal share of its group")
        for param in params:
            offset = (param.data_ptr() - flat.data_ptr()) // flat.itemsize
            is_inside = param.is_contiguous() and 0 <= offset <= flat.numel() - param.numel()
            _expect(is_inside, "a weight is no view of its group's buffer")
            shards = FlatShards(tuple(param.shape), offset, size)
            start = min(max(offset - group.rank() * size, 0), size)
            partition.pieces.append(piece := Piece(param, shards, start))
            _expect_values(partition, piece, _own_range(param, shards, group))
        yield partition


def _of_stage_3(zero: Any) -> Iterator[Partition]:
    """Each rank holds an equal share of every weight, and a partition joins its shares."""
    gathered = importlib.import_module("deepspeed").zero.GatheredParameters
    for tensor, params in zip(zero.fp32_partitioned_groups_flat, zero.fp16_groups, strict=True):
        partition, start = Partition(tensor, zero.dp_process_group, []), 0
        for param in params:
            shards = FlatShards(tuple(param.ds_shape), 0, param.ds_tensor.numel())
            _expect(shards.size == -(-param.ds_numel // partition.group.size()), "shares differ")
            partition.pieces.append(piece := Piece(param, shards, start))
            place = partition.range_of(piece)
            _expect_values(partition, piece, param.ds_tensor[: place.stop - place.start])
            start += shards.size
        _expect(start == tensor.numel(), "a partition holds more than its weights' shares")
        piece = partition.pieces[0]
        with gathered([piece.param]):  # Shows that rank r holds share r.
            _expect_values(partition, piece, _own_range(piece.param, piece.shards, partition.group))
        yield partition


def _own_range(whole: Tensor, shards: FlatShards, group: dist.ProcessGroup) -> Tensor:
    return whole.detach().flatten()[slice(*shards.range_of(group.rank()))]


def _expect_values(partition: Partition, piece: Piece, weights: Tensor) -> None:
    masters = partition.tensor.detach()[partition.range_of(piece)].to(weights)
    _expect(
        torch.equal(masters.nan_to_num(), weights.nan_to_num()), "a weight is not where expected"
    )


def _expect(holds: bool, problem: str) -> None:
    if not holds:
        raise ValueError(problem)
