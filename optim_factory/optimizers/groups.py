"""Parameter groups: their defaults, and new ones that are planned and named like the rest."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Sequence

from torch import Tensor

from optim_factory.config import OptimizerConfig
from optim_factory.optimizers.roster import Group

Planner = Callable[[Sequence[Tensor]], list[Group]]
"""The planned groups for those of these parameters that the model trains."""


def complete_groups(
    given: Group, existing: Sequence[Group], planner: Planner | None
) -> list[Group]:
    if not isinstance(given, dict):
        raise TypeError(f"A parameter group is a dict with the key 'params', not {type(given)}.")
    if isinstance(given["params"], set):
        raise TypeError("A set has another order in each run. Pass the parameters in a list.")
    items = [given["params"]] if isinstance(given["params"], Tensor) else list(given["params"])
    params = [item[1] if isinstance(item, tuple) else item for item in items]
    if not all(isinstance(param, Tensor) for param in params):
        raise TypeError("'params' holds tensors, or (name, tensor) pairs.")
    names = {id(item[1]): item[0] for item in items if isinstance(item, tuple)}
    names.update(zip(map(id, params), given.get("param_names", ()), strict=False))
    settings = {key: value for key, value in given.items() if key not in ("params", "param_names")}

    groups = [{**group, **settings} for group in planner(params)] if planner else []
    planned = {id(param) for group in groups for param in group["params"]}
    rest = [param for param in params if id(param) not in planned]
    if groups and not rest:
        return groups
    group = {**({"name": "base"} if planner else {}), **settings, "params": rest}
    # torch wants names on every group or on none.
    if "param_names" in existing[0] if existing else names:
        taken = {name for other in existing for name in other["param_names"]}
        spare = (name for n in itertools.count(len(taken)) if (name := f"#{n}") not in taken)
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


def group_defaults(config: OptimizerConfig) -> Group:
    """The rate, and each key that the config's class adds to those of every optimizer."""
    common = {field.name for field in dataclasses.fields(OptimizerConfig)}
    own = [field.name for field in dataclasses.fields(config) if field.name not in common]
    return {"lr": config.learning_rate, **{key: getattr(config, key) for key in own}}
