"""A config's lr groups, and the rate and decay that each parameter starts from."""

from __future__ import annotations

from collections.abc import Collection
from typing import TypeVar

from optim_factory.config import LRGroupConfig, MatrixKeys, OptimizerConfig
from optim_factory.config.values import field_types
from optim_factory.errors import ConfigError, warn
from optim_factory.plan.matching import Candidates, by_regex, report, shadowed
from optim_factory.plan.structure.tree import Param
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
        return {f"optimizer.lr_groups[{i}]": g for i, g in enumerate(config.lr_groups or [])}
    if config.action_expert_learning_rate is None and not config.train_action_expert_only:
        return {}
    keywords = list(config.action_lr_keywords or ACTION_KEYWORDS)
    group = LRGroupConfig(ACTION_GROUP, config.action_expert_learning_rate, keywords)
    return {"optimizer.action_lr_keywords": group}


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


def check_halves(
    config: OptimizerConfig, key: str, group: LRGroupConfig, used: Collection[str], pool: Candidates
) -> None:
    """Checks a group's keys against the algorithms of a matrix rule that are `used` in it."""
    main, fallback = config._algorithms()
    rates = [config._rate_and_decay(name, True)[0] for name in (main, fallback)]
    if len(used) > 1 and group.lr is not None and group.adamw_lr is None and rates[0] != rates[1]:
        warn(
            f"{key}.lr = {group.lr} applies to both the {main} and the {fallback} parameters of "
            f"the group {group.name!r}, which elsewhere have {rates[0]} and {rates[1]}. Use "
            "lr_scale to keep their ratio, or give the group an adamw_lr."
        )
    upper, lower = (starting_values(config, n, group, has_groups=True)[0] for n in (main, fallback))
    for name in ("min_lr", "lr_start") if set(used) == {fallback} and upper != lower else ():
        if upper and (value := getattr(group.scheduler, name, None)):
            problem = (
                f"is relative to {main}'s learning rate, {upper:.6g}, but {fallback} takes the "
                f"whole group at {lower:.6g}, so it comes out as {value * lower / upper:.6g}"
            )
            fix = f"Give the group its learning rate as `lr: {lower:.6g}`."
            pool.refuse_unused(
                ConfigError(problem, fix=fix, key=f"{key}.scheduler.{name}", value=value)
            )
    given = [*group.settings, *["adamw_lr"] * (group.adamw_lr is not None)]
    for name in given if len(used) == 1 and group.fail_on_empty else ():
        if (reader := only_reader(config, name)) and reader not in used:
            problem = f"has no effect, as {reader} takes no parameter of the group {group.name!r}"
            fix = "Remove it, or set fail_on_empty: false."
            pool.refuse_unused(ConfigError(problem, fix=fix, key=f"{key}.{name}"))


def only_reader(config: OptimizerConfig, key: str) -> str | None:
    """The half of a matrix rule that reads a key of the groups, where the other does not."""
    main, fallback = config._algorithms()
    by_main = key in {"weight_decay", *field_types(MatrixKeys)}
    by_fallback = key in {"adamw_lr", *field_types(OPTIMIZERS.config_class(fallback))}
    return None if by_main == by_fallback else main if by_main else fallback


def _given(value: float | None, inherited: _Rate) -> float | _Rate:
    return inherited if value is None else value
