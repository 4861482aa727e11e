"""Launches the norm and the elementwise rules. What no kernel takes goes to the portable ones."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from optim_kernels.backends.portable.backend import Backend
from optim_kernels.backends.triton import elementwise, lamb
from optim_kernels.backends.triton.rows import Located, Table, tables
from optim_kernels.backends.triton.table import WARPS
from optim_kernels.ops.addresses import Addresses
from optim_kernels.ops.columns import FLOATS, Column, is_plain, read
from optim_kernels.ops.lists import pick, without
from optim_kernels.ops.operands import ParamShard, StepDecision, memory_order
from optim_kernels.ops.shards import Shards
from optim_kernels.ops.updates import Adagrad, Adam, Lamb, Lion, Scalar, Sgd, Update

# With no fused multiply-adds to choose, a kernel's two builds give the same bits.
_OPTIONS = {"enable_fp_fusion": False, "num_warps": WARPS}


class ElementwiseBackend(Backend):
    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        # These stand in for absent scalars, so that a kernel need not be built without them.
        self._one = torch.ones((), dtype=torch.float32, device=device)
        self._never = torch.zeros((), dtype=torch.bool, device=device)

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
        kernel, settings, coded_moments = _kernel_for(update)
        located = Located.of(shards, self.device)
        kinds, left = located.by_coding(coded_moments)
        arguments = (
            *self._decision(decision),
            *self._rate(update.lr),
            *floats(*settings, *ema_settings(update)),
        )
        for is_coded, indices in kinds.items():
            self.ran[update.name, self.name] += len(indices)
            operands = operands_of(located.at, update)
            for table in tables(operands, indices, self.device, located.at, is_coded):
                self._launch(kernel, table, *arguments, *[is_coded] * bool(coded_moments))
        increment_version(shards.weights)  # For autograd, which may have saved them.
        super().update(update, shards.select(left), decision)

    def lamb_measure(
        self, update: Update, shards: Sequence[ParamShard], decision: StepDecision
    ) -> Tensor:
        rule, shards = update.fused, Shards.of(shards)
        assert isinstance(rule, Lamb)
        own, left = self._lamb_tables("lamb_measure", update, shards)
        squares = torch.zeros(len(shards), 2, dtype=torch.float64, device=self.device)
        settings = floats(*_lamb(rule), 1 - rule.beta1, rule.beta2, 1 - rule.beta2)
        for table in own:
            sums = squares.new_zeros(table.programs, 2)
            self._launch(lamb.lamb_measure, table, *self._decision(decision), sums, *settings)
            with torch.cuda.device(self.device):
                lamb.lamb_totals[(table.rows,)](table.cells, sums, squares, **_OPTIONS)
        for index in left:
            squares[index] = super().lamb_measure(update, [shards[index]], decision)[0]
        return squares

    def lamb_descend(
        self, update: Update, shards: Sequence[ParamShard], trusts: Tensor, decision: StepDecision
    ) -> None:
        rule, shards = update.fused, Shards.of(shards)
        assert isinstance(rule, Lamb)
        own, left = self._lamb_tables("lamb_descend", update, shards)
        (skip, _), settings = self._decision(decision), floats(*_lamb(rule), *ema_settings(update))
        for table in own:
            rates = *self._rate(update.lr), trusts.float().contiguous()
            self._launch(lamb.lamb_descend, table, skip, *rates, *settings)
        increment_version(shards.weights)
        for index in left:
            super().lamb_descend(update, [shards[index]], trusts[index : index + 1], decision)

    def _lamb_tables(
        self, operation: str, update: Update, shards: Shards
    ) -> tuple[Iterable[Table], Sequence[int]]:
        if "lamb" in self.failed:
            return (), range(len(shards))
        located = Located.of(shards, self.device)
        kinds, left = located.by_coding(None)
        if taken := kinds.get(False, ()):
            self.ran[operation, self.name] += len(taken)
        return tables(operands_of(located.at, update), taken, self.device, located.at), left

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

    def _launch(self, kernel: Any, table: Table, *arguments: object) -> None:
        with torch.cuda.device(self.device):
            kernel[(table.programs,)](
                table.cells, table.rows, *arguments, table.aligned, **_OPTIONS
            )


def _kernel_for(update: Update) -> tuple[Any, Sequence[float], int | None]:
    """The kernel, its own settings, and how many moments its build for codes takes."""
    fused, decay = update.fused, (update.weight_decay, update.cautious)
    if isinstance(fused, Adam):
        logs, moments = map(_log, fused[:2]), (1 - fused.beta1, fused.beta2, 1 - fused.beta2)
        return elementwise.adam, (*logs, *moments, fused.eps, fused.l2, *decay), 2
    if isinstance(fused, Lion):
        return elementwise.lion, (1 - fused.beta1, 1 - fused.beta2, *decay), 1
    assert fused is not None
    return elementwise.sgd if isinstance(fused, Sgd) else elementwise.adagrad, fused, None


def _lamb(rule: Lamb) -> Sequence[float]:
    """The settings that both passes take. With a β of 0 the bias correction divides by 1."""
    logs = (_log(beta * rule.bias_correction) for beta in (rule.beta1, rule.beta2))
    return *logs, rule.eps, rule.weight_decay


def _log(beta: float) -> float:
    return math.log(beta) if beta else -math.inf


def ema_settings(update: Update) -> tuple[float, bool]:
    return 1 - (update.ema_decay or 0), update.ema_warmup


def floats(*settings: float) -> list[float]:
    """Triton would build anew for an int or a bool."""
    return list(map(float, settings))


def operands_of(at: Addresses, update: Update) -> list[Column | None]:
    """Those of an update. The average has the same place whatever the rule."""
    own = len(at.moments) - update.averages
    gap = [None] * (2 - own)
    return [at.weights, at.masters, at.grads, *at.moments[:own], *gap, *at.moments[own:]]
