"""Schedulers and their config objects that earlier releases pickled."""

from typing import Any

from optim_factory.old_pickles.optimizers import Attributes
from optim_factory.registry import SCHEDULERS
from optim_factory.schedules import RunSchedule, Scheduler
from optim_factory.schedules.reduce_on_plateau import History, PlateauScheduler
from optim_factory.schedules.run_schedule import GroupSchedule


class OldScheduler(Scheduler):
    """Turns into a `Scheduler` as pickle sets its state."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        _become(self, Scheduler, state)


class OldPlateauScheduler(PlateauScheduler):
    def __setstate__(self, state: dict[str, Any]) -> None:
        _become(self, PlateauScheduler, {"_history": (), **state})


def _become(scheduler: Scheduler, cls: type[Scheduler], old: dict[str, Any]) -> None:
    """Commit 4223888 had no groups' schedules, no ramps and no `hold_on_skip`."""
    state = {key: value for key, value in old.items() if key not in _GONE_ATTRIBUTES}
    schedule = old.get("_recipe") or RunSchedule(old["config"], old["_learning_rate"])
    ramps = [ramp for _, ramp in schedule.all_ramps()]
    notes = [
        (each.group, each.follows, _by_ramp(each.unramped, [ramp.name for ramp in ramps]))
        for each in (vars(old["_ramps"])["_notes"] if "_ramps" in old else ())
    ]
    scheduler.__class__ = cls
    scheduler.__setstate__(
        state
        | {
            "_schedule": (schedule.learning_rate, schedule.groups, schedule.kept_warmups),
            "_start": None,
            "_length": 0,
            "_is_in_sequence": old.get("_is_stage", False),
            "_rates": {},
            "_ramps": (notes,),
            "_applied": "_skips" in old and old["_skips"].is_due,
        }
    )


def _by_ramp(unramped: dict[str, Any], names: list[str]) -> dict[str, Any]:
    """For a ramp on `betas.0`, all of `betas` was kept."""
    return {
        name: unramped[key][int(index)] if index else unramped[key]
        for name in names
        for key, _, index in [name.partition(".")]
        if key in unramped
    }


_GONE_ATTRIBUTES = ("_recipe", "_learning_rate", "_is_stage", "_skips", "_written")

MOVED: dict[str, Any] = {
    # Commit 4223888.
    **{f"config.scheduler.{cls.__name__}": cls for cls in SCHEDULERS.classes.values()},
    "schedules.scheduler.Scheduler": OldScheduler,
    "schedules.plateau.PlateauScheduler": OldPlateauScheduler,
    "schedules.plateau._History": History,
    # Commit a236ec6, which had a module for each type.
    **{
        f"schedules.{name.removeprefix('reduce_on_')}.{cls.__name__}": cls
        for name, cls in SCHEDULERS.classes.items()
    },
    "schedules.recipe.Recipe": RunSchedule,
    "schedules.recipe.GroupSchedule": GroupSchedule,
    "schedules.ramping.RampWriter": Attributes,
    "schedules.ramping._Notes": Attributes,
    "schedules.skips.SkipWatch": Attributes,
}
