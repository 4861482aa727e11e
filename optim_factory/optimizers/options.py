"""The settings that hold for a whole optimizer rather than for a group."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypedDict

from optim_factory.config import OptimizerConfig


class OptionKeys(TypedDict, total=False):
    """Keyword arguments of every built-in optimizer; they mean what the config keys mean."""

    max_grad_norm: float
    skip_nonfinite: bool
    precision: str
    resume_settings: str
    seed: int


@dataclass(frozen=True)
class Options:
    max_grad_norm: float = 0.0
    skip_nonfinite: bool = True
    precision: str = "native"
    resume_settings: str = "checkpoint"
    seed: int = 42

    def __post_init__(self) -> None:
        OptimizerConfig(  # Raises on a bad value.
            max_grad_norm=self.max_grad_norm,
            skip_nonfinite=self.skip_nonfinite,
            precision=self.precision,
            resume_settings=self.resume_settings,
        )

    def effective(self) -> dict[str, object]:
        """Those that the result depends on. A seed for each rank is common, and else harmless."""
        keys = ["max_grad_norm", "skip_nonfinite", "precision"]
        keys += ["seed"] if self.precision == "stochastic" else []
        return {key: getattr(self, key) for key in keys}

    @classmethod
    def of(cls, config: OptimizerConfig, seed: int) -> Options:
        limit = config.max_grad_norm if config.enable_grad_clip else 0.0
        return cls(limit, config.skip_nonfinite, config.precision, config.resume_settings, seed)
