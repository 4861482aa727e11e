"""LLaMA-Factory's arguments, which include transformers' `TrainingArguments`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from optim_factory.frameworks.base import Dialect, Keys, key, muon_with_jordan_coefficients
from optim_factory.frameworks.dialects.deepspeed import TrainerWithDeepSpeed
from optim_factory.frameworks.source import Source

_V1_PLUGINS = {"dist_config", "peft_config", "kernel_config", "quant_config", "lr_scheduler_config"}
_V1_MARKS = {"model_class", "train_dataset", "sample_backend", "batching_strategy", "cutoff_len"}


@dataclass
class HuggingFace(TrainerWithDeepSpeed):
    lacking: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        **dict.fromkeys(("use_galore", "use_apollo", "use_badam", "use_adam_mini"), (False,)),
        **TrainerWithDeepSpeed.lacking,
    }
    companions: ClassVar[frozenset[str]] = frozenset(
        {"model_name_or_path", "per_device_eval_batch_size", "bf16", "fp16", "finetuning_type"}
    )
    stock_files: ClassVar[str] = r"examples/deepspeed/ds_z\d(_offload|_autotp)?_config\.json"

    finetuning_type: str | None = key(None)
    use_muon: bool = key(False)
    loraplus_lr_ratio: float | None = key(None, ge=0)
    loraplus_lr_embedding: float = key(1e-6, ge=0)

    @classmethod
    def claims(cls, source: Source) -> bool:
        return source.runs("llamafactory-cli", "train") or source.runs("lmf", "train")

    def rule(self) -> Keys:
        rule = super().rule()
        return muon_with_jordan_coefficients(**self.adam_keys()) if self.use_muon else rule

    def optimizer_keys(self) -> Keys:
        if (ratio := self.loraplus_lr_ratio) is None:
            return super().optimizer_keys()
        if self.use_muon:
            problem = "cannot be combined with use_muon"
            raise self.refusal("loraplus_lr_ratio", problem, "Remove one.")
        rates = self.learning_rate * ratio, self.loraplus_lr_embedding
        return super().optimizer_keys() | {"lr_groups": lora_plus(*rates, "lora_embedding_B")}

    def stable_part(self, given: Keys) -> Keys:
        if (self.finetuning_type or self.claims(self.source)) and "num_stable_steps" not in given:
            return {"stable_ratio": 1 / 3}
        return super().stable_part(given)


def lora_plus(lr: float, embedding_lr: float, embedding: str) -> list[Keys]:
    """The groups of LoRA+. Parameters with `embedding` in their name take `embedding_lr`."""
    groups: list[Keys] = [
        {"name": "lora_b", "lr": lr, "include": ["lora_B"], "include_1d": True},
        {"name": "lora_embedding", "lr": embedding_lr, "include": [embedding]},
    ]
    return [group | {"fail_on_empty": False} for group in groups]


def _option(name: str, default: Any, **limits: Any) -> Any:
    return key(default, at=f"optim_config.{name}", **limits)


@dataclass
class LlamaFactoryV1(Dialect):
    """LLaMA-Factory's v1 engine, which has a loop of its own and no Trainer."""

    lacking: ClassVar[Mapping[str, tuple[Any, ...]]] = {"lr_scheduler_config": ()}
    companions: ClassVar[frozenset[str]] = frozenset({"tuner"})

    learning_rate: float = key(1e-4, ge=0)
    max_grad_norm: float = key(1.0, ge=0)
    name: str = _option("name", "adamw")
    wd: float | None = _option("wd", None, ge=0)
    momentum: float = _option("momentum", 0.95, ge=0, lt=1)
    nesterov: bool = _option("nesterov", True)
    ns_steps: int = _option("ns_steps", 5, ge=1, le=100)
    adamw_betas: tuple[float, float] | None = _option("adamw_betas", None, ge=0, lt=1)
    adamw_eps: float = _option("adamw_eps", 1e-8, ge=0)
    tuner: str | None = key(None, at="peft_config.name")
    max_steps: int | None = key(None, "scheduler.num_training_steps")
    num_train_epochs: float = key(3, "num_epoch", ge=0)
    micro_batch_size: int = key(1, "batch_size_per_gpu", gt=0)
    seed: int = key(42, "seed", ge=0)

    @classmethod
    def claims(cls, source: Source) -> bool:
        keys = source.keys()
        is_marked = "model" in keys and (keys & _V1_PLUGINS or len(keys & _V1_MARKS) > 1)
        has_optimizer = "optim_config" in keys and "name" in source.keys("optim_config")
        return "model_name_or_path" not in keys and bool(is_marked or has_optimizer)

    def optimizer_keys(self) -> Keys:
        is_muon = self.one_of("name", ("adamw", "muon"), "optimizer") == "muon"
        decay, betas = (0.1, (0.9, 0.95)) if is_muon else (0.01, (0.9, 0.999))
        return (self._muon() if is_muon else {"optimizer_type": "adamw"}) | {
            "learning_rate": self.learning_rate,
            "weight_decay": decay if self.wd is None else self.wd,
            "betas": list(self.adamw_betas or betas),
            "eps": self.adamw_eps,
            "max_grad_norm": self.max_grad_norm,
        }

    def _muon(self) -> Keys:
        return muon_with_jordan_coefficients(
            momentum=self.momentum,
            nesterov=self.nesterov,
            ns_steps=self.ns_steps,
            muon_exclude=[".*lora"] if self.tuner == "lora" else [],
        )

    def scheduler_keys(self) -> Keys:
        horizon = max(self.max_steps or 0, 0) or None
        return {"scheduler_type": "constant", "num_training_steps": horizon}
