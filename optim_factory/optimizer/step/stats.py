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
from optim_kernels.ops.chunks import cut
from optim_kernels.ops.operands import ParamShard
from optim_kernels.ops.precision import join_master

NORMS = ("grad_norm", "update_norm", "weight_norm")
_SHARE, _LEAST = 32, 1 << 14
"""A measured step copies 1/32 of the weights at a time, but no fewer than this many elements."""


class Stats(NamedTuple):
    """The squared norms of one update. They stay on the device until they are read."""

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


class NormMeter:
    """Measures an update from a copy of the old weights, so the same kernels run as without it.

    Only `measuring` needs the `state`.

    Attributes:
        limit: The most elements to measure at once, unless one tensor has more.
    """

    def __init__(
        self,
        table: ParamTable,
        grads: Sequence[Tensor | None],
        loss_scale: Tensor | None,
        state: Mapping[Tensor, Mapping[str, Tensor]] | None = None,
    ) -> None:
        self._table = table
        self.limit = max(_LEAST, sum(local(info.param).numel() for info in table.params) // _SHARE)
        self._squares = torch.zeros(len(table.params), 3, dtype=table.wide, device=table.home)
        # A shard has no name, but every part of a parameter carries the same `step` tensor.
        held = (state[info.param] for info in table.params) if state else ()
        self._rows = {id(local(s["step"])): row for row, s in enumerate(held) if "step" in s}
        for row, grad in enumerate(grads):
            if grad is not None:
                self._add(row, "grad_norm", grad)
        if loss_scale is not None:
            self._squares /= loss_scale.to(self._squares).square()

    @contextlib.contextmanager
    def measuring(self, shards: Iterable[ParamShard]) -> Iterator[None]:
        copies = [
            (s, s.weight.clone(), None if s.master is None else s.master.clone()) for s in shards
        ]
        yield
        for shard, weight, master in copies:
            self.add_update(
                self._rows[id(shard.step)], weight, shard.weight, (master, shard.master)
            )

    def add_update(
        self,
        row: int,
        before: Tensor,
        after: Tensor,
        masters: Sequence[Tensor | None] = (None, None),
    ) -> None:
        """It works in chunks, and may overwrite `before`. `masters` go with the two weights."""
        limit = min(self.limit, self._table.backend(after.device).chunk_elements)
        for index in cut(after.shape, limit, after.ndim - 1) if after.numel() > limit else [()]:
            old, new = (
                weight[index] if master is None else join_master(weight[index], master[index])
                for weight, master in zip((before, after), masters, strict=True)
            )
            wide = torch.promote_types(old.dtype, torch.float32)
            self._add(row, "update_norm", old.to(wide).sub_(new))

    def _add(self, row: int, name: str, part: Tensor) -> None:
        if part.numel():
            norm = self._table.backend(part.device).norm([real(part)]).to(self._squares.device)
            self._squares[row, NORMS.index(name)] += norm.to(self._squares).square()

    def finish(self, update: int, groups: Sequence[Group]) -> Stats:
        """A collective, where the parameters are shared among ranks."""
        table, squares = self._table, self._squares
        for row, info in enumerate(table.params):
            self._add(row, "weight_norm", local(info.param).detach())
        if table.ranks and (shared := [row for row, p in enumerate(table.params) if p.layout]):
            replicas = squares.new_tensor([[table.params[row].replicas] for row in shared])
            (squares[shared],) = table.ranks.totals([squares[shared] / replicas])
        labels = [group.get("name", f"group {index}") for index, group in enumerate(groups)]
        names = [info.name for info in table.params]
        return Stats(update, names, [labels[info.group] for info in table.params], squares)


def read_stats(stats: Stats | None, period: int) -> dict[str, Any]:
    if not period:
        raise RuntimeError(
            "Nothing was measured. Set `track_stats: true`, or to a number of steps."
        )
    return stats.read() if stats else {}
