"""What a config may ask of a rule, but not of an optimizer that is not ours."""

from __future__ import annotations

import dataclasses
import itertools

from torch.optim import Optimizer

from optim_factory.config import OptimizerConfig
from optim_factory.errors import ConfigError, listed
from optim_factory.optimizer.options import Options, check_clip_scope
from optim_factory.optimizer.params.groups import members_of
from optim_factory.optimizer.params.planner import Planner
from optim_factory.optimizer.params.table import Group

_LISTS = frozenset({"params", "param_names", "matrices"})


def refuse_engine_options(config: OptimizerConfig, options: Options) -> None:
    """Hooks cannot change how another optimizer rounds, decays or stores its state."""
    check_clip_scope(options, has_halves=len(config._algorithms()) > 1)
    if any(group.state_dtype == "int8" for group in (config.lr_groups or [])):
        options = dataclasses.replace(options, state_dtype="int8")
    for key in ("precision", "cautious_weight_decay", "state_dtype"):
        if (value := getattr(options, key)) not in (getattr(Options, key), "native"):
            raise ConfigError(
                f"only rules have it, and {config.optimizer_type} is an optimizer of its own",
                fix="Remove the key, or write the update as a Rule.",
                key=f"optimizer.{key}",
                value=value,
            )


def refuse_unread_keys(config: OptimizerConfig, optimizer: Optimizer) -> None:
    """A builder may pass a key on under another name, or use it up. A group's would do nothing."""
    for index, group in enumerate(config.lr_groups or []):
        for key in sorted(group.settings.keys() - optimizer.defaults.keys()):
            raise ConfigError(
                f"{type(optimizer).__name__} does not read it from its parameter groups",
                fix="Set it for the whole optimizer.",
                key=f"optimizer.lr_groups[{index}].{key}",
            )


def planned_as_one(given: Group, optimizer: Optimizer, planner: Planner) -> Group:
    """An added group with the plan's settings. Another package's optimizer takes it whole."""
    pieces = planner.complete_groups(given, optimizer.param_groups)
    settings = [{**optimizer.defaults, **piece} for piece in pieces]
    keys = set().union(*pieces) - {*given, *_LISTS}
    first, *others = settings
    if differing := [key for key in keys if any(s.get(key) != first.get(key) for s in others)]:
        parts = "; ".join(listed(piece.get("param_names", ()), 3) for piece in pieces)
        raise ConfigError(
            f"the config gives the added parameters different values of {listed(sorted(differing))}"
            f", and {type(optimizer).__name__} takes them as one group",
            fix=f"Call add_param_group once for each of these parts: {parts}. Or give the group "
            "those keys, or leave the parameters trainable at the build with a start_step.",
            key="optimizer",
        )
    params, _ = members_of(given)
    group = {key: value for key, value in pieces[0].items() if key in given or key != "name"}
    for key in _LISTS & group.keys():  # In the given order, by which checkpoints pair them up.
        pairs = (zip(map(id, each["params"]), each.get(key, ()), strict=False) for each in pieces)
        by_id = dict(itertools.chain(*pairs))
        group[key] = [by_id.get(id(param)) for param in params]
    return group
