"""Replays a recorded rule on tensors of a good size: packs of small ones, runs of large ones.

In a pack the rule's operators run once for many tensors. They lie end to end, or equally shaped
ones in a stack where the rule has sums or state along axes. A sweep takes a large tensor in runs
that stay in the CPU's cache. Neither changes any element's result.
"""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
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
    GRAD,
    STEP,
    Formulas,
    Operands,
    shard_refs,
)
from optim_factory.optimizer.step.group_work import GroupWork, integers
from optim_factory.optimizer.step.tape import Recording, Ref, replay
from optim_factory.rules.base import Axes
from optim_kernels.backends.metadata import read
from optim_kernels.backends.packing import pack, unpack
from optim_kernels.ops import noise
from optim_kernels.ops.columns import ABSENT, FLOAT32, INT64, UNUSABLE
from optim_kernels.ops.lists import batched, partition, pick, without
from optim_kernels.ops.operands import Noise, ParamShard, StepDecision
from optim_kernels.ops.precision import wide_sum

_Way = Callable[[GroupWork, list[int], Formulas], None]

_FLOAT32 = {FLOAT32, INT64, ABSENT}
"""The formats of a shard that needs no conversion."""
_FEWEST = 3
"""Fewer tensors do not repay the recording of the rule."""


def run(work: GroupWork) -> Sequence[int]:
    """Steps the shards that suit a pack or a sweep, and returns the positions of the others."""
    shards, done = work.step.shards, list[int]()
    sizes = read(shards.weights, work.step.device).sizes
    if len(shards) < _FEWEST and max(sizes, default=0) <= work.largest:
        return range(len(shards))
    for (way, formulas, _), members in _alike(work).items():
        if way is not _run_packs or len(members) > 1:
            way(work, members, formulas)
            done += members
    return without(range(len(shards)), done) if len(done) < len(shards) else ()


def _alike(work: GroupWork) -> dict[tuple[_Way, Formulas, object], list[int]]:
    """The positions of the shards that can be stepped together, by the function that does so."""
    step, context = work.step, work.context
    shards, device = step.shards, step.device
    infos = pick(context.table.params, step.indices)
    lists = shards.weights, shards.grads, shards.steps, shards.masters or shards.steps
    columns = [read(each, device) for each in (*lists, *shards.moments)]
    has_passes = bool(step.rule.passes())
    facts: list[Iterable[object]] = [map(attrgetter("shape"), infos), columns[0].shapes]
    facts += [column.formats for column in columns if len(column.found) > 1]
    if work.knows_steps:
        facts.append(pack(shards.steps, step.backend).tolist())
    if context.aliased or (has_passes and context.table.ranks):
        facts.append([_stays_alone(info, context, has_passes) for info in infos])

    found: dict[tuple[_Way, Formulas, object], list[int]] = defaultdict(list)
    for members in partition(list(zip(*facts, strict=True))).values():
        first = members[0]
        info, shard = infos[first], shards[first]
        formats = tuple(each.formats[first] for each in columns[: len(lists) + len(shard.moments)])
        if UNUSABLE in formats or _stays_alone(info, context, has_passes):
            continue
        way = _way(work, members, shard, {*formats} <= _FLOAT32)
        formulas = way and work.formulas(info.shape, shard)
        if way and formulas and (way is _run_packs or not formulas.along_axes):
            shapes = (info.shape, shard.weight.shape) if formulas.needs_shape else None
            found[way, formulas, (formats, shapes)] += members
    return found


def _way(
    work: GroupWork, members: Sequence[int], shard: ParamShard, is_float32: bool
) -> _Way | None:
    """How to step shards like this one. None leaves them to `elementwise`, which takes any."""
    size = shard.weight.numel()
    if size <= work.largest:
        return _run_packs if not shard.scales or work.buffers.takes(members) else None
    if work.context.meter or work.step.decision.skip is not None or not work.knows_steps:
        return None
    if is_float32:
        has_short_rows = size <= len(shard.weight) * work.pack_elements
        return _sweep_in_place if has_short_rows and not work.compiler else None
    return _sweep if not work.step.rule.passes() and work.buffers.takes(members) else None


def _run_packs(work: GroupWork, members: list[int], formulas: Formulas) -> None:
    shards = work.step.shards
    sizes = read(shards.weights, work.step.device).sizes
    for batch in batched(members, sizes.__getitem__, work.pack_elements):
        with work.context.measuring(map(shards.__getitem__, batch)):
            _Pack(work, batch, formulas, sum(pick(sizes, batch))).run()


def _sweep(work: GroupWork, members: list[int], formulas: Formulas) -> None:
    """Steps large shards in runs that are converted to float32 and stay in the cache."""
    access = work.access(formulas.stages[0])
    bound: dict[int, tuple[str, Callable[[], None]]] = {}
    for member in members:
        for run in work.buffers.sweep(member, work.pack_elements, access):
            if (size := len(run.weight)) not in bound:
                bound[size] = work.bind(formulas, 0, Operands(run, StepDecision(), {}), None)
            kernel, function = bound[size]
            function()
    work.step.backend.ran[work.step.update.name, kernel] += len(members)


def _sweep_in_place(work: GroupWork, members: list[int], formulas: Formulas) -> None:
    """Steps large float32 shards in runs of rows, with little Python between the operators."""
    step, scale = work.step, work.step.decision.scale
    inputs: dict[Ref, Tensor] = {}
    sums: dict[Ref, Tensor] = {}

    def add_up(name: str, terms: Tensor, axes: None) -> None:
        part = wide_sum(terms.expand_as(inputs[GRAD]), tuple(range(inputs[GRAD].ndim)))
        sums[Ref("sum", name)] = part + sums.get(Ref("sum", name), 0)

    for shard in map(step.shards.__getitem__, members):
        tensors, refs = (shard.grad, shard.weight, *shard.moments), shard_refs(len(shard.moments))
        rows = work.pack_elements * len(shard.weight) // shard.weight.numel()
        parts = [each.split(rows) if len(each) > rows else [each] for each in tensors]
        runs = [dict(zip(refs, each, strict=True)) for each in zip(*parts, strict=True)]
        known: dict[Ref, Tensor] = {}
        for stage in formulas.stages:
            for run in runs:
                inputs = run | {ref: total.float() for ref, total in known.items()}
                if scale is not None and GRAD in stage.program.reads:
                    inputs[GRAD] = run[GRAD] * scale
                replay(stage, inputs, add_up)
            known |= sums
            sums.clear()
    step.backend.ran[step.update.name, "portable"] += len(members)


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
                kernel, function = self._work.bind(formulas, number, operands, self._add_up)
                function()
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
