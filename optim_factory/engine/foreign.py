"""Clipping and skipping for an optimizer that is not ours, through its own step hooks."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from optim_factory._compat import hook_attributes, local, step_depth
from optim_factory.config import OptimizerConfig
from optim_factory.distributed.wrapping import Wrapping
from optim_factory.engine.checkpoint import foreign as saving
from optim_factory.engine.guard import Guard
from optim_factory.engine.loss_scaling import read_loss_scale
from optim_factory.engine.model_watch import ModelWatch
from optim_factory.engine.options import Options
from optim_factory.engine.storage import check_gradients
from optim_factory.engine.table import Group, ParamTable
from optim_factory.errors import ConfigError
from optim_kernels.selection import select

_Call = tuple[tuple[Any, ...], dict[str, Any]]


def refuse_engine_options(config: OptimizerConfig, options: Options) -> None:
    """Hooks cannot change how another optimizer rounds or decays."""
    for key in ("precision", "cautious_weight_decay"):
        if (value := getattr(options, key)) != getattr(Options, key):
            raise ConfigError(
                f"only rules have it, and {config.optimizer_type} is an optimizer of its own",
                fix="Remove the key, or write the update as a Rule.",
                key=f"optimizer.{key}",
                value=value,
            )


class StepHooks:
    """Clips `p.grad` in place. A step is skipped by hiding the gradients while it runs.

    Nothing here holds the optimizer strongly, so `del` frees it.
    """

    def __init__(self, options: Options, wrapping: Wrapping, watch: ModelWatch) -> None:
        self._options, self._wrapping, self._watch = options, wrapping, watch
        self._guard = Guard()
        self.__setstate__({})

    def __getstate__(self) -> dict[str, Any]:
        return {key: vars(self)[key] for key in ("_options", "_wrapping", "_watch", "_guard")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._table: ParamTable | None = None
        self._live_groups: list[Group] = []
        self._hidden: list[tuple[Tensor, Tensor]] = []
        self._groups_before: list[tuple[Group, Group]] = []

    def install(self, optimizer: Optimizer) -> None:
        for kind, hook in self._hooks().items():
            getattr(optimizer, f"register_{kind}_hook")(hook)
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
        attributes = {"grad_norm": self._guard.norm, "skipped_steps": self._guard.skipped}
        methods: dict[str, Any] = {"__getstate__": self._get_state}
        if type(optimizer).load_state_dict is not Optimizer.load_state_dict:
            methods["__setstate__"] = self._set_state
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
        self._live_groups = optimizer.param_groups
        optimizer.__class__.__setstate__(optimizer, state)
        self._after_load(optimizer)

    def _after_load(self, optimizer: Optimizer) -> None:
        self._guard.skipped = saving.skips_in(optimizer.param_groups, self._guard.skipped)
        saving.restore(optimizer.param_groups, self._live_groups, self._guard.skipped)
        self._publish(optimizer)

    def _on_save(self, optimizer: Optimizer, packed: dict[str, Any]) -> dict[str, Any]:
        return saving.finish(packed, self._guard.skipped)

    def _on_load(self, optimizer: Optimizer, packed: dict[str, Any]) -> None:
        self._guard.skipped, self._live_groups = saving.skips_beside(packed), optimizer.param_groups

    def _before(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Call:
        # Where a subclass calls super().step(), torch runs the hooks a second time.
        if step_depth(optimizer) > 1:
            return args, kwargs
        self._hidden, self._groups_before = [], []  # The last step may have raised.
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
        if step_depth(optimizer) <= 1:
            self._reveal()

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
        grads = table.gradients()
        self._watch.check(table.params, grads)
        for info, grad in zip(table.params, grads, strict=True):
            if grad is not None:
                info.param.grad = grad.coalesce() if grad.is_sparse else grad
        values = [_values(info.param.grad) for info in table.params]
        check_gradients(table.params, values)
        loss = read_loss_scale(optimizer)
        decision = self._guard.decide(table, values, groups, self._options, loss)
        self._guard.settled()
        self._publish(optimizer)
        if decision is None or (decision.skip is not None and decision.skip):
            saving.count_skips(groups, self._guard.skipped)
            self._groups_before = [(group, dict(group)) for group in groups]
            for info in table.params:
                if info.param.grad is not None:
                    self._hidden.append((info.param, info.param.grad))
                    info.param.grad = None
        elif (scale := decision.scale) is not None:
            # An optimizer that was handed the loss scale takes it out by itself.
            clip = scale if loss.scale is None else scale * loss.scale.reshape(())
            for tensor in values:
                if tensor is not None:
                    tensor.mul_(clip.to(tensor.device))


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
    dense = local(grad) if grad.layout == torch.strided else grad.values()
    return torch.view_as_real(dense) if dense.is_complex() else dense
