"""Config objects and plans that earlier releases pickled."""

from typing import Any

from optim_factory.config import LRGroupConfig, SplitConfig
from optim_factory.config.classes import ClassConfig, blank_config
from optim_factory.config.dmuon import DMuonConfig
from optim_factory.plan import Plan
from optim_factory.rules import adagrad, adam, adamw, ema_adamw, lamb, muon, sgd

MOVED: dict[str, Any] = {
    # Commit 4223888.
    "config.muon.DMuonConfig": DMuonConfig,
    "config.muon.MuonConfig": muon.MuonConfig,
    "config.muon.SplitConfig": SplitConfig,
    "config.optimizer.AdamWConfig": adamw.AdamWConfig,
    "config.optimizer.LRGroupConfig": LRGroupConfig,
    "optimizers.adagrad.AdagradConfig": adagrad.AdagradConfig,
    "optimizers.adam.AdamConfig": adam.AdamConfig,
    "optimizers.ema_adamw.EmaAdamWConfig": ema_adamw.EmaAdamWConfig,
    "optimizers.lamb.JitLambConfig": lamb.JitLambConfig,
    "optimizers.lamb.LambConfig": lamb.LambConfig,
    "optimizers.sgd.SgdConfig": sgd.SgdConfig,
    "plan.records.Plan": Plan,
    # Commit a236ec6.
    "engine.classes.ClassConfig": ClassConfig,
    "engine.classes._blank_config": blank_config,
    "rules.dmuon.DMuonConfig": DMuonConfig,
}
