"""The one `LRScheduler`: each group's `initial_lr` times a multiplier of the update index."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import math
import weakref
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from optim_factory.config import SchedulerConfig
from optim_factory.config.provenance import warn
from optim_factory.errors import CheckpointError, listed
from optim_factory.schedules.curves import full_curve

FORMAT = 1


class Scheduler(LRScheduler):
    """Sets every group's rate to its `initial_lr` times the schedule's multiplier.

    Rates are never carried from one update to the next, so the state is the update index alone.
    `build_scheduler` makes one.
    """

    def __init__(self, optimizer: Optimizer, config: SchedulerConfig, start: float | None) -> None:
        # LRScheduler.__init__ would patch `optimizer.step` and freeze the list of groups.
        self.optimizer = optimizer
        self.config = config
        self.last_epoch = 0
        self._start = start
        self._step_count = 1
        self._has_seen_update = self._update_is_pending = False
        self._attach()
        self._write_rates()

    def step(self, epoch: int | None = None) -> None:
        """Moves to the next update, or to the update `epoch`."""
        if epoch is not None and not _is_count(epoch):
            raise TypeError(
                f"Only reduce_on_plateau takes a metric; call step(), not with {epoch}."
            )
        self._update_is_pending = False
        self._move_to(self.last_epoch + 1 if epoch is None else epoch)

    def multiplier(self, t: int) -> float:
        """The factor on every group's rate at the 0-based update `t`."""
        factor = self._curve(t)
        if not 0 <= factor < math.inf:
            name = self.config.scheduler_type
            raise ValueError(f"The schedule {name!r} gives the multiplier {factor} at update {t}.")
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

        Its wrapper steps a scheduler once per process, but only while `_step_count` is within
        `total_steps`. Letting one call through per update gives the one-process curve.
        """
        is_due = self._update_is_pending or not self._has_seen_update
        return self._step_count if is_due else self._step_count - 1

    def get_lr(self) -> list[float | Tensor]:
        factor = self.multiplier(self.last_epoch)
        return [float(rate) * factor for rate in self.base_lrs]

    def state_dict(self) -> dict[str, Any]:
        """Always these three keys: a distributed checkpoint cannot load a key added later."""
        return {"format": FORMAT, "step": self.last_epoch, "details": json.dumps(self._details())}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Resumes at the saved update and writes its rates. The config's schedule holds.

        Raises:
            CheckpointError: The state is incomplete or from a newer release. Nothing has changed.
        """
        step, details = _unpack(state_dict)
        restore = self._read_details(details)
        if edits := _edits(details.get("settings", {}), self._details()["settings"]):
            warn(f"The config's schedule holds, and differs from the checkpoint's: {edits}.")
        vars(self).update(restore)
        self._move_to(step)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_curve"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._attach()

    def _details(self) -> dict[str, Any]:
        settings = {f.name: getattr(self.config, f.name) for f in dataclasses.fields(self.config)}
        return {"settings": json.loads(json.dumps(settings, default=_describe, skipkeys=True))}

    def _read_details(self, details: Mapping[str, Any]) -> dict[str, Any]:
        """The attributes to restore, checked but not yet set."""
        return {}

    def _attach(self) -> None:
        self._curve = full_curve(self.config, self._start)
        self._hook(Optimizer.register_step_pre_hook, self._before_update)
        self._hook(Optimizer.register_state_dict_pre_hook, self._adopt_new_groups)
        self._hook(Optimizer.register_load_state_dict_post_hook, self._write_rates)

    def _hook(self, register: Callable[..., object], method: Callable[[], None]) -> None:
        """Holds `method` weakly, so that a scheduler which was dropped stops setting rates."""
        reference = weakref.WeakMethod(method)

        def hook(*_: object) -> None:
            if (alive := reference()) is not None:
                alive()

        optimizer = self.optimizer
        while isinstance(inner := getattr(optimizer, "optimizer", None), Optimizer):
            optimizer = inner  # Accelerate's and Lightning's wrappers run no hooks of their own.
        with contextlib.suppress(AttributeError):  # Nor does one that skips Optimizer.__init__.
            register(optimizer, hook)

    def _before_update(self) -> None:
        if not self._is_dry_run():
            self._has_seen_update = self._update_is_pending = True
            self._adopt_new_groups()

    def _is_dry_run(self) -> bool:
        """torch.distributed.checkpoint fills an empty state by a step with every rate zeroed."""
        groups = self.optimizer.param_groups
        is_zeroed = not self.optimizer.state and not any(group["lr"] for group in groups)
        return is_zeroed and (any(self._last_lr) or len(groups) != len(self._last_lr))

    def _adopt_new_groups(self) -> None:
        if len(self.optimizer.param_groups) != len(self._last_lr):
            self._write_rates()

    def _move_to(self, t: int) -> None:
        self.last_epoch = t
        self._step_count += 1
        self._write_rates()

    def _write_rates(self) -> None:
        self._last_lr = self.get_lr()
        groups, defaults = self.optimizer.param_groups, self.optimizer.defaults
        if any(isinstance(group["lr"], Tensor) for group in groups):
            _separate_tensors([*groups, defaults])
        for group, rate in zip(groups, self._last_lr, strict=True):
            if "initial_lr" not in group:
                group["initial_lr"] = float(group["lr"])
            if isinstance(group["lr"], Tensor):
                group["lr"].fill_(rate)
            else:
                group["lr"] = rate


def _separate_tensors(holders: list[dict[str, Any]]) -> None:
    """torch hands one tensor lr to every group. The first keeps it, and the others get copies."""
    seen = set()
    for holder in holders:
        if isinstance(holder.get("lr"), Tensor):
            if id(holder["lr"]) in seen:
                holder["lr"] = holder["lr"].clone()
            seen.add(id(holder["lr"]))


def _is_count(value: object) -> bool:
    return isinstance(value, int) and not isinstance(value, bool) and value >= 0


def _describe(value: object) -> str:
    """A setting that JSON lacks, without the address that would differ in the next process."""
    return str(value).partition(" at 0x")[0]


def _unpack(state: Any) -> tuple[int, dict[str, Any]]:
    """The update index and the details in a saved state."""
    if not isinstance(state, Mapping):
        raise CheckpointError(f"Expected a scheduler's state_dict, not {type(state).__name__}.")
    if "format" not in state and "base_lrs" in state and _is_count(state.get("last_epoch")):
        warn("This state is from one of torch's schedulers. Only its update count is taken.")
        return state["last_epoch"], {}
    if _is_count(state.get("format")) and state["format"] > FORMAT:
        raise CheckpointError(
            f"The scheduler's state has format {state['format']}, and this release reads up to "
            f"{FORMAT}. Upgrade optim-factory."
        )
    try:
        details = json.loads(state["details"])
    except (KeyError, TypeError, ValueError):
        details = None
    parts = {
        "format": _is_count(state.get("format")),
        "step": _is_count(state.get("step")),
        "details": isinstance(details, dict) and isinstance(details.get("settings"), dict),
    }
    if broken := [name for name, is_sound in parts.items() if not is_sound]:
        raise CheckpointError(
            f"The scheduler's state has missing or damaged parts: {listed(broken)}. "
            "Pass what scheduler.state_dict() returned."
        )
    return state["step"], details


def _edits(saved: Mapping[str, Any], live: Mapping[str, Any]) -> str:
    """Keys on one side only are from another release, or follow from an edited type."""
    edited = [key for key in live if key in saved and saved[key] != live[key]]
    return ", ".join(f"{key} {saved[key]!r} -> {live[key]!r}" for key in edited)
