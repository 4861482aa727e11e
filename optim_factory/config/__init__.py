"""Our own config format: its classes, and how its sources are read, merged and validated."""

from optim_factory.config.groups import LRGroupConfig
from optim_factory.config.hyperparams import TrainHyperParams
from optim_factory.config.matrix import MatrixKeys, SplitConfig
from optim_factory.config.optimizer import LRScaleConfig, OptimizerConfig
from optim_factory.config.provenance import blame
from optim_factory.config.saving import to_yaml
from optim_factory.config.scheduler import SchedulerConfig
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
    "setting",
    "to_yaml",
]
