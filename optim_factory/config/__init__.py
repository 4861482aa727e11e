"""Config classes, and loading them from files, objects and other frameworks' settings."""

from optim_factory.config.hyperparams import TrainHyperParams
from optim_factory.config.loading import load_config, load_for_optimizer, load_for_scheduler
from optim_factory.config.muon import DMuonConfig, MuonConfig, MuonKeys, SplitConfig
from optim_factory.config.optimizer import (
    AdamWConfig,
    LRGroupConfig,
    LRScaleConfig,
    OptimizerConfig,
)
from optim_factory.config.provenance import blame
from optim_factory.config.saving import save_config, to_yaml
from optim_factory.config.scheduler import (
    ConstantSchedulerConfig,
    CosineRestartsSchedulerConfig,
    CosineSchedulerConfig,
    CyclicCosineSchedulerConfig,
    InverseSqrtSchedulerConfig,
    LinearSchedulerConfig,
    PlateauSchedulerConfig,
    PolynomialSchedulerConfig,
    SchedulerConfig,
    StepSchedulerConfig,
    WarmupStableDecaySchedulerConfig,
)
from optim_factory.config.settings import setting

__all__ = [
    "AdamWConfig",
    "ConstantSchedulerConfig",
    "CosineRestartsSchedulerConfig",
    "CosineSchedulerConfig",
    "CyclicCosineSchedulerConfig",
    "DMuonConfig",
    "InverseSqrtSchedulerConfig",
    "LRGroupConfig",
    "LRScaleConfig",
    "LinearSchedulerConfig",
    "MuonConfig",
    "MuonKeys",
    "OptimizerConfig",
    "PlateauSchedulerConfig",
    "PolynomialSchedulerConfig",
    "SchedulerConfig",
    "SplitConfig",
    "StepSchedulerConfig",
    "TrainHyperParams",
    "WarmupStableDecaySchedulerConfig",
    "blame",
    "load_config",
    "load_for_optimizer",
    "load_for_scheduler",
    "save_config",
    "setting",
    "to_yaml",
]
