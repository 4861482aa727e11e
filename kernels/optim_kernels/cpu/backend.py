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
from optim_kernels.cpu.batches import Batch, BatchRunner
from optim_kernels.cpu.library import open_library
from optim_kernels.cpu.tables import doubles, integers
from optim_kernels.newton_schulz import Recipe
from optim_kernels.operands import ParamShard, StepDecision
from optim_kernels.updates import Adagrad, Adam, MatrixJob, Muon, Sgd, Update

Launch = Callable[[Sequence[int], ctypes.Array[ctypes.c_int64]], None]
"""Runs a kernel, given which shards the table's rows stand for."""
Written = Callable[[ParamShard], Sequence[Tensor]]


class CpuBackend(Backend):
    """No result depends on the thread count, the rest of the batch or alignment."""

    def __init__(self, device: torch.device, instruction_set: str) -> None:
        super().__init__(device)
        self.name = f"cpu/{instruction_set}"
        self._instruction_set = instruction_set
        self._native = open_library(instruction_set)
        self._runner = BatchRunner(self._native)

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

    def advance(self, steps: Sequence[Tensor], decision: StepDecision) -> None:
        if decision.skip:
            return
        table = tables.step_table(steps)
        if table.left:
            super().advance(steps, decision)
        else:
            self._native.advance(len(steps), table.rows)
            increment_version(steps)

    def update(self, update: Update, shards: Sequence[ParamShard], decision: StepDecision) -> None:
        if decision.skip or not shards:
            return
        described = _describe(update, {len(shard.moments) - update.averages for shard in shards})
        if described is None:
            super().update(update, shards, decision)
            return
        operation, fields = described
        kernel, settings, scale = (
            getattr(self._native, operation),
            doubles(fields),
            _scale(decision),
        )

        def launch(indices: Sequence[int], rows: ctypes.Array[ctypes.c_int64]) -> None:
            kernel(torch.get_num_threads(), len(indices), rows, settings, scale)

        if left := self._sweep(operation, shards, tables.outputs, launch, update.averages):
            super().update(update, [shards[i] for i in left], decision)

    def muon(
        self,
        jobs: Sequence[MatrixJob],
        rows: int,
        cols: int,
        recipe: Recipe,
        decision: StepDecision,
    ) -> None:
        if decision.skip or not jobs:
            return
        size, shards, averages = rows * cols, [job.shard for job in jobs], jobs[0].update.averages
        whole = all(
            update.averages == averages
            and len(shard.moments) == 1 + averages
            and shard.weight.numel() % size == 0
            and not shard.scales  # Packing goes by tiles, which would cut through blocks.
            for shard, update, _ in jobs
        )
        if not (whole and self.ns_dtype(recipe, rows, cols) == torch.float32):
            super().muon(jobs, rows, cols, recipe, decision)
            return
        table = tables.shard_table(shards, averages)
        if fused := [jobs[i] for i in table.taken]:
            places = integers(
                value
                for index, job in enumerate(fused)
                for begin in range(0, job.shard.weight.numel(), size)
                for value in (index, begin)
            )
            arrays: list[Any] = [table.rows, _muon_rules(fused, decision), places]
            batch = Batch(len(places) // 2, rows, cols, None, *map(ctypes.addressof, arrays))
            self._run_batch(batch, recipe)
            increment_version([tensor for job in fused for tensor in tables.outputs(job.shard)])
            self._count("muon_direction", len(fused))
            self._count("muon_descend", len(fused))
        if table.left:
            super().muon([jobs[i] for i in table.left], rows, cols, recipe, decision)

    def muon_direction(
        self, jobs: Sequence[MatrixJob], outs: Sequence[Tensor | None], decision: StepDecision
    ) -> None:
        if decision.skip:
            return
        if not all(u.fused and len(shard.moments) == 1 + u.averages for shard, u, _ in jobs):
            super().muon_direction(jobs, outs, decision)
            return
        for sends in (True, False):
            chosen = [i for i, out in enumerate(outs) if (out is not None) == sends]
            some, targets = [jobs[i] for i in chosen], [outs[i] for i in chosen]
            bare = list(map(_without_average, some))
            if left := self._muon_pass("muon_direction", bare, targets, decision, _moments):
                super().muon_direction(
                    [some[i] for i in left], [targets[i] for i in left], decision
                )

    def muon_descend(
        self, jobs: Sequence[MatrixJob], updates: Sequence[Tensor], decision: StepDecision
    ) -> None:
        if decision.skip:
            return
        for averages in {job.update.averages for job in jobs}:
            chosen = [i for i, job in enumerate(jobs) if job.update.averages == averages]
            some, moves = [jobs[i] for i in chosen], [updates[i] for i in chosen]
            bare = list(map(_weight_and_average, some))
            if left := self._muon_pass("muon_descend", bare, moves, decision, _descended):
                super().muon_descend([some[i] for i in left], [moves[i] for i in left], decision)

    def orthogonalize(self, batch: Tensor, recipe: Recipe) -> Tensor:
        count, rows, cols = batch.shape
        if not (tables.is_float32(batch) and self.ns_dtype(recipe, rows, cols) == torch.float32):
            return super().orthogonalize(batch, recipe)
        self._run_batch(Batch(count, rows, cols, batch.data_ptr()), recipe)
        increment_version(batch)
        return batch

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
        self,
        operation: str,
        shards: Sequence[ParamShard],
        written: Written,
        launch: Launch,
        averages: bool = False,
    ) -> list[int]:
        """Launch an elementwise kernel on the shards that it takes; return the others' indices."""
        rows, taken, odd = tables.shard_table(shards, averages)
        launch(taken, rows)
        done, left = [shards[index] for index in taken], []
        for index in odd:
            with tables.staged(shards[index], written(shards[index])) as shard:
                rows, taken, _ = tables.shard_table([shard], averages)
                if taken:
                    launch([index], rows)
                    done.append(shards[index])
                else:
                    left.append(index)
        # So that autograd notices a weight that changed under a live graph.
        increment_version([tensor for shard in done for tensor in written(shard)])
        self._count(operation, len(done))
        return left

    def _muon_pass(
        self,
        operation: str,
        jobs: Sequence[MatrixJob],
        others: Sequence[Tensor | None],
        decision: StepDecision,
        written: Written,
    ) -> Sequence[int]:
        """Newton-Schulz's input or output travels in the place of a second moment."""
        if not jobs:
            return []
        kernel = getattr(self._native, operation)

        def launch(indices: Sequence[int], rows: ctypes.Array[ctypes.c_int64]) -> None:
            rules = _muon_rules([jobs[i] for i in indices], decision)
            kernel(torch.get_num_threads(), len(indices), rows, rules)

        shards = [
            s if other is None else s._replace(moments=(s.moments[0], other, *s.moments[1:]))
            for (s, _, _), other in zip(jobs, others, strict=True)
        ]
        return self._sweep(operation, shards, written, launch)

    def _run_batch(self, batch: Batch, recipe: Recipe) -> None:
        self._runner.run(batch, recipe, 2 * self.batch_bytes)
        self._count("orthogonalize", batch.count)


def _describe(update: Update, moments: set[int]) -> tuple[str, Sequence[float | Tensor]] | None:
    """The kernel and the fields of its struct in csrc/updates.c, given the rule's moment counts."""
    fused, lr, ema = update.fused, update.lr, _ema(update)
    if isinstance(fused, Adam) and moments == {2}:
        return "adam", (lr, *fused, update.weight_decay, update.cautious, *ema)
    if isinstance(fused, Sgd) and moments in ({0}, {1}):
        return "sgd", (lr, *fused, *ema)
    if isinstance(fused, Adagrad) and moments == {1}:
        return "adagrad", (lr, *fused, *ema)
    return None


def _ema(update: Update) -> tuple[float, bool]:
    return update.ema_decay or 0, update.ema_warmup


def _scale(decision: StepDecision) -> float:
    return 1.0 if decision.scale is None else float(decision.scale)


def _muon_rules(jobs: Sequence[MatrixJob], decision: StepDecision) -> ctypes.Array[ctypes.c_double]:
    """`Muon` of csrc/updates.h, for each job."""
    grad_scale = _scale(decision)
    fields: list[float | Tensor] = []
    for _, update, scale in jobs:
        momentum = update.fused or Muon(0, False)  # Any rule may use the pass that descends.
        fields += update.lr, *momentum, update.weight_decay, update.cautious, scale, grad_scale
        fields += _ema(update)
    return doubles(fields)


def _without_average(job: MatrixJob) -> MatrixJob:
    if not job.update.averages:
        return job
    return job._replace(shard=job.shard._replace(moments=job.shard.moments[:-1]))


def _weight_and_average(job: MatrixJob) -> MatrixJob:
    """The descent reads neither gradient nor momentum, so theirs need not be usable."""
    weight, (_, average) = job.shard.weight, job.update.split_moments(job.shard)
    return job._replace(
        shard=job.shard._replace(grad=weight, moments=(weight, *average), scales=())
    )


def _descended(shard: ParamShard) -> Sequence[Tensor]:
    weights = (shard.weight,) if shard.master is None else (shard.weight, shard.master)
    return (*weights, *shard.moments[2:])


def _moments(shard: ParamShard) -> Sequence[Tensor]:
    return (*shard.moments, *(each for each in shard.scales if each is not None))
