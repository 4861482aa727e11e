"""Checks the rule's keys that a group sets, by making the config that the group steps with."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from optim_factory.config.groups import LRGroupConfig
from optim_factory.config.values import field_types, unknown_key
from optim_factory.errors import ConfigError, did_you_mean

if TYPE_CHECKING:
    from optim_factory.config.optimizer import OptimizerConfig

_GROUPS_WORD = {
    "learning_rate": "lr",
    "muon_lr": "lr",
    "muon_weight_decay": "weight_decay",
    "adamw_weight_decay": "weight_decay",
}


def checked_settings(config: OptimizerConfig, group: LRGroupConfig) -> dict[str, Any]:
    """A group's `settings` in their types, under the names that they have in `param_groups`."""
    if not group.settings:
        return {}
    known = config._group_keys()
    names = {field: name for name, field in known.items()}
    given: dict[str, Any] = {}
    for key, value in group.settings.items():
        if key in field_types(type(group)):
            fix = "Give it beside `settings`."
            raise ConfigError("is a key of the group itself", fix=fix, key=key, value=value)
        if key not in known and key not in names and key in field_types(type(config)):
            raise _not_for_a_group(key, value)
        if (name := names.get(key, key)) in given:
            raise ConfigError(f"sets {name} a second time", fix="Keep one.", key=key, value=value)
        given[name] = value
    if hasattr(config, "registered_class"):
        return _checked_arguments(config, given)
    for key in (key for key in given if key not in known):
        raise unknown_key(key, given[key], [*_own_keys(), *known])
    fields = {known[name]: value for name, value in given.items()}
    try:
        own = dataclasses.replace(config, lr_groups=None, **fields)
    except ConfigError as error:
        if not group.settings.keys() & fields:
            error.key = error.key.removeprefix("adamw_")
        raise
    return {name: getattr(own, known[name]) for name in given}


def _checked_arguments(config: Any, given: Mapping[str, Any]) -> dict[str, Any]:
    """The keys of another package's optimizer are the arguments of its class."""
    try:
        own = dataclasses.replace(config, lr_groups=None, args={**config.args, **given})
    except ConfigError as error:
        error.key = error.key.removeprefix("args.")
        if error.key in given and not error.fix.startswith("Did"):
            error.fix = f"{did_you_mean(error.key, _own_keys())} {error.fix}".lstrip()
        raise
    return {key: own.args[key] for key in given}


def _own_keys() -> list[str]:
    return [key for key in field_types(LRGroupConfig) if key != "settings"]


def _not_for_a_group(key: str, value: object) -> ConfigError:
    problem, fix = "holds for the whole optimizer", "Move it out of the group."
    if key in _GROUPS_WORD:
        fix = f"Did you mean {_GROUPS_WORD[key]!r}?"
    elif key == "args":
        fix = "Write the arguments straight into the group."
    return ConfigError(problem, fix=fix, key=key, value=value)
