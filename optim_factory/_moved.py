"""Lets pickle open the objects that the first release stored, whose classes have since moved.

Lightning's `save_hyperparameters` puts config objects into checkpoints, and some programs save a
whole optimizer. The old module names exist only for that.
"""

from __future__ import annotations

import sys
import types
from typing import Any

from optim_factory.engine import clip_watch, foreign, guard, model_watch, options, replanning
from optim_factory.engine.building import optimizer_class
from optim_factory.registry import OPTIMIZERS


class _OldStepHooks(foreign.StepHooks):
    def _state_with_hooks(self, optimizer: Any) -> dict[str, Any]:
        self._publish(optimizer)
        return optimizer.__getstate__()  # type: ignore[no-any-return]


class _OldGuard(guard.Guard):
    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({**vars(guard.Guard()), **state})


def _alias(module: str, names: dict[str, Any]) -> None:
    name = f"optim_factory.{module}"
    vars(sys.modules.setdefault(name, types.ModuleType(name))).update(names)


def add_old_names(public: dict[str, Any]) -> None:
    configs = {name: cls for name, cls in public.items() if name.endswith("Config")}
    for module in ("config", "config.optimizer", "config.scheduler", "config.muon"):
        _alias(module, configs)
    _alias("plan.records", {"Plan": public["Plan"]})
    _alias("factory", {"_Replanner": replanning.Replanner})
    _alias("optimizers", {})
    for name in ("adagrad", "adam", "adamw", "ema_adamw", "lamb", "muon", "sgd"):
        old = optimizer_class(OPTIMIZERS.rule(name))
        _alias(f"optimizers.{name}", {**configs, old.__name__: old})
    _alias("optimizers.clip_watch", {"ClipWatch": clip_watch.ClipWatch})
    _alias("optimizers.foreign", {"StepHooks": _OldStepHooks})
    _alias("optimizers.guard", {"Guard": _OldGuard})
    _alias("optimizers.model_watch", {"ModelWatch": model_watch.ModelWatch})
    _alias("optimizers.options", {"Options": options.Options})
