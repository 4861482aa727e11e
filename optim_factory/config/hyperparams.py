"""The whole config."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from optim_factory.config.optimizer import OptimizerConfig
from optim_factory.config.scheduler import SchedulerConfig
from optim_factory.config.sections import SCHEDULER_SECTION, Section
from optim_factory.config.settings import Settings, setting
from optim_factory.registry import OPTIMIZERS

SECTIONS = {
    "optimizer": Section(OPTIMIZERS, OptimizerConfig),
    "scheduler": SCHEDULER_SECTION,
}


@dataclass
class TrainHyperParams(Settings):
    """An optimizer, its schedule, and the numbers that a training loop reads beside them."""

    num_epoch: int = setting(1, "The number of epochs: passes over the training data.", ge=1)
    batch_size_per_gpu: int = setting(1, "The samples in one forward pass on one device.", ge=1)
    gradient_accumulation_steps: int = setting(
        1, "The number of backward passes whose gradients add up to one update.", ge=1
    )
    seed: int = setting(42, "The random seed of the run.", ge=0)
    optimizer: OptimizerConfig = field(
        default_factory=lambda: SECTIONS["optimizer"].build({}),
        metadata={"doc": "The optimizer and its parameter groups."},
    )
    scheduler: SchedulerConfig = field(
        default_factory=lambda: SECTIONS["scheduler"].build({}),
        metadata={"doc": "The learning-rate schedule."},
    )

    def __post_init__(self) -> None:
        for kind in SECTIONS:
            if isinstance(data := getattr(self, kind), Mapping):
                setattr(self, kind, SECTIONS[kind].build(data))
        super().__post_init__()
