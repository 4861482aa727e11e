"""Reads a model's DDP and FSDP wrappers, to find the process group that steps together."""

from __future__ import annotations

import copy
import sys
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from optim_factory import _compat
from optim_factory.distributed.layouts import FlatShards, Layout, find_layouts, is_dtensor


@dataclass(frozen=True, eq=False)
class Wrapping:
    """What the parameters alone do not tell. Old pickles give these fields by position."""

    group: dist.ProcessGroup | None = None
    assume_replicas: bool = False
    """Take plain tensors for replicas over the world, where nothing else names a group."""
    fsdp1: bool = False
    replicated: tuple[Tensor, ...] = ()
    """The parameters that DDP keeps equal."""
    private: tuple[Tensor, ...] = ()
    """The parameters that DDP ignores: each rank has its own."""
    ddps: tuple[DistributedDataParallel, ...] = ()
    flat: tuple[tuple[Tensor, FlatShards], ...] = ()
    """The parameters that FSDP1 or ZeRO has flattened: each rank holds a range of elements."""
    local_names: frozenset[str] = frozenset()
    """The parameters that `local_params` names: each rank has its own."""
    norm_group: dist.ProcessGroup | None = None
    """Ranks that hold other parameters, and share only the gradient norm and the skip."""
    clips: bool = False
    """Whether the update depends on which ranks the gradient norm covers."""

    @classmethod
    def of(
        cls, model: nn.Module, group: dist.ProcessGroup | None, assume_replicas: bool
    ) -> Wrapping:
        check_group("process_group", group)
        ddps = []
        for module in model.modules():
            if isinstance(module, DistributedDataParallel):
                ddps.append(module)
            elif _is_fsdp(module, "FullyShardedDataParallel"):
                return cls._of_fsdp1(module, model)
        return cls._of_ddps(ddps, group) if ddps else cls(group, assume_replicas)

    @classmethod
    def _of_fsdp1(cls, wrapper: Any, model: nn.Module) -> Wrapping:
        if wrapper.sharding_strategy.name == "NO_SHARD":
            return cls(fsdp1=True)
        flat = tuple((param, FlatShards(*where)) for param, *where in _compat.fsdp1_slices(model))  # type: ignore[arg-type]
        return cls(wrapper.process_group, fsdp1=True, flat=flat)

    @classmethod
    def _of_ddps(
        cls, ddps: Sequence[DistributedDataParallel], group: dist.ProcessGroup | None
    ) -> Wrapping:
        group = group or ddps[0].process_group
        replicated, private = [], []
        for ddp in ddps:
            named, ignored = dict(ddp.module.named_parameters()), ddp.parameters_to_ignore
            private += [param for name, param in named.items() if name in ignored]
            training = [p for name, p in named.items() if p.requires_grad and name not in ignored]
            ranks = dist.get_process_group_ranks(ddp.process_group)
            covers = set(dist.get_process_group_ranks(group)) <= set(ranks)
            # DDP never averages what was frozen when it wrapped the model.
            if covers and len(training) <= _compat.reduced_by_ddp(ddp):
                replicated += training
        return cls(group, replicated=tuple(replicated), private=tuple(private), ddps=tuple(ddps))

    def __deepcopy__(self, memo: dict[int, Any]) -> Wrapping:
        replicated, private, flat = copy.deepcopy((self.replicated, self.private, self.flat), memo)
        return replace(self, replicated=replicated, private=private, flat=flat, ddps=())

    def __reduce__(self) -> tuple[Any, ...]:
        if self.norm_group is not None or self.group not in (None, dist.group.WORLD):
            raise TypeError("A process group cannot be pickled. Save optimizer.state_dict().")
        assume = self.assume_replicas or self.group is not None
        hints = ("fsdp1", "replicated", "private", "local_names")
        flat = [(param, *where) for param, where in self.flat]
        fields = {name: getattr(self, name) for name in hints}
        return dict, (fields | {"assume_replicas": assume, "flat": flat},)

    @classmethod
    def restored(cls, stored: Wrapping | dict[str, Any]) -> Wrapping:
        """From a deep copy, or from the plain data that a pickle holds."""
        if isinstance(stored, Wrapping):
            return stored
        flat = tuple((param, FlatShards(*where)) for param, *where in stored["flat"])
        return replace(cls(**stored), flat=flat)

    def covers_world(self, params: Iterable[Tensor]) -> bool:
        """Whether every rank is known to step these same parameters."""
        size = self.group.size() if self.group else len(_ranks(_meshes(params)))
        return size == dist.get_world_size()

    def refuse_join(self) -> None:
        if any(map(_compat.joins_silently, self.ddps)):
            raise RuntimeError(
                "Under join(), a rank that runs out of data misses steps, and its optimizer "
                "state falls behind. Give every rank as many batches, or pass "
                "throw_on_early_termination=True."
            )

    def locate(
        self, params: Mapping[str, Tensor]
    ) -> tuple[dist.ProcessGroup | None, dict[str, Layout]]:
        """The group that steps together, and the layouts of the parameters that it shares."""
        averaged = set(map(id, self.replicated))
        for name, param in params.items():
            if _compat.is_hidden_dtensor(param):
                raise ValueError(f"DDP has hidden how {name!r} is sharded. Use FSDP2 in its place.")
            if hasattr(param, "ds_id") or (_compat.is_fsdp1_parameter(param) and not self.fsdp1):
                raise flattened(name)
            if name in self.local_names and (is_dtensor(param) or id(param) in averaged):
                raise ValueError(
                    f"local_params names {name!r}, which a wrapper manages. Have the wrapper "
                    "ignore it: under DDP its gradient is averaged with the other ranks'."
                )
        group = self.group or _spanning_group(params, self.clips and self.norm_group is None)
        if group is None and self.assume_replicas and dist.is_available() and dist.is_initialized():
            group = dist.group.WORLD
        if group is None or (group.size() == 1 and not self.flat):
            return None, {}
        private, flat = set(map(id, self.private)), {id(param): at for param, at in self.flat}
        shared = {
            name: param
            for name, param in params.items()
            if is_dtensor(param)
            or id(param) in flat
            or not (_compat.is_fsdp1_parameter(param) or id(param) in private)
            if name not in self.local_names
        }
        return group, find_layouts(shared, group, replicated=averaged, flat=flat)


def flattened(name: str) -> ValueError:
    """The error for a slice of a flat buffer whose position in its parameter is unknown."""
    return ValueError(
        f"{name!r} was flattened by a wrapper. Under FSDP1, set use_orig_params=True and give "
        "build_optimizer the wrapped model. Under DeepSpeed, use "
        "optim_factory.integrations.deepspeed.initialize or ConfiguredTrainer. DDP, FSDP2, HSDP "
        "and tensor parallel need neither."
    )


def check_group(argument: str, group: object) -> None:
    if group is not None and not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"{argument} must be a group that this rank is in, not {group!r}.")


def reshard(model: nn.Module) -> None:
    """Makes FSDP2 drop the weights that it gathered for a forward pass, and expose its shards."""
    for module in model.modules():
        if _is_fsdp(module, "FSDPModule"):
            module.reshard()  # type: ignore[operator]


def drop_gathered(params: Collection[Tensor], model: nn.Module | None) -> None:
    """Before these shards are overwritten: makes FSDP gather them anew. It runs no collective."""
    if "torch.distributed.fsdp" not in sys.modules:
        return
    if model is not None:
        reshard(model)
        _compat.free_fsdp1_gathers(model)
    for module in _compat.fsdp2_modules(params):  # The optimizer may know no model, or only a part.
        module.reshard()
    # Under CPU offload, the device may not yet have read the shards for a queued forward pass.
    shards = (_compat.local(p) for p in params if is_dtensor(p) or _compat.is_fsdp1_parameter(p))
    if any(shard.is_cpu and shard.is_pinned() for shard in shards):
        torch.accelerator.synchronize()


def _is_fsdp(module: nn.Module, wrapper: str) -> bool:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return fsdp is not None and isinstance(module, getattr(fsdp, wrapper))


def _meshes(params: Iterable[Tensor]) -> set[Any]:
    return {param.device_mesh for param in params if is_dtensor(param)}


def _ranks(meshes: Iterable[Any]) -> list[int]:
    return sorted({rank for mesh in meshes for rank in mesh.mesh.flatten().tolist()})


def _spanning_group(params: Mapping[str, Tensor], needs_all: bool) -> dist.ProcessGroup | None:
    """The group of the ranks in the parameters' meshes. With `needs_all` it must be the world."""
    if not (meshes := _meshes(params.values())):
        return None
    if len(ranks := _ranks(meshes)) == dist.get_world_size():
        return dist.group.WORLD
    if needs_all:
        raise ValueError(
            f"The parameters span only ranks {ranks} of {dist.get_world_size()}, so max_grad_norm "
            "would clip by the norm of those ranks alone. If the other ranks are pipeline stages, "
            "pass their group as `norm_group=`. If they are replicas, pass a `process_group=` that "
            "holds them too. If this norm is the one to clip by, pass the mesh's own group as "
            "`norm_group=`."
        )
    for mesh in sorted(meshes, key=repr):
        for dim in range(mesh.ndim):
            if mesh.size(dim) == len(ranks):
                return cast(dist.ProcessGroup, mesh.get_group(dim))
    raise ValueError(
        f"The parameters span ranks {ranks}, which no one group holds. "
        "Pass that group to build_optimizer as `process_group=`."
    )
