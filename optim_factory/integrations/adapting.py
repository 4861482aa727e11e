"""What it takes to train inside another framework's trainer. It imports no such framework."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

from torch.optim import Optimizer

from optim_factory.checkpoint.from_torch import is_torchs
from optim_factory.config import TrainHyperParams, blame
from optim_factory.config.hyperparams import SECTIONS
from optim_factory.config.merging import split_override
from optim_factory.config.provenance import origins_of, readings_of, shares_of_default_horizon
from optim_factory.config.tree import split_key
from optim_factory.distributed.wrapping import drop_gathered
from optim_factory.errors import CheckpointError, ConfigError, listed, warn
from optim_factory.integrations.training_arguments import base_for, unstated
from optim_factory.loading import load_on_top
from optim_factory.optimizer.params.groups import RECORD
from optim_factory.optimizer.run import run_of
from optim_factory.optimizer.torch_schedulers import innermost
from optim_factory.schedules.reduce_on_plateau import PlateauSchedulerConfig

_ADAMS_KEYS = [("optimizer", key) for key in ("betas", "eps", "weight_decay")]
"""Some optimizer types lack these."""


@contextlib.contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    """Replaces an attribute while the context lasts. It is for what a framework has no hook for."""
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


def split_overrides(words: Sequence[str]) -> tuple[list[str], list[str]]:
    """The overrides under `optimizer.` and `scheduler.`, and the words that are the framework's."""

    def is_ours(word: str) -> bool:
        path = split_key(split_override(word)[0]) if "=" in word else ()
        return bool(path) and path[0] in SECTIONS

    return [w for w in words if is_ours(w)], [w for w in words if not is_ours(w)]


def over_framework(
    theirs: TrainHyperParams, *ours: object, overrides: Sequence[str] = ()
) -> TrainHyperParams:
    """Lays sources in our format over those of a framework's settings that fit their types."""
    ours = tuple(source for source in ours if source is not None)
    # Our sources may rely on the framework's types, so they cannot be loaded by themselves.
    both = load_on_top(unstated(theirs, _ADAMS_KEYS.__contains__), *ours, overrides=overrides)
    readings, origins = readings_of(theirs), origins_of(both)
    alone = unstated(both, lambda path: origins[path].reading in readings)
    return load_on_top(base_for(alone, theirs), *ours, overrides=overrides)


def check_step_in_backward(config: TrainHyperParams, *, has_loss_scaler: bool = False) -> None:
    """Refuses before the training what the optimizer would refuse in its first update."""
    if not config.optimizer.step_in_backward:
        return
    if (count := config.gradient_accumulation_steps) > 1:
        problem = f"it frees each gradient at once, and gradient_accumulation_steps is {count}"
        fix = "Set gradient_accumulation_steps to 1, or turn step_in_backward off."
    elif has_loss_scaler:
        problem = "it updates the weights before fp16's loss scaler can find an overflow"
        fix = "Use bf16 in place of fp16, or turn step_in_backward off."
    else:
        return
    with blame(config):
        raise ConfigError(problem, fix=fix, key="optimizer.step_in_backward", value=True)


def refuse_plateau(config: TrainHyperParams) -> None:
    """For a trainer that gives its scheduler no metric."""
    if isinstance(config.scheduler, PlateauSchedulerConfig):
        with blame(config):
            raise ConfigError(
                "this trainer gives the schedule no validation metric, so it would never lower "
                "the learning rate",
                fix="Use a schedule that follows the step count, such as cosine.",
                key="scheduler.scheduler_type",
                value=config.scheduler.scheduler_type,
            )


def own_total_steps(config: TrainHyperParams) -> int | None:
    """The schedule's total training steps, unless they are only a framework's default."""
    section = config.scheduler
    return None if shares_of_default_horizon(section) else section.num_training_steps


def warn_of_other_total(config: TrainHyperParams, updates: int, key: str) -> None:
    """The trainer will take so many `updates`, and its `key` changes that."""
    if (total := own_total_steps(config)) and total != updates:
        warn(
            f"The schedule spans {total} updates, and the Trainer will take {updates}. If that is "
            f"not meant, set {key}, or leave num_training_steps out of optim_config."
        )


def expect_frameworks_checkpoint(optimizer: Optimizer) -> None:
    """Prepares the optimizer for a load from what may be the framework's own AdamW."""
    optimizer.register_load_state_dict_pre_hook(_prefer_config_to_torchs)
    optimizer.register_load_state_dict_post_hook(_refuse_other_class)


def _prefer_config_to_torchs(optimizer: Optimizer, saved: dict[str, Any]) -> None:
    """torch's checkpoint records no config, so a load would keep all of its settings.

    These trainers change no setting while they run, so any difference is one that the user wrote.
    """
    run, groups = run_of(optimizer), saved.get("param_groups", ())
    is_theirs = is_torchs(groups) and not any(RECORD in group for group in groups)
    if run and is_theirs and run.options.resume_settings == "auto":
        run.options = dataclasses.replace(run.options, resume_settings="config")


def _refuse_other_class(optimizer: Optimizer) -> None:
    """torch's load takes any class's groups, and the next step would fail on a missing key."""
    needed = optimizer.defaults.keys() - {"differentiable"}  # The load itself adds that default.
    if missing := needed.difference(*optimizer.param_groups):
        raise CheckpointError(
            f"The checkpoint is not from {type(optimizer).__name__}: its parameter groups lack "
            f"{listed(sorted(missing))}."
        )


class StatsLog:
    """Turns what `track_stats` measured into a log's entries, once for each measured update."""

    def __init__(self) -> None:
        self._logged_update = 0

    def new_entries(self, optimizer: Any) -> dict[str, float]:
        run = run_of(optimizer)
        stats = optimizer.stats() if run and run.options.track_stats else {}
        if not stats or stats["update"] == self._logged_update:
            return {}
        self._logged_update, groups = stats["update"], stats["groups"]
        norms = {f"{key}/{name}": groups[name][key] for name in groups for key in groups[name]}
        return {"stats_update": stats["update"], **norms}


def set_schedule_free_mode(optimizer: Any, *, training: bool) -> bool:
    """A schedule-free optimizer trains on other weights than those to evaluate and save.

    Returns whether the mode has changed. Any other optimizer has no modes.
    """
    optimizer, run = innermost(optimizer), run_of(optimizer)
    if not (run and hasattr(optimizer, "train") and hasattr(optimizer, "eval")):
        return False
    groups = optimizer.param_groups
    if groups[0].get("train_mode") is training:
        return False
    # FSDP would go on with the weights that it gathered before the change.
    drop_gathered([param for group in groups for param in group["params"]], run.planner.model)
    (optimizer.train if training else optimizer.eval)()
    return True


@contextlib.contextmanager
def schedule_free_mode(optimizer: Optimizer, *, training: bool) -> Iterator[None]:
    """`set_schedule_free_mode`, while the context lasts."""
    has_changed = set_schedule_free_mode(optimizer, training=training)
    yield
    if has_changed:
        set_schedule_free_mode(optimizer, training=not training)
