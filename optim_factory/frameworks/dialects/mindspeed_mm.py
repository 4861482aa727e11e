"""MindSpeed-MM: its two trainers, and its examples that have a training loop of their own.

The examples borrow other frameworks' flags, so each is known by the name of its program.
"""

from __future__ import annotations

import re
from dataclasses import asdict, dataclass
from typing import Any

from optim_factory.config.optimizer import LRScaleConfig
from optim_factory.config.settings import Settings
from optim_factory.frameworks.base import (
    JORDAN_MUON,
    Dialect,
    Keys,
    Table,
    adamw,
    key,
    refused,
    schedule,
    shared_keys,
)
from optim_factory.frameworks.dialects.diffusers import get_scheduler
from optim_factory.frameworks.dialects.mindspeed import MindSpeed
from optim_factory.frameworks.source import Source

_LINEAR_FLOOR = 1e-7  # Its linear schedule stops here, whatever `lr_min` says.
_GENERIC_KEYS = {"optimizer", "scheduler", "weight_decay", "gradient_accumulation_steps", "seed"}
_MEGATRON_MARKS = {
    "gpt_args",
    "mm_model",
    "mm_data",
    "weight_decay_exclude_modules",
    "lr_scale_modules",
}
_FINETUNERS = ("finetune_ocr", "finetune_ocr2", "finetune_vl")
_ONLY_MEGATRON = {"lr_decay_style", "min_lr", "num_layers", "mm_model"}
_GRPO_TOTAL_STEPS = 1_000_000


@dataclass
class _WarmupLR(Settings):
    warmup_steps: int = key(25_000, gt=0)


class _Muon(Table):
    """The Muon that both trainers have."""

    matched_adamw_rms: float = key(0.2, gt=0)
    muon_momentum: float = key(0.95, ge=0, lt=1)
    ns_steps: int = key(5, ge=1, le=100)

    def muon(self) -> Keys:
        keys = {"momentum": self.muon_momentum, "ns_steps": self.ns_steps}
        return JORDAN_MUON | keys | {"matched_adamw_rms": self.matched_adamw_rms}


class MindSpeedMM(_Muon, Dialect):
    """The FSDP trainer: the `training:` section of its YAML files."""

    section = "training"
    companions = ("clip_grad_foreach", "init_model_with_meta_device")

    optimizer: str = key("adamw")
    lr: float = key(5e-5, ge=0)
    weight_decay: float = key(0.0, ge=0)
    adam_beta1: float = key(0.9, ge=0, lt=1)
    adam_beta2: float = key(0.999, ge=0, lt=1)
    adam_eps: float = key(1e-8, ge=0)
    adam_fused: bool = key(True)
    clip_grad: float = key(1.0, ge=0)
    no_decay_modules: list[str] | None = key(None)
    no_decay_params: list[str] | None = key(None)
    lr_scaling_plan: list[LRScaleConfig] | None = key(None)
    lr_decay_style: str = key("constant")
    lr_warmup_ratio: float = key(0.0, ge=0, le=1)
    lr_decay_ratio: float = key(1.0, ge=0, le=1e6)
    lr_min: float = key(0.0, ge=0)
    lr_start: float = key(0.0, ge=0)
    train_iters: int = key(10_000, gt=0)
    scheduler: str | None = key(None)
    scheduler_conf: _WarmupLR | None = key(None)
    micro_batch_size: int = key(1, "batch_size_per_gpu", gt=0)
    gradient_accumulation_steps: int | None = key(None, "gradient_accumulation_steps", gt=0)
    train_epochs: int | None = key(None, "num_epoch", gt=0)
    seed: int = key(42, "seed", ge=0)
    clip_norm_type: Any = refused(2.0)

    @classmethod
    def claims(cls, source: Source) -> bool:
        if cls.section not in source.data:
            return {"adam_fused", "lr_warmup_ratio"} <= source.keys()
        return bool(source.keys("training") & ({*cls.specs, *cls.companions} - _GENERIC_KEYS))

    def optimizer_keys(self) -> Keys:
        own: dict[str, Keys] = {
            "adamw": {"fused": self.adam_fused},
            "adamw_swap": {"offload_state": True},
            "muon": self.muon(),
        }
        keys = adamw((self.adam_beta1, self.adam_beta2), self.adam_eps)
        keys |= own[self.one_of("optimizer", own)]
        keys |= shared_keys(self.lr, self.weight_decay, self.clip_grad)
        scales = [asdict(rule) | {"fail_on_empty": False} for rule in self.lr_scaling_plan or ()]
        return keys | {
            "no_decay_modules": self.no_decay_modules or [],
            "no_decay_params": self.no_decay_params or [],
            "no_decay_fail_on_empty": False,
            "lr_scaling_plan": scales or None,
        }

    def scheduler_keys(self) -> Keys:
        self.not_above("lr", "lr_start", "lr_min")
        total = self.train_iters
        if self.scheduler and self.one_of("scheduler", ("warmuplr",), "scheduler"):
            # The FunASR trainer runs min(k/W, √(W/k)) with k = t + 1.
            steps = (self.scheduler_conf or _WarmupLR()).warmup_steps
            keys = {"num_warmup_steps": steps - 1, "timescale": steps, "num_training_steps": total}
            return {"scheduler_type": "inverse_sqrt", **keys}
        end = int(total * self.lr_decay_ratio)
        styles: dict[str, Keys] = {
            "constant": {},
            "linear": {"min_lr": min(_LINEAR_FLOOR, self.lr), "clip_at_min_lr": True},
            "cosine": {"min_lr": self.lr_min, "decay_end_step": None if end == total else end},
        }
        style = self.one_of("lr_decay_style", styles, "scheduler")
        warmup = warmup_share(self.lr_warmup_ratio)
        return schedule(style, total, lr_start=self.lr_start) | warmup | styles[style]

    def shares_of_default_horizon(self) -> dict[str, float]:
        shares = {"num_training_steps": 1.0, "decay_end_step": self.lr_decay_ratio}
        return {} if "train_iters" in self.paths else shares


def warmup_share(ratio: float) -> Keys:
    """MindSpeed's FSDP trainers round the length of the warm-up down."""
    return {"warmup_ratio": ratio, "warmup_rounding": "down"}


class MindSpeedMMMegatron(_Muon, MindSpeed):
    """The Megatron trainer: flags beside `--mm-model`, or a `gpt_args:` section."""

    section = "gpt_args"
    variant_of = ("mindspeed", "mindspeed_mm")

    weight_decay_exclude_modules: str | list[str] | None = key(None)
    lr_scale_modules: str | list[str] | None = key(None)
    lr_mult: float = key(1.0, ge=0)

    @classmethod
    def claims(cls, source: Source) -> bool:
        return bool(source.keys() & _MEGATRON_MARKS)

    def optimizer_keys(self) -> Keys:
        keys = super().optimizer_keys()
        if parts := _words(self.lr_scale_modules):
            match = f"(?i).*({'|'.join(map(re.escape, parts))})"
            rule = {"match": match, "scale": self.lr_mult, "fail_on_empty": False}
            keys["lr_scaling_plan"] = [rule]
        return keys

    def no_decay_keys(self) -> Keys:
        """Only the listed modules skip weight decay. Unlike in Megatron, vectors do not."""
        parts = [part.lower() for part in _words(self.weight_decay_exclude_modules)]
        return {"no_decay_params": parts, "no_decay_fail_on_empty": False} if parts else {}


def _words(value: str | list[str] | None) -> list[str]:
    return value.split() if isinstance(value, str) else value or []


class Finetune(Dialect):
    """DeepSeek-OCR, DeepSeek-OCR-2, and Ming's language model."""

    dashes = True
    variant_of = ("mindspeed", "mindspeed_mm", "mindspeed_mm_megatron")

    lr: float = key(1e-4, ge=0)
    weight_decay: float = key(0.01, ge=0)
    clip_grad: float = key(1.0, ge=0)
    warmup_ratio: float = key(0.1, "scheduler.warmup_ratio", ge=0, le=1)
    train_iters: int | None = key(None, "scheduler.num_training_steps", gt=0)
    micro_batch_size: int | None = key(None, "batch_size_per_gpu", gt=0)
    seed: int = key(1234, "seed", ge=0)

    @classmethod
    def claims(cls, source: Source) -> bool:
        keys = source.keys()
        is_alike = {"lr", "train_iters"} <= keys and not keys & _ONLY_MEGATRON
        return is_alike and any(map(source.runs, _FINETUNERS))

    def optimizer_keys(self) -> Keys:
        return adamw() | shared_keys(self.lr, self.weight_decay, self.clip_grad)

    def scheduler_keys(self) -> Keys:
        return schedule("cosine", self.train_iters, min_lr=0.0) | warmup_share(self.warmup_ratio)


class TextToImage(Dialect):
    """Ming's image generator."""

    variant_of = ("diffusers", "mindspeed_mm")

    learning_rate: float = key(1e-4, ge=0)
    weight_decay: float = key(0.01, ge=0)
    beta1: float = key(0.9, ge=0, lt=1)
    beta2: float = key(0.999, ge=0, lt=1)
    eps: float = key(1e-8, ge=0)
    clip_grad: float = key(1.0, ge=0)
    lr_scheduler: str = key("constant_with_warmup")
    lr_warmup_steps: int = key(10, "scheduler.num_warmup_steps", ge=0)
    max_train_steps: int = key(1_000_000, "scheduler.num_training_steps", gt=0)
    micro_batch_size: int = key(1, "batch_size_per_gpu", gt=0)
    gradient_accumulation_steps: int = key(1, "gradient_accumulation_steps", gt=0)
    seed: int | None = key(None, "seed", ge=0)

    @classmethod
    def claims(cls, source: Source) -> bool:
        marks = {"json_path", "processor_path", "micro_batch_size", "clip_grad"}
        return source.runs("finetune_t2i") and bool(source.keys() & marks)

    def optimizer_keys(self) -> Keys:
        keys = shared_keys(self.learning_rate, self.weight_decay, self.clip_grad)
        return keys | adamw((self.beta1, self.beta2), self.eps)

    def scheduler_keys(self) -> Keys:
        return get_scheduler(self, self.lr_warmup_steps, self.max_train_steps)


class DanceGRPO(Dialect):
    """DanceGRPO. Its `--train-iters` counts rounds of sampling, not updates, and is not read."""

    variant_of = Finetune.variant_of
    companions = ("train_sp_batch_size",)

    lr: float = key(1e-4, ge=0)
    weight_decay: float = key(0.01, ge=0)
    max_grad_norm: float = key(2.0, gt=0)
    lr_scheduler: str = key("constant_with_warmup")
    lr_warmup_steps: int = key(10, "scheduler.num_warmup_steps", ge=0)
    lr_num_cycles: int = key(1, "scheduler.num_cycles", gt=0)
    lr_power: float = key(1.0, "scheduler.power", gt=0)
    train_batch_size: int = key(1, "batch_size_per_gpu", gt=0)
    gradient_accumulation_steps: int = key(1, "gradient_accumulation_steps", gt=0)
    seed: int | None = key(None, "seed", ge=0)

    @classmethod
    def claims(cls, source: Source) -> bool:
        return source.runs("posttrain_flux_dancegrpo")

    def optimizer_keys(self) -> Keys:
        return adamw() | shared_keys(self.lr, self.weight_decay, self.max_grad_norm)

    def scheduler_keys(self) -> Keys:
        shape = self.lr_num_cycles, self.lr_power
        return get_scheduler(self, self.lr_warmup_steps, _GRPO_TOTAL_STEPS, *shape)
