"""The step that every rule shares: closure, global norm, skip or clip, update."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.profiler import record_function

from optim_factory._compat import UnscalesInStep, all_local, calling_scaler, disable_dynamo
from optim_factory.errors import logger
from optim_factory.optimizer.grads.clipping import Step, check_streak
from optim_factory.optimizer.grads.loss_scaling import LossScale, must_unscale, read_loss_scale
from optim_factory.optimizer.params.storage import check_gradients
from optim_factory.optimizer.params.table import ParamTable, real, with_storage
from optim_factory.optimizer.params.torch_keys import refuse_unknown
from optim_factory.optimizer.saving import SavingOptimizer
from optim_factory.optimizer.state.tensors import average_decay
from optim_factory.optimizer.step import elementwise as portable_step
from optim_factory.optimizer.step import lamb as lamb_step
from optim_factory.optimizer.step.jobs import Jobs, Operands, Stepper
from optim_factory.optimizer.step.matrix import MatrixParam, MatrixStep, recipe_of
from optim_factory.optimizer.step.stats import Meter, NormMeter, Stats, read_stats
from optim_factory.rules.base import MatrixRule, Rule
from optim_kernels.backends.portable.backend import Backend
from optim_kernels.ops.columns import ABSENT, FLOATS, Described, read
from optim_kernels.ops.lists import where_none, without
from optim_kernels.ops.operands import StepDecision
from optim_kernels.ops.updates import Lamb

_FLOAT32_MAX = torch.finfo(torch.float32).max


class RuleOptimizer(UnscalesInStep, SavingOptimizer):
    """Runs a `Rule`. `build_optimizer` returns one for every type that is not someone else's class.

    It is a `torch.optim.Optimizer` that clips, and skips overflows, inside `step()`.
    """

    def _forget_bindings(self) -> None:
        super()._forget_bindings()
        self._stats: Stats | None = None
        self._offered_steps = 0
        self._matrix_steps: dict[torch.device, MatrixStep] = {}
        self._matrix_steps_for: object = None

    @property
    def algorithm(self) -> str:
        """The rule's name in checkpoints."""
        return self._rules.main.name

    @property
    def grad_norm(self) -> float | None:
        """The last global norm before clipping; None where neither clipping nor skipping is on."""
        return self._guard.settled().norm

    @property
    def skipped_steps(self) -> int:
        """How many steps were skipped for a NaN or inf gradient, or as spikes."""
        return self._guard.settled().skipped

    @property
    def kernels(self) -> dict[str, dict[str, int]]:
        """Operation → kernel → how many tensors or matrices it has handled."""
        ran: dict[str, dict[str, int]] = defaultdict(dict)
        for backend in self._table.backends.values() if self._table else ():
            for (operation, kernel), count in backend.ran.items():
                ran[operation][kernel] = ran[operation].get(kernel, 0) + count
        return dict(ran)

    @property
    def ema_weights(self) -> Callable[[], AbstractContextManager[None]]:
        """Inside `with optimizer.ema_weights():` the model holds the average of its weights.

        The live weights come back whatever happens. The attribute exists only where an average
        is kept: under `weight_average`, or `ema_adamw`.
        """
        if average_decay(self._rules.main, self._options) is None:
            raise AttributeError("No average of the weights is kept. Set `weight_average`.")
        return functools.partial(self._averaged.swapped_in, self, self._watch.model)

    def stats(self) -> dict[str, Any]:
        """The norms of the last update that `track_stats` measured; empty before the first.

        `groups` and `params` map each name to its `grad_norm` before clipping, its `update_norm`
        and its `weight_norm`, over all shards. `update` counts from 1. It involves no other rank.
        """
        return read_stats(self._stats, self._options.track_stats)

    def _unscales(self) -> bool:
        """Only the fused clip gains from it. Without, trainers may clip and count skips."""
        config = self._rules.main.config
        is_fused = getattr(config, "fused", True) and not getattr(config, "foreach", False)
        clips = self._options.max_grad_norm > 0
        unscales = (clips and is_fused) or must_unscale(self.param_groups, self._wrapping)
        if not unscales and calling_scaler():
            # That scaler calls no step() after an overflow, so its question is all that we see.
            check_streak(self._offered_steps, self._options)
            self._offered_steps += 1
        return unscales

    @disable_dynamo
    def step(self, closure: Callable[[], Any] | None = None, **scaler: Any) -> Any:
        """Updates the weights, and returns what the closure returned. `p.grad` is only read.

        Args:
            closure: Computes the loss and the gradients. It runs first.
            scaler: torch-npu's `GradScaler` passes itself in as `grad_scaler`.
        """
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._step(read_loss_scale(self, **scaler))
        return loss

    @torch.no_grad()
    def _step(self, loss_scale: LossScale = LossScale()) -> None:  # noqa: B008
        self._timeline.begin_update(self)
        self._follow_edits()
        self._offered_steps = 0
        table, rules = self._bind(), self._group_rules()
        self._averaged.before_step(vars(self)["state"])
        if table.ranks and not self._ranks_agree:
            self._check_ranks_agree(table)
        grads = self._gradients(table)
        aliased = table.memory.aliased()
        with record_function("optim_factory.norm"):
            decisions = self._guard.decide(self._describe_step(table, grads, rules, loss_scale))
        is_measured = self._options.measures(self._timeline.update)
        meter = NormMeter(table, grads, loss_scale.scale) if is_measured else Meter()
        if decisions is not None:
            with record_function("optim_factory.update"):
                self._update(table, self._jobs(table, grads, rules), decisions, aliased, meter)
        self._timeline.end_update()
        if isinstance(meter, NormMeter):
            self._stats = meter.finish(self._timeline.update, self.param_groups)

    def _group_rules(self) -> list[Rule]:
        """From the groups as they are now, whoever has edited them."""
        rules = []
        for group in self.param_groups:
            rules.append(rule := self._rules.of(group))
            refuse_unknown(group, rule, self._rules.keys)
        return rules

    def _describe_step(
        self, table: ParamTable, grads: list[Tensor | None], rules: list[Rule], loss: LossScale
    ) -> Step:
        holds_matrices = [isinstance(rule, MatrixRule) for rule in rules]
        largest = math.inf
        if self._rules.fallback and table.dtypes != {torch.float64}:
            # The momentum is a sum, which tends to g/(1 − μ). An inf there becomes NaN weights.
            momentum = max((rule.config.momentum for rule in rules), default=0)
            largest = _FLOAT32_MAX * max(1 - momentum, 1e-6) / 2
        groups, options = self.param_groups, self._options
        return Step(table, grads, groups, holds_matrices, options, self._timeline, loss, largest)

    def _gradients(self, table: ParamTable) -> list[Tensor | None]:
        """This rank's parts, dense and real. None for a group that is not active."""
        grads = table.gradients()
        if table.has_dtensors:
            grads = all_local(grads)
        grads = Described(grads, table.home, column := read(grads, table.home))
        self._watch.check(table.params, grads)
        unusual = column.outside({ABSENT, *FLOATS})
        if not (unusual or self._timeline.has_stages):
            return grads
        active = list(map(self._timeline.is_active, self.param_groups))
        grads = [g if active[p.group] else None for p, g in zip(table.params, grads, strict=True)]
        for index in unusual:
            grads[index] = _dense(grads[index], table.params[index].name)
        check_gradients(table.params, grads, unusual)
        return [None if g is None else real(g) for g in grads] if table.has_complex else grads

    def _jobs(
        self, table: ParamTable, grads: Sequence[Tensor | None], rules: list[Rule]
    ) -> dict[Stepper, Jobs]:
        """The parameters that have a gradient, by group and device."""
        try:
            return self._read_jobs(table, grads, rules)
        except KeyError:  # The user has cleared some state, or switched momentum on.
            return self._read_jobs(self._bind(recheck=True), grads, rules)

    def _read_jobs(
        self, table: ParamTable, grads: Sequence[Tensor | None], rules: list[Rule]
    ) -> dict[Stepper, Jobs]:
        states, absent = table.states(vars(self)["state"]), where_none(grads)
        operands = Operands(table, table.weights(), grads, states, self._noises, self._has_codes)
        jobs = {}
        for (index, device), places in table.by_group.items():
            stepper = Stepper(rules[index], index, self.param_groups[index], device, self._options)
            jobs[stepper] = operands.jobs(stepper, without(places, absent))
        return jobs

    def _update(
        self,
        table: ParamTable,
        jobs: dict[Stepper, Jobs],
        by_group: list[StepDecision],
        aliased: frozenset[str],
        meter: Meter,
    ) -> None:
        state = vars(self)["state"]
        meter.follow(state)
        decisions = {stepper: stepper.decision(by_group[stepper.index]) for stepper in jobs}
        for device in table.devices:
            here = [stepper for stepper in jobs if stepper.device == device]
            if steps := list(chain.from_iterable(jobs[stepper].shards.steps for stepper in here)):
                table.backend(device).advance(steps, decisions[here[0]])

        portable, lambs = {}, {}
        matrices: dict[torch.device, dict[Stepper, Jobs]] = defaultdict(dict)
        for stepper, own in jobs.items():
            if isinstance(stepper.rule, MatrixRule):
                matrices[stepper.device][stepper] = own
            elif stepper.update.fused is None:
                portable[stepper] = own
            elif isinstance(stepper.update.fused, Lamb):
                lambs[stepper] = own
            else:
                backend, own = table.backend(stepper.device), own.with_elements(table)
                for shards in map(own.shards.select, own.in_turn(table, aliased, meter)):
                    with meter.watching(shards):
                        backend.update(stepper.update, shards, decisions[stepper])
        lamb_step.run(lambs, table, decisions, aliased, meter)
        portable_step.run(portable, state, table, decisions, meter)
        for device in filter(matrices.__contains__, table.devices):
            step, alike = self._matrix_step(table, device), matrices[device]
            with torch.autocast(device.type, enabled=False):
                step.run(alike, state, decisions[next(iter(alike))], aliased, meter)

    def _matrix_step(self, table: ParamTable, device: torch.device) -> MatrixStep:
        """Owners are assigned once for each table and routing."""
        algorithms = [group["algorithm"] for group in self.param_groups]
        if self._matrix_steps_for != (table, algorithms):
            self._matrix_steps_for, self._matrix_steps = (table, algorithms), {}
        if device not in self._matrix_steps:
            rules = list(map(self._rules.of, self.param_groups))
            params = [
                MatrixParam(info, rule, self._view(info.name), self._specs(info, rule))
                for info in table.params
                if info.device == device and isinstance(rule := rules[info.group], MatrixRule)
            ]
            self._matrix_steps[device] = MatrixStep(params, table, device)
        return self._matrix_steps[device]

    def _check_ranks_agree(self, table: ParamTable) -> None:
        """Before the first step: compare the ranks, and settle on kernels that they all have."""
        assert table.ranks
        rule = self._rules.main
        facts: dict[str, object] = {"the algorithm": rule.name, **self._options.effective()}
        facts |= {key: getattr(rule.config, key) for key in rule.added_keys}
        facts |= {f"the matrices of {name}": view for name, view in self._describe_views().items()}
        facts |= {"ns_dtype": getattr(rule.config, "ns_dtype", None)}
        facts |= table.describe() | table.describe_gradients()
        table.ranks.agree(facts, "Give every rank the same config, model and gradients.")
        names = table.ranks.share(table.backend(table.home).name)
        if len(set(names)) > 1:
            logger.warning("The ranks have different kernels (%s): all use portable.", set(names))
            for device in table.devices:
                failed, table.backends[device] = table.backend(device).failed, Backend(device)
                table.backends[device].failed = failed  # The device's own products may be at fault.
        if isinstance(rule, MatrixRule):
            # `auto` goes by the hardware, and all ranks must pack their buckets in one dtype.
            dtype = table.backend(table.home).ns_dtype(recipe_of(rule.config), 4096, 4096)
            if len(set(table.ranks.share(str(dtype)))) > 1:
                rule.config = dataclasses.replace(rule.config, ns_dtype="float32")
        self._ranks_agree = True


def _dense(grad: Tensor | None, name: str) -> Tensor | None:
    if grad is not None and grad.layout is not torch.strided:
        raise TypeError(
            f"The gradient of {name!r} is sparse. Make it dense: build its embedding with "
            "sparse=False."
        )
    return with_storage(grad)
