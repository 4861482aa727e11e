"""LLaMA-Factory's arguments, which include transformers' `TrainingArguments`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from optim_factory.frameworks.base import Keys, key, muon_with_jordan_coefficients
from optim_factory.frameworks.deepspeed import TrainerWithDeepSpeed
from optim_factory.frameworks.source import Source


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


def lora_plus(rate: float, embedding_rate: float, embedding: str) -> list[Keys]:
    """The groups of LoRA+. `embedding` is a part of the names that take the second rate."""
    groups: list[Keys] = [
        {"name": "lora_b", "lr": rate, "include": ["lora_B"], "include_1d": True},
        {"name": "lora_embedding", "lr": embedding_rate, "include": [embedding]},
    ]
    return [group | {"fail_on_empty": False} for group in groups]
