"""Measures the gradient, update and weight norms of one step, over all shards."""

from __future__ import annotations

import contextlib
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from optim_factory._compat import local
from optim_factory.optimizer.params.table import Group, ParamTable, real
from optim_kernels.ops.lists import batched
from optim_kernels.ops.operands import ParamShard
from optim_kernels.ops.precision import join_master
from optim_kernels.ops.shards import Shards

NORMS = ("grad_norm", "update_norm", "weight_norm")
_UNWATCHED = contextlib.nullcontext()


class Stats(NamedTuple):
    """The result stays on the device until it is read."""

    update: int
    names: list[str]
    groups: list[str]
    squares: Tensor
    """One row for each parameter, in the order of `NORMS`."""

    def read(self) -> dict[str, Any]:
        rows = self.squares.tolist()
        by_group = defaultdict(list)
        for group, row in zip(self.groups, rows, strict=True):
            by_group[group].append(row)
        return {
            "update": self.update,
            "groups": {name: _norms(members) for name, members in by_group.items()},
            "params": {name: _norms([row]) for name, row in zip(self.names, rows, strict=True)},
        }


def _norms(rows: list[list[float]]) -> dict[str, float]:
    columns = zip(NORMS, zip(*rows, strict=True), strict=True)
    return {name: math.sqrt(sum(squares)) for name, squares in columns}


class Meter:
    """What a step that is not measured has: it does nothing."""

    def follow(self, state: Mapping[Tensor, Mapping[str, Tensor]]) -> None:
        """Called before any weight moves."""

    def watching(self, shards: Iterable[ParamShard]) -> contextlib.AbstractContextManager[None]:
        """Goes around whatever moves these weights."""
        return _UNWATCHED

    def runs(self, indices: Sequence[int], shards: Shards, limit: int) -> Iterable[Sequence[int]]:
        """The shards to step and watch together, so that their copies fit in `limit` bytes."""
        return [indices]


class NormMeter(Meter):
    """Compares weights with copies from before the kernel, which runs as it does unwatched."""

    def __init__(
        self, table: ParamTable, grads: Sequence[Tensor | None], loss_scale: Tensor | None
    ) -> None:
        self._table = table
        self._squares = torch.zeros(len(table.params), 3, dtype=table.wide, device=table.home)
        self._rows: dict[int, int] = {}
        for row, grad in enumerate(grads):
            if grad is not None:
                self.add(row, "grad_norm", grad)
        if loss_scale is not None:
            self._squares /= loss_scale.to(self._squares).square()

    def follow(self, state: Mapping[Tensor, Mapping[str, Tensor]]) -> None:
        """A shard has no name, but every part of a parameter carries the same `step` tensor."""
        held = (state[info.param] for info in self._table.params)
        self._rows = {id(local(s["step"])): row for row, s in enumerate(held) if "step" in s}

    @contextlib.contextmanager
    def watching(self, shards: Iterable[ParamShard]) -> Iterator[None]:
        copies = [(shard, _weight(shard).clone()) for shard in shards]
        yield
        for shard, before in copies:
            self.add_update(self._rows[id(shard.step)], before, _weight(shard))

    def runs(self, indices: Sequence[int], shards: Shards, limit: int) -> Iterable[Sequence[int]]:
        return batched(indices, lambda index: 4 * shards.weights[index].numel(), limit)

    def add_update(self, row: int, before: Tensor, after: Tensor) -> None:
        """Overwrites `before`."""
        wide = torch.promote_types(before.dtype, torch.float32)
        self.add(row, "update_norm", before.to(wide).sub_(after))

    def add(self, row: int, name: str, part: Tensor) -> None:
        if part.numel():
            norm = self._table.backend(part.device).norm([real(part)]).to(self._squares.device)
            self._squares[row, NORMS.index(name)] += norm.to(self._squares).square()

    def finish(self, update: int, groups: Sequence[Group]) -> Stats:
        """A collective, where the parameters are shared among ranks."""
        table, squares = self._table, self._squares
        for row, info in enumerate(table.params):
            self.add(row, "weight_norm", local(info.param).detach())
        if table.ranks and (shared := [row for row, p in enumerate(table.params) if p.layout]):
            replicas = squares.new_tensor([[table.params[row].replicas] for row in shared])
            (squares[shared],) = table.ranks.totals([squares[shared] / replicas])
        labels = [group.get("name", f"group {index}") for index, group in enumerate(groups)]
        names = [info.name for info in table.params]
        return Stats(update, names, [labels[info.group] for info in table.params], squares)


def _weight(shard: ParamShard) -> Tensor:
    return shard.weight if shard.master is None else join_master(shard.weight, shard.master)


def read_stats(stats: Stats | None, period: int) -> dict[str, Any]:
    if not period:
        raise RuntimeError("Nothing was measured. Set `track_stats: true`, or to a period.")
    return stats.read() if stats else {}
