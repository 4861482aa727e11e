"""A Hugging Face `Trainer` that builds its optimizer and its schedule from a config."""

from __future__ import annotations

import copy
import weakref
from collections.abc import Iterator
from typing import Any, cast

import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from optim_factory._compat import TrainerOverrides
from optim_factory.config import TrainHyperParams, load_config
from optim_factory.config.hyperparams import SECTIONS
from optim_factory.config.provenance import origins_of, warn
from optim_factory.factory import build_optimizer
from optim_factory.integrations.deepspeed.partitioned import PartitionedOptimizer
from optim_factory.integrations.deepspeed.settings import build_for, check_settings
from optim_factory.schedules import build_scheduler
from optim_factory.schedules.scheduler import innermost

try:
    from transformers import Trainer, TrainerCallback
except ImportError as error:
    raise ImportError("ConfiguredTrainer needs: pip install transformers accelerate") from error

__all__ = ["ConfiguredTrainer"]

_LOOP_ARGUMENTS = {
    "num_epoch": "num_train_epochs",
    "batch_size_per_gpu": "per_device_train_batch_size",
    "gradient_accumulation_steps": "gradient_accumulation_steps",
    "seed": "seed",
}


class ConfiguredTrainer(TrainerOverrides, Trainer):
    """Takes the update rule, clipping and schedule from `optim_config`, and all else from `args`.

    For another trainer, list both as bases: `(ConfiguredTrainer, Seq2SeqTrainer)`.

    Args:
        args: Those of `Trainer`.
        optim_config: Anything that `load_config` takes. The horizon is the run's length unless
            the config has one.
        kwargs: Those of `Trainer`, less an optimizer or a scheduler.
    """

    # Trainer declares these too narrowly, or as None while it trains.
    model: Any
    optimizer: Any
    lr_scheduler: Any

    def __init__(self, *args: Any, optim_config: object, **kwargs: Any) -> None:
        self.optim_config = load_config(optim_config)
        super().__init__(*args, **kwargs)
        if self.optimizer or self.lr_scheduler or self.optimizer_cls_and_kwargs:
            raise ValueError("optim_config builds the optimizer and the scheduler. Pass no others.")
        self.args = copy.copy(self.args)  # Its clipping will be turned off.
        self._partitioned: PartitionedOptimizer | None = None
        if self.is_deepspeed_enabled:
            check_settings(self._deepspeed_settings(), "optim_config")
            self.add_callback(_BindToDeepSpeed(self))

    def _deepspeed_settings(self) -> Any:
        return self.accelerator.state.deepspeed_plugin.deepspeed_config

    def create_optimizer(self, model: nn.Module | None = None) -> Optimizer:
        if self.optimizer is None:
            if conflicts := list(_conflicts(self.optim_config, self.args)):
                warn("\n  ".join(["TrainingArguments and optim_config disagree:", *conflicts]))
            self.optimizer = self._build_optimizer(self.model if model is None else model)
            self.args.max_grad_norm = 0.0  # The optimizer clips.
        return cast(Optimizer, self.optimizer)

    def _build_optimizer(self, model: nn.Module) -> Optimizer:
        if self.is_deepspeed_enabled:
            settings = self._deepspeed_settings()
            if settings.get("gradient_clipping") == self.args.max_grad_norm:
                del settings["gradient_clipping"]  # The Trainer has put that in place of "auto".
            optimizer = build_for(settings, model, self.optim_config)
            self._partitioned = optimizer if isinstance(optimizer, PartitionedOptimizer) else None
            return optimizer
        # DDP wraps the model after this call, so only the group can tell of the replicas.
        is_ddp = self.accelerator.distributed_type.value.startswith("MULTI_")
        group = dist.group.WORLD if is_ddp else None
        return build_optimizer(model, self.optim_config, process_group=group)

    def create_scheduler(
        self, num_training_steps: int, optimizer: Optimizer | None = None
    ) -> LRScheduler:
        if self.lr_scheduler is None:
            horizon = self.optim_config.scheduler.num_training_steps
            if horizon and horizon != num_training_steps:
                warn(
                    f"The schedule spans {horizon} updates, and the Trainer will take "
                    f"{num_training_steps}. Set max_steps, or leave out num_training_steps."
                )
            self.lr_scheduler = build_scheduler(
                self._partitioned or optimizer or self.optimizer,
                self.optim_config,
                num_training_steps=num_training_steps,
            )
            self.own_scheduler()
        return cast(LRScheduler, self.lr_scheduler)

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        optimizer = self._partitioned or innermost(self.optimizer)
        if "loss" in logs and (norm := getattr(optimizer, "grad_norm", None)) is not None:
            logs["grad_norm"] = norm
        super().log(logs, *args, **kwargs)


class _BindToDeepSpeed(TrainerCallback):
    """DeepSpeed's engine exists only once training begins."""

    def __init__(self, trainer: ConfiguredTrainer) -> None:
        self._trainer = weakref.proxy(trainer)

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        if self._trainer._partitioned:
            self._trainer._partitioned.bind(self._trainer.model_wrapped)


def _conflicts(config: TrainHyperParams, args: object) -> Iterator[str]:
    """What one side has set and the other overrules."""
    theirs, defaults = load_config(args, dialect="hf"), load_config({}, dialect="hf")
    for kind in SECTIONS:
        ours, unset = vars(getattr(config, kind)), vars(getattr(defaults, kind))
        for key, value in vars(getattr(theirs, kind)).items():
            is_expected = key == "num_training_steps" or (key == "max_grad_norm" and not value)
            default = unset.get(key, getattr(type(getattr(theirs, kind)), key, None))
            if not is_expected and value not in (default, ours.get(key)):
                yield f"{kind}.{key}: the config's {ours.get(key)!r} holds, not {value!r}"
    origins = origins_of(config)
    for key, name in _LOOP_ARGUMENTS.items():
        if not origins[(key,)].is_default and getattr(config, key) != getattr(theirs, key):
            yield f"{key}: {name}={getattr(args, name)} holds, not {getattr(config, key)}"
