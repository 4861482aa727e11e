"""Completes sums that span the shards of a parameter, with one all-reduce for many of them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from optim_factory.distributed import boxes, regions
from optim_factory.distributed.rank_group import RankGroup
from optim_factory.optimizer.params.param import ParamInfo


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
