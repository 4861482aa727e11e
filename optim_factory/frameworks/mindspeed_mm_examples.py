"""MindSpeed-MM's examples with a loop of their own, which borrow other frameworks' flags.

Each is known by its program. All give every parameter to torch's AdamW.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from optim_factory.frameworks.base import Dialect, Keys, key
from optim_factory.frameworks.diffusers import schedule
from optim_factory.frameworks.source import Source

_FINETUNERS = ("finetune_ocr", "finetune_ocr2", "finetune_vl")
_ONLY_MEGATRON = {"lr_decay_style", "min_lr", "num_layers", "mm_model"}
_GRPO_HORIZON = 1_000_000


@dataclass
class Finetune(Dialect):
    """DeepSeek-OCR, DeepSeek-OCR-2, and Ming's language model."""

    dashes: ClassVar[bool] = True
    variant_of: ClassVar[tuple[str, ...]] = ("mindspeed", "mindspeed_mm", "mindspeed_mm_megatron")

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
        return _adamw(self.lr, self.weight_decay, self.clip_grad)

    def scheduler_keys(self) -> Keys:
        warmup = {"warmup_ratio": self.warmup_ratio, "warmup_rounding": "down", "lr_start": 0.0}
        curve = {"scheduler_type": "cosine", "min_lr": 0.0, "num_training_steps": self.train_iters}
        return curve | warmup


@dataclass
class TextToImage(Dialect):
    """Ming's image generator."""

    variant_of: ClassVar[tuple[str, ...]] = ("diffusers", "mindspeed_mm")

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
        keys = _adamw(self.learning_rate, self.weight_decay, self.clip_grad)
        return keys | {"betas": [self.beta1, self.beta2], "eps": self.eps}

    def scheduler_keys(self) -> Keys:
        return schedule(self, self.lr_warmup_steps, self.max_train_steps)


@dataclass
class DanceGRPO(Dialect):
    """`--train-iters` counts rounds of sampling, of several updates each, so it is no horizon."""

    variant_of: ClassVar[tuple[str, ...]] = Finetune.variant_of
    companions: ClassVar[frozenset[str]] = frozenset({"train_sp_batch_size"})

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
        return _adamw(self.lr, self.weight_decay, self.max_grad_norm)

    def scheduler_keys(self) -> Keys:
        shape = self.lr_num_cycles, self.lr_power
        return schedule(self, self.lr_warmup_steps, _GRPO_HORIZON, *shape)


def _adamw(rate: float, decay: float, clip: float) -> Keys:
    return {
        "optimizer_type": "adamw",
        "learning_rate": rate,
        "weight_decay": decay,
        "betas": [0.9, 0.999],
        "eps": 1e-8,
        "max_grad_norm": clip,
    }
