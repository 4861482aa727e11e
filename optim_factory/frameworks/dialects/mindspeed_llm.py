"""MindSpeed-LLM's FSDP2 trainer: the `training:` section of its YAML files."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from optim_factory.config.tree import children
from optim_factory.frameworks.base import Dialect, Keys, key, muon_with_jordan_coefficients
from optim_factory.frameworks.dialects.mindspeed_mm import MindSpeedMM
from optim_factory.frameworks.source import Source


@dataclass
class MindSpeedLLM(Dialect):
    sections: ClassVar[tuple[str, ...]] = ("training",)
    variant_of: ClassVar[tuple[str, ...]] = ("mindspeed",)

    optimizer: str = key("adamw")
    lr: float = key(1e-5, ge=0)
    weight_decay: float = key(0.01, ge=0)
    adam_beta1: float = key(0.9, ge=0, lt=1)
    adam_beta2: float = key(0.95, ge=0, lt=1)
    adam_epsilon: float = key(1e-8, ge=0)
    max_grad_norm: float = key(1.0, ge=0)
    lr_scheduler_type: str = key("cosine")
    warmup_ratio: float = key(0.03, ge=0, le=1)
    min_lr: float = key(1e-6, "scheduler.min_lr", ge=0)
    max_steps: int = key(-1, "scheduler.num_training_steps")
    num_train_epochs: float = key(3.0, "num_epoch", ge=0)
    per_device_train_batch_size: int = key(8, "batch_size_per_gpu", gt=0)
    gradient_accumulation_steps: int = key(1, "gradient_accumulation_steps", gt=0)
    seed: int = key(42, "seed", ge=0)

    @classmethod
    def claims(cls, source: Source) -> bool:
        """MindSpeed-MM also has `training:`. The dialect that knows more of its keys wins."""
        if not cls.heading(source):  # The trainer's own arguments object has every key.
            return source.keys() >= {*cls.plain_keys()} and "learning_rate" not in source.data
        keys = source.keys("training")
        if "learning_rate" in keys:
            return False
        ours, theirs = (len(keys & {*each.plain_keys()}) for each in (cls, MindSpeedMM))
        is_marked = "stage" in keys or "fsdp_modules" in children(source.data.get("parallel"))
        return ours > theirs or (ours == theirs > 0 and is_marked)

    def optimizer_keys(self) -> Keys:
        name = self.one_of("optimizer", ("adamw", "fused_adamw", "muon"), "optimizer")
        rule = muon_with_jordan_coefficients() if name == "muon" else {"optimizer_type": "adamw"}
        return rule | {
            "learning_rate": self.lr,
            "weight_decay": self.weight_decay,
            "betas": [self.adam_beta1, self.adam_beta2],
            "eps": self.adam_epsilon,
            "max_grad_norm": self.max_grad_norm,
        }

    def scheduler_keys(self) -> Keys:
        name = self.one_of("lr_scheduler_type", ("constant", "linear", "cosine"), "scheduler")
        floor: Keys = {"min_lr": self.min_lr} if name == "cosine" else {}
        return floor | {
            "scheduler_type": name,
            "warmup_ratio": self.warmup_ratio,
            "warmup_rounding": "down",
            "lr_start": 0.0,
            "num_training_steps": self.max_steps if self.max_steps > 0 else None,
        }
