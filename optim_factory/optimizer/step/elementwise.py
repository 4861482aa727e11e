"""Steps the rules that have no fused kernel: their passes, their sums, then their direction.

A rule cannot tell the shards of a parameter from the pieces into which a large shard is cut here.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from optim_factory._compat import local
from optim_factory.distributed import boxes
from optim_factory.distributed.rank_group import RankGroup
from optim_factory.optimizer.params.param import ParamInfo
from optim_factory.optimizer.params.table import ParamTable
from optim_factory.optimizer.state.specs import State, reduced_dims
from optim_factory.optimizer.step.jobs import Job, Jobs, Stepper
from optim_factory.optimizer.step.stats import Meter
from optim_factory.rules.base import Axes, ParamView
from optim_kernels.ops.chunks import chunks_of
from optim_kernels.ops.operands import Index, ParamShard, StepDecision
from optim_kernels.ops.precision import Fp32View, wide_sum

T = TypeVar("T")


class Reduced(NamedTuple):
    """This rank's part of a tensor that has size 1 along `dims` of the parameter."""

    tensor: Tensor
    dims: tuple[int, ...]

    def part(self, index: Index | None) -> Tensor:
        """What belongs to one piece of the parameter."""
        if index is None or not self.tensor.ndim:
            return self.tensor
        return self.tensor[tuple(slice(None) if d in self.dims else s for d, s in enumerate(index))]

    def ends_with(self, index: Index | None, shape: torch.Size) -> bool:
        """Whether no later piece shares that part."""
        return all(s.stop == shape[d] for d, s in enumerate(index or ()) if d in self.dims)


def run(
    jobs: Mapping[Stepper, Jobs],
    state: Mapping[Tensor, State],
    table: ParamTable,
    decisions: Mapping[Stepper, StepDecision],
    meter: Meter,
) -> None:
    steps: list[_ParamStep] = []
    for stepper in jobs:
        own = jobs[stepper].each(table)
        backend, decision = table.backend(stepper.device), decisions[stepper]
        backend.ran.update({(stepper.update.name, "portable"): len(own)} if own else {})
        steps += (
            _ParamStep(info, shard, stepper, state[info.param], decision, backend.chunk_elements)
            for info, shard in (_with_absent(own, stepper, state, table) if table.ranks else own)
        )
    for index in range(max((len(step.passes) for step in steps), default=0)):
        sums = [(step, step.run_pass(index)) for step in steps if index < len(step.passes)]
        if table.ranks:
            _add_up_over_ranks([(step.info, each) for step, each in sums], table.ranks)
        for step, each in sums:
            step.sums |= each
    for step in steps:
        step.descend(meter)


class _ParamStep:
    def __init__(
        self,
        info: ParamInfo,
        shard: ParamShard,
        stepper: Stepper,
        state: State,
        decision: StepDecision,
        limit: int,
    ) -> None:
        self.info, self._stepper, self._decision = info, stepper, decision
        self.passes = stepper.rule.passes()
        self.sums: dict[str, Reduced] = {}
        self._is_absent = shard.step is not local(state["step"])
        self._pieces = (
            [((slice(0, 0),), shard)] if self._is_absent else list(chunks_of(shard, limit))
        )
        self._shape = shard.weight.shape
        self._dtype = torch.promote_types(shard.weight.dtype, torch.float32)
        self._names, reduced = stepper.state_names(info.shape)
        self._reduced = {
            name: Reduced(local(state[name]), reduced_dims(axes, len(info.shape)))
            for name, axes in reduced.items()
        }

    def run_pass(self, index: int) -> dict[str, Reduced]:
        """This rank's share of the sums that the pass asks for."""
        sums: dict[str, Reduced] = {}
        for place, piece in self._pieces:
            view = Fp32View(piece, self._decision)
            add = functools.partial(self._add, sums, place, view.shape)
            self._call(self.passes[index], place, view, add)
            view.store_moments()
        return sums

    def descend(self, meter: Meter) -> None:
        if self._is_absent:
            return
        update = self._stepper.update
        for place, piece in self._pieces:
            with meter.watching([piece]):
                view, direction = Fp32View(piece, self._decision), self._stepper.rule.direction
                with update.averaging([view]):
                    update.descend(view, self._call(direction, place, view, None))
                view.store()

    def _call(
        self, formula: Callable[[ParamView], T], place: Index | None, view: Fp32View, add: Any
    ) -> T:
        state = dict(zip(self._names, view.moments, strict=True))
        state |= {name: each.part(place).clone() for name, each in self._reduced.items()}
        sums = {name: each.part(place).to(self._dtype) for name, each in self.sums.items()}
        p = ParamView(view, state, self.info.shape, self._stepper.update.lr, sums, add)
        result = formula(p)
        p._keep_assignments()
        # State that pieces share must advance once, so only the last piece's copy is stored.
        for name, each in self._reduced.items():
            if not self._is_absent and each.ends_with(place, self._shape):
                self._decision.write(each.part(place), state[name])
        return result

    def _add(
        self,
        sums: dict[str, Reduced],
        place: Index | None,
        shape: torch.Size,
        name: str,
        terms: Tensor,
        axes: Axes | None,
    ) -> None:
        if axes is not None and self.info.is_flat:
            raise RuntimeError(f"FSDP1's and ZeRO's flat shards have no axes {axes}. Use FSDP2.")
        dims = reduced_dims(axes, len(self.info.box))
        part = wide_sum(terms.expand(shape), dims)
        if name not in sums:
            held = boxes.extents(boxes.collapsed(self.info.box, dims))
            sums[name] = Reduced(part.new_zeros(() if axes is None else held), dims)
        sums[name].part(place).add_(part)


def _with_absent(
    jobs: Sequence[Job], stepper: Stepper, state: Mapping[Tensor, State], table: ParamTable
) -> Iterator[Job]:
    """Adds zero rows of each sharded parameter that has no gradient.

    If ranks disagree on which gradients exist, their all-reduces still match, and they live to
    report it.
    """
    shards = {info.name: shard for info, shard in jobs}
    for info in (table.params[place] for place in table.by_group[stepper.index, stepper.device]):
        held = state[info.param]
        if info.name in shards:
            yield info, shards[info.name]
        elif info.layout and info.layout.cut_dims and "step" in held and stepper.rule.passes():
            nothing = local(info.param)[:0]
            moments = tuple(local(held[name])[:0] for name in stepper.state_names(info.shape)[0])
            yield info, ParamShard(nothing, nothing, torch.ones_like(held["step"]), moments)


def _add_up_over_ranks(
    sums: Sequence[tuple[ParamInfo, Mapping[str, Reduced]]], ranks: RankGroup
) -> None:
    """Completes, in one all-reduce, the sums that run across a cut. One replica contributes."""
    wholes, parts = [], []
    for info, named in sums:
        for part, dims in named.values():
            if info.layout is None or info.layout.cut_dims.isdisjoint(dims):
                continue
            box = boxes.collapsed(boxes.whole(info.stored_shape), dims)
            held = boxes.slices(boxes.collapsed(info.box, dims), box)
            wholes.append(whole := part.new_zeros(boxes.extents(box)))
            if info.is_first_replica(ranks.rank):
                whole[held] = part
            parts.append((part, held))
    if wholes:
        for total, (part, held) in zip(ranks.totals(wholes), parts, strict=True):
            part.copy_(total[held].view(part.shape))
