"""Muon in wall-x's spelling: its own keys for the Muon and for the AdamW parameters."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass, fields

from torch.optim import Optimizer

from optim_factory import register_optimizer, register_optimizer_config, setting
from optim_factory.config import MatrixKeys
from optim_factory.config.provenance import chosen_keys, stated
from optim_factory.config.settings import default_of
from optim_factory.errors import ConfigError, warn
from optim_factory.optimizer.building import RuleBuilder
from optim_factory.optimizer.params.table import Group
from optim_factory.rules.muon import Muon, MuonConfig

_SERVED = {
    "learning_rate": ("muon_lr", "adamw_lr"),
    "weight_decay": ("muon_weight_decay", "adamw_weight_decay"),
    "betas": ("adamw_betas",),
    "eps": ("adamw_eps",),
}
"""The keys that `muon` has too. Each that is stated is the default of these."""


@register_optimizer_config("dmuon")
@dataclass
class DMuonConfig(MatrixKeys):
    """The same rule as `muon` with wall-x's keys, which set Muon and AdamW apart."""

    _assumes_replicas = True
    _build_keys = (*MatrixKeys._build_keys, "weight_decay", "betas", "eps")

    optimizer_type: str = setting("dmuon", "The registered update rule.")
    muon_lr: float = setting(
        0.02, "Muon's learning rate without lr groups. Omitted: a stated `learning_rate`.", ge=0
    )
    muon_weight_decay: float = setting(
        0.0, "Muon's weight decay. Omitted: a stated `weight_decay`.", ge=0
    )
    adamw_lr: float = setting(
        1e-3, "AdamW's learning rate without lr groups. Omitted: a stated `learning_rate`.", ge=0
    )
    adamw_betas: tuple[float, float] = setting(
        (0.9, 0.999), "AdamW's moment decay rates. Omitted: stated `betas`.", ge=0, lt=1
    )
    adamw_weight_decay: float = setting(
        0.01, "AdamW's weight decay. Omitted: a stated `weight_decay`.", ge=0
    )
    adamw_eps: float = setting(
        1e-8, "Added to the root of AdamW's second moment. Omitted: a stated `eps`.", ge=0
    )
    _: KW_ONLY
    weight_decay: float | None = setting(None, "The weight decay of both Muon and AdamW.", ge=0)
    betas: tuple[float, float] | None = setting(None, "Stands for `adamw_betas`.", ge=0, lt=1)
    eps: float | None = setting(None, "Stands for `adamw_eps`.", ge=0)

    def _derive_defaults(self) -> None:
        """A default that a subclass sets counts as stated."""
        ours, own = DMuonConfig.__dataclass_fields__, self.__dataclass_fields__
        given = stated(self).keys() | {key for key in ours if own[key] is not ours[key]}
        for shared, keys in _SERVED.items():
            value = getattr(self, shared) if shared in given else None
            for key in set(keys) - given:
                self._default_to(key, default_of(ours[key]) if value is None else value)

    def _rate_and_decay(self, algorithm: str, has_groups: bool) -> tuple[float, float | None]:
        lr, decay = super()._rate_and_decay(algorithm, has_groups)
        return self.learning_rate if has_groups else lr, decay

    def _refuse_idle_keys(self, has_groups: bool) -> None:
        super()._refuse_idle_keys(has_groups)
        for key in sorted(chosen_keys(self) & {"muon_lr", "adamw_lr"}) if has_groups else ():
            raise ConfigError(
                "has no effect beside lr groups, where dmuon gives all parameters learning_rate "
                "or their group's lr",
                fix="Remove it. To keep two learning rates, use lr_scaling_plan in place of "
                "groups, or optimizer_type: muon with adamw_lr.",
                key=f"optimizer.{key}",
                value=getattr(self, key),
            )
        given = stated(self)
        if "learning_rate" not in given and any(
            group.lr is None for group in (self.lr_groups or [])
        ):
            warn(
                "Beside lr groups, dmuon trains at learning_rate, which is left at its default of "
                f"{self.learning_rate}, and not at muon_lr and adamw_lr. State learning_rate."
            )
        for shared, keys in _SERVED.items():
            at, value = given.get(shared), getattr(self, shared)
            is_used = value is None or any(getattr(self, key) == value for key in keys)
            if at is None or is_used or (has_groups and shared == "learning_rate"):
                continue
            error = ConfigError(
                f"has no effect, since the config also has {' and '.join(keys)}",
                fix=f"Set {' and '.join(keys)} in its place.",
                key=f"optimizer.{shared}",
                value=value,
            )
            if all(key not in given or given[key].layer < at.layer for key in keys):
                raise error
            if at.is_composed and at.is_written_out and value != getattr(DMuonConfig, shared):
                warn(str(error))  # A structured config does not show which keys its user set.


@register_optimizer("dmuon")
def build(groups: list[Group], config: DMuonConfig) -> Optimizer:
    keys = {field.name: getattr(config, field.name) for field in fields(MatrixKeys)}
    keys |= {"optimizer_type": "muon", "weight_decay": config.muon_weight_decay}
    keys |= {"betas": config.adamw_betas, "eps": config.adamw_eps}
    return RuleBuilder(Muon)(groups, MuonConfig(**keys))
