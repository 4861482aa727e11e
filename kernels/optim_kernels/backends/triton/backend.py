"""Launches the Triton kernels. Tensors that they cannot take go to the portable kernels."""

from __future__ import annotations

import copy
import math
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from optim_kernels.backends.addresses import Addresses
from optim_kernels.backends.metadata import read
from optim_kernels.backends.normuon import OutputVariances
from optim_kernels.backends.portable.backend import Backend
from optim_kernels.backends.triton import adafactor, elementwise, normuon, symmetric, tilings
from optim_kernels.backends.triton.rows import Located, Table, tables, upload
from optim_kernels.backends.triton.table import WARPS
from optim_kernels.newton_schulz.iteration import NewtonSchulz, direction_dtype
from optim_kernels.newton_schulz.products import normalized
from optim_kernels.ops.columns import ABSENT, FLOAT32, FLOATS, Column, repeated
from optim_kernels.ops.lists import partition, pick, without
from optim_kernels.ops.operands import ParamShard, StepDecision, is_plain, memory_order
from optim_kernels.ops.shards import MatrixJobs, Shards
from optim_kernels.ops.updates import (
    Adafactor,
    Adagrad,
    Adam,
    Lamb,
    Lion,
    MatrixJob,
    Muon,
    Scalar,
    Sgd,
    Update,
)

# Without automatic FMA contraction, a kernel's aligned and unaligned variants round alike.
_OPTIONS = {"enable_fp_fusion": False, "num_warps": WARPS}


class TritonBackend(Backend):
    name = "triton"

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        # These replace scalars that are None, so that a kernel needs no variant without them.
        self._one = torch.ones((), dtype=torch.float32, device=device)
        self._never = torch.zeros((), dtype=torch.bool, device=device)
        self.muon_batch_bytes *= 2  # `muon` frees the float32 batch before it multiplies.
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
        if odd := (column := read(tensors, self.device)).outside(FLOATS):
            tensors = list(tensors)
            for index in filter(lambda i: is_plain(tensors[i]), odd):  # Dense in another order?
                tensors[index] = tensors[index].permute(memory_order(tensors[index]))
            odd = (column := read(tensors, self.device)).outside(FLOATS)
        squares = [super().norm(pick(tensors, odd)).square().view(1)] if odd else []
        if taken := without(range(len(tensors)), odd):
            self.ran["norm", self.name] += len(taken)
            squares += map(self._sum_squares, tables([column], taken, self.device))
        return torch.cat(squares).sum().sqrt()

    def update(self, update: Update, shards: Sequence[ParamShard], decision: StepDecision) -> None:
        fused, shards = update.fused, Shards.of(shards)
        is_covered = isinstance(fused, Adam | Lion | Sgd | Adagrad)
        if not (is_covered and shards) or update.name in self.failed:
            super().update(update, shards, decision)
            return
        kernel, settings, int8_moments = _kernel_for(update)
        located = Located.of(shards, self.device)
        kinds, left = located.by_quantization(int8_moments)
        arguments = (
            *self._decision(decision),
            *self._learning_rate(update.lr),
            *_floats(*settings, *_ema_settings(update)),
        )
        for is_int8, indices in kinds.items():
            self.ran[update.name, self.name] += len(indices)
            operands = _operands_of(located.at, update)
            for table in tables(operands, indices, self.device, located.at, is_int8):
                self._launch(kernel, table, *arguments, *[is_int8] * bool(int8_moments))
        increment_version(shards.weights)  # For autograd, which may have saved them.
        super().update(update, shards.select(left), decision)

    def advance_factors(
        self, update: Update, shards: Sequence[ParamShard], decision: StepDecision
    ) -> None:
        rule, shards = update.fused, Shards.of(shards)
        assert isinstance(rule, Adafactor)
        at, own, left = self._two_pass_tables("factors", update, shards.gradients_alone())
        factors, (skip, scale) = adafactor.factor_table(at, self.device), self._decision(decision)
        parts = torch.empty(factors.parts, dtype=torch.float32, device=self.device)
        arguments = skip, factors.cells, parts, float(rule.beta2_decay)
        for table in (each._replace(aligned=False) for each in own):  # One variant serves both.
            self._launch(adafactor.sum_factors, table, *arguments, scale)
            self._launch(adafactor.join_factors, table, *arguments)
        if left:
            super().advance_factors(update, shards.select(left), decision)

    def measure(
        self, update: Update, shards: Sequence[ParamShard], decision: StepDecision
    ) -> Tensor:
        rule, shards = update.fused, Shards.of(shards)
        at, own, left = self._two_pass_tables("measure", update, shards)
        squares = torch.zeros(len(shards), 2, dtype=torch.float64, device=self.device)
        if isinstance(rule, Lamb):
            kernel, moments = elementwise.lamb_measure, (1 - rule.beta1, rule.beta2, 1 - rule.beta2)
            settings: Sequence[object] = _floats(*_lamb(rule), *moments)
        else:
            assert isinstance(rule, Adafactor)
            kernel, factors = adafactor.adafactor_measure, adafactor.factor_table(at, self.device)
            settings = factors.cells, *_floats(rule.beta2_decay, *rule.floors(torch.float32))
        for table in own:
            sums = squares.new_zeros(table.programs, 2)
            self._launch(kernel, table, *self._decision(decision), sums, *settings)
            with torch.cuda.device(self.device):
                elementwise.totals[(table.rows,)](table.cells, sums, squares, **_OPTIONS)
        for index in left:
            squares[index] = super().measure(update, [shards[index]], decision)[0]
        return squares

    def descend(
        self, update: Update, shards: Sequence[ParamShard], trusts: Tensor, decision: StepDecision
    ) -> None:
        rule, shards = update.fused, Shards.of(shards)
        at, own, left = self._two_pass_tables("descend", update, shards)
        skip, scale = self._decision(decision)
        if isinstance(rule, Lamb):
            kernel = elementwise.lamb_descend
            settings: Sequence[object] = _floats(*_lamb(rule))
        else:
            assert isinstance(rule, Adafactor)
            kernel, factors = adafactor.adafactor_descend, adafactor.factor_table(at, self.device)
            switches = rule.relative_step, update.weight_decay, update.cautious
            settings = scale, factors.cells, *_floats(*rule.floors(torch.float32), *switches)
        sizes = *self._learning_rate(update.lr), trusts.float().contiguous()
        for table in own:
            self._launch(kernel, table, skip, *sizes, *settings, *_floats(*_ema_settings(update)))
        increment_version(shards.weights)
        for index in left:
            super().descend(update, [shards[index]], trusts[index : index + 1], decision)

    def _two_pass_tables(
        self, stage: str, update: Update, shards: Shards
    ) -> tuple[Addresses, Iterable[Table], Sequence[int]]:
        """The addresses, the tables to launch on, and the indices of the shards left over."""
        located = Located.of(shards, self.device)
        at, (kinds, left) = located.at, located.by_quantization(None)
        if update.name in self.failed:
            return at, (), range(len(shards))
        if taken := kinds.get(False, ()):
            self.ran[f"{update.name}_{stage}", self.name] += len(taken)
        return at, tables(_operands_of(at, update), taken, self.device, at), left

    def muon(
        self,
        jobs: Sequence[MatrixJob],
        rows: int,
        cols: int,
        ns: NewtonSchulz,
        decision: StepDecision,
        variances: OutputVariances | None = None,
    ) -> None:
        if "orthogonalize" in self.failed or direction_dtype(ns) != torch.float32:
            super().muon(jobs, rows, cols, ns, decision, variances)
            return
        jobs = MatrixJobs.of(jobs)
        unit = self._normalized(self._directions(jobs, rows, cols, torch.float32, decision), ns)
        updates = self._iterate(unit, ns)
        del unit
        if variances:
            updates = self.normalize_outputs(updates, variances, decision)
        self.muon_descend(jobs, jobs.shards.views_of(updates), decision)

    def muon_direction(
        self, jobs: Sequence[MatrixJob], outs: Sequence[Tensor | None], decision: StepDecision
    ) -> None:
        jobs = MatrixJobs.of(jobs)
        for fused, chosen in partition(jobs.keys(lambda update: update.fused)).items():
            some, own = jobs.select(chosen), pick(outs, chosen)
            left: Sequence[int] = range(len(some))
            if isinstance(fused, Muon) and "muon_direction" not in self.failed:
                left = self._direct(some.shards, own, fused, decision)
            if left:
                super().muon_direction(some.select(left), pick(own, left), decision)

    def _direct(
        self, shards: Shards, outs: Sequence[Tensor | None], muon: Muon, decision: StepDecision
    ) -> Sequence[int]:
        """Launches `muon_direction`, and returns the indices of the shards that it cannot take.

        `outs` must not affect that choice: replicas have to round alike, and their `outs` differ.
        """
        located = Located.of(replace(shards, moments=shards.moments[:1]), self.device)
        (kinds, left), at = located.by_quantization(1), located.at
        outs, column, staged = self._lined_up(located, outs, left, {ABSENT, FLOAT32})
        operands = at.grads, *at.moments, column
        for is_int8, indices in kinds.items():
            self.ran["muon_direction", self.name] += len(indices)
            arguments = *self._decision(decision), *_floats(*muon), is_int8
            for table in tables(operands, indices, self.device, at, is_int8):
                self._launch(elementwise.muon_direction, table, *arguments)
        for index, stand_in in staged.items():
            outs[index].copy_(stand_in)
        return left

    def muon_descend(
        self, jobs: Sequence[MatrixJob], updates: Sequence[Tensor], decision: StepDecision
    ) -> None:
        jobs = MatrixJobs.of(jobs)
        keys = jobs.keys(lambda u: (u.lr, u.weight_decay, u.cautious, u.ema_decay, u.ema_warmup))
        for chosen in partition(list(zip(keys, jobs.scales, strict=True))).values():
            some, own = jobs.select(chosen), pick(updates, chosen)
            left: Sequence[int] = range(len(some))
            if "muon_descend" not in self.failed:
                left = self._descend(some, own, decision)
            if left:
                super().muon_descend(some.select(left), pick(own, left), decision)

    def _descend(
        self, jobs: MatrixJobs, updates: Sequence[Tensor], decision: StepDecision
    ) -> Sequence[int]:
        """Launches `muon_descend` for jobs of equal settings. Returns the indices left over."""
        rule, shards = jobs.updates[0], jobs.shards
        bare = replace(shards, grads=shards.weights, moments=shards.averages(rule), scales=())
        at = (located := Located.of(bare, self.device)).at
        given, column, staged = self._lined_up(located, updates, at.left, FLOATS)
        for index, stand_in in staged.items():
            stand_in.copy_(given[index])
        if taken := without(range(len(jobs)), at.left):
            self.ran["muon_descend", self.name] += len(taken)
        settings = _floats(rule.weight_decay, rule.cautious, jobs.scales[0], *_ema_settings(rule))
        arguments = self._decision(decision)[0], *self._learning_rate(rule.lr), *settings
        for table in tables(_operands_of(at._replace(grads=column), rule), taken, self.device, at):
            self._launch(elementwise.muon_descend, table, *arguments)
        increment_version(shards.weights)
        return at.left

    def _lined_up(
        self,
        located: Located,
        tensors: Sequence[Tensor | None],
        left: Sequence[int],
        formats: Iterable[int],
    ) -> tuple[list[Any], Column, dict[int, Tensor]]:
        """Prepares one extra operand for each shard.

        Returns the tensors permuted like their shards, their `Column`, and by index a float32
        stand-in for each tensor that a kernel cannot take. The column has the stand-ins' addresses.
        """
        views = located.alike(tensors)
        column = read(views, self.device)
        staged = {
            index: torch.empty_like(located.shards.weights[index], dtype=torch.float32)
            for index in without(column.misfits(located.at.weights, set(formats)), left)
        }
        if staged:
            column = read([staged.get(i, view) for i, view in enumerate(views)], self.device)
        return views, column, staged

    def orthogonalize(self, batch: Tensor, ns: NewtonSchulz) -> Tensor:
        if "orthogonalize" in self.failed or read([batch], self.device).found != {FLOAT32}:
            return super().orthogonalize(batch, ns)
        return self._iterate(self._normalized(batch, ns), ns)

    def normalize_outputs(
        self, batch: Tensor, variances: OutputVariances, decision: StepDecision
    ) -> Tensor:
        if "normalize_outputs" in self.failed or read([batch], self.device).outside(FLOATS):
            return super().normalize_outputs(batch, variances, decision)
        self.ran["normalize_outputs", self.name] += len(batch)
        settings = variances.beta2, variances.inputs_first, self._decision(decision)[0]
        with (
            torch.cuda.device(self.device),
            variances.addresses(batch.shape, self.device, decision) as addresses,
        ):
            return normuon.normalize_outputs(batch, upload(addresses, self.device), *settings)

    def _normalized(self, batch: Tensor, ns: NewtonSchulz) -> Tensor:
        self.ran["orthogonalize", self.name] += len(batch)
        return normalized(batch, self.ns_dtype(ns, *batch.shape[1:]), self._inverse_norms(batch))

    def symmetric(self, a: Tensor, b: Tensor, alpha: float = 1.0, beta: float = 0.0) -> Tensor:
        suits = self._has_tensor_cores and is_plain(a) and symmetric.suits(a, b, beta)
        tiling = tilings.nearest(self.tilings, *a.shape[1:]) if suits else None
        if "symmetric" in self.failed or tiling is None:
            return super().symmetric(a, b, alpha, beta)
        self.ran["symmetric", self.name] += len(a)
        with torch.cuda.device(self.device):
            return symmetric.symmetric(a, b, alpha, beta, tiling)

    def _inverse_norms(self, batch: Tensor) -> Tensor:
        # Matrices of one size in a fresh batch are all aligned or none is: one table, in order.
        count, size, start = len(batch), batch[0].numel(), batch.data_ptr()
        addresses = array("q", range(start, start + batch.nbytes, size * batch.itemsize))
        sizes, formats, shapes = (repeated(value, count) for value in (size, FLOAT32, 0))
        matrices = Column(addresses, sizes, formats, shapes, frozenset({FLOAT32}))
        (table,) = tables([matrices], range(count), self.device)
        squares = self._sum_squares(table).view(len(batch), 1, -1).sum(-1, keepdim=True)
        return squares.rsqrt_().clamp_max_(torch.finfo(torch.float32).max).float()

    def _decision(self, decision: StepDecision) -> tuple[Tensor, Tensor]:
        skip = self._never if decision.skip is None else decision.skip.to(self._never)
        return skip, self._one if decision.scale is None else decision.scale.to(self._one)

    def _learning_rate(self, lr: Scalar) -> tuple[float, Tensor]:
        if isinstance(lr, Tensor) and lr.device == self.device:
            return 1.0, lr.float()
        return float(lr), self._one

    def _sum_squares(self, table: Table) -> Tensor:
        sums = torch.empty(table.programs, dtype=torch.float64, device=self.device)
        self._launch(elementwise.sum_squares, table, sums)
        return sums

    def _launch(self, kernel: Any, table: Table, *arguments: object) -> None:
        with torch.cuda.device(self.device):
            kernel[(table.programs,)](
                table.cells, table.rows, *arguments, table.aligned, **_OPTIONS
            )


def _kernel_for(update: Update) -> tuple[Any, Sequence[float], int | None]:
    """The kernel, its settings, and how many quantized moments it takes, if it takes any."""
    fused, decay = update.fused, (update.weight_decay, update.cautious)
    if isinstance(fused, Adam):
        logs, moments = map(_log, fused[:2]), (1 - fused.beta1, fused.beta2, 1 - fused.beta2)
        return elementwise.adam, (*logs, *moments, fused.eps, fused.l2, *decay), 2
    if isinstance(fused, Lion):
        return elementwise.lion, (1 - fused.beta1, 1 - fused.beta2, *decay), 1
    assert isinstance(fused, Sgd | Adagrad)
    return elementwise.sgd if isinstance(fused, Sgd) else elementwise.adagrad, fused, None


def _lamb(rule: Lamb) -> Sequence[float]:
    """The settings that both passes take. With a β of 0 the bias correction divides by 1."""
    logs = (_log(beta * rule.bias_correction) for beta in (rule.beta1, rule.beta2))
    return *logs, rule.eps, rule.weight_decay


def _log(beta: float) -> float:
    return math.log(beta) if beta else -math.inf


def _ema_settings(update: Update) -> tuple[float, bool]:
    return 1 - (update.ema_decay or 0), update.ema_warmup


def _floats(*settings: float) -> list[float]:
    """Triton would compile another variant of the kernel for an int or a bool."""
    return list(map(float, settings))


def _operands_of(at: Addresses, update: Update) -> list[Column | None]:
    """An update's operands, in the order that `elementwise` documents."""
    return [at.weights, at.masters, at.grads, *at.moment_slots(update.averages)]
