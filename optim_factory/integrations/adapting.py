"""What it takes to train inside another framework's trainer. It imports no such framework."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from torch import nn

from optim_factory.config import TrainHyperParams, blame
from optim_factory.config.hyperparams import SECTIONS
from optim_factory.config.merging import split_override
from optim_factory.config.provenance import origins_of, readings_of
from optim_factory.config.tree import split_key
from optim_factory.distributed.wrapping import reshard
from optim_factory.errors import ConfigError
from optim_factory.integrations.training_arguments import base_for, unstated
from optim_factory.loading import load_on_top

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


@contextlib.contextmanager
def schedule_free_mode(optimizer: Any, model: nn.Module, *, training: bool) -> Iterator[None]:
    """A schedule-free optimizer trains on other weights than those to evaluate and save."""
    if not (hasattr(optimizer, "train") and hasattr(optimizer, "eval")):
        yield
        return

    def switch(to_training: bool) -> None:
        reshard(model)  # FSDP2 would go on with the weights that it gathered before the switch.
        (optimizer.train if to_training else optimizer.eval)()

    was_training = optimizer.param_groups[0].get("train_mode", not training)
    switch(training)
    yield
    switch(was_training)
