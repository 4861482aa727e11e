"""The settings that hold for a whole optimizer rather than for a group."""

from __future__ import annotations

import dataclasses
from typing import Any, TypedDict

import torch

from optim_factory.config import OptimizerConfig
from optim_factory.config.optimizer import SkipSpikesConfig, WeightAverageConfig
from optim_factory.errors import ConfigError

_AUTO = {torch.bfloat16: "stochastic", torch.float16: "master"}
"""Stochastic rounding takes no memory, but float16 has too little range for the moments."""
_UNSAVED = (
    "resume_settings",
    "resume_partial",
    "track_stats",
    "unique_group_names",
    "max_consecutive_skips",
    "step_in_backward",
    "offload_state",
    "compile",
)
"""These do not define the run's result, so after a load they always follow the config."""


class OptionKeys(TypedDict, total=False):
    """Keyword arguments of `AdamW` and `Muon`. They mean what the config keys mean."""

    max_grad_norm: float
    skip_nonfinite: bool
    precision: str
    resume_settings: str
    seed: int
    cautious_weight_decay: bool
    state_dtype: str
    clip_scope: str
    skip_spikes: Any
    max_consecutive_skips: int | None
    weight_average: Any
    track_stats: bool | int
    unique_group_names: bool
    resume_partial: bool
    step_in_backward: bool
    offload_state: bool
    compile: bool


@dataclasses.dataclass(frozen=True)
class Options:
    """A checkpoint that lacks one of these gets its default, which must keep the old result."""

    max_grad_norm: float = 0.0
    skip_nonfinite: bool = True
    precision: str = "auto"
    resume_settings: str = "checkpoint"
    seed: int = 42
    cautious_weight_decay: bool = False
    state_dtype: str = "auto"
    clip_scope: str = "auto"
    skip_spikes: SkipSpikesConfig | None = None
    max_consecutive_skips: int | None = 50
    weight_average: WeightAverageConfig | None = None
    track_stats: bool | int = False
    unique_group_names: bool = False
    resume_partial: bool = False
    step_in_backward: bool = False
    offload_state: bool = False
    compile: bool = False

    def __post_init__(self) -> None:
        keys = {key: value for key, value in vars(self).items() if key != "seed"}
        checked = OptimizerConfig(**keys)
        vars(self).update({key: getattr(checked, key) for key in keys})
        if self.clip_scope == "auto":
            vars(self)["clip_scope"] = "parameter" if self.step_in_backward else "global"

    @property
    def clips(self) -> bool:
        """Whether the update depends on the norm of the gradients."""
        return self.max_grad_norm > 0

    @property
    def needs_norm(self) -> bool:
        return self.clips or self.skip_nonfinite or bool(self.skip_spikes)

    def saved(self) -> dict[str, object]:
        return {key: v for key, v in dataclasses.asdict(self).items() if key not in _UNSAVED}

    def precision_of(self, dtype: torch.dtype) -> str:
        """How a weight of this dtype is updated."""
        if dtype not in _AUTO:
            return "native"
        return _AUTO[dtype] if self.precision == "auto" else self.precision

    def measures(self, update: int) -> bool:
        """Whether `stats()` wants this 0-based update."""
        return bool(self.track_stats) and (update + 1) % self.track_stats == 0

    def effective(self) -> dict[str, object]:
        """The options that the result depends on. Ranks may differ in a seed that nothing reads."""
        values = self.saved()
        if self.precision_of(torch.bfloat16) != "stochastic":
            del values["seed"]
        return values

    @classmethod
    def of(cls, config: OptimizerConfig, seed: int) -> Options:
        limit = config.max_grad_norm if config.enable_grad_clip else 0.0
        # Programs often give each rank its own seed, and by default replicas must round alike.
        seed = cls.seed if config.precision == "auto" else seed
        keys = {field.name for field in dataclasses.fields(cls)} - {"max_grad_norm", "seed"}
        return cls(limit, seed=seed, **{key: getattr(config, key) for key in keys})


def check_clip_scope(options: Options, has_halves: bool) -> None:
    if options.clip_scope == "algorithm" and not has_halves:
        raise ConfigError(
            "all parameters have one algorithm, so there is nothing to clip apart",
            fix="Remove it, or use a matrix rule such as muon.",
            key="optimizer.clip_scope",
            value=options.clip_scope,
        )
