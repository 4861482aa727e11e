"""The settings that hold for a whole optimizer rather than for a group."""

from __future__ import annotations

import dataclasses
from typing import TypedDict

from optim_factory.config import OptimizerConfig


class OptionKeys(TypedDict, total=False):
    """Keyword arguments of `AdamW` and `Muon`. They mean what the config keys mean."""

    max_grad_norm: float
    skip_nonfinite: bool
    precision: str
    resume_settings: str
    seed: int
    cautious_weight_decay: bool


@dataclasses.dataclass(frozen=True)
class Options:
    """A checkpoint that lacks one of these gets its default, which must keep the old result."""

    max_grad_norm: float = 0.0
    skip_nonfinite: bool = True
    precision: str = "native"
    resume_settings: str = "checkpoint"
    seed: int = 42
    cautious_weight_decay: bool = False

    def __post_init__(self) -> None:
        keys = {key: value for key, value in vars(self).items() if key != "seed"}
        checked = OptimizerConfig(**keys)
        vars(self).update({key: getattr(checked, key) for key in keys})

    def saved(self) -> dict[str, object]:
        values = dataclasses.asdict(self)
        del values["resume_settings"]
        return values

    def effective(self) -> dict[str, object]:
        """Those that the result depends on. Ranks may differ in a seed that nothing reads."""
        values = self.saved()
        if self.precision != "stochastic":
            del values["seed"]
        return values

    @classmethod
    def of(cls, config: OptimizerConfig, seed: int) -> Options:
        limit = config.max_grad_norm if config.enable_grad_clip else 0.0
        shared = config.skip_nonfinite, config.precision, config.resume_settings
        return cls(limit, *shared, seed, config._shared_key("cautious_weight_decay"))
