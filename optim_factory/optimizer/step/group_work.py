"""What the parameters of a group share while a rule without a fused kernel steps them."""

from __future__ import annotations

import functools
from array import array
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from optim_factory.optimizer.step.compiled import Compiler, report
from optim_factory.optimizer.step.context import StepContext
from optim_factory.optimizer.step.formulas import (
    AddUp,
    Formulas,
    Operands,
    Recorder,
    access_of,
    apply,
)
from optim_factory.optimizer.step.group_step import GroupStep, Shape
from optim_factory.optimizer.step.tape import Recording
from optim_kernels.backends.packing import Access, Float32Buffers, Scratch, pack
from optim_kernels.ops import noise
from optim_kernels.ops.operands import ParamShard

_CACHED = 1 << 19
"""So many elements of each tensor stay in a CPU's cache, and repay the calls from Python.

It must not follow the thread count, since the rounding of a rule's sums depends on it.
"""


class GroupWork:
    def __init__(self, step: GroupStep, context: StepContext, scratch: Scratch) -> None:
        self.step, self.context = step, context
        self._recorder = Recorder(step, context.compiles)
        self.compiler = Compiler(step.rule) if context.compiles else None
        self.buffers = Float32Buffers(step.shards, step.decision, step.backend, scratch)
        self.knows_steps = _is_host(step.device)
        """Whether a rule gets `step` as a number. Reading an accelerator's would wait for it."""
        self.pack_elements = step.backend.chunk_elements
        """How many elements of a recorded rule to step at once."""
        if _is_host(step.device):
            self.pack_elements = min(self.pack_elements, _CACHED)
        self.largest = self.pack_elements // 8
        """The size of the largest tensor that is worth packing."""

    def bind(
        self, formulas: Formulas, number: int, operands: Operands, add_up: AddUp | None
    ) -> tuple[str, Callable[[], None]]:
        """A function that applies a stage to these operands, after the name of its kernel."""
        if self.compiler and (kernel := self.compiler.bind(formulas, number, operands, add_up)):
            return "compiled", kernel
        return "portable", functools.partial(apply, formulas.stages[number], operands, add_up)

    def access(self, stage: Recording) -> Access:
        return access_of(stage, len(self.step.shards.moments), bool(self.step.shards.scales))

    def formulas(self, shape: Shape, shard: ParamShard) -> Formulas | None:
        """`Recorder.formulas`, or None where the rule has to be called directly."""
        count = int(shard.step) if self.knows_steps else None
        found = self._recorder.formulas(shape, shard, count)
        if isinstance(found, Formulas):
            return found
        if self.compiler:
            report(self.step.rule, found)
        return None

    @functools.cached_property
    def noise_words(self) -> Tensor:
        """`noise.stream_words` of each shard, in rows."""
        shards = self.step.shards
        keys = integers([each.key if each else 0 for each in shards.noises or ()], self.step.device)
        return noise.batch_words(
            keys, pack(shards.steps, self.step.backend), 1 + len(shards.moments)
        )


def _is_host(device: torch.device) -> bool:
    return device.type == "cpu"


def integers(values: Iterable[int], device: torch.device) -> Tensor:
    """The low 32 bits of each, on the device."""
    wide = torch.frombuffer(array("q", values), dtype=torch.int64)
    return wide.int().to(device, non_blocking=True)
