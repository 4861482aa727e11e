"""LLaMA-Factory's arguments, which include transformers' `TrainingArguments`."""

from __future__ import annotations

from typing import Any

from optim_factory.frameworks.base import (
    JORDAN_MUON,
    Dialect,
    Keys,
    adamw,
    key,
    positive,
    refused,
    shared_keys,
)
from optim_factory.frameworks.dialects.deepspeed import TrainerWithDeepSpeed
from optim_factory.frameworks.source import Source

_V1_PLUGINS = {"dist_config", "peft_config", "kernel_config", "quant_config", "lr_scheduler_config"}
_V1_MARKS = {"model_class", "train_dataset", "sample_backend", "batching_strategy", "cutoff_len"}


class HuggingFace(TrainerWithDeepSpeed):
    companions = (
        "model_name_or_path",
        "per_device_eval_batch_size",
        "bf16",
        "fp16",
        "finetuning_type",
    )
    stock_files = r"examples/deepspeed/ds_z\d(_offload|_autotp)?_config\.json"

    finetuning_type: str | None = key(None)
    use_muon: bool = key(False)
    loraplus_lr_ratio: float | None = key(None, ge=0)
    loraplus_lr_embedding: float = key(1e-6, ge=0)
    use_galore: Any = refused(False)
    use_apollo: Any = refused(False)
    use_badam: Any = refused(False)
    use_adam_mini: Any = refused(False)

    @classmethod
    def claims(cls, source: Source) -> bool:
        return source.runs("llamafactory-cli", "train") or source.runs("lmf", "train")

    def rule(self) -> Keys:
        rule = super().rule()
        return adamw(self.betas, self.adam_epsilon) | JORDAN_MUON if self.use_muon else rule

    def optimizer_keys(self) -> Keys:
        if (ratio := self.loraplus_lr_ratio) is None:
            return super().optimizer_keys()
        if self.use_muon:
            problem = "cannot be combined with use_muon"
            raise self.refusal("loraplus_lr_ratio", problem, "Remove one.")
        rates = self.learning_rate * ratio, self.loraplus_lr_embedding
        return super().optimizer_keys() | {"lr_groups": lora_plus(*rates, "lora_embedding_B")}

    def is_llamafactory(self) -> bool:
        return bool(self.finetuning_type) or self.claims(self.source)


def lora_plus(lr: float, embedding_lr: float, embedding: str) -> list[Keys]:
    """The groups of LoRA+. Parameters with `embedding` in their name take `embedding_lr`."""
    groups: list[Keys] = [
        {"name": "lora_b", "lr": lr, "include": ["lora_B"], "include_1d": True},
        {"name": "lora_embedding", "lr": embedding_lr, "include": [embedding]},
    ]
    return [group | {"fail_on_empty": False} for group in groups]


class LlamaFactoryV1(Dialect):
    """LLaMA-Factory's v1 engine, which has a loop of its own and no Trainer."""

    companions = ("tuner",)

    learning_rate: float = key(1e-4, ge=0)
    max_grad_norm: float = key(1.0, ge=0)
    name: str = key("adamw", at="optim_config.name")
    wd: float | None = key(None, at="optim_config.wd", ge=0)
    momentum: float = key(0.95, at="optim_config.momentum", ge=0, lt=1)
    nesterov: bool = key(True, at="optim_config.nesterov")
    ns_steps: int = key(5, at="optim_config.ns_steps", ge=1, le=100)
    adamw_betas: tuple[float, float] | None = key(None, at="optim_config.adamw_betas", ge=0, lt=1)
    adamw_eps: float = key(1e-8, at="optim_config.adamw_eps", ge=0)
    tuner: str | None = key(None, at="peft_config.name")
    max_steps: int | None = key(None, "scheduler.num_training_steps")
    num_train_epochs: float = key(3.0, "num_epoch", ge=0)
    micro_batch_size: int = key(1, "batch_size_per_gpu", gt=0)
    seed: int = key(42, "seed", ge=0)
    lr_scheduler_config: Any = refused()

    @classmethod
    def claims(cls, source: Source) -> bool:
        keys = source.keys()
        is_marked = "model" in keys and (keys & _V1_PLUGINS or len(keys & _V1_MARKS) > 1)
        has_optimizer = "optim_config" in keys and "name" in source.keys("optim_config")
        return "model_name_or_path" not in keys and bool(is_marked or has_optimizer)

    def optimizer_keys(self) -> Keys:
        is_muon = self.one_of("name", ("adamw", "muon")) == "muon"
        decay, betas = (0.1, (0.9, 0.95)) if is_muon else (0.01, (0.9, 0.999))
        decay = decay if self.wd is None else self.wd
        keys = adamw(self.adamw_betas or betas, self.adamw_eps)
        if is_muon:
            keys |= JORDAN_MUON | {
                "momentum": self.momentum,
                "nesterov": self.nesterov,
                "ns_steps": self.ns_steps,
                "muon_exclude": [".*lora"] if self.tuner == "lora" else [],
            }
        return keys | shared_keys(self.learning_rate, decay, self.max_grad_norm)

    def scheduler_keys(self) -> Keys:
        return {"scheduler_type": "constant", "num_training_steps": positive(self.max_steps)}
