"""Muon in wall-x's spelling: its own keys for the Muon and for the AdamW parameters."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, fields
from typing import ClassVar

from optim_factory.config.groups import LRGroupConfig
from optim_factory.config.matrix import MatrixKeys
from optim_factory.config.provenance import chosen_keys, stated
from optim_factory.config.settings import default_of, setting
from optim_factory.errors import ConfigError, warn
from optim_factory.registry import OPTIMIZERS, register_optimizer_config

_DEFAULT_FOR = {
    "learning_rate": ("muon_lr", "adamw_lr"),
    "weight_decay": ("muon_weight_decay", "adamw_weight_decay"),
    "betas": ("adamw_betas",),
    "eps": ("adamw_eps",),
}
"""Each key that `muon` has too, with dmuon's own keys that take its stated value as a default."""


@register_optimizer_config("dmuon")
@dataclass
class DMuonConfig(MatrixKeys):
    """The same rule as `muon` with wall-x's keys, which set Muon and AdamW apart."""

    build_only_keys = (*MatrixKeys.build_only_keys, "weight_decay", "betas", "eps")
    names_in_groups: ClassVar[Mapping[str, str]] = {
        "muon_weight_decay": "weight_decay",
        "adamw_betas": "betas",
        "adamw_eps": "eps",
    }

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
        for shared, keys in _DEFAULT_FOR.items():
            value = getattr(self, shared) if shared in given else None
            for key in set(keys) - given:
                self._default_to(key, default_of(ours[key]) if value is None else value)

    def _check_group(self, group: LRGroupConfig) -> None:
        if group.lr_scale is not None:
            raise ConfigError(
                "under dmuon a group has one learning rate, so there are not two to scale",
                fix="Give the group an `lr`, or use lr_scaling_plan or optimizer_type: muon.",
                key="lr_scale",
                value=group.lr_scale,
            )


def as_muon(config: DMuonConfig) -> MatrixKeys:
    """The config that the Muon rule reads. The learning rates reach it through the groups."""
    keys = {field.name: getattr(config, field.name) for field in fields(MatrixKeys)}
    keys |= {name: getattr(config, key) for key, name in DMuonConfig.names_in_groups.items()}
    muon: MatrixKeys = OPTIMIZERS.classes["muon"](**keys | {"optimizer_type": "muon"})
    return muon


def refuse_idle_dmuon_keys(config: DMuonConfig, *, has_groups: bool) -> None:
    """Refuses a stated key that the groups, or a more specific key, leave without effect."""
    for key in sorted(chosen_keys(config) & {"muon_lr", "adamw_lr"}) if has_groups else ():
        raise ConfigError(
            "has no effect beside lr groups, where dmuon gives all parameters learning_rate "
            "or their group's lr",
            fix="Remove it. To keep two learning rates, use lr_scaling_plan in place of "
            "groups, or optimizer_type: muon with adamw_lr.",
            key=f"optimizer.{key}",
            value=getattr(config, key),
        )
    given = stated(config)
    if "learning_rate" not in given and any(group.lr is None for group in config.lr_groups or ()):
        warn(
            "Beside lr groups, dmuon trains at learning_rate, which is left at its default of "
            f"{config.learning_rate}, and not at muon_lr and adamw_lr. State learning_rate."
        )
    for shared, keys in _DEFAULT_FOR.items():
        origin, value = given.get(shared), getattr(config, shared)
        is_used = value is None or any(getattr(config, key) == value for key in keys)
        if origin is None or is_used or (has_groups and shared == "learning_rate"):
            continue
        error = ConfigError(
            f"has no effect, since the config also has {' and '.join(keys)}",
            fix=f"Set {' and '.join(keys)} in its place.",
            key=f"optimizer.{shared}",
            value=value,
        )
        if all(key not in given or given[key].layer < origin.layer for key in keys):
            raise error
        if origin.is_composed and origin.is_written_out and value != getattr(DMuonConfig, shared):
            warn(str(error))  # A structured config does not show which keys its user set.
