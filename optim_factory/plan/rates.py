"""Which lr group each parameter is in, and the rate and decay that it starts from."""

from __future__ import annotations

from typing import TypeVar

from optim_factory.config import LRGroupConfig, OptimizerConfig
from optim_factory.errors import ConfigError
from optim_factory.plan.matching import Candidates, by_regex, by_substring, report, shadowed
from optim_factory.plan.tree import Param

_Rate = TypeVar("_Rate")

_ACTION_GROUP = "action_lr_group"
_ACTION_KEYWORDS = (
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
        return {f"optimizer.lr_groups[{i}].include": g for i, g in enumerate(config.lr_groups)}
    if config.action_expert_learning_rate is None and not config.train_action_expert_only:
        return {}
    keywords = list(config.action_lr_keywords or _ACTION_KEYWORDS)
    group = LRGroupConfig(_ACTION_GROUP, config.action_expert_learning_rate, keywords)
    return {"optimizer.action_lr_keywords": group}


def assign_groups(groups: dict[str, LRGroupConfig], pool: Candidates) -> dict[Param, LRGroupConfig]:
    """The group of each parameter that is in one."""
    found = {
        key: {part: by_substring(pool.trainable, part) for part in group.include}
        for key, group in groups.items()
    }
    named = {param for parts in found.values() for params in parts.values() for param in params}
    assigned: dict[Param, LRGroupConfig] = {}
    for key, group in groups.items():
        members = [param for params in found[key].values() for param in params]
        if group.include_1d:
            members += [p for p in pool.trainable if len(p.shape) == 1 and p not in named]
        for param in members:
            if (first := assigned.setdefault(param, group)) is not group:
                name = " = ".join(param.names)
                problem = f"{name} is in two groups, {first.name!r} and {group.name!r}"
                fix = "Narrow one `include`, or use lr_scaling_plan, where the first match wins."
                raise ConfigError(problem, fix=fix, key=key, value=group.include)
        if pool.strict and group.fail_on_empty:
            _check_used(key, group, found[key], bool(members), pool)
    return assigned


def _check_used(
    key: str, group: LRGroupConfig, found: dict[str, list[Param]], used: bool, pool: Candidates
) -> None:
    if not used:
        frozen = [param for part in group.include for param in by_substring(pool.frozen, part)]
        text = next(iter(group.include), "")
        can_be_empty = group.name != _ACTION_GROUP
        raise pool.dead_rule(key, group.include, frozen, text, can_be_empty=can_be_empty)
    if tuple(group.include) != _ACTION_KEYWORDS:
        for part in (part for part, params in found.items() if not params):
            unused = pool.dead_rule(key, part, by_substring(pool.frozen, part), part)
            report(unused, fatal=False)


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
    return (_given(group.lr, lr), _given(group.weight_decay, decay)) if group else (lr, decay)


def _given(value: float | None, inherited: _Rate) -> float | _Rate:
    return inherited if value is None else value
