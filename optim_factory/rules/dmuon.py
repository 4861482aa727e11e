"""Muon in wall-x's spelling: a rate and a decay for each half."""

from __future__ import annotations

from dataclasses import dataclass, fields

from torch.optim import Optimizer

from optim_factory import register_optimizer, register_optimizer_config, setting
from optim_factory.config import MatrixKeys
from optim_factory.engine.building import RuleBuilder
from optim_factory.engine.table import Group
from optim_factory.errors import warn
from optim_factory.rules.muon import Muon, MuonConfig


@register_optimizer_config("dmuon")
@dataclass
class DMuonConfig(MatrixKeys):
    """The same rule as `muon` with wall-x's keys: a rate and a decay for each half."""

    _assumes_replicas = True

    optimizer_type: str = setting("dmuon", "The registered update rule.")
    muon_lr: float = setting(0.02, "Muon's rate, where there are no lr groups.", ge=0)
    muon_weight_decay: float = setting(0.0, "Muon's decay.", ge=0)
    adamw_lr: float = setting(1e-3, "AdamW's rate, where there are no lr groups.", ge=0)
    adamw_betas: tuple[float, float] = setting(
        (0.9, 0.999), "AdamW's moment decay rates.", ge=0, lt=1
    )
    adamw_weight_decay: float = setting(0.01, "AdamW's decay.", ge=0)
    adamw_eps: float = setting(1e-8, "Added to the root of AdamW's second moment.", ge=0)

    def _rate_and_decay(self, algorithm: str, has_groups: bool) -> tuple[float, float | None]:
        lr, decay = super()._rate_and_decay(algorithm, has_groups)
        return self.learning_rate if has_groups else lr, decay

    def _warn_of_idle_keys(self, has_groups: bool) -> None:
        super()._warn_of_idle_keys(has_groups)
        # A group that is there only for a recipe takes the usual rates away all the same.
        recipes = (g for g in self._groups() if g.lr is None)
        is_surprise = any(g.start_step or g.stop_step or g.scheduler or g.settings for g in recipes)
        is_surprise &= self.learning_rate == DMuonConfig.learning_rate
        idle = [
            f"optimizer.{field.name} = {getattr(self, field.name)}"
            for field in fields(self)
            if field.name in (("muon_lr", "adamw_lr") if has_groups else ("learning_rate",))
            and (is_surprise or getattr(self, field.name) != field.default)
        ]
        if has_groups:
            why = (
                "With lr groups, both halves of a group use its lr, and the rest use learning_rate "
                f"({self.learning_rate}). Use lr_scaling_plan in place of groups to keep both "
                "rates."
            )
        else:
            why = (
                f"Without lr groups the rates are muon_lr ({self.muon_lr}) and adamw_lr "
                f"({self.adamw_lr}). Set those, and lr_scaling_plan for parts of the model."
            )
        if idle:
            warn(f"Under dmuon, no parameter uses {' or '.join(idle)}. {why}")


@register_optimizer("dmuon")
def build(groups: list[Group], config: DMuonConfig) -> Optimizer:
    keys = {field.name: getattr(config, field.name) for field in fields(MatrixKeys)}
    keys |= {"optimizer_type": "muon", "weight_decay": config.muon_weight_decay}
    keys |= {"betas": config.adamw_betas, "eps": config.adamw_eps}
    return RuleBuilder(Muon)(groups, MuonConfig(**keys))
