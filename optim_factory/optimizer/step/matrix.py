"""The matrix path, on one device: momentum, Newton-Schulz on whole matrices, then the weights.

A matrix that this rank has to itself is updated in place. Any other is gathered by the rank that
owns it and transformed there, and its update is scattered back to the ranks that hold it.
"""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from itertools import chain, groupby

import torch
from torch import Tensor

from optim_factory._compat import profiled
from optim_factory.distributed.blocks import Block
from optim_factory.distributed.exchange import Bucket
from optim_factory.optimizer.params.table import ParamTable
from optim_factory.optimizer.step.context import StepContext
from optim_factory.optimizer.step.group_step import GroupStep
from optim_factory.optimizer.step.matrix_plan import (
    BatchKey,
    LocalBlocks,
    MatrixPlan,
    RoundPlan,
    ScatterPlan,
)
from optim_factory.optimizer.step.matrix_state import TransformState
from optim_factory.rules.base import MatrixRule
from optim_kernels.backends.normuon import OutputVariances
from optim_kernels.newton_schulz.iteration import direction_dtype
from optim_kernels.ops.lists import pick
from optim_kernels.ops.operands import StepDecision
from optim_kernels.ops.shards import MatrixJobs, Shards


def run(plan: MatrixPlan, steps: Sequence[GroupStep], context: StepContext) -> None:
    """`steps` are the matrix rule's groups on one device."""
    kind = steps[0].device.type
    with torch.autocast(kind, enabled=False) if torch.is_autocast_enabled(kind) else nullcontext():
        _MatrixStep(plan, steps, context).run()


class _Decisions:
    """Each matrix's clip and skip. They differ only under `clip_scope: parameter`."""

    def __init__(self, steps: Sequence[GroupStep], table: ParamTable) -> None:
        self._first, self._by_name = steps[0].decision, {}
        if any(_identity(step.decision) != _identity(self._first) for step in steps):
            self._by_name = {table.params[i].name: s.decision for s in steps for i in s.indices}

    def of(self, name: str) -> StepDecision:
        return self._by_name.get(name, self._first)

    def runs(self, blocks: Sequence[Block]) -> list[tuple[range, StepDecision]]:
        """The positions of consecutive blocks that share a decision, and so a kernel call."""
        if not self._by_name:
            return [(range(len(blocks)), self._first)]
        own = [self.of(block.name) for block in blocks]
        runs = (list(run) for _, run in groupby(range(len(own)), lambda i: _identity(own[i])))
        return [(range(run[0], run[-1] + 1), own[run[0]]) for run in runs]


def _identity(decision: StepDecision) -> tuple[int, int]:
    return id(decision.scale), id(decision.skip)


class _MatrixStep:
    def __init__(self, plan: MatrixPlan, steps: Sequence[GroupStep], context: StepContext) -> None:
        self._plan, self._context, self._device = plan, context, steps[0].device
        self._backend, self._decisions = steps[0].backend, _Decisions(steps, context.table)
        self._rules = {step.index: step.rule for step in steps if isinstance(step.rule, MatrixRule)}
        shards = Shards.joined([step.shards for step in steps])
        self._shards, self._reduced = replace(shards, reduced=()), shards.reduced
        self._updates = list(chain.from_iterable(s.shard_updates(context.table) for s in steps))
        self._state = TransformState(plan.reduced_state, context)

    def run(self) -> None:
        """While one round is transformed, the next is being gathered and the last scattered."""
        gathers = map(self._gather, self._plan.rounds)
        arriving = next(gathers, None)
        self._update_in_place()
        returning: deque[tuple[Bucket, ScatterPlan]] = deque()
        for round in self._plan.rounds:
            assert arriving
            arrived, arriving = arriving, next(gathers, None)
            results = self._transform_owned(arrived, round)
            del arrived
            for scatter in round.scatters:
                returning.append((self._scatter(scatter, results), scatter))
                if len(returning) > 1:
                    self._descend(*returning.popleft())
            del results
        while returning:
            self._descend(*returning.popleft())
        self._state.store(self._plan.names, self._decisions.of)

    @profiled("optim_factory.muon")
    def _update_in_place(self) -> None:
        for key, local in self._plan.in_place:
            variances = self._variances(key, local)
            for batch, jobs, decision in self._batches(local):
                if key.transform_group is None:
                    own = variances and variances.select(batch)
                    self._backend.muon(jobs, key.rows, key.cols, key.ns, decision, own)
                    continue
                transform = functools.partial(
                    self._transform, key, pick(local.blocks, batch), decision
                )
                self._backend.matrix_update(
                    jobs, key.rows, key.cols, direction_dtype(key.ns), transform, decision
                )

    @profiled("optim_factory.gather")
    def _gather(self, round: RoundPlan) -> Bucket:
        """Advances the momentum of this rank's shards, and sends the directions to the owners."""
        bucket = Bucket(round.route, self._device)
        directions, unsent = round.directions.on(bucket.outgoing), [None] * len(round.unsent.blocks)
        for local, outs in ((round.sent, directions), (round.unsent, unsent)):
            if outs:
                jobs = local.jobs(self._shards, self._updates)
                for run, decision in self._decisions.runs(local.blocks):
                    self._backend.muon_direction(jobs.select(run), pick(outs, run), decision)
        return bucket.start()

    @profiled("optim_factory.muon")
    def _transform_owned(self, bucket: Bucket, round: RoundPlan) -> list[Tensor]:
        arrived, results = bucket.incoming(), []
        for key, blocks, shape, copies in round.batches:
            x = arrived.new_empty(shape)
            copies.unpack(arrived, x)
            results.append(self._transform_each(key, blocks, x).contiguous())
        return results

    @profiled("optim_factory.scatter")
    def _scatter(self, scatter: ScatterPlan, results: Sequence[Tensor]) -> Bucket:
        bucket = Bucket(scatter.route, self._device)
        for copies, result in zip(scatter.copies, results, strict=True):
            copies.pack(bucket.outgoing, result)
        return bucket.start()

    @profiled("optim_factory.descend")
    def _descend(self, bucket: Bucket, scatter: ScatterPlan) -> None:
        updates = scatter.updates.on(bucket.incoming())
        for batch, jobs, decision in self._batches(scatter.received):
            self._backend.muon_descend(jobs, pick(updates, batch), decision)

    def _batches(
        self, local: LocalBlocks
    ) -> Iterator[tuple[Sequence[int], MatrixJobs, StepDecision]]:
        """The entries of `local` that each kernel call takes, with their jobs and decision."""
        jobs = local.jobs(self._shards, self._updates)
        # A measured step copies smaller batches only where their size cannot change the result.
        limit = self._backend.batch_bytes if self._backend.name.startswith("cpu/") else None
        for run, decision in self._decisions.runs(local.blocks):
            shards, indices = jobs.shards.select(run), pick(local.indices, run)
            for batch in self._context.batches(shards, indices, limit):
                entries = run[batch[0] : batch[-1] + 1]
                yield entries, jobs.select(entries), decision

    def _variances(self, key: BatchKey, local: LocalBlocks) -> OutputVariances | None:
        if key.normuon_beta2 is None:
            return None
        tensors = self._state.of_shards(
            pick(self._reduced[0], local.shards), local.blocks, local.cuts
        )
        return OutputVariances(tensors, key.normuon_beta2, key.inputs_first)

    def _transform_each(self, key: BatchKey, blocks: Sequence[Block], x: Tensor) -> Tensor:
        """`_transform`, for matrices whose decisions may differ. Muon's own needs no decision."""
        runs = self._decisions.runs(blocks)
        if len(runs) == 1 or key.transform_group is key.normuon_beta2 is None:
            return self._transform(key, blocks, runs[0][1], x)
        own = [pick(blocks, run) for run, _ in runs]
        parts = x.split([sum(block.count for block in each) for each in own])
        calls = zip(own, (decision for _, decision in runs), parts, strict=True)
        return torch.cat([self._transform(key, *arguments) for arguments in calls])

    def _transform(
        self, key: BatchKey, blocks: Sequence[Block], decision: StepDecision, x: Tensor
    ) -> Tensor:
        """Newton-Schulz, or the rule's own `transform`, on a batch of whole matrices."""
        if key.transform_group is None:
            result = self._backend.orthogonalize(x, key.ns)
            if key.normuon_beta2 is None:
                return result
            tensors = self._state.of_blocks(blocks)
            variances = OutputVariances(tensors, key.normuon_beta2, key.inputs_first)
            return self._backend.normalize_outputs(result, variances, decision)

        def orthogonalize(matrices: Tensor) -> Tensor:
            copy = matrices.new_empty(matrices.shape, dtype=x.dtype).copy_(matrices)
            return self._backend.orthogonalize(copy, key.ns).to(x.dtype)

        if (skip := decision.skip) is not None:
            # The host cannot know of a skip without waiting, so the rule runs anyway. It then gets
            # identity matrices, on which no decomposition raises, and its result is discarded.
            torch.where(skip, x.new_zeros(()), x, out=x).diagonal(dim1=-2, dim2=-1).add_(skip)
        rule, given = self._rules[key.transform_group], x.mT if key.inputs_first else x
        with self._state.batched(blocks, x.dtype, decision) as state:
            result = rule.transform(given, state, orthogonalize)
        if result.shape != given.shape:
            raise ValueError(
                f"The transform of {rule.name} turned the shape {tuple(given.shape)} into "
                f"{tuple(result.shape)}. It must keep it."
            )
        return result.mT if key.inputs_first else result
