"""Clipping, skipping and recipes for an optimizer that is not ours, through its own hooks."""

from __future__ import annotations

import dataclasses
import functools
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from optim_factory._compat import hook_attributes, is_dcps_first_step, local, step_depth
from optim_factory.checkpoint import RECORD, as_template
from optim_factory.checkpoint import foreign as saving
from optim_factory.checkpoint.settings import record_groups
from optim_factory.checkpoint.template import unpack_groups
from optim_factory.distributed.wrapping import Wrapping
from optim_factory.optimizer.foreign.checks import planned_as_one
from optim_factory.optimizer.grads.clipping import Guard, Step
from optim_factory.optimizer.grads.loss_scaling import read_loss_scale
from optim_factory.optimizer.options import Options
from optim_factory.optimizer.params.groups import listed_group
from optim_factory.optimizer.params.model_watch import ModelWatch
from optim_factory.optimizer.params.replanning import Replanner
from optim_factory.optimizer.params.split_groups import name_pieces
from optim_factory.optimizer.params.storage import check_gradients
from optim_factory.optimizer.params.table import Group, ParamTable, real, with_storage
from optim_factory.optimizer.state.average import (
    AveragedWeights,
    HookedAverage,
    drop_hooked_average,
)
from optim_factory.optimizer.step.stats import NormMeter, Stats, read_stats
from optim_factory.optimizer.timeline import Timeline
from optim_kernels.backends.selection import select

_COPIED = ("_options", "_wrapping", "_watch", "_guard", "_timeline")
_Call = tuple[tuple[Any, ...], dict[str, Any]]


class StepHooks:
    """Clips `p.grad` in place. A step is skipped by hiding the gradients while it runs.

    Nothing here holds the optimizer strongly, so `del` frees it.
    """

    def __init__(
        self,
        options: Options,
        wrapping: Wrapping,
        watch: ModelWatch,
        planner: Replanner,
        timeline: Timeline,
    ) -> None:
        self._options, self._wrapping, self._watch = options, wrapping, watch
        self._guard = Guard()
        self.__setstate__({"_timeline": timeline, "_planner": planner})

    def __getstate__(self) -> dict[str, Any]:
        return {key: vars(self)[key] for key in _COPIED}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._timeline: Timeline = state.get("_timeline") or Timeline()
        self._planner: Replanner | None = state.get("_planner")
        self._table: ParamTable | None = None
        self._live_groups: list[Group] = []
        self._beside: dict[str, Any] = {}
        self._hidden: list[tuple[Tensor, Tensor]] = []
        self._groups_before: list[tuple[Group, Group]] = []
        self._averaged = AveragedWeights()
        average = self._options.weight_average
        self._average = HookedAverage(average) if average else None
        self._measuring: tuple[NormMeter, list[Tensor]] | None = None
        self._stats: Stats | None = None
        self._is_dry_run = False

    def install(self, optimizer: Optimizer) -> None:
        for kind, hook in self._hooks().items():
            getattr(optimizer, f"register_{kind}_hook")(hook)
        if self._options.skip_spikes or self._timeline.has_stages:
            saving.add_record(optimizer.param_groups)
        self._write_progress(optimizer.param_groups)
        self._publish(optimizer)

    def _hooks(self) -> dict[str, Callable[..., Any]]:
        return {
            "step_pre": self._before,
            "step_post": self._after,
            "state_dict_post": self._on_save,
            "load_state_dict_pre": self._on_load,
            "load_state_dict_post": self._after_load,
        }

    def _attributes(self, optimizer: Optimizer, bind: Callable[..., Any]) -> dict[str, Any]:
        attributes: dict[str, Any] = {"grad_norm": self._guard.norm, "_timeline": self._timeline}
        attributes["skipped_steps"] = self._guard.skipped
        methods: dict[str, Any] = {"__getstate__": self._get_state, "add_param_group": self._add}
        if self._average:
            methods["ema_weights"] = self._ema_weights
        if self._options.track_stats:
            methods["stats"] = self._read_stats
        if type(optimizer).load_state_dict is not Optimizer.load_state_dict:
            methods["__setstate__"] = self._set_state
            methods |= {"load_state_dict": self._load} if self._average else {}
        return attributes | {name: bind(method, optimizer) for name, method in methods.items()}

    def _publish(self, optimizer: Optimizer) -> None:
        vars(optimizer).update(self._attributes(optimizer, _bind_weakly))

    def _get_state(self, alive: weakref.ref[Optimizer]) -> dict[str, Any]:
        """torch drops the hooks from a copy, which would then stop clipping in silence."""
        optimizer: Any = alive()
        ours = hook_attributes(**self._hooks()) | self._attributes(optimizer, _Rebound)
        return {**optimizer.__class__.__getstate__(optimizer), **ours}

    def _set_state(self, alive: weakref.ref[Optimizer], state: dict[str, Any]) -> None:
        """A `load_state_dict` of its own may run no hooks, as bitsandbytes' does. It ends here."""
        optimizer: Any = alive()
        if self._live_groups is not optimizer.param_groups and "param_groups" in state:
            state = {**state, "param_groups": self._to_load(optimizer, state["param_groups"])}
        optimizer.__class__.__setstate__(optimizer, state)
        self._after_load(optimizer)

    def _load(self, alive: weakref.ref[Optimizer], state_dict: Any, **keys: Any) -> Any:
        """Such a one would not show us the averages before it casts them."""
        optimizer: Any = alive()
        assert self._average
        self._average.before_load(state_dict)
        return optimizer.__class__.load_state_dict(optimizer, state_dict, **keys)

    def _add(self, alive: weakref.ref[Optimizer], param_group: Group) -> None:
        """torch wants names on every group or on none, and the plan has named the others."""
        optimizer: Any = alive()
        groups = optimizer.param_groups
        group = planned_as_one(listed_group(param_group), optimizer, self._planner)
        param_group.update(group)  # torch appends the very dict that it is given.
        if groups and RECORD in groups[0]:
            saving.add_record([param_group])
        optimizer.__class__.add_param_group(optimizer, param_group)
        name_pieces(optimizer.param_groups, self._options, self._timeline)
        record_groups(self._timeline, optimizer.param_groups, 1)

    def _ema_weights(self, alive: weakref.ref[Optimizer]) -> AbstractContextManager[None]:
        optimizer: Any = alive()
        return self._averaged.swapped_in(optimizer, self._watch.model)

    def _read_stats(self, alive: weakref.ref[Optimizer]) -> dict[str, Any]:
        return read_stats(self._stats, self._options.track_stats)

    def _progress(self) -> dict[str, Any]:
        return {"update": self._timeline.update, **self._guard.progress(self._options)}

    def _write_progress(self, groups: list[Group]) -> None:
        """For a `state_dict()` of its own that runs no hooks."""
        saving.write_progress(groups, self._progress(), self._timeline.start)

    def _on_save(self, optimizer: Optimizer, packed: dict[str, Any]) -> dict[str, Any]:
        packed = saving.finish(packed, self._progress(), self._timeline.start)
        if self._timeline.update or not (self._timeline.has_stages or self._average):
            return packed
        # torch keeps no state for a group that is still waiting.
        configs = enumerate(map(self._timeline.config_of, optimizer.param_groups))
        waiting = [index for index, config in configs if config and config.start_step]
        return as_template(packed, waiting, can_regroup=False)

    def _on_load(self, optimizer: Optimizer, packed: dict[str, Any]) -> None:
        self._beside = saving.progress_beside(packed)
        packed["param_groups"] = self._to_load(optimizer, unpack_groups(packed["param_groups"])[0])
        if self._average:
            self._average.before_load(packed)

    def _to_load(self, optimizer: Optimizer, saved: list[Group]) -> list[Group]:
        self._live_groups = optimizer.param_groups
        return saving.resume_settings(saved, self._live_groups, self._beside, self._timeline)

    def _after_load(self, optimizer: Optimizer) -> None:
        groups = optimizer.param_groups
        progress = self._beside | saving.progress_in(groups)
        self._guard.resume(progress)
        self._timeline.update = progress.get("update", self._timeline.update)
        saving.restore(groups, self._live_groups)
        self._write_progress(groups)
        if self._average:
            self._average.after_load(optimizer)
        else:
            drop_hooked_average(optimizer)
        self._publish(optimizer)

    def _before(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Call:
        # Where a subclass calls super().step(), torch runs the hooks a second time.
        if step_depth(optimizer) > 1:
            return args, kwargs
        self._hidden, self._groups_before = [], []  # The last step may have raised.
        self._measuring = None
        self._averaged.before_step(optimizer.state)
        self._is_dry_run = not optimizer.state and is_dcps_first_step()
        # A hook runs before the closure, which is what makes the gradients.
        if len(args) > 1 and callable(args[1]):
            args = (args[0], functools.partial(self._evaluate, optimizer, args[1]), *args[2:])
        elif callable(closure := kwargs.get("closure")):
            kwargs = {**kwargs, "closure": functools.partial(self._evaluate, optimizer, closure)}
        else:
            self._clip_or_hide(optimizer)
        return args, kwargs

    def _evaluate(self, optimizer: Optimizer, closure: Callable[[], Any]) -> Any:
        self._reveal()
        loss = closure()
        self._clip_or_hide(optimizer)
        return loss

    def _after(self, optimizer: Optimizer, *_: Any) -> None:
        if step_depth(optimizer) > 1:
            return
        self._reveal()
        if self._average:
            self._average.after_step(optimizer, counts=not self._is_dry_run)
        if self._is_dry_run:
            return
        self._timeline.end_update()
        if self._measuring and self._table:
            (meter, weights), self._measuring = self._measuring, None
            for row, (info, before) in enumerate(zip(self._table.params, weights, strict=True)):
                meter.add_update(row, before, local(info.param).detach())
            self._stats = meter.finish(self._timeline.update, optimizer.param_groups)

    def _reveal(self) -> None:
        """Also undoes what a skipped step did to the groups, where some keep their step count."""
        for param, grad in self._hidden:
            param.grad = grad
        for group, before in self._groups_before:
            for key in group.keys() - before.keys() - {"lr", "initial_lr"}:
                del group[key]
            group.update({key: before[key] for key in before.keys() - {"lr", "initial_lr"}})
        self._hidden, self._groups_before = [], []

    @torch.no_grad()
    def _clip_or_hide(self, optimizer: Optimizer) -> None:
        groups, table = optimizer.param_groups, self._table
        if table is None or not table.matches(groups):
            table = self._table = ParamTable(groups, self._wrapping, select, table)
        self._timeline.begin_update(optimizer)
        grads = [with_storage(grad) for grad in table.gradients()]
        self._watch.check(table.params, grads)
        for info, grad in zip(table.params, grads, strict=True):
            if grad is not None:
                info.param.grad = grad.coalesce() if grad.is_sparse else grad
        if self._timeline.has_stages and not self._is_dry_run:
            self._hide([group for group in groups if not self._timeline.is_active(group)])
        values = [_values(info.param.grad) for info in table.params]
        check_gradients(table.params, values, range(len(values)))
        loss, holds_matrices = read_loss_scale(optimizer), ["matrices" in g for g in groups]
        options = self._options
        if self._is_dry_run:
            options = dataclasses.replace(options, skip_spikes=None, track_stats=False)
        if options.measures(self._timeline.update) and not self._measuring:
            weights = [local(info.param).detach().clone() for info in table.params]
            self._measuring = NormMeter(table, values, loss.scale), weights
        decisions = self._guard.decide(
            Step(table, values, groups, holds_matrices, options, self._timeline, loss)
        )
        self._guard.settled()
        self._publish(optimizer)
        if decisions is None or (decisions[0].skip is not None and decisions[0].skip):
            self._reveal()
            self._write_progress(groups)
            self._hide(groups)
        else:
            for info, tensor in zip(table.params, values, strict=True):
                if tensor is not None and (scale := decisions[info.group].scale) is not None:
                    # An optimizer that was handed the loss scale takes it out by itself.
                    clip = scale if loss.scale is None else scale * loss.scale.reshape(())
                    tensor.mul_(clip.to(tensor.device))
        if self._average:
            stepped = (info.param for info in table.params if info.param.grad is not None)
            self._average.before_step(optimizer, stepped)

    def _hide(self, groups: list[Group]) -> None:
        self._groups_before = [(group, dict(group)) for group in groups]
        for param in (param for group in groups for param in group["params"]):
            if param.grad is not None:
                self._hidden.append((param, param.grad))
                param.grad = None


class _Rebound:
    """Copies and unpickles as `method`, given a weak reference to the optimizer's copy."""

    def __init__(self, method: Callable[..., Any], optimizer: Optimizer) -> None:
        self._method, self._optimizer = method, optimizer

    def __call__(self, *arguments: Any) -> Any:
        return _bind_weakly(self._method, self._optimizer)(*arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        return _bind_weakly, (self._method, self._optimizer)


def _bind_weakly(method: Callable[..., Any], optimizer: Optimizer) -> Callable[..., Any]:
    return functools.partial(method, weakref.ref(optimizer))


def _values(grad: Tensor | None) -> Tensor | None:
    """A dense, real view of this rank's part."""
    if grad is None:
        return None
    return real(local(grad) if grad.layout == torch.strided else grad.values())
