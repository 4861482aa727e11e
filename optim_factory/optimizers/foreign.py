"""Clipping and skipping for an optimizer that is not ours, through its own step hooks."""

from __future__ import annotations

import functools
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from optim_factory.distributed.layouts import local
from optim_factory.distributed.wrapping import Wrapping
from optim_factory.optimizers.guard import Guard
from optim_factory.optimizers.loss_scaling import read_loss_scale
from optim_factory.optimizers.model_watch import ModelWatch
from optim_factory.optimizers.options import Options
from optim_factory.optimizers.roster import Roster
from optim_kernels.selection import select

_Call = tuple[tuple[Any, ...], dict[str, Any]]


class StepHooks:
    """Clips `p.grad` in place. A step is skipped by hiding the gradients while it runs."""

    def __init__(self, options: Options, wrapping: Wrapping, watch: ModelWatch) -> None:
        self._options, self._wrapping, self._watch = options, wrapping, watch
        self._guard = Guard()
        self._roster: Roster | None = None
        self._hidden: list[tuple[Tensor, Tensor]] = []
        self._admitted: list[tuple[int, int]] | None = None
        self._depth = 0

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_roster": None}

    def install(self, optimizer: Optimizer) -> None:
        optimizer.register_step_pre_hook(self._before)
        optimizer.register_step_post_hook(self._after)
        vars(optimizer).update(self._attributes(optimizer))

    def _attributes(self, optimizer: Optimizer) -> dict[str, Any]:
        return {
            "grad_norm": self._guard.norm,
            "skipped_steps": self._guard.skipped,
            "__getstate__": functools.partial(self._state_with_hooks, optimizer),
        }

    def _state_with_hooks(self, optimizer: Optimizer) -> dict[str, Any]:
        """torch drops the hooks from a copy, which would then stop clipping in silence."""
        return {
            **type(optimizer).__getstate__(optimizer),
            **self._attributes(optimizer),
            "_optimizer_step_pre_hooks": OrderedDict(optim_factory=self._before),
            "_optimizer_step_post_hooks": OrderedDict(optim_factory=self._after),
        }

    def _before(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Call:
        # Where a subclass calls super().step(), torch runs the hooks a second time.
        nested = self._depth > 0 and self._admitted == _gradient_versions(optimizer)
        self._depth = self._depth + 1 if nested else 1
        if nested:
            return args, kwargs
        # A hook runs before the closure, which is what makes the gradients.
        if len(args) > 1 and callable(args[1]):
            args = (args[0], functools.partial(self._evaluate, optimizer, args[1]), *args[2:])
        elif callable(closure := kwargs.get("closure")):
            kwargs = {**kwargs, "closure": functools.partial(self._evaluate, optimizer, closure)}
        else:
            self._admit(optimizer)
        self._admitted = _gradient_versions(optimizer)
        return args, kwargs

    def _evaluate(self, optimizer: Optimizer, closure: Callable[[], Any]) -> Any:
        self._reveal()
        loss = closure()
        self._admit(optimizer)
        self._admitted = _gradient_versions(optimizer)
        return loss

    def _after(self, optimizer: Optimizer, *_: Any) -> None:
        self._depth -= 1
        if self._depth <= 0:
            self._reveal()

    def _reveal(self) -> None:
        for param, grad in self._hidden:
            param.grad = grad
        self._hidden = []

    @torch.no_grad()
    def _admit(self, optimizer: Optimizer) -> None:
        groups, roster, self._hidden = optimizer.param_groups, self._roster, []
        if roster is None or not roster.matches(groups):
            roster = self._roster = Roster(groups, self._wrapping, select, roster)
        grads = roster.gradients()
        self._watch.check(roster.members, grads)
        for member, grad in zip(roster.members, grads, strict=True):
            if grad is not None:
                member.param.grad = grad.coalesce() if grad.is_sparse else grad
        values = [_values(member.param.grad) for member in roster.members]
        loss = read_loss_scale(optimizer)
        gate = self._guard.decide(roster, values, groups, self._options, loss)
        self._guard.settled()
        vars(optimizer).update(self._attributes(optimizer))
        if gate is None or (gate.skip is not None and gate.skip):
            for member in roster.members:
                if member.param.grad is not None:
                    self._hidden.append((member.param, member.param.grad))
                    member.param.grad = None
        elif gate.scale is not None:
            # An optimizer that was handed the loss scale takes it out by itself.
            clip = gate.scale if loss.scale is None else gate.scale * loss.scale.reshape(())
            for tensor in values:
                if tensor is not None:
                    tensor.mul_(clip.to(tensor.device))


def _values(grad: Tensor | None) -> Tensor | None:
    """A dense, real view of this rank's part."""
    if grad is None:
        return None
    dense = local(grad) if grad.layout == torch.strided else grad.values()
    return torch.view_as_real(dense) if dense.is_complex() else dense


def _gradient_versions(optimizer: Optimizer) -> list[tuple[int, int]]:
    grads = (param.grad for group in optimizer.param_groups for param in group["params"])
    return [(id(grad), grad._version) for grad in grads if grad is not None]
