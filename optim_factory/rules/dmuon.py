"""Builds `dmuon` as the Muon rule."""

from __future__ import annotations

from torch.optim import Optimizer

from optim_factory.config.dmuon import DMuonConfig as DMuonConfig
from optim_factory.config.dmuon import as_muon
from optim_factory.optimizer.building import RuleBuilder
from optim_factory.optimizer.params.table import Group
from optim_factory.registry import register_optimizer
from optim_factory.rules.muon import Muon


@register_optimizer("dmuon")
def build(groups: list[Group], config: DMuonConfig) -> Optimizer:
    return RuleBuilder(Muon)(groups, as_muon(config))
