"""What the builders would find in a config, as far as it needs no model."""

from __future__ import annotations

import sys

from optim_factory.config import TrainHyperParams, blame
from optim_factory.engine import classes
from optim_factory.engine.foreign_checks import refuse_engine_options
from optim_factory.engine.groups import GroupRules
from optim_factory.engine.options import Options
from optim_factory.engine.stateful import check_options
from optim_factory.plan import rates
from optim_factory.registry import OPTIMIZERS
from optim_factory.schedules.build import build_recipe
from optim_factory.schedules.recipe import Recipe


def rehearse(cfg: TrainHyperParams, horizon: int = sys.maxsize) -> Recipe:
    """Raises and warns as the builders would, and returns what the scheduler would follow.

    A config may leave its horizon to the trainer, so the lack of one is no error.
    """
    with blame(cfg):
        name, options = cfg.optimizer.optimizer_type, Options.of(cfg.optimizer, cfg.seed)
        if OPTIMIZERS.builder(name) is classes.build:
            refuse_engine_options(cfg.optimizer, options)
        if rule := OPTIMIZERS.rule(name):
            check_options(GroupRules(rule, cfg.optimizer), options)
        cfg.optimizer._warn_of_idle_keys(has_groups=bool(rates.lr_groups(cfg.optimizer)))
    return build_recipe(cfg, horizon)
