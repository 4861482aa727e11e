"""From a config to a scheduler."""

from __future__ import annotations

import math

from torch.optim import Optimizer

from optim_factory.config import PlateauSchedulerConfig, blame, load_for_scheduler
from optim_factory.config.loading import sets_learning_rate
from optim_factory.config.scheduler import FloorKeys
from optim_factory.config.values import coerce, under
from optim_factory.errors import ConfigError
from optim_factory.registry import SCHEDULERS
from optim_factory.schedules.plateau import PlateauScheduler
from optim_factory.schedules.scheduler import Scheduler


def build_scheduler(
    optimizer: Optimizer, cfg: object, *, num_training_steps: int | None = None
) -> Scheduler:
    """One `LRScheduler` that scales every group of any torch optimizer by the same multiplier.

    Args:
        optimizer: Its groups' rates become their `initial_lr`.
        cfg: Anything that `load_config` takes, or the scheduler section alone. Where it sets no
            `learning_rate`, `min_lr` and `lr_start` are relative to the optimizer's own.
        num_training_steps: The horizon, where `cfg` has none.

    Raises:
        ConfigError: The config is invalid, or the schedule needs a horizon and has none.
    """
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"Expected a torch optimizer first, not {type(optimizer).__name__}.")
    hyperparams = load_for_scheduler(cfg)
    config = hyperparams.scheduler  # Loading made it a copy, which is ours to complete.
    config.num_training_steps = config.num_training_steps or _horizon(num_training_steps)
    rate = hyperparams.optimizer.learning_rate
    if not sets_learning_rate(hyperparams):
        rate = float(optimizer.defaults.get("lr") or optimizer.param_groups[0]["lr"])

    with blame(hyperparams):
        SCHEDULERS.builder(config.scheduler_type)
    with blame(hyperparams), under("scheduler"):
        config.num_warmup_steps = math.ceil(config.warmup_length())
        start = None if config.lr_start is None else _share("lr_start", config.lr_start, rate)
        if isinstance(config, FloorKeys) and config.min_lr is not None:
            config.min_lr_ratio = _share("min_lr", config.min_lr, rate)
        if isinstance(config, PlateauSchedulerConfig):
            return PlateauScheduler(optimizer, config, start, rate)
        return Scheduler(optimizer, config, start)


def _horizon(steps: object) -> int | None:
    try:
        horizon: int | None = coerce(steps, int | None)
        if horizon is not None and horizon < 0:
            raise ConfigError("out of range", fix="Use a value that is at least 0.", value=steps)
    except ConfigError as error:
        error.source, error.key = "build_scheduler", "num_training_steps"
        raise
    return horizon


def _share(key: str, value: float, learning_rate: float) -> float:
    if value > learning_rate:
        problem = f"is above the learning rate, {learning_rate}"
        raise ConfigError(problem, fix="Lower it, or raise the rate.", key=key, value=value)
    return value and value / learning_rate
