"""The Triton back end: Muon's passes and products, on top of the elementwise rules."""

from __future__ import annotations

import copy
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from optim_kernels.backends.portable.backend import Backend, direction_dtype
from optim_kernels.backends.triton import elementwise, symmetric, tilings
from optim_kernels.backends.triton.launching import (
    ElementwiseBackend,
    ema_settings,
    floats,
    operands_of,
)
from optim_kernels.backends.triton.rows import Located, tables
from optim_kernels.newton_schulz.iteration import Recipe, normalized
from optim_kernels.ops.columns import ABSENT, FLOAT32, FLOATS, Column, is_plain, read, repeated
from optim_kernels.ops.lists import partition, pick, without
from optim_kernels.ops.operands import StepDecision
from optim_kernels.ops.shards import MatrixJobs, Shards
from optim_kernels.ops.updates import MatrixJob, Muon


class TritonBackend(ElementwiseBackend):
    name = "triton"

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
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

    def muon(
        self,
        jobs: Sequence[MatrixJob],
        rows: int,
        cols: int,
        recipe: Recipe,
        decision: StepDecision,
    ) -> None:
        if "orthogonalize" in self.failed or direction_dtype(recipe) != torch.float32:
            super().muon(jobs, rows, cols, recipe, decision)
            return
        jobs = MatrixJobs.of(jobs)
        unit = self._normalized(self._directions(jobs, rows, cols, torch.float32, decision), recipe)
        self.muon_descend(jobs, jobs.shards.views_of(self._iterate(unit, recipe)), decision)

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
        """The shard alone picks the kernel: replicas agree on it, but not on who has an `out`."""
        located = Located.of(replace(shards, moments=shards.moments[:1]), self.device)
        (kinds, left), at = located.by_coding(1), located.at
        outs, column, staged = self._lined_up(located, outs, left, {ABSENT, FLOAT32})
        operands = at.grads, *at.moments, column
        for is_coded, indices in kinds.items():
            self.ran["muon_direction", self.name] += len(indices)
            arguments = *self._decision(decision), *floats(*muon), is_coded
            for table in tables(operands, indices, self.device, at, is_coded):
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
        """These jobs have the same settings. The descent reads neither gradient nor momentum."""
        rule, shards = jobs.updates[0], jobs.shards
        bare = replace(shards, grads=shards.weights, moments=shards.averages(rule), scales=())
        at = (located := Located.of(bare, self.device)).at
        given, column, staged = self._lined_up(located, updates, at.left, FLOATS)
        for index, stand_in in staged.items():
            stand_in.copy_(given[index])
        if taken := without(range(len(jobs)), at.left):
            self.ran["muon_descend", self.name] += len(taken)
        settings = floats(rule.weight_decay, rule.cautious, jobs.scales[0], *ema_settings(rule))
        arguments = self._decision(decision)[0], *self._rate(rule.lr), *settings
        for table in tables(operands_of(at._replace(grads=column), rule), taken, self.device, at):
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
        """The tensors in the shards' order, their column, and stand-ins for those unfit for it."""
        views = located.alike(tensors)
        column = read(views, self.device)
        staged = {
            index: torch.empty_like(located.shards.weights[index], dtype=torch.float32)
            for index in without(column.misfits(located.at.weights, set(formats)), left)
        }
        if staged:
            column = read([staged.get(i, view) for i, view in enumerate(views)], self.device)
        return views, column, staged

    def orthogonalize(self, batch: Tensor, recipe: Recipe) -> Tensor:
        if "orthogonalize" in self.failed or read([batch], self.device).found != {FLOAT32}:
            return super().orthogonalize(batch, recipe)
        return self._iterate(self._normalized(batch, recipe), recipe)

    def _normalized(self, batch: Tensor, recipe: Recipe) -> Tensor:
        self.ran["orthogonalize", self.name] += len(batch)
        return normalized(
            batch, self.ns_dtype(recipe, *batch.shape[1:]), self._inverse_norms(batch)
        )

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
        facts = (repeated(value, count) for value in (size, FLOAT32, 0))
        matrices = Column(addresses, *facts, frozenset({FLOAT32}))  # type: ignore[call-arg, arg-type]
        (table,) = tables([matrices], range(count), self.device)
        squares = self._sum_squares(table).view(len(batch), 1, -1).sum(-1, keepdim=True)
        return squares.rsqrt_().clamp_max_(torch.finfo(torch.float32).max).float()
