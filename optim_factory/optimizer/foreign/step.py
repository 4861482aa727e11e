"""The work around the step of another package's optimizer.

`p.grad` is clipped in place, and a step is skipped by hiding the gradients while it runs.
"""

from __future__ import annotations

import functools
import types
import weakref
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import Tensor
from torch.optim import Optimizer

from optim_factory._compat import UNSCALES_IN_STEP, disable_dynamo, local
from optim_factory.call_stack import in_dcps_dummy_step
from optim_factory.optimizer.foreign.average import ForeignAverage
from optim_factory.optimizer.grads.clipper import GradientClipper
from optim_factory.optimizer.grads.loss_scaling import (
    LossScale,
    must_unscale_for,
    read_loss_scale,
    take_loss_scale,
)
from optim_factory.optimizer.params.parameters import Parameters
from optim_factory.optimizer.params.storage import check_gradients
from optim_factory.optimizer.params.table import Group, real, with_storage
from optim_factory.optimizer.run import AnyRun
from optim_factory.optimizer.step.stats import NormMeter, Stats, read_stats

_SCHEDULED = {"lr", "initial_lr"}


class ForeignStep:
    """It is given the optimizer at each call, so that `del optimizer` frees the state at once."""

    def __init__(self, run: AnyRun) -> None:
        self.run, self.params, self.average = run, Parameters(run), ForeignAverage(run)
        self._stats: Stats | None = None
        self._clipper = GradientClipper(run)
        self._hidden: list[tuple[Tensor, Tensor]] = []
        self._groups_before: list[tuple[Group, Group]] = []
        self._is_writing = False
        self._loss_scale: LossScale | None = None
        """Of this step, where we unscale in place of the scaler or the class."""
        self._measuring: tuple[NormMeter, list[Tensor]] | None = None

    def attributes(self, optimizer: Optimizer) -> dict[str, Any]:
        """Those that `RuleOptimizer` documents, as far as the options have them."""
        run, period = self.run, self.run.options.track_stats
        found: dict[str, Any] = {
            "grad_norm": run.progress.grad_norm,
            "skipped_steps": run.progress.skipped,
            "optim_factory_average": self.average,
        }
        if run.options.weight_average:
            model = run.planner.model
            found["ema_weights"] = functools.partial(self.average.swapped_in, optimizer, model)
        if period:
            found["stats"] = lambda: read_stats(self._stats, period)
        if must_unscale_for(optimizer, run.wrapping):
            found[UNSCALES_IN_STEP] = True
        return found

    def take(
        self, optimizer: Optimizer, step: Callable[..., Any], args: Any, kwargs: dict[str, Any]
    ) -> Any:
        """Calls `step`, the optimizer's own method, with these arguments."""
        if not optimizer.state and in_dcps_dummy_step():
            return self._fill_state(optimizer, functools.partial(step, optimizer, *args, **kwargs))
        try:
            args, kwargs = self.begin(optimizer, args, kwargs)
            loss = step(optimizer, *args, **kwargs)
            self.finish(optimizer)
        except (KeyboardInterrupt, SystemExit):  # An error is more likely the class's own refusal.
            if self._is_writing:
                self.run.progress.unfinished = "step()"
            raise
        finally:
            self._reveal()
        return loss

    def _fill_state(self, optimizer: Any, step: Callable[[], Any]) -> Any:
        """DCP's dummy step. A schedule-free optimizer would refuse it in evaluation mode."""
        if is_evaluating := optimizer.param_groups[0].get("train_mode") is False:
            optimizer.train()
        self.average.before_update(optimizer)
        loss = step()
        self.average.after_update(optimizer, is_dummy=True)
        if is_evaluating:
            optimizer.eval()
        return loss

    def wrap_own_step(self, optimizer: Optimizer) -> None:
        """A `step` on the instance, such as one of torch's schedulers sets, hides the class's."""
        own, alive = optimizer.step, weakref.ref(optimizer)

        @functools.wraps(own)
        def step(_: Optimizer, *args: Any, **kwargs: Any) -> Any:
            return self.take(
                cast(Optimizer, alive()), lambda _, *a, **k: own(*a, **k), args, kwargs
            )

        vars(optimizer)["step"] = types.MethodType(step, weakref.proxy(optimizer))

    def begin(self, optimizer: Optimizer, args: Any, kwargs: dict[str, Any]) -> tuple[Any, Any]:
        """Clips now or, where there is a closure, returns the arguments with one that clips."""
        self._is_writing = False
        self.run.progress.require_whole()
        self.average.before_step(optimizer.state)
        self._measuring = self._loss_scale = None
        if must_unscale_for(optimizer, self.run.wrapping):
            self._loss_scale = take_loss_scale(optimizer, kwargs)
        if args and callable(args[0]):
            return (functools.partial(self._evaluate, optimizer, args[0]), *args[1:]), kwargs
        if callable(closure := kwargs.get("closure")):
            return args, {
                **kwargs,
                "closure": functools.partial(self._evaluate, optimizer, closure),
            }
        self._clip_or_hide(optimizer)
        return args, kwargs

    @disable_dynamo
    def finish(self, optimizer: Optimizer) -> None:
        self._reveal()
        progress = self.run.progress
        with progress.changing("step()"):
            self.average.after_update(optimizer)
            progress.update += 1
        if self._measuring and (table := self.params.table):
            (meter, weights), self._measuring = self._measuring, None
            for row, (info, before) in enumerate(zip(table.params, weights, strict=True)):
                meter.add_update(row, before, local(info.param).detach())
            self._stats = meter.finish(progress.update, optimizer.param_groups)

    def _evaluate(self, optimizer: Optimizer, closure: Callable[[], Any]) -> Any:
        self._reveal()
        loss = closure()
        self._clip_or_hide(optimizer)
        return loss

    @disable_dynamo
    @torch.no_grad()
    def _clip_or_hide(self, optimizer: Optimizer) -> None:
        run, groups, table = self.run, optimizer.param_groups, self.params.table
        if table is None or not table.matches(groups):
            table = self.params.table = self.params.new_table(groups)
        run.begin_update(optimizer)
        grads = [with_storage(grad) for grad in table.gradients()]
        self.params.watch.check(table.params, grads)
        for info, grad in zip(table.params, grads, strict=True):
            if grad is not None:
                info.param.grad = grad.coalesce() if grad.is_sparse else grad
        if run.progress.has_stages:
            self._hide([group for group in groups if not run.is_training(group)])
        values = [_values(info.param.grad) for info in table.params]
        check_gradients(table.params, values, range(len(values)))
        loss = self._loss_scale or read_loss_scale(optimizer)
        if run.options.measures(run.progress.update) and not self._measuring:
            weights = [local(info.param).detach().clone() for info in table.params]
            self._measuring = NormMeter(table, values, loss.scale), weights
        decisions = self._clipper.decide(table, groups, values, loss)
        run.progress.settled()
        if decisions is None or (decisions[0].skip is not None and decisions[0].skip):
            self._reveal()
            self._hide(groups)
        else:
            for info, tensor in zip(table.params, values, strict=True):
                if tensor is not None and (scale := decisions[info.group].scale) is not None:
                    # An optimizer that was handed the loss scale takes it out by itself.
                    if loss.scale is not None and not self._loss_scale:
                        scale = scale * loss.scale.reshape(())
                    tensor.mul_(scale.to(tensor.device))
        self.average.before_update(optimizer)
        self._is_writing = True

    def _hide(self, groups: Sequence[Group]) -> None:
        self._groups_before = [(group, dict(group)) for group in groups]
        for param in (param for group in groups for param in group["params"]):
            if param.grad is not None:
                self._hidden.append((param, param.grad))
                param.grad = None

    def _reveal(self) -> None:
        """Restores the hidden gradients, and their groups, in which some classes count steps."""
        for param, grad in self._hidden:
            param.grad = grad
        for group, before in self._groups_before:
            for key in group.keys() - before.keys() - _SCHEDULED:
                del group[key]
            group.update({key: before[key] for key in before.keys() - _SCHEDULED})
        self._hidden, self._groups_before = [], []


def _values(grad: Tensor | None) -> Tensor | None:
    """A dense, real view of this rank's part."""
    if grad is None:
        return None
    return real(local(grad) if grad.layout == torch.strided else grad.coalesce().values())
