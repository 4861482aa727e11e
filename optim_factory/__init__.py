"""One config and one call build an optimizer and its schedule. Only these names are public."""

from optim_factory.config import (
    AdamWConfig,
    ConstantSchedulerConfig,
    CosineRestartsSchedulerConfig,
    CosineSchedulerConfig,
    CyclicCosineSchedulerConfig,
    DMuonConfig,
    InverseSqrtSchedulerConfig,
    LinearSchedulerConfig,
    LRGroupConfig,
    LRScaleConfig,
    MuonConfig,
    OptimizerConfig,
    PlateauSchedulerConfig,
    PolynomialSchedulerConfig,
    SchedulerConfig,
    SplitConfig,
    StepSchedulerConfig,
    TrainHyperParams,
    WarmupStableDecaySchedulerConfig,
    load_config,
    save_config,
    setting,
)
from optim_factory.errors import CheckpointError, ConfigError
from optim_factory.factory import build_optimizer, explain, freeze
from optim_factory.optimizers.adagrad import AdagradConfig
from optim_factory.optimizers.adam import AdamConfig
from optim_factory.optimizers.adamw import AdamW
from optim_factory.optimizers.ema_adamw import EmaAdamWConfig
from optim_factory.optimizers.lamb import JitLambConfig, LambConfig
from optim_factory.optimizers.muon import Muon
from optim_factory.optimizers.sgd import SgdConfig
from optim_factory.plan import Plan
from optim_factory.registry import (
    register_optimizer,
    register_optimizer_config,
    register_scheduler,
    register_scheduler_config,
    registered_optimizers,
    registered_schedulers,
)
from optim_factory.schedules import build_scheduler

__all__ = [
    "AdagradConfig",
    "AdamConfig",
    "AdamW",
    "AdamWConfig",
    "CheckpointError",
    "ConfigError",
    "ConstantSchedulerConfig",
    "CosineRestartsSchedulerConfig",
    "CosineSchedulerConfig",
    "CyclicCosineSchedulerConfig",
    "DMuonConfig",
    "EmaAdamWConfig",
    "InverseSqrtSchedulerConfig",
    "JitLambConfig",
    "LRGroupConfig",
    "LRScaleConfig",
    "LambConfig",
    "LinearSchedulerConfig",
    "Muon",
    "MuonConfig",
    "OptimizerConfig",
    "Plan",
    "PlateauSchedulerConfig",
    "PolynomialSchedulerConfig",
    "SchedulerConfig",
    "SgdConfig",
    "SplitConfig",
    "StepSchedulerConfig",
    "TrainHyperParams",
    "WarmupStableDecaySchedulerConfig",
    "build_optimizer",
    "build_scheduler",
    "explain",
    "freeze",
    "load_config",
    "register_optimizer",
    "register_optimizer_config",
    "register_scheduler",
    "register_scheduler_config",
    "registered_optimizers",
    "registered_schedulers",
    "save_config",
    "setting",
]
