"""transformers' `TrainingArguments`, which several frameworks build on."""

from __future__ import annotations

import json
from typing import Any

from optim_factory.config.hyperparams import SECTIONS
from optim_factory.config.values import coerce, field_types, is_none, under, unknown_key
from optim_factory.errors import ConfigError
from optim_factory.frameworks.base import Dialect, Keys, adamw, key, positive, refused, shared_keys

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
# For each `lr_scheduler_type`, the `lr_scheduler_kwargs` that it takes.
_SCHEDULES = {
    "constant": "",
    "constant_with_warmup": "",
    "linear": "",
    "cosine": "num_cycles",
    "cosine_with_min_lr": "num_cycles min_lr min_lr_rate",
    "cosine_warmup_with_min_lr": "num_cycles min_lr min_lr_rate warmup_lr_rate",
    "cosine_with_restarts": "num_cycles",
    "polynomial": "lr_end power",
    "inverse_sqrt": "timescale",
    "warmup_stable_decay": "num_decay_steps num_stable_steps warmup_type decay_type min_lr_ratio",
    "reduce_lr_on_plateau": "mode factor patience threshold threshold_mode cooldown eps min_lr",
}
# The schedules and the arguments that we call otherwise.
_OUR_NAMES = {
    "constant_with_warmup": "constant",
    "cosine_with_min_lr": "cosine",
    "cosine_warmup_with_min_lr": "cosine_from_one",
    "reduce_lr_on_plateau": "reduce_on_plateau",
    "min_lr_rate": "min_lr_ratio",
    "warmup_lr_rate": "lr_start",
    "lr_end": "min_lr",
    "warmup_type": "warmup_shape",
    "decay_type": "decay_shape",
}
_DEFAULT_MIN_LR = {"cosine": 0.0, "polynomial": 1e-7}


class Trainer(Dialect):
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
    optim_args: Any = refused("")
    optim_target_modules: Any = refused()

    @property
    def betas(self) -> list[float]:
        return [self.adam_beta1, self.adam_beta2]

    def optimizer_keys(self) -> Keys:
        limit = max(self.max_grad_norm or 0.0, 0.0)
        return self.rule() | shared_keys(self.learning_rate, self.weight_decay, limit)

    def rule(self) -> Keys:
        theirs = "adafactor" if self.adafactor else self.one_of("optim", _RULES)
        own: dict[str, Keys] = {
            "adamw": adamw(self.betas, self.adam_epsilon),
            "lion": {"betas": self.betas},
            "adafactor": {"scale_parameter": False, "relative_step": False, "eps": [1e-30, 1e-3]},
        }
        name = _RULES[theirs]
        state: Keys = {"state_dtype": "int8"} if theirs.endswith("8bit") and name in own else {}
        state |= {"offload_state": True} if theirs.startswith("paged_") else {}
        common = {"optimizer_type": name, "no_decay_norms_and_biases": True}
        return common | own.get(name, {}) | state

    def scheduler_keys(self) -> Keys:
        name = self.one_of("lr_scheduler_type", _SCHEDULES, "scheduler")
        kwargs = self.from_json("lr_scheduler_kwargs", "Write it as a section, or as JSON.")
        with under("lr_scheduler_kwargs"):
            keys = self._schedule(name, {} if is_none(kwargs) else coerce(kwargs, dict))
        keys["num_training_steps"] = positive(self.max_steps)
        if name in ("constant", "reduce_lr_on_plateau"):
            return keys
        if name == "inverse_sqrt" and not (self.warmup_steps or self.warmup_ratio):
            keys.setdefault("timescale", 10_000)
        if name != "cosine_warmup_with_min_lr":
            keys["lr_start"] = keys.get("min_lr_ratio", 0.0) * (name == "warmup_stable_decay")
        if "lr_start" in keys:  # So far it is a fraction of the learning rate.
            keys["lr_start"] *= self.learning_rate
        return keys | self.warmup()

    def warmup(self) -> Keys:
        warmup = self.warmup_steps or self.warmup_ratio or 0
        if (self.warmup_steps or 0) >= 1 or not warmup:
            return {"num_warmup_steps": int(warmup)}
        return {"warmup_ratio": warmup}

    def is_llamafactory(self) -> bool:
        """LLaMA-Factory has its own default for the stable part of `warmup_stable_decay`."""
        return False

    def from_json(self, name: str, fix: str) -> Any:
        """A setting that is a section, which a command line gives as JSON."""
        value = getattr(self, name)
        try:
            return json.loads(value) if isinstance(value, str) and not is_none(value) else value
        except (ValueError, RecursionError):
            raise self.refusal(name, "not valid JSON", fix) from None

    def _schedule(self, name: str, kwargs: Keys) -> Keys:
        """Our keys for the schedule `name` with these `lr_scheduler_kwargs`."""
        keys: Keys = {"scheduler_type": _OUR_NAMES.get(name, name)}
        if name in _DEFAULT_MIN_LR:
            keys["min_lr"] = _DEFAULT_MIN_LR[name]
        hints = field_types(SECTIONS["scheduler"].config_class(keys["scheduler_type"]))
        for theirs, value in kwargs.items():
            if theirs not in (known := _SCHEDULES[name].split()):
                fix = unknown_key(theirs, value, known).fix if known else "Remove it."
                problem = f"optim-factory has no such argument of {name}"
                raise ConfigError(problem, fix=fix, key=theirs, value=value)
            if not is_none(value):
                ours, path = _OUR_NAMES.get(theirs, theirs), self.path_of("lr_scheduler_kwargs")
                with under(theirs):
                    keys[ours] = coerce(value, hints[ours])
                self.source.theirs[f"scheduler.{ours}"] = self.source.entry((*path, theirs), value)
        if name.endswith("with_min_lr") and len(keys.keys() & {"min_lr", "min_lr_ratio"}) != 1:
            raise ConfigError(f"{name} needs min_lr or min_lr_rate here", fix="Give one.")
        if name == "warmup_stable_decay" and "num_stable_steps" not in keys:
            if self.is_llamafactory() or "num_decay_steps" not in keys:
                keys["stable_ratio"] = 1 / 3  # LLaMA-Factory's default.
        elif name == "warmup_stable_decay" and "num_decay_steps" not in keys:
            raise ConfigError("num_stable_steps needs num_decay_steps beside it", fix="Add it.")
        return keys
