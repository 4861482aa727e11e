"""DeepSpeed's JSON: by itself, or as the file that a Trainer's `deepspeed` names."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

from optim_factory.config.ignoring import is_ignored, refuse
from optim_factory.config.sources import read_file, read_object
from optim_factory.config.values import is_none
from optim_factory.errors import ConfigError, listed
from optim_factory.frameworks.base import Keys, Table, key, schedule
from optim_factory.frameworks.dialects.trainer import Trainer
from optim_factory.frameworks.source import Source

_RULES = "Adam", "AdamW", "Lion", "Adagrad", "SGD"
_DECAYS = {"WarmupLR": "constant", "WarmupDecayLR": "linear", "WarmupCosineLR": "cosine"}
_MARKS = {"zero_optimization", "train_micro_batch_size_per_gpu", "steps_per_print"}


def _optimizer_param(name: str, gives: str = "", **limits: Any) -> Any:
    return key(None, gives, at=f"optimizer.params.{name}", **limits)


def _scheduler_param(name: str, gives: str = "", **limits: Any) -> Any:
    return key(None, gives, at=f"scheduler.params.{name}", **limits)


class Blocks(Table):
    """DeepSpeed's optimizer, scheduler and clipping. "auto" takes the Trainer's value."""

    blank = "auto"

    gradient_clipping: float = key(1.0, ge=0)
    optimizer: str | None = key(None, at="optimizer.type")
    lr: float | None = _optimizer_param("lr", ge=0)
    betas: tuple[float, float] | None = _optimizer_param("betas", ge=0, lt=1)
    eps: float | None = _optimizer_param("eps", ge=0)
    weight_decay: float | None = _optimizer_param("weight_decay", ge=0)
    momentum: float | None = _optimizer_param("momentum", ge=0, lt=1)
    nesterov: bool | None = _optimizer_param("nesterov", "optimizer.nesterov")
    adam_w_mode: bool | None = _optimizer_param("adam_w_mode")
    torch_adam: bool | None = _optimizer_param("torch_adam")
    bias_correction: bool | None = _optimizer_param("bias_correction")
    scheduler: str | None = key(None, at="scheduler.type")
    min_lr: float | None = _scheduler_param("warmup_min_lr", "scheduler.lr_start", ge=0)
    max_lr: float | None = _scheduler_param("warmup_max_lr", ge=0)
    min_ratio: float | None = _scheduler_param("warmup_min_ratio", ge=0, le=1)
    end_ratio: float | None = _scheduler_param("cos_min_ratio", ge=0, le=1)
    warmup_steps: int | None = _scheduler_param("warmup_num_steps", ge=0)
    warmup_type: str | None = _scheduler_param("warmup_type", choices=("log", "linear"))
    total_steps: int | None = _scheduler_param("total_num_steps", gt=0)

    def apply(self, translation: Keys, trainer: Trainer) -> None:
        """Puts each of these blocks in the place of the Trainer's own in its translation."""
        optimizer, has_scheduler = translation["optimizer"], self.source.keys("scheduler")
        limit = self._value("gradient_clipping", optimizer["max_grad_norm"], 1.0)
        with self.blamed():
            if self.source.keys("optimizer") and (name := self.one_of("optimizer", _RULES)):
                optimizer = translation["optimizer"] = self._optimizer(name.lower(), trainer)
            if has_scheduler and (name := self.one_of("scheduler", _DECAYS, "scheduler")):
                translation["scheduler"] = self._scheduler(_DECAYS[name], trainer, optimizer)
        optimizer["max_grad_norm"] = limit

    def _value(self, name: str, auto: Any, default: Any) -> Any:
        if name in self.blanks:
            return auto
        return default if getattr(self, name) is None else getattr(self, name)

    def _optimizer(self, name: str, trainer: Trainer) -> Keys:
        """DeepSpeed gets the parameters as one list, so norms and biases take weight decay too."""
        if self.bias_correction is False:
            self.decline("bias_correction", "our Adam always corrects", "Remove it.")
        if name == "adam" and self.adam_w_mode is not False:
            name = "adamw"
        decay = 0.01 if name == "adamw" and self.torch_adam else 0.0
        lr, is_adagrad = trainer.learning_rate, name == "adagrad"
        betas = list(self._value("betas", trainer.betas, (0.9, 0.999)))
        eps = self._value("eps", trainer.adam_epsilon, 1e-10 if is_adagrad else 1e-8)
        own: dict[str, Keys] = {
            "lion": {"betas": betas},
            "adagrad": {"eps": eps},
            "sgd": {"momentum": self.momentum or 0.0, "nesterov": bool(self.nesterov)},
        }
        return own.get(name, {"betas": betas, "eps": eps}) | {
            "optimizer_type": name,
            "learning_rate": self._value("lr", lr, 1e-2 if is_adagrad else 1e-3),
            "weight_decay": self._value("weight_decay", trainer.weight_decay, decay),
        }

    def _scheduler(self, decay: str, trainer: Trainer, optimizer: Keys) -> Keys:
        """The scheduler's keys. `warmup_max_lr` replaces the learning rate in `optimizer`."""
        lr = optimizer["learning_rate"]
        steps = {"num_warmup_steps": self._value("warmup_steps", None, 1000)}
        keys = schedule("deepspeed_warmup", self.total_steps or trainer.max_steps)
        keys |= trainer.warmup() if "warmup_steps" in self.blanks else steps
        keys |= {"decay_shape": decay, "warmup_shape": self.warmup_type or "log"}
        if decay == "cosine":
            floor = self._value("end_ratio", 1e-4, 1e-4)
            return keys | {"lr_start": (self.min_ratio or 0.0) * lr, "min_lr_ratio": floor}
        default = 1e-3 if decay == "linear" else lr
        optimizer["learning_rate"] = self._value("max_lr", trainer.learning_rate, default)
        floors = {"min_lr": self.min_lr or 0.0} if decay == "linear" else {}
        return keys | floors | {"lr_start": self.min_lr or 0.0}


class DeepSpeed(Trainer):
    """The file by itself. The Trainer's keys, from a source beside it, fill in each "auto"."""

    blank = "auto"
    variant_of = ("hf",)

    train_micro_batch_size_per_gpu: int | None = key(None, "batch_size_per_gpu", gt=0)

    @classmethod
    def claims(cls, source: Source) -> bool:
        data = source.data
        blocks = (data.get("optimizer"), data.get("scheduler"))
        has_block = any(isinstance(b, dict) and {"type", "params"} <= b.keys() for b in blocks)
        has_switch = any(isinstance(data.get(name), dict) for name in ("fp16", "bf16"))
        is_marked = data.keys() & {"train_batch_size", "gradient_clipping"} and has_switch
        return not source.is_command and bool(has_block or is_marked or data.keys() & _MARKS)

    def translate(self) -> Keys:
        blocks, place = Blocks(self.source), self.source.place
        translation = super().translate()
        blocks.apply(translation, self)
        if self.paths.keys() & self.settings():
            return translation
        fix = "Load the trainer's own file, or pass its settings as a second source."
        if not blocks.optimizer:
            warning = f"{place} names no optimizer, so the Trainer's defaults stand in. {fix}"
            self.source.warnings.append(warning)
        elif autos := [".".join(path) for path in blocks.blanks.values()]:
            warning = f"{place} leaves {listed(autos, 9)} to a Trainer, whose defaults stand in."
            self.source.warnings.append(f"{warning} {fix}")
        elif not blocks.scheduler:
            translation["scheduler"] = {"scheduler_type": "constant"}
        return translation


class TrainerWithDeepSpeed(Trainer):
    """A Trainer that leaves to DeepSpeed whatever the file in `deepspeed` has a block for."""

    stock_files: ClassVar[str] = ""
    """A regex of the files that the framework ships, which leave everything to the Trainer."""

    deepspeed: Any = key(None, minor=True)

    def translate(self) -> Keys:
        translation = super().translate()
        try:
            source = self._deepspeed_file()
        except ConfigError as error:
            refuse("deepspeed", error)
            return translation
        if source is None or is_ignored("deepspeed"):
            return translation
        has_own_rule = translation["optimizer"].keys() & {"lr_groups", "ns_coefficients"}
        blocks = Blocks(source)
        blocks.apply(translation, self)
        if blocks.optimizer and has_own_rule:
            problem = "has an optimizer block, which would take the place of Muon or of the groups"
            self.decline("deepspeed", problem, "Remove that block.")
        self.source.linked.append(source)
        return translation

    def _deepspeed_file(self) -> Source | None:
        value = self.needed("deepspeed")
        place = self.source.entry(self.path_of("deepspeed")).place
        if isinstance(value, str) and value.lstrip().startswith("{"):
            value = self.from_json("deepspeed", "Name a file instead.")
        if isinstance(value, Mapping):
            return Source(read_object(value, f"{place}: deepspeed"))
        if not isinstance(value, str) or not value or is_none(value):
            return None
        # The path is relative to where the run starts, most often a folder above the config.
        folders = [Path(), *Path(place.partition(", line ")[0]).absolute().parents]
        if file := next((f / value for f in folders if os.path.isfile(f / value)), None):
            return Source(read_file(file))
        if re.fullmatch(self.stock_files, value.removeprefix("./")):
            return None
        raise self.refusal("deepspeed", "no such file", "Run from the folder that it is in.")
