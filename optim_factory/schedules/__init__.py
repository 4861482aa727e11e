"""Learning-rate schedules: the pure curves, the ramps, and the scheduler that applies them."""

from optim_factory.schedules.build import build_schedule, build_scheduler
from optim_factory.schedules.lr_scheduler import Scheduler
from optim_factory.schedules.run_schedule import RunSchedule
from optim_factory.schedules.summary import describe_schedule, ramped_names

__all__ = [
    "RunSchedule",
    "Scheduler",
    "build_schedule",
    "build_scheduler",
    "describe_schedule",
    "ramped_names",
]
