"""Refuses a ramp on a key that the optimizer lacks, or to a value that the key cannot have."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch.optim import Optimizer

from optim_factory.config import OptimizerConfig
from optim_factory.config.normalize import normalize
from optim_factory.config.optimizer import WeightAverageConfig
from optim_factory.config.provenance import chosen_keys
from optim_factory.config.values import field_types
from optim_factory.errors import ConfigError, did_you_mean
from optim_factory.optimizer.optimizer import RuleOptimizer
from optim_factory.optimizer.run import lr_group_names, run_of
from optim_factory.optimizer.torch_schedulers import innermost
from optim_factory.plan.matching import report
from optim_factory.schedules.ramps import AVERAGE_DECAY, Followers, with_value
from optim_factory.schedules.run_schedule import Ramp, RunSchedule

_NOT_SETTINGS = ("lr", "initial_lr", "params", "param_names")


def check_ramps(
    optimizer: Optimizer, schedule: RunSchedule, config: OptimizerConfig | None
) -> None:
    """Against an optimizer. Someone else's has no limits but its class's and those in `config`."""
    if not any(schedule.all_ramps()):
        return
    run = run_of(optimizer)
    check_average_ramps(schedule, run.options.weight_average if run else None)
    if run and run.rules:
        check_rule_ramps(schedule, run.rules.main.config, {key: key for key in run.rules.keys})
        return
    settings = {key: value for group in optimizer.param_groups for key, value in group.items()}
    for key in _NOT_SETTINGS:
        settings.pop(key, None)

    def check_value(key: str, value: Any) -> None:
        if config and key in field_types(type(config)) and _is_like(getattr(config, key), value):
            dataclasses.replace(config, **{key: value})
        _ask_torch(optimizer, key, value)

    for ramp in _of_group_keys(schedule):
        _check(ramp, settings, check_value)
        is_rmsprop = isinstance(innermost(optimizer), torch.optim.RMSprop)
        if is_rmsprop and ramp.key == "momentum" and not ramp.values[0] and any(ramp.values):
            raise ConfigError(
                "RMSprop makes a momentum buffer only in a first step with momentum, and would "
                "fail when the ramp leaves 0",
                fix="Start the ramp at a small value, such as 1e-8.",
                key=ramp.config_key,
            )


def check_rule_ramps(
    schedule: RunSchedule, config: OptimizerConfig, fields: Mapping[str, str]
) -> None:
    """Against the config of a rule. `fields` maps each key of a parameter group to the config's."""
    settings = {key: getattr(config, field) for key, field in fields.items()}
    for ramp in _of_group_keys(schedule):
        _check(ramp, settings, lambda key, new: dataclasses.replace(config, **{fields[key]: new}))


def check_average_ramps(schedule: RunSchedule, average: WeightAverageConfig | None) -> None:
    for ramp in (ramp for _, ramp in schedule.all_ramps() if ramp.name == AVERAGE_DECAY):
        if average is None:
            raise ConfigError(
                "the optimizer was built without weight_average",
                fix="Set optimizer.weight_average, or remove the ramp. Under ema_adamw, the key to "
                "ramp is ema_decay.",
                key=ramp.config_key,
            )
        for value in ramp.values:
            try:
                WeightAverageConfig(decay=value)
            except ConfigError as error:
                raise ConfigError(
                    error.problem, fix=error.fix, key=ramp.config_key, value=value
                ) from None


def _of_group_keys(schedule: RunSchedule) -> Iterator[Ramp]:
    return (ramp for _, ramp in schedule.all_ramps() if ramp.name != AVERAGE_DECAY)


def check_followed(optimizer: Optimizer, schedule: RunSchedule, followers: Followers) -> None:
    """Refuses a ramp that no group follows, or whose key none of its followers reads."""
    groups, names = optimizer.param_groups, lr_group_names(optimizer)
    rules = run.rules if (run := run_of(optimizer)) else None
    for owner, ramp in schedule.all_ramps():
        if owner in schedule.groups and owner not in names:
            continue
        moved = [
            group
            for group, name, follows in zip(groups, names, followers, strict=True)
            if schedule.ramps(name).get(ramp.name) is ramp and follows[ramp.key]
        ]
        reader = rules and rules.fallback and normalize(rules.main.config).only_reader(ramp.key)
        if not moved:
            problem = f"moves nothing: each of its groups is exempt, or sets {ramp.key} itself"
            fix = "Remove the ramp, or the groups' own values."
        elif reader and all(group["algorithm"] != reader for group in moved):
            problem = f"has no effect, as {reader} takes no parameter of the groups that follow it"
            fix = "Remove the ramp."
        else:
            continue
        is_chosen = "ramps" in chosen_keys(schedule.schedule_of(owner).scheduler or schedule.config)
        error = ConfigError(problem, fix=fix, key=ramp.config_key)
        report(error, fatal=is_chosen, is_pipeline_stage=_may_be_a_pipeline_stage(optimizer))


def _may_be_a_pipeline_stage(optimizer: Optimizer) -> bool:
    """Whether other ranks may hold other parameters: no wrapper or mesh covers all ranks."""
    if not (dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1):
        return False
    inner = innermost(optimizer)
    return not (
        isinstance(inner, RuleOptimizer)
        and inner.optim_factory_run.wrapping.covers_world(
            param for group in inner.param_groups for param in group["params"]
        )
    )


def _check(
    ramp: Ramp, settings: Mapping[str, Any], check_value: Callable[[str, Any], object]
) -> None:
    if ramp.name not in (names := list(_numeric_names(settings))):
        hint = did_you_mean(ramp.name, [*names, AVERAGE_DECAY])
        fix = f"{hint} A ramp can move {', '.join(names) or 'none of its keys'}."
        problem = "the optimizer's groups have no number of this name"
        raise ConfigError(problem, fix=fix.strip(), key=ramp.config_key)
    for value in ramp.values:
        try:
            check_value(ramp.key, with_value(ramp.name, value, settings))
        except ConfigError as error:
            is_own = error.key.partition("[")[0].endswith(ramp.key)
            problem = error.problem if is_own else f"then {error.key} {error.problem}"
            raise ConfigError(problem, fix=error.fix, key=ramp.config_key, value=value) from None


def _numeric_names(settings: Mapping[str, Any]) -> Iterator[str]:
    for key, value in settings.items():
        if isinstance(value, list | tuple):
            yield from (f"{key}.{index}" for index, item in enumerate(value) if _is_number(item))
        elif _is_number(value):
            yield key


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _is_like(configured: object, value: object) -> bool:
    """Whether a key of the config has the form of the group's key of that name."""
    if isinstance(configured, list | tuple) and isinstance(value, tuple):
        return len(configured) == len(value)
    return (configured is None or _is_number(configured)) and _is_number(value)


def _ask_torch(optimizer: Optimizer, key: str, value: Any) -> None:
    """torch's classes check their arguments, and cost nothing to build."""
    cls: Any = getattr(type(optimizer), "own_class", type(optimizer))
    if cls.__module__.startswith("torch.optim.") and key in inspect.signature(cls).parameters:
        try:
            cls([torch.zeros(1, 1)], **{key: value})
        except ValueError as error:
            problem = f"{cls.__name__} refuses it ({str(error).rstrip('.')})"
            raise ConfigError(
                problem, fix="Use a value within that key's limits.", key=key
            ) from None
