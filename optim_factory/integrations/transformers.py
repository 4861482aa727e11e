"""A Hugging Face `Trainer` that builds its optimizer and its schedule from a config."""

from __future__ import annotations

import contextlib
import copy
import os
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any, cast

import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from optim_factory._compat import TrainerOverrides, local
from optim_factory.config import load_config
from optim_factory.config.provenance import shares_of_default_horizon
from optim_factory.engine.optimizer import RuleOptimizer
from optim_factory.errors import ConfigError, warn
from optim_factory.factory import build_optimizer
from optim_factory.integrations import plain_trainer
from optim_factory.integrations.deepspeed.partitioned import PartitionedOptimizer
from optim_factory.integrations.deepspeed.settings import build_for, check_settings
from optim_factory.integrations.plain_trainer import PlainGroups
from optim_factory.integrations.training_arguments import conflicts
from optim_factory.schedules import build_scheduler
from optim_factory.schedules.optimizers import innermost

try:
    from transformers import Trainer, TrainerCallback
except ImportError as error:
    raise ImportError("ConfiguredTrainer needs: pip install transformers accelerate") from error

__all__ = ["ConfiguredTrainer"]


class ConfiguredTrainer(TrainerOverrides, Trainer):
    """Takes the update rule, clipping and schedule from `optim_config`, and all else from `args`.

    For another trainer, list both as bases: `(ConfiguredTrainer, Seq2SeqTrainer)`.

    Args:
        args: Those of `Trainer`.
        optim_config: Anything that `load_config` takes. The horizon is the run's length unless
            the config has one.
        use_average: Evaluate, predict and save with the average of the weights that the optimizer
            keeps. Checkpoints that can be resumed hold the live weights.
        kwargs: Those of `Trainer`, less an optimizer or a scheduler.
    """

    # Trainer declares these too narrowly, or as None while it trains.
    model: Any
    optimizer: Any
    lr_scheduler: Any

    def __init__(
        self, *args: Any, optim_config: object, use_average: bool = False, **kwargs: Any
    ) -> None:
        self.optim_config = load_config(optim_config)
        self._use_average, self._holds_average = use_average, False
        self._logged_update = 0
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
            if lines := list(conflicts(self.optim_config, self.args)):
                warn("\n  ".join(["TrainingArguments and optim_config disagree:", *lines]))
            model = self.model if model is None else model
            plain = PlainGroups.of(self, model)  # Before the config freezes anything.
            optimizer = self._build_optimizer(model)
            if self._use_average and not hasattr(optimizer, "ema_weights"):
                raise ConfigError(
                    "the optimizer has no average of the weights to put into the model",
                    fix="Set optimizer.weight_average in optim_config, and use no DeepSpeed ZeRO.",
                    key="use_average",
                    value=True,
                )
            if isinstance(optimizer, RuleOptimizer):
                optimizer.register_load_state_dict_pre_hook(plain.name_params)
            self.optimizer = optimizer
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
            section = self.optim_config.scheduler
            horizon = None if shares_of_default_horizon(section) else section.num_training_steps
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

    def _load_schedule(self, state: dict[str, Any]) -> None:
        plain_trainer.load_schedule(self.lr_scheduler, state)

    def export_checkpoint(
        self, checkpoint: str | os.PathLike[str], folder: str | os.PathLike[str]
    ) -> None:
        """Copies a checkpoint of an AdamW run into the form that a plain `Trainer` resumes.

        Args:
            checkpoint: The folder of a checkpoint of this model. The trainer need not have run.
            folder: Where the copy goes. It must not exist yet.

        Raises:
            CheckpointError: torch's AdamW cannot go on with that run in the Trainer's two groups.
        """
        plain, fused = PlainGroups.of(self, self.model), self.args.optim == "adamw_torch_fused"
        plain_trainer.export(Path(checkpoint), Path(folder), plain, fused)

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        optimizer = self._partitioned or innermost(self.optimizer)
        if "loss" in logs and (norm := getattr(optimizer, "grad_norm", None)) is not None:
            logs["grad_norm"] = norm
        if "loss" in logs and self.optim_config.optimizer._shared_key("track_stats"):
            logs.update(self._new_stats(cast(Any, optimizer).stats()))
        super().log(logs, *args, **kwargs)

    def _new_stats(self, stats: dict[str, Any]) -> dict[str, float]:
        """Each group's norms, unless an earlier log has those of that update."""
        if not stats or stats["update"] == self._logged_update:
            return {}
        self._logged_update, groups = stats["update"], stats["groups"]
        norms = {f"{key}/{name}": groups[name][key] for name in groups for key in groups[name]}
        return {"stats_update": stats["update"], **norms}

    def train(self, *args: Any, **kwargs: Any) -> Any:
        self._holds_average, self._logged_update = False, 0
        return super().train(*args, **kwargs)

    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        with self._averaged():
            return super().evaluate(*args, **kwargs)

    def predict(self, *args: Any, **kwargs: Any) -> Any:
        with self._averaged():
            return super().predict(*args, **kwargs)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        is_resumable = _internal_call and not self.args.save_only_model
        with contextlib.nullcontext() if is_resumable else self._averaged():
            super().save_model(output_dir, _internal_call)

    def push_to_hub(self, *args: Any, **kwargs: Any) -> Any:
        with self._averaged():  # It saves the model by the call that a checkpoint makes.
            return super().push_to_hub(*args, **kwargs)

    @contextlib.contextmanager
    def _averaged(self) -> Iterator[None]:
        if not self._use_average or self._holds_average or self.optimizer is None:
            yield
            return
        self._holds_average = True
        try:
            with cast(Any, innermost(self.optimizer)).ema_weights():
                yield
        finally:
            self._holds_average = False

    def _after_best_model(self) -> None:
        """The best metric was the average's, so that is what the model ends with."""
        if self._use_average and not self.args.save_only_model:
            self.rewind_to(self.state.best_model_checkpoint)
            params = [param for group in self.optimizer.param_groups for param in group["params"]]
            with self._averaged():
                averages = [local(param).detach().clone() for param in params]
            for param, average in zip(params, averages, strict=True):
                local(param).detach().copy_(average)
        self._holds_average = True


class _BindToDeepSpeed(TrainerCallback):
    """DeepSpeed's engine exists only once training begins."""

    def __init__(self, trainer: ConfiguredTrainer) -> None:
        self._trainer = weakref.proxy(trainer)

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        if self._trainer._partitioned:
            self._trainer._partitioned.bind(self._trainer.model_wrapped)
