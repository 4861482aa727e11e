"""The elementwise path: a fused kernel, or else the rule's own `passes` and `direction`.

A large shard is given to the rule in chunks. To the rule, a chunk is just a smaller shard. A rule
that `formulas` can record is `interpreted`, replayed on `packs` of small shards, or `compiled`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from optim_factory._compat import local
from optim_factory.distributed import regions
from optim_factory.optimizer.params.param import ParamInfo
from optim_factory.optimizer.state.specs import State, reduced_dims
from optim_factory.optimizer.step import packs
from optim_factory.optimizer.step.context import StepContext
from optim_factory.optimizer.step.formulas import STEP, AddUp, Formulas, Operands, Recorder
from optim_factory.optimizer.step.group_step import GroupStep
from optim_factory.optimizer.step.group_work import GroupWork
from optim_factory.optimizer.step.sums import PartialSum, add_up_over_ranks
from optim_factory.optimizer.step.tape import Ref
from optim_factory.rules.base import Axes, ParamView, keep_assignments
from optim_kernels.backends.packing import Access, Scratch
from optim_kernels.ops.chunks import chunk_indices, extent
from optim_kernels.ops.lists import without
from optim_kernels.ops.noise import PERIOD, periodic_table
from optim_kernels.ops.operands import Index, ParamShard, StepDecision
from optim_kernels.ops.precision import Fp32View, wide_sum

T = TypeVar("T")


def run_fused(steps: Sequence[GroupStep], context: StepContext) -> None:
    for step in (step.without_empty(context.table) for step in steps):
        for batch in context.batches(step.shards, step.indices, step.backend.batch_bytes):
            step.backend.update(step.update, step.shards.select(batch), step.decision)


def run_unfused(steps: Sequence[GroupStep], context: StepContext) -> None:
    """Each pass runs over all parameters, so that one all-reduce completes all of its sums."""
    if not steps:
        return
    scratch, params = Scratch(), list[_ParamStep]()
    recorders = {(step.index, step.device): Recorder(step, context.compiles) for step in steps}
    for step in steps:
        params += _param_steps(
            GroupWork(step, context, recorders[step.index, step.device], scratch)
        )
    for index in range(max((len(param.passes) for param in params), default=0)):
        sums = [(param, param.run_pass(index)) for param in params if index < len(param.passes)]
        if ranks := context.table.ranks:
            parts = [(param.info, part) for param, each in sums for part in each.values()]
            add_up_over_ranks([PartialSum(info, p.dims, p.tensor) for info, p in parts], ranks)
        for param, each in sums:
            param.sums |= each
    for param in params:
        param.descend()


def _param_steps(work: GroupWork) -> Iterator[_ParamStep]:
    """Steps the parameters that suit the interpreter or a pack, and yields the others.

    A sharded parameter without a gradient joins the passes too, with no rows. So ranks that
    disagree on which gradients exist do not hang, and can report it.
    """
    step, context, table = work.step, work.context, work.context.table
    places = {step.indices[place]: place for place in packs.run(work)}
    absent = without(step.members, step.indices) if table.ranks and step.rule.passes() else ()
    for index in sorted([*places, *absent]):
        info = table.params[index]
        state, is_sharded = context.state[info.param], info.layout and info.layout.cut_dims
        if index in places or (is_sharded and "step" in state):
            yield _ParamStep(work, info, state, places.get(index))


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
    """Applies a rule to each chunk of one parameter.

    `place` is its position in the group's shards, and None if it has no gradient.
    """

    def __init__(self, work: GroupWork, info: ParamInfo, state: State, place: int | None) -> None:
        self.info, self._work, self._step, self._place = info, work, work.step, place
        self.passes = work.step.rule.passes()
        self.sums: dict[str, _Reduced] = {}
        self._dtype = torch.promote_types(info.param.dtype.to_real(), torch.float32)
        self._moment_names, reduced = work.step.state_names(info.shape)
        self._reduced = {
            name: _Reduced(local(state[name]), reduced_dims(axes, len(info.shape)))
            for name, axes in reduced.items()
        }
        self._formulas: Formulas | None = None
        self._chunks: list[Index | None] = [None]
        self._is_buffered = False
        if place is None:
            nothing, one = local(info.param)[:0], torch.ones_like(state["step"])
            moments = tuple(local(state[name])[:0].to(info.device) for name in self._moment_names)
            self._shard, self._chunks = (
                ParamShard(nothing, nothing, one, moments),
                [(slice(0, 0),)],
            )
            return
        self._shard = shard = work.step.shards[place]
        if shard.weight.numel() > (0 if work.compiler else work.pack_elements) and shard.is_plain:
            count = int(shard.step) if work.knows_steps else None
            self._formulas = work.formulas(info.shape, shard.weight, count)
        is_converted = any(each.dtype != self._dtype for each in (shard.grad, *shard.outputs))
        self._is_buffered = is_converted and work.buffers.takes([place])
        # A compiled kernel has no temporaries to keep in the cache.
        is_cached = self._formulas and (self._is_buffered or self.passes or not work.compiler)
        limit = work.pack_elements if is_cached else work.step.backend.chunk_elements
        self._chunks = list(chunk_indices(shard, limit))

    def run_pass(self, number: int) -> dict[str, _Reduced]:
        """Returns this rank's share of the sums that the pass asks for."""
        sums: dict[str, _Reduced] = {}
        for index in self._chunks:
            with self._chunk(index, number) as (chunk, decision):
                add_up = functools.partial(self._add_up, sums, index, chunk.weight.shape)
                if not self._run_compiled(number, chunk, decision, add_up):
                    view = Fp32View(chunk, decision)
                    self._call(self.passes[number], index, view, add_up)
                    view.store_moments()
        return sums

    def descend(self) -> None:
        if self._place is None:
            return
        step, kernel = self._step, "compiled"
        for index in self._chunks:
            measuring = self._work.context.measuring(map(self._stored, [index]))
            with measuring, self._chunk(index, len(self.passes)) as (chunk, decision):
                if not self._run_compiled(len(self.passes), chunk, decision, None):
                    view, kernel = Fp32View(chunk, decision), "portable"
                    with step.update.averaging([view]):
                        step.update.descend(
                            view, self._call(step.rule.direction, index, view, None)
                        )
                    view.store()
        step.backend.ran[step.update.name, kernel] += 1

    def _stored(self, index: Index | None) -> ParamShard:
        return self._shard if index is None or self._place is None else self._shard.take(index)

    @contextmanager
    def _chunk(self, index: Index | None, number: int) -> Iterator[tuple[ParamShard, StepDecision]]:
        """A chunk as it is stored, or else a float32 copy that is clipped and is then stored."""
        if self._place is None or not self._is_buffered:
            yield self._stored(index), self._step.decision
            return
        begin, shape = extent(index or (), self._shard.weight.shape)
        if self._formulas:
            access = self._work.access(self._formulas.stages[number])
        else:
            moments, moves = [True] * len(self._shard.moments), number == len(self.passes)
            access = Access(bytes([True, True, *moments]), bytes([False, moves, *moments]))
        with self._work.buffers.widened([self._place], shape, begin, access) as chunk:
            yield chunk, StepDecision()

    def _run_compiled(
        self, number: int, chunk: ParamShard, decision: StepDecision, add_up: AddUp | None
    ) -> bool:
        """Whether a compiled kernel has applied this stage of the rule to the chunk."""
        if not (self._work.compiler and self._formulas):
            return False
        others = {Ref("sum", name): each.tensor.to(self._dtype) for name, each in self.sums.items()}
        if not self._work.knows_steps:
            others[STEP] = chunk.step.to(self._dtype)
        operands = Operands(chunk, decision, others)
        if chunk.noise:
            first, streams = chunk.noise.offset % PERIOD, 1 + len(chunk.moments)
            table = periodic_table(self._step.device, self._step.backend.chunk_elements)
            bits = [table[first : first + chunk.weight.numel()]] * streams
            words = self._work.noise_words[self._place, :streams].clone()
            operands = operands._replace(bits=bits, words=words)
        return self._work.compiler.run(self._formulas, number, operands, add_up)

    def _call(
        self, formula: Callable[[ParamView], T], index: Index | None, view: Fp32View, add_up: Any
    ) -> T:
        view.hide_skip()
        state = dict(zip(self._moment_names, view.moments, strict=True))
        state |= {name: each.part(index).clone() for name, each in self._reduced.items()}
        sums = {name: each.part(index).to(self._dtype).clone() for name, each in self.sums.items()}
        p = ParamView(view, state, self.info.shape, self._step.update.lr, sums, add_up)
        result = keep_assignments(p, formula(p))
        # State that chunks share must advance once, so only the last chunk's copy is stored.
        for name, each in self._reduced.items():
            if self._place is not None and each.ends_with(index, self._shard.weight.shape):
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
