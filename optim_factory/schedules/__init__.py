"""Learning-rate schedules: one file for each, and the scheduler that applies one."""

from optim_factory.schedules.build import build_scheduler
from optim_factory.schedules.scheduler import Scheduler

__all__ = ["Scheduler", "build_scheduler"]
