"""DeepSpeed's JSON: by itself, or as the file that a Trainer's `deepspeed` names."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from optim_factory.config.ignoring import is_ignored, refuse
from optim_factory.config.sources import read_source
from optim_factory.config.tree import Origin
from optim_factory.config.values import is_none
from optim_factory.errors import ConfigError, listed
from optim_factory.frameworks.base import Keys, Table, key
from optim_factory.frameworks.dialects.trainer import Trainer
from optim_factory.frameworks.source import Source

_RULES = "Adam", "AdamW", "Lion", "Adagrad", "SGD"
_DECAYS = {"WarmupLR": "constant", "WarmupDecayLR": "linear", "WarmupCosineLR": "cosine"}
_MARKS = {"zero_optimization", "train_micro_batch_size_per_gpu", "steps_per_print"}


def _param(section: str, name: str, default: Any, gives: str = "", **limits: Any) -> Any:
    return key(default, gives, at=f"{section}.params.{name}", **limits)


@dataclass
class Blocks(Table):
    """DeepSpeed's optimizer, scheduler and clipping. "auto" takes the Trainer's value."""

    blank: ClassVar[str] = "auto"

    gradient_clipping: float = key(1.0, ge=0)
    optimizer: str | None = key(None, at="optimizer.type")
    lr: float | None = _param("optimizer", "lr", None, ge=0)
    betas: tuple[float, float] | None = _param("optimizer", "betas", None, ge=0, lt=1)
    eps: float | None = _param("optimizer", "eps", None, ge=0)
    weight_decay: float | None = _param("optimizer", "weight_decay", None, ge=0)
    momentum: float | None = _param("optimizer", "momentum", None, ge=0, lt=1)
    nesterov: bool | None = _param("optimizer", "nesterov", None, "optimizer.nesterov")
    adam_w_mode: bool | None = _param("optimizer", "adam_w_mode", None)
    torch_adam: bool | None = _param("optimizer", "torch_adam", None)
    bias_correction: bool | None = _param("optimizer", "bias_correction", None)
    scheduler: str | None = key(None, at="scheduler.type")
    min_lr: float | None = _param("scheduler", "warmup_min_lr", None, "scheduler.lr_start", ge=0)
    max_lr: float | None = _param("scheduler", "warmup_max_lr", None, ge=0)
    min_ratio: float | None = _param("scheduler", "warmup_min_ratio", None, ge=0, le=1)
    end_ratio: float | None = _param("scheduler", "cos_min_ratio", None, ge=0, le=1)
    warmup_steps: int | None = _param("scheduler", "warmup_num_steps", None, ge=0)
    warmup_type: str | None = _param("scheduler", "warmup_type", None, choices=("log", "linear"))
    total_steps: int | None = _param("scheduler", "total_num_steps", None, gt=0)

    def over(self, translation: Keys, trainer: Trainer) -> Keys:
        """The Trainer's translation, with each of these blocks in the place of its own."""
        optimizer, scheduler = translation["optimizer"], translation["scheduler"]
        limit = self._value("gradient_clipping", optimizer["max_grad_norm"], 1.0)
        with self.blamed():
            if name := self._type("optimizer", _RULES):
                optimizer = self._optimizer(name.lower(), trainer)
            if name := self._type("scheduler", _DECAYS):
                lr, scheduler = self._scheduler(name, trainer, optimizer["learning_rate"])
                optimizer = optimizer | {"learning_rate": lr}
        optimizer = optimizer | {"max_grad_norm": limit}
        return translation | {"optimizer": optimizer, "scheduler": scheduler}

    def _type(self, kind: str, options: Collection[str]) -> str:
        return self.one_of(kind, options, kind) if self.source.keys(kind) else ""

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
        betas = list(self._value("betas", trainer.adam_keys()["betas"], (0.9, 0.999)))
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

    def _scheduler(self, name: str, trainer: Trainer, lr: float) -> tuple[float, Keys]:
        """The peak learning rate, which `warmup_max_lr` overrides, and the scheduler's keys."""
        decay = _DECAYS[name]
        steps = {"num_warmup_steps": self._value("warmup_steps", None, 1000)}
        keys = (trainer.warmup() if "warmup_steps" in self.blanks else steps) | {
            "scheduler_type": "deepspeed_warmup",
            "decay_shape": decay,
            "warmup_shape": self.warmup_type or "log",
            "num_training_steps": self.total_steps or trainer.total_steps(),
        }
        if decay == "cosine":
            floor = self._value("end_ratio", 1e-4, 1e-4)
            return lr, keys | {"lr_start": (self.min_ratio or 0.0) * lr, "min_lr_ratio": floor}
        peak = self._value("max_lr", trainer.learning_rate, 1e-3 if decay == "linear" else lr)
        floors = {"min_lr": self.min_lr or 0.0} if decay == "linear" else {}
        return peak, keys | floors | {"lr_start": self.min_lr or 0.0}


@dataclass
class DeepSpeed(Trainer):
    """The file by itself. The Trainer's keys, from a source beside it, fill in each "auto"."""

    blank: ClassVar[str] = "auto"
    variant_of: ClassVar[tuple[str, ...]] = ("hf",)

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
        blocks, place = Blocks.of(self.source), self.source.place
        translation = blocks.over(super().translate(), self)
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


@dataclass
class TrainerWithDeepSpeed(Trainer):
    """A Trainer that leaves to DeepSpeed whatever the file in `deepspeed` has a block for."""

    incidental: ClassVar[frozenset[str]] = frozenset({"deepspeed"})
    stock_files: ClassVar[str] = ""
    """A regex of the files that the framework ships, which leave everything to the Trainer."""

    deepspeed: Any = key(None)

    def translate(self) -> Keys:
        translation = super().translate()
        try:
            source = self._deepspeed_file()
        except ConfigError as error:
            refuse("deepspeed", error)
            return translation
        if source is None or is_ignored("deepspeed"):
            return translation
        blocks = Blocks.of(source)
        result = blocks.over(translation, self)
        if blocks.optimizer and translation["optimizer"].keys() & {"lr_groups", "ns_coefficients"}:
            problem = "has an optimizer block, which would take the place of Muon or of the groups"
            self.decline("deepspeed", problem, "Remove that block.")
        self.source.linked.append(source)
        return result

    def _deepspeed_file(self) -> Source | None:
        value = self.needed("deepspeed")
        place = self.source.entry(self.path_of("deepspeed")).place
        if isinstance(value, str) and value.lstrip().startswith("{"):
            try:
                value = json.loads(value)
            except (ValueError, RecursionError):
                raise self.refusal("deepspeed", "not valid JSON", "Name a file instead.") from None
        if isinstance(value, Mapping):
            document = read_source(value)
            document.origins = {(): Origin(f"{place}: deepspeed")}
            return Source(document)
        if not isinstance(value, str) or not value or is_none(value):
            return None
        # The path is relative to where the run starts, most often a folder above the config.
        folders = [Path(), *Path(place.partition(", line ")[0]).absolute().parents]
        if file := next((f / value for f in folders if os.path.isfile(f / value)), None):
            return Source(read_source(file))
        if re.fullmatch(self.stock_files, value.removeprefix("./")):
            return None
        raise self.refusal("deepspeed", "no such file", "Run from the folder that it is in.")
