"""One config and one call build an optimizer and its schedule. Only these names are public."""

from optim_factory.checkpoint.average import averaged_weights
from optim_factory.config import (
    LRGroupConfig,
    LRScaleConfig,
    OptimizerConfig,
    SchedulerConfig,
    SplitConfig,
    TrainHyperParams,
    setting,
)
from optim_factory.config.classes import register_optimizer_class
from optim_factory.config.dmuon import DMuonConfig
from optim_factory.drop_in import AdamW, Muon
from optim_factory.errors import CheckpointError, ConfigError, OptimFactoryWarning
from optim_factory.factory import build_optimizer, explain, freeze
from optim_factory.loading import load_config, save_config
from optim_factory.optimizer.classes import unpickle_optimizer
from optim_factory.plan import Plan
from optim_factory.registry import (
    register_optimizer,
    register_optimizer_config,
    register_scheduler,
    register_scheduler_config,
    registered_optimizers,
    registered_schedulers,
)
from optim_factory.rules.adafactor import AdafactorConfig
from optim_factory.rules.adagrad import AdagradConfig
from optim_factory.rules.adam import AdamConfig
from optim_factory.rules.adamw import AdamWConfig
from optim_factory.rules.base import MatrixRule, ParamView, Rule, StateSpec, register_rule
from optim_factory.rules.ema_adamw import EmaAdamWConfig
from optim_factory.rules.lamb import JitLambConfig, LambConfig
from optim_factory.rules.lion import LionConfig
from optim_factory.rules.muon import MuonConfig
from optim_factory.rules.normuon import NorMuonConfig
from optim_factory.rules.sgd import SgdConfig
from optim_factory.schedules import build_scheduler
from optim_factory.schedules.curves import (
    ConstantSchedulerConfig,
    CosineRestartsSchedulerConfig,
    CosineSchedulerConfig,
    CyclicCosineSchedulerConfig,
    InverseSqrtSchedulerConfig,
    LinearSchedulerConfig,
    PolynomialSchedulerConfig,
    StepSchedulerConfig,
    WarmupStableDecaySchedulerConfig,
)
from optim_factory.schedules.reduce_on_plateau import PlateauSchedulerConfig

# isort: split
# Last, since it adds names to the modules above.
from optim_factory import old_pickles as old_pickles

__all__ = [
    "AdafactorConfig",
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
    "LionConfig",
    "MatrixRule",
    "Muon",
    "MuonConfig",
    "NorMuonConfig",
    "OptimFactoryWarning",
    "OptimizerConfig",
    "ParamView",
    "Plan",
    "PlateauSchedulerConfig",
    "PolynomialSchedulerConfig",
    "Rule",
    "SchedulerConfig",
    "SgdConfig",
    "SplitConfig",
    "StateSpec",
    "StepSchedulerConfig",
    "TrainHyperParams",
    "WarmupStableDecaySchedulerConfig",
    "averaged_weights",
    "build_optimizer",
    "build_scheduler",
    "explain",
    "freeze",
    "load_config",
    "register_optimizer",
    "register_optimizer_class",
    "register_optimizer_config",
    "register_rule",
    "register_scheduler",
    "register_scheduler_config",
    "registered_optimizers",
    "registered_schedulers",
    "save_config",
    "setting",
    "unpickle_optimizer",
]
