"""A Hugging Face `Trainer` that builds its optimizer and its schedule from a config."""

from __future__ import annotations

import contextlib
import copy
import os
import weakref
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from optim_factory._compat import TrainerOverrides, local
from optim_factory.config import OptimizerConfig
from optim_factory.config.provenance import stated_keys
from optim_factory.errors import ConfigError, listed
from optim_factory.factory import build_optimizer
from optim_factory.integrations import plain_trainer, training_arguments
from optim_factory.integrations.adapting import (
    StatsLog,
    check_step_in_backward,
    set_schedule_free_mode,
    warn_of_other_total,
)
from optim_factory.integrations.deepspeed.building import build_for
from optim_factory.integrations.deepspeed.partitioned import PartitionedOptimizer
from optim_factory.integrations.deepspeed.settings import check_settings
from optim_factory.integrations.plain_trainer import PlainGroups
from optim_factory.loading import load_config
from optim_factory.optimizer.optimizer import RuleOptimizer
from optim_factory.optimizer.run import run_of
from optim_factory.optimizer.state.specs import AVERAGE
from optim_factory.optimizer.torch_schedulers import innermost
from optim_factory.schedules import build_scheduler

try:
    from transformers import Trainer, TrainerCallback
except ImportError as error:
    raise ImportError("ConfiguredTrainer needs: pip install transformers accelerate") from error

__all__ = ["ConfiguredTrainer"]


class ConfiguredTrainer(TrainerOverrides, Trainer):
    """Builds the optimizer and the schedule from `optim_config`, laid over `args`.

    For another trainer, list both as bases: `(ConfiguredTrainer, Seq2SeqTrainer)`.

    Args:
        args: Those of `Trainer`.
        optim_config: Anything that `load_config` takes. Each key that it leaves out comes from the
            `TrainingArguments`, as they are when a training begins. The attribute of this name
            shows the result, and an edit of it holds from the next training on.
        use_average: Evaluate, predict and save with the average of the weights that the optimizer
            keeps. Checkpoints that can be resumed hold the live weights.
        kwargs: Those of `Trainer`, except an optimizer or a scheduler.
    """

    # Trainer declares these too narrowly, or as None while it trains.
    model: Any
    optimizer: Any
    lr_scheduler: Any

    def __init__(
        self, *args: Any, optim_config: object, use_average: bool = False, **kwargs: Any
    ) -> None:
        self._stated = load_config(optim_config)
        self._use_average, self._holds_average = use_average, False
        self._stats = StatsLog()
        self._built_from: OptimizerConfig | None = None
        self._built: weakref.ref[Optimizer] | None = None
        self._predecessor: Optimizer | None = None
        """The optimizer of an earlier training, whose state the next one goes on with."""
        self._partitioned: PartitionedOptimizer | None = None
        super().__init__(*args, **kwargs)
        self._refuse_other_optimizers()
        self._read_arguments()
        self.add_callback(_LeaveClippingToTheOptimizer())
        self.add_callback(_ScheduleFreeModes())
        self.add_callback(_OnTrainBegin(self._hook_swapped_parameters))
        if self.is_deepspeed_enabled:
            check_settings(self._deepspeed_settings(), "optim_config")
            self.add_callback(_OnTrainBegin(self._bind_to_deepspeed))

    def _refuse_other_optimizers(self) -> None:
        others = self.optimizer, self.lr_scheduler, self.optimizer_cls_and_kwargs
        if self._built is None:
            is_other = any(others)
        else:  # DeepSpeed wraps ours in classes of its own.
            is_other = bool(self.optimizer) and innermost(self.optimizer) is not self._built()
            is_other &= not self.is_deepspeed_enabled
        if is_other:
            raise ValueError("optim_config builds the optimizer and the scheduler. Pass no others.")

    def _read_arguments(self) -> None:
        self.optim_config = training_arguments.over_arguments(self._stated, self.args)
        self._shown = self.optim_config, copy.deepcopy(self.optim_config)

    def _take_edits(self) -> None:
        """Adds what the program has assigned to `optim_config` to the keys that were stated."""
        shown, as_shown = self._shown
        if self.optim_config is shown:
            self._stated = training_arguments.with_edits(self._stated, as_shown, shown)
        else:
            self._stated, self._built_from = load_config(self.optim_config), None

    @contextlib.contextmanager
    def _training(self, trial: Any) -> Iterator[None]:
        searched = self._searched_arguments(trial)
        self._refuse_other_optimizers()
        self._take_edits()
        training_arguments.refuse_search(searched, self._stated, self.args, self.model)
        self._read_arguments()
        training_arguments.report_unused(self._stated, self.args)
        check_step_in_backward(
            replace(
                self.optim_config, gradient_accumulation_steps=self.args.gradient_accumulation_steps
            ),
            has_loss_scaler=self.accelerator.scaler is not None,
        )
        now, before = self.optim_config.optimizer, self._built_from
        if self.optimizer and now != before:
            if before and before.optimizer_type == now.optimizer_type and not self._partitioned:
                self._predecessor = innermost(self.optimizer)
            self.optimizer = None
        self._holds_average, self._stats = False, StatsLog()
        limit = self.args.max_grad_norm
        try:
            yield
        finally:
            self.args.max_grad_norm = limit

    def _hook_swapped_parameters(self) -> None:
        """Accelerate swaps FSDP2's shards in after the build, and `zero_grad` hooks them."""
        if self.optim_config.optimizer.step_in_backward:
            innermost(self.optimizer).zero_grad()

    def _searched_arguments(self, trial: Any) -> list[str]:
        if trial is None or self.hp_search_backend is None:
            return []
        if self.hp_search_backend == "optuna":  # Asked again, a trial gives the same values.
            trial = cast(Any, self).hp_space(trial)
        return list(getattr(trial, "assignments", trial))

    def _deepspeed_settings(self) -> Any:
        return self.accelerator.state.deepspeed_plugin.deepspeed_config

    def _bind_to_deepspeed(self) -> None:
        """DeepSpeed's engine exists only once training begins."""
        if self._partitioned:
            self._partitioned.bind(self.model_wrapped)

    def create_optimizer(self, model: nn.Module | None = None) -> Optimizer:
        if self.optimizer is None:
            self._take_edits()
            self._read_arguments()
            model = self.model if model is None else model
            self._refuse_other_exemptions(model)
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
            if predecessor := self._predecessor:
                self._predecessor = None
                optimizer.load_state_dict(predecessor.state_dict())
            self.optimizer, self._built = optimizer, weakref.ref(optimizer)
            self._built_from = copy.deepcopy(self.optim_config.optimizer)
        return cast(Optimizer, self.optimizer)

    def _refuse_other_exemptions(self, model: nn.Module) -> None:
        """`args.weight_decay` spares norms and biases, whatever a subclass would spare."""
        key, decay = "no_decay_norms_and_biases", self.args.weight_decay
        if not decay or key in stated_keys(self._stated.optimizer):
            return
        usual = set(Trainer.get_decay_parameter_names(self, model))
        if others := sorted(usual.symmetric_difference(self.get_decay_parameter_names(model))):
            raise ConfigError(
                f"{type(self).__name__}.get_decay_parameter_names is not followed, and differs "
                f"from the Trainer's in {listed(others)}",
                fix=f"In optim_config, set {key}, and name other exemptions in no_decay_params.",
            )

    def _build_optimizer(self, model: nn.Module) -> Optimizer:
        if self.is_deepspeed_enabled:
            settings = self._deepspeed_settings()
            # The Trainer has checked that this equals `args.max_grad_norm`, which was read already.
            settings.pop("gradient_clipping", None)
            optimizer = build_for(settings, model, self.optim_config)
            self._partitioned = optimizer if isinstance(optimizer, PartitionedOptimizer) else None
            return optimizer
        # DDP wraps the model only after this call, so its ranks have to be named here.
        is_ddp = self.accelerator.distributed_type.value.startswith("MULTI_")
        group = dist.group.WORLD if is_ddp else None
        return build_optimizer(model, self.optim_config, process_group=group)

    def create_scheduler(
        self, num_training_steps: int, optimizer: Optimizer | None = None
    ) -> LRScheduler:
        if self.lr_scheduler is None:
            self.lr_scheduler = build_scheduler(
                self._partitioned or optimizer or self.optimizer,
                self.optim_config,
                num_training_steps=num_training_steps,
            )
            self.own_scheduler()
            warn_of_other_total(self.optim_config, num_training_steps, "max_steps")
        return cast(LRScheduler, self.lr_scheduler)

    def _load_mapped(self, checkpoint: str | None) -> bool:
        """Resumes from a mapped file, where the Trainer would hold a second copy of the state.

        False where FSDP or DeepSpeed does the load, and for another package's optimizer, which
        might keep tensors of the file as its state.
        """
        if checkpoint is not None and self.is_fsdp_enabled:
            self._create_state_for_fsdp1(Path(checkpoint))
        if checkpoint is None or self.is_fsdp_enabled or self.is_deepspeed_enabled:
            return False
        state, schedule = Path(checkpoint, "optimizer.pt"), Path(checkpoint, "scheduler.pt")
        optimizer = self.optimizer and innermost(self.optimizer)
        if not (isinstance(optimizer, RuleOptimizer) and state.is_file() and schedule.is_file()):
            return False
        optimizer.load_state_dict(torch.load(state, "cpu", weights_only=True, mmap=True))
        self._load_schedule(torch.load(schedule, weights_only=True))
        return True

    def _create_state_for_fsdp1(self, checkpoint: Path) -> None:
        """From FSDP1's shards, Accelerate reads only the state that the optimizer has already.

        Another package's optimizer has none before its first step, and would resume without any.
        """
        from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

        optimizer, run = innermost(self.optimizer), run_of(self.optimizer)
        is_sharded = run and run.wrapping.fsdp1 and (checkpoint / "optimizer_0").is_dir()
        if is_sharded and not isinstance(optimizer, RuleOptimizer):
            get_optimizer_state_dict(self.model, optimizer)  # It takes a step that moves no weight.

    def _load_schedule(self, state: dict[str, Any]) -> None:
        plain_trainer.load_schedule(self.lr_scheduler, state)

    def export_checkpoint(
        self,
        checkpoint: str | os.PathLike[str],
        folder: str | os.PathLike[str],
        *,
        allow_loss: bool = False,
    ) -> None:
        """Copies a checkpoint of an AdamW run into the form that a plain `Trainer` resumes.

        Args:
            checkpoint: The folder of a checkpoint of this model. The trainer need not have run.
            folder: Where the copy goes. It must not exist yet.
            allow_loss: Export also a run that has what a plain `Trainer` has no place for, such as
                an average of the weights, master weights or a ramp. The copy goes on without it.

        Raises:
            CheckpointError: torch's AdamW cannot go on with that run in the Trainer's two groups,
                or would lose a part of it.
        """
        plain, fused = PlainGroups.of(self, self.model), self.args.optim == "adamw_torch_fused"
        plain_trainer.export(Path(checkpoint), Path(folder), plain, fused, allow_loss)

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        optimizer = self._partitioned or innermost(self.optimizer)
        if "loss" in logs and (norm := getattr(optimizer, "grad_norm", None)) is not None:
            logs["grad_norm"] = norm
        if "loss" in logs:
            logs.update(self._stats.new_entries(optimizer))
        super().log(logs, *args, **kwargs)

    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        with self._averaged():
            return super().evaluate(*args, **kwargs)

    def predict(self, *args: Any, **kwargs: Any) -> Any:
        with self._averaged():
            return super().predict(*args, **kwargs)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        set_schedule_free_mode(self.optimizer, training=False)
        is_resumable = _internal_call and not self.args.save_only_model
        with contextlib.nullcontext() if is_resumable else self._averaged():
            super().save_model(output_dir, _internal_call)

    def push_to_hub(self, *args: Any, **kwargs: Any) -> Any:
        with self._averaged():  # Its `save_model` call looks like that of a checkpoint.
            return super().push_to_hub(*args, **kwargs)

    @contextlib.contextmanager
    def _averaged(self) -> Iterator[None]:
        if not self._use_average or self._holds_average:
            yield
            return
        # Before the first step the average equals the weights, which only a training may rely on.
        states = self.optimizer.state.values() if self.optimizer else ()
        if not (self.is_in_train or any(AVERAGE in s and s.get("step", 1) for s in states)):
            raise RuntimeError(
                "use_average=True, but there is no average of the weights before a training: it "
                "is part of the optimizer's state. Call train(), or load a checkpoint's with "
                "trainer.create_optimizer().load_state_dict(torch.load('CHECKPOINT/optimizer.pt'))."
                " For the weights as they are, use eval_on_start=True or use_average=False."
            )
        # Inside the swap, the change of mode would shift the average.
        set_schedule_free_mode(self.optimizer, training=False)
        self._holds_average = True
        try:
            with cast(Any, innermost(self.optimizer)).ema_weights():
                yield
        finally:
            self._holds_average = False

    def _after_best_model(self) -> None:
        """The best metric was measured on the averaged weights, so the model ends with those."""
        if self._use_average and not self.args.save_only_model:
            self.rewind_to(self.state.best_model_checkpoint)
            params = [param for group in self.optimizer.param_groups for param in group["params"]]
            with self._averaged():
                averages = [local(param).detach().clone() for param in params]
            for param, average in zip(params, averages, strict=True):
                local(param).detach().copy_(average)
        self._holds_average = True


class _LeaveClippingToTheOptimizer(TrainerCallback):
    """Turns the Trainer's clip off until the training ends, once DeepSpeed has read it."""

    def on_train_begin(self, args: Any, *_: Any, **__: Any) -> None:
        args.max_grad_norm = 0.0


class _ScheduleFreeModes(TrainerCallback):
    def on_step_begin(self, *_: Any, optimizer: Any = None, **__: Any) -> None:
        """The Trainer's own `train()` call would leave FSDP with an evaluation's weights."""
        set_schedule_free_mode(optimizer, training=True)

    def on_epoch_end(self, *_: Any, optimizer: Any = None, **__: Any) -> None:
        """`on_train_end` would be too late: the Trainer has loaded its best checkpoint by then."""
        set_schedule_free_mode(optimizer, training=False)


class _OnTrainBegin(TrainerCallback):
    """Calls a method of the trainer, without keeping the trainer alive."""

    def __init__(self, method: Callable[[], None]) -> None:
        self._method = weakref.WeakMethod(method)

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        if method := self._method():
            method()
