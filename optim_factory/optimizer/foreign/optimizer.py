"""Makes another package's optimizer clip, skip, keep an average and record its run."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer

from optim_factory._compat import load_with_hooks, unhooked, without_hooks
from optim_factory.checkpoint import foreign as checkpoint
from optim_factory.checkpoint.pickling import pickled_run, unpickled_run
from optim_factory.optimizer.foreign.checks import planned_as_one
from optim_factory.optimizer.foreign.step import ForeignStep
from optim_factory.optimizer.params.groups import RECORD, listed_group, refuse_run_keys
from optim_factory.optimizer.params.table import Group
from optim_factory.optimizer.run import AnyRun


def subclass_of(cls: Any) -> type[Any]:
    """It has the name of `cls`, which trainers log. Its instances are made by `extend`."""
    own_step = unhooked(cls.step)

    class Extended(cls):  # type: ignore[misc]
        own_class = cls
        optim_factory_step: ForeignStep

        def __new__(subclass, *args: Any, **kwargs: Any) -> Any:
            """`type(optimizer)(...)` gives a plain optimizer, since it has no run."""
            return cls(*args, **kwargs) if subclass is Extended else super().__new__(subclass)

        @property
        def optim_factory_run(self) -> AnyRun:
            return self.optim_factory_step.run

        def __getattr__(self, name: str) -> Any:
            """The attributes of `RuleOptimizer`, unless `cls` has its own of that name."""
            step = vars(self).get("optim_factory_step")
            if step and name in (attributes := step.attributes(self)):
                return attributes[name]
            return getattr(super(), "__getattr__", self.__getattribute__)(name)

        @functools.wraps(own_step)
        def step(self, *args: Any, **kwargs: Any) -> Any:
            return self.optim_factory_step.take(self, own_step, args, kwargs)

        # The step hooks run around our work too, as they do for a rule. If `cls` has had no
        # instance yet, as when a pickle is read, torch adds them to this method itself.
        if own_step is not cls.step:
            step = without_hooks(Optimizer.profile_hook_step(step))

        def add_param_group(self, param_group: Group) -> None:
            """torch wants names on every group or on none, and the plan has named the others."""
            run, first = self.optim_factory_run, len(self.param_groups)
            given = listed_group(param_group)
            refuse_run_keys(given, run.options, self.defaults)
            # torch appends the very dict that it is given.
            param_group.update(planned_as_one(given, self, run.planner))
            if first and RECORD in self.param_groups[0]:
                checkpoint.keep_record_in([param_group])
            super().add_param_group(param_group)
            self.optim_factory_step.params.note_groups(self.param_groups, first)

        def state_dict(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
            self.optim_factory_step.average.before_save(self)
            own = functools.partial(super().state_dict, *args, **kwargs)
            return checkpoint.save(self.optim_factory_run, self.param_groups, own)

        def load_state_dict(self, state_dict: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
            own = super().load_state_dict
            load = functools.partial(_load, self, lambda packed: own(packed, *args, **kwargs))
            return load_with_hooks(self, state_dict, load)

        def __getstate__(self) -> dict[str, Any]:
            state = {k: v for k, v in super().__getstate__().items() if k != "optim_factory_step"}
            return state | pickled_run(self.optim_factory_run, self.param_groups)

        def __setstate__(self, state: dict[str, Any]) -> None:
            if "optim_factory_step" not in vars(self):  # torch's load calls this method too.
                run, state = unpickled_run(state, None)
                self.optim_factory_step = ForeignStep(run)
            super().__setstate__(state)

    for name in ("__name__", "__qualname__", "__module__", "__doc__"):
        setattr(Extended, name, getattr(cls, name))
    return Extended


def _load(optimizer: Any, load: Callable[[dict[str, Any]], Any], packed: dict[str, Any]) -> Any:
    """`load` is the class's own method."""
    run, live, settings = optimizer.optim_factory_run, optimizer.param_groups, None
    if checkpoint.has_torchs_keys(packed):
        groups, settings, record = checkpoint.prepare(packed, live, run)
        packed = {**packed, "param_groups": groups}
    before = run.progress.unfinished
    with run.progress.changing("load_state_dict()"):
        try:
            result = load(packed)
        except Exception:  # More likely the class's own refusal than a load that stopped midway.
            run.progress.unfinished = before
            raise
        if settings:
            settings.record(optimizer.param_groups)
        else:
            record = checkpoint.read_record(None, optimizer.param_groups)
        checkpoint.restore_keys(optimizer.param_groups, live)
        run.progress.resume({"update": run.progress.update, **record.progress}, 0)
        optimizer.optim_factory_step.average.after_load(optimizer, packed if settings else None)
    return result
