"""transformers' `TrainingArguments`, and what LLaMA-Factory adds to them."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from optim_factory.config.dialects.base import Dialect, key, muon_with_jordan_coefficients
from optim_factory.config.hyperparams import SECTIONS
from optim_factory.config.values import coerce, field_types, is_none, under, unknown_key
from optim_factory.errors import ConfigError

_RULES = {
    "adamw_torch": "adamw",
    "adamw_torch_fused": "adamw",
    "adamw_torch_npu_fused": "adamw",
    "sgd": "sgd",
    "adagrad": "adagrad",
}
_PLATEAU_KWARGS = "mode", "factor", "patience", "threshold", "threshold_mode", "cooldown", "eps"

# Their name: our keys with their defaults, and our key for each of their `lr_scheduler_kwargs`.
_SCHEDULES: dict[str, tuple[dict[str, Any], dict[str, str]]] = {
    "constant": ({"scheduler_type": "constant"}, {}),
    "constant_with_warmup": ({"scheduler_type": "constant"}, {}),
    "linear": ({"scheduler_type": "linear"}, {}),
    "cosine": ({"scheduler_type": "cosine", "min_lr": 0.0}, {"num_cycles": "num_cycles"}),
    "cosine_with_min_lr": (
        {"scheduler_type": "cosine"},
        {"num_cycles": "num_cycles", "min_lr": "min_lr", "min_lr_rate": "min_lr_ratio"},
    ),
    "cosine_with_restarts": (
        {"scheduler_type": "cosine_with_restarts"},
        {"num_cycles": "num_cycles"},
    ),
    "polynomial": (
        {"scheduler_type": "polynomial", "min_lr": 1e-7},
        {"lr_end": "min_lr", "power": "power"},
    ),
    "inverse_sqrt": ({"scheduler_type": "inverse_sqrt"}, {"timescale": "timescale"}),
    "warmup_stable_decay": (
        {"scheduler_type": "warmup_stable_decay"},
        {
            "num_decay_steps": "num_decay_steps",
            "num_stable_steps": "num_stable_steps",
            "warmup_type": "warmup_shape",
            "decay_type": "decay_shape",
            "min_lr_ratio": "min_lr_ratio",
        },
    ),
    "reduce_lr_on_plateau": (
        {"scheduler_type": "reduce_on_plateau"},
        {name: name for name in (*_PLATEAU_KWARGS, "min_lr")},
    ),
}


@dataclass
class HuggingFace(Dialect):
    lacking: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        "use_galore": (False,),
        "use_apollo": (False,),
        "use_badam": (False,),
        "use_adam_mini": (False,),
        "adafactor": (False,),
        "optim_args": ("",),
        "optim_target_modules": (),
    }
    companions: ClassVar[frozenset[str]] = frozenset(
        {"model_name_or_path", "per_device_eval_batch_size", "bf16", "fp16"}
    )

    optim: str = key("adamw_torch_fused")
    learning_rate: float = key(5e-5, ge=0)
    weight_decay: float = key(0.0, ge=0)
    adam_beta1: float = key(0.9, ge=0, lt=1)
    adam_beta2: float = key(0.999, ge=0, lt=1)
    adam_epsilon: float = key(1e-8, ge=0)
    max_grad_norm: float | None = key(1.0)
    finetuning_type: str | None = key(None)
    use_muon: bool = key(False)
    loraplus_lr_ratio: float | None = key(None, ge=0)
    loraplus_lr_embedding: float = key(1e-6, ge=0)
    lr_scheduler_type: str = key("linear")
    lr_scheduler_kwargs: Any = key(None)
    warmup_steps: float | None = key(None, ge=0)
    warmup_ratio: float | None = key(None, ge=0, le=1)
    max_steps: int = key(-1)
    num_train_epochs: float = key(3.0, ge=0)
    per_device_train_batch_size: int = key(8, gt=0)
    gradient_accumulation_steps: int = key(1, gt=0)
    seed: int = key(42, ge=0)

    def translate(self) -> dict[str, Any]:
        common = {
            "learning_rate": self.learning_rate,
            "weight_decay": self.weight_decay,
            "max_grad_norm": max(self.max_grad_norm or 0.0, 0.0),
        }
        return {
            "num_epoch": max(1, math.ceil(self.num_train_epochs)),
            "batch_size_per_gpu": self.per_device_train_batch_size,
            "gradient_accumulation_steps": self.gradient_accumulation_steps,
            "seed": self.seed,
            "optimizer": self._rule() | common | self._lora_plus(),
            "scheduler": self._schedule(),
        }

    def _rule(self) -> dict[str, Any]:
        name = _RULES[self.one_of("optim", _RULES, "optimizer")]
        adam = {"betas": [self.adam_beta1, self.adam_beta2], "eps": self.adam_epsilon}
        if self.use_muon:
            return muon_with_jordan_coefficients(**adam)
        rule = {"optimizer_type": name, "no_decay_norms_and_biases": True}
        return {**rule, **adam} if name == "adamw" else rule

    def _lora_plus(self) -> dict[str, Any]:
        if (ratio := self.loraplus_lr_ratio) is None:
            return {}
        if self.use_muon:
            problem = "cannot be combined with use_muon"
            raise ConfigError(problem, fix="Remove one.", key="loraplus_lr_ratio", value=ratio)
        fast = {"lr": self.learning_rate * ratio, "include": ["lora_B"], "include_1d": True}
        embedding = {"lr": self.loraplus_lr_embedding, "include": ["lora_embedding_B"]}
        return {
            "lr_groups": [
                {"name": "lora_b", **fast, "fail_on_empty": False},
                {"name": "lora_embedding", **embedding, "fail_on_empty": False},
            ]
        }

    def _schedule(self) -> dict[str, Any]:
        name = self.one_of("lr_scheduler_type", _SCHEDULES, "scheduler")
        with under("lr_scheduler_kwargs"):
            keys = _SCHEDULES[name][0] | self._kwargs(name)
            if name == "cosine_with_min_lr" and len(keys.keys() & {"min_lr", "min_lr_ratio"}) != 1:
                raise ConfigError(f"{name} needs min_lr or min_lr_rate here", fix="Give one.")
            if name == "warmup_stable_decay":
                keys |= self._stable_part(keys)
        keys["num_training_steps"] = self.max_steps if self.max_steps > 0 else None
        if name in ("constant", "reduce_lr_on_plateau"):
            return keys
        warmup = self.warmup_steps or self.warmup_ratio or 0
        if name == "inverse_sqrt" and not warmup:
            keys.setdefault("timescale", 10_000)
        start = keys.get("min_lr_ratio", 0.0) if name == "warmup_stable_decay" else 0.0
        keys["lr_start"] = start * self.learning_rate
        if (self.warmup_steps or 0) >= 1 or not warmup:
            return keys | {"num_warmup_steps": int(warmup)}
        return keys | {"warmup_ratio": warmup}

    def _stable_part(self, given: dict[str, Any]) -> dict[str, Any]:
        """transformers needs the decay's length. LLaMA-Factory holds the rate for a third."""
        has_length = "num_decay_steps" in given
        if "num_stable_steps" not in given:
            return {} if has_length and not self.finetuning_type else {"stable_ratio": 1 / 3}
        if not has_length:
            raise ConfigError("num_stable_steps needs num_decay_steps beside it", fix="Add it.")
        return {}

    def _kwargs(self, name: str) -> dict[str, Any]:
        kwargs = {} if is_none(self.lr_scheduler_kwargs) else self.lr_scheduler_kwargs
        if isinstance(kwargs, str):
            try:
                kwargs = json.loads(kwargs)
            except (ValueError, RecursionError):
                fix = "Write it as a section, or as JSON."
                raise ConfigError("not valid JSON", fix=fix, value=kwargs) from None
        defaults, ours = _SCHEDULES[name]
        hints = field_types(SECTIONS["scheduler"].config_class(defaults["scheduler_type"]))
        keys = {}
        for theirs, value in coerce(kwargs, dict).items():
            if theirs not in ours:
                error = unknown_key(theirs, value, ours)
                error.problem = f"optim-factory has no such argument of {name}"
                error.fix = error.fix if ours else "Remove it."
                raise error
            if not is_none(value):
                with under(theirs):
                    keys[ours[theirs]] = coerce(value, hints[ours[theirs]])
        return keys
