"""transformers' `TrainingArguments`, which several frameworks build on."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from optim_factory.config.hyperparams import SECTIONS
from optim_factory.config.values import coerce, field_types, is_none, under, unknown_key
from optim_factory.errors import ConfigError
from optim_factory.frameworks.base import Dialect, Keys, key

_RULES = {
    name: ours
    for ours, names in {
        "adamw": "adamw_torch adamw_torch_fused adamw_torch_npu_fused adamw_torch_xla "
        "adamw_apex_fused paged_adamw_32bit adamw_8bit adamw_bnb_8bit adamw_torch_8bit "
        "paged_adamw_8bit",
        "lion": "lion_32bit paged_lion_32bit lion_8bit paged_lion_8bit",
        "torch.optim.RMSprop": "rmsprop rmsprop_bnb rmsprop_bnb_32bit rmsprop_bnb_8bit",
        "adafactor": "adafactor",
        "sgd": "sgd",
        "adagrad": "adagrad",
    }.items()
    for name in names.split()
}
_COSINE_KWARGS = {"num_cycles": "num_cycles", "min_lr": "min_lr", "min_lr_rate": "min_lr_ratio"}
_PLATEAU_KWARGS = "mode", "factor", "patience", "threshold", "threshold_mode", "cooldown", "eps"

# For each `lr_scheduler_type`: our keys with its defaults, and our names for its kwargs.
_SCHEDULES: dict[str, tuple[Keys, dict[str, str]]] = {
    "constant": ({"scheduler_type": "constant"}, {}),
    "constant_with_warmup": ({"scheduler_type": "constant"}, {}),
    "linear": ({"scheduler_type": "linear"}, {}),
    "cosine": ({"scheduler_type": "cosine", "min_lr": 0.0}, {"num_cycles": "num_cycles"}),
    "cosine_with_min_lr": ({"scheduler_type": "cosine"}, _COSINE_KWARGS),
    "cosine_warmup_with_min_lr": (
        {"scheduler_type": "cosine_from_one"},
        _COSINE_KWARGS | {"warmup_lr_rate": "lr_start"},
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
class Trainer(Dialect):
    lacking: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        "optim_args": ("",),
        "optim_target_modules": (),
    }

    optim: str = key("adamw_torch_fused")
    adafactor: bool | None = key(None)
    learning_rate: float = key(5e-5, ge=0)
    weight_decay: float = key(0.0, ge=0)
    adam_beta1: float = key(0.9, ge=0, lt=1)
    adam_beta2: float = key(0.999, ge=0, lt=1)
    adam_epsilon: float = key(1e-8, ge=0)
    max_grad_norm: float | None = key(1.0)
    lr_scheduler_type: str = key("linear")
    lr_scheduler_kwargs: Any = key(None)
    warmup_steps: float | None = key(None, ge=0)
    warmup_ratio: float | None = key(None, ge=0, le=1)
    max_steps: int = key(-1, "scheduler.num_training_steps")
    num_train_epochs: float = key(3.0, "num_epoch", ge=0)
    per_device_train_batch_size: int = key(8, "batch_size_per_gpu", gt=0)
    gradient_accumulation_steps: int | None = key(1, "gradient_accumulation_steps", gt=0)
    seed: int = key(42, "seed", ge=0)

    def optimizer_keys(self) -> Keys:
        return self.rule() | {
            "learning_rate": self.learning_rate,
            "weight_decay": self.weight_decay,
            "max_grad_norm": max(self.max_grad_norm or 0.0, 0.0),
        }

    def adam_keys(self) -> Keys:
        return {"betas": [self.adam_beta1, self.adam_beta2], "eps": self.adam_epsilon}

    def rule(self) -> Keys:
        theirs = "adafactor" if self.adafactor else self.one_of("optim", _RULES, "optimizer")
        own: dict[str, Keys] = {
            "adamw": self.adam_keys(),
            "lion": {"betas": self.adam_keys()["betas"]},
            "adafactor": {"scale_parameter": False, "relative_step": False, "eps": [1e-30, 1e-3]},
        }
        name = _RULES[theirs]
        state = {"state_dtype": "int8"} if theirs.endswith("8bit") and name in own else {}
        common = {"optimizer_type": name, "no_decay_norms_and_biases": True}
        return common | own.get(name, {}) | state

    def scheduler_keys(self) -> Keys:
        name = self.one_of("lr_scheduler_type", _SCHEDULES, "scheduler")
        with under("lr_scheduler_kwargs"):
            keys = _SCHEDULES[name][0] | self._kwargs(name)
            if name.endswith("with_min_lr") and len(keys.keys() & {"min_lr", "min_lr_ratio"}) != 1:
                raise ConfigError(f"{name} needs min_lr or min_lr_rate here", fix="Give one.")
            if name == "warmup_stable_decay":
                keys |= self.stable_part(keys)
        keys["num_training_steps"] = self.total_steps()
        if name in ("constant", "reduce_lr_on_plateau"):
            return keys
        if name == "inverse_sqrt" and not (self.warmup_steps or self.warmup_ratio):
            keys.setdefault("timescale", 10_000)
        if name != "cosine_warmup_with_min_lr":
            keys["lr_start"] = keys.get("min_lr_ratio", 0.0) * (name == "warmup_stable_decay")
        if "lr_start" in keys:  # So far it is a fraction of the learning rate.
            keys["lr_start"] *= self.learning_rate
        return keys | self.warmup()

    def total_steps(self) -> int | None:
        return self.max_steps if self.max_steps > 0 else None

    def warmup(self) -> Keys:
        warmup = self.warmup_steps or self.warmup_ratio or 0
        if (self.warmup_steps or 0) >= 1 or not warmup:
            return {"num_warmup_steps": int(warmup)}
        return {"warmup_ratio": warmup}

    def stable_part(self, given: Keys) -> Keys:
        """Without `num_decay_steps`, a third of the updates are stable, as in LLaMA-Factory."""
        if "num_decay_steps" in given:
            return {}
        if "num_stable_steps" in given:
            raise ConfigError("num_stable_steps needs num_decay_steps beside it", fix="Add it.")
        return {"stable_ratio": 1 / 3}

    def _kwargs(self, name: str) -> Keys:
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
                entry = self.source.entry((*self.path_of("lr_scheduler_kwargs"), theirs), value)
                self.source.theirs[f"scheduler.{ours[theirs]}"] = entry
        return keys
