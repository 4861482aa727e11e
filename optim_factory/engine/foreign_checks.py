"""What a config may ask of a rule, but not of an optimizer that is not ours."""

from __future__ import annotations

import dataclasses

from torch.optim import Optimizer

from optim_factory.config import OptimizerConfig
from optim_factory.engine.options import Options, check_clip_scope
from optim_factory.engine.table import Group
from optim_factory.errors import ConfigError, listed, warn
from optim_factory.plan.records import BASE_GROUP


def refuse_engine_options(config: OptimizerConfig, options: Options) -> None:
    """Hooks cannot change how another optimizer rounds, decays or stores its state."""
    check_clip_scope(options, has_halves=len(config._algorithms()) > 1)
    if any(group.state_dtype == "int8" for group in config._groups()):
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
    for index, group in enumerate(config._groups()):
        for key in sorted(group.settings.keys() - optimizer.defaults.keys()):
            raise ConfigError(
                f"{type(optimizer).__name__} does not read it from its parameter groups",
                fix="Set it for the whole optimizer.",
                key=f"optimizer.lr_groups[{index}].{key}",
            )


def warn_of_unplanned(planned: list[Group], added: Group, given: set[str]) -> None:
    """Another package's optimizer takes a group as torch does, which the config may not expect."""
    for piece in planned:
        keys = piece.keys() - given - {"params", "param_names", "name", "matrices"}
        if piece["name"] != BASE_GROUP or any(piece[key] != added.get(key) for key in keys):
            warn(
                f"add_param_group gives {listed(piece['param_names'])} the optimizer's defaults, "
                "not what the config's groups and no-decay rules say. Set those in the group, or "
                "leave the parameters trainable at the build and give them a start_step."
            )
