"""The one `LRScheduler`: each group's `initial_lr` times a multiplier of the update index."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from optim_factory._compat import SchedulerBase
from optim_factory.config import SchedulerConfig
from optim_factory.config.provenance import warn
from optim_factory.errors import CheckpointError, ConfigError, changed_settings
from optim_factory.schedules import state
from optim_factory.schedules.curves import full_curve

_UPDATES_BEFORE_WARNING = 3
_OUTCOMES = {
    "config": "The config's schedule holds, from the checkpoint's update on.",
    "checkpoint": "The checkpoint's schedule holds. To take the new one, set "
    "`optimizer.resume_settings: config`.",
}


class Scheduler(SchedulerBase):
    """Sets every group's rate to its `initial_lr` times the schedule's multiplier.

    No rate is carried from one update to the next, so the update index alone resumes a run.
    `build_scheduler` makes one.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        config: SchedulerConfig,
        learning_rate: float,
        resume_settings: str,
    ) -> None:
        # LRScheduler.__init__ would patch `optimizer.step` and freeze the list of groups.
        self.optimizer = optimizer
        self.config = config
        self.last_epoch = 0
        self._learning_rate = learning_rate
        self._resume_settings = resume_settings
        self._updates_since_step = 0
        self._has_seen_update = self._has_warned = False
        self._attach()
        self._write_rates()

    def step(self, epoch: int | None = None) -> None:
        """Moves to the next update.

        Args:
            epoch: The 0-based update to move to instead.
        """
        if epoch is not None and not state.is_count(epoch):
            raise TypeError(f"Only reduce_on_plateau takes a metric. Call step() without {epoch}.")
        self._updates_since_step = 0
        self._move_to(self.last_epoch + 1 if epoch is None else epoch)

    def multiplier(self, t: int) -> float:
        """The factor on every group's rate.

        Args:
            t: The 0-based update.
        """
        factor = self._curve(t)
        if not 0 <= factor < math.inf:
            raise ConfigError(
                f"gives the multiplier {factor} at update {t}",
                fix="Its function must return a finite number that is at least 0.",
                key="scheduler_type",
                value=self.config.scheduler_type,
            )
        return factor

    @property
    def should_stop(self) -> bool:
        """Whether a positive `num_training_steps` has been reached."""
        return self.last_epoch >= (self.config.num_training_steps or math.inf)

    @property
    def base_lrs(self) -> list[float | Tensor]:  # type: ignore[override]
        return [group.get("initial_lr", group["lr"]) for group in self.optimizer.param_groups]

    @property
    def total_steps(self) -> int:
        """For Accelerate only; the horizon is `config.num_training_steps`.

        Its wrapper steps a scheduler once per process, but only while `calls` is within
        `total_steps`. Letting one call through per update gives the one-process curve.
        """
        is_due = self._updates_since_step or not self._has_seen_update
        return self.calls if is_due else self.calls - 1

    def get_lr(self) -> list[float | Tensor]:
        factor = self.multiplier(self.last_epoch)
        return [float(rate) * factor for rate in self.base_lrs]

    def state_dict(self) -> dict[str, Any]:
        """Plain data, always under the same three keys."""
        self._adopt_new_groups()
        return state.pack(self.last_epoch, self._details())

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Resumes at the saved update and writes its rates.

        Edited settings are reported. The checkpoint's hold, unless `resume_settings` is `config`.

        Args:
            state_dict: What `state_dict()` returned, here or on one of torch's schedulers.

        Raises:
            CheckpointError: The state is damaged, newer or of another type. Nothing has changed.
        """
        step, details = state.unpack(state_dict)
        if details is not None:
            try:
                attributes, initial_rates = self._read(details), self._lost_rates(details)
                edits = self._edits(details)
            except CheckpointError:
                raise
            except (AttributeError, KeyError, TypeError, ValueError) as error:
                raise state.damaged(f"{type(error).__name__}: {error}") from error
            if edits:
                outcome = _OUTCOMES[self._resume_settings]
                warn(f"The schedule differs from the checkpoint's:{edits}\n{outcome}")
            vars(self).update(attributes)
            for group, rate in initial_rates:
                group["initial_lr"] = rate
        self._move_to(step)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_curve"}

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        vars(self).update(attributes)
        self._attach()

    def _details(self) -> state.Details:
        groups = self.optimizer.param_groups
        return {
            "settings": state.settings_of(self.config),
            "learning_rate": self._learning_rate,
            "rates": [(float(group["lr"]), float(group["initial_lr"])) for group in groups],
        }

    def _read(self, details: state.Details) -> dict[str, Any]:
        """The attributes to go on with, checked but not yet set."""
        saved, live = details["settings"], state.settings_of(self.config)
        if self._resume_settings == "config":
            return {}
        if saved["scheduler_type"] != live["scheduler_type"]:
            raise CheckpointError(
                f"The checkpoint's schedule is {saved['scheduler_type']}, not "
                f"{live['scheduler_type']}, and nothing was loaded. To switch at this update, set "
                "`optimizer.resume_settings: config`."
            )
        edited = {key: saved[key] for key in changed_settings(saved, live)}
        config, rate = dataclasses.replace(self.config, **edited), float(details["learning_rate"])
        return {"config": config, "_learning_rate": rate, "_curve": full_curve(config, rate)}

    def _lost_rates(self, details: state.Details) -> list[tuple[dict[str, Any], float]]:
        """The groups that took a scheduled rate for their `initial_lr`, each with its true one.

        torch.distributed.checkpoint restores only the keys that a group already has, so an
        optimizer that is loaded before its scheduler exists gets `lr` back without `initial_lr`.
        """
        groups = self.optimizer.param_groups
        if self._resume_settings == "config" or len(groups) != len(details["rates"]):
            return []
        return [
            (group, float(initial))
            for group, (rate, initial) in zip(groups, details["rates"], strict=True)
            if group.get("initial_lr") == rate
        ]

    def _edits(self, details: state.Details) -> str:
        """One line for each edited setting. A key on one side only is from another release."""
        saved, live = details["settings"], state.settings_of(self.config)
        # Only these two depend on the rate.
        if any(side.get(key) for side in (saved, live) for key in ("min_lr", "lr_start")):
            saved = {**saved, "learning_rate": details["learning_rate"]}
            live = {**live, "learning_rate": self._learning_rate}
        return "".join(f"\n  {key}: {how}" for key, how in changed_settings(saved, live).items())

    def _attach(self) -> None:
        self._curve = full_curve(self.config, self._learning_rate)
        self._written = [group["lr"] for group in self.optimizer.param_groups]
        self._hook(Optimizer.register_step_pre_hook, self._before_update)
        self._hook(Optimizer.register_state_dict_pre_hook, self._adopt_new_groups)
        self._hook(Optimizer.register_load_state_dict_post_hook, self._write_rates)

    def _hook(self, register: Callable[..., object], method: Callable[[], None]) -> None:
        """Holds `method` weakly, so that a scheduler which was dropped stops setting rates."""
        reference = weakref.WeakMethod(method)

        def hook(*_: object) -> None:
            if (alive := reference()) is not None:
                alive()

        # An optimizer that skips Optimizer.__init__ has no hooks.
        with contextlib.suppress(AttributeError):
            register(innermost(self.optimizer), hook)

    def _before_update(self) -> None:
        if self._is_dry_run():
            return
        self._has_seen_update = True
        self._updates_since_step += 1
        self._adopt_new_groups()
        if self._updates_since_step == _UPDATES_BEFORE_WARNING and not self._has_warned:
            self._warn_if_held_back()

    def _warn_if_held_back(self) -> None:
        now, missed = self.last_epoch, self._updates_since_step
        # As a later stage of torch's SequentialLR, it waits at -1.
        if now >= 0 and self._curve(now) != self._curve(now + missed):
            self._has_warned = True
            warn(
                f"The schedule counts updates, and {missed} have come without scheduler.step(). "
                'Call it after each optimizer.step(); under Lightning, set "interval": "step".'
            )

    def _is_dry_run(self) -> bool:
        """torch.distributed.checkpoint fills an empty state by a step with every rate zeroed.

        A warm-up may start at zero too, but that zero is the very object that we wrote.
        """
        rates = [group["lr"] for group in self.optimizer.param_groups]
        return rates[0] is not self._written[0] and not self.optimizer.state and not any(rates)

    def _adopt_new_groups(self) -> None:
        if len(self.optimizer.param_groups) != len(self.get_last_lr()):
            self._write_rates()

    def _move_to(self, t: int) -> None:
        self.last_epoch = t
        self.count_call()
        self._write_rates()

    def _write_rates(self) -> None:
        self.set_last_lr(rates := self.get_lr())
        groups = self.optimizer.param_groups
        _separate_tensors([*groups, self.optimizer.defaults])
        for group, rate in zip(groups, rates, strict=True):
            if "initial_lr" not in group:
                group["initial_lr"] = float(group["lr"])
            if isinstance(group["lr"], Tensor):
                group["lr"].fill_(rate)
            else:
                group["lr"] = rate
        self._written = [group["lr"] for group in groups]


def innermost(optimizer: Optimizer) -> Optimizer:
    """The optimizer inside Accelerate's and Lightning's wrappers, which run no hooks."""
    while isinstance(inner := getattr(optimizer, "optimizer", None), Optimizer):
        optimizer = inner
    return optimizer


def _separate_tensors(holders: list[dict[str, Any]]) -> None:
    """torch hands one tensor lr to every group. The first keeps it, and the others get copies."""
    seen = set()
    for holder in holders:
        if isinstance(holder.get("lr"), Tensor):
            if id(holder["lr"]) in seen:
                holder["lr"] = holder["lr"].clone()
            seen.add(id(holder["lr"]))
