"""Optimizers that earlier releases pickled. `checkpoint.migrations` reads their attributes."""

from __future__ import annotations

from collections import OrderedDict
from typing import Any

from torch.optim import Optimizer

from optim_factory._compat import hook_attribute
from optim_factory.checkpoint.pickling import unpickled_run
from optim_factory.optimizer.classes import (
    extend,
    extended_class,
    optimizer_class,
    unpickle_optimizer,
)
from optim_factory.registry import OPTIMIZERS

_FIRST_ATTRIBUTES = ("grad_norm", "skipped_steps", "__getstate__")


class Attributes:
    """Stands for an object of a class that is gone, and only holds what was pickled of it."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments


class StepHooks(Attributes):
    """Another package's optimizer held methods of this class, as its hooks and its attributes."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return self


def _bind_weakly(hooks: StepHooks, optimizer: Optimizer) -> StepHooks:
    """pickle calls this before it sets the optimizer's state, so the extended class takes that."""
    optimizer.__class__ = extended_class(type(optimizer))
    return hooks


class FirstStepHooks(Attributes):
    """Commit 4223888's pickle never shows us the optimizer, so its next step extends it."""

    def _before(self, optimizer: Any, args: Any, kwargs: Any) -> Any:
        hooks, state = {hook_attribute("step_pre"): {"optim_factory": self}}, vars(optimizer)
        run, _ = unpickled_run({**state, **hooks}, None)
        for name in _FIRST_ATTRIBUTES:
            del state[name]
        _drop_hook(optimizer, "step_pre")
        extend(optimizer, run)
        rest, kwargs = optimizer.optim_factory_step.begin(optimizer, args[1:], kwargs)
        return (optimizer, *rest), kwargs

    def _after(self, optimizer: Any, *_: Any) -> None:
        _drop_hook(optimizer, "step_post")
        optimizer.optim_factory_step.finish(optimizer)

    def _state_with_hooks(self, optimizer: Any) -> dict[str, Any]:
        state: dict[str, Any] = optimizer.__class__.__getstate__(optimizer)
        for kind, hook in (("step_pre", self._before), ("step_post", self._after)):
            state[hook_attribute(kind)] = OrderedDict(optim_factory=hook)
        return state | {name: vars(optimizer)[name] for name in _FIRST_ATTRIBUTES}


def _drop_hook(optimizer: Optimizer, kind: str) -> None:
    """In a new dict, since torch is walking the old one."""
    hooks = getattr(optimizer, hook_attribute(kind)).items()
    setattr(
        optimizer, hook_attribute(kind), OrderedDict(h for h in hooks if h[0] != "optim_factory")
    )


_GONE = """
    factory._Replanner optimizers.clip_watch.ClipWatch optimizers.guard.Guard
    optimizers.model_watch.ModelWatch optimizers.options.Options
    engine.clip_watch.ClipWatch engine.groups.GroupRules engine.guard.Guard
    engine.model_watch.ModelWatch engine.options.Options engine.replanning.Replanner
    engine.replicas.ReplicaWatch engine.spikes.SpikeWindow engine.timeline.Timeline
"""
_FIRST_RULES = ("adagrad", "adam", "adamw", "ema_adamw", "lamb", "muon", "sgd")
_FIRST_CLASSES = {name: optimizer_class(OPTIMIZERS.rule(name)) for name in _FIRST_RULES}

MOVED: dict[str, Any] = {
    **dict.fromkeys(_GONE.split(), Attributes),
    # Commit 4223888.
    **{f"optimizers.{name}.{cls.__name__}": cls for name, cls in _FIRST_CLASSES.items()},
    "optimizers.foreign.StepHooks": FirstStepHooks,
    # Commit a236ec6.
    "engine.building.blank_optimizer": unpickle_optimizer,
    "engine.foreign.StepHooks": StepHooks,
    "engine.foreign._bind_weakly": _bind_weakly,
}
