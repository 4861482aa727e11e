"""What a config's recipe does over the run, as far as that needs no optimizer and no horizon."""

from __future__ import annotations

from collections.abc import Iterator

from optim_factory.config import LRGroupConfig, SchedulerConfig, TrainHyperParams


def ramped_keys(hyperparams: TrainHyperParams) -> frozenset[str]:
    """The keys of parameter groups that some ramp moves: `betas` for a ramp on `betas.0`."""
    groups = hyperparams.optimizer.lr_groups or ()
    sections = [hyperparams.scheduler, *(getattr(group, "scheduler", None) for group in groups)]
    ramps = (section._shared_key("ramps") or () for section in sections if section)
    return frozenset(name.partition(".")[0] for names in ramps for name in names)


def describe_recipe(hyperparams: TrainHyperParams) -> tuple[str, ...]:
    """Lines for `explain`: when each group is active, its own curve, and the ramps."""
    lines = list(_ramp_lines(hyperparams.scheduler))
    for group in hyperparams.optimizer.lr_groups or ():
        lines += (f"Group {group.name}: {line}" for line in _group_lines(group))
    return tuple(lines)


def _group_lines(group: LRGroupConfig) -> Iterator[str]:
    if group.start_step or group.stop_step:
        end = f"to {group.stop_step - 1:,}" if group.stop_step else "on"
        yield f"active from update {group.start_step:,} {end}"
    if own := getattr(group, "scheduler", None):
        yield f"its own {own.scheduler_type} schedule"
        yield from _ramp_lines(own)


def _ramp_lines(section: SchedulerConfig) -> Iterator[str]:
    for name, points in (section._shared_key("ramps") or {}).items():
        yield f"{name} ramps: " + ", ".join(f"{value:g} at {place}" for place, value in points)
