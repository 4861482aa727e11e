"""`compile: true`: one kernel for a recorded formula with the clip, the rounding and 8-bit state.

A kernel takes flat tensors of any length, and its numbers as a tensor. So it is compiled once for
each program and combination of dtypes, and is shared by all groups and optimizers in the process.
Inductor's CPU code for rounding and 8-bit state is slow, so where the native kernels are built they
convert to float32 and back around the kernel, within the cache: see `Float32Buffers`.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from optim_factory.errors import ConfigError, logger
from optim_factory.optimizer.params.param import NARROW
from optim_factory.optimizer.step.formulas import AddUp, Formulas, Operands, apply
from optim_factory.optimizer.step.group_step import GroupStep
from optim_factory.optimizer.step.tape import Program, Recording
from optim_factory.rules.base import MatrixRule, Rule
from optim_kernels._compat import compile_for_any_length
from optim_kernels.ops.operands import ParamShard, StepDecision
from optim_kernels.ops.quantization import BLOCK

MAX_PROGRAMS = 16
"""For one rule. Its passes and branches stay far below; a program that never repeats stops here."""

Kernel = Callable[..., Sequence[Tensor]]
_Kernels = dict[object, Kernel | None]
"""By the dtypes of their operands. None where the compiler has failed."""
_Lists = tuple[Sequence[Tensor | None], ...]

_programs: defaultdict[type[Rule], dict[Program, _Kernels]] = defaultdict(dict)


def check(steps: Iterable[GroupStep]) -> None:
    """Raises before a step has changed anything, if a rule needs a compiler that is missing."""
    for step in steps:
        if isinstance(step.rule, MatrixRule) and not step.update.fused:
            report(step.rule, "it is a matrix rule")
        elif step.indices and not step.update.fused:
            _require_compiler(step.device)


@functools.cache
def _require_compiler(device: torch.device) -> None:
    try:
        x = torch.zeros(2, device=device)
        compile_for_any_length(lambda x: [x + 1], [x], [True])(x)
    except Exception as error:
        needs = "a C++ compiler such as g++ (or set CXX)" if device.type == "cpu" else "Triton"
        raise ConfigError(
            f"torch cannot compile for {device.type} here ({_summary(error)})",
            fix=f"Install {needs}, or remove the key. Nothing was changed.",
            key="optimizer.compile",
            value=True,
        ) from error


def report(rule: Rule, reason: object) -> None:
    _report_once(rule.name, str(reason))


@functools.cache
def _report_once(name: str, reason: str) -> None:
    """Logs it: a warning that a filter turned into an error would stop the step midway."""
    logger.warning("compile: some or all of the rule %s runs uncompiled, because %s.", name, reason)


def _summary(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"


class Compiler:
    """Applies the recordings of one group's rule, at one step, through compiled kernels."""

    def __init__(self, rule: Rule) -> None:
        self._rule = rule
        self._stages: dict[tuple[Formulas, int], _Stage | None] = {}

    def run(
        self, formulas: Formulas, number: int, operands: Operands, add_up: AddUp | None
    ) -> bool:
        """Applies a stage to these operands, or returns False if it has no kernel."""
        weight, scales = operands.shard.weight, operands.shard.scales
        if (formulas, number) not in self._stages:
            self._stages[formulas, number] = self._stage(formulas, formulas.stages[number], weight)
        if any(each is not None and each.numel() * BLOCK != weight.numel() for each in scales):
            report(self._rule, f"the length of some 8-bit rows is no multiple of {BLOCK}")
            return False
        stage = self._stages[formulas, number]
        return stage is not None and stage.run(operands, add_up)

    def _stage(self, formulas: Formulas, recording: Recording, weight: Tensor) -> _Stage | None:
        programs = _programs[type(self._rule)]
        if not formulas.along_axes.isdisjoint(recording.program.reads):
            report(self._rule, "it reads state or sums along axes")
            return None
        if any(call.dtype in NARROW for call in recording.program.calls):
            report(self._rule, "it rounds to 16 bits, which the compiler would skip")
            return None
        if len(programs) >= MAX_PROGRAMS and recording.program not in programs:
            report(self._rule, f"its operators have come in {MAX_PROGRAMS} different sequences")
            return None
        return _Stage(self._rule, recording, programs.setdefault(recording.program, {}), weight)


class _Stage:
    def __init__(self, rule: Rule, recording: Recording, kernels: _Kernels, weight: Tensor) -> None:
        self._rule, self._recording, self._kernels = rule, recording, kernels
        self._sums = [call.args for call in recording.program.calls if not call.function]
        dtype = torch.promote_types(weight.dtype, torch.float32)
        numbers = torch.tensor(recording.of_kind("number"), dtype=dtype, device="cpu")
        self._numbers = numbers.to(weight.device, non_blocking=True)
        self._scalars = recording.of_kind("scalar")
        self._no_clip = numbers.new_ones((), dtype=torch.float32, device=weight.device)

    def run(self, operands: Operands, add_up: AddUp | None) -> bool:
        shard, decision, others, bits, words = operands
        shape, layout = shard.weight.shape, (-1, BLOCK) if shard.scales else (-1,)
        copies = []

        def written(tensor: Tensor | None, layout: tuple[int, ...] = layout) -> Tensor | None:
            if tensor is None:
                return None
            if (dense := _dense(tensor)) is not tensor:
                copies.append((tensor, dense))
            return dense.view(layout)

        used = [others[ref] for ref in self._recording.program.reads if ref in others]
        scale = self._no_clip if decision.scale is None else decision.scale
        lists: _Lists = (
            [_dense(each).view(layout) for each in (shard.grad, *bits)],
            [_dense(each.expand(shape)).view(layout) if each.ndim else each for each in used],
            list(map(written, (shard.weight, shard.master, *shard.moments))),
            [written(each, (-1, 1)) for each in shard.scales],
            (self._numbers, words, shard.step, scale, decision.skip, *self._scalars),
        )
        if (kernel := self._kernel(lists, operands)) is None:
            return False
        terms = kernel(*(tensor for tensor in chain(*lists) if tensor is not None))
        for tensor, copy in copies:
            tensor.copy_(copy)
        for (name, _, axes), each in zip(self._sums, terms, strict=True):
            assert add_up
            add_up(name, each.view(shape), axes)
        return True

    def _kernel(self, lists: _Lists, operands: Operands) -> Kernel | None:
        kinds = [None if t is None else (t.dtype, t.ndim) for t in chain(*lists)]
        signature = self._numbers.device, *kinds, *map(len, lists)
        if signature not in self._kernels:
            try:
                self._kernels[signature] = _compile(self._recording, lists, operands)
            except Exception as error:
                report(self._rule, f"torch failed to compile it ({_summary(error)})")
                self._kernels[signature] = None
        return self._kernels[signature]


def _dense(tensor: Tensor) -> Tensor:
    """The tensor, or a copy that a kernel can take. Triton's assume an alignment of 16 bytes."""
    is_aligned = tensor.is_cpu or tensor.data_ptr() % 16 == 0
    if is_aligned and tensor.is_contiguous() and not tensor.is_neg():
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def _compile(recording: Recording, lists: _Lists, operands: Operands) -> Kernel:
    program = recording.program
    refs = [ref for ref in program.reads if ref in operands.others]

    def step(*tensors: Tensor) -> list[Tensor]:
        given = iter(tensors)
        filled: list[list[Any]] = [[None if t is None else next(given) for t in ts] for ts in lists]
        (grad, *bits), others, (weight, master, *moments), scales, small = filled
        numbers, words, count, scale, skip, *scalars = small
        shard = ParamShard(weight, grad, count, tuple(moments), master, None, tuple(scales))
        terms: list[Tensor] = []
        named = dict(zip(refs, others, strict=True))
        sources = {"number": iter(numbers.unbind()), "scalar": iter(scalars)}
        apply(
            Recording(program, {ref: next(sources[ref.kind]) for ref in recording.constants}),
            Operands(shard, StepDecision(scale, skip), named, bits, words),
            lambda name, each, axes: terms.append(each.expand_as(grad).clone()),
        )
        return terms

    tensors = [(t, ts is not lists[-1] and t.ndim > 0) for ts in lists for t in ts if t is not None]
    return compile_for_any_length(step, *zip(*tensors, strict=True))
