"""Learning-rate schedules: one file for each, and the scheduler that applies one."""

from optim_factory.schedules import cosine_from_one, deepspeed_warmup  # noqa: F401 (they register)
from optim_factory.schedules.build import build_scheduler
from optim_factory.schedules.scheduler import Scheduler
from optim_factory.schedules.summary import describe_recipe, ramped_keys

__all__ = ["Scheduler", "build_scheduler", "describe_recipe", "ramped_keys"]
