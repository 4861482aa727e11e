"""NorMuon's normalization: its state as the back ends take it, and its formula in plain torch."""

from __future__ import annotations

from array import array
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from optim_kernels.backends.metadata import read
from optim_kernels.ops.columns import FLOAT32
from optim_kernels.ops.lists import pick
from optim_kernels.ops.operands import StepDecision


def normalize_outputs_(o: Tensor, variance: Tensor, beta2: float) -> Tensor:
    """v ← β₂v + (1−β₂)·mean(O²) for each row; P = O/(√v + 1e-8); O ← P·‖O‖/‖P‖."""
    squares = o.square().mean(-1, keepdim=True)
    gains = 1 / (variance.lerp_(squares, 1 - beta2).sqrt() + 1e-8)
    # ‖O‖² and ‖P‖², from the rows' mean squares.
    before, after = (each.sum(-2, keepdim=True) for each in (squares, squares * gains**2))
    return o.mul_(gains * (before / after.clamp_min(torch.finfo(o.dtype).tiny)).sqrt())


class OutputVariances(NamedTuple):
    """The running mean square of each output's update, for a batch of matrices."""

    tensors: Sequence[Tensor]
    """One for each job. In row-major order, each has the outputs of one matrix after another."""
    beta2: float
    inputs_first: bool
    """Whether the outputs are a matrix's columns, and not its rows."""

    def select(self, indices: Sequence[int]) -> OutputVariances:
        return self._replace(tensors=pick(self.tensors, indices))

    @contextmanager
    def addresses(
        self, shape: Sequence[int], device: torch.device, decision: StepDecision
    ) -> Iterator[array[int]]:
        """For each matrix of a batch of this shape, where its variances lie as dense float32."""
        count, outputs = shape[0], shape[1 + self.inputs_first]
        column = read(self.tensors, device)
        if column.found != {FLOAT32}:
            with joined(self.tensors, torch.float32, decision) as copy:
                yield _by_matrix([copy.data_ptr()], [len(copy)], count, outputs)
        elif len(column.sizes) == count == column.sizes.count(outputs):
            yield column.addresses
        else:
            yield _by_matrix(column.addresses, column.sizes, count, outputs)


def _by_matrix(starts: Sequence[int], sizes: Sequence[int], count: int, outputs: int) -> array[int]:
    if sum(sizes) != count * outputs or any(size % outputs for size in sizes):
        raise ValueError(
            f"NorMuon's state has {sum(sizes)} variances, but its matrices have {count * outputs} "
            "outputs. To reset an entry of the optimizer's state, delete it."
        )
    spans = zip(starts, sizes, strict=True)
    return array("q", (start + 4 * at for start, size in spans for at in range(0, size, outputs)))


@contextmanager
def joined(parts: Sequence[Tensor], dtype: torch.dtype, decision: StepDecision) -> Iterator[Tensor]:
    """A copy of `parts` in one vector. Changes are written back unless the step is skipped."""
    copy = torch.cat([part.reshape(-1) for part in parts]).to(dtype)
    yield copy
    for part, changed in zip(parts, copy.split([part.numel() for part in parts]), strict=True):
        decision.write(part, changed.view(part.shape))
