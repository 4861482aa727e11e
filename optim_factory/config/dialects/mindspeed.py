"""MindSpeed's and Megatron's command-line flags, under their argparse names."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from optim_factory.config.dialects.base import Dialect, key
from optim_factory.config.values import under
from optim_factory.errors import ConfigError

_ADAM_TYPES = {"fused_adamw": "adamw", "fused_torch_adamw": "adamw", "fused_ema_adamw": "ema_adamw"}
_SCHEDULE_TYPES = {
    "constant": "constant",
    "linear": "linear",
    "cosine": "cosine",
    "inverse-square-root": "inverse_sqrt",
    "WSD": "warmup_stable_decay",
}


@dataclass
class MindSpeed(Dialect):
    lacking: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        "train_samples": (),
        "lr_decay_samples": (),
        "lr_warmup_samples": (0,),
        "lr_wsd_decay_samples": (),
        "rampup_batch_size": (),
        "decoupled_lr": (),
        "decoupled_min_lr": (),
        "head_lr_mult": (1.0,),
        "weight_decay_incr_style": ("constant",),
        "decoupled_weight_decay": (True,),
        "apply_wd_to_qk_layernorm": (False,),
        "no_weight_decay_cond_type": (),
        "use_precision_aware_optimizer": (False,),
        "qk_clip": (False,),
    }
    companions: ClassVar[frozenset[str]] = frozenset({"tensor_model_parallel_size"})

    optimizer: str = key("adam")
    optimizer_selection: str = key("fused_adamw")
    lr: float | None = key(None, ge=0)
    weight_decay: float = key(0.01, ge=0)
    clip_grad: float = key(1.0, ge=0)
    adam_beta1: float = key(0.9, ge=0, lt=1)
    adam_beta2: float = key(0.999, ge=0, lt=1)
    adam_eps: float = key(1e-8, ge=0)
    sgd_momentum: float = key(0.9, ge=0)
    ema_decay: float = key(0.9999, ge=0, le=1)
    reuse_fp32_param: bool = key(False)
    bf16: bool = key(False)
    fp16: bool = key(False)
    lr_decay_style: str = key("linear")
    min_lr: float = key(0.0, ge=0)
    train_iters: int | None = key(None, ge=0)
    lr_decay_iters: int | None = key(None, gt=0)
    lr_warmup_iters: int = key(0, ge=0)
    lr_warmup_fraction: float | None = key(None, ge=0, le=1)
    lr_warmup_init: float = key(0.0, ge=0)
    lr_wsd_decay_iters: int | None = key(None, ge=0)
    lr_wsd_decay_style: str = key(
        "exponential", choices=("exponential", "linear", "cosine", "minus_sqrt")
    )
    micro_batch_size: int | None = key(None, gt=0)
    global_batch_size: int | None = key(None, gt=0)
    seed: int = key(1234, ge=0)

    def translate(self) -> dict[str, Any]:
        if self.reuse_fp32_param and self.fp16:
            fix = "Use --bf16, or remove it."
            raise ConfigError("is for bf16 only", fix=fix, key="reuse_fp32_param", value=True)
        # Megatron updates 16-bit weights through fp32 masters; the flag only saves their memory.
        has_masters = self.reuse_fp32_param or self.bf16 or self.fp16
        optimizer = self._rule() | {
            "weight_decay": self.weight_decay,
            "no_decay_1d": True,
            "max_grad_norm": self.clip_grad,
            "precision": "master" if has_masters else "native",
        }
        if self.lr is not None:
            self.not_above("min_lr", "lr")
            self.not_above("lr_warmup_init", "lr")
            optimizer["learning_rate"] = self.lr
        horizon = {"num_training_steps": self.train_iters, "lr_start": self.lr_warmup_init}
        return {
            "batch_size_per_gpu": self.micro_batch_size or 1,
            "seed": self.seed,
            "optimizer": optimizer,
            "scheduler": self._decay() | self._warmup() | horizon,
        }

    def _rule(self) -> dict[str, Any]:
        if self.one_of("optimizer", ("adam", "sgd"), "optimizer") == "sgd":
            return {"optimizer_type": "sgd", "momentum": self.sgd_momentum}
        name = _ADAM_TYPES[self.one_of("optimizer_selection", _ADAM_TYPES, "optimizer")]
        betas = [self.adam_beta1, self.adam_beta2]
        average = {"ema_decay": self.ema_decay} if name == "ema_adamw" else {}
        return {"optimizer_type": name, "betas": betas, "eps": self.adam_eps, **average}

    def _decay(self) -> dict[str, Any]:
        name = _SCHEDULE_TYPES[self.one_of("lr_decay_style", _SCHEDULE_TYPES, "scheduler")]
        keys: dict[str, Any] = {"scheduler_type": name}
        if name != "constant":
            keys |= {"min_lr": self.min_lr, "decay_end_step": self.lr_decay_iters}
        has_warmup = self.lr_warmup_iters or self.lr_warmup_fraction
        if name == "inverse_sqrt" and not has_warmup and self.global_batch_size != 1:
            raise ConfigError(
                "without a warm-up Megatron decays by samples, which optim-factory does not count",
                fix="Add --lr-warmup-iters.",
                key="lr_decay_style",
                value=self.lr_decay_style,
            )
        if name == "warmup_stable_decay":
            if self.lr_wsd_decay_iters is None:
                raise ConfigError("is required by WSD", fix="Add it.", key="lr_wsd_decay_iters")
            shape = self.lr_wsd_decay_style.replace("minus_sqrt", "1-sqrt")
            keys |= {"num_decay_steps": self.lr_wsd_decay_iters, "decay_shape": shape}
        return keys

    def _warmup(self) -> dict[str, Any]:
        """The fraction is a share of the decay, and is not rounded to whole updates."""
        ratio = self.lr_warmup_fraction
        if ratio is None:
            return {"num_warmup_steps": self.lr_warmup_iters}
        with under("lr_warmup_fraction"):
            if self.lr_warmup_iters:
                fix = "Remove one."
                raise ConfigError("cannot be combined with lr_warmup_iters", fix=fix, value=ratio)
            if self.lr_decay_iters is not None:
                if (steps := ratio * self.lr_decay_iters).is_integer():
                    return {"num_warmup_steps": int(steps)}
                if not self.train_iters:
                    raise ConfigError("needs the horizon", fix="Add --train-iters.", value=ratio)
                ratio = steps / self.train_iters
        return {"warmup_ratio": ratio, "warmup_rounding": "exact"}
