"""Steps many shards together by a recorded rule: in the interpreter, or else in packs.

In a pack the rule's operators run once for many small tensors. They lie end to end, or equally
shaped ones in a stack where the rule has sums or state along axes. That changes no result.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import compress
from operator import attrgetter
from typing import Any, cast

import torch
from torch import Tensor

from optim_factory._compat import all_local
from optim_factory.optimizer.params.param import ParamInfo
from optim_factory.optimizer.state.specs import reduced_dims
from optim_factory.optimizer.step.context import StepContext
from optim_factory.optimizer.step.formulas import (
    STEP,
    Formulas,
    Operands,
    apply,
)
from optim_factory.optimizer.step.group_work import GroupWork, integers
from optim_factory.optimizer.step.interpreted import translate
from optim_factory.optimizer.step.tape import Recording, Ref
from optim_factory.rules.base import Axes
from optim_kernels.backends.metadata import read
from optim_kernels.backends.packing import pack, unpack
from optim_kernels.ops import noise
from optim_kernels.ops.columns import USABLE
from optim_kernels.ops.lists import batched, partition, pick, without
from optim_kernels.ops.operands import Noise, ParamShard, StepDecision
from optim_kernels.ops.precision import wide_sum
from optim_kernels.ops.shards import Shards

_FEWEST = 3
"""Fewer tensors do not repay the recording of the rule, and its replay on a pack."""


def run(work: GroupWork) -> Sequence[int]:
    """Steps the shards that suit the interpreter or a pack. Returns the positions of the others."""
    shards, done = work.step.shards, list[int]()
    kind = len(shards.moments), bool(shards.scales)
    for formulas, members in _by_formulas(work).items():
        if work.buffers.takes(members) and (passes := translate(formulas, *kind)):
            _interpret(work, members, passes)
            done += members
            continue
        for alike in _packable(work, members, formulas):
            _run_packs(work, alike, formulas)
            done += alike
    everything = range(len(shards))
    return without(everything, done) if len(done) < len(everything) else ()


def _by_formulas(work: GroupWork) -> dict[Formulas, Sequence[int]]:
    """The positions of the shards that can be stepped together with others."""
    step, context, shards = work.step, work.context, work.step.shards
    if len(shards) < _FEWEST and not work.buffers.takes(range(len(shards))):
        return {}
    infos, alone = pick(context.table.params, step.indices), set[int]()
    for tensors in _lists(shards):
        unusable = read(tensors, step.device).outside(USABLE)
        alone.update(place for place in unusable if isinstance(tensors[place], Tensor))
    has_passes = bool(step.rule.passes())
    if context.aliased or (has_passes and context.table.ranks):
        alone.update(i for i, info in enumerate(infos) if _stays_alone(info, context, has_passes))
    places, found = without(range(len(shards)), alone), dict[Formulas, Sequence[int]]()
    counts: list[int | None] = [None] * len(places)
    if work.knows_steps and places:
        counts = pack(pick(shards.steps, places), step.backend).tolist()
    for count, positions in partition(counts).items():
        members = pick(places, positions) if len(positions) < len(places) else places
        shapes = list(map(attrgetter("shape"), pick(infos, members)))
        known = {
            shape: work.formulas(shape, shards.weights[place], count)
            for shape, place in dict(zip(shapes, members, strict=True)).items()
        }
        if len({*known.values()}) == 1:
            parts = {known[shapes[0]]: members}
        else:
            parts = {k: pick(members, v) for k, v in partition([*map(known.get, shapes)]).items()}
        found |= {formulas: each for formulas, each in parts.items() if formulas}
    return found


def _interpret(work: GroupWork, members: Sequence[int], passes: list[bytes]) -> None:
    step = work.step
    shards, indices = step.shards.select(members), pick(step.indices, members)
    for batch in work.context.batches(shards, indices, step.backend.batch_bytes):
        work.buffers.interpret(
            pick(members, batch) if len(batch) < len(members) else members, passes
        )
    step.backend.ran[step.update.name, "interpreted"] += len(members)


def _packable(work: GroupWork, members: Sequence[int], formulas: Formulas) -> Iterator[list[int]]:
    """The small shards among `members`, in lists of those that may share a pack."""
    step = work.step
    weights, *_ = columns = [read(each, step.device) for each in _lists(step.shards)]
    small = [place for place in members if weights.sizes[place] <= work.pack_elements // 8]
    facts: list[Iterable[object]] = [[None] * len(small)]
    facts += [pick(column.formats, small) for column in columns if len(column.found) > 1]
    if formulas.needs_shape:
        facts.append(pick(weights.shapes, small))
    for positions in partition(list(zip(*facts, strict=True))).values():
        alike = pick(small, positions)
        if len(alike) > 1 and (not step.shards[alike[0]].scales or work.buffers.takes(alike)):
            yield alike


def _run_packs(work: GroupWork, members: list[int], formulas: Formulas) -> None:
    shards = work.step.shards
    sizes = read(shards.weights, work.step.device).sizes
    for batch in batched(members, sizes.__getitem__, work.pack_elements):
        with work.context.measuring(map(shards.__getitem__, batch)):
            _Pack(work, batch, formulas, sum(pick(sizes, batch))).run()


def _lists(shards: Shards) -> list[Sequence[Tensor | None]]:
    return [
        shards.weights,
        shards.grads,
        shards.steps,
        shards.masters or shards.steps,
        *shards.moments,
    ]


def _stays_alone(info: ParamInfo, context: StepContext, has_passes: bool) -> bool:
    """Whether it shares memory with another parameter, or may have sums that span ranks."""
    is_sharded = info.layout is not None and (bool(info.layout.cut_dims) or info.is_flat)
    return info.name in context.aliased or (has_passes and is_sharded)


class _Pack:
    def __init__(self, work: GroupWork, members: list[int], formulas: Formulas, size: int) -> None:
        self._work, self._step, self._members, self._formulas = work, work.step, members, formulas
        own = work.step.shards.weights[members[0]].shape
        self._shape = (len(members), *own) if formulas.needs_shape else (size,)
        self._sums: dict[Ref, Tensor] = {}

    def run(self) -> None:
        step, formulas = self._step, self._formulas
        reduced = {ref: self._reduced(ref) for ref in formulas.along_axes if ref.kind == "reduced"}
        others = {
            ref: pack(own, step.backend).view(len(own), *own[0].shape)
            for ref, own in reduced.items()
        }
        if any(STEP in stage.program.reads for stage in formulas.stages):
            others[STEP] = self._spread(self._packed(step.shards.steps, -1).float())
        for number, stage in enumerate(formulas.stages):
            with self._operands(stage, others) as operands:
                compiler, kernel = self._work.compiler, "compiled"
                if not (compiler and compiler.run(formulas, number, operands, self._add_up)):
                    kernel = "portable"
                    apply(stage, operands, self._add_up)
            others |= {ref: total.float() for ref, total in self._sums.items()}
            self._sums.clear()
        for ref, own in reduced.items():
            unpack(others[ref], own, step.backend)
        step.backend.ran[step.update.name, kernel] += len(self._members)

    @contextmanager
    def _operands(self, stage: Recording, others: dict[Ref, Tensor]) -> Iterator[Operands]:
        """Yields copies of the parameters and their moments, then writes back what has changed."""
        step, members, buffers = self._step, self._members, self._work.buffers
        access = self._work.access(stage)
        if buffers.takes(members):
            with buffers.widened(members, self._shape, 0, access) as shard:
                yield Operands(shard, StepDecision(), others)
            return
        shards, first = step.shards, step.shards[members[0]]
        lists: list[Any] = [shards.grads, shards.weights, *shards.moments[: len(first.moments)]]
        writes = list(access.writes[: len(lists)])
        if first.master is not None:
            lists.append(shards.masters)
            writes.append(access.writes[1])
        grad, weight, *moments = copies = [self._packed(each, *self._shape) for each in lists]
        master = None if first.master is None else moments.pop()
        shard = ParamShard(weight, grad, first.step, tuple(moments), master)
        bits = self._noise(1 + len(moments)) if first.noise else []
        words = bits[0].new_zeros(len(bits)) if bits else None  # So chunks share the kernel.
        yield Operands(shard, step.decision, others, bits, words)
        for copy, tensors in compress(zip(copies, lists, strict=True), writes):
            unpack(copy, pick(tensors, members), step.backend)

    def _packed(self, tensors: Sequence[Tensor], *shape: int) -> Tensor:
        return pack(pick(tensors, self._members), self._step.backend).view(shape)

    def _reduced(self, ref: Ref) -> list[Tensor]:
        context = self._work.context
        infos = pick(context.table.params, pick(self._step.indices, self._members))
        return all_local([context.state[info.param][str(ref.key)] for info in infos])

    def _add_up(self, name: str, terms: Tensor, axes: Axes | None) -> None:
        """Adds in the order in which `wide_sum` would for each parameter by itself."""
        count, *shape = self._shape
        dims = reduced_dims(axes, len(shape))
        rows = terms.expand(self._shape).reshape(count, *shape, *[1] * (len(shape) < 2))
        total = wide_sum(rows, (*(d + 1 for d in dims), *range(len(shape) + 1, rows.ndim)))
        total = total.view([count, *(1 if d in dims else n for d, n in enumerate(shape))])
        self._sums[Ref("sum", name)] = total + self._sums.get(Ref("sum", name), 0)

    @functools.cached_property
    def _sizes(self) -> Tensor:
        weights = pick(self._step.shards.weights, self._members)
        return integers(map(Tensor.numel, weights), self._step.device)

    def _spread(self, values: Tensor) -> Tensor:
        """One value for each parameter, as a tensor that broadcasts to the pack."""
        if self._formulas.needs_shape:
            return values.view(-1, *[1] * (len(self._shape) - 1))
        return values.index_select(0, self._owners)

    @functools.cached_property
    def _owners(self) -> Tensor:
        """For each element, the position of its parameter."""
        return torch.repeat_interleave(self._sizes, output_size=self._shape[0])

    def _noise(self, streams: int) -> list[Tensor]:
        """The bits that each parameter would round with by itself."""
        device, noises = self._step.device, cast(list[Noise], self._step.shards.noises)
        offsets = integers((noises[i].offset % noise.PERIOD for i in self._members), device)
        starts = offsets + self._sizes - self._sizes.cumsum(0, dtype=torch.int32)
        places = torch.arange(math.prod(self._shape), dtype=torch.int32, device=device)
        places = places.view(self._shape).add_(self._spread(starts))
        table = noise.periodic_table(device, self._step.backend.chunk_elements)
        row = table.index_select(0, places.view(-1)).view(self._shape)
        words = self._work.noise_words.index_select(0, integers(self._members, device)) & 0xFFFF
        return [row ^ self._spread(each) for each in words.T[:streams].contiguous()]
