"""diffusers' training scripts, which MindSpeed-MM ships too."""

from __future__ import annotations

import re
from typing import Any

from optim_factory.frameworks.base import Dialect, Keys, adamw, key, refused, schedule, shared_keys
from optim_factory.frameworks.source import Source

# The DreamBooth scripts from SDXL on have a smaller default weight decay.
_LATER_DREAMBOOTH = re.compile(r"train_dreambooth_(lora_)?(?!lora$|flax$)\w+")


class Diffusers(Dialect):
    optimizer: str = key("adamw")
    use_8bit_adam: bool = key(False)
    learning_rate: float = key(1e-4, ge=0)
    train_text_encoder: bool = key(False)
    text_encoder_lr: float | None = key(None, ge=0)
    adam_weight_decay: float = key(0.01, ge=0)
    adam_beta1: float = key(0.9, ge=0, lt=1)
    adam_beta2: float = key(0.999, ge=0, lt=1)
    adam_epsilon: float = key(1e-8, ge=0)
    max_grad_norm: float = key(1.0, ge=0)
    lr_scheduler: str = key("constant")
    lr_warmup_steps: int = key(500, "scheduler.num_warmup_steps", ge=0)
    lr_num_cycles: int = key(1, "scheduler.num_cycles", gt=0)
    lr_power: float = key(1.0, "scheduler.power", gt=0)
    max_train_steps: int | None = key(None, "scheduler.num_training_steps", gt=0)
    num_train_epochs: int | None = key(None, "num_epoch", gt=0)
    train_batch_size: int | None = key(None, "batch_size_per_gpu", gt=0)
    gradient_accumulation_steps: int = key(1, "gradient_accumulation_steps", gt=0)
    seed: int | None = key(None, "seed", ge=0)
    scale_lr: Any = refused(False)

    @classmethod
    def claims(cls, source: Source) -> bool:
        keys = source.keys()
        own = keys & {"lr_scheduler", "lr_warmup_steps", "max_train_steps", "adam_weight_decay"}
        theirs = keys & {"lr", "lr_scheduler_type", "weight_decay", "max_steps"}
        return "pretrained_model_name_or_path" in keys and bool(own) and not theirs

    def optimizer_keys(self) -> Keys:
        if self.train_text_encoder and self.text_encoder_lr not in (None, self.learning_rate):
            problem = "is for a model whose parameters' names optim-factory cannot know"
            fix = "Give the text encoder a group in optimizer.lr_groups, and remove this flag."
            self.decline("text_encoder_lr", problem, fix)
        if any(map(_LATER_DREAMBOOTH.fullmatch, self.source.program)):
            self.set_default("adam_weight_decay", 1e-4)
        self.one_of("optimizer", ("adamw",))
        keys = adamw((self.adam_beta1, self.adam_beta2), self.adam_epsilon)
        keys |= shared_keys(self.learning_rate, self.adam_weight_decay, self.max_grad_norm)
        return keys | {"state_dtype": "int8"} if self.use_8bit_adam else keys

    def scheduler_keys(self) -> Keys:
        shape = self.lr_num_cycles, self.lr_power
        return get_scheduler(self, self.lr_warmup_steps, self.max_train_steps, *shape)


def get_scheduler(
    table: Dialect, warmup: int, total_steps: int | None, cycles: int = 1, power: float = 1.0
) -> Keys:
    """What diffusers' function of this name makes of the table's `lr_scheduler`."""
    own: dict[str, Keys] = {
        "constant": {"num_warmup_steps": 0},
        "constant_with_warmup": {"scheduler_type": "constant"},
        "linear": {},
        "cosine": {"min_lr": 0.0},
        "cosine_with_restarts": {"num_cycles": cycles},
        "polynomial": {"min_lr": 1e-7, "power": power},
    }
    name = table.one_of("lr_scheduler", own, "scheduler")
    return schedule(name, total_steps, num_warmup_steps=warmup) | own[name]
