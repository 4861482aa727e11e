"""Which tensors go to which Triton kernel. The rest go to the portable ones."""

from __future__ import annotations

import copy
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from optim_kernels.backend import Backend
from optim_kernels.newton_schulz import Recipe, normalized
from optim_kernels.operands import PLAIN_TYPES, ParamShard, StepDecision, memory_order
from optim_kernels.quantization import BLOCK
from optim_kernels.triton import elementwise, symmetric, tilings
from optim_kernels.triton.table import WARPS, Row, Table, tables
from optim_kernels.updates import Adagrad, Adam, MatrixJob, Muon, Scalar, Sgd, Update

_FLOATS = (torch.float32, torch.bfloat16, torch.float16)


class TritonBackend(Backend):
    name = "triton"

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        # These stand in for absent scalars, so that a kernel need not be built without them.
        self._one = torch.ones((), dtype=torch.float32, device=device)
        self._never = torch.zeros((), dtype=torch.bool, device=device)
        # The product's tiles are sized for the tensor cores and shared memory of Ampere and later.
        capability = torch.cuda.get_device_capability(device)
        self._has_tensor_cores = capability >= (8, 0) and torch.version.hip is None
        self.tilings = tilings.for_gpu(capability)

    def variants(self, kernel: str) -> Sequence[Backend]:
        if kernel != "symmetric":
            return [self]
        each = {tiling: copy.copy(self) for tiling in self.tilings.values()}
        for tiling, backend in each.items():
            backend.tilings = {(1, 1): tiling}
        return list(each.values())

    def norm(self, tensors: Sequence[Tensor]) -> Tensor:
        if "norm" in self.failed:
            return super().norm(tensors)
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

    def update(self, update: Update, shards: Sequence[ParamShard], decision: StepDecision) -> None:
        if not isinstance(update.fused, Adam | Sgd | Adagrad) or update.name in self.failed:
            super().update(update, shards, decision)
            return
        rows: dict[bool, list[Row]] = defaultdict(list)
        others, is_adam = [], isinstance(update.fused, Adam)
        for shard in shards:
            if self._takes(shard) and len(shard.scales) in (0, 2 * is_adam):
                row = _row(shard, shard.grad, *update.split_moments(shard))
                rows[bool(shard.scales)].append(row._replace(scales=_scales(shard)))
            else:
                others.append(shard)
        for is_coded, alike in rows.items():
            kernel, settings = _kernel_for(update.fused, update)
            self.ran[update.name, self.name] += len(alike)
            self._run(
                kernel,
                alike,
                *self._decision(decision),
                *self._rate(update.lr),
                *map(float, (*settings, *_ema(update))),
                *[is_coded] * is_adam,
            )
            _mark_changed(alike)
        super().update(update, others, decision)

    def muon_direction(
        self, jobs: Sequence[MatrixJob], outs: Sequence[Tensor | None], decision: StepDecision
    ) -> None:
        # The shard alone picks the kernel, for replicas agree on it but not on who has an `out`.
        groups: dict[tuple[float, float, bool], list[Row]] = defaultdict(list)
        staged = []
        for job, out in zip(jobs, outs, strict=True):
            shard, fused = job.shard, job.update.fused
            if "muon_direction" in self.failed or not (
                isinstance(fused, Muon) and self._takes(shard)
            ):
                super().muon_direction([job], [out], decision)
                continue
            target = out
            if out is not None and not (out.dtype == torch.float32 and _lines_up(out, shard.grad)):
                target = torch.empty_like(shard.grad, dtype=torch.float32)
                staged.append((out, target))
            row = Row(
                (shard.grad, shard.moments[0], target), shard.step, shard.noise, _scales(shard)
            )
            groups[float(fused.momentum), float(fused.nesterov), bool(shard.scales)].append(row)
        for settings, rows in groups.items():
            self.ran["muon_direction", self.name] += len(rows)
            self._run(elementwise.muon_direction, rows, *self._decision(decision), *settings)
        for out, target in staged:
            out.copy_(target)

    def muon_descend(
        self, jobs: Sequence[MatrixJob], updates: Sequence[Tensor], decision: StepDecision
    ) -> None:
        groups: dict[tuple[Scalar, ...], list[Row]] = defaultdict(list)
        for job, update in zip(jobs, updates, strict=True):
            shard, rule, scale = job
            _, average = rule.split_moments(shard)
            shard = shard._replace(moments=average, scales=())
            if "muon_descend" in self.failed or not self._takes(shard):
                super().muon_descend([job], [update], decision)
                continue
            if not _is_float_like(update, shard.weight):
                update = torch.empty_like(shard.weight, dtype=torch.float32).copy_(update)
            key = rule.lr, rule.weight_decay, rule.cautious, scale, *_ema(rule)
            groups[key].append(_row(shard, update, (), average))
        skip, _ = self._decision(decision)
        for (lr, *settings), rows in groups.items():
            self.ran["muon_descend", self.name] += len(rows)
            self._run(elementwise.muon_descend, rows, skip, *self._rate(lr), *map(float, settings))
            _mark_changed(rows)

    def orthogonalize(self, batch: Tensor, recipe: Recipe) -> Tensor:
        is_plain = batch.dtype == torch.float32 and type(batch) in PLAIN_TYPES
        if "orthogonalize" in self.failed or not is_plain:
            return super().orthogonalize(batch, recipe)
        self.ran["orthogonalize", self.name] += len(batch)
        dtype = self.ns_dtype(recipe, *batch.shape[1:])
        return self._iterate(normalized(batch, dtype, self._inverse_norms(batch)), recipe)

    def symmetric(self, a: Tensor, b: Tensor, alpha: float = 1.0, beta: float = 0.0) -> Tensor:
        suits = self._has_tensor_cores and _is_plain_float(a) and symmetric.suits(a, b, beta)
        tiling = tilings.nearest(self.tilings, *a.shape[1:]) if suits else None
        if "symmetric" in self.failed or tiling is None:
            return super().symmetric(a, b, alpha, beta)
        self.ran["symmetric", self.name] += len(a)
        with torch.cuda.device(self.device):
            return symmetric.symmetric(a, b, alpha, beta, tiling)

    def _inverse_norms(self, batch: Tensor) -> Tensor:
        # Matrices of one size in a fresh batch are all aligned or none is: one table, in order.
        (table,) = tables([Row((matrix,)) for matrix in batch.unbind()], self.device)
        squares = self._sum_squares(table).view(len(batch), 1, -1).sum(-1, keepdim=True)
        return squares.rsqrt_().clamp_max_(torch.finfo(torch.float32).max).float()

    def _takes(self, shard: ParamShard) -> bool:
        """Whether bare addresses are enough to update this shard."""
        weight, step, coded = shard.weight, shard.step, len(shard.scales)
        return (
            _is_plain_float(weight)
            and weight.device == step.device == self.device
            and step.dtype == torch.int64
            # Random bits and blocks follow the row-major order, so memory must too.
            and (weight.is_contiguous() or (not (shard.noise or coded) and _is_dense(weight)))
            and all(_is_float_like(t, weight) for t in (shard.grad, *shard.moments[coded:]))
            and all(
                _are_codes(*pair, weight) for pair in zip(shard.moments, shard.scales, strict=False)
            )
            and (shard.master is None or _lines_up(shard.master, weight))
        )

    def _decision(self, decision: StepDecision) -> tuple[Tensor, Tensor]:
        skip = self._never if decision.skip is None else decision.skip.to(self._never)
        return skip, self._one if decision.scale is None else decision.scale.to(self._one)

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


def _kernel_for(fused: Adam | Sgd | Adagrad, update: Update) -> tuple[Any, tuple[float, ...]]:
    if isinstance(fused, Sgd):
        return elementwise.sgd, fused
    if isinstance(fused, Adagrad):
        return elementwise.adagrad, fused
    logs = (math.log(beta) if beta else -math.inf for beta in (fused.beta1, fused.beta2))
    moments = 1 - fused.beta1, fused.beta2, 1 - fused.beta2
    decays = fused.l2, update.weight_decay, update.cautious
    return elementwise.adam, (*logs, *moments, fused.eps, *decays)


def _ema(update: Update) -> tuple[float, bool]:
    return 1 - (update.ema_decay or 0), update.ema_warmup


def _row(
    shard: ParamShard, grad: Tensor, moments: Sequence[Tensor], average: Sequence[Tensor]
) -> Row:
    """The operands of an update. The average has the same place whatever the rule."""
    gap = (None,) * (2 - len(moments)) if average else ()
    operands = shard.weight, shard.master, grad, *moments, *gap, *average
    return Row(operands, shard.step, shard.noise)


def _scales(shard: ParamShard) -> list[Tensor]:
    return [each for each in shard.scales if each is not None]


def _are_codes(codes: Tensor, scales: Tensor | None, dense: Tensor) -> bool:
    if scales is None or (codes.dtype, scales.dtype) != (torch.int8, torch.bfloat16):
        return False
    start = scales.ndim - 1
    shape = (*dense.shape[:start], -(-math.prod(dense.shape[start:]) // BLOCK))
    is_array = (scales.shape, scales.device) == (shape, dense.device) and scales.is_contiguous()
    return (
        PLAIN_TYPES.issuperset(map(type, (codes, scales))) and is_array and _lines_up(codes, dense)
    )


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
