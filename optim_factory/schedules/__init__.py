"""Learning-rate schedules: one file for each, and the scheduler that applies one."""

from optim_factory.schedules import (  # noqa: F401 (they register)
    cosine_from_one,
    deepspeed_warmup,
    growing_batch,
)
from optim_factory.schedules.build import build_scheduler
from optim_factory.schedules.scheduler import Scheduler
from optim_factory.schedules.summary import describe_recipe, ramped_keys

__all__ = ["Scheduler", "build_scheduler", "describe_recipe", "ramped_keys"]
