"""The one `LRScheduler`: it counts the updates, and writes a recipe's values for each."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from optim_factory._compat import SchedulerBase
from optim_factory.checkpoint.precedence import Precedence
from optim_factory.errors import CheckpointError, ConfigError, logger, warn
from optim_factory.optimizer.run import run_of
from optim_factory.optimizer.run_start import RunStart
from optim_factory.optimizer.torch_schedulers import innermost
from optim_factory.schedules import optimizers, resume, state
from optim_factory.schedules.edits import EditWatch
from optim_factory.schedules.hooks import WeakClock, add_hook
from optim_factory.schedules.optimizers import group_name
from optim_factory.schedules.ramp_checks import check_followed, check_ramps
from optim_factory.schedules.ramping import RampWriter
from optim_factory.schedules.recipe import Recipe
from optim_factory.schedules.skips import SkipWatch

_UPDATES_BEFORE_WARNING = 3


class Scheduler(SchedulerBase):
    """Sets every group's rate to its `initial_lr` times its schedule's multiplier, and the ramps.

    Each value is a function of the update index and of any edit of a group's `lr`, so a resumed
    run is exact. `build_scheduler` makes one.
    """

    _is_stage = False
    _start: RunStart | None = None
    _length: float = 0
    _edited: Mapping[int, tuple[float, float]] = {}
    """By the index of an edited group: its `initial_lr`, and what stands in for that value."""

    def __init__(
        self, optimizer: Optimizer, recipe: Recipe, start: RunStart, length: float = 0
    ) -> None:
        """`length` is the number of updates that the run will take, where that is known."""
        # LRScheduler.__init__ would patch `optimizer.step` and freeze the list of groups.
        self.optimizer = optimizer
        self.config = recipe.config
        self.last_epoch = 0
        self._recipe, self._start, self._length = recipe, start, length
        self._resume_settings = start.resume_settings
        self._updates_since_step = 0
        self._has_seen_update = self._has_warned = False
        self._ramps, self._skips = RampWriter(optimizer), SkipWatch()
        self._ramps.decide(self._recipe)
        check_followed(optimizer, self._recipe, self._ramps)
        self._attach()
        self._write()

    def step(self, epoch: int | None = None) -> None:
        """Moves to the next update. Under `hold_on_skip`, only from one that was applied.

        Args:
            epoch: The 0-based update to move to instead.
        """
        if epoch is not None and not state.is_count(epoch):
            raise TypeError(f"Only reduce_on_plateau takes a metric. Call step() without {epoch}.")
        self._is_in_sequence()
        self._follow_edits()
        self._updates_since_step = 0
        if epoch is None:
            self._advance()
        else:
            self._skips = SkipWatch()
            self._move_to(epoch)

    def multiplier(self, t: int) -> float:
        """The factor on the rate of every group that has no schedule or start of its own.

        Args:
            t: The 0-based update.
        """
        return self._recipe.multiplier(t)

    @property
    def should_stop(self) -> bool:
        """Whether a positive `num_training_steps` has been reached."""
        horizon = self.config.num_training_steps or math.inf
        if self.last_epoch >= horizon:
            self._settle()
        return self.last_epoch >= horizon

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
        return [*self._scaled(self.base_lrs)]

    def state_dict(self) -> dict[str, Any]:
        """Plain data, always under the same three keys."""
        self._catch_up()
        return state.pack(self.last_epoch, self._details())

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Resumes at the saved update and writes its rates.

        `resume_settings` says whose settings hold. By default a key that the config has changed
        since the run last started takes effect, and is logged.

        Args:
            state_dict: What `state_dict()` returned, here or on one of torch's schedulers.

        Raises:
            CheckpointError: The state is damaged, newer or does not fit. Nothing has changed.
        """
        step, details = state.unpack(state_dict, may_wait=self._is_in_sequence())
        try:
            precedence = Precedence(self._resume_settings, self._start, details.get("config"))
            saved = resume.read(self._recipe, details, step, precedence)
            check_ramps(self.optimizer, saved.recipe, None)
            attributes = self._read(details, saved.recipe)
        except CheckpointError:
            raise
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise state.damaged(f"{type(error).__name__}: {error}") from error
        self._check_length(saved.recipe)
        precedence.report(saved.differences, "The schedule differs")
        precedence.record_start(resume.values_of(saved.recipe))
        vars(self).update(attributes, config=saved.recipe.config, _recipe=saved.recipe)
        self._edited, self._updates_since_step = saved.edited, 0
        self._skips = SkipWatch(saved.is_due)
        self._ramps.restart(
            saved.followers, precedence.takes("ramps") or precedence.takes("lr_groups")
        )
        self._tell_timeline()
        if self._resume_settings != "config":
            saved.restore_initial_rates(
                self.optimizer.param_groups, optimizers.start_of(self.optimizer)
            )
        if self._is_stage and (saved.is_idle or step < 0):
            self.last_epoch = step
            self._edits.note([])
            self._write_ramps()
            return
        self._move_to(step)
        keeps_own = optimizers.resumes_with_config(self.optimizer)
        rates = self._scaled(self.base_lrs if keeps_own else saved.initial_rates)
        if jump := resume.jumps(step, self._group_names(), saved.rates, rates):
            is_asked_for = keeps_own or any(each.is_taken for each in saved.differences)
            (logger.warning if is_asked_for else warn)(jump)

    def _check_length(self, resumed: Recipe) -> None:
        stated = self.config.num_training_steps if self._resume_settings == "auto" else 0
        if resumed.ends_before(length := self._length or stated or 0, self._group_names()):
            raise CheckpointError(
                f"The checkpoint's schedule ends after {resumed.config.num_training_steps} "
                f"updates, and the run is to take {length}, the rest at a learning rate of 0. "
                "Nothing was loaded. To extend it, set `optimizer.resume_settings: config`."
            )

    def __getstate__(self) -> dict[str, Any]:
        self._catch_up()
        return {k: value for k, value in vars(self).items() if k not in ("_clock", "_edits")}

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        vars(self).update(attributes)
        if "_recipe" not in attributes:  # Pickled by the first release.
            self._recipe = Recipe(self.config, vars(self).pop("_learning_rate"))
            self._ramps, self._skips = RampWriter(self.optimizer), SkipWatch()
        self._attach()

    def _details(self) -> state.Details:
        rates = zip(self.optimizer.param_groups, self.base_lrs, strict=True)
        return resume.details_of(self._recipe) | {
            "rates": [(float(group["lr"]), float(initial)) for group, initial in rates],
            "config": self._start and self._start.recorded,
            "edited": self._edits_in_force(self.base_lrs),
            "followers": self._ramps.followers(),
            "is_due": self._skips.is_due,
            "is_idle": self._is_idle(),
        }

    def _read(self, details: state.Details, recipe: Recipe) -> dict[str, Any]:
        """A subclass's attributes to go on with, checked but not yet set."""
        return {}

    def _attach(self) -> None:
        self._clock = WeakClock(self._begin_update)
        self._written = [group["lr"] for group in self.optimizer.param_groups]
        self._edits = EditWatch()
        self._edits.note(self.optimizer.param_groups)
        self._tell_timeline()
        for register, method in (
            (Optimizer.register_step_post_hook, self._after_update),
            (Optimizer.register_step_pre_hook, self._before_update),
            (Optimizer.register_state_dict_pre_hook, self._catch_up),
            (Optimizer.register_load_state_dict_pre_hook, self._settle),
            (Optimizer.register_load_state_dict_post_hook, self._after_optimizer_load),
        ):
            add_hook(self.optimizer, register, method)

    def _tell_timeline(self) -> None:
        if run := run_of(self.optimizer):
            run.progress.clock = self._clock.current_update
            optimizers.share_recipe(run, self._recipe)

    def _before_update(self) -> None:
        """Runs before the closure, when waiting for the last outcome would idle the device."""
        if self._is_dry_run():
            return
        self._is_in_sequence()
        self._has_seen_update = True
        self._updates_since_step += 1
        self._follow_edits()
        self._adopt_new_groups()
        if not optimizers.asks_its_clock(self.optimizer):
            self._begin_update()
        if self._updates_since_step >= _UPDATES_BEFORE_WARNING and not self._has_warned:
            self._warn_if_held_back()

    def _after_update(self) -> None:
        self._edits.end_update()
        if optimizers.may_write_rates(self.optimizer) and not self._is_dry_run():
            self._edits.note(self.optimizer.param_groups)

    def _begin_update(self) -> int | None:
        if self._is_dry_run():
            return None
        self._follow_edits()  # The closure may have made some.
        if self._recipe.holds_on_skip:
            self._settle()
            self._skips.begin(innermost(self.optimizer))
        return None if self._is_in_sequence() else self.last_epoch

    def _warn_if_held_back(self) -> None:
        now, missed, recipe = self.last_epoch, self._updates_since_step, self._recipe
        if not self._edits.is_in_charge:  # As during the sweep of Lightning's LearningRateFinder.
            return
        if self._is_stage or (recipe.holds_on_skip and not self._skips.is_due):
            return
        later = now + _UPDATES_BEFORE_WARNING
        if not recipe.is_one_curve or recipe.multiplier(now) != recipe.multiplier(later):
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
        return rates[0] is not self._written[0] and not any(rates) and not self.optimizer.state

    def _is_in_sequence(self) -> bool:
        """Whether this is a stage of torch's `SequentialLR`, which sets each stage back to -1."""
        self._is_stage |= self.last_epoch < 0
        if self._is_stage and (key := self._recipe.key_on_the_runs_count()):
            raise ConfigError(
                "needs a count of the whole run, and a stage of SequentialLR counts only its own",
                fix="Write the whole curve as one schedule, or remove the key.",
                key=key,
            )
        return self._is_stage

    def _is_idle(self) -> bool:
        """Whether it is a stage of a sequence in which another stage sets the rates."""
        if not self._is_in_sequence():
            return False
        rates = zip(self.optimizer.param_groups, self.get_last_lr(), strict=False)
        return self.last_epoch < 0 or not all(resume.is_same(g["lr"], ours) for g, ours in rates)

    def _advance(self) -> None:
        moves = not self._recipe.holds_on_skip or self._skips.advances()
        self._move_to(self.last_epoch + moves)

    def _settle(self) -> None:
        if self._skips.settle():
            self.last_epoch -= 1
            self._write()

    def _follow_edits(self) -> None:
        """Makes an edit of a group's `lr` last.

        `initial_lr` stays as it is, since a hand-written warm-up computes each edit from it.
        """
        optimizers.complete_edits(self.optimizer)
        t, recipe = self.last_epoch, self._recipe
        if t < 0 or not (edits := self._edits.edits(self)):
            return
        if not self._edited and "lr" in edits.values():
            logger.warning("A learning rate was edited at update %d. The schedule follows it.", t)
        edited = {index: pair for index, pair in self._edited.items() if index not in edits}
        for index in (index for index, key in edits.items() if key == "lr"):
            group = self.optimizer.param_groups[index]
            name = group_name(self.optimizer, group)
            factor = self._multiplier_of(name)
            if t == 0 or not factor or recipe.is_warming_up(t, name):
                factor = recipe.peak_scale(name)
            edited[index] = float(group["initial_lr"]), float(group["lr"]) / factor
        self._edited = edited
        self._write()

    def _catch_up(self) -> None:
        self._follow_edits()
        self._settle()
        self._adopt_new_groups()

    def _adopt_new_groups(self) -> None:
        if len(self.optimizer.param_groups) != len(self.get_last_lr()) and not self._is_idle():
            self._write()

    def _after_optimizer_load(self) -> None:
        self._ramps.forget_values()
        if self._is_in_sequence():  # The loaded rates may be another stage's.
            self._edits.note([])
            self._write_ramps()
        else:
            self._write()

    def _move_to(self, t: int) -> None:
        self.last_epoch = t
        self.count_call()
        if run := run_of(self.optimizer):
            run.progress.clock = (
                self._clock.current_update
            )  # Of several schedulers, the one that is being stepped.
        self._write()

    def _group_names(self) -> list[str]:
        return [group_name(self.optimizer, group) for group in self.optimizer.param_groups]

    def _multiplier_of(self, group: str) -> float:
        if self._recipe.schedule_of(group).is_plain:
            return self.multiplier(self.last_epoch)
        return self._recipe.multiplier(self.last_epoch, group)

    def _edits_in_force(self, rates: Sequence[float | Tensor]) -> list[tuple[int, float, float]]:
        """An edit ends when its group gets another `initial_lr`."""
        edits = ((index, *pair) for index, pair in self._edited.items() if index < len(rates))
        return [edit for edit in edits if rates[edit[0]] == edit[1]]

    def _scaled(self, initial_rates: Sequence[float | Tensor]) -> list[float]:
        names = self._group_names()
        factors = {name: self._multiplier_of(name) for name in set(names)}
        rates = list(map(float, initial_rates))
        for index, _, stand_in in self._edits_in_force(initial_rates):
            rates[index] = stand_in
        return [rate * factors[name] for rate, name in zip(rates, names, strict=False)]

    def _write(self) -> None:
        self.set_last_lr(rates := self.get_lr())
        optimizers.write_rates(self.optimizer, rates)
        self._written = [group["lr"] for group in self.optimizer.param_groups]
        self._edits.note(self.optimizer.param_groups)
        self._write_ramps()

    def _write_ramps(self) -> None:
        if self.last_epoch >= 0:
            self._ramps.write(self._recipe, self.last_epoch)
