"""From a config to a scheduler."""

from __future__ import annotations

from torch.optim import Optimizer

from optim_factory.config import blame, load_for_scheduler
from optim_factory.config.loading import sets_learning_rate
from optim_factory.config.values import coerce, under
from optim_factory.engine.optimizer import RuleOptimizer
from optim_factory.errors import ConfigError
from optim_factory.registry import SCHEDULERS
from optim_factory.schedules.plateau import PlateauScheduler, PlateauSchedulerConfig
from optim_factory.schedules.scheduler import Scheduler, innermost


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
    if not config.num_training_steps and (horizon := _horizon(num_training_steps)) is not None:
        config.num_training_steps = horizon
    rate = hyperparams.optimizer.learning_rate
    if not sets_learning_rate(hyperparams):
        rate = float(optimizer.defaults.get("lr") or optimizer.param_groups[0]["lr"])
    resume_settings = hyperparams.optimizer.resume_settings
    if isinstance(ours := innermost(optimizer), RuleOptimizer) and resume_settings == "checkpoint":
        resume_settings = ours._options.resume_settings

    with blame(hyperparams):
        SCHEDULERS.builder(config.scheduler_type)  # Its error has the whole key already.
        with under("scheduler"):
            cls = PlateauScheduler if isinstance(config, PlateauSchedulerConfig) else Scheduler
            return cls(optimizer, config, rate, resume_settings)


def _horizon(steps: object) -> int | None:
    try:
        horizon: int | None = coerce(steps, int | None)
        if horizon is not None and horizon < 0:
            raise ConfigError("out of range", fix="Use a value that is at least 0.", value=steps)
    except ConfigError as error:
        error.source, error.key = "build_scheduler", "num_training_steps"
        raise
    return horizon
