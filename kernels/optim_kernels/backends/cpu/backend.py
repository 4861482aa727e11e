"""Sends float32 and 16-bit tensors to the C kernels, and all others to the portable kernels."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from optim_kernels.backends.addresses import check_storage
from optim_kernels.backends.cpu import tables
from optim_kernels.backends.cpu.batches import gains_from_bfloat16
from optim_kernels.backends.cpu.launcher import (
    Launcher,
    all_outputs,
    average_settings,
    grad_scale,
    moments_and_scales,
)
from optim_kernels.backends.cpu.library import open_library, widest_instruction_set
from optim_kernels.backends.cpu.muon import MuonKernels
from optim_kernels.backends.cpu.tables import doubles
from optim_kernels.backends.normuon import OutputVariances
from optim_kernels.backends.portable.backend import Backend, suits_amx
from optim_kernels.newton_schulz.fast import MIN_SIDE
from optim_kernels.newton_schulz.iteration import NewtonSchulz
from optim_kernels.ops.lists import pick
from optim_kernels.ops.operands import ParamShard, StepDecision
from optim_kernels.ops.shards import MatrixJobs, Shards
from optim_kernels.ops.updates import (
    Adafactor,
    Adagrad,
    Adam,
    Lamb,
    Lion,
    MatrixJob,
    Sgd,
    Update,
)


class CpuBackend(Backend):
    """No result depends on the thread count, on the other tensors in a batch, or on alignment."""

    def __init__(self, device: torch.device, instruction_set: str | None = None) -> None:
        super().__init__(device)
        instruction_set = instruction_set or widest_instruction_set()
        self.name = f"cpu/{instruction_set}"
        self._native = open_library(instruction_set)
        self._launcher = Launcher(self._native, self.name, self.ran)
        self._muon = MuonKernels(self._launcher)
        self.prefers_fast = not suits_amx(MIN_SIDE, MIN_SIDE)  # AMX has not been timed.
        self.has_fast_bfloat16 = self._native.has_fast_bfloat16()

    def norm(self, tensors: Sequence[Tensor]) -> Tensor:
        total, odd = self._sum_squares(tensors)
        others = []
        for tensor in odd:  # One at a time, as each may need a copy.
            squares, refused = self._sum_squares([tables.in_memory_order(tensor)])
            total += squares
            others += refused
        norm = torch.scalar_tensor(total, dtype=torch.float64, device=self.device).sqrt_()
        if not others:
            return norm
        rest = super().norm(others)
        return torch.where(norm.isnan() | rest.isnan(), torch.nan, torch.hypot(norm, rest))

    def norm_of_each(self, tensors: Sequence[Tensor]) -> Tensor:
        rows, taken, left, _ = tables.gradient_table(tensors)
        self._launcher.count("norm", len(taken))
        sums = torch.zeros(len(taken), 2, dtype=torch.float64, device=self.device)
        self._native.total_squares(torch.get_num_threads(), len(taken), rows, sums.data_ptr())
        if not left:
            return sums[:, 0].sqrt()
        norms = sums.new_empty(len(tensors))
        norms[list(taken)] = sums[:, 0].sqrt()
        norms[list(left)] = super().norm_of_each(pick(tensors, left))
        return norms

    def advance(self, steps: Sequence[Tensor], decision: StepDecision) -> None:
        if decision.skip:
            return
        table = tables.step_table(steps)
        if table.left:
            check_storage(pick(steps, table.left))
            super().advance(steps, decision)
        else:
            self._native.advance(len(steps), table.rows)

    def update(self, update: Update, shards: Sequence[ParamShard], decision: StepDecision) -> None:
        if decision.skip or not shards:
            return
        shards = Shards.of(shards)
        described = _describe(update, len(shards.moments) - update.averages)
        if described is None:
            super().update(update, shards, decision)
            return
        operation, fields = described
        kernel, settings = (
            getattr(self._native, operation),
            doubles((*fields, *average_settings(update))),
        )

        def launch(indices: Sequence[int], rows: ctypes.Array[ctypes.c_int64]) -> None:
            kernel(torch.get_num_threads(), len(indices), rows, settings, grad_scale(decision))

        if left := self._launcher.sweep(operation, shards, all_outputs, launch, update.averages):
            super().update(update, shards.select(left), decision)
        increment_version(shards.weights)  # For autograd, which may have saved them.

    def advance_factors(
        self, update: Update, shards: Sequence[ParamShard], decision: StepDecision
    ) -> None:
        if decision.skip or not shards:
            return
        shards, settings = Shards.of(shards).gradients_alone(), _two_pass_settings(update)

        def launch(indices: Sequence[int], rows: ctypes.Array[ctypes.c_int64]) -> None:
            room = self._native.factor_scratch(len(indices), rows)
            scratch = torch.empty(room, dtype=torch.float64, device=self.device)
            arguments = rows, settings, grad_scale(decision), scratch.data_ptr(), room
            self._native.advance_factors(torch.get_num_threads(), len(indices), *arguments)

        if left := self._launcher.sweep("adafactor_factors", shards, moments_and_scales, launch):
            super().advance_factors(update, shards.select(left), decision)

    def measure(
        self, update: Update, shards: Sequence[ParamShard], decision: StepDecision
    ) -> Tensor:
        squares = torch.zeros(len(shards), 2, dtype=torch.float64, device=self.device)
        if decision.skip or not shards:
            return squares
        shards, settings = Shards.of(shards), _two_pass_settings(update)
        kernel = getattr(self._native, operation := f"{update.name}_measure")

        def launch(indices: Sequence[int], rows: ctypes.Array[ctypes.c_int64]) -> None:
            sums = squares.new_zeros(len(indices), 2)
            arguments = rows, settings, grad_scale(decision), sums.data_ptr()
            kernel(torch.get_num_threads(), len(indices), *arguments)
            squares[_as_index(indices)] = sums

        if left := self._launcher.sweep(
            operation, shards, moments_and_scales, launch, update.averages
        ):
            squares[left] = super().measure(update, shards.select(left), decision)
        return squares

    def descend(
        self, update: Update, shards: Sequence[ParamShard], trusts: Tensor, decision: StepDecision
    ) -> None:
        if decision.skip or not shards:
            return
        shards, settings = Shards.of(shards), _two_pass_settings(update)
        kernel = getattr(self._native, operation := f"{update.name}_descend")

        def launch(indices: Sequence[int], rows: ctypes.Array[ctypes.c_int64]) -> None:
            own = trusts[_as_index(indices)].double().contiguous()
            arguments = rows, settings, grad_scale(decision), own.data_ptr()
            kernel(torch.get_num_threads(), len(indices), *arguments)

        if left := self._launcher.sweep(operation, shards, all_outputs, launch, update.averages):
            super().descend(update, shards.select(left), trusts[left], decision)
        increment_version(shards.weights)

    def muon(
        self,
        jobs: Sequence[MatrixJob],
        rows: int,
        cols: int,
        ns: NewtonSchulz,
        decision: StepDecision,
        variances: OutputVariances | None = None,
    ) -> None:
        if decision.skip or not jobs:
            return
        jobs = MatrixJobs.of(jobs)
        left: Sequence[int] = range(len(jobs))
        if self._iterates(ns, rows, cols):
            dtype = self.ns_dtype(ns, rows, cols)
            left = self._muon.step(jobs, rows, cols, ns, dtype, decision, variances, self._budget)
        if len(left) == len(jobs):
            super().muon(jobs, rows, cols, ns, decision, variances)
        elif left:
            others = variances and variances.select(left)
            super().muon(jobs.select(left), rows, cols, ns, decision, others)

    def muon_direction(
        self, jobs: Sequence[MatrixJob], outs: Sequence[Tensor | None], decision: StepDecision
    ) -> None:
        if decision.skip or not jobs:
            return
        jobs = MatrixJobs.of(jobs)
        if left := self._muon.direction(jobs, outs, decision):
            super().muon_direction(jobs.select(left), pick(outs, left), decision)

    def muon_descend(
        self, jobs: Sequence[MatrixJob], updates: Sequence[Tensor], decision: StepDecision
    ) -> None:
        if decision.skip or not jobs:
            return
        jobs = MatrixJobs.of(jobs)
        if left := self._muon.descend(jobs, updates, decision):
            super().muon_descend(jobs.select(left), pick(updates, left), decision)

    def orthogonalize(self, batch: Tensor, ns: NewtonSchulz) -> Tensor:
        _, rows, cols = batch.shape
        if not (tables.is_float32(batch) and self._iterates(ns, rows, cols)):
            return super().orthogonalize(batch, ns)
        dtype = self.ns_dtype(ns, rows, cols)
        self._muon.orthogonalize(batch, ns, dtype, self._budget)
        return batch.to(dtype)

    def normalize_outputs(
        self, batch: Tensor, variances: OutputVariances, decision: StepDecision
    ) -> Tensor:
        if decision.skip or batch.dtype == torch.float64:
            return super().normalize_outputs(batch, variances, decision)
        batch = batch.float().contiguous()
        if not tables.is_float32(batch):
            return super().normalize_outputs(batch, variances, decision)
        self._muon.normalize_outputs(batch, variances, self._budget)
        return batch

    def ns_dtype(self, ns: NewtonSchulz, rows: int, cols: int) -> torch.dtype:
        if ns.dtype is None and self.has_fast_bfloat16 and gains_from_bfloat16(ns, rows, cols):
            return torch.bfloat16
        return super().ns_dtype(ns, rows, cols)

    @property
    def _budget(self) -> int:
        """The bytes of scratch memory that Newton-Schulz may use."""
        return 2 * self.batch_bytes

    def _iterates(self, ns: NewtonSchulz, rows: int, cols: int) -> bool:
        """Whether the native Newton-Schulz takes such a matrix."""
        dtype = self.ns_dtype(ns, rows, cols)
        if dtype == torch.bfloat16:
            return not suits_amx(rows, cols)
        return dtype == torch.float32

    def _sum_squares(self, tensors: Sequence[Tensor]) -> tuple[float, list[Tensor]]:
        """The sum of squares of the tensors that the C kernel can take, and the other tensors."""
        rows, taken, left, _ = tables.gradient_table(tensors)
        self._launcher.count("norm", len(taken))
        total = self._native.total_squares(torch.get_num_threads(), len(taken), rows, None)
        return total, pick(tensors, left)


def _describe(update: Update, moments: int) -> tuple[str, Sequence[float | Tensor]] | None:
    """The C kernel's name and the first fields of its settings in csrc/updates.c, if it has one."""
    fused, lr, decay = update.fused, update.lr, (update.weight_decay, update.cautious)
    if isinstance(fused, Adam) and moments == 2:
        return "adam", (lr, *fused, *decay)
    if isinstance(fused, Lion) and moments == 1:
        return "lion", (lr, *fused, *decay)
    if isinstance(fused, Sgd) and moments in (0, 1):
        return "sgd", (lr, *fused)
    if isinstance(fused, Adagrad) and moments == 1:
        return "adagrad", (lr, *fused)
    return None


def _two_pass_settings(update: Update) -> ctypes.Array[ctypes.c_double]:
    """The struct `Lamb` of csrc/lamb.c, or `Adafactor` of csrc/adafactor.h."""
    rule = update.fused
    if isinstance(rule, Lamb):
        return doubles((update.lr, *rule, *average_settings(update)))
    assert isinstance(rule, Adafactor)
    fields = rule.beta2_decay, *rule.floors(torch.float32), rule.relative_step
    return doubles(
        (update.lr, *fields, update.weight_decay, update.cautious, *average_settings(update))
    )


def _as_index(indices: Sequence[int]) -> slice | Sequence[int]:
    return slice(indices.start, indices.stop) if isinstance(indices, range) else indices
