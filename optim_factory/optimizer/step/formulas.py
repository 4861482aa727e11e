"""A rule's passes and its update as recordings, which can be replayed on a pack or compiled."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from optim_factory.optimizer.step import purity
from optim_factory.optimizer.step.group_step import GroupStep, Shape, StateNames
from optim_factory.optimizer.step.tape import NotElementwise, Recording, Ref, Tape, replay
from optim_factory.rules.base import Axes, ParamView, keep_assignments
from optim_kernels.backends.packing import Access
from optim_kernels.ops.operands import ParamShard, StepDecision
from optim_kernels.ops.precision import Fp32View, round_stochastically_

GRAD, WEIGHT, STEP = Ref("grad"), Ref("weight"), Ref("step")

AddUp = Callable[[str, Tensor, Axes | None], None]


@dataclass(frozen=True, eq=False)
class Formulas:
    """What a step does to one parameter."""

    stages: list[Recording]
    """Each pass, and last `direction` together with weight decay and the weight average."""
    along_axes: frozenset[Ref]
    """The inputs that have a value for each row, column or matrix."""

    @property
    def needs_shape(self) -> bool:
        """Whether it matters where one parameter, or one row, ends and the next begins."""
        return len(self.stages) > 1 or bool(self.along_axes)


class Recorder:
    """Records one group's rule, at one step. Parameters share a recording wherever they can."""

    def __init__(self, step: GroupStep, compiles: bool) -> None:
        self._step, self._compiles = step, compiles
        self._known: dict[object, Formulas | Exception] = {}
        self._is_pure = False

    def formulas(self, shape: Shape, weight: Tensor, count: int | None) -> Formulas | Exception:
        """The formulas for a parameter, or the reason why its rule has to be called directly.

        Args:
            shape: The whole parameter's shape.
            weight: This rank's part of it.
            count: Its number of updates, or None where only the device knows that.
        """
        names = self._step.state_names(shape)
        dtype = torch.promote_types(weight.dtype, torch.float32)
        any_shape = count, dtype, weight.ndim > 0, names.moments, *names.reduced.items()
        this_shape = any_shape, shape, weight.ndim
        if found := self._known.get(any_shape) or self._known.get(this_shape):
            return found
        like = torch.ones((1,) * weight.ndim, dtype=dtype, device=weight.device)
        trial = _Trial(self._step, self._compiles, shape, names, like, count)
        try:
            if not self._is_pure:
                purity.check(self._step.rule)
                self._is_pure = True
            found = trial.record()
        except Exception as error:  # A fault of the rule itself is raised again by the direct call.
            found = error.with_traceback(None)
        self._known[this_shape if trial.reads_shape else any_shape] = found
        return found


class _WatchedView(ParamView):
    """Notes whether a rule reads the parameter's shape."""

    __slots__ = ("reads_shape",)

    def __getattribute__(self, name: str) -> Any:
        if name == "shape":
            self.reads_shape = True
        return super().__getattribute__(name)


class _Trial:
    """Runs a rule on stand-ins that have one element."""

    def __init__(
        self,
        step: GroupStep,
        compiles: bool,
        shape: Shape,
        names: StateNames,
        like: Tensor,
        count: int | None,
    ) -> None:
        self._step, self._compiles, self._shape, self._names = step, compiles, shape, names
        self._like, self._count = like, count
        self._sums: dict[str, Axes | None] = {}
        self.reads_shape = False
        self._rule = step.rule

    @torch.inference_mode(False)  # The tape needs version counters.
    def record(self) -> Formulas:
        stages = [self._record(function) for function in (*self._rule.passes(), None)]
        along_axes = [Ref("sum", name) for name, axes in self._sums.items() if axes is not None]
        along_axes += [Ref("reduced", name) for name in self._names.reduced]
        return Formulas(stages, frozenset(along_axes))

    def _record(self, a_pass: Callable[[ParamView], None] | None) -> Recording:
        like, count, update = self._like, self._count, self._step.update
        moments = {name: like.clone() for name in self._names.moments}
        reduced = {name: like.to(self._dtype_of(name), copy=True) for name in self._names.reduced}
        sums = {k: like.new_ones(() if v is None else like.shape) for k, v in self._sums.items()}
        shard = ParamShard(like.clone(), like.clone(), like.new_ones(()), tuple(moments.values()))
        tensors = shard.step, shard.grad, shard.weight, *shard.moments
        inputs = dict(zip((STEP, *shard_refs(len(moments))), tensors, strict=True))
        inputs |= {Ref("reduced", name): each for name, each in reduced.items()}
        inputs |= {Ref("sum", name): each for name, each in sums.items()}

        def add_up(name: str, terms: Tensor, axes: Axes | None) -> None:
            self._sums[name] = axes
            tape.emit(name, terms, axes)

        # The count is 0 where the first step is skipped.
        step = shard.step if count is None else float(max(count, 1))
        view = own = _loaded(shard, step)
        if self._compiles and not a_pass:
            # These keep a weight decay of zero, and the start of the average, in the same program.
            update = update._replace(weight_decay=update.weight_decay or sys.float_info.min)
            own = _loaded(shard, shard.step if count is None else like.new_full((), count))
        p = _WatchedView(view, moments | reduced, self._shape, update.lr, sums, a_pass and add_up)
        p.reads_shape = False
        tape = Tape(inputs, (update.lr, own.step))
        try:
            with tape:
                if a_pass:
                    a_pass(p)
                    keep_assignments(p, None)
                else:
                    with update.averaging([own]):
                        update.descend(own, keep_assignments(p, self._rule.direction(p)))
        finally:
            self.reads_shape |= p.reads_shape or tape.reads_ndim
        _check_scalars(recording := tape.finish(), inputs)
        return recording

    def _dtype_of(self, reduced: str) -> torch.dtype:
        declared = self._rule.state(self._shape)[reduced].dtype
        return torch.promote_types(self._like.dtype, declared or self._like.dtype)


def _check_scalars(recording: Recording, inputs: Mapping[Ref, Tensor]) -> None:
    """In a pack a sum is a vector, which promotes dtypes and is no valid `alpha` or fill value."""
    calls, reads, _ = recording.program
    if all(inputs[ref].ndim for ref in reads):
        return
    try:
        values = replay(recording, {ref: inputs[ref].new_ones(2) for ref in reads}, lambda *_: None)
    except (TypeError, RuntimeError) as error:
        raise NotElementwise("it gives a tensor to an argument that takes one number") from error
    if any(call.dtype and call.dtype != values[call.result].dtype for call in calls):
        raise NotElementwise("it combines a sum with a tensor of a narrower dtype")


def _loaded(shard: ParamShard, step: float | Tensor) -> Fp32View:
    """A view whose lazy conversions are done, so that no tape records them."""
    view = Fp32View(shard, StepDecision())
    view.step, _ = step, (view.grad, view.weight, view.moments)
    return view


class Operands(NamedTuple):
    """The tensors that a formula is applied to. All broadcast to the shard's shape."""

    shard: ParamShard
    decision: StepDecision
    others: Mapping[Ref, Tensor]
    """The step count on an accelerator, the sums, and the state along axes."""
    bits: Sequence[Tensor] = ()
    """The noise of stochastic rounding for the weight and for each moment, if it is used."""
    words: Tensor | None = None
    """For each of `bits`, a word that is still to be XORed into it."""


def shard_refs(moments: int) -> tuple[Ref, ...]:
    return GRAD, WEIGHT, *(Ref("moment", place) for place in range(moments))


def access_of(recording: Recording, moments: int, is_quantized: bool) -> Access:
    """Quantized moments are always stored, as after a direct call, since that may change them."""
    refs = shard_refs(moments)
    writes = recording.program.writes.union(refs[2:] if is_quantized else ()) - {GRAD}
    reads = writes.union(recording.program.reads)
    return Access(bytes(ref in reads for ref in refs), bytes(ref in writes for ref in refs))


def apply(recording: Recording, operands: Operands, add_up: AddUp | None) -> None:
    """Converts to float32 and clips, replays the recording, then rounds and stores what changed."""
    shard, decision, others, bits, words = operands
    if words is not None:
        bits = [each ^ (word & 0xFFFF) for each, word in zip(bits, words, strict=True)]
    reads, writes = recording.program.reads, recording.program.writes
    state = Fp32View(shard._replace(noise=None), decision)
    weight = Fp32View(shard._replace(noise=None, moments=(), scales=()), decision)

    def read(ref: Ref) -> Tensor:
        if ref.kind == "moment":
            return state.moments[int(ref.key)]
        if ref in (GRAD, WEIGHT):
            return weight.grad if ref == GRAD else weight.weight
        return others[ref].clone() if ref in writes else others[ref]

    inputs = {ref: read(ref) for ref in reads}
    replay(recording, inputs, add_up)
    if shard.scales or any(ref.kind == "moment" for ref in writes):
        for stored, value, noise in zip(shard.moments, state.moments, bits[1:], strict=False):
            if stored.dtype == torch.bfloat16:
                round_stochastically_(value, noise)
        state.store_moments()
    if WEIGHT in writes:
        if bits and shard.weight.dtype == torch.bfloat16:
            round_stochastically_(weight.weight, bits[0])
        weight.store()
    for ref in writes:
        if ref.kind == "reduced":
            decision.write(others[ref], inputs[ref])
