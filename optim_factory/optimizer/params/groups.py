"""Parameter groups: their settings, and new ones that are planned and named like the rest."""

from __future__ import annotations

import copy
import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from torch import Tensor

from optim_factory.config import OptimizerConfig
from optim_factory.config.values import field_types
from optim_factory.errors import ConfigError, listed
from optim_factory.optimizer.options import Options
from optim_factory.optimizer.params.table import Group
from optim_factory.plan import MatrixView
from optim_factory.plan.outline import matrix_views
from optim_factory.registry import OPTIMIZERS
from optim_factory.rules.base import MatrixRule, Rule

Planner = Callable[[Sequence[Tensor]], list[Group]]
"""The planned groups for those of these parameters that the model trains."""


class GroupRules:
    """A rule with its config, and from those the rule of each group."""

    def __init__(self, rule: type[Rule], config: OptimizerConfig) -> None:
        self.main = rule(config)
        self.fallback = _fallback(rule, config)
        keys_from = OPTIMIZERS.nearest_class(type(config)) or type(config)
        left_out = {*field_types(OptimizerConfig), *config._build_keys, *rule.added_keys}
        self.keys = [key for key in field_types(keys_from) if key not in left_out]
        """The keys of the config that are also keys of every parameter group."""

    def defaults(self) -> Group:
        config = self.main.config
        return {"lr": config.learning_rate, **{key: getattr(config, key) for key in self.keys}}

    def of(self, group: Group) -> Rule:
        config = copy.copy(self.main.config)
        for key in self.keys:
            object.__setattr__(config, key, group[key])
        is_fallback = self.fallback and group["algorithm"] != self.main.name
        rule = (self.fallback if self.fallback and is_fallback else type(self.main))(config)
        if rule._has_amsgrad and group.get("amsgrad"):
            rule._amsgrad = True
        if "state_dtype" in group and "state_dtype" not in self.keys:
            rule._state_dtype = group["state_dtype"]
        return rule

    def checked(self, group: Group, options: Options) -> Group:
        """The group, with its settings as a config file would give them."""
        config = self.main.config
        whole = {key: getattr(config, key) for key in self.main.added_keys}
        whole["cautious_weight_decay"] = options.cautious_weight_decay
        if shared := [key for key, value in whole.items() if group.get(key, value) != value]:
            fix = "Set it in the config, or as an argument of the optimizer."
            raise ConfigError("holds for the whole optimizer", fix=fix, key=min(shared))
        if group.get("state_dtype") and "state_dtype" not in self.keys:
            group = {**group, "state_dtype": Options(state_dtype=group["state_dtype"]).state_dtype}
        given = {key: group[key] for key in self.keys if key in group}
        rate = float(group.get("lr", config.learning_rate))
        if 0 <= rate < 2**64 and all(_is_same(getattr(config, key), given[key]) for key in given):
            return group
        config = dataclasses.replace(config, learning_rate=rate, **given)
        return {**group, **{key: getattr(config, key) for key in given}}

    def routed(self, groups: Iterable[Group]) -> Iterator[Group]:
        """Under a matrix rule, a group that names no algorithm is split into matrices and rest.

        Its `matrices` say which are which. Without that key, the number of dimensions does.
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


def complete_groups(
    given: Group, existing: Sequence[Group], planner: Planner | None
) -> list[Group]:
    params, names = members_of(given)
    settings = {key: value for key, value in given.items() if key not in ("params", "param_names")}

    groups = [{**group, **settings} for group in planner(params)] if planner else []
    planned = {id(param) for group in groups for param in group["params"]}
    rest = [param for param in params if id(param) not in planned]
    if groups and not rest:
        return groups
    group = {**({"name": "base"} if planner else {}), **settings, "params": rest}
    # torch wants names on every group or on none.
    if "param_names" in existing[0] if existing else names:
        spare = spare_names(existing)
        group["param_names"] = [names.get(id(param)) or next(spare) for param in rest]
    return [*groups, group]


def write_settings(groups: Sequence[Group], settings: Sequence[Group]) -> None:
    """A tensor lr is written in place, and stays shared only between groups of one rate."""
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
        k for k in field_types(cls) if not hasattr(config, k) and k not in cls._build_keys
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
