"""The one `LRScheduler`: it writes a schedule's values for the current update."""

from __future__ import annotations

import dataclasses
import math
import weakref
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from optim_factory._compat import SchedulerBase
from optim_factory.checkpoint.precedence import Precedence
from optim_factory.errors import ConfigError, listed, logger, warn
from optim_factory.optimizer.run import lr_group_names, run_of
from optim_factory.optimizer.run_start import RunStart
from optim_factory.schedules import saved_state
from optim_factory.schedules.learning_rates import Edits, LearningRates
from optim_factory.schedules.ramp_checks import check_followed, check_ramps
from optim_factory.schedules.ramps import RampWriter
from optim_factory.schedules.run_schedule import GroupSchedule, RunSchedule
from optim_factory.schedules.saved_state import Details, is_same
from optim_factory.schedules.updates import (
    AppliedUpdates,
    Arguments,
    add_hook,
    after_closure,
    set_update_count,
    share_schedule,
    take_over_count,
)

_UPDATES_BEFORE_WARNING = 3


class Scheduler(SchedulerBase):
    """Sets every group's `lr` to its `initial_lr` times its schedule's multiplier, and the ramps.

    Each value is a function of the update index and of any edit of a group's `lr`, so a resumed
    run is exact. `build_scheduler` makes one.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        schedule: RunSchedule,
        resume_settings: str,
        start: RunStart | None,
        length: float,
    ) -> None:
        """`length` is the number of updates that the run will take, or 0 if that is unknown."""
        # LRScheduler.__init__ would patch `optimizer.step` and freeze the list of groups.
        self.optimizer, self.config, self.last_epoch = optimizer, schedule.config, 0
        self._schedule, self._length = schedule, length
        self._resume_settings, self._start = resume_settings, start
        self._updates_since_step = 0
        self._has_seen_update = self._has_warned = self._is_in_sequence = False
        self._ramps, self._applied = RampWriter(optimizer), AppliedUpdates()
        self._ramps.decide(schedule)
        self._ramps.refuse_mixed_groups()
        check_followed(optimizer, schedule, self._ramps.followers())
        self._attach({})
        self._write()

    def step(self, epoch: int | None = None) -> None:
        """Moves to the next update. Under `hold_on_skip`, only from one that was applied.

        Args:
            epoch: The 0-based update to move to instead.
        """
        if epoch is not None and not saved_state.is_count(epoch):
            raise TypeError(f"Only reduce_on_plateau takes a metric. Call step() without {epoch}.")
        self._check_sequence()
        self._follow_edits()
        self._updates_since_step = 0
        if epoch is None:
            self._advance()
        else:
            self._applied = AppliedUpdates()
            self._move_to(epoch)

    def multiplier(self, t: int) -> float:
        """The factor on the learning rate of every group that has no schedule or start of its own.

        Args:
            t: The 0-based update.
        """
        return self._schedule.multiplier(t)

    @property
    def should_stop(self) -> bool:
        """Whether a positive `num_training_steps` has been reached."""
        end = self.config.num_training_steps or math.inf
        if self.last_epoch >= end:
            self._settle()
        return self.last_epoch >= end

    @property
    def base_lrs(self) -> list[float | Tensor]:  # type: ignore[override]
        return [group.get("initial_lr", group["lr"]) for group in self.optimizer.param_groups]

    @property
    def total_steps(self) -> int:
        """For Accelerate only; the run's length is `config.num_training_steps`.

        Its wrapper steps a scheduler once per process, but only while `calls` is within
        `total_steps`. Letting one call through per update gives the one-process curve.
        """
        is_due = self._updates_since_step or not self._has_seen_update
        return self.calls if is_due else self.calls - 1

    def get_lr(self) -> list[float | Tensor]:
        return [*self._scaled(self.base_lrs)]

    def state_dict(self) -> dict[str, Any]:
        """Plain data, always under the same three keys."""
        self._catch_up()
        return saved_state.pack(self.last_epoch, self._details())

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Resumes at the saved update and writes its learning rates.

        `resume_settings` says whose settings hold. By default a key that the config has changed
        since the run last started takes effect, and is logged.

        Args:
            state_dict: What `state_dict()` returned, here or on one of torch's schedulers.

        Raises:
            CheckpointError: The state is damaged, newer or does not fit. Nothing has changed.
        """
        step, details = saved_state.unpack(state_dict, may_wait=self._check_sequence())
        with saved_state.reporting_damage():
            precedence = Precedence(self._resume_settings, self._start, details.get("config"))
            saved = saved_state.read(self._schedule, details, step, precedence)
            check_ramps(self.optimizer, saved.schedule, None)
            attributes = self._read(details, saved.schedule)
        schedule = saved.schedule
        self._check_sequence(schedule)
        stated = self.config.num_training_steps if self._resume_settings == "auto" else 0
        saved.require_length(self._length or stated or 0, lr_group_names(self.optimizer))
        precedence.report(saved.differences, "The schedule differs")

        in_effect = saved_state.settings_of(schedule.config)
        precedence.record_start(in_effect | {"learning_rate": schedule.learning_rate})
        vars(self).update(attributes)
        self.config, self._schedule, self._rates.edited = schedule.config, schedule, saved.edited
        self._applied, self._updates_since_step = AppliedUpdates(saved.is_due), 0
        self._ramps.resume(saved.followers, any(map(precedence.takes, ("ramps", "lr_groups"))))
        share_schedule(self, self._schedule)
        if self._resume_settings != "config":
            self._rates.restore_initial_lrs(saved.rates)
        if self._is_in_sequence and (saved.is_idle or step < 0):
            self.last_epoch = step
            self._write_ramps_alone()
        else:
            self._move_to(step)
            self._report_jumps(saved)

    def __getstate__(self) -> dict[str, Any]:
        """It names no class but the configs', so the scheduler's parts may change."""
        self._catch_up()
        schedule = self._schedule
        groups = {name: tuple(group) for name, group in schedule.groups.items()}
        return vars(self) | {
            "_schedule": (schedule.learning_rate, groups, schedule.kept_warmups),
            "_start": self._start and dataclasses.asdict(self._start),
            "_rates": self._rates.edited,
            "_ramps": self._ramps.pickled(),
            "_applied": self._applied.is_due,
            "_must_write": self._rates.is_in_charge and not self._is_idle(),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        learning_rate, groups, kept_warmups = state["_schedule"]
        groups = {name: GroupSchedule(*group) for name, group in groups.items()}
        self._schedule = RunSchedule(self.config, learning_rate, groups, kept_warmups)
        self._start = state["_start"] and RunStart(**state["_start"])
        self._ramps = RampWriter(self.optimizer, *state["_ramps"])
        self._applied = AppliedUpdates(state["_applied"])
        self._attach(state["_rates"])
        # The optimizer may have been pickled before `__getstate__` brought its groups up to date.
        if vars(self).pop("_must_write", False):
            self._write()

    def _details(self) -> Details:
        rates = zip(self.optimizer.param_groups, self.base_lrs, strict=True)
        edits = self._rates.edits_in_force(self.base_lrs)
        return saved_state.details_of(self._schedule) | {
            "rates": [(float(group["lr"]), float(initial)) for group, initial in rates],
            "config": self._start and self._start.recorded,
            "edited": [(index, *edit) for index, edit in edits.items()],
            "followers": self._ramps.followers(),
            "is_due": self._applied.is_due,
            "is_idle": self._is_idle(),
        }

    def _read(self, details: Details, schedule: RunSchedule) -> dict[str, Any]:
        """A subclass's attributes to go on with, checked but not yet set."""
        return {}

    def _report_jumps(self, saved: saved_state.Resumed) -> None:
        run, names = run_of(self.optimizer), lr_group_names(self.optimizer)
        keeps_own = run is not None and run.options.resume_settings == "config"
        rates = self._scaled(self.base_lrs if keeps_own else [peak for _, peak in saved.rates])
        if jumps := saved.jumps(names, rates):
            is_asked_for = keeps_own or any(each.is_taken for each in saved.differences)
            text = f"At update {self.last_epoch} the learning rate jumps {listed(jumps)}."
            (logger.warning if is_asked_for else warn)(text)

    def _attach(self, edited: Edits) -> None:
        self._rates = LearningRates(self.optimizer, edited)
        self._is_updating = self._is_dummy_step = False
        share_schedule(self, self._schedule)
        for register, method in (
            (Optimizer.register_step_pre_hook, self._before_step),
            (Optimizer.register_step_post_hook, self._after_step),
            (Optimizer.register_state_dict_pre_hook, self._catch_up),
            (Optimizer.register_load_state_dict_pre_hook, self._settle),
            (Optimizer.register_load_state_dict_post_hook, self._after_optimizer_load),
        ):
            add_hook(self.optimizer, register, method)
        if run := run_of(self.optimizer):
            run.before_early_update.append(weakref.WeakMethod(self._before_early_update))

    def _before_early_update(self) -> None:
        """Under `step_in_backward`, the part of `_before_step` that the update depends on."""
        self._catch_up()
        self._ramps.refuse_mixed_groups()
        if not self._check_sequence():
            set_update_count(self)

    def _before_step(self, args: Any, kwargs: Any) -> Arguments | None:
        """torch runs the step hooks twice where one `step()` calls that of its base class."""
        self._is_dummy_step = self._rates.is_dummy_step()
        is_nested, self._is_updating = self._is_updating, not self._is_dummy_step
        if self._is_dummy_step:
            return None
        if is_nested:
            self._rates.accept_optimizers_writes()
        self._check_sequence()
        self._follow_edits()
        self._adopt_new_groups()
        self._ramps.refuse_mixed_groups()
        self._has_seen_update = True
        self._updates_since_step += not is_nested
        if run_of(self.optimizer):
            return after_closure(self._begin_update, args, kwargs)
        self._begin_update()
        return None

    def _begin_update(self) -> None:
        """Follows the closure, which may edit a group, and whose work hides the wait for a skip."""
        self._follow_edits()
        if self.config.hold_on_skip:
            self._settle()
            self._applied.begin(self.optimizer)
        if not self._is_in_sequence:
            set_update_count(self)
        if self._updates_since_step >= _UPDATES_BEFORE_WARNING and not self._has_warned:
            self._warn_if_not_stepped()

    def _after_step(self, *_: object) -> None:
        if not self._is_dummy_step:
            self._rates.accept_optimizers_writes()
        if self._is_updating:
            self._is_updating = False
            self._end_update()

    def _end_update(self) -> None:
        self._rates.end_update()
        if self.config.hold_on_skip:
            self._applied.end(self.optimizer)

    def _after_optimizer_load(self) -> None:
        self._ramps.after_optimizer_load()
        if self._check_sequence():  # The loaded learning rates may be another stage's.
            self._write_ramps_alone()
        else:
            self._write()

    def _warn_if_not_stepped(self) -> None:
        now, schedule = self.last_epoch, self._schedule
        # Another scheduler is in charge during the sweep of Lightning's LearningRateFinder.
        if not self._rates.is_in_charge or self._is_in_sequence:
            return
        if self.config.hold_on_skip and not self._applied.is_due:
            return
        later = now + _UPDATES_BEFORE_WARNING
        if not schedule.is_one_curve or schedule.multiplier(now) != schedule.multiplier(later):
            self._has_warned = True
            warn(
                f"The schedule counts updates, and {self._updates_since_step} have come without "
                "scheduler.step(). Call it after each optimizer.step(); under Lightning, set "
                '"interval": "step".'
            )

    def _check_sequence(self, schedule: RunSchedule | None = None) -> bool:
        """Whether this is a stage of torch's `SequentialLR`, which sets each stage back to -1."""
        self._is_in_sequence |= self.last_epoch < 0
        if self._is_in_sequence and (key := (schedule or self._schedule).key_that_counts_the_run()):
            raise ConfigError(
                "needs a count of the whole run, and a stage of SequentialLR counts only its own",
                fix="Write the whole curve as one schedule, or remove the key.",
                key=key,
            )
        return self._is_in_sequence

    def _is_idle(self) -> bool:
        """Whether this is a stage of a sequence in which another stage sets the learning rates."""
        if not self._check_sequence():
            return False
        rates = zip(self.optimizer.param_groups, self.get_last_lr(), strict=False)
        return self.last_epoch < 0 or not all(is_same(group["lr"], ours) for group, ours in rates)

    def _advance(self) -> None:
        self._move_to(self.last_epoch + (not self.config.hold_on_skip or self._applied.advances()))

    def _move_to(self, t: int) -> None:
        self.last_epoch, self._is_updating = t, False
        self.count_call()
        take_over_count(self)
        self._write()

    def _settle(self, *_: object) -> None:
        """Goes back where the last update counted as applied, and turns out to be skipped."""
        if self._applied.settle():
            self.last_epoch -= 1
            self._write()

    def _catch_up(self) -> None:
        self._follow_edits()
        self._settle()
        self._adopt_new_groups()

    def _adopt_new_groups(self) -> None:
        if len(self.optimizer.param_groups) != len(self.get_last_lr()) and not self._is_idle():
            self._write()

    def _follow_edits(self) -> None:
        if self._rates.take_edits(self, self._factor_of_edit):
            self._write()

    def _factor_of_edit(self, group: str) -> float:
        """The multiplier that an edited `lr` is taken to include: the current one, or the peak."""
        start, section, _ = self._schedule.track_of(group)
        t, factor = self.last_epoch, self._multiplier_of(group)
        sets_peak = t == 0 or not factor or t - start < section.warmup_length()
        return section.peak_scale if sets_peak else factor

    def _multiplier_of(self, group: str) -> float:
        if self._schedule.schedule_of(group).is_plain:
            return self.multiplier(self.last_epoch)
        return self._schedule.multiplier(self.last_epoch, group)

    def _scaled(self, initial_lrs: Sequence[float | Tensor]) -> list[float]:
        names, peaks = lr_group_names(self.optimizer), list(map(float, initial_lrs))
        factors = {name: self._multiplier_of(name) for name in set(names)}
        for index, (_, edited) in self._rates.edits_in_force(initial_lrs).items():
            peaks[index] = edited
        return [peak * factors[name] for peak, name in zip(peaks, names, strict=False)]

    def _write(self) -> None:
        self.set_last_lr(rates := self.get_lr())
        self._rates.write(rates)
        self._ramps.write(self._schedule, self.last_epoch)

    def _write_ramps_alone(self) -> None:
        self._rates.hand_over()
        self._ramps.write(self._schedule, self.last_epoch)
