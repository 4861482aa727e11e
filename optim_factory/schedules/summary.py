"""What a config alone tells of its schedule, without an optimizer or the run's length."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

from optim_factory.config import LRGroupConfig, SchedulerConfig, TrainHyperParams
from optim_factory.config.settings import default_of


def ramped_names(hyperparams: TrainHyperParams) -> frozenset[str]:
    """The settings of parameter groups that some ramp moves, such as `momentum` or `betas.0`."""
    groups = hyperparams.optimizer.lr_groups or []
    sections = [hyperparams.scheduler, *(group.scheduler for group in groups)]
    ramps = (section.ramps or () for section in sections if section)
    return frozenset(name for names in ramps for name in names)


def describe_schedule(hyperparams: TrainHyperParams) -> tuple[str, ...]:
    """Lines for `explain`: when each group is active, its own curve, and the ramps."""
    top = hyperparams.scheduler
    lines = [f"Ramp of {line}" for line in _ramp_lines(top, 0, "the run")]
    if top.hold_on_skip:
        lines.append("A skipped update does not advance the schedule.")
    for group in hyperparams.optimizer.lr_groups or []:
        lines += _group_lines(group, top)
    return tuple(lines)


def _group_lines(group: LRGroupConfig, top: SchedulerConfig) -> Iterator[str]:
    subject, start = f"Group {group.name}", group.start_step
    if start or group.stop_step:
        end = f"to {group.stop_step - 1:,}" if group.stop_step else "on"
        yield f"{subject} takes part from update {start:,} {end}."
    since = f" from update {start:,}" if start else ""
    if own := group.scheduler:
        yield f"{subject} has its own {own.scheduler_type} schedule{since}{_given_keys(own)}."
        yield from (
            f"{subject}'s ramp of {line}" for line in _ramp_lines(own, start, "its schedule")
        )
    elif start:
        yield f"{subject} starts the run's {top.scheduler_type} schedule afresh{since}."


def _given_keys(section: SchedulerConfig) -> str:
    keys = [
        f"{field.name} {value}"
        for field in dataclasses.fields(section)
        if field.init and field.name not in ("scheduler_type", "ramps")
        if (value := getattr(section, field.name)) != default_of(field)
    ]
    return f": {', '.join(keys)}" if keys else ""


def _ramp_lines(section: SchedulerConfig, start: int, whole: str) -> Iterator[str]:
    def when(place: int | str) -> str:
        return f"{place} of {whole}" if isinstance(place, str) else f"update {start + place:,}"

    for name, points in (section.ramps or {}).items():
        yield f"{name}: {', '.join(f'{value:g} at {when(place)}' for place, value in points)}."
