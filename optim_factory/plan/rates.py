"""A config's lr groups, and the rate and decay that each parameter starts from."""

from __future__ import annotations

from collections.abc import Collection
from typing import TypeVar

from optim_factory.config import LRGroupConfig, MatrixKeys, OptimizerConfig
from optim_factory.config.values import field_types
from optim_factory.errors import ConfigError, warn
from optim_factory.plan.matching import Candidates, by_regex, report, shadowed
from optim_factory.plan.tree import Param
from optim_factory.registry import OPTIMIZERS

_Rate = TypeVar("_Rate")

ACTION_GROUP = "action_lr_group"
ACTION_KEYWORDS = (
    "action_preprocessor",
    "moe.experts.1",
    "qkv_proj_experts.1",
    "o_proj_experts.1",
    "input_layernorms.1",
    "post_attention_layernorms.1",
    "model.norms.1",
)


def lr_groups(config: OptimizerConfig) -> dict[str, LRGroupConfig]:
    """The config's groups, with the action expert's shorthand spelled out, by their keys."""
    if config.lr_groups:
        if config.action_lr_keywords:
            raise ConfigError(
                "cannot be used beside lr_groups",
                fix="Move the keywords to a group's `include`.",
                key="optimizer.action_lr_keywords",
                value=config.action_lr_keywords,
            )
        return {f"optimizer.lr_groups[{i}]": g for i, g in enumerate(config._groups())}
    if config.action_expert_learning_rate is None and not config.train_action_expert_only:
        return {}
    keywords = list(config.action_lr_keywords or ACTION_KEYWORDS)
    group = LRGroupConfig(ACTION_GROUP, config.action_expert_learning_rate, keywords)
    return {"optimizer.action_lr_keywords": group}


def warn_of_frozen_backbone(config: OptimizerConfig) -> None:
    has_group = config.lr_groups or config.action_expert_learning_rate is not None
    if config.train_action_expert_only and not has_group:
        warn(
            "optimizer.train_action_expert_only freezes all but the action expert. Without "
            "action_expert_learning_rate or lr_groups, wall-x would train the backbone too. Set "
            "action_expert_learning_rate to freeze it in both, or remove this key to train it."
        )


def assign_scales(config: OptimizerConfig, pool: Candidates) -> dict[Param, float]:
    """The factor from `lr_scaling_plan` of each parameter that has one."""
    scales: dict[Param, float] = {}
    for index, rule in enumerate(config.lr_scaling_plan or ()):
        matches = by_regex(pool.trainable, rule.match)
        fresh = [param for param in matches if param not in scales]
        scales.update(dict.fromkeys(fresh, rule.scale))
        if pool.strict and not fresh:
            key = f"optimizer.lr_scaling_plan[{index}].match"
            if matches:
                by, fix = "parameters that earlier rules took", "The first match wins: move it up."
                error = shadowed(key, rule.match, matches, by, fix)
            else:
                error = pool.dead_regex(key, rule.match, can_be_empty=rule.fail_on_empty)
            report(error, fatal=rule.fail_on_empty)
    return scales


def starting_values(
    config: OptimizerConfig, algorithm: str, group: LRGroupConfig | None, *, has_groups: bool
) -> tuple[float, float | None]:
    """The rate and the decay before scales and no-decay rules."""
    lr, decay = config._rate_and_decay(algorithm, has_groups)
    if group is None:
        return lr, decay
    lr = _given(group.lr, lr * _given(group.lr_scale, 1.0))
    if algorithm != config._algorithms()[0]:
        lr = _given(group.adamw_lr, lr)
    return lr, _given(group.weight_decay, decay)


def warn_of_halves(
    config: OptimizerConfig, key: str, group: LRGroupConfig, used: Collection[str]
) -> None:
    """Warns where a group's keys do not fit the halves of a matrix rule that are `used` in it."""
    main, fallback = config._algorithms()
    rates = [config._rate_and_decay(name, True)[0] for name in (main, fallback)]
    if len(used) > 1 and group.lr is not None and group.adamw_lr is None and rates[0] != rates[1]:
        warn(
            f"{key}.lr = {group.lr} is the rate of both halves of the group {group.name!r}, where "
            f"{main} had {rates[0]} and {fallback} had {rates[1]}. Use lr_scale to keep their "
            "ratio, or give the group an adamw_lr."
        )
    upper, lower = (starting_values(config, n, group, has_groups=True)[0] for n in (main, fallback))
    for name in ("min_lr", "lr_start") if set(used) == {fallback} and upper != lower else ():
        if upper and (value := getattr(group.scheduler, name, None)):
            warn(
                f"{key}.scheduler.{name} = {value} is relative to {main}'s rate, {upper:.6g}, but "
                f"{fallback} takes the whole group at {lower:.6g}, so it comes out as "
                f"{value * lower / upper:.6g}. Give the group its rate as `lr`."
            )
    given = [*group.settings, *["adamw_lr"] * (group.adamw_lr is not None)]
    for half, other in ((main, fallback), (fallback, main)):
        idle = [name for name in given if only_reader(config, name) == half]
        if idle and used and half not in used:
            warn(
                f"{key}.{idle[0]} has no effect: it is a key of {half}, and {other} takes every "
                f"parameter of the group {group.name!r}."
            )


def only_reader(config: OptimizerConfig, key: str) -> str | None:
    """The half of a matrix rule that reads a key of the groups, where the other does not."""
    main, fallback = config._algorithms()
    by_main = key in {"weight_decay", *field_types(MatrixKeys)}
    by_fallback = key in {"adamw_lr", *field_types(OPTIMIZERS.config_class(fallback))}
    return None if by_main == by_fallback else main if by_main else fallback


def _given(value: float | None, inherited: _Rate) -> float | _Rate:
    return inherited if value is None else value
