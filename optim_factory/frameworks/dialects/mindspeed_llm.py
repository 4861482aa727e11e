"""MindSpeed-LLM's FSDP2 trainer: the `training:` section of its YAML files."""

from __future__ import annotations

from optim_factory.config.tree import children
from optim_factory.frameworks.base import (
    JORDAN_MUON,
    Dialect,
    Keys,
    adamw,
    key,
    schedule,
    shared_keys,
)
from optim_factory.frameworks.dialects.mindspeed_mm import MindSpeedMM, warmup_share
from optim_factory.frameworks.source import Source


class MindSpeedLLM(Dialect):
    section = "training"
    variant_of = ("mindspeed",)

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
        if cls.section not in source.data:  # The trainer's own arguments object has every key.
            return source.keys() >= cls.plain_keys() and "learning_rate" not in source.data
        keys = source.keys("training")
        if "learning_rate" in keys:
            return False
        ours, theirs = (len(keys & each.plain_keys()) for each in (cls, MindSpeedMM))
        is_marked = "stage" in keys or "fsdp_modules" in children(source.data.get("parallel"))
        return ours > theirs or (ours == theirs > 0 and is_marked)

    def optimizer_keys(self) -> Keys:
        name = self.one_of("optimizer", ("adamw", "fused_adamw", "muon"))
        keys = adamw((self.adam_beta1, self.adam_beta2), self.adam_epsilon)
        keys |= shared_keys(self.lr, self.weight_decay, self.max_grad_norm)
        return keys | JORDAN_MUON if name == "muon" else keys

    def scheduler_keys(self) -> Keys:
        name = self.one_of("lr_scheduler_type", ("constant", "linear", "cosine"), "scheduler")
        keys = schedule(name, self.max_steps) | warmup_share(self.warmup_ratio)
        return keys | {"min_lr": self.min_lr} if name == "cosine" else keys
