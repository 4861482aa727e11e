"""The elementwise path: a fused kernel, or else the rule's own `passes` and `direction`.

A large shard is given to the rule in chunks. To the rule, a chunk is just a smaller shard.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from optim_factory._compat import local
from optim_factory.distributed import boxes, regions
from optim_factory.distributed.rank_group import RankGroup
from optim_factory.optimizer.params.param import ParamInfo
from optim_factory.optimizer.state.specs import State, reduced_dims
from optim_factory.optimizer.step.context import StepContext
from optim_factory.optimizer.step.group_step import GroupStep
from optim_factory.rules.base import Axes, ParamView, keep_assignments
from optim_kernels.ops.chunks import chunks_of
from optim_kernels.ops.operands import Index, ParamShard
from optim_kernels.ops.precision import Fp32View, wide_sum

T = TypeVar("T")


def run_fused(steps: Sequence[GroupStep], context: StepContext) -> None:
    for step in (step.without_empty(context.table) for step in steps):
        for batch in context.batches(step.shards, step.indices, step.backend.batch_bytes):
            step.backend.update(step.update, step.shards.select(batch), step.decision)


def run_unfused(steps: Sequence[GroupStep], context: StepContext) -> None:
    """Each pass runs over all parameters, so that one all-reduce completes all of its sums."""
    for step in (step for step in steps if step.indices):
        step.backend.ran[step.update.name, "portable"] += len(step.indices)
    params = [param for step in steps for param in _param_steps(step, context)]
    for index in range(max((len(param.passes) for param in params), default=0)):
        sums = [(param, param.run_pass(index)) for param in params if index < len(param.passes)]
        if ranks := context.table.ranks:
            _add_up_over_ranks([(param.info, each) for param, each in sums], ranks)
        for param, each in sums:
            param.sums |= each
    for param in params:
        param.descend(context)


def _param_steps(step: GroupStep, context: StepContext) -> Iterator[_ParamStep]:
    """A sharded parameter without a gradient joins the passes too, with no rows.

    So ranks that disagree on which gradients exist do not hang, and can report it.
    """
    table, shards = context.table, dict(zip(step.indices, step.shards, strict=True))
    for index in table.by_group[step.index, step.device] if table.ranks else shards:
        info = table.params[index]
        state, is_sharded = context.state[info.param], info.layout and info.layout.cut_dims
        if index in shards or (is_sharded and "step" in state and step.rule.passes()):
            yield _ParamStep(step, info, state, shards.get(index))


class _Reduced(NamedTuple):
    """This rank's part of a tensor that has size 1 along `dims` of the parameter."""

    tensor: Tensor
    dims: tuple[int, ...]

    def part(self, index: Index | None) -> Tensor:
        """The values that belong to the chunk at `index`."""
        if index is None or not self.tensor.ndim:
            return self.tensor
        return self.tensor[tuple(slice(None) if d in self.dims else s for d, s in enumerate(index))]

    def ends_with(self, index: Index | None, shape: torch.Size) -> bool:
        """Whether the chunk at `index` is the last one that uses its values."""
        return all(s.stop == shape[d] for d, s in enumerate(index or ()) if d in self.dims)


class _ParamStep:
    """Calls a rule on each chunk of one parameter. `shard` is None if it has no gradient."""

    def __init__(
        self, step: GroupStep, info: ParamInfo, state: State, shard: ParamShard | None
    ) -> None:
        self.info, self._step, self._shard = info, step, shard
        self.passes = step.rule.passes()
        self.sums: dict[str, _Reduced] = {}
        self._dtype = torch.promote_types(info.param.dtype.to_real(), torch.float32)
        self._moment_names, reduced = step.state_names(info.shape)
        self._reduced = {
            name: _Reduced(local(state[name]), reduced_dims(axes, len(info.shape)))
            for name, axes in reduced.items()
        }
        if shard is not None:
            self._chunks = list(chunks_of(shard, step.backend.chunk_elements))
        else:
            nothing, count = local(info.param)[:0], torch.ones_like(state["step"])
            moments = tuple(local(state[name])[:0] for name in self._moment_names)
            self._chunks = [((slice(0, 0),), ParamShard(nothing, nothing, count, moments))]

    def run_pass(self, number: int) -> dict[str, _Reduced]:
        """Returns this rank's share of the sums that the pass asks for."""
        sums: dict[str, _Reduced] = {}
        for index, chunk in self._chunks:
            view = Fp32View(chunk, self._step.decision)
            add_up = functools.partial(self._add_up, sums, index, view.shape)
            self._call(self.passes[number], index, view, add_up)
            view.store_moments()
        return sums

    def descend(self, context: StepContext) -> None:
        step = self._step
        for index, chunk in self._chunks if self._shard is not None else ():
            with context.measuring([chunk]):
                view = Fp32View(chunk, step.decision)
                with step.update.averaging([view]):
                    step.update.descend(view, self._call(step.rule.direction, index, view, None))
                view.store()

    def _call(
        self, formula: Callable[[ParamView], T], index: Index | None, view: Fp32View, add_up: Any
    ) -> T:
        view.hide_skip()
        state = dict(zip(self._moment_names, view.moments, strict=True))
        state |= {name: each.part(index).clone() for name, each in self._reduced.items()}
        sums = {name: each.part(index).to(self._dtype) for name, each in self.sums.items()}
        p = ParamView(view, state, self.info.shape, self._step.update.lr, sums, add_up)
        result = formula(p)
        keep_assignments(p)
        # State that chunks share must advance once, so only the last chunk's copy is stored.
        for name, each in self._reduced.items():
            if self._shard is not None and each.ends_with(index, self._shard.weight.shape):
                self._step.decision.write(each.part(index), state[name])
        return result

    def _add_up(
        self,
        sums: dict[str, _Reduced],
        index: Index | None,
        shape: torch.Size,
        name: str,
        terms: Tensor,
        axes: Axes | None,
    ) -> None:
        if axes is not None and self.info.is_flat:
            raise RuntimeError(f"FSDP1's and ZeRO's flat shards have no axes {axes}. Use FSDP2.")
        dims = reduced_dims(axes, len(self.info.region))
        part = wide_sum(terms.expand(shape), dims)
        if name not in sums:
            held = regions.extents(regions.collapsed(self.info.region, dims))
            sums[name] = _Reduced(part.new_zeros(() if axes is None else held), dims)
        sums[name].part(index).add_(part)


def _add_up_over_ranks(
    sums: Sequence[tuple[ParamInfo, Mapping[str, _Reduced]]], ranks: RankGroup
) -> None:
    """One all-reduce completes the sums that span shards. Only the first replica contributes."""
    wholes, parts = [], []
    for info, named in sums:
        for part, dims in named.values():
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
