"""What the parameters of a group share while a rule without a fused kernel steps them."""

from __future__ import annotations

import functools
from array import array
from collections.abc import Iterable

import torch
from torch import Tensor

from optim_factory.optimizer.step.compiled import Compiler, report
from optim_factory.optimizer.step.context import StepContext
from optim_factory.optimizer.step.formulas import (
    Formulas,
    Recorder,
    access_of,
)
from optim_factory.optimizer.step.group_step import GroupStep, Shape
from optim_factory.optimizer.step.tape import Recording
from optim_kernels.backends.packing import Access, Float32Buffers, Scratch, pack
from optim_kernels.ops import noise

_CACHED = 1 << 19
"""So many elements of each tensor stay in a CPU's cache, and repay the calls from Python.

It must not follow the thread count, since the rounding of a rule's sums depends on it.
"""


class GroupWork:
    def __init__(
        self, step: GroupStep, context: StepContext, recorder: Recorder, scratch: Scratch
    ) -> None:
        self.step, self.context, self._recorder = step, context, recorder
        self.compiler = Compiler(step.rule) if context.compiles else None
        self.buffers = Float32Buffers(step.shards, step.decision, step.backend, scratch)
        self.knows_steps = _is_host(step.device)
        """Whether a rule gets `step` as a number. Reading an accelerator's would wait for it."""
        self.pack_elements = step.backend.chunk_elements
        """How many elements of a recorded rule to step at once."""
        if _is_host(step.device):
            self.pack_elements = min(self.pack_elements, _CACHED)

    def access(self, stage: Recording) -> Access:
        return access_of(stage, len(self.step.shards.moments), bool(self.step.shards.scales))

    def formulas(self, shape: Shape, weight: Tensor, count: int | None) -> Formulas | None:
        """`Recorder.formulas`, or None where the rule has to be called directly."""
        found = self._recorder.formulas(shape, weight, count)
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
