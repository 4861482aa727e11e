"""Turns every spelling of an optimizer's config into one description.

`dmuon`, the action expert's keys and a class's `args` say in other words what `muon`, `lr_groups`
and `weight_decay` say. The plan and the optimizer read the result, and know none of the spellings.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from optim_factory.config.classes import ClassConfig
from optim_factory.config.dmuon import DMuonConfig, as_muon, refuse_idle_dmuon_keys
from optim_factory.config.groups import LRGroupConfig
from optim_factory.config.matrix import MatrixKeys
from optim_factory.config.optimizer import OptimizerConfig, group_keys
from optim_factory.config.provenance import chosen_keys
from optim_factory.config.values import field_types
from optim_factory.errors import ConfigError
from optim_factory.registry import OPTIMIZERS

ACTION_GROUP = "action_lr_group"
"""The group that `action_expert_learning_rate` and `train_action_expert_only` stand for."""
ACTION_KEYWORDS = (
    "action_preprocessor",
    "moe.experts.1",
    "qkv_proj_experts.1",
    "o_proj_experts.1",
    "input_layernorms.1",
    "post_attention_layernorms.1",
    "model.norms.1",
)
"""wall-x's names for the action expert's parameters."""


class Algorithm(NamedTuple):
    """An update rule, with the values that its parameters get before scales and no-decay rules."""

    name: str
    lr: float
    weight_decay: float | None
    """None where the config has no weight decay."""


@dataclass(frozen=True)
class NormalizedConfig:
    """What an optimizer's config means, however it was spelled.

    Attributes:
        written: The config itself. It has the keys that all types share, such as
            `lr_scaling_plan`, and knows where each key was set.
        rule: The `Rule` class that takes the steps. None for someone else's optimizer.
        rule_config: The config that the rule or the builder reads.
        algorithms: One, or for a matrix rule two: that of the matrices, then the fallback.
        groups: The named groups, each under the config key that errors about it show.
        assumes_replicas: Whether plain tensors count as replicas on all ranks, where no wrapper
            says how the model is distributed.
    """

    written: OptimizerConfig
    rule: Any
    rule_config: OptimizerConfig
    algorithms: tuple[Algorithm, ...]
    groups: Mapping[str, LRGroupConfig]
    assumes_replicas: bool

    @property
    def has_fallback(self) -> bool:
        """Whether a matrix rule takes some parameters, and its fallback the others."""
        return len(self.algorithms) > 1

    @property
    def group_keys(self) -> dict[str, str]:
        """The keys of `rule_config` that each parameter group has, by their names in the group."""
        return group_keys(type(self.rule_config), self.rule)

    def algorithms_in(self, group: LRGroupConfig | None) -> tuple[Algorithm, ...]:
        """`algorithms`, with the learning rates and the weight decay that a group gives them."""
        if group is None:
            return self.algorithms
        found = []
        for index, (name, lr, weight_decay) in enumerate(self.algorithms):
            scale = 1.0 if group.lr_scale is None else group.lr_scale
            lr = _first(group.adamw_lr if index else None, group.lr, lr * scale)
            found.append(Algorithm(name, lr, _first(group.weight_decay, weight_decay)))
        return tuple(found)

    def only_reader(self, key: str) -> str | None:
        """The name of the algorithm that reads a group's key, if only one of two reads it."""
        if not self.has_fallback:
            return None
        main, fallback = (algorithm.name for algorithm in self.algorithms)
        by_main = key in {"weight_decay", *field_types(MatrixKeys)}
        by_fallback = key in {"adamw_lr", *field_types(OPTIMIZERS.config_class(fallback))}
        return None if by_main == by_fallback else main if by_main else fallback


def normalize(config: OptimizerConfig) -> NormalizedConfig:
    """The description of a config as it is now. Later edits of the config do not update it."""
    rule, groups = OPTIMIZERS.rule(config.optimizer_type), _groups(config)
    algorithms, rule_config = _algorithms(config, rule), config
    if isinstance(config, DMuonConfig):
        if rule is OPTIMIZERS.rule("muon"):  # A subclass with its own builder keeps its keys.
            rule_config = as_muon(config)
        if groups:  # As in wall-x, where groups put `muon_lr` and `adamw_lr` out of use.
            algorithms = tuple(each._replace(lr=config.learning_rate) for each in algorithms)
    assumes_replicas = isinstance(config, DMuonConfig)
    return NormalizedConfig(config, rule, rule_config, algorithms, groups, assumes_replicas)


def refuse_idle_keys(normalized: NormalizedConfig) -> None:
    """Refuses a stated key that the config's other keys leave without effect."""
    config, chosen = normalized.written, chosen_keys(normalized.written)
    if config.action_lr_keywords and not normalized.groups and "action_lr_keywords" in chosen:
        raise ConfigError(
            "has no effect by itself",
            fix="Add action_expert_learning_rate or train_action_expert_only, or remove it.",
            key="optimizer.action_lr_keywords",
            value=config.action_lr_keywords,
        )
    if config.weight_average and (key := getattr(normalized.rule, "average_key", "")) in chosen:
        problem, fix = "weight_average has a decay of its own", "Keep one of them."
        raise ConfigError(problem, fix=fix, key=f"optimizer.{key}", value=getattr(config, key))
    keeps_average = config.weight_average or getattr(normalized.rule, "average_key", None)
    for key, group in normalized.groups.items():
        if group.weight_average and not keeps_average:
            raise ConfigError(
                "the optimizer keeps no average of the weights",
                fix="Set optimizer.weight_average, and give the groups that shall have no "
                "average `weight_average: false`.",
                key=f"{key}.weight_average",
                value=True,
            )
    if isinstance(config, DMuonConfig):
        refuse_idle_dmuon_keys(config, has_groups=bool(normalized.groups))


def _groups(config: OptimizerConfig) -> dict[str, LRGroupConfig]:
    if config.lr_groups:
        if config.action_lr_keywords:
            raise ConfigError(
                "cannot be used beside lr_groups",
                fix="Move the keywords to a group's `include`.",
                key="optimizer.action_lr_keywords",
                value=config.action_lr_keywords,
            )
        return {f"optimizer.lr_groups[{i}]": group for i, group in enumerate(config.lr_groups)}
    if config.action_expert_learning_rate is None and not config.train_action_expert_only:
        return {}
    keywords = list(config.action_lr_keywords or ACTION_KEYWORDS)
    group = LRGroupConfig(ACTION_GROUP, config.action_expert_learning_rate, keywords)
    return {"optimizer.action_lr_keywords": group}


def _algorithms(config: OptimizerConfig, rule: Any) -> tuple[Algorithm, ...]:
    lr, weight_decay = config.learning_rate, getattr(config, "weight_decay", None)
    if isinstance(config, ClassConfig):
        weight_decay = config.args.get("weight_decay", weight_decay)
    if not isinstance(config, MatrixKeys):
        return (Algorithm(config.optimizer_type, lr, weight_decay),)
    names = {"muon": "muon", "adamw": "adamw"}  # By the prefix of that algorithm's own keys.
    if hasattr(rule, "fallback"):
        fallback = getattr(OPTIMIZERS.rule(rule.fallback), "name", rule.fallback)
        names = {"muon": rule.name, "adamw": fallback}
    return tuple(
        Algorithm(
            name,
            _first(getattr(config, f"{prefix}_lr", None), lr),
            _first(getattr(config, f"{prefix}_weight_decay", None), weight_decay),
        )
        for prefix, name in names.items()
    )


def _first(*values: float | None) -> Any:
    """The first value that is not None, or None."""
    return next((value for value in values if value is not None), None)
