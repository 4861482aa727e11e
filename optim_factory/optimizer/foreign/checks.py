"""Checks that another package's optimizer can do what the config asks."""

from __future__ import annotations

import dataclasses
import itertools

from torch.optim import Optimizer

from optim_factory.config import OptimizerConfig
from optim_factory.config.normalize import normalize
from optim_factory.errors import ConfigError, listed, warn
from optim_factory.optimizer.options import Options, check_clip_scope
from optim_factory.optimizer.params.groups import members_of
from optim_factory.optimizer.params.param import NARROW
from optim_factory.optimizer.params.planner import Planner
from optim_factory.optimizer.params.table import Group

_LISTS = frozenset({"params", "param_names", "matrices"})


def refuse_engine_options(config: OptimizerConfig, options: Options) -> None:
    """Nothing outside an optimizer's step can change its rounding, weight decay or state."""
    check_clip_scope(options, has_halves=normalize(config).has_fallback)
    if any(group.state_dtype == "int8" for group in config.lr_groups or ()):
        options = dataclasses.replace(options, state_dtype="int8")
    keys = "precision", "cautious_weight_decay", "state_dtype", "step_in_backward", "offload_state"
    for key in (*keys, "clip_scope", "compile"):
        if (value := getattr(options, key)) not in (getattr(Options(), key), "native", "algorithm"):
            raise ConfigError(
                f"needs a rule such as adamw: {config.optimizer_type} is another package's "
                "optimizer, whose update optim-factory cannot change",
                fix="Remove the key, or write the update as a Rule.",
                key=f"optimizer.{key}",
                value=value,
            )


def check_built(optimizer: Optimizer, config: OptimizerConfig, options: Options) -> None:
    """The checks above, and those that need the optimizer itself."""
    refuse_engine_options(config, options)
    # A builder may rename a key or use it up. A group's value for that key would do nothing.
    for index, group in enumerate(config.lr_groups or []):
        for key in sorted(group.settings.keys() - optimizer.defaults.keys()):
            raise ConfigError(
                f"{type(optimizer).__name__} does not read it from its parameter groups",
                fix="Set it for the whole optimizer.",
                key=f"optimizer.lr_groups[{index}].{key}",
            )
    if type(optimizer).__module__.startswith("prodigyopt."):
        _refuse_several_learning_rates(optimizer, config)
    # Only a warning: some optimizers round with care, and large updates are not lost.
    params = (param for group in optimizer.param_groups for param in group["params"])
    if config.precision == "auto" and any(param.dtype in NARROW for param in params):
        warn(
            f"{type(optimizer).__name__} updates 16-bit weights by itself. If it rounds to "
            "nearest, as torch's optimizers do, small updates are lost. Use float32 weights or a "
            "rule such as adamw, or accept that with `precision: native`."
        )


def _refuse_several_learning_rates(optimizer: Optimizer, config: OptimizerConfig) -> None:
    """prodigyopt estimates one step size, and raises at the first step whose groups differ."""
    lrs = {group["lr"] for group in optimizer.param_groups} - {0}
    if len(lrs) > 1 or any(group.scheduler for group in config.lr_groups or ()):
        raise ConfigError(
            "takes one learning rate for all parameters, and this config gives some another",
            fix="Remove layer_decay, lr_scaling_plan, and each group's lr, lr_scale and scheduler.",
            key="optimizer.optimizer_type",
            value=config.optimizer_type,
        )


def planned_as_one(given: Group, optimizer: Optimizer, planner: Planner) -> Group:
    """An added group with the plan's settings. Another package's optimizer takes it whole."""
    planned = planner.complete_groups(given, optimizer.param_groups)
    settings = [{**optimizer.defaults, **each} for each in planned]
    keys = set().union(*planned) - {*given, *_LISTS}
    first, *others = settings
    if differing := [key for key in keys if any(s.get(key) != first.get(key) for s in others)]:
        parts = "; ".join(listed(each.get("param_names", ()), 3) for each in planned)
        raise ConfigError(
            f"the config gives the added parameters different values of {listed(sorted(differing))}"
            f", and {type(optimizer).__name__} takes them as one group",
            fix=f"Call add_param_group once for each of these parts: {parts}. Or give the group "
            "those keys, or leave the parameters trainable at the build with a start_step.",
            key="optimizer",
        )
    params, _ = members_of(given)
    group = {key: value for key, value in planned[0].items() if key in given or key != "name"}
    for key in _LISTS & group.keys():  # In the given order, by which checkpoints pair them up.
        pairs = (zip(map(id, each["params"]), each.get(key, ()), strict=False) for each in planned)
        by_id = dict(itertools.chain(*pairs))
        group[key] = [by_id.get(id(param)) for param in params]
    return group
