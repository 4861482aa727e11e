"""Which ranks hold which part of each parameter. Nothing here communicates."""

from __future__ import annotations

import itertools
import math
import sys
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, TypeGuard

import torch
import torch.distributed as dist
from torch import Tensor

from optim_factory._compat import SHARD_PLACEMENTS, local, wrap_shard
from optim_factory.distributed import boxes, regions
from optim_factory.distributed.boxes import Box
from optim_factory.distributed.regions import Region

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor import DTensor


def is_dtensor(tensor: object) -> TypeGuard[DTensor]:
    # Importing DTensor takes a second, and whoever has one has imported it.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def like(
    part: Tensor,
    template: Tensor,
    shape: Sequence[int] | None = None,
    reduced: Container[int] = (),
) -> Tensor:
    """Wraps `part` as a DTensor that is placed like `template`, if `template` is a DTensor.

    The result has the global `shape`, by default the template's, and is not sharded along the
    `reduced` dimensions.
    """
    if not is_dtensor(template):
        return part
    whole = template if shape is None else torch.empty(shape, device="meta")
    return wrap_shard(part, template.device_mesh, placements_of(template, reduced) or (), whole)


def placements_of(tensor: Tensor, reduced: Container[int] = ()) -> tuple[Any, ...] | None:
    """A DTensor's placements, with `Replicate` for each `Shard` of a `reduced` dimension."""
    if not is_dtensor(tensor):
        return None
    from torch.distributed.tensor import Replicate

    return tuple(
        Replicate() if getattr(each, "dim", None) in reduced else each for each in tensor.placements
    )


@dataclass(frozen=True, eq=False)
class Grid:
    """`ranks[replica][shard]`: each row holds one whole copy. Equal grids are one object."""

    ranks: tuple[tuple[int, ...], ...]

    @property
    def replicas(self) -> int:
        return len(self.ranks)

    @cached_property
    def position(self) -> dict[int, tuple[int, int]]:
        """Rank → (replica, shard)."""
        rows = enumerate(self.ranks)
        return {rank: (i, j) for i, row in rows for j, rank in enumerate(row)}


@dataclass(frozen=True, eq=False)
class Layout:
    """A grid of ranks, and the region that each shard holds. Equal layouts are one object."""

    grid: Grid
    regions: tuple[Region, ...]
    assumed: bool = False
    """Whether the replicas are only assumed to be equal: no wrapper or placement says so."""
    flattened: tuple[int, ...] | None = None
    """The true shape, where each region is a range of the flattened tensor (FSDP1, ZeRO)."""

    def region(self, rank: int) -> Region:
        return self.regions[self.grid.position[rank][1]]

    @cached_property
    def tiles(self) -> tuple[tuple[Box, ...], ...]:
        """What each shard holds, as boxes of the tensor in its true shape."""
        if (shape := self.flattened) is None:
            return tuple(tuple(tile.box for tile in regions.tiles(held)) for held in self.regions)
        return tuple(tuple(boxes.tiles(*span, shape)) for ((span,),) in self.regions)

    @cached_property
    def largest_shard(self) -> int:
        return max(math.prod(regions.extents(region)) for region in self.regions)

    @cached_property
    def cut_dims(self) -> frozenset[int]:
        """The dimensions along which the shards differ."""
        spans = enumerate(zip(*self.regions, strict=True))
        return frozenset(dim for dim, each in spans if len(set(each)) > 1)

    @cached_property
    def interleaves(self) -> bool:
        """Whether a shard holds several ranges of one dimension."""
        return any(len(ranges) > 1 for region in self.regions for ranges in region)

    def cuts_any(self, dims: Iterable[int]) -> bool:
        """Whether a sum along `dims` spans more than one shard."""
        return not self.cut_dims.isdisjoint(dims)


class FlatShards(NamedTuple):
    """A tensor of which rank r holds the elements from r·size − offset on, at most `size`."""

    shape: tuple[int, ...]
    offset: int
    size: int

    def range_of(self, rank: int) -> tuple[int, int]:
        edges = (each * self.size - self.offset for each in (rank, rank + 1))
        start, stop = (min(max(edge, 0), math.prod(self.shape)) for edge in edges)
        return start, stop


Cut = tuple[int, int] | None
"""What a mesh dimension does to a tensor: shards it (dimension, split factor), or replicates it."""


@dataclass
class Layouts:
    """Makes and caches the layouts over a group of `size` ranks."""

    size: int
    _grids: dict[Any, Grid] = field(default_factory=dict)
    _layouts: dict[Any, Layout] = field(default_factory=dict)

    def replicated(self, shape: tuple[int, ...], assumed: bool) -> Layout:
        return self.on_mesh(shape, tuple(range(self.size)), (self.size,), (None,), assumed)

    def flat(self, shards: FlatShards) -> Layout:
        if shards not in self._layouts:
            table = (tuple(range(self.size)),)
            ranges = tuple(regions.of((shards.range_of(rank),)) for rank in range(self.size))
            grid = self._grids.setdefault(table, Grid(table))
            self._layouts[shards] = Layout(grid, ranges, flattened=shards.shape)
        return self._layouts[shards]

    def on_mesh(
        self,
        shape: tuple[int, ...],
        ranks: tuple[int, ...],
        mesh_shape: tuple[int, ...],
        cuts: tuple[Cut, ...],
        assumed: bool = False,
    ) -> Layout:
        """`ranks` lists the mesh in row-major order. Ranks outside it are taken for replicas."""
        key = shape, ranks, mesh_shape, cuts, assumed
        if key not in self._layouts:
            sharding = [dim for dim, cut in enumerate(cuts) if cut]
            shards = list(itertools.product(*(range(mesh_shape[dim]) for dim in sharding)))
            mesh = torch.tensor(ranks, device="cpu").view(mesh_shape)
            last = list(range(-len(sharding), 0))
            rows = mesh.movedim(sharding, last).reshape(-1, len(shards)).tolist()
            table = tuple(
                tuple(rank + shift for rank in row)
                for shift in self._mesh_offsets(ranks)
                for row in rows
            )
            sized = [(*cut, size) for cut, size in zip(cuts, mesh_shape, strict=True) if cut]
            order = _in_order(sized)
            self._layouts[key] = Layout(
                self._grids.setdefault(table, Grid(table)),
                tuple(_region(shape, order, shard) for shard in shards),
                assumed or len(ranks) < self.size,
            )
        return self._layouts[key]

    def _mesh_offsets(self, ranks: tuple[int, ...]) -> list[int]:
        """What to add to a sub-mesh's ranks to get each of the sub-meshes that cover the group."""
        free, shifts = set(range(self.size)), []
        while free:
            shifts.append(min(free) - min(ranks))
            covered = {rank + shifts[-1] for rank in ranks}
            if not covered <= free:
                raise ValueError(f"its mesh of ranks {ranks} does not tile the process group")
            free -= covered
        return shifts


class _Chunking(NamedTuple):
    """How the `axis`-th sharding dimension of a mesh cuts a tensor: see `regions.chunk`."""

    axis: int
    dim: int
    chunks: int
    packs: int


def _in_order(cuts: Sequence[tuple[int, int, int]]) -> list[_Chunking]:
    """Each (dimension, split factor, mesh size), in the order in which they cut the tensor.

    A split factor has two meanings. FSDP2 over tensor parallel sets it to the number of shards that
    the later mesh dimensions make, and chunks what those leave. Any other factor counts the packed
    projections, of which each shard gets one chunk each.
    """
    order: list[_Chunking] = []
    for axis, (dim, factor, size) in reversed(list(enumerate(cuts))):
        if 1 < factor == math.prod(later.chunks for later in order if later.dim == dim):
            order.append(_Chunking(axis, dim, size, packs=1))
        else:
            order.insert(0, _Chunking(axis, dim, size, packs=factor))
    return order


def _region(shape: tuple[int, ...], order: Sequence[_Chunking], shard: tuple[int, ...]) -> Region:
    region = list(regions.of(boxes.whole(shape)))
    for axis, dim, chunks, packs in order:
        region[dim] = regions.chunk(region[dim], chunks, shard[axis], packs)
    return tuple(region)


def find_layouts(
    params: Mapping[str, Tensor],
    group: dist.ProcessGroup,
    *,
    replicated: Container[int],
    flat: Mapping[int, FlatShards],
) -> dict[str, Layout]:
    """Each parameter's layout, with ranks numbered as `group` numbers them.

    `replicated` has the ids of the plain tensors that a wrapper keeps equal, and `flat` those of
    the tensors that it has flattened.
    """
    layouts = Layouts(group.size())
    in_group = {rank: i for i, rank in enumerate(dist.get_process_group_ranks(group))}
    mesh_ranks: dict[DeviceMesh, tuple[int, ...]] = {}
    found = {}
    for name, param in params.items():
        shape = tuple(param.shape)
        if id(param) in flat:
            found[name] = layouts.flat(flat[id(param)])
            if regions.extents(found[name].region(group.rank())) != shape:
                raise RuntimeError(
                    f"{name!r} is not this rank's flat shard. Use the optimizer outside "
                    "summon_full_params, and not between a forward pass and its backward pass."
                )
            continue
        if not is_dtensor(param):
            found[name] = layouts.replicated(shape, assumed=id(param) not in replicated)
            continue
        try:
            mesh = param.device_mesh
            if mesh not in mesh_ranks:
                ranks = mesh.mesh.flatten().tolist()
                if not set(ranks) <= in_group.keys():
                    raise ValueError("its mesh has ranks outside the process group")
                mesh_ranks[mesh] = tuple(in_group[rank] for rank in ranks)
            cuts = tuple(_cut(placement) for placement in param.placements)
            found[name] = layouts.on_mesh(shape, mesh_ranks[mesh], tuple(mesh.shape), cuts)
            if regions.extents(found[name].region(group.rank())) != local(param).shape:
                raise ValueError("its shards are not those that `torch.chunk` cuts")
        except ValueError as error:
            raise ValueError(
                f"Cannot step {name!r}, placed as {param.placements}: {error}. Use DDP, FSDP2, "
                "HSDP or tensor parallel, with a `process_group` that holds every mesh. For "
                "pipeline stages, pass `norm_group`."
            ) from None
    return found


def _cut(placement: Any) -> Cut:
    if placement.is_replicate():
        return None
    if type(placement).__name__ not in SHARD_PLACEMENTS:
        raise ValueError("only sharded and replicated dimensions are supported")
    return placement.dim, getattr(placement, "split_factor", 1)
