# ruff: noqa
"""Lets pickle open the objects that the first release stored, whose classes have since moved.

Lightning's `save_hyperparameters` puts config objects into checkpoints, and some programs save a
whole optimizer. The old module names exist only for that.
"""

from __future__ import annotations

from typing import Any

from optim_factory.optimizer import options
from optim_factory.optimizer.building import optimizer_class
from optim_factory.optimizer.foreign import optimizer as foreign
from optim_factory.optimizer.grads import clip_watch
from optim_factory.optimizer.grads import clipping as guard
from optim_factory.optimizer.params import model_watch, replanning
from optim_factory.registry import OPTIMIZERS


class _OldStepHooks(foreign.StepHooks):
    def _state_with_hooks(self, optimizer: Any) -> dict[str, Any]:
        self._publish(optimizer)
        return optimizer.__getstate__()  # type: ignore[no-any-return]


class _OldGuard(guard.Guard):
    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({**vars(guard.Guard()), **state})


from optim_factory.optimizer import building, timeline
from optim_factory.optimizer.foreign import classes
from optim_factory.optimizer.grads import replicas, spikes
from optim_factory.optimizer.params import groups

MOVED: dict[str, Any] = {
    "factory._Replanner": replanning.Replanner,
    "optimizers.clip_watch.ClipWatch": clip_watch.ClipWatch,
    "optimizers.foreign.StepHooks": _OldStepHooks,
    "optimizers.guard.Guard": _OldGuard,
    "optimizers.model_watch.ModelWatch": model_watch.ModelWatch,
    "optimizers.options.Options": options.Options,
    "engine.building.blank_optimizer": building.blank_optimizer,
    "engine.classes.ClassConfig": classes.ClassConfig,
    "engine.clip_watch.ClipWatch": clip_watch.ClipWatch,
    "engine.foreign.StepHooks": foreign.StepHooks,
    "engine.foreign._bind_weakly": foreign._bind_weakly,
    "engine.groups.GroupRules": groups.GroupRules,
    "engine.guard.Guard": guard.Guard,
    "engine.model_watch.ModelWatch": model_watch.ModelWatch,
    "engine.options.Options": options.Options,
    "engine.replanning.Replanner": replanning.Replanner,
    "engine.replicas.ReplicaWatch": replicas.ReplicaWatch,
    "engine.spikes.SpikeWindow": spikes.SpikeWindow,
    "engine.timeline.Timeline": timeline.Timeline,
}
for _name in ("adagrad", "adam", "adamw", "ema_adamw", "lamb", "muon", "sgd"):
    _old = optimizer_class(OPTIMIZERS.rule(_name))
    MOVED[f"optimizers.{_name}.{_old.__name__}"] = _old
