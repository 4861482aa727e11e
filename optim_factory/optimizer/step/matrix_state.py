"""The state by row or by column that a matrix rule's `transform` needs on a matrix's owner."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from optim_factory._compat import local
from optim_factory.distributed import boxes, regions
from optim_factory.distributed.blocks import Block
from optim_factory.distributed.boxes import Box
from optim_factory.distributed.regions import Region
from optim_factory.optimizer.params.param import ParamInfo
from optim_factory.optimizer.step.context import StepContext
from optim_kernels.backends.normuon import joined
from optim_kernels.ops.operands import Index, StepDecision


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


class StateLayout:
    """Where the state of each block lies. A plan keeps it, so that no step works that out again."""

    def __init__(self, tensors: Iterable[ReducedState]) -> None:
        self._by_param: dict[str, list[ReducedState]] = defaultdict(list)
        self._parts: dict[Block, list[tuple[ReducedState, Index]]] = {}
        self.travelling: list[ReducedState] = []
        for each in tensors:
            self._by_param[each.info.name].append(each)
            self.travelling += [each] * each.travels

    def parts(self, block: Block) -> list[tuple[ReducedState, Index]]:
        """Each state tensor of the block's parameter, with the index of the block's part in it."""
        if block not in self._parts:
            self._parts[block] = [
                (each, boxes.slices(boxes.collapsed(block.box, each.dims), each.box))
                for each in self._by_param[block.name]
            ]
        return self._parts[block]


class TransformState:
    """The state for one step. It is small, so one all-reduce each way moves all that travels."""

    def __init__(self, layout: StateLayout, context: StepContext) -> None:
        self._layout, self._context, self._ranks = layout, context, context.table.ranks
        self._travelling = [
            each for each in layout.travelling if each.name in context.state[each.info.param]
        ]
        before, self._after = [], {}
        for each in self._travelling:
            before.append(self._stored(each).new_zeros(boxes.extents(each.box)))
            self._after[each.info.name, each.name] = torch.zeros_like(before[-1])
            if self._ranks and each.is_first_holder(self._ranks.rank):
                regions.put(before[-1], each.held, self._stored(each))
        self._before = dict(zip(self._after, self._totals(before), strict=True))

    @contextmanager
    def batched(
        self, blocks: Sequence[Block], dtype: torch.dtype, decision: StepDecision
    ) -> Iterator[dict[str, Tensor]]:
        """By name, the state of these matrices: (count, out or 1, in or 1), to change in place."""
        parts: dict[str, list[Tensor]] = defaultdict(list)
        for block in blocks:
            for each, index in self._layout.parts(block):
                if each.name in self._context.state[each.info.param]:
                    part = self._part(each, index)
                    parts[each.name].append(part.movedim(block.out_dim, int(block.stacked)))
        count, stacked = sum(block.count for block in blocks), blocks[0].stacked
        with ExitStack() as stack:
            yield {
                name: stack.enter_context(joined(own, dtype, decision)).view(
                    count, own[0].shape[stacked], -1
                )
                for name, own in parts.items()
            }

    def of_blocks(self, blocks: Sequence[Block]) -> list[Tensor]:
        """Each block's part of its parameter's only state, to change in place."""
        return [self._part(*self._layout.parts(block)[0]) for block in blocks]

    def of_shards(
        self, tensors: Sequence[Tensor], blocks: Sequence[Block], cuts: Collection[int]
    ) -> Sequence[Tensor]:
        """`of_blocks`, with no Python call for a block that is a whole shard.

        Args:
            tensors: For each block, the state of the shard that holds it.
            blocks: Blocks that this rank holds.
            cuts: The positions in `blocks` of those that are only a part of their shard.
        """
        if self._travelling:
            return self.of_blocks(blocks)
        tensors = list(tensors)
        for entry in cuts:
            ((_, index),) = self._layout.parts(blocks[entry])
            tensors[entry] = tensors[entry][index]
        return tensors

    def store(self, stepped: Collection[str], decision_of: Callable[[str], StepDecision]) -> None:
        """Takes the owners' results for the parameters that were stepped."""
        results = self._totals(list(self._after.values()))
        for each, result in zip(self._travelling, results, strict=True):
            if each.info.name in stepped:
                decision = decision_of(each.info.name)
                decision.write(self._stored(each), regions.take(result, each.held))

    def _stored(self, each: ReducedState) -> Tensor:
        return local(self._context.state[each.info.param][each.name])

    def _part(self, each: ReducedState, index: Index) -> Tensor:
        if (key := (each.info.name, each.name)) not in self._after:
            return self._stored(each)[index]
        return self._after[key][index].copy_(self._before[key][index])

    def _totals(self, tensors: list[Tensor]) -> Sequence[Tensor]:
        """Each element is zero on all ranks but one, so the sum is exact."""
        return self._ranks.totals(tensors) if tensors and self._ranks else tensors
