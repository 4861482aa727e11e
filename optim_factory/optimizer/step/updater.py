"""Updates the weights in two phases: `prepare` checks everything, and `apply` only writes."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor
from torch.profiler import record_function

from optim_factory.errors import logger
from optim_factory.optimizer.params.table import Group, ParamTable
from optim_factory.optimizer.run import RuleRun
from optim_factory.optimizer.state.store import StateStore
from optim_factory.optimizer.step import elementwise, matrix, two_pass
from optim_factory.optimizer.step.context import StepContext
from optim_factory.optimizer.step.group_step import GroupStep, group_steps
from optim_factory.optimizer.step.matrix_plan import MatrixPlan, MatrixPlanner, newton_schulz_of
from optim_factory.optimizer.step.stats import NormMeter, Stats
from optim_factory.rules.base import MatrixRule, Rule
from optim_kernels.backends.portable.backend import Backend
from optim_kernels.ops.operands import StepDecision
from optim_kernels.ops.updates import TwoPass


class PreparedUpdate(NamedTuple):
    """One update that has passed every check."""

    table: ParamTable
    groups: Sequence[Group]
    grads: Sequence[Tensor | None]
    aliased: frozenset[str]
    steps: list[GroupStep]
    matrices: list[tuple[MatrixPlan, list[GroupStep]]]
    """For each device, the plan of the matrix rule and the `steps` that follow it."""


class Updater:
    def __init__(self, run: RuleRun, state: StateStore) -> None:
        self._run, self._state = run, state
        self.stats: Stats | None = None
        self._ranks_agree = False
        self._planners: dict[torch.device, MatrixPlanner] = {}
        self._planned_for: object = None

    def agree_with_other_ranks(self, table: ParamTable) -> None:
        """Before the first step: compares the ranks, and settles on kernels that they all have."""
        if self._ranks_agree or not table.ranks:
            return
        run, rule = self._run, self._run.rules.main
        facts: dict[str, object] = {"the algorithm": rule.name, **run.options.effective()}
        facts |= {key: getattr(rule.config, key) for key in rule.added_keys}
        facts |= {f"the matrices of {name}": view for name, view in run.views.items()}
        facts |= {"ns_dtype": getattr(rule.config, "ns_dtype", None)}
        facts |= table.describe() | table.describe_gradients()
        table.ranks.agree(facts, "Give every rank the same config, model and gradients.")
        names = table.ranks.share(table.backend(table.home).name)
        if len(set(names)) > 1:
            logger.warning("The ranks have different kernels (%s): all use portable.", set(names))
            for device in table.devices:
                failed, run.backends[device] = table.backend(device).failed, Backend(device)
                run.backends[device].failed = failed  # The device's own products may be at fault.
        if isinstance(rule, MatrixRule):
            # `auto` goes by the hardware, and all ranks must pack their buckets in one dtype.
            dtype = table.backend(table.home).ns_dtype(newton_schulz_of(rule.config), 4096, 4096)
            if len(set(table.ranks.share(str(dtype)))) > 1:
                rule.config = dataclasses.replace(rule.config, ns_dtype="float32")
        self._ranks_agree = True

    def prepare(
        self,
        table: ParamTable,
        groups: Sequence[Group],
        rules: Sequence[Rule],
        grads: Sequence[Tensor | None],
    ) -> PreparedUpdate:
        """Raises if the update cannot be applied. It changes no weight and no moment.

        Only a fault in a rule's own formula, or running out of memory, can still stop `apply`.
        """
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            raise RuntimeError("step() cannot be captured in a CUDA graph. Call it outside.")
        aliased = table.memory.aliased()
        try:
            steps = group_steps(table, groups, rules, grads, self._state, self._run)
        except KeyError:  # The user has cleared some state, or switched momentum on.
            self._state.lay_out(groups)
            steps = group_steps(table, groups, rules, grads, self._state, self._run)
        matrices = self._plan_matrices(table, rules, steps)
        return PreparedUpdate(table, groups, grads, aliased, steps, matrices)

    def apply(
        self,
        prepared: PreparedUpdate,
        decisions: list[StepDecision] | None,
        loss_scale: Tensor | None,
    ) -> None:
        """`decisions` has one entry for each group, and is None where the step is skipped."""
        table, state, update = prepared.table, self._state.held, self._run.progress.update
        is_measured = self._run.options.measures(update)
        meter = NormMeter(table, prepared.grads, loss_scale, state) if is_measured else None
        if decisions is not None:
            with record_function("optim_factory.update"):
                for step in prepared.steps:
                    step.decide(decisions[step.index])
                _count_update(prepared.steps, table)
                compiles = self._run.options.compile
                _run_paths(prepared, StepContext(table, state, prepared.aliased, meter, compiles))
        if meter:
            self.stats = meter.finish(update + 1, prepared.groups)

    def _plan_matrices(
        self, table: ParamTable, rules: Sequence[Rule], steps: Sequence[GroupStep]
    ) -> list[tuple[MatrixPlan, list[GroupStep]]]:
        """Matrices get new owners only when the parameters or the groups' algorithms change."""
        if self._planned_for != (routing := (table, list(map(type, rules)))):
            self._planners, self._planned_for = {}, routing
        found = []
        for device in table.devices:
            here = (step for step in steps if step.device == device)
            if own := [step for step in here if isinstance(step.rule, MatrixRule)]:
                if device not in self._planners:
                    self._planners[device] = MatrixPlanner(self._run, table, rules, device)
                found.append((self._planners[device].plan(own), own))
        return found


def _count_update(steps: Sequence[GroupStep], table: ParamTable) -> None:
    """Advances every parameter's `step`, with one kernel for each device."""
    for device in table.devices:
        here = [step for step in steps if step.device == device]
        if counts := list(chain.from_iterable(step.shards.steps for step in here)):
            here[0].backend.advance(counts, here[0].decision)


def _run_paths(prepared: PreparedUpdate, context: StepContext) -> None:
    """Every rank takes the paths in this order, so that their collectives match."""
    steps = [step for step in prepared.steps if not isinstance(step.rule, MatrixRule)]
    fused = [step for step in steps if step.update.fused]
    elementwise.run_fused([s for s in fused if not isinstance(s.update.fused, TwoPass)], context)
    two_pass.run([s for s in fused if isinstance(s.update.fused, TwoPass)], context)
    elementwise.run_unfused([step for step in steps if not step.update.fused], context)
    for plan, own in prepared.matrices:
        matrix.run(plan, own, context)
