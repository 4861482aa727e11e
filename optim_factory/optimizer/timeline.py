"""What an optimizer and its scheduler share: the update that the run is at, and who takes part."""

from __future__ import annotations

import weakref
from collections.abc import Collection, Mapping
from typing import Any, Protocol

from torch.optim import Optimizer

from optim_factory.checkpoint.run_start import RunStart
from optim_factory.config import LRGroupConfig
from optim_factory.optimizer.params.table import Group
from optim_factory.optimizer.schedulers import rebase_schedulers
from optim_factory.plan import ParamPlan


class Clock(Protocol):
    """A scheduler, as the optimizer sees it."""

    def current_update(self) -> int | None:
        """The 0-based update that is about to be taken; None leaves the count to the optimizer.

        Called once in each `step()`, after the closure and before any group's settings are read.
        """


class Timeline:
    """Every optimizer from `build_optimizer` has one, as `_timeline`."""

    start: RunStart | None = None
    """None for an optimizer that was built without a config."""
    needs_rebase = False
    """Whether a load since the last update has changed the groups or their learning rates."""

    def __init__(
        self,
        plans: Mapping[str, ParamPlan] | None = None,
        groups: Collection[LRGroupConfig] = (),
        ramped: Collection[str] = (),
    ) -> None:
        self.plans = dict(plans or {})
        """By parameter name. `add_param_group` adds to it."""
        self.groups = {group.name: group for group in groups}
        self.ramped = set(ramped)
        """The group keys that a schedule moves, so that a resume does not compare them."""
        self.update = 0
        """The 0-based update under way, or else the next."""
        self._clock: weakref.ref[Clock] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_clock": None}

    def follow(self, clock: Clock) -> None:
        """From now on the scheduler counts the updates, for as long as it lives."""
        self._clock = weakref.ref(clock)

    def begin_update(self, optimizer: Optimizer) -> None:
        if self.needs_rebase:  # Not at the load, since a scheduler's own may follow.
            rebase_schedulers(optimizer)
            self.needs_rebase = False
        clock = self._clock and self._clock()
        if clock and (update := clock.current_update()) is not None:
            self.update = update

    def end_update(self) -> None:
        self.update += 1

    def plans_of(self, group: Group) -> list[ParamPlan]:
        """Those of a group's parameters that were planned. All are in one lr group."""
        return [self.plans[name] for name in group.get("param_names", ()) if name in self.plans]

    def config_of(self, group: Group) -> LRGroupConfig | None:
        """The lr group that a parameter group is a piece of; None for `base`."""
        names = group.get("param_names")
        plan = self.plans.get(names[0]) if names else None
        return self.groups.get(plan.group) if plan else None

    @property
    def has_stages(self) -> bool:
        """Whether some group takes part in only some of the updates."""
        return any(group.start_step or group.stop_step for group in self.groups.values())

    def have_one_schedule(self, groups: Collection[Group]) -> bool:
        configs = filter(None, map(self.config_of, groups))
        apart = [c.name for c in configs if c.scheduler or c.start_step or c.stop_step]
        return not apart or apart == apart[:1] * len(groups)

    def stages(self) -> dict[str, tuple[int, int | None]]:
        """By lr group, its `start_step` and `stop_step`."""
        return {name: (group.start_step, group.stop_step) for name, group in self.groups.items()}

    def set_stages(self, stages: Mapping[str, tuple[int, int | None]]) -> None:
        for name, (start, stop) in stages.items():
            self.groups[name].start_step, self.groups[name].stop_step = start, stop

    def is_active(self, group: Group) -> bool:
        if (config := self.config_of(group)) is None:
            return True
        has_stopped = config.stop_step is not None and self.update >= config.stop_step
        return self.update >= config.start_step and not has_stopped
