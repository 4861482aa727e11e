"""From a config to a scheduler."""

from __future__ import annotations

import copy
import math
import sys
from typing import Any

from torch.optim import Optimizer

from optim_factory.config import LRGroupConfig, MatrixKeys, SchedulerConfig, TrainHyperParams, blame
from optim_factory.config.provenance import shares_of_default_horizon, stated_keys
from optim_factory.config.values import coerce
from optim_factory.errors import ConfigError, warn
from optim_factory.loading import load_for_scheduler
from optim_factory.optimizer.run import run_of
from optim_factory.registry import OPTIMIZERS, SCHEDULERS
from optim_factory.schedules import resume
from optim_factory.schedules.optimizers import (
    group_name,
    resumes_with_config,
    start_of,
)
from optim_factory.schedules.plateau import PlateauScheduler, PlateauSchedulerConfig
from optim_factory.schedules.ramp_checks import check_ramps, check_rule_ramps
from optim_factory.schedules.recipe import GroupSchedule, Recipe
from optim_factory.schedules.scheduler import Scheduler


def build_scheduler(
    optimizer: Optimizer, cfg: object, *, num_training_steps: int | None = None
) -> Scheduler:
    """One `LRScheduler` for any torch optimizer: the rates of all its groups, and the ramps.

    Args:
        optimizer: Its groups' rates become their `initial_lr`. For a group's own `scheduler`,
            `start_step` or `stop_step` it must come from `build_optimizer`.
        cfg: Anything that `load_config` takes, or the scheduler section alone. Where it sets no
            `learning_rate`, `min_lr` and `lr_start` are relative to the optimizer's own.
        num_training_steps: The horizon, where `cfg` has none, or only another framework's default.
            It is an error if the run would go on past the config's horizon at a learning rate of 0.

    Raises:
        ConfigError: The config is invalid or does not fit the optimizer, or the schedule needs a
            horizon and has none.
    """
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"Expected a torch optimizer first, not {type(optimizer).__name__}.")
    hyperparams = load_for_scheduler(cfg)
    config = _with_horizon(hyperparams.scheduler, num_training_steps)
    rate = float(optimizer.defaults.get("lr") or optimizer.param_groups[0]["lr"])
    if "learning_rate" in stated_keys(hyperparams.optimizer):
        rate = hyperparams.optimizer.learning_rate
    length = num_training_steps if isinstance(num_training_steps, int | float) else 0

    with blame(hyperparams):
        SCHEDULERS.builder(config.scheduler_type)  # Its error has the whole key already.
        groups = _schedules(_lr_groups(optimizer, hyperparams), rate)
        recipe = Recipe(config, rate, groups)
        check_ramps(optimizer, recipe, hyperparams.optimizer)
        if recipe.ends_before(length, (group_name(optimizer, g) for g in optimizer.param_groups)):
            raise ConfigError(
                f"the run is to take {num_training_steps} updates, and those after the schedule's "
                "end would have a learning rate of 0",
                fix="Remove the key, so that the schedule spans the run, or shorten the run.",
                key="scheduler.num_training_steps",
                value=config.num_training_steps,
            )
        _warn_of_other_rate(optimizer, config, rate)
        cls = PlateauScheduler if isinstance(config, PlateauSchedulerConfig) else Scheduler
        start = resume.start_of(
            recipe, _resume_settings(optimizer, hyperparams), start_of(optimizer)
        )
        return cls(optimizer, recipe, start, length)


def _resume_settings(optimizer: Optimizer, hyperparams: TrainHyperParams) -> str:
    """The scheduler section alone does not say, and then the optimizer's choice holds."""
    if resumes_with_config(optimizer):
        return "config"
    is_stated = "resume_settings" in stated_keys(hyperparams.optimizer)
    return ((None if is_stated else start_of(optimizer)) or hyperparams.optimizer).resume_settings


def build_recipe(hyperparams: TrainHyperParams, horizon: int) -> Recipe:
    """What `build_scheduler` would follow, with all the checks that need no optimizer."""
    config, rate = hyperparams.optimizer, hyperparams.optimizer.learning_rate
    with blame(hyperparams):
        SCHEDULERS.builder(hyperparams.scheduler.scheduler_type)
        groups = _schedules((config.lr_groups or []), rate)
        recipe = Recipe(_with_horizon(hyperparams.scheduler, horizon), rate, groups)
        if OPTIMIZERS.rule(config.optimizer_type) or isinstance(config, MatrixKeys):
            check_rule_ramps(recipe, config)
    return recipe


def _with_horizon(section: SchedulerConfig, steps: object) -> SchedulerConfig:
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


def _lr_groups(optimizer: Optimizer, hyperparams: TrainHyperParams) -> list[LRGroupConfig]:
    """The groups that the optimizer was built with. Where the config schedules one, it holds."""
    groups = {}
    if run := run_of(optimizer):
        for name, (start, stop) in run.progress.stages.items():
            keys: Any = {
                "start_step": start,
                "stop_step": stop,
                "scheduler": run.planner.schedules[name],
            }
            groups[name] = LRGroupConfig(name, include_1d=True, **keys)
    for index, group in enumerate(hyperparams.optimizer.lr_groups or []):
        if GroupSchedule.of(group, 0.0).is_plain:
            continue
        if group.name not in groups:
            raise ConfigError(
                "has a schedule, a start or a stop, and the optimizer was not built with it",
                fix="Build the optimizer with build_optimizer, from the same config.",
                key=f"optimizer.lr_groups[{index}]",
                value=group.name,
            )
        groups[group.name] = group
    return list(groups.values())


def _schedules(groups: list[LRGroupConfig], rate: float) -> dict[str, GroupSchedule]:
    return {group.name: GroupSchedule.of(group, rate) for group in groups}


def _warn_of_other_rate(optimizer: Optimizer, config: SchedulerConfig, rate: float) -> None:
    key = next((key for key in ("min_lr", "lr_start") if getattr(config, key, None)), None)
    theirs = [float(group.get("initial_lr", group["lr"])) for group in optimizer.param_groups]
    known = [*theirs, float(optimizer.defaults.get("lr") or 0)]
    if key and not any(math.isclose(rate, each, rel_tol=1e-5) for each in known):
        value = getattr(config, key)
        warn(
            f"scheduler.{key} = {value} is relative to optimizer.learning_rate = {rate}, but this "
            f"optimizer's rate is {theirs[0]}, so it comes out as {value * theirs[0] / rate:.6g}. "
            "Give both the same rate, or pass the scheduler section alone."
        )
