"""MindSpeed-MM's FSDP trainer: the `training:` section of its YAML files."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, ClassVar

from optim_factory.config.dialects.base import Dialect, key, muon_with_jordan_coefficients
from optim_factory.config.optimizer import LRScaleConfig
from optim_factory.config.provenance import warn
from optim_factory.config.settings import Settings

_LINEAR_FLOOR = 1e-7  # Its linear schedule stops here, whatever `lr_min` says.


@dataclass
class _WarmupLR(Settings):
    warmup_steps: int = key(25_000, gt=0)


@dataclass
class MindSpeedMM(Dialect):
    section: ClassVar[str] = "training"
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
    ns_steps: int = key(5, ge=1)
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
    micro_batch_size: int = key(1, gt=0)
    gradient_accumulation_steps: int | None = key(None, gt=0)
    train_epochs: int | None = key(None, gt=0)
    seed: int = key(42, ge=0)

    def translate(self) -> dict[str, Any]:
        self.not_above("lr_start", "lr")
        self.not_above("lr_min", "lr")
        schedule = self._funasr_schedule() if self.scheduler else self._schedule()
        return {
            "num_epoch": self.train_epochs or 1,
            "batch_size_per_gpu": self.micro_batch_size,
            "gradient_accumulation_steps": self.gradient_accumulation_steps or 1,
            "seed": self.seed,
            "optimizer": self._rule() | self._common(),
            "scheduler": schedule | {"num_training_steps": self.train_iters},
        }

    def _rule(self) -> dict[str, Any]:
        if self.one_of("optimizer", ("adamw", "muon"), "optimizer") == "adamw":
            return {"optimizer_type": "adamw", "fused": self.adam_fused}
        return muon_with_jordan_coefficients(
            momentum=self.muon_momentum,
            ns_steps=self.ns_steps,
            matched_adamw_rms=self.matched_adamw_rms,
        )

    def _common(self) -> dict[str, Any]:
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

    def _schedule(self) -> dict[str, Any]:
        decay_end = int(self.train_iters * self.lr_decay_ratio)
        styles: dict[str, dict[str, Any]] = {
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

    def _funasr_schedule(self) -> dict[str, Any]:
        """min(k/W, √(W/k)) with k = t+1, which the FunASR trainer runs instead."""
        self.one_of("scheduler", ("warmuplr",), "scheduler")
        warn(
            "training.scheduler = 'warmuplr' sets the schedule, as in MindSpeed-MM's FunASR "
            "trainer. Set it to null to follow lr_decay_style instead."
        )
        steps = (self.scheduler_conf or _WarmupLR()).warmup_steps
        return {"scheduler_type": "inverse_sqrt", "num_warmup_steps": steps - 1, "timescale": steps}
