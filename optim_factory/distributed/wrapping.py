"""What a model's wrappers say about its ranks, and so which group steps together."""

from __future__ import annotations

import copy
import sys
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from optim_factory._compat import is_fsdp1_parameter, is_hidden_dtensor, joins_silently
from optim_factory.distributed.layouts import Layout, find_layouts, is_dtensor

WHAT_WORKS = "Use DDP, FSDP2 (`fully_shard`), HSDP or tensor parallel, then build the optimizer."


@dataclass(frozen=True, eq=False)
class Wrapping:
    """The hints that the parameters alone do not give."""

    group: dist.ProcessGroup | None = None
    assume_replicas: bool = False
    """Take plain tensors for replicas over the world, where nothing else names a group."""
    fsdp1: bool = False
    replicated: tuple[Tensor, ...] = ()
    """The parameters that DDP keeps equal."""
    private: tuple[Tensor, ...] = ()
    """Those that DDP leaves alone: each rank has its own."""
    ddps: tuple[DistributedDataParallel, ...] = ()

    @classmethod
    def of(
        cls, model: nn.Module, group: dist.ProcessGroup | None, assume_replicas: bool
    ) -> Wrapping:
        if group is not None and not isinstance(group, dist.ProcessGroup):
            raise TypeError(f"process_group must be a group that this rank is in, not {group!r}.")
        ddps = []
        for module in model.modules():
            if isinstance(module, DistributedDataParallel):
                ddps.append(module)
            elif _is_fsdp(module, "FullyShardedDataParallel"):
                wrapper: Any = module
                sharded = wrapper.sharding_strategy.name != "NO_SHARD"
                return cls(wrapper.process_group if sharded else None, fsdp1=True)
        return cls._of_ddps(ddps, group) if ddps else cls(group, assume_replicas)

    @classmethod
    def _of_ddps(
        cls, ddps: Sequence[DistributedDataParallel], group: dist.ProcessGroup | None
    ) -> Wrapping:
        group = group or ddps[0].process_group
        replicated, private = [], []
        for ddp in ddps:
            ranks = dist.get_process_group_ranks(ddp.process_group)
            covers = set(dist.get_process_group_ranks(group)) <= set(ranks)
            for name, param in ddp.module.named_parameters():
                if name in ddp.parameters_to_ignore:
                    private.append(param)
                elif covers:
                    replicated.append(param)
        return cls(group, replicated=tuple(replicated), private=tuple(private), ddps=tuple(ddps))

    def __deepcopy__(self, memo: dict[int, Any]) -> Wrapping:
        replicated, private = copy.deepcopy((self.replicated, self.private), memo)
        return replace(self, replicated=replicated, private=private, ddps=())

    def __reduce__(self) -> tuple[Any, ...]:
        if self.group is not None and self.group is not dist.group.WORLD:
            raise TypeError("A process group cannot be pickled. Save optimizer.state_dict().")
        assume = self.assume_replicas or self.group is not None
        return Wrapping, (None, assume, self.fsdp1, self.replicated, self.private)

    def refuse_join(self) -> None:
        for ddp in self.ddps:
            if joins_silently(ddp):
                raise RuntimeError(
                    "Under join(), a rank that runs out of data misses steps, and its optimizer "
                    "state falls behind. Give every rank as many batches, or pass "
                    "throw_on_early_termination=True."
                )

    def locate(
        self, params: Mapping[str, Tensor]
    ) -> tuple[dist.ProcessGroup | None, dict[str, Layout]]:
        """The group that steps together, and the layouts of the parameters that it shares."""
        for name, param in params.items():
            if is_hidden_dtensor(param):
                raise ValueError(f"DDP has hidden how {name!r} is sharded. Use FSDP2 in its place.")
            if is_flattened(param) and not self.fsdp1:
                raise ValueError(f"{name!r} is a slice of a flattened parameter. {WHAT_WORKS}")
        group = self.group or _spanning_group(params)
        if group is None and self.assume_replicas and dist.is_available() and dist.is_initialized():
            group = dist.group.WORLD
        if group is None or group.size() == 1:
            return None, {}
        private = set(map(id, self.private))
        shared = {
            name: param
            for name, param in params.items()
            if is_dtensor(param) or not (is_flattened(param) or id(param) in private)
        }
        return group, find_layouts(shared, group, replicated=set(map(id, self.replicated)))


def is_flattened(param: Tensor) -> bool:
    """Whether FSDP1 or DeepSpeed's ZeRO-3 has cut this out of a flat buffer."""
    return is_fsdp1_parameter(param) or hasattr(param, "ds_id")


def reshard(model: nn.Module) -> None:
    """Drop the gathered weights that FSDP2 keeps after a forward pass, so it reads the shards."""
    for module in model.modules():
        if _is_fsdp(module, "FSDPModule"):
            module.reshard()  # type: ignore[operator]


def _is_fsdp(module: nn.Module, wrapper: str) -> bool:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return fsdp is not None and isinstance(module, getattr(fsdp, wrapper))


def _spanning_group(params: Mapping[str, Tensor]) -> dist.ProcessGroup | None:
    meshes = {param.device_mesh for param in params.values() if is_dtensor(param)}
    if not meshes:
        return None
    ranks = {rank for mesh in meshes for rank in mesh.mesh.flatten().tolist()}
    if len(ranks) == dist.get_world_size():
        return dist.group.WORLD
    for mesh in sorted(meshes, key=repr):
        for dim in range(mesh.ndim):
            if mesh.size(dim) == len(ranks):
                warnings.warn(
                    f"The parameters span only ranks {sorted(ranks)}, and so does the gradient "
                    "norm: each pipeline stage would clip and skip by itself. Pass "
                    "`process_group=` to say which ranks step together.",
                    stacklevel=2,
                )
                return mesh.get_group(dim)
    raise ValueError(
        f"The parameters span ranks {sorted(ranks)}, which no one group holds. "
        "Pass that group to build_optimizer as `process_group=`."
    )
