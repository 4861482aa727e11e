"""Where each parameter lies in the float32 tensors that DeepSpeed hands to an optimizer.

This reads DeepSpeed's internals, so it checks its answer against the weights' values.
"""

from __future__ import annotations

import importlib.metadata
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from optim_factory.distributed.layouts import FlatShards
from optim_factory.optimizer.params.table import Group
from optim_factory.rules.base import MatrixRule, Rule


class Member(NamedTuple):
    """This rank's range of a parameter's elements, and where that starts in the partition."""

    param: Tensor
    shards: FlatShards
    start: int


class Partition(NamedTuple):
    """This rank's flat float32 share of several parameters, which the ranks of `group` share."""

    tensor: Tensor
    group: dist.ProcessGroup
    members: list[Member]

    def range_of(self, member: Member) -> slice:
        first, last = member.shards.range_of(self.group.rank())
        return slice(member.start, member.start + last - first)


class Layout(NamedTuple):
    """The tensors that DeepSpeed hands to the optimizer in the course of one update.

    Attributes:
        names: By its id, the name of each of the model's parameters.
        partitions: By the id of their tensors. Empty where the rule needs no shapes.
        replicas: Without ZeRO, the ranks that can share the work of a matrix rule.
    """

    is_flat: bool
    tensor_count: int
    names: dict[int, str]
    partitions: dict[int, Partition]
    replicas: dist.ProcessGroup | None


def named_tensors(group: Group, is_flat: bool) -> Iterator[tuple[str, Tensor]]:
    """A flat partition holds many parameters, and is named after the first of its group."""
    if is_flat:
        return ((f"{group['param_names'][0]} and on", tensor) for tensor in group["params"])
    return zip(group["param_names"], group["params"], strict=True)


def find_layout(engine: Any, rule: Rule, names: dict[int, str]) -> Layout:
    """Raises `RuntimeError` where the rule cannot find its parameters."""
    stage, zero = engine.zero_optimization_stage(), engine.optimizer
    needs_shapes = isinstance(rule, MatrixRule) or bool(rule.passes())
    # The ranks that train the same weights, which those of sequence parallelism do too.
    replicas = engine.seq_data_parallel_group if needs_shapes else None
    if replicas is not None and replicas.size() < dist.get_world_size():
        raise RuntimeError(
            f"{rule.name} needs whole parameters, which DeepSpeed's model parallelism "
            "hides. Use an elementwise rule such as adamw, or torch's tensor parallel."
        )
    try:
        if stage == 3:
            tensors = list(zero.fp32_partitioned_groups_flat)
        else:
            tensors = [t for group in engine.basic_optimizer.param_groups for t in group["params"]]
        found = _of_stage_3(zero) if stage == 3 else _of_stages_1_and_2(zero, tensors)
        partitions = {id(each.tensor): each for each in found} if stage and needs_shapes else {}
        _expect(stage or len(tensors) == len(names), "a parameter has no float32 copy of its own")
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise RuntimeError(
            f"DeepSpeed {importlib.metadata.version('deepspeed')} does not lay out its "
            f"partitions as we know them ({error}), so {rule.name} cannot find its parameters. "
            "Install deepspeed==0.20.3, which is tested, or use FSDP2."
        ) from error
    return Layout(stage > 0, len(tensors), names, partitions, None if stage else replicas)


def _of_stages_1_and_2(zero: Any, tensors: list[Tensor]) -> Iterator[Partition]:
    """A group's weights are views of one flat buffer, of which each rank steps an equal share."""
    kind = "bit16" if hasattr(zero, "bit16_groups") else "bf16"
    weights, buffers = getattr(zero, f"{kind}_groups"), getattr(zero, f"{kind}_groups_flat")
    groups = zero.real_dp_process_group
    for tensor, group, params, flat in zip(tensors, groups, weights, buffers, strict=True):
        partition, size = Partition(tensor, group, []), tensor.numel()
        _expect(size * group.size() == flat.numel(), "a partition is no equal share of its group")
        for param in params:
            offset = (param.data_ptr() - flat.data_ptr()) // flat.itemsize
            is_inside = param.is_contiguous() and 0 <= offset <= flat.numel() - param.numel()
            _expect(is_inside, "a weight is no view of its group's buffer")
            shards = FlatShards(tuple(param.shape), offset, size)
            start = min(max(offset - group.rank() * size, 0), size)
            partition.members.append(member := Member(param, shards, start))
            _expect_values(partition, member, _own_range(param, shards, group))
        yield partition


def _of_stage_3(zero: Any) -> Iterator[Partition]:
    """Each rank holds an equal share of every weight, and a partition joins its shares."""
    gathered = importlib.import_module("deepspeed").zero.GatheredParameters
    for tensor, params in zip(zero.fp32_partitioned_groups_flat, zero.fp16_groups, strict=True):
        partition, start = Partition(tensor, zero.dp_process_group, []), 0
        for param in params:
            shards = FlatShards(tuple(param.ds_shape), 0, param.ds_tensor.numel())
            _expect(shards.size == -(-param.ds_numel // partition.group.size()), "shares differ")
            partition.members.append(member := Member(param, shards, start))
            place = partition.range_of(member)
            _expect_values(partition, member, param.ds_tensor[: place.stop - place.start])
            start += shards.size
        _expect(start == tensor.numel(), "a partition holds more than its weights' shares")
        member = partition.members[0]
        with gathered([member.param]):  # Shows that rank r holds share r.
            _expect_values(
                partition, member, _own_range(member.param, member.shards, partition.group)
            )
        yield partition


def _own_range(whole: Tensor, shards: FlatShards, group: dist.ProcessGroup) -> Tensor:
    return whole.detach().flatten()[slice(*shards.range_of(group.rank()))]


def _expect_values(partition: Partition, member: Member, weights: Tensor) -> None:
    masters = partition.tensor.detach()[partition.range_of(member)].to(weights)
    _expect(
        torch.equal(masters.nan_to_num(), weights.nan_to_num()), "a weight is not where expected"
    )


def _expect(holds: bool, problem: str) -> None:
    if not holds:
        raise ValueError(problem)
