"""The keys that every optimizer takes."""

from __future__ import annotations

import copy
from dataclasses import KW_ONLY, MISSING, dataclass, replace
from typing import ClassVar

from optim_factory.config.group_keys import checked_settings
from optim_factory.config.groups import LRGroupConfig
from optim_factory.config.provenance import chosen_keys
from optim_factory.config.settings import (
    Settings,
    at_most_one,
    refuse_blanks,
    setting,
    type_name,
)
from optim_factory.config.values import field_types, under
from optim_factory.errors import ConfigError
from optim_factory.registry import OPTIMIZERS


@dataclass
class LRScaleConfig(Settings):
    """A factor on the rate of the parameters that a regex matches."""

    match: str = setting(MISSING, "A regex, matched from the start of the name.", regex=True)
    scale: float = setting(1.0, "Multiplies the rate that the parameter would have had.", ge=0)
    fail_on_empty: bool = setting(True, "Whether a regex that matches nothing is an error.")


@dataclass
class WeightAverageConfig(Settings):
    """A running average of the weights, read with `optimizer.ema_weights()`."""

    decay: float = setting(0.9999, "The share of the average that an update keeps.", ge=0, le=1)
    warmup: bool = setting(True, "Whether update k keeps at most (1 + k)/(10 + k) of it.")


@dataclass
class SkipSpikesConfig(Settings):
    """Skips a step whose gradient norm lies far above the recent ones."""

    window: int = setting(128, "How many of the latest norms count as recent.", ge=4, le=10_000)
    sigma: float = setting(6.0, "How many standard deviations above their mean is far.", gt=0)


@dataclass
class WidthConfig(Settings):
    """Carries a rate and a decay that were tuned on a narrow model over to a wide one."""

    base: int = setting(MISSING, "The width at which the settings were tuned.", gt=0)
    model: int = setting(MISSING, "The width of the model that trains now.", gt=0)


@dataclass
class OptimizerConfig(Settings):
    """What every optimizer takes: the rate, clipping, groups and precision."""

    _type_keys: ClassVar[tuple[str, ...]] = ("optimizer_type",)
    _build_keys: ClassVar[tuple[str, ...]] = ()
    """A subclass's keys that only the build reads. They are in no group and in no checkpoint."""
    _assumes_replicas: ClassVar[bool] = False
    """Whether plain tensors are taken for replicas over all ranks, where no wrapper says so."""

    optimizer_type: str = setting("adamw", "The registered update rule.")
    learning_rate: float = setting(1e-4, "The rate before groups, scales and schedule.", ge=0)
    max_grad_norm: float = setting(1.0, "The limit on the global L2 norm; 0 is off.", ge=0)
    enable_grad_clip: bool = setting(True, "Whether `max_grad_norm` applies.")
    skip_nonfinite: bool = setting(True, "Skip and count a step with a NaN or inf gradient.")
    lr_groups: list[LRGroupConfig] | None = setting(
        None, "Named groups with their own settings. The other parameters form `base`."
    )
    lr_scaling_plan: list[LRScaleConfig] | None = setting(
        None, "Factors on the rate, by regex. The first match wins."
    )
    layer_decay: float | None = setting(
        None, "Multiplies the rate once for each block below the top.", gt=0, le=1
    )
    no_decay_params: list[str] = setting([], "No decay where the lower-cased name holds one.")
    no_decay_modules: list[str] = setting([], "No decay inside modules of these class names.")
    no_decay_1d: bool = setting(False, "No decay on vectors and scalars.")
    no_decay_norms_and_biases: bool = setting(
        False, "No decay on norm layers and biases, as the transformers Trainer finds them."
    )
    no_decay_fail_on_empty: bool = setting(
        True, "Whether an unused `no_decay_params` or `no_decay_modules` entry is an error."
    )
    action_expert_learning_rate: float | None = setting(
        None, "Shorthand for one group, of the parameters in `action_lr_keywords`.", ge=0
    )
    action_lr_keywords: list[str] | None = setting(
        None, "Substrings that name the action expert's parameters. Omitted: those of wall-x."
    )
    train_action_expert_only: bool = setting(False, "Freeze the parameters that are in no group.")
    precision: str = setting(
        "auto",
        "How 16-bit weights are updated. `auto` is `stochastic` for bfloat16 and `master` for "
        "float16. `native` rounds to nearest as torch does, which loses small updates.",
        choices=("auto", "native", "master", "stochastic"),
    )
    resume_settings: str = setting(
        "auto",
        "Whose settings hold after a load. `auto` takes the keys that the config has changed "
        "since the run last started, and keeps the checkpoint's other values.",
        choices=("auto", "checkpoint", "config"),
    )
    _: KW_ONLY
    cautious_weight_decay: bool = setting(
        False, "Decay an element only where the update also moves it towards zero."
    )
    local_params: list[str] = setting(
        [], "Regexes of plain tensors that differ between ranks, such as experts.", regex=True
    )
    state_dtype: str = setting(
        "auto",
        "`int8` stores each large moment in about one byte. `auto` leaves it to `precision`.",
        choices=("auto", "int8"),
    )
    clip_scope: str = setting(
        "global",
        "Clip all gradients together, or a matrix rule's matrices apart from the rest.",
        choices=("global", "algorithm"),
    )
    skip_spikes: SkipSpikesConfig | None = setting(None, "Skip and count a step that is a spike.")
    max_consecutive_skips: int | None = setting(
        50, "So many steps in a row with NaN or inf gradients raise an error; null is off.", gt=0
    )
    weight_average: WeightAverageConfig | None = setting(None, "Keep an average of the weights.")
    stack_order: list[str] = setting(
        [], "For `layer_decay`: regexes of the stacks of blocks, from input to output.", regex=True
    )
    width: WidthConfig | None = setting(None, "Scale hidden matrices' rate and decay with width.")
    track_stats: bool | int = setting(
        False, "Measure `optimizer.stats()` at every update, or at every so many.", ge=0
    )
    unique_group_names: bool = setting(
        False, "Give each piece of a split group its own name, such as `base/no_decay`."
    )
    resume_partial: bool = setting(
        False, "Load a checkpoint of other parameters: keep the moments it has, and start the rest."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        self._respell("optimizer_type", type_name(self, OPTIMIZERS))
        for key in ("no_decay_params", "no_decay_modules", "action_lr_keywords"):
            refuse_blanks(self, key)
        if self.lr_groups:
            at_most_one(self, "lr_groups", "action_expert_learning_rate")
        if self.stack_order and not self.layer_decay:
            problem, fix = "only layer_decay reads it", "Set layer_decay, or remove this."
            raise ConfigError(problem, fix=fix, key="stack_order", value=self.stack_order)
        self._derive_defaults()
        names = [group.name for group in self.lr_groups or ()]
        for index, name in enumerate(names):
            if name in names[:index]:
                key = f"lr_groups[{index}].name"
                raise ConfigError("names two groups", fix="Rename one.", key=key, value=name)
        groups = self.lr_groups or []
        if any(group.settings for group in groups):
            replace(self, lr_groups=None)  # A subclass's own checks, so that no group is blamed.
        for index, group in enumerate(groups):
            with under(f"lr_groups[{index}]"):
                checked = self._checked_group(group)
                if checked.settings != group.settings:
                    groups[index] = checked  # The given object may serve another config too.
                groups[index]._respell("settings", checked.settings)

    def _checked_group(self, group: LRGroupConfig) -> LRGroupConfig:
        """The group, once it is known to fit this rule."""
        if group.adamw_lr is not None and len(self._algorithms()) == 1:
            problem = f"{self.optimizer_type} has one rate, where Muon has a second for AdamW"
            raise ConfigError(problem, fix="Use `lr`.", key="adamw_lr", value=group.adamw_lr)
        settings, group = checked_settings(self, group), copy.copy(group)
        group._respell("settings", settings)
        group._check_selects()
        return group

    @classmethod
    def _group_keys(cls) -> dict[str, str]:
        """The keys of the rule that a group may set: by its name in `param_groups`, each field."""
        keys_from = OPTIMIZERS.nearest_class(cls) or cls
        names = (name for name, each in OPTIMIZERS.classes.items() if each is keys_from)
        added = getattr(OPTIMIZERS.rule(next(names, "")), "added_keys", ())
        whole = {*field_types(OptimizerConfig), *cls._build_keys, *added}
        if hasattr(cls, "registered_class"):
            whole.add("args")
        return {key: key for key in field_types(keys_from) if key not in whole | {"weight_decay"}}

    def _algorithms(self) -> tuple[str, ...]:
        """What a plan calls the rule. A matrix rule's fallback comes second."""
        return (self.optimizer_type,)

    def _rate_and_decay(self, algorithm: str, has_groups: bool) -> tuple[float, float | None]:
        """What a parameter gets before groups, scales and no-decay rules."""
        return self.learning_rate, getattr(self, "weight_decay", None)

    def _refuse_idle_keys(self, has_groups: bool) -> None:
        """Refuses a key that the rest of the config leaves without effect."""
        if self.action_lr_keywords and not has_groups and "action_lr_keywords" in chosen_keys(self):
            raise ConfigError(
                "has no effect by itself",
                fix="Add action_expert_learning_rate or train_action_expert_only, or remove it.",
                key="optimizer.action_lr_keywords",
                value=self.action_lr_keywords,
            )
