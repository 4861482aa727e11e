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
from optim_kernels.newton_schulz import Recipe, runs
from optim_kernels.operands import Gate, Slot
from optim_kernels.rules import Adagrad, Adam, MuonJob, Rule, Sgd

_ALIGNMENT = 16  # Floats in a cache line.
_SOLO_SIDE = 384  # Up to this short side, a matrix to each thread beats threads sharing one.
_THIN_SIDE = 8  # Below it, padding to a whole vector more than doubles a matrix.


class CpuBackend(Backend):
    """No result depends on the thread count, the rest of the batch, strides or alignment."""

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
        table: list[int] = []
        others = []
        for tensor in tensors:
            if row := tables.gradient_row(tensor):
                table += row
            else:
                others.append(tensor)
        count = len(tensors) - len(others)
        self._count("norm", count)
        value = self._native.norm(torch.get_num_threads(), count, integers(table))
        norm = torch.scalar_tensor(value, dtype=torch.float64, device=self.device)
        return (norm.square() + super().norm(others).square()).sqrt() if others else norm

    def advance(self, steps: Sequence[Tensor], gate: Gate) -> None:
        table = [tables.address(s) if s.dtype is torch.int64 and not s.ndim else 0 for s in steps]
        if not all(table):
            super().advance(steps, gate)
        elif not gate.skip:
            self._native.advance(len(table), integers(table))

    def update(self, rule: Rule, slots: Sequence[Slot], gate: Gate) -> None:
        if gate.skip:
            return
        described = _describe(rule)
        if described is None:
            super().update(rule, slots, gate)
            return
        operation, fields, moment_counts = described
        kernel, settings, scale = getattr(self._native, operation), doubles(fields), _scale(gate)

        def launch(indices: list[int], table: list[int]) -> None:
            kernel(torch.get_num_threads(), len(indices), integers(table), settings, scale)

        fitting = [slot if len(slot.moments) in moment_counts else None for slot in slots]
        if left := self._sweep(operation, fitting, tables.outputs, launch):
            super().update(rule, [slots[i] for i in left], gate)

    def muon(
        self, jobs: Sequence[MuonJob], rows: int, cols: int, recipe: Recipe, gate: Gate
    ) -> None:
        if gate.skip:
            return
        size, native = rows * cols, self._iterates(recipe, rows, cols)
        fused, others = [], []
        table: list[int] = []
        places: list[int] = []
        for job in jobs:
            row = native and len(job.slot.moments) == 1 and tables.slot_row(job.slot)
            if not row or row[0] % size:
                others.append(job)
                continue
            for begin in range(0, row[0], size):
                places += len(fused), begin
            table += row
            fused.append(job)
        if fused:
            arrays = integers(table), _muon_rules(fused, gate), integers(places)
            batch = Batch(len(places) // 2, rows, cols, None, *map(ctypes.addressof, arrays))
            self._iterate(batch, recipe)
            increment_version([job.slot.weight for job in fused])
            self._count("muon_direction", len(fused))
            self._count("muon_descend", len(fused))
        if others:
            super().muon(others, rows, cols, recipe, gate)

    def muon_direction(
        self, jobs: Sequence[MuonJob], outs: Sequence[Tensor | None], gate: Gate
    ) -> None:
        if left := self._muon_pass("muon_direction", jobs, outs, gate, lambda slot: slot.moments):
            super().muon_direction([jobs[i] for i in left], [outs[i] for i in left], gate)

    def muon_descend(self, jobs: Sequence[MuonJob], updates: Sequence[Tensor], gate: Gate) -> None:
        def written(slot: Slot) -> tuple[Tensor, ...]:
            return tables.outputs(slot._replace(moments=()))

        # This pass reads neither gradient nor momentum, so theirs need not be usable.
        bare = [job._replace(slot=_weight_only(job.slot)) for job in jobs]
        if left := self._muon_pass("muon_descend", bare, updates, gate, written):
            super().muon_descend([jobs[i] for i in left], [updates[i] for i in left], gate)

    def orthogonalize(self, batch: Tensor, recipe: Recipe) -> Tensor:
        count, rows, cols = batch.shape
        usable = tables.is_float32(batch) and batch.is_contiguous() and batch.numel()
        if not (usable and self._iterates(recipe, rows, cols)):
            return super().orthogonalize(batch, recipe)
        self._iterate(Batch(count, rows, cols, batch.data_ptr()), recipe)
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

    def _sweep(
        self,
        operation: str,
        slots: Sequence[Slot | None],
        written: Callable[[Slot], Sequence[Tensor]],
        launch: Callable[[list[int], list[int]], None],
    ) -> list[int]:
        """Launch an elementwise kernel on the slots that it can take; return the others' indices."""
        taken, left = [], []
        table: list[int] = []
        changed: list[Tensor] = []
        for index, slot in enumerate(slots):
            if slot and (row := tables.slot_row(slot, any_order=True)):
                taken.append(index)
                table += row
            elif slot and tables.can_stage(slot):
                with tables.staged(slot, written(slot)) as row:
                    launch([index], row)
            else:
                left.append(index)
                continue
            changed += written(slot)
        launch(taken, table)
        increment_version(changed)  # So that autograd notices a weight changed under a live graph.
        self._count(operation, len(slots) - len(left))
        return left

    def _muon_pass(
        self,
        operation: str,
        jobs: Sequence[MuonJob],
        others: Sequence[Tensor | None],
        gate: Gate,
        written: Callable[[Slot], Sequence[Tensor]],
    ) -> Sequence[int]:
        """Newton-Schulz's input or output travels in the place of a second moment."""
        if gate.skip:
            return range(len(jobs))
        kernel = getattr(self._native, operation)

        def attach(slot: Slot, other: Tensor | None) -> Slot | None:
            if len(slot.moments) != 1:
                return None
            return slot if other is None else slot._replace(moments=(*slot.moments, other))

        def launch(indices: list[int], table: list[int]) -> None:
            rules = _muon_rules([jobs[i] for i in indices], gate)
            kernel(torch.get_num_threads(), len(indices), integers(table), rules)

        slots = [attach(job.slot, other) for job, other in zip(jobs, others, strict=True)]
        return self._sweep(operation, slots, written, launch)

    def _iterates(self, recipe: Recipe, rows: int, cols: int) -> bool:
        """Whether the native iteration serves this shape."""
        short, long = sorted((rows, cols))
        wasteful = short < _THIN_SIDE and 4 * _ALIGNMENT * long > self.batch_bytes
        return not wasteful and self.ns_dtype(recipe, rows, cols) == torch.float32

    def _iterate(self, batch: Batch, recipe: Recipe) -> None:
        cut = runs(recipe, batch.rows, batch.cols, torch.float32)
        steps = doubles(
            x for run in cut for i, row in enumerate(run, 1) for x in (*row, i == len(run))
        )
        batch.step_count, batch.steps = len(recipe.coefficients), ctypes.addressof(steps)
        threads, floats = (
            torch.get_num_threads(),
            self._native.scratch_floats(batch.rows, batch.cols),
        )
        small = min(batch.rows, batch.cols) <= _SOLO_SIDE
        fits = 4 * floats * threads <= 2 * self.batch_bytes
        alone = batch.count - batch.count % threads if small and fits else 0
        scratch = self._scratch(floats * threads if alone else floats)
        batch.scratch = scratch.data_ptr()
        self._native.orthogonalize(threads, batch, alone)
        self._count("orthogonalize", batch.count)

    def _multiply(self, operation: str, a: Tensor, b: Tensor, alpha: float, beta: float) -> Tensor:
        sizes = torch.get_num_threads(), *a.shape[1:], b.shape[2]
        terms = alpha, beta, operation == "symmetric"
        scratch = self._scratch(self._native.product(*sizes, None, None, None, *terms, None))
        out = a.new_empty(len(a), a.shape[1], b.shape[2])
        for matrices in zip(a.contiguous(), b.contiguous(), out, strict=True):
            self._native.product(
                *sizes, *map(Tensor.data_ptr, matrices), *terms, scratch.data_ptr()
            )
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


def _describe(rule: Rule) -> tuple[str, Sequence[float | Tensor], tuple[int, ...]] | None:
    """The kernel, its settings, and how many moments it takes. A subclass has its own formula."""
    if type(rule) is Adam:
        return "adam", (*rule[:-1], rule.ema_decay or 0), (2 if rule.ema_decay is None else 3,)
    if type(rule) is Sgd:
        return "sgd", rule, (0, 1)
    if type(rule) is Adagrad:
        return "adagrad", rule, (1,)
    return None


def _scale(gate: Gate) -> float:
    return 1.0 if gate.scale is None else float(gate.scale)


def _muon_rules(jobs: Sequence[MuonJob], gate: Gate) -> ctypes.Array[ctypes.c_double]:
    scale = _scale(gate)
    return doubles([value for job in jobs for value in (*job.rule, job.scale, scale)])


def _weight_only(slot: Slot) -> Slot:
    return slot._replace(grad=slot.weight, moments=(slot.weight,))


def _multiplies(a: Tensor, b: Tensor) -> bool:
    if not (tables.is_float32(a) and tables.is_float32(b) and a.ndim == b.ndim == 3):
        return False
    return len(a) == len(b) and a.shape[2] == b.shape[1] and a.numel() * b.numel() > 0
