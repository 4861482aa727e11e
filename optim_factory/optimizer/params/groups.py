"""Parameter groups: their settings, and the rule that each is stepped with."""

from __future__ import annotations

import copy
import dataclasses
import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor

from optim_factory.config import OptimizerConfig
from optim_factory.config.optimizer import group_keys
from optim_factory.config.values import field_types
from optim_factory.errors import ConfigError, listed
from optim_factory.optimizer.options import Options, check_clip_scope
from optim_factory.optimizer.params.table import Group
from optim_factory.optimizer.params.torch_keys import refuse_unknown
from optim_factory.plan import MatrixView, matrix_views
from optim_factory.registry import OPTIMIZERS
from optim_factory.rules.base import MatrixRule, Rule, make_rule

RECORD = "optim_factory"
"""The group key under which a checkpoint holds all that torch's format has no place for."""
LIVE_RECORD = '{"format": 1}'
"""A live group holds that key too, since DCP's flat form restores only the keys that it finds."""

_NOT_SETTINGS = ("norm_group", "matrices", "params", "param_names", "name", RECORD)
_SCHEDULE_KEYS = {"start_step": 0, "stop_step": None, "scheduler": None}
_SHARED_OPTIONS = {field.name for field in dataclasses.fields(Options)} - {"state_dtype"}
_RUN_KEYS = frozenset({*_SCHEDULE_KEYS, *_SHARED_OPTIONS} - {"weight_average"})
"""The config keys that would do nothing in a parameter group."""


class GroupRules:
    """A rule with its config, and from those the rule of each group."""

    def __init__(self, rule: type[Rule], config: OptimizerConfig) -> None:
        self.main = rule(config)
        self.fallback = _fallback(rule, config)
        self.keys = list(group_keys(type(config), rule))
        """The keys of the config that are also keys of every parameter group."""
        self._numeric = [key for key in self.keys if field_types(type(config))[key] is float]

    def defaults(self) -> Group:
        config = self.main.config
        return {"lr": config.learning_rate, **{key: getattr(config, key) for key in self.keys}}

    def of(self, group: Group) -> Rule:
        config = copy.copy(self.main.config)
        for key in self.keys:
            object.__setattr__(config, key, group[key])
        is_fallback = self.fallback and group["algorithm"] != self.main.name
        rule = self.fallback if self.fallback and is_fallback else type(self.main)
        made = make_rule(rule, config, amsgrad=bool(group.get("amsgrad")))
        made.allows_average = allows_average(group)
        return made

    def of_each(self, groups: Iterable[Group]) -> list[Rule]:
        """The rules of a step. Anyone may have edited the groups, so their keys are checked."""
        rules = []
        for group in groups:
            for key in (key for key in self._numeric if not hasattr(group[key], "__float__")):
                raise TypeError(f"A group's {key} must be a number, not {group[key]!r}.")
            rules.append(rule := self.of(group))
            refuse_unknown(group, rule, self.keys)
        return rules

    def added_keys(self) -> dict[str, Any]:
        """The values of the rule's `added_keys`, which hold for the whole optimizer."""
        return {key: plain(getattr(self.main.config, key)) for key in self.main.added_keys}

    def check(self, options: Options) -> None:
        """Refuses options that the rule cannot follow."""
        check_clip_scope(options, has_halves=self.fallback is not None)
        rule = self.fallback if self.fallback and self.main.decoupled_decay else self.main
        if options.cautious_weight_decay and not rule.decoupled_decay:
            raise ConfigError(
                f"it is a form of decoupled decay, which {rule.name} does not have",
                fix="Remove it, or use a rule such as adamw, muon or lion.",
                key="optimizer.cautious_weight_decay",
                value=True,
            )

    def checked(self, group: Group) -> Group:
        """The group, with its settings as a config file would give them."""
        config = self.main.config
        _refuse_changes(group, {key: getattr(config, key) for key in self.main.added_keys})
        if group.get("state_dtype"):
            group = {**group, "state_dtype": Options(state_dtype=group["state_dtype"]).state_dtype}
        given = {key: group[key] for key in self.keys if key in group}
        rate = float(group.get("lr", config.learning_rate))
        if 0 <= rate < 2**64 and all(_is_same(getattr(config, key), given[key]) for key in given):
            return group
        config = dataclasses.replace(config, learning_rate=rate, **given)
        return {**group, **{key: getattr(config, key) for key in given}}

    def routed(self, groups: Iterable[Group]) -> Iterator[Group]:
        """Under a matrix rule, a group that names no algorithm is split in two.

        Its `matrices` say which parameters the matrix rule takes.
        Without that key, the number of dimensions does.
        """
        if self.fallback is None:
            yield from groups
            return
        algorithms = self.main.name, self.fallback.name
        for group in groups:
            if "algorithm" in group or not group["params"]:
                if (name := group.get("algorithm", algorithms[0])) not in algorithms:
                    raise ValueError(f"A group's algorithm is in {algorithms}, not {name!r}.")
                yield {**group, "algorithm": name}
                continue
            views = group.get("matrices") or [param.ndim > 1 for param in group["params"]]
            for name, takes_matrices in zip(algorithms, (True, False), strict=True):
                chosen = [bool(view) == takes_matrices for view in views]
                lists = {"params", "param_names", "matrices"} & group.keys()
                if any(chosen):
                    half = {key: list(itertools.compress(group[key], chosen)) for key in lists}
                    half |= {} if takes_matrices else {"matrices": []}
                    yield {**group, **half, "algorithm": name}

    def not_a_matrix(self, name: str) -> ValueError:
        assert self.fallback
        return ValueError(
            f"A {self.main.name} group holds a vector or a scalar, {name!r}. Give it to a group "
            f"whose algorithm is {self.fallback.name!r}."
        )


def listed_group(given: Group) -> Group:
    """The group with its parameters in a list."""
    if not isinstance(given, dict):
        raise TypeError(f"A parameter group is a dict with the key 'params', not {type(given)}.")
    if isinstance(given["params"], set):
        raise TypeError("A set has another order in each run. Pass the parameters in a list.")
    params = given["params"]
    return {**given, "params": [params] if isinstance(params, Tensor) else list(params)}


def members_of(given: Group) -> tuple[list[Tensor], dict[int, str]]:
    """A listed group's parameters, and by id the names of those that have one."""
    items = given["params"]
    params = [item[1] if isinstance(item, tuple) else item for item in items]
    if not all(isinstance(param, Tensor) for param in params):
        raise TypeError("'params' holds tensors, or (name, tensor) pairs.")
    names = {id(item[1]): item[0] for item in items if isinstance(item, tuple)}
    names.update(zip(map(id, params), given.get("param_names", ()), strict=False))
    return params, names


def with_views(groups: Sequence[Group], beside: Sequence[Group] = ()) -> list[Group]:
    """The listed groups, with the `matrices` that all their names and shapes together suggest."""
    members = list(map(members_of, (*beside, *groups)))
    names = {key: name for _, each in members for key, name in each.items() if name[:1] != "#"}
    views = matrix_views([param for params, _ in members for param in params], names)
    completed = []
    for group, (params, _) in zip(groups, members[len(beside) :], strict=True):
        found = [views[id(param)] for param in params]
        if "algorithm" not in group:
            group = {"matrices": found, **group}
        elif group["algorithm"] == "muon" and all(param.ndim > 1 for param in params):
            group = {"matrices": [view or MatrixView() for view in found], **group}
        completed.append(group)
    return completed


def allows_average(group: Mapping[str, Any]) -> bool:
    """Whether a group's weights are averaged, where the optimizer keeps an average."""
    return group.get("weight_average") is not False


def refuse_run_keys(group: Group, options: Options, own_keys: Collection[str]) -> None:
    """Refuses config keys that would do nothing in a group. `own_keys` are those that it reads.

    It checks a group when it is added, and again before each update.
    """
    if "learning_rate" in group and "lr" not in group and "learning_rate" not in own_keys:
        raise ConfigError("a parameter group calls it lr", fix="Rename it.", key="learning_rate")
    average = group.get("weight_average")
    is_switch = average is None or average is False or (average is True and options.weight_average)
    if not is_switch:
        _refuse_changes(group, {"weight_average": options.weight_average})
    for key in sorted(_RUN_KEYS.intersection(group).difference(own_keys)):
        if key not in _SCHEDULE_KEYS:
            _refuse_changes(group, {key: getattr(options, key)})
        elif group[key] != _SCHEDULE_KEYS[key]:
            raise ConfigError(
                "only an entry of lr_groups has it, and a parameter group would ignore it",
                fix="Remove it from the group. Give these parameters an entry in the config's "
                "lr_groups, with fail_on_empty: false if they are frozen at the build.",
                key=key,
                value=group[key],
            )


def without_ignored(saved: Group, live: Group) -> Group:
    """A saved group without the config keys that its run ignored, and that a step would refuse."""
    ignored = _RUN_KEYS.difference(live)
    return {key: value for key, value in saved.items() if key not in ignored}


def _refuse_changes(group: Group, shared: Mapping[str, Any]) -> None:
    if keys := [key for key, value in shared.items() if group.get(key, value) != value]:
        raise ConfigError(
            "holds for the whole optimizer, and a parameter group would ignore it",
            fix="Remove it from the group. Set it in the config, or as an argument of the "
            "optimizer.",
            key=min(keys),
        )


def settings_of(group: Group) -> Group:
    return {key: plain(value) for key, value in group.items() if key not in _NOT_SETTINGS}


def comparable_settings(group: Group) -> Group:
    """A schedule moves `lr` by design, so what counts is the learning rate that it multiplies."""
    settings = {key: (*v,) if isinstance(v, list) else v for key, v in settings_of(group).items()}
    settings["lr"] = settings.pop("initial_lr", settings.get("lr"))
    return settings


def plain(value: Any) -> Any:
    """A copy that `weights_only=True` loads, whatever the user put into a group."""
    if getattr(value, "ndim", None) == 0:  # A scalar of torch or NumPy.
        return value.item()
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return (tuple if isinstance(value, tuple) else list)(map(plain, value))
    return value


def write_settings(groups: Sequence[Group], settings: Sequence[Group]) -> None:
    """A tensor lr is written in place, and stays shared only between groups with equal values."""
    written: dict[int, float] = {}
    for group, new in zip(groups, settings, strict=True):
        rate = group["lr"]
        group.update(new)
        if isinstance(rate, Tensor):
            is_taken = written.setdefault(id(rate), new["lr"]) != new["lr"]
            group["lr"] = (rate.clone() if is_taken else rate).fill_(new["lr"])


def _fallback(rule: type[Rule], config: OptimizerConfig) -> type[Rule] | None:
    if not issubclass(rule, MatrixRule):
        return None
    fallback: type[Rule] | None = OPTIMIZERS.rule(rule.fallback)
    if fallback is None or issubclass(fallback, MatrixRule):
        raise TypeError(
            f"The fallback of {rule.__name__} must name an elementwise rule that is registered "
            f"with register_rule, such as 'adamw', not {rule.fallback!r}."
        )
    cls = OPTIMIZERS.classes[rule.fallback]
    if missing := [
        k for k in field_types(cls) if not hasattr(config, k) and k not in cls.build_only_keys
    ]:
        raise TypeError(
            f"{rule.fallback}, the fallback of {rule.__name__}, reads {listed(missing)}. "
            f"Add that to {type(config).__name__}."
        )
    return fallback


def _is_same(checked: Any, given: Any) -> bool:
    return type(checked) is type(given) and bool(checked == given)


def spare_names(groups: Sequence[Group]) -> Iterator[str]:
    taken = set().union(*(group["param_names"] for group in groups))
    yield from (name for n in itertools.count(len(taken)) if (name := f"#{n}") not in taken)
