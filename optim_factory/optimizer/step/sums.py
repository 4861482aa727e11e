"""Completes sums that span the shards of a parameter, with one all-reduce for many of them."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from optim_factory.distributed import boxes, regions
from optim_factory.distributed.rank_group import RankGroup
from optim_factory.optimizer.params.param import ParamInfo
from optim_factory.optimizer.params.table import ParamTable


class PartialSum(NamedTuple):
    """A sum along `dims` of a parameter, over the elements that this rank holds."""

    info: ParamInfo
    dims: tuple[int, ...]
    tensor: Tensor


def add_up_over_ranks(sums: Sequence[PartialSum], ranks: RankGroup) -> None:
    """Completes each sum in place. Only the first replica of a parameter contributes."""
    wholes, parts = [], []
    for info, dims, part in sums:
        if info.layout and info.layout.cuts_any(dims):
            box = boxes.collapsed(boxes.whole(info.stored_shape), dims)
            held = regions.collapsed(info.region, dims)
            wholes.append(whole := part.new_zeros(boxes.extents(box)))
            if info.is_first_replica(ranks.rank):
                regions.put(whole, held, part.view(regions.extents(held)))
            parts.append((part, held))
    if wholes:
        for total, (part, held) in zip(ranks.totals(wholes), parts, strict=True):
            part.copy_(regions.take(total, held).view(part.shape))


def add_up_rows_over_ranks(rows: Tensor, table: ParamTable) -> None:
    """The same for sums over whole parameters, given as one row for each parameter of the table.

    It takes a fixed number of operations, where `add_up_over_ranks` takes several for each sum.
    """
    assert table.ranks
    own = on_device(tuple(table.first_replicas), rows.device)
    sent = torch.zeros_like(rows).index_copy_(0, own, rows.index_select(0, own))
    sharded = on_device(tuple(table.sharded), rows.device)
    rows.index_copy_(0, sharded, *table.ranks.totals([sent.index_select(0, sharded)]))


@functools.lru_cache(maxsize=256)
def on_device(values: tuple[int, ...], device: torch.device) -> Tensor:
    """Cached, since a copy to an accelerator may wait for it."""
    return torch.tensor(values, dtype=torch.int64, device="cpu").to(device, non_blocking=True)
