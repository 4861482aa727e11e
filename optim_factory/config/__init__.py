"""Config classes, and loading them from files, objects and other frameworks' settings."""

from optim_factory.config.groups import LRGroupConfig
from optim_factory.config.hyperparams import TrainHyperParams
from optim_factory.config.loading import load_config, load_for_optimizer, load_for_scheduler
from optim_factory.config.matrix import MatrixKeys, SplitConfig
from optim_factory.config.optimizer import (
    LRScaleConfig,
    OptimizerConfig,
)
from optim_factory.config.provenance import blame
from optim_factory.config.saving import save_config, to_yaml
from optim_factory.config.scheduler import (
    SchedulerConfig,
)
from optim_factory.config.settings import setting

__all__ = [
    "LRGroupConfig",
    "LRScaleConfig",
    "MatrixKeys",
    "OptimizerConfig",
    "SchedulerConfig",
    "SplitConfig",
    "TrainHyperParams",
    "blame",
    "load_config",
    "load_for_optimizer",
    "load_for_scheduler",
    "save_config",
    "setting",
    "to_yaml",
]
