"""Sends float32 and 16-bit tensors to the C kernels, and all others to the portable kernels."""

from __future__ import annotations

import ctypes
from array import array
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from optim_kernels.backends.addresses import check_storage, interleaved
from optim_kernels.backends.cpu import tables
from optim_kernels.backends.cpu.batches import Batch, BatchRunner, gains_from_bfloat16
from optim_kernels.backends.cpu.library import open_library, widest_instruction_set
from optim_kernels.backends.cpu.tables import doubles
from optim_kernels.backends.normuon import OutputVariances
from optim_kernels.backends.portable.backend import Backend, suits_amx
from optim_kernels.newton_schulz.fast import MIN_SIDE
from optim_kernels.newton_schulz.iteration import NewtonSchulz
from optim_kernels.ops.columns import repeated
from optim_kernels.ops.lists import pick, where_none, without
from optim_kernels.ops.operands import ParamShard, StepDecision
from optim_kernels.ops.shards import MatrixJobs, Shards
from optim_kernels.ops.updates import (
    Adafactor,
    Adagrad,
    Adam,
    Lamb,
    Lion,
    MatrixJob,
    Muon,
    Sgd,
    Update,
)

Launch = Callable[[Sequence[int], ctypes.Array[ctypes.c_int64]], None]
"""Runs a kernel, given the indices of some shards and the table of their rows."""
Written = Callable[[ParamShard], Sequence[Tensor]]
"""The tensors of a shard that a kernel writes to."""

_MUON_FIELDS, _MUON_SCALE = 9, 5  # The length of `Muon` in csrc/updates.h, and its scale's index.


class CpuBackend(Backend):
    """No result depends on the thread count, on the other tensors in a batch, or on alignment."""

    def __init__(self, device: torch.device, instruction_set: str | None = None) -> None:
        super().__init__(device)
        instruction_set = instruction_set or widest_instruction_set()
        self.name = f"cpu/{instruction_set}"
        self._native = open_library(instruction_set)
        self._runner = BatchRunner(self._native)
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
        self._count("norm", len(taken))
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
        kernel, settings = getattr(self._native, operation), doubles((*fields, *_ema(update)))

        def launch(indices: Sequence[int], rows: ctypes.Array[ctypes.c_int64]) -> None:
            kernel(torch.get_num_threads(), len(indices), rows, settings, _scale(decision))

        if left := self._sweep(operation, shards, _outputs, launch, update.averages):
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
            arguments = rows, settings, _scale(decision), scratch.data_ptr(), room
            self._native.advance_factors(torch.get_num_threads(), len(indices), *arguments)

        if left := self._sweep("adafactor_factors", shards, _moments, launch):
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
            arguments = rows, settings, _scale(decision), sums.data_ptr()
            kernel(torch.get_num_threads(), len(indices), *arguments)
            squares[_as_index(indices)] = sums

        if left := self._sweep(operation, shards, _moments, launch, update.averages):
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
            arguments = rows, settings, _scale(decision), own.data_ptr()
            kernel(torch.get_num_threads(), len(indices), *arguments)

        if left := self._sweep(operation, shards, _outputs, launch, update.averages):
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
        shards, averages = jobs.shards, jobs.updates[0].averages
        # The fused kernel reads tiles, which would cut through quantization blocks.
        fuses = _is_plain_muon(jobs) and not shards.scales and self._iterates(ns, rows, cols)
        table = tables.shard_table(shards, averages) if fuses else None
        if table is None or any(size % (rows * cols) for size in set(table.sizes)):
            super().muon(jobs, rows, cols, ns, decision, variances)
            return
        if table.taken:
            fused = jobs.select(table.taken)
            places = _places(pick(table.sizes, table.taken), rows * cols)
            rules = _muon_rules(fused, decision)
            arrays = ctypes.addressof(table.rows), rules.buffer_info()[0], places.buffer_info()[0]
            batch = Batch(len(places) // 2, rows, cols, None, *arrays)
            with self._normalizing(batch, variances and variances.select(table.taken)):
                self._run_batch(batch, ns)
            increment_version(fused.shards.weights)
            self._count("muon_direction", len(fused))
            self._count("muon_descend", len(fused))
        if table.left:
            others = variances and variances.select(table.left)
            super().muon(jobs.select(table.left), rows, cols, ns, decision, others)

    def muon_direction(
        self, jobs: Sequence[MatrixJob], outs: Sequence[Tensor | None], decision: StepDecision
    ) -> None:
        if decision.skip or not jobs:
            return
        jobs = MatrixJobs.of(jobs)
        if not all(isinstance(update.fused, Muon) for update, _ in jobs.by_update()):
            super().muon_direction(jobs, outs, decision)
            return
        unsent = where_none(outs)
        for chosen, sends in ((without(range(len(jobs)), unsent), True), (unsent, False)):
            if not chosen:
                continue
            some, targets = jobs.select(chosen), pick(outs, chosen)
            shards = replace(some.shards, moments=(some.shards.moments[0], *[targets] * sends))
            if left := self._muon_pass("muon_direction", some, shards, decision, _moments):
                super().muon_direction(some.select(left), pick(targets, left), decision)

    def muon_descend(
        self, jobs: Sequence[MatrixJob], updates: Sequence[Tensor], decision: StepDecision
    ) -> None:
        if decision.skip or not jobs:
            return
        jobs = MatrixJobs.of(jobs)
        for update, chosen in jobs.by_update():
            some, moves = jobs.select(chosen), pick(updates, chosen)
            # This pass reads neither gradient nor momentum, so the weights stand in for both.
            weights, average = some.shards.weights, some.shards.averages(update)
            moments: Any = weights, moves, *average
            shards = replace(some.shards, grads=weights, moments=moments, scales=())
            if left := self._muon_pass("muon_descend", some, shards, decision, _descended):
                super().muon_descend(some.select(left), pick(moves, left), decision)
        increment_version(jobs.shards.weights)

    def orthogonalize(self, batch: Tensor, ns: NewtonSchulz) -> Tensor:
        count, rows, cols = batch.shape
        if not (tables.is_float32(batch) and self._iterates(ns, rows, cols)):
            return super().orthogonalize(batch, ns)
        self._run_batch(Batch(count, rows, cols, batch.data_ptr()), ns)
        increment_version(batch)
        return batch.to(self.ns_dtype(ns, rows, cols))

    def normalize_outputs(
        self, batch: Tensor, variances: OutputVariances, decision: StepDecision
    ) -> Tensor:
        if decision.skip or batch.dtype == torch.float64:
            return super().normalize_outputs(batch, variances, decision)
        batch = batch.float().contiguous()
        if not tables.is_float32(batch):
            return super().normalize_outputs(batch, variances, decision)
        described = Batch(*batch.shape, batch.data_ptr())
        with self._normalizing(described, variances):
            self._runner.run_without_iterating(described, 2 * self.batch_bytes)
        return batch

    @contextmanager
    def _normalizing(self, batch: Batch, variances: OutputVariances | None) -> Iterator[None]:
        """Surrounds the run of a batch, and adds NorMuon's normalization to it if there is one."""
        if variances is None:
            yield
            return
        shape = batch.count, batch.rows, batch.cols
        with variances.addresses(shape, self.device, StepDecision()) as addresses:
            batch.variances = addresses.buffer_info()[0]
            batch.beta2, batch.inputs_first = variances.beta2, variances.inputs_first
            yield
        self._count("normalize_outputs", batch.count)

    def ns_dtype(self, ns: NewtonSchulz, rows: int, cols: int) -> torch.dtype:
        if ns.dtype is None and self.has_fast_bfloat16 and gains_from_bfloat16(ns, rows, cols):
            return torch.bfloat16
        return super().ns_dtype(ns, rows, cols)

    def _iterates(self, ns: NewtonSchulz, rows: int, cols: int) -> bool:
        """Whether the native Newton-Schulz takes such a matrix."""
        dtype = self.ns_dtype(ns, rows, cols)
        if dtype == torch.bfloat16:
            return not suits_amx(rows, cols)
        return dtype == torch.float32

    def _count(self, operation: str, count: int) -> None:
        if count:
            self.ran[operation, self.name] += count

    def _sum_squares(self, tensors: Sequence[Tensor]) -> tuple[float, list[Tensor]]:
        """The sum of squares of the tensors that the C kernel can take, and the other tensors."""
        rows, taken, left, _ = tables.gradient_table(tensors)
        self._count("norm", len(taken))
        total = self._native.total_squares(torch.get_num_threads(), len(taken), rows, None)
        return total, pick(tensors, left)

    def _sweep(
        self,
        operation: str,
        shards: Shards,
        written: Written,
        launch: Launch,
        averages: bool = False,
    ) -> list[int]:
        """Launch an elementwise kernel on the shards that it takes; return the others' indices."""
        rows, taken, odd, _ = tables.shard_table(shards, averages)
        launch(taken, rows)
        left = []
        for index in odd:
            with tables.staged(shards[index], written(shards[index])) as shard:
                rows, taken, _, _ = tables.shard_table(Shards.of([shard]), averages)
                if taken and len(shard.moments) == len(shards.moments):
                    launch([index], rows)
                else:
                    left.append(index)
        self._count(operation, len(shards) - len(left))
        return left

    def _muon_pass(
        self,
        operation: str,
        jobs: MatrixJobs,
        shards: Shards,
        decision: StepDecision,
        written: Written,
    ) -> Sequence[int]:
        """`_sweep` for Muon. Newton-Schulz's input or output is passed as the second moment."""
        kernel = getattr(self._native, operation)

        def launch(indices: Sequence[int], rows: ctypes.Array[ctypes.c_int64]) -> None:
            rules = _muon_rules(jobs.select(indices), decision)
            kernel(torch.get_num_threads(), len(indices), rows, rules.buffer_info()[0])

        return self._sweep(operation, shards, written, launch)

    def _run_batch(self, batch: Batch, ns: NewtonSchulz) -> None:
        dtype = self.ns_dtype(ns, batch.rows, batch.cols)
        self._runner.run(batch, ns, dtype, 2 * self.batch_bytes)
        self._count("orthogonalize", batch.count)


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
        return doubles((update.lr, *rule, *_ema(update)))
    assert isinstance(rule, Adafactor)
    fields = rule.beta2_decay, *rule.floors(torch.float32), rule.relative_step
    return doubles((update.lr, *fields, update.weight_decay, update.cautious, *_ema(update)))


def _ema(update: Update) -> tuple[float, bool]:
    return update.ema_decay or 0, update.ema_warmup


def _scale(decision: StepDecision) -> float:
    return 1.0 if decision.scale is None else float(decision.scale)


def _as_index(indices: Sequence[int]) -> slice | Sequence[int]:
    return slice(indices.start, indices.stop) if isinstance(indices, range) else indices


def _is_plain_muon(jobs: MatrixJobs) -> bool:
    """Whether every job is the built-in Muon, and either all or none keep a weight average."""
    moments = jobs.shards.moments
    return all(u.fused and len(moments) == 1 + u.averages for u, _ in jobs.by_update())


def _places(sizes: Sequence[int], size: int) -> array[int]:
    """For each matrix of `size` elements: the index of its shard, and its offset in that shard."""
    if set(sizes) == {size}:
        return interleaved([array("q", range(len(sizes))), repeated(0, len(sizes))])
    pairs = ((index, begin) for index, held in enumerate(sizes) for begin in range(0, held, size))
    return array("q", (value for pair in pairs for value in pair))


def _muon_rules(jobs: MatrixJobs, decision: StepDecision) -> array[float]:
    """One struct `Muon` of csrc/updates.h for each job."""

    def packed(update: Update) -> bytes:
        momentum = update.fused or Muon(0, False)  # Custom rules use `muon_descend` too.
        fields = update.lr, *momentum, update.weight_decay, update.cautious, 0, _scale(decision)
        return bytes(doubles((*fields, *_ema(update))))

    rules = array("d", b"".join(jobs.keys(packed)))
    if jobs:
        rules[_MUON_SCALE::_MUON_FIELDS] = array("d", jobs.scales)
    return rules


_outputs: Written = attrgetter("outputs")


def _descended(shard: ParamShard) -> Sequence[Tensor]:
    weights = (shard.weight,) if shard.master is None else (shard.weight, shard.master)
    return (*weights, *shard.moments[2:])


def _moments(shard: ParamShard) -> Sequence[Tensor]:
    return (*shard.moments, *(each for each in shard.scales if each is not None))
