"""MindSpeed-MM's FSDP trainer: the `training:` section of its YAML files."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, ClassVar

from optim_factory.config.optimizer import LRScaleConfig
from optim_factory.config.settings import Settings
from optim_factory.frameworks.base import Dialect, Keys, key, muon_with_jordan_coefficients
from optim_factory.frameworks.source import Source

_LINEAR_FLOOR = 1e-7  # Its linear schedule stops here, whatever `lr_min` says.
_ANYONES = {"optimizer", "scheduler", "weight_decay", "gradient_accumulation_steps", "seed"}


@dataclass
class _WarmupLR(Settings):
    warmup_steps: int = key(25_000, gt=0)


@dataclass
class MindSpeedMM(Dialect):
    sections: ClassVar[tuple[str, ...]] = ("training",)
    lacking: ClassVar[Mapping[str, tuple[Any, ...]]] = {"clip_norm_type": (2.0,)}
    companions: ClassVar[frozenset[str]] = frozenset(
        {"clip_grad_foreach", "init_model_with_meta_device"}
    )

    optimizer: str = key("adamw")
    lr: float = key(5e-5, ge=0)
    weight_decay: float = key(0.0, ge=0)
    adam_beta1: float = key(0.9, ge=0, lt=1)
    adam_beta2: float = key(0.999, ge=0, lt=1)
    adam_eps: float = key(1e-8, ge=0)
    adam_fused: bool = key(True)
    matched_adamw_rms: float = key(0.2, gt=0)
    muon_momentum: float = key(0.95, ge=0, lt=1)
    ns_steps: int = key(5, ge=1, le=100)
    clip_grad: float = key(1.0, ge=0)
    no_decay_modules: list[str] | None = key(None)
    no_decay_params: list[str] | None = key(None)
    lr_scaling_plan: list[LRScaleConfig] | None = key(None)
    lr_decay_style: str = key("constant")
    lr_warmup_ratio: float = key(0.0, ge=0, le=1)
    lr_decay_ratio: float = key(1.0, ge=0, le=1e6)
    lr_min: float = key(0.0, ge=0)
    lr_start: float = key(0.0, ge=0)
    train_iters: int = key(10_000, gt=0)
    scheduler: str | None = key(None)
    scheduler_conf: _WarmupLR | None = key(None)
    micro_batch_size: int = key(1, "batch_size_per_gpu", gt=0)
    gradient_accumulation_steps: int | None = key(None, "gradient_accumulation_steps", gt=0)
    train_epochs: int | None = key(None, "num_epoch", gt=0)
    seed: int = key(42, "seed", ge=0)

    @classmethod
    def claims(cls, source: Source) -> bool:
        if not cls.heading(source):
            return {"adam_fused", "lr_warmup_ratio"} <= source.keys()
        known = {*cls.plain_keys(), *cls.lacking, *cls.companions}
        return bool(source.keys("training") & (known - _ANYONES))

    def optimizer_keys(self) -> Keys:
        return self._rule() | self._common()

    def scheduler_keys(self) -> Keys:
        self.not_above("lr_start", "lr")
        self.not_above("lr_min", "lr")
        is_funasr = self.scheduler and self.one_of("scheduler", ("warmuplr",), "scheduler")
        schedule = self._funasr_schedule() if is_funasr else self._schedule()
        return schedule | {"num_training_steps": self.train_iters}

    def shares_of_default_horizon(self) -> dict[str, float]:
        shares = {"num_training_steps": 1.0, "decay_end_step": self.lr_decay_ratio}
        return {} if "train_iters" in self.paths else shares

    def _rule(self) -> Keys:
        if self.one_of("optimizer", ("adamw", "muon"), "optimizer") == "adamw":
            return {"optimizer_type": "adamw", "fused": self.adam_fused}
        return muon_with_jordan_coefficients(
            momentum=self.muon_momentum,
            ns_steps=self.ns_steps,
            matched_adamw_rms=self.matched_adamw_rms,
        )

    def _common(self) -> Keys:
        scales = [asdict(rule) | {"fail_on_empty": False} for rule in self.lr_scaling_plan or ()]
        return {
            "learning_rate": self.lr,
            "weight_decay": self.weight_decay,
            "betas": [self.adam_beta1, self.adam_beta2],
            "eps": self.adam_eps,
            "max_grad_norm": self.clip_grad,
            "no_decay_modules": self.no_decay_modules or [],
            "no_decay_params": self.no_decay_params or [],
            "no_decay_fail_on_empty": False,
            "lr_scaling_plan": scales or None,
        }

    def _schedule(self) -> Keys:
        decay_end = int(self.train_iters * self.lr_decay_ratio)
        styles: dict[str, Keys] = {
            "constant": {},
            "linear": {"min_lr": min(_LINEAR_FLOOR, self.lr), "clip_at_min_lr": True},
            "cosine": {
                "min_lr": self.lr_min,
                "decay_end_step": None if decay_end == self.train_iters else decay_end,
            },
        }
        style = self.one_of("lr_decay_style", styles, "scheduler")
        return styles[style] | {
            "scheduler_type": style,
            "warmup_ratio": self.lr_warmup_ratio,
            "warmup_rounding": "down",
            "lr_start": self.lr_start,
        }

    def _funasr_schedule(self) -> Keys:
        """min(k/W, √(W/k)) with k = t+1, which the FunASR trainer runs instead."""
        steps = (self.scheduler_conf or _WarmupLR()).warmup_steps
        return {"scheduler_type": "inverse_sqrt", "num_warmup_steps": steps - 1, "timescale": steps}
