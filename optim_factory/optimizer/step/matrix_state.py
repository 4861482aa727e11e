"""The state by row or by column that a matrix rule's `transform` needs on a matrix's owner."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from optim_factory._compat import local
from optim_factory.distributed import boxes, regions
from optim_factory.distributed.blocks import Block
from optim_factory.distributed.boxes import Box
from optim_factory.distributed.rank_group import RankGroup
from optim_factory.distributed.regions import Region
from optim_factory.optimizer.params.param import ParamInfo
from optim_factory.optimizer.state.specs import State
from optim_kernels.ops.operands import StepDecision


class ReducedState(NamedTuple):
    """One parameter's state of one name, which has size 1 along `dims`."""

    info: ParamInfo
    name: str
    dims: tuple[int, ...]
    matrices_travel: bool
    """Whether any of the parameter's matrices goes through the exchange."""

    @property
    def travels(self) -> bool:
        """False only where each part is one box, and its only holder also owns its matrices."""
        layout = self.info.layout
        is_spread = layout is not None and (layout.interleaves or layout.cuts_any(self.dims))
        return self.matrices_travel or is_spread

    @property
    def held(self) -> Region:
        return regions.collapsed(self.info.region, self.dims)

    @property
    def box(self) -> Box:
        """The part that this rank works on: the whole tensor, if it travels."""
        whole = boxes.collapsed(boxes.whole(self.info.shape), self.dims)
        return whole if self.travels else regions.first_box(self.held)

    def is_first_holder(self, rank: int) -> bool:
        is_first_part = not any(regions.first_box(self.info.region)[dim][0] for dim in self.dims)
        return is_first_part and self.info.is_first_replica(rank)


class TransformState:
    """Copies of the state for one step. It is small, so one all-reduce each way moves it all."""

    def __init__(
        self,
        tensors: Sequence[ReducedState],
        state: Mapping[Tensor, State],
        ranks: RankGroup | None,
    ) -> None:
        self._ranks = ranks
        self._tensors = [each for each in tensors if each.name in state[each.info.param]]
        self._stored = [local(state[each.info.param][each.name]) for each in self._tensors]
        self._by_param: dict[str, list[int]] = {}
        self._before, self._after = [], []
        for i, (each, stored) in enumerate(zip(self._tensors, self._stored, strict=True)):
            self._by_param.setdefault(each.info.name, []).append(i)
            self._after.append(stored.new_zeros(boxes.extents(each.box)))
            self._before.append(torch.zeros_like(self._after[-1]) if each.travels else stored)
            if each.travels and ranks and each.is_first_holder(ranks.rank):
                regions.put(self._before[-1], each.held, stored)
        self._share(self._before)

    @contextmanager
    def batched(self, blocks: Sequence[Block], dtype: torch.dtype) -> Iterator[dict[str, Tensor]]:
        """By name, the state of these matrices: (count, out or 1, in or 1), to change in place."""
        parts: dict[str, list[tuple[Tensor, Tensor]]] = {}
        for block in blocks:
            for i in self._by_param.get(block.name, ()):
                each = self._tensors[i]
                index = boxes.slices(boxes.collapsed(block.box, each.dims), each.box)
                before, after = (
                    side[i][index].movedim(block.out_dim, int(block.stacked))
                    for side in (self._before, self._after)
                )
                shape = block.count, before.shape[block.stacked], -1
                parts.setdefault(each.name, []).append((before.reshape(shape).to(dtype), after))
        batches = {name: torch.cat([before for before, _ in each]) for name, each in parts.items()}
        yield batches
        for name, pairs in parts.items():
            results = batches[name].split([len(before) for before, _ in pairs])
            for result, (_, after) in zip(results, pairs, strict=True):
                after.copy_(result.view(after.shape))

    def store(self, stepped: Collection[str], decision: StepDecision) -> None:
        """Takes the owners' results for the parameters that were stepped."""
        self._share(self._after)
        for each, stored, after in zip(self._tensors, self._stored, self._after, strict=True):
            if each.info.name in stepped:
                decision.write(stored, regions.take(after, each.held) if each.travels else after)

    def _share(self, side: list[Tensor]) -> None:
        """Each element is zero on all ranks but one, so the sum is exact."""
        travelling = [i for i, each in enumerate(self._tensors) if each.travels]
        if travelling and self._ranks:
            totals = self._ranks.totals([side[i] for i in travelling])
            for i, total in zip(travelling, totals, strict=True):
                side[i] = total
