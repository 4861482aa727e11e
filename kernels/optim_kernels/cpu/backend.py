"""Sends float32 and 16-bit work to the native kernels, and the rest to the portable ones."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from optim_kernels.backend import Backend
from optim_kernels.cpu import tables
from optim_kernels.cpu.library import Batch, open_library
from optim_kernels.cpu.tables import doubles, integers
from optim_kernels.newton_schulz import Recipe, multiply_adds, runs
from optim_kernels.operands import Gate, Slot
from optim_kernels.rules import Adagrad, Adam, MuonJob, Rule, Sgd

# Multiply-adds for each thread that shares a matrix: enough to outweigh waiting for the others
# after each product, and enough for that wait to vanish.
_SHARING_PAYS, _SHARING_IS_FREE = 1 << 23, 1 << 29

Launch = Callable[[Sequence[int], ctypes.Array[ctypes.c_int64]], None]
"""Runs a kernel, given which slots the table's rows stand for."""
Written = Callable[[Slot], Sequence[Tensor]]


class CpuBackend(Backend):
    """No result depends on the thread count, the rest of the batch or alignment."""

    def __init__(self, device: torch.device, instruction_set: str) -> None:
        super().__init__(device)
        self.name = f"cpu/{instruction_set}"
        self._instruction_set = instruction_set
        self._native = open_library(instruction_set)
        self._kept_scratch: Tensor | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        state = {key: value for key, value in vars(self).items() if not key.startswith("_")}
        return type(self), (self.device, self._instruction_set), state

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

    def advance(self, steps: Sequence[Tensor], gate: Gate) -> None:
        if gate.skip:
            return
        table = tables.step_table(steps)
        if table.left:
            super().advance(steps, gate)
        else:
            self._native.advance(len(steps), table.rows)
            increment_version(steps)

    def update(self, rule: Rule, slots: Sequence[Slot], gate: Gate) -> None:
        if gate.skip or not slots:
            return
        described = _describe(rule, {len(slot.moments) for slot in slots})
        if described is None:
            super().update(rule, slots, gate)
            return
        operation, fields = described
        kernel, settings, scale = getattr(self._native, operation), doubles(fields), _scale(gate)

        def launch(indices: Sequence[int], rows: ctypes.Array[ctypes.c_int64]) -> None:
            kernel(torch.get_num_threads(), len(indices), rows, settings, scale)

        if left := self._sweep(operation, slots, tables.outputs, launch):
            super().update(rule, [slots[i] for i in left], gate)

    def muon(
        self, jobs: Sequence[MuonJob], rows: int, cols: int, recipe: Recipe, gate: Gate
    ) -> None:
        if gate.skip or not jobs:
            return
        size, slots = rows * cols, [job.slot for job in jobs]
        whole = all(len(slot.moments) == 1 and slot.weight.numel() % size == 0 for slot in slots)
        if not (whole and self.ns_dtype(recipe, rows, cols) == torch.float32):
            super().muon(jobs, rows, cols, recipe, gate)
            return
        table = tables.slot_table(slots)
        if fused := [jobs[i] for i in table.taken]:
            places = integers(
                value
                for index, job in enumerate(fused)
                for begin in range(0, job.slot.weight.numel(), size)
                for value in (index, begin)
            )
            arrays: list[Any] = [table.rows, _muon_rules(fused, gate), places]
            batch = Batch(len(places) // 2, rows, cols, None, *map(ctypes.addressof, arrays))
            self._run_batch(batch, recipe)
            increment_version([tensor for job in fused for tensor in tables.outputs(job.slot)])
            self._count("muon_direction", len(fused))
            self._count("muon_descend", len(fused))
        if table.left:
            super().muon([jobs[i] for i in table.left], rows, cols, recipe, gate)

    def muon_direction(
        self, jobs: Sequence[MuonJob], outs: Sequence[Tensor | None], gate: Gate
    ) -> None:
        if gate.skip:
            return
        for sends in (True, False):
            chosen = [i for i, out in enumerate(outs) if (out is not None) == sends]
            some, targets = [jobs[i] for i in chosen], [outs[i] for i in chosen]
            if left := self._muon_pass("muon_direction", some, targets, gate, _moments):
                super().muon_direction([some[i] for i in left], [targets[i] for i in left], gate)

    def muon_descend(self, jobs: Sequence[MuonJob], updates: Sequence[Tensor], gate: Gate) -> None:
        if gate.skip:
            return
        # This pass reads neither gradient nor momentum, so theirs need not be usable.
        bare = [job._replace(slot=_weight_only(job.slot)) for job in jobs]
        if left := self._muon_pass("muon_descend", bare, updates, gate, _weights):
            super().muon_descend([jobs[i] for i in left], [updates[i] for i in left], gate)

    def orthogonalize(self, batch: Tensor, recipe: Recipe) -> Tensor:
        count, rows, cols = batch.shape
        if not (tables.is_float32(batch) and self.ns_dtype(recipe, rows, cols) == torch.float32):
            return super().orthogonalize(batch, recipe)
        self._run_batch(Batch(count, rows, cols, batch.data_ptr()), recipe)
        increment_version(batch)
        return batch

    def product(self, a: Tensor, b: Tensor, beta: float = 0.0) -> Tensor:
        if not (_multiplies(a, b) and a.shape[1] == a.shape[2]):
            return super().product(a, b, beta)
        out = self._multiply("product", a, b, 1.0, beta)
        return out if b.is_contiguous() else torch.empty_like(b).copy_(out)

    def symmetric(self, a: Tensor, b: Tensor, alpha: float = 1.0, beta: float = 0.0) -> Tensor:
        if _multiplies(a, b) and a.shape == b.mT.shape and (not beta or a.shape == b.shape):
            return self._multiply("symmetric", a, b, alpha, beta)
        return super().symmetric(a, b, alpha, beta)

    def _count(self, operation: str, count: int) -> None:
        if count:
            self.ran[operation, self.name] += count

    def _sum_squares(self, tensors: Sequence[Tensor]) -> tuple[float, list[Tensor]]:
        """Over the tensors that native code takes as they are; the others are returned."""
        rows, taken, left = tables.gradient_table(tensors)
        self._count("norm", len(taken))
        total = self._native.total_squares(torch.get_num_threads(), len(taken), rows)
        return total, [tensors[i] for i in left]

    def _sweep(
        self, operation: str, slots: Sequence[Slot], written: Written, launch: Launch
    ) -> list[int]:
        """Launch an elementwise kernel on the slots that it takes; return the others' indices."""
        rows, taken, odd = tables.slot_table(slots)
        launch(taken, rows)
        done, left = [slots[index] for index in taken], []
        for index in odd:
            with tables.staged(slots[index], written(slots[index])) as slot:
                rows, taken, _ = tables.slot_table([slot])
                if taken:
                    launch([index], rows)
                    done.append(slots[index])
                else:
                    left.append(index)
        # So that autograd notices a weight that changed under a live graph.
        increment_version([tensor for slot in done for tensor in written(slot)])
        self._count(operation, len(done))
        return left

    def _muon_pass(
        self,
        operation: str,
        jobs: Sequence[MuonJob],
        others: Sequence[Tensor | None],
        gate: Gate,
        written: Written,
    ) -> Sequence[int]:
        """Newton-Schulz's input or output travels in the place of a second moment."""
        if {len(job.slot.moments) for job in jobs} != {1}:
            return range(len(jobs))
        kernel = getattr(self._native, operation)

        def launch(indices: Sequence[int], rows: ctypes.Array[ctypes.c_int64]) -> None:
            rules = _muon_rules([jobs[i] for i in indices], gate)
            kernel(torch.get_num_threads(), len(indices), rows, rules)

        slots = [
            job.slot if other is None else job.slot._replace(moments=(*job.slot.moments, other))
            for job, other in zip(jobs, others, strict=True)
        ]
        return self._sweep(operation, slots, written, launch)

    def _run_batch(self, batch: Batch, recipe: Recipe) -> None:
        cut = runs(recipe, batch.rows, batch.cols, torch.float32)
        steps = doubles(
            x for run in cut for i, row in enumerate(run, 1) for x in (*row, i == len(run))
        )
        batch.step_count, batch.steps = len(recipe.coefficients), ctypes.addressof(steps)
        threads = torch.get_num_threads()
        floats = self._native.scratch_floats(batch.rows, batch.cols)
        work = multiply_adds(recipe, batch.rows, batch.cols, torch.float32)
        room = 2 * self.batch_bytes // (4 * floats)
        workers, alone = share_out(batch.count, work, threads, room)
        scratch = self._scratch(floats * workers)
        batch.scratch = scratch.data_ptr()
        self._native.orthogonalize(threads, batch, workers, alone)
        self._count("orthogonalize", batch.count)

    def _multiply(self, operation: str, a: Tensor, b: Tensor, alpha: float, beta: float) -> Tensor:
        sizes = torch.get_num_threads(), *a.shape[1:], b.shape[2]
        terms = alpha, beta, operation == "symmetric"
        scratch = self._scratch(self._native.product(*sizes, None, None, None, *terms, None))
        out = a.new_empty(len(a), a.shape[1], b.shape[2])
        for matrices in zip(a.contiguous(), b.contiguous(), out, strict=True):
            addresses = map(Tensor.data_ptr, matrices)
            self._native.product(*sizes, *addresses, *terms, scratch.data_ptr())
        self._count(operation, len(a))
        return out

    def _scratch(self, floats: int) -> Tensor:
        """Kept between steps up to twice `batch_bytes`: fresh pages cost as much as a pass."""
        if self._kept_scratch is not None and len(self._kept_scratch) >= floats:
            return self._kept_scratch
        self._kept_scratch = None
        scratch = torch.empty(floats, dtype=torch.float32, device=self.device)
        self._native.prefer_huge_pages(scratch.data_ptr(), scratch.nbytes)
        if scratch.nbytes <= 2 * self.batch_bytes:
            self._kept_scratch = scratch
        return scratch


def share_out(count: int, work: int, threads: int, room: int) -> tuple[int, int]:
    """How many threads take whole matrices, and how many they take; all threads share the rest.

    Each matrix costs `work` multiply-adds, and the scratch budget has `room` for so many at once.
    """
    speedup = min(threads, work // _SHARING_PAYS)
    workers = min(threads, count, room)
    if workers < max(2, speedup) or work >= threads * _SHARING_IS_FREE:
        return 1, 0
    rest = count % workers
    return workers, count if rest > speedup else count - rest


def _describe(rule: Rule, moments: set[int]) -> tuple[str, Sequence[float | Tensor]] | None:
    """The kernel and its settings, given the slots' moment counts. A subclass has no kernel."""
    if type(rule) is Adam and moments == {2 if rule.ema_decay is None else 3}:
        return "adam", (*rule[:-1], rule.ema_decay or 0)
    if type(rule) is Sgd and moments in ({0}, {1}):
        return "sgd", rule
    if type(rule) is Adagrad and moments == {1}:
        return "adagrad", rule
    return None


def _scale(gate: Gate) -> float:
    return 1.0 if gate.scale is None else float(gate.scale)


def _muon_rules(jobs: Sequence[MuonJob], gate: Gate) -> ctypes.Array[ctypes.c_double]:
    scale = _scale(gate)
    return doubles([value for job in jobs for value in (*job.rule, job.scale, scale)])


def _weight_only(slot: Slot) -> Slot:
    return slot._replace(grad=slot.weight, moments=(slot.weight,))


def _weights(slot: Slot) -> Sequence[Tensor]:
    return (slot.weight,) if slot.master is None else (slot.weight, slot.master)


def _moments(slot: Slot) -> Sequence[Tensor]:
    return slot.moments


def _multiplies(a: Tensor, b: Tensor) -> bool:
    """Each may be a transposed view."""
    if not (a.ndim == b.ndim == 3 and len(a) == len(b) and a.shape[2] == b.shape[1]):
        return False
    return all(tables.is_float32(x) or tables.is_float32(x.mT) for x in (a, b))
