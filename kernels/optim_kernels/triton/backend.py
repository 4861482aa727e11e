"""Which tensors go to which Triton kernel. The rest go to the portable ones."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from optim_kernels.backend import Backend
from optim_kernels.newton_schulz import Recipe
from optim_kernels.operands import PLAIN_TYPES, Gate, Slot, memory_order
from optim_kernels.rules import Adagrad, Adam, Muon, MuonJob, Rule, Scalar, Sgd
from optim_kernels.triton import elementwise, symmetric
from optim_kernels.triton.table import WARPS, Row, Table, tables

_FLOATS = (torch.float32, torch.bfloat16, torch.float16)


class TritonBackend(Backend):
    name = "triton"

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        # These stand in for absent scalars, so that a kernel need not be built without them.
        self._one = torch.ones((), dtype=torch.float32, device=device)
        self._never = torch.zeros((), dtype=torch.bool, device=device)
        # The product's tiles are sized for the tensor cores and shared memory of Ampere and later.
        ampere = torch.cuda.get_device_capability(device) >= (8, 0)
        self._has_tensor_cores = ampere and torch.version.hip is None

    def norm(self, tensors: Sequence[Tensor]) -> Tensor:
        rows, others = [], []
        for tensor in tensors:
            if _is_plain_float(tensor) and tensor.device == self.device and _is_dense(tensor):
                rows.append(Row((tensor,)))
            else:
                others.append(tensor)
        squares = [super().norm(others).square().view(1)] if others else []
        if rows:
            self.ran["norm", self.name] += len(rows)
            squares += map(self._sum_squares, tables(rows, self.device))
        return torch.cat(squares).sum().sqrt()

    def update(self, rule: Rule, slots: Sequence[Slot], gate: Gate) -> None:
        if not isinstance(rule, Adam | Sgd | Adagrad):
            super().update(rule, slots, gate)
            return
        rows, others = [], []
        for slot in slots:
            if self._takes(slot):
                operands = slot.weight, slot.master, slot.grad, *slot.moments
                rows.append(Row(operands, slot.step, slot.noise))
            else:
                others.append(slot)
        if rows:
            kernel, settings = _kernel_for(rule)
            self.ran[type(rule).__name__.lower(), self.name] += len(rows)
            self._run(kernel, rows, *self._gate(gate), *self._rate(rule.lr), *map(float, settings))
            _mark_changed(rows)
        super().update(rule, others, gate)

    def muon_direction(
        self, jobs: Sequence[MuonJob], outs: Sequence[Tensor | None], gate: Gate
    ) -> None:
        # The slot alone picks the kernel, for replicas agree on it but not on who has an `out`.
        groups: dict[tuple[float, float], list[Row]] = defaultdict(list)
        staged = []
        for job, out in zip(jobs, outs, strict=True):
            slot = job.slot
            if not self._takes(slot):
                super().muon_direction([job], [out], gate)
                continue
            target = out
            if out is not None and not (out.dtype == torch.float32 and _lines_up(out, slot.grad)):
                target = torch.empty_like(slot.grad, dtype=torch.float32)
                staged.append((out, target))
            row = Row((slot.grad, slot.moments[0], target), slot.step, slot.noise)
            groups[float(job.rule.momentum), float(job.rule.nesterov)].append(row)
        for settings, rows in groups.items():
            self.ran["muon_direction", self.name] += len(rows)
            self._run(elementwise.muon_direction, rows, *self._gate(gate), *settings)
        for out, target in staged:
            out.copy_(target)

    def muon_descend(self, jobs: Sequence[MuonJob], updates: Sequence[Tensor], gate: Gate) -> None:
        groups: dict[tuple[Muon, float], list[Row]] = defaultdict(list)
        for job, update in zip(jobs, updates, strict=True):
            slot = job.slot
            if not self._takes(slot):
                super().muon_descend([job], [update], gate)
                continue
            if not _is_float_like(update, slot.weight):
                update = torch.empty_like(slot.weight, dtype=torch.float32).copy_(update)
            row = Row((slot.weight, slot.master, update), slot.step, slot.noise)
            groups[job.rule, job.scale].append(row)
        skip, _ = self._gate(gate)
        for (rule, scale), rows in groups.items():
            self.ran["muon_descend", self.name] += len(rows)
            settings = *self._rate(rule.lr), float(rule.weight_decay), float(scale)
            self._run(elementwise.muon_descend, rows, skip, *settings)
            _mark_changed(rows)

    def orthogonalize(self, batch: Tensor, recipe: Recipe) -> Tensor:
        if batch.dtype != torch.float32 or type(batch) not in PLAIN_TYPES:
            return super().orthogonalize(batch, recipe)
        self.ran["orthogonalize", self.name] += len(batch)
        dtype = self.ns_dtype(recipe, *batch.shape[1:])
        unit = batch if dtype == batch.dtype else torch.empty_like(batch, dtype=dtype)
        return self._iterate(torch.mul(batch, self._inverse_norms(batch), out=unit), recipe)

    def symmetric(self, a: Tensor, b: Tensor, alpha: float = 1.0, beta: float = 0.0) -> Tensor:
        if not (self._has_tensor_cores and _is_plain_float(a) and symmetric.suits(a, b, beta)):
            return super().symmetric(a, b, alpha, beta)
        self.ran["symmetric", self.name] += len(a)
        with torch.cuda.device(self.device):
            return symmetric.symmetric(a, b, alpha, beta)

    def _inverse_norms(self, batch: Tensor) -> Tensor:
        # Matrices of one size in a fresh batch are all aligned or none is: one table, in order.
        (table,) = tables([Row((matrix,)) for matrix in batch.unbind()], self.device)
        squares = self._sum_squares(table).view(len(batch), 1, -1).sum(-1, keepdim=True)
        return squares.rsqrt_().clamp_max_(torch.finfo(torch.float32).max).float()

    def _takes(self, slot: Slot) -> bool:
        """Whether bare addresses are enough to update this slot."""
        weight, step = slot.weight, slot.step
        return (
            _is_plain_float(weight)
            and weight.device == step.device == self.device
            and step.dtype == torch.int64
            # Random bits follow the row-major order, so memory must too.
            and (weight.is_contiguous() or (slot.noise is None and _is_dense(weight)))
            and all(_is_float_like(t, weight) for t in (slot.grad, *slot.moments))
            and (slot.master is None or _lines_up(slot.master, weight))
        )

    def _gate(self, gate: Gate) -> tuple[Tensor, Tensor]:
        skip = self._never if gate.skip is None else gate.skip.to(self._never)
        return skip, self._one if gate.scale is None else gate.scale.to(self._one)

    def _rate(self, lr: Scalar) -> tuple[float, Tensor]:
        if isinstance(lr, Tensor) and lr.device == self.device:
            return 1.0, lr.float()
        return float(lr), self._one

    def _sum_squares(self, table: Table) -> Tensor:
        sums = torch.empty(table.programs, dtype=torch.float64, device=self.device)
        self._launch(elementwise.sum_squares, table, sums)
        return sums

    def _run(self, kernel: Any, rows: Sequence[Row], *arguments: Scalar) -> None:
        for table in tables(rows, self.device):
            self._launch(kernel, table, *arguments)

    def _launch(self, kernel: Any, table: Table, *arguments: Scalar) -> None:
        # With no fused multiply-adds to choose, a kernel's two builds give the same bits.
        options = {"enable_fp_fusion": False, "num_warps": WARPS}
        with torch.cuda.device(self.device):
            kernel[(table.programs,)](table.cells, table.rows, *arguments, table.aligned, **options)


def _kernel_for(rule: Adam | Sgd | Adagrad) -> tuple[Any, tuple[float, ...]]:
    if isinstance(rule, Sgd):
        return elementwise.sgd, (rule.momentum, rule.nesterov, rule.weight_decay)
    if isinstance(rule, Adagrad):
        return elementwise.adagrad, (rule.eps, rule.weight_decay)
    logs = (math.log(beta) if beta else -math.inf for beta in (rule.beta1, rule.beta2))
    moments = 1 - rule.beta1, rule.beta2, 1 - rule.beta2
    decays = (0, rule.weight_decay) if rule.decoupled else (rule.weight_decay, 0)
    return elementwise.adam, (*logs, *moments, rule.eps, *decays, 1 - (rule.ema_decay or 0))


def _is_plain_float(tensor: Tensor) -> bool:
    return type(tensor) in PLAIN_TYPES and tensor.dtype in _FLOATS


def _is_float_like(tensor: Tensor, dense: Tensor) -> bool:
    return _is_plain_float(tensor) and _lines_up(tensor, dense)


def _is_dense(tensor: Tensor) -> bool:
    """Whether the elements fill a stretch of memory, in whatever order."""
    if tensor.is_contiguous():
        return True
    return tensor.permute(memory_order(tensor)).is_contiguous()


def _lines_up(tensor: Tensor, dense: Tensor) -> bool:
    """Whether the i-th element in memory is the same element of both."""
    if tensor.shape != dense.shape or tensor.device != dense.device:
        return False
    return tensor.stride() == dense.stride() or (tensor.is_contiguous() and dense.is_contiguous())


def _mark_changed(rows: Sequence[Row]) -> None:
    """Let autograd notice a backward pass through weights that have since been updated."""
    torch.autograd.graph.increment_version([row.operands[0] for row in rows])  # type: ignore[misc]
