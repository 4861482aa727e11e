"""Muon's and NorMuon's C kernels: the whole step, and each of its passes alone."""

from __future__ import annotations

import ctypes
from array import array
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from optim_kernels.backends.addresses import interleaved
from optim_kernels.backends.cpu import tables
from optim_kernels.backends.cpu.batches import Batch, BatchRunner
from optim_kernels.backends.cpu.launcher import (
    Launcher,
    Written,
    average_settings,
    grad_scale,
    moments_and_scales,
)
from optim_kernels.backends.cpu.tables import doubles
from optim_kernels.backends.normuon import OutputVariances
from optim_kernels.newton_schulz.iteration import NewtonSchulz
from optim_kernels.ops.columns import repeated
from optim_kernels.ops.lists import pick, where_none, without
from optim_kernels.ops.operands import ParamShard, StepDecision
from optim_kernels.ops.shards import MatrixJobs, Shards
from optim_kernels.ops.updates import Muon, Update

_MUON_FIELDS, _MUON_SCALE = 9, 5  # The length of `Muon` in csrc/updates.h, and its scale's index.
_CPU = torch.device("cpu")


class MuonKernels:
    """A method that takes jobs returns the indices of those that it leaves to the portable kernels.

    `dtype` is that of Newton-Schulz's products, and `budget` is its scratch memory in bytes.
    """

    def __init__(self, launcher: Launcher) -> None:
        self._launcher, self._runner = launcher, BatchRunner(launcher.native)

    def step(
        self,
        jobs: MatrixJobs,
        rows: int,
        cols: int,
        ns: NewtonSchulz,
        dtype: torch.dtype,
        decision: StepDecision,
        variances: OutputVariances | None,
        budget: int,
    ) -> Sequence[int]:
        # The fused kernel reads tiles, which would cut through quantization blocks.
        fuses = _is_plain_muon(jobs) and not jobs.shards.scales
        table = tables.shard_table(jobs.shards, jobs.updates[0].averages) if fuses else None
        if table is None or any(size % (rows * cols) for size in set(table.sizes)):
            return range(len(jobs))
        if table.taken:
            fused = jobs.select(table.taken)
            places = _places(pick(table.sizes, table.taken), rows * cols)
            rules = _muon_rules(fused, decision)
            arrays = ctypes.addressof(table.rows), rules.buffer_info()[0], places.buffer_info()[0]
            batch = Batch(len(places) // 2, rows, cols, None, *arrays)
            with self._normalizing(batch, variances and variances.select(table.taken)):
                self._runner.run(batch, ns, dtype, budget)
            increment_version(fused.shards.weights)
            self._launcher.count("muon_direction", len(fused))
            self._launcher.count("orthogonalize", batch.count)
            self._launcher.count("muon_descend", len(fused))
        return table.left

    def direction(
        self, jobs: MatrixJobs, outs: Sequence[Tensor | None], decision: StepDecision
    ) -> Sequence[int]:
        if not all(isinstance(update.fused, Muon) for update, _ in jobs.by_update()):
            return range(len(jobs))
        unsent, left = where_none(outs), []
        for chosen, sends in ((without(range(len(jobs)), unsent), True), (unsent, False)):
            if not chosen:
                continue
            some, targets = jobs.select(chosen), pick(outs, chosen)
            shards = replace(some.shards, moments=(some.shards.moments[0], *[targets] * sends))
            refused = self._sweep("muon_direction", some, shards, decision, moments_and_scales)
            left += pick(chosen, refused)
        return left

    def descend(
        self, jobs: MatrixJobs, updates: Sequence[Tensor], decision: StepDecision
    ) -> Sequence[int]:
        left = []
        for update, chosen in jobs.by_update():
            some, moves = jobs.select(chosen), pick(updates, chosen)
            # This pass reads neither gradient nor momentum, so the weights stand in for both.
            weights, average = some.shards.weights, some.shards.averages(update)
            moments: Any = weights, moves, *average
            shards = replace(some.shards, grads=weights, moments=moments, scales=())
            left += pick(chosen, self._sweep("muon_descend", some, shards, decision, _descended))
        increment_version(jobs.shards.weights)
        return left

    def orthogonalize(
        self, batch: Tensor, ns: NewtonSchulz, dtype: torch.dtype, budget: int
    ) -> None:
        """Overwrites a contiguous float32 batch, as does `normalize_outputs`."""
        self._runner.run(Batch(*batch.shape, batch.data_ptr()), ns, dtype, budget)
        increment_version(batch)
        self._launcher.count("orthogonalize", len(batch))

    def normalize_outputs(self, batch: Tensor, variances: OutputVariances, budget: int) -> None:
        described = Batch(*batch.shape, batch.data_ptr())
        with self._normalizing(described, variances):
            self._runner.run_without_iterating(described, budget)

    @contextmanager
    def _normalizing(self, batch: Batch, variances: OutputVariances | None) -> Iterator[None]:
        """Surrounds the run of a batch, and adds NorMuon's normalization to it if there is one."""
        if variances is None:
            yield
            return
        shape = batch.count, batch.rows, batch.cols
        with variances.addresses(shape, _CPU, StepDecision()) as addresses:
            batch.variances = addresses.buffer_info()[0]
            batch.beta2, batch.inputs_first = variances.beta2, variances.inputs_first
            yield
        self._launcher.count("normalize_outputs", batch.count)

    def _sweep(
        self,
        operation: str,
        jobs: MatrixJobs,
        shards: Shards,
        decision: StepDecision,
        written: Written,
    ) -> Sequence[int]:
        """Newton-Schulz's input or output is passed as the second moment."""
        kernel = getattr(self._launcher.native, operation)

        def launch(indices: Sequence[int], rows: ctypes.Array[ctypes.c_int64]) -> None:
            rules = _muon_rules(jobs.select(indices), decision)
            kernel(torch.get_num_threads(), len(indices), rows, rules.buffer_info()[0])

        return self._launcher.sweep(operation, shards, written, launch)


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
        fields = update.lr, *momentum, update.weight_decay, update.cautious, 0, grad_scale(decision)
        return bytes(doubles((*fields, *average_settings(update))))

    rules = array("d", b"".join(jobs.keys(packed)))
    if jobs:
        rules[_MUON_SCALE::_MUON_FIELDS] = array("d", jobs.scales)
    return rules


def _descended(shard: ParamShard) -> Sequence[Tensor]:
    weights = (shard.weight,) if shard.master is None else (shard.weight, shard.master)
    return (*weights, *shard.moments[2:])
