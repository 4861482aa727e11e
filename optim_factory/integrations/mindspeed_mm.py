"""MindSpeed-MM's FSDP `Trainer`, with its optimizer and its schedule built from the config."""

from __future__ import annotations

import os
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from optim_factory.config import TrainHyperParams, blame
from optim_factory.config.ignoring import ignoring
from optim_factory.errors import CheckpointError, ConfigError
from optim_factory.factory import build_optimizer
from optim_factory.integrations.adapting import (
    StatsLog,
    check_step_in_backward,
    expect_frameworks_checkpoint,
    over_framework,
    own_total_steps,
    refuse_plateau,
    replaced,
    schedule_free_mode,
    warn_of_other_total,
)
from optim_factory.integrations.dcp import load_optimizer
from optim_factory.integrations.plain_trainer import load_schedule
from optim_factory.loading import load_config
from optim_factory.schedules import build_scheduler

try:
    # This module comes first, since it sets up the environment for the others.
    from mindspeed_mm.fsdp.train import train_engine, trainer  # isort: skip
    from mindspeed_mm.config.config_manager import ConfigManager
    from mindspeed_mm.fsdp.checkpoint import utils as checkpoints
except ImportError as error:
    raise ImportError(
        f"MindSpeed-MM's FSDP trainer cannot be imported ({error}). Install checkouts of "
        "MindSpeed-MM and MindSpeed with their requirements, or put them on PYTHONPATH, and set "
        "NON_MEGATRON=true as its launch scripts do."
    ) from error

__all__ = ["ConfiguredTrainer"]

_Settings = type("MindSpeed-MM's config", (dict,), {})
"""A dict whose type name errors show as their source."""


class ConfiguredTrainer(trainer.Trainer):  # type: ignore[misc]
    """Trains as MindSpeed-MM's `Trainer` does, with our optimizer and schedule.

    Args:
        args: As for `Trainer`.
        model_provider: As for `Trainer`.
        dataloader_provider: As for `Trainer`.
        optim_config: A source in our format, laid over `args.training`. The attribute of this name
            holds the result.
        overrides: As for `load_config`.
        ignore: As for `load_config`.
    """

    def __init__(
        self,
        args: Any,
        model_provider: Any = None,
        dataloader_provider: Any = None,
        *,
        optim_config: object = None,
        overrides: Sequence[str] = (),
        ignore: Sequence[str] = (),
    ) -> None:
        def read(settings: dict[str, Any]) -> TrainHyperParams:
            with ignoring(ignore):
                theirs = load_config(_Settings(training=settings), dialect="mindspeed_mm")
                return over_framework(theirs, optim_config, overrides=overrides)

        settings = args.training.to_dict()
        del settings["train_iters"]  # `train_epochs` changes it once the data is loaded.
        self.optim_config = read(settings)
        if total_steps := own_total_steps(self.optim_config):  # `lr_decay_ratio` is a share of it.
            self.optim_config = read(settings | {"train_iters": total_steps})
        check_step_in_backward(self.optim_config)
        refuse_plateau(self.optim_config)
        _refuse_unsaved_average(self.optim_config, args.training)
        with replaced(trainer, "TrainEngine", _Engine):
            super().__init__(args, model_provider, dataloader_provider)

    def get_optimizer(self) -> Optimizer:
        """One optimizer for all parameters, also where the experts have a mesh of their own."""
        return build_optimizer(self.model, self.optim_config)

    def get_scheduler(self) -> LRScheduler:
        total_steps = self.args.training.train_iters
        warn_of_other_total(self.optim_config, total_steps, "training.train_iters")
        return build_scheduler(self.optimizer, self.optim_config, num_training_steps=total_steps)


def _refuse_unsaved_average(config: TrainHyperParams, training: Any) -> None:
    if config.optimizer.weight_average and training.save and training.no_save_optim:
        with blame(config):
            raise ConfigError(
                "the average of the weights is part of the optimizer's state, which "
                "training.no_save_optim leaves out of every checkpoint",
                fix="Set training.no_save_optim: false, or remove this key.",
                key="optimizer.weight_average",
            )


class _Engine(train_engine.TrainEngine):  # type: ignore[misc]
    def train(self) -> None:
        self._stats = StatsLog()
        with (
            replaced(train_engine, "clip_grad_norm", lambda *_, **__: None),  # `step()` clips.
            schedule_free_mode(self.optimizer, training=True),
        ):
            super().train()

    def training_log(self, *args: Any) -> None:
        """The last two arguments are the losses by name, and the gradient norm."""
        entries = args[-2] | self._stats.new_entries(self.optimizer)
        super().training_log(*args[:-2], entries, self.optimizer.grad_norm)

    def evaluate(self) -> Any:
        with schedule_free_mode(self.optimizer, training=False):
            return super().evaluate()

    def save(self, iteration: int, consumed_train_samples: int) -> None:
        with schedule_free_mode(self.optimizer, training=False):
            super().save(iteration, consumed_train_samples)

    def load(self) -> Any:
        """Loads the optimizer apart: MindSpeed-MM would skip whatever state it does not find."""
        training, schedules = self.args.training, list[dict[str, Any]]()
        with (
            replaced(training, "no_load_optim", True),
            replaced(self, "lr_scheduler", SimpleNamespace(load_state_dict=schedules.append)),
        ):
            progress = super().load()
        for schedule in schedules:  # There is none where only weights were loaded.
            if not training.no_load_optim:
                self._load_optimizer(training.load)
            # Under expert parallelism, MindSpeed-MM saves its two optimizers' equal schedules.
            load_schedule(self.lr_scheduler, schedule.get("non_ep", schedule.get("ep", schedule)))
        return progress

    def _load_optimizer(self, path: str) -> None:
        tracker = checkpoints.get_checkpoint_tracker_filename(path)
        iteration = checkpoints.read_metadata(tracker)[0] if os.path.isfile(tracker) else -1
        folder = checkpoints.get_checkpoint_name(path, iteration)
        expect_frameworks_checkpoint(self.optimizer)
        try:
            load_optimizer(self.model, self.optimizer, folder)
        except CheckpointError as error:
            fix = "To go on with a new optimizer, set training.no_load_optim: true."
            raise CheckpointError(f"{folder}: {error}\n{fix}") from error


def main(**options: Any) -> None:
    """MindSpeed-MM's entry point, on the arguments in `sys.argv`. `options` are the trainer's."""
    ConfiguredTrainer(ConfigManager().load_and_parse(), **options).train()
