"""The one optimizer class. It gives torch's interface to four parts and to the checkpoints."""

from __future__ import annotations

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import ParamsT

from optim_factory._compat import (
    UnscalesInStep,
    disable_dynamo,
    load_with_hooks,
    profiled,
    save_with_hooks,
)
from optim_factory.checkpoint import loading, saving
from optim_factory.checkpoint.pickling import pickled_run, unpickled_run
from optim_factory.optimizer.grads.clipper import GradientClipper
from optim_factory.optimizer.grads.loss_scaling import read_loss_scale
from optim_factory.optimizer.params.edits import GroupEdits
from optim_factory.optimizer.params.parameters import Parameters
from optim_factory.optimizer.params.table import Group
from optim_factory.optimizer.run import AnyRun, RuleRun
from optim_factory.optimizer.state.average import AveragedWeights
from optim_factory.optimizer.state.specs import average_decay
from optim_factory.optimizer.state.store import StateStore
from optim_factory.optimizer.step.backward import BackwardStep
from optim_factory.optimizer.step.backward_checks import check_at_build
from optim_factory.optimizer.step.stats import read_stats
from optim_factory.optimizer.step.updater import Updater
from optim_factory.rules.base import Rule


class RuleOptimizer(UnscalesInStep, Optimizer):
    """Runs a `Rule`. `build_optimizer` returns one for every type that is not someone else's class.

    It is a `torch.optim.Optimizer` that clips, and skips overflows, inside `step()`.
    """

    rule_class: ClassVar[type[Rule]]
    """Set in the subclass that carries a rule's name."""

    def __init__(
        self, params: ParamsT, run: RuleRun, lr: float | Tensor, switches: Group | None = None
    ) -> None:
        self._assemble(run)
        super().__init__(params, {**run.rules.defaults(), "lr": lr, **(switches or {})})
        run.edits = GroupEdits()  # Groups given to the constructor were not split from one another.
        run.rules.check(run.options)
        check_at_build(run)

    def _assemble(self, run: RuleRun) -> None:
        self.optim_factory_run = run
        self._params = Parameters(run)
        self._clipper = GradientClipper(run)
        self._state = StateStore(run, self._params)
        self._updater = Updater(run, self._state)
        self._backward = BackwardStep(run, self._params, self._clipper, self._state, self._updater)

    def attach(self, run: AnyRun) -> None:
        """Takes what only `build_optimizer` knows, and refuses now what the first step would."""
        built, held = self.optim_factory_run, self._state.held
        built.rules.check(run.options)
        self._assemble(dataclasses.replace(run, rules=built.rules, views=built.views))  # type: ignore[arg-type]
        self._state.held = held
        # The table is not kept, since a trainer may yet replace the weights that it holds.
        check_at_build(run, table := self._state.new_table(self.param_groups))
        self._params.register(self.param_groups, table)
        self._params.note_groups(self.param_groups)
        self._backward.watch(self, self.param_groups)

    @disable_dynamo
    def step(self, closure: Callable[[], Any] | None = None, **scaler: Any) -> Any:
        """Updates the weights, and returns what the closure returned. `p.grad` is only read.

        Under `step_in_backward` it ends the update that `backward()` began, and frees `p.grad`.

        Args:
            closure: Computes the loss and the gradients. It runs first.
            scaler: torch-npu's `GradScaler` passes itself in as `grad_scaler`.
        """
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        run, groups = self.optim_factory_run, self.param_groups
        with torch.no_grad():
            # Whatever can refuse the step comes before the first write.
            run.progress.require_whole()
            loss_scale = read_loss_scale(self, **scaler)
            if run.options.step_in_backward:
                self._backward.finish(self, loss_scale)
                return loss
            run.begin_update(self)
            table = self._state.before_step(groups)
            self._updater.agree_with_other_ranks(table)
            rules, grads = run.rules.of_each(groups), self._params.gradients(table, groups)
            work = self._updater.prepare(table, groups, rules, grads)
            with profiled("optim_factory.norm"):
                decisions = self._clipper.decide(table, groups, grads, loss_scale, rules)
            with run.progress.changing("step()"):
                self._updater.finish(table, self._updater.apply(work, decisions, loss_scale.scale))
                run.progress.update += 1
        return loss

    def add_param_group(self, param_group: Group) -> None:
        """Adds parameters. Those of the model are planned like the rest.

        Args:
            param_group: `params`, and any settings that shall overrule the plan's.
        """
        first = len(self.param_groups)
        self._params.add_group(param_group, self.param_groups, self.defaults)
        self._state.is_complete = False
        self._backward.watch(self, self.param_groups[first:])

    def zero_grad(self, set_to_none: bool = True) -> None:
        """As torch's. Under `step_in_backward` it also hooks parameters that a trainer swapped in.

        Args:
            set_to_none: Free the gradients, rather than fill them with zeros.
        """
        self._backward.require_idle("zero_grad()")
        super().zero_grad(set_to_none)
        if self.optim_factory_run.options.step_in_backward:
            self._backward.watch(self, self.param_groups)

    @property
    def state(self) -> defaultdict[Tensor, Any]:
        """Allocated when it is first read, and complete from then on.

        DCP takes a real step on an optimizer whose state is empty; yet at construction the
        parameters may still be swapped or on the meta device.
        """
        return self._state.completed(self.param_groups)

    @state.setter
    def state(self, value: defaultdict[Tensor, Any]) -> None:
        self._state.held = value

    @disable_dynamo
    def state_dict(self) -> dict[str, Any]:
        """Plain data, in the format of docs/reference/checkpoints.md. It involves no other rank."""
        run = self.optim_factory_run
        self._backward.require_idle("state_dict()")
        return save_with_hooks(self, lambda: saving.save(run, self.param_groups, self._state))

    @disable_dynamo
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Resumes.

        Args:
            state_dict: What `state_dict()` returned, here or on torch's AdamW, Adam or Muon.

        Raises:
            CheckpointError: The checkpoint does not fit. Nothing has changed.
        """
        parts = self.optim_factory_run, self.param_groups, self._params, self._state
        load_with_hooks(self, state_dict, functools.partial(loading.load, *parts))
        self._backward.abandon()

    @property
    def algorithm(self) -> str:
        """The rule's name in checkpoints."""
        return self.optim_factory_run.rules.main.name

    @property
    def grad_norm(self) -> float | None:
        """The last global norm before clipping; None where neither clipping nor skipping is on."""
        return self.optim_factory_run.progress.settled().grad_norm

    @property
    def skipped_steps(self) -> int:
        """How many steps were skipped for a NaN or inf gradient, or as spikes."""
        return self.optim_factory_run.progress.settled().skipped

    @property
    def kernels(self) -> dict[str, dict[str, int]]:
        """Operation → kernel → how many tensors or matrices it has handled."""
        return self.optim_factory_run.backends.kernels()

    @property
    def ema_weights(self) -> Callable[[], AbstractContextManager[None]]:
        """Inside `with optimizer.ema_weights():` the model holds the average of its weights.

        The live weights come back whatever happens. The attribute exists only where an average
        is kept: under `weight_average`, or `ema_adamw`.
        """
        run = self.optim_factory_run
        if average_decay(run.rules.main, run.options) is None:
            raise AttributeError("No average of the weights is kept. Set `weight_average`.")
        return functools.partial(self._state.average.swapped_in, self, run.planner.model)

    @property
    def optim_factory_average(self) -> AveragedWeights:
        return self._state.average

    def stats(self) -> dict[str, Any]:
        """The norms of the last update that `track_stats` measured; empty before the first.

        `groups` and `params` map each name to its `grad_norm` before clipping, its `update_norm`
        and its `weight_norm`, over all shards. `update` counts from 1. It involves no other rank.
        """
        return read_stats(self._updater.stats, self.optim_factory_run.options.track_stats)

    def unscales_in_step(self) -> bool:
        return self._clipper.answer_scaler(self.param_groups)

    def __getstate__(self) -> dict[str, Any]:
        self._backward.require_idle("A copy of the optimizer")
        self._state.average.start_missing(self._state.held)
        return {**super().__getstate__(), **pickled_run(self.optim_factory_run, self.param_groups)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        run, state = unpickled_run(state, self.rule_class)
        self._assemble(run)
        self._state.unpickled = state.pop("state")
        super().__setstate__(state)
        self.defaults.pop("differentiable")  # torch adds it, and it would become a group key.
        self._params.register(self.param_groups)
        self._backward.watch(self, self.param_groups)
