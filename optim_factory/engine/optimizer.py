"""The step that every rule shares: closure, global norm, skip or clip, update."""

from __future__ import annotations

import dataclasses
import functools
import logging
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch.profiler import record_function

from optim_factory._compat import UnscalesInStep, disable_dynamo, local
from optim_factory.engine import portable_step
from optim_factory.engine.averaging import AveragedWeights
from optim_factory.engine.jobs import Job, Stepper
from optim_factory.engine.loss_scaling import LossScale, read_loss_scale
from optim_factory.engine.matrix_step import MatrixParam, MatrixStep, recipe_of
from optim_factory.engine.rule import MatrixRule
from optim_factory.engine.stateful import StatefulOptimizer
from optim_factory.engine.storage import check_gradients, in_turn
from optim_factory.engine.table import ParamTable
from optim_kernels.backend import Backend
from optim_kernels.operands import ParamShard, StepDecision

logger = logging.getLogger("optim_factory")

Decisions = dict[torch.device, StepDecision]


class RuleOptimizer(UnscalesInStep, StatefulOptimizer):
    """Runs a `Rule`. `build_optimizer` returns one for every type that is not someone else's class.

    It is a `torch.optim.Optimizer` that clips, and skips overflows, inside `step()`.
    """

    def _forget_bindings(self) -> None:
        super()._forget_bindings()
        self._averaged = AveragedWeights()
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
        """How many steps were skipped for a NaN or inf gradient."""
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

        The live weights come back whatever happens. Only `ema_adamw` has this attribute.
        """
        if self._rules.main._average_decay() is None:
            raise AttributeError("Only `optimizer_type: ema_adamw` keeps averaged weights.")
        return functools.partial(self._averaged.swapped_in, self, self._watch.model)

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
        self._averaged.refuse_step()
        table = self._bind()
        if table.ranks and not self._ranks_agree:
            self._check_ranks_agree(table)
        grads = self._gradients(table)
        aliased = table.memory.aliased()
        with record_function("optim_factory.norm"):
            decision = self._guard.decide(
                table, grads, self.param_groups, self._options, loss_scale
            )
        if decision is not None:
            with record_function("optim_factory.update"):
                decisions = {device: _moved(decision, device) for device in table.devices}
                self._update(table, self._jobs(table, grads), decisions, aliased)

    def _gradients(self, table: ParamTable) -> list[Tensor | None]:
        grads = table.gradients()
        self._watch.check(table.params, grads)
        if table.has_dtensors:
            grads = [None if grad is None else local(grad) for grad in grads]
        for info, grad in zip(table.params, grads, strict=True):
            if grad is not None and grad.layout is not torch.strided:
                raise TypeError(
                    f"The gradient of {info.name!r} is sparse. Make it dense: build its "
                    "embedding with sparse=False."
                )
        check_gradients(table.params, grads)
        return grads

    def _jobs(self, table: ParamTable, grads: Sequence[Tensor | None]) -> dict[Stepper, list[Job]]:
        """The parameters that have a gradient, by group and device."""
        try:
            return self._read_jobs(table, grads)
        except KeyError:  # The user has cleared some state, or switched momentum on.
            return self._read_jobs(self._bind(recheck=True), grads)

    def _read_jobs(
        self, table: ParamTable, grads: Sequence[Tensor | None]
    ) -> dict[Stepper, list[Job]]:
        state, noises = vars(self)["state"], self._noise
        jobs: dict[Stepper, list[Job]] = {}
        for (index, device), places in table.by_group.items():
            group = self.param_groups[index]
            stepper = Stepper(self._rules.of(group), index, group, device, self._options)
            jobs[stepper] = own = []
            for place in places:
                if (grad := grads[place]) is None:
                    continue
                info = table.params[place]
                weight, held = info.param, state[info.param]
                if table.has_dtensors:
                    weight, held = local(weight), {name: local(t) for name, t in held.items()}
                names, reduced = stepper.state_names(info.shape)
                moments = tuple(map(held.__getitem__, names))
                if reduced and not held.keys() >= reduced.keys():
                    raise KeyError(*reduced)
                master = held.get("remainder", held.get("master"))
                noise = noises.get(info.name) if noises else None
                own.append((info, ParamShard(weight, grad, held["step"], moments, master, noise)))
        return jobs

    def _update(
        self,
        table: ParamTable,
        jobs: dict[Stepper, list[Job]],
        decisions: Decisions,
        aliased: frozenset[str],
    ) -> None:
        for device, decision in decisions.items():
            here = (own for stepper, own in jobs.items() if stepper.device == device)
            if steps := [shard.step for own in here for _, shard in own]:
                table.backend(device).advance(steps, decision)

        portable, matrices = {}, {}
        for stepper, own in jobs.items():
            if isinstance(stepper.rule, MatrixRule):
                matrices[stepper] = own
            elif stepper.update.fused is None:
                portable[stepper] = own
            else:
                backend, decision = table.backend(stepper.device), decisions[stepper.device]
                for run in in_turn(own, aliased, lambda job: job[0].name):
                    if shards := [shard for _, shard in run if shard.weight.numel()]:
                        backend.update(stepper.update, shards, decision)
        state = vars(self)["state"]
        portable_step.run(portable, state, table, decisions)
        if self._rules.fallback is None:
            return
        for device, decision in decisions.items():
            with torch.autocast(device.type, enabled=False):
                self._matrix_step(table, device).run(matrices, state, decision, aliased)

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
            table.backends.update({device: Backend(device) for device in table.devices})
        if isinstance(rule, MatrixRule):
            # `auto` goes by the hardware, and all ranks must pack their buckets in one dtype.
            dtype = table.backend(table.home).ns_dtype(recipe_of(rule.config), 4096, 4096)
            if len(set(table.ranks.share(str(dtype)))) > 1:
                rule.config = dataclasses.replace(rule.config, ns_dtype="float32")
        self._ranks_agree = True


def _moved(decision: StepDecision, device: torch.device) -> StepDecision:
    return StepDecision(*(None if scalar is None else scalar.to(device) for scalar in decision))
