"""The whole config."""

from __future__ import annotations

from dataclasses import dataclass, field

from optim_factory.config.optimizer import AdamWConfig, OptimizerConfig
from optim_factory.config.scheduler import CosineSchedulerConfig, SchedulerConfig
from optim_factory.config.settings import Settings, setting


@dataclass
class TrainHyperParams(Settings):
    """An optimizer, its schedule, and the numbers that a training loop reads beside them."""

    num_epoch: int = setting(1, "Passes over the data.", ge=1)
    batch_size_per_gpu: int = setting(1, "Samples per device and forward pass.", ge=1)
    gradient_accumulation_steps: int = setting(1, "Forward passes per update.", ge=1)
    seed: int = setting(42, "The run's seed.", ge=0)
    optimizer: OptimizerConfig = field(
        default_factory=AdamWConfig, metadata={"doc": "The update rule and its groups."}
    )
    scheduler: SchedulerConfig = field(
        default_factory=CosineSchedulerConfig, metadata={"doc": "The learning-rate schedule."}
    )
