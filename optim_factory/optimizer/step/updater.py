"""Moves the weights: hands each group's parameters to the path that its rule takes."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor
from torch.profiler import record_function

from optim_factory.errors import logger
from optim_factory.optimizer.params.table import Group, ParamTable
from optim_factory.optimizer.run import RuleRun
from optim_factory.optimizer.state.specs import param_specs
from optim_factory.optimizer.state.store import StateStore
from optim_factory.optimizer.step import elementwise, lamb
from optim_factory.optimizer.step.jobs import Jobs, Operands, Stepper
from optim_factory.optimizer.step.matrix import MatrixParam, MatrixStep, recipe_of
from optim_factory.optimizer.step.stats import Meter, NormMeter, Stats
from optim_factory.rules.base import MatrixRule, Rule
from optim_kernels.backends.portable.backend import Backend
from optim_kernels.ops.lists import where_none, without
from optim_kernels.ops.operands import StepDecision
from optim_kernels.ops.updates import Lamb


class Work(NamedTuple):
    """One update, checked and ready to be applied."""

    table: ParamTable
    groups: Sequence[Group]
    grads: Sequence[Tensor | None]
    jobs: dict[Stepper, Jobs]
    aliased: frozenset[str]
    """The names of the parameters that share memory with another."""


class Updater:
    def __init__(self, run: RuleRun, state: StateStore) -> None:
        self._run, self._state = run, state
        self.stats: Stats | None = None
        self._ranks_agree = False
        self._matrix_steps: dict[torch.device, MatrixStep] = {}
        self._matrix_steps_for: object = None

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
            dtype = table.backend(table.home).ns_dtype(recipe_of(rule.config), 4096, 4096)
            if len(set(table.ranks.share(str(dtype)))) > 1:
                rule.config = dataclasses.replace(rule.config, ns_dtype="float32")
        self._ranks_agree = True

    def prepare(
        self,
        table: ParamTable,
        groups: Sequence[Group],
        rules: Sequence[Rule],
        grads: Sequence[Tensor | None],
    ) -> Work:
        """Raises where the update could not be applied. It moves no weight and no moment."""
        aliased = table.memory.aliased()
        try:
            jobs = self._jobs(table, groups, rules, grads)
        except KeyError:  # The user has cleared some state, or switched momentum on.
            jobs = self._jobs(self._state.lay_out(groups), groups, rules, grads)
        if self._run.rules.fallback:
            self._assign_owners(table, rules)
        return Work(table, groups, grads, jobs, aliased)

    def apply(
        self, work: Work, decisions: list[StepDecision] | None, loss_scale: Tensor | None
    ) -> None:
        """`decisions` has one for each group, and is None where the step is skipped."""
        update = self._run.progress.update
        is_measured = self._run.options.measures(update)
        meter = NormMeter(work.table, work.grads, loss_scale) if is_measured else Meter()
        if decisions is not None:
            with record_function("optim_factory.update"):
                self._update(work, decisions, meter)
        if isinstance(meter, NormMeter):
            self.stats = meter.finish(update + 1, work.groups)

    def _jobs(
        self,
        table: ParamTable,
        groups: Sequence[Group],
        rules: Sequence[Rule],
        grads: Sequence[Tensor | None],
    ) -> dict[Stepper, Jobs]:
        """The parameters that have a gradient, by group and device."""
        state, absent, jobs = self._state, where_none(grads), {}
        states = table.states(state.held)
        operands = Operands(table, table.weights(), grads, states, state.noises, state.has_int8)
        for (index, device), places in table.by_group.items():
            stepper = Stepper(rules[index], index, groups[index], device, self._run.options)
            jobs[stepper] = operands.jobs(stepper, without(places, absent))
        return jobs

    def _assign_owners(self, table: ParamTable, rules: Sequence[Rule]) -> None:
        """Which rank transforms which matrix is planned once for each table and routing."""
        if self._matrix_steps_for == (routing := (table, list(map(type, rules)))):
            return
        run, by_device = self._run, defaultdict(list)
        for info in table.params:
            if isinstance(rule := rules[info.group], MatrixRule):
                specs = param_specs(run, info, rule, int8=False)
                by_device[info.device].append(MatrixParam(info, rule, run.view(info.name), specs))
        self._matrix_steps = {d: MatrixStep(params, table, d) for d, params in by_device.items()}
        self._matrix_steps_for = routing

    def _update(self, work: Work, by_group: list[StepDecision], meter: Meter) -> None:
        table, jobs, aliased, state = work.table, work.jobs, work.aliased, self._state.held
        meter.follow(state)
        decisions = {stepper: stepper.decision(by_group[stepper.index]) for stepper in jobs}
        for device in table.devices:
            here = [stepper for stepper in jobs if stepper.device == device]
            if steps := list(chain.from_iterable(jobs[stepper].shards.steps for stepper in here)):
                table.backend(device).advance(steps, decisions[here[0]])

        unfused, lambs = {}, {}
        matrices: dict[torch.device, dict[Stepper, Jobs]] = defaultdict(dict)
        for stepper, own in jobs.items():
            if isinstance(stepper.rule, MatrixRule):
                matrices[stepper.device][stepper] = own
            elif stepper.update.fused is None:
                unfused[stepper] = own
            elif isinstance(stepper.update.fused, Lamb):
                lambs[stepper] = own
            else:
                backend, own = table.backend(stepper.device), own.with_elements(table)
                for shards in map(own.shards.select, own.in_turn(table, aliased, meter)):
                    with meter.watching(shards):
                        backend.update(stepper.update, shards, decisions[stepper])
        lamb.run(lambs, table, decisions, aliased, meter)
        elementwise.run(unfused, state, table, decisions, meter)
        for device in filter(matrices.__contains__, table.devices):
            step, alike = self._matrix_steps[device], matrices[device]
            with torch.autocast(device.type, enabled=False):
                step.run(alike, state, decisions[next(iter(alike))], aliased, meter)
