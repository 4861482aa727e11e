from optim_factory.config.classes import ClassConfig as ClassConfig
from optim_factory.optimizer.building import make_optimizer

build = make_optimizer
