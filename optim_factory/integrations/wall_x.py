"""wall-x's `FSDPTrainer`, with its optimizer and its schedule built from the config."""

from __future__ import annotations

import collections
import functools
import importlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor

from optim_factory._compat import wall_x_file
from optim_factory.config.ignoring import ignoring
from optim_factory.errors import CheckpointError
from optim_factory.factory import build_optimizer, freeze
from optim_factory.frameworks.dialects.wall_x import as_written
from optim_factory.integrations.adapting import (
    StatsLog,
    check_step_in_backward,
    expect_frameworks_checkpoint,
    over_framework,
    refuse_plateau,
    replaced,
    schedule_free_mode,
)
from optim_factory.integrations.plain_trainer import load_schedule
from optim_factory.loading import load_config
from optim_factory.optimizer.optimizer import RuleOptimizer
from optim_factory.plan import named_parameters
from optim_factory.schedules import build_scheduler

try:
    from wall_x.config.hyperparams_config import AdamWConfig
    from wall_x.trainer.fsdp_trainer import FSDPTrainer, checkpoint_io
    from wall_x.trainer.optimizer.utils import build_lr_param_groups, resolve_lr_group_configs
except ImportError as error:
    raise ImportError(
        f"wall-x's trainer cannot be imported ({error}). Install a checkout of wall-x 1.1 with its "
        "requirements, or put it on PYTHONPATH."
    ) from error

__all__ = ["ConfiguredTrainer"]

_Settings = type("wall-x's config", (dict,), {})
"""A dict whose type name errors show as their source."""


class ConfiguredTrainer(FSDPTrainer):  # type: ignore[misc]
    """Trains as `FSDPTrainer` does, with our optimizer and schedule.

    Args:
        train_config: As for `FSDPTrainer`. Its file may also have keys that only we read.
        wandb_run: As for `FSDPTrainer`.
        optim_config: A source in our format, laid over `train_config.hyperparams`. The attribute
            of this name holds the result.
        overrides: As for `load_config`.
        ignore: As for `load_config`.
    """

    def __init__(
        self,
        train_config: Any,
        wandb_run: Any = None,
        *,
        optim_config: object = None,
        overrides: Sequence[str] = (),
        ignore: Sequence[str] = (),
    ) -> None:
        hyperparams = train_config.hyperparams
        self._written = as_written(hyperparams, wall_x_file(train_config).get("hyperparams"))
        self._ours, self._overrides = optim_config, overrides
        self._their_optimizer, self._stats = hyperparams.optimizer, StatsLog()
        # For dmuon, wall-x would take the matrices out of FSDP2, or refuse DDP.
        with replaced(hyperparams, "optimizer", AdamWConfig()), ignoring(ignore):
            super().__init__(train_config, wandb_run)

    def load_normalizer(self) -> None:
        """Reads the config first. This is the first hook at which the model's adapter exists."""
        keys = self._written["optimizer"]
        if keys.get("action_expert_learning_rate") is not None:
            default = self.adapter.default_action_lr_keywords
            keys["action_lr_keywords"] = keys.get("action_lr_keywords") or default
        theirs = load_config(_Settings(hyperparams=self._written), dialect="wall_x")
        self.optim_config = over_framework(theirs, self._ours, overrides=self._overrides)
        check_step_in_backward(self.optim_config, has_loss_scaler=self.grad_scaler is not None)
        refuse_plateau(self.optim_config)
        if total_steps := self.optim_config.scheduler.num_training_steps:
            self.num_training_steps = total_steps  # In wall-x this key also ends the run.
        super().load_normalizer()

    def _freeze_params_if_needed(self, model: nn.Module) -> None:
        if self.optim_config.optimizer.train_action_expert_only:
            freeze(model, self.optim_config)

    def _create_optimizer(self) -> None:
        self.optimizer: Any = build_optimizer(self.model, self.optim_config)

    def _create_scheduler(self) -> None:
        self.lr_scheduler = build_scheduler(
            self.optimizer, self.optim_config, num_training_steps=self.num_training_steps or None
        )

    def clip_grad_norm(self, max_norm: float) -> None:
        """Does nothing, since `optimizer.step()` unscales and clips the gradients."""

    def _log_training_metrics(
        self, epoch: int, step: int, total: int, loss: Any, total_norm: Any, outputs: Any
    ) -> None:
        norm, groups = self.optimizer.grad_norm or 0.0, list(self._logged_groups())
        self._component_grad_norms.update(self._stats.new_entries(self.optimizer))
        with replaced(self, "optimizer", SimpleNamespace(param_groups=groups)):
            super()._log_training_metrics(epoch, step, total, loss, norm, outputs)

    def _logged_groups(self) -> Iterator[dict[str, Any]]:
        """The parameter groups under names such as `base/muon`, by which wall-x logs them."""
        counts = collections.Counter[str]()
        for group in self.optimizer.param_groups:
            name = "/".join(group[key] for key in ("name", "algorithm") if key in group)
            counts[name] += 1
            yield group | {"group_name": f"{name}/{counts[name]}" if counts[name] > 1 else name}

    def fit(self) -> None:
        with schedule_free_mode(self.optimizer, training=True):
            super().fit()

    def val_loop(self) -> None:
        with schedule_free_mode(self.optimizer, training=False):
            super().val_loop()

    def save_checkpoint(self, epoch: int, step: int = 0) -> None:
        with schedule_free_mode(self.optimizer, training=False):
            super().save_checkpoint(epoch, step)

    def resume_from_checkpoint(self) -> None:
        """Loads the optimizer and the schedule apart: wall-x would go on after an error in them."""
        idle = SimpleNamespace(load_state_dict=_do_nothing)
        with (
            replaced(self, "optimizer", idle),
            replaced(self, "lr_scheduler", idle),
            replaced(checkpoint_io, "set_optimizer_state_dict", _do_nothing),
        ):
            super().resume_from_checkpoint()
        folder = Path(self.cfg.checkpoint.resume_from)
        loaders: dict[Path, Callable[[dict[str, Any]], None]] = {
            folder / "optimizer.pt": self._load_optimizer,
            folder / "scheduler.pt": functools.partial(load_schedule, self.lr_scheduler),
        }
        for file in filter(Path.exists, loaders):
            try:
                # Every rank maps the whole file, and reads only its own shards.
                loaders[file](torch.load(file, map_location="cpu", mmap=True, weights_only=False))
            except CheckpointError as error:
                raise CheckpointError(
                    f"{file}: {error}\nTo start a new run from this checkpoint's weights, set "
                    f"checkpoint.resume_from to {folder / 'model.safetensors'}."
                ) from error

    def _load_optimizer(self, saved: dict[str, Any]) -> None:
        if isinstance(self.optimizer, RuleOptimizer):
            self._name_parameters(saved.get("param_groups", []))
        else:
            self._shard_state(saved.get("state", {}))
        expect_frameworks_checkpoint(self.optimizer)
        self.optimizer.load_state_dict(saved)

    def _shard_state(self, states: dict[Any, Any]) -> None:
        """A rule takes its shard of a whole tensor, but another package's optimizer does not."""
        params: Mapping[str, Tensor] = named_parameters(self.model)
        for name, param in params.items():
            for key, whole in (state := states.get(name, {})).items():
                if isinstance(param, DTensor) and getattr(whole, "shape", None) == param.shape:
                    state[key] = distribute_tensor(whole, param.device_mesh, param.placements)

    def _name_parameters(self, saved: list[dict[str, Any]]) -> None:
        """Under DDP, the groups of wall-x's own AdamW only number their parameters."""
        are_theirs = [group.pop("group_name", None) for group in saved]
        if not any(are_theirs) or isinstance(saved[0]["params"][0], str):
            return
        config, keywords = self._their_optimizer, self.adapter.default_action_lr_keywords
        lr_groups = resolve_lr_group_configs(config, keywords)
        groups = build_lr_param_groups(self.model, config, lr_groups) or []
        if [len(group["params"]) for group in groups] == [len(group["params"]) for group in saved]:
            names = {param: name for name, param in named_parameters(self.model).items()}
            for each, group in zip(saved, groups, strict=True):
                each["param_names"] = [names[param] for param in group["params"]]


def _do_nothing(*_: object, **__: object) -> None:
    pass


def main(**options: Any) -> None:
    """wall-x's own entry point, on the arguments in `sys.argv`. `options` are the trainer's."""
    entry_point = importlib.import_module("wall_x.trainer.fsdp_trainer.train_fsdp")
    with replaced(entry_point, "FSDPTrainer", functools.partial(ConfiguredTrainer, **options)):
        entry_point.main()
