"""From a config to a scheduler."""

from __future__ import annotations

import copy
import math
import sys

from torch.optim import Optimizer

from optim_factory.config import MatrixKeys, SchedulerConfig, TrainHyperParams, blame
from optim_factory.config.normalize import normalize
from optim_factory.config.provenance import shares_of_default_horizon, stated_keys
from optim_factory.config.values import coerce
from optim_factory.errors import ConfigError, warn
from optim_factory.loading import load_for_scheduler
from optim_factory.optimizer.run import AnyRun, lr_group_names, run_of
from optim_factory.optimizer.run_start import RunStart
from optim_factory.registry import SCHEDULERS
from optim_factory.schedules.lr_scheduler import Scheduler
from optim_factory.schedules.ramp_checks import check_average_ramps, check_ramps, check_rule_ramps
from optim_factory.schedules.reduce_on_plateau import PlateauScheduler, PlateauSchedulerConfig
from optim_factory.schedules.run_schedule import GroupSchedule, RunSchedule
from optim_factory.schedules.saved_state import details_of


def build_scheduler(
    optimizer: Optimizer, cfg: object, *, num_training_steps: int | None = None
) -> Scheduler:
    """One `LRScheduler` for any torch optimizer: the learning rates of its groups, and the ramps.

    Args:
        optimizer: Its groups' learning rates become their `initial_lr`. For a group's own
            `scheduler`, `start_step` or `stop_step` it must come from `build_optimizer`.
        cfg: Anything that `load_config` takes, or the scheduler section alone. Where it sets no
            `learning_rate`, `min_lr` and `lr_start` are relative to the optimizer's own.
        num_training_steps: The total training steps, where `cfg` has none, or only another
            framework's default. It is an error if the run would go on past the config's total at
            a learning rate of 0.

    Raises:
        ConfigError: The config is invalid or does not fit the optimizer, or the schedule needs the
            total training steps and has none.
    """
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"Expected a torch optimizer first, not {type(optimizer).__name__}.")
    hyperparams, run = load_for_scheduler(cfg), run_of(optimizer)
    config = _with_total_steps(hyperparams.scheduler, num_training_steps)
    rate = float(optimizer.defaults.get("lr") or optimizer.param_groups[0]["lr"])
    if "learning_rate" in stated_keys(hyperparams.optimizer):
        rate = hyperparams.optimizer.learning_rate
    length = num_training_steps if isinstance(num_training_steps, int | float) else 0

    with blame(hyperparams):
        SCHEDULERS.builder(config.scheduler_type)  # Its error has the whole key already.
        schedule = RunSchedule(config, rate, _group_schedules(run, hyperparams, rate))
        check_ramps(optimizer, schedule, hyperparams.optimizer)
        if schedule.ends_before(length, lr_group_names(optimizer)):
            raise ConfigError(
                f"the run is to take {num_training_steps} updates, and those after the schedule's "
                "end would have a learning rate of 0",
                fix="Remove the key, so that the schedule spans the run, or shorten the run.",
                key="scheduler.num_training_steps",
                value=config.num_training_steps,
            )
        _warn_of_other_rate(optimizer, config, rate)
        cls = PlateauScheduler if isinstance(config, PlateauSchedulerConfig) else Scheduler
        outside = {"lr_groups": details_of(schedule)["groups"]}
        # The learning rate counts as stated only where the optimizer too would take a new one.
        if run and run.start and "learning_rate" in run.start.stated:
            outside["learning_rate"] = rate
        start = RunStart.of(config, **outside)
        return cls(optimizer, schedule, _resume_settings(run, hyperparams), start, length)


def build_schedule(hyperparams: TrainHyperParams, num_training_steps: int) -> RunSchedule:
    """What `build_scheduler` would follow, with all the checks that need no optimizer."""
    config, rate = hyperparams.optimizer, hyperparams.optimizer.learning_rate
    with blame(hyperparams):
        SCHEDULERS.builder(hyperparams.scheduler.scheduler_type)
        groups = {group.name: GroupSchedule.of(group, rate) for group in config.lr_groups or []}
        section = _with_total_steps(hyperparams.scheduler, num_training_steps)
        schedule, normalized = RunSchedule(section, rate, groups), normalize(config)
        check_average_ramps(schedule, config.weight_average)
        if normalized.rule or isinstance(config, MatrixKeys):
            check_rule_ramps(schedule, normalized.rule_config, normalized.group_keys)
    return schedule


def _resume_settings(run: AnyRun | None, hyperparams: TrainHyperParams) -> str:
    """The scheduler section alone does not say, and then the optimizer's choice holds."""
    is_stated = "resume_settings" in stated_keys(hyperparams.optimizer)
    if run and (run.options.resume_settings == "config" or (run.start and not is_stated)):
        return run.options.resume_settings
    return hyperparams.optimizer.resume_settings


def _with_total_steps(section: SchedulerConfig, steps: object) -> SchedulerConfig:
    shares = shares_of_default_horizon(section)
    if steps is None or (section.num_training_steps and not (shares and steps != sys.maxsize)):
        return section
    try:
        horizon: int | None = coerce(steps, int | None)
        if horizon is not None and horizon < 0:
            raise ConfigError("out of range", fix="Use a value that is at least 0.", value=steps)
    except ConfigError as error:
        error.source, error.key = "build_scheduler", "num_training_steps"
        raise
    if shares and not horizon:
        return section
    section = copy.copy(section)
    for key, share in shares.items():
        setattr(section, key, int(share * (horizon or 0)))
    section.num_training_steps = horizon
    return section


def _group_schedules(
    run: AnyRun | None, hyperparams: TrainHyperParams, rate: float
) -> dict[str, GroupSchedule]:
    """The optimizer's lr groups. One that this config gives a schedule takes that instead."""
    groups = {}
    if run:
        built = run.planner.config.lr_groups if run.planner.config else None
        rates = {group.name: GroupSchedule.of(group, rate).learning_rate for group in built or ()}
        for name, stage in run.progress.stages.items():
            groups[name] = GroupSchedule(*stage, run.planner.schedules[name], rates.get(name, rate))
    for index, group in enumerate(hyperparams.optimizer.lr_groups or []):
        if (schedule := GroupSchedule.of(group, rate)).is_plain:
            continue
        if group.name not in groups:
            raise ConfigError(
                "has a schedule, a start or a stop, and the optimizer was not built with it",
                fix="Build the optimizer with build_optimizer, from the same config.",
                key=f"optimizer.lr_groups[{index}]",
                value=group.name,
            )
        groups[group.name] = schedule
    return groups


def _warn_of_other_rate(optimizer: Optimizer, config: SchedulerConfig, rate: float) -> None:
    key = next((key for key in ("min_lr", "lr_start") if getattr(config, key, None)), None)
    theirs = [float(group.get("initial_lr", group["lr"])) for group in optimizer.param_groups]
    known = [*theirs, float(optimizer.defaults.get("lr") or 0)]
    if key and not any(math.isclose(rate, each, rel_tol=1e-5) for each in known):
        value = getattr(config, key)
        warn(
            f"scheduler.{key} = {value} is relative to optimizer.learning_rate = {rate}, but this "
            f"optimizer's is {theirs[0]}, so it comes out as {value * theirs[0] / rate:.6g}. "
            "Give both the same learning rate, or pass the scheduler section alone."
        )
