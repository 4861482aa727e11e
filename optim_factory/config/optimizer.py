"""The keys that every optimizer takes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import KW_ONLY, MISSING, dataclass, replace
from typing import Any, ClassVar

from optim_factory.config.groups import OWN_GROUP_KEYS, LRGroupConfig
from optim_factory.config.settings import (
    Settings,
    at_most_one,
    refuse_blanks,
    setting,
    type_name,
)
from optim_factory.config.values import field_types, under, unknown_key
from optim_factory.errors import ConfigError
from optim_factory.registry import OPTIMIZERS

_SPELLING_IN_A_GROUP = {
    "learning_rate": "lr",
    "muon_lr": "lr",
    "muon_weight_decay": "weight_decay",
    "adamw_weight_decay": "weight_decay",
}


@dataclass
class LRScaleConfig(Settings):
    """A factor on the learning rate of the parameters that a regex matches."""

    match: str = setting(
        MISSING, "A regex that is matched from the start of each parameter's name.", regex=True
    )
    scale: float = setting(
        1.0, "The factor on the learning rate of each parameter that matches.", ge=0
    )
    fail_on_empty: bool = setting(True, "Whether a regex that matches nothing is an error.")


@dataclass
class WeightAverageConfig(Settings):
    """A running average of the weights, read with `optimizer.ema_weights()`."""

    decay: float = setting(
        0.9999,
        "Each update keeps this share of the old average, and takes the rest from the new weights.",
        ge=0,
        le=1,
    )
    warmup: bool = setting(
        True,
        "Limit the decay at update k to (1 + k)/(10 + k), so that the average soon forgets the "
        "initial weights.",
    )


@dataclass
class SkipSpikesConfig(Settings):
    """Skips a step whose gradient norm lies far above the recent ones."""

    window: int = setting(
        128, "How many of the latest gradient norms a new one is compared with.", ge=4, le=10_000
    )
    sigma: float = setting(
        6.0,
        "A gradient norm is a spike if it lies this many standard deviations above the mean of "
        "the window.",
        gt=0,
    )


@dataclass
class WidthConfig(Settings):
    """Carries the learning rate and weight decay tuned on a narrow model over to a wide one."""

    base: int = setting(MISSING, "The width at which the settings were tuned.", gt=0)
    model: int = setting(MISSING, "The width of the model that trains now.", gt=0)


@dataclass
class OptimizerConfig(Settings):
    """What every optimizer takes: the learning rate, clipping, groups and precision."""

    _type_keys: ClassVar[tuple[str, ...]] = ("optimizer_type",)
    build_only_keys: ClassVar[tuple[str, ...]] = ()
    """A subclass's keys that only the build reads. They are in no group and in no checkpoint."""
    names_in_groups: ClassVar[Mapping[str, str]] = {}
    """A subclass's keys that have another name in `param_groups`."""

    optimizer_type: str = setting("adamw", "The registered update rule.")
    learning_rate: float = setting(
        1e-4,
        "The base learning rate. Groups, scaling factors and the schedule start from it.",
        ge=0,
    )
    max_grad_norm: float = setting(
        1.0,
        "Gradients are clipped to this L2 norm, which by default is taken over all of them "
        "together. 0 turns clipping off.",
        ge=0,
    )
    enable_grad_clip: bool = setting(True, "Whether `max_grad_norm` applies.")
    skip_nonfinite: bool = setting(
        True,
        "Skip a step that has a NaN or inf gradient, and count it in `optimizer.skipped_steps`.",
    )
    lr_groups: list[LRGroupConfig] | None = setting(
        None,
        "Named groups of parameters, each with its own learning rate and other settings. All "
        "other parameters form the group `base`.",
    )
    lr_scaling_plan: list[LRScaleConfig] | None = setting(
        None,
        "Factors on the learning rates of the parameters that regexes match. A parameter takes "
        "the first entry that matches it.",
    )
    layer_decay: float | None = setting(
        None,
        "Layer-wise learning-rate decay: each block's learning rate is this factor times that of "
        "the block above it.",
        gt=0,
        le=1,
    )
    no_decay_params: list[str] = setting(
        [],
        "Parameters whose names contain one of these strings get no weight decay. Letter case is "
        "ignored.",
    )
    no_decay_modules: list[str] = setting(
        [], "Parameters inside modules with these class names get no weight decay."
    )
    no_decay_1d: bool = setting(False, "Give vectors and scalars no weight decay.")
    no_decay_norms_and_biases: bool = setting(
        False,
        "Give no weight decay to normalization layers and biases, as the transformers Trainer "
        "finds them.",
    )
    no_decay_fail_on_empty: bool = setting(
        True, "Whether an unused `no_decay_params` or `no_decay_modules` entry is an error."
    )
    action_expert_learning_rate: float | None = setting(
        None,
        "The learning rate of the parameters that `action_lr_keywords` names. It is shorthand for "
        "one entry of `lr_groups`.",
        ge=0,
    )
    action_lr_keywords: list[str] | None = setting(
        None,
        "Substrings of the names of the action expert's parameters. The default is wall-x's list.",
    )
    train_action_expert_only: bool = setting(
        False,
        "Freeze every parameter that is in neither the action expert nor an entry of `lr_groups`.",
    )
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
        False, "Apply weight decay only where the update also moves the weight towards zero."
    )
    local_params: list[str] = setting(
        [],
        "Regexes for the parameters that are not DTensors and of which each rank has its own, "
        "such as experts.",
        regex=True,
    )
    state_dtype: str = setting(
        "auto",
        "`int8` stores the moments of large matrices in about one byte for each element. Under "
        "`auto` their dtype follows from `precision`.",
        choices=("auto", "int8"),
    )
    clip_scope: str = setting(
        "auto",
        "Which gradients share the norm that `max_grad_norm` limits: all of them (`global`), a "
        "matrix rule's matrices apart from its other parameters (`algorithm`), or none, so that "
        "each is clipped and skipped by itself (`parameter`). `auto` is `global`, or `parameter` "
        "under `step_in_backward`.",
        choices=("auto", "global", "algorithm", "parameter"),
    )
    skip_spikes: SkipSpikesConfig | None = setting(
        None,
        "Skip a step whose gradient norm lies far above the recent ones, and count it in "
        "`optimizer.skipped_steps`.",
    )
    max_consecutive_skips: int | None = setting(
        50,
        "Raise an error after this many steps in a row with NaN or inf gradients. Under "
        "`clip_scope: parameter` it counts for each parameter. Null turns it off.",
        gt=0,
    )
    weight_average: WeightAverageConfig | None = setting(
        None, "Keep an exponential moving average of the weights."
    )
    stack_order: list[str] = setting(
        [],
        "For `layer_decay` in a model with several stacks of blocks: a regex for each stack, in "
        "order from the input to the output.",
        regex=True,
    )
    width: WidthConfig | None = setting(
        None, "Scale the hidden matrices' learning rate and weight decay with the model's width."
    )
    track_stats: bool | int = setting(
        False,
        "Measure the gradient, update and weight norms for `optimizer.stats()`: at every update "
        "if true, or at every n-th if it is a number n.",
        ge=0,
    )
    unique_group_names: bool = setting(
        False, "Give each parameter group its own name, such as `base/no_decay`."
    )
    resume_partial: bool = setting(
        False,
        "Accept a checkpoint that has only some of this optimizer's parameters. The other "
        "parameters start with fresh state.",
    )
    step_in_backward: bool = setting(
        False,
        "Update each parameter during the backward pass, as soon as its gradient is complete, and "
        "free that gradient. It rules out gradient accumulation and a loss scaler.",
    )
    offload_state: bool = setting(
        False,
        "Keep the optimizer state in pinned host memory, and stream it through the accelerator at "
        "each step. It does nothing for parameters on the CPU.",
    )
    compile: bool = setting(
        False, "Compile the update of a rule that has no fused kernel, with torch's Inductor."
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
        self._check_clip_scope()
        self._derive_defaults()
        names = [group.name for group in self.lr_groups or ()]
        for index, name in enumerate(names):
            if name in names[:index]:
                key = f"lr_groups[{index}].name"
                raise ConfigError("names two groups", fix="Rename one.", key=key, value=name)
        groups = self.lr_groups or []
        if any(group.settings for group in groups):
            replace(self, lr_groups=None)  # Runs a subclass's checks, so that no group is blamed.
        for index, group in enumerate(groups):
            with under(f"lr_groups[{index}]"):
                self._check_group(group)
                groups[index] = group.with_settings(self._checked_settings(group))

    def _check_clip_scope(self) -> None:
        """Refuses the keys that need the global gradient norm, where there is none to use."""
        if self.step_in_backward and self.clip_scope not in ("auto", "parameter"):
            raise ConfigError(
                "step_in_backward updates each parameter before the other gradients exist, so they "
                "cannot share a norm",
                fix="Set clip_scope: parameter, or turn step_in_backward off.",
                key="clip_scope",
                value=self.clip_scope,
            )
        if self.skip_spikes and (self.step_in_backward or self.clip_scope == "parameter"):
            cause = "step_in_backward" if self.step_in_backward else "clip_scope: parameter"
            raise ConfigError(
                f"it skips a whole step by the global gradient norm, and {cause} decides for each "
                "parameter by itself",
                fix=f"Remove skip_spikes or {cause}.",
                key="skip_spikes",
            )

    def _check_group(self, group: LRGroupConfig) -> None:
        """Refuses a key of `LRGroupConfig` that means nothing under this optimizer type."""
        if group.adamw_lr is not None:
            problem = (
                f"{self.optimizer_type} has one learning rate, where Muon has a second for AdamW"
            )
            raise ConfigError(problem, fix="Use `lr`.", key="adamw_lr", value=group.adamw_lr)

    def _checked_settings(self, group: LRGroupConfig) -> dict[str, Any]:
        """A group's `settings` in their types, under the names that they have in `param_groups`."""
        if not group.settings:
            return {}
        fields = group_keys(type(self))
        fields.pop("weight_decay", None)  # Groups have a key of their own for it.
        names = {field: name for name, field in fields.items()}
        given: dict[str, Any] = {}
        for key, value in group.settings.items():
            if key in field_types(type(group)):
                fix = "Give it beside `settings`."
                raise ConfigError("is a key of the group itself", fix=fix, key=key, value=value)
            if key not in fields and key not in names and key in field_types(type(self)):
                raise _not_for_a_group(key, value)
            if (name := names.get(key, key)) in given:
                problem = f"sets {name} a second time"
                raise ConfigError(problem, fix="Keep one.", key=key, value=value)
            given[name] = value
        try:
            return self._checked_values(given, fields)
        except ConfigError as error:
            key = error.key.partition("[")[0]
            if key in names and key not in group.settings:  # Use the group's spelling.
                error.key = names[key] + error.key.removeprefix(key)
            raise

    def _checked_values(self, given: dict[str, Any], fields: dict[str, str]) -> dict[str, Any]:
        """Checks a group's values by making the config that the group steps with."""
        for key in (key for key in given if key not in fields):
            raise unknown_key(key, given[key], [*OWN_GROUP_KEYS, *fields])
        own = replace(self, lr_groups=None, **{fields[name]: given[name] for name in given})
        return {name: getattr(own, fields[name]) for name in given}


def group_keys(cls: type[OptimizerConfig], rule: type | None = None) -> dict[str, str]:
    """The config keys that every parameter group has too, by their names in `param_groups`.

    Args:
        cls: The config class. The keys that an unregistered subclass adds are in no group.
        rule: The rule that reads the config, if it is not the one registered with `cls`.
    """
    registered = OPTIMIZERS.nearest_class(cls) or cls
    names = (name for name, each in OPTIMIZERS.classes.items() if each is registered)
    added = getattr(rule or OPTIMIZERS.rule(next(names, "")), "added_keys", ())
    shared = {*field_types(OptimizerConfig), *cls.build_only_keys, *added}
    own = {key: key for key in field_types(registered) if key not in shared}
    return {name: key for key, name in (own | dict(cls.names_in_groups)).items()}


def _not_for_a_group(key: str, value: object) -> ConfigError:
    fix = "Move it out of the group."
    if key in _SPELLING_IN_A_GROUP:
        fix = f"Did you mean {_SPELLING_IN_A_GROUP[key]!r}?"
    elif key == "args":
        fix = "Write the arguments straight into the group."
    return ConfigError("holds for the whole optimizer", fix=fix, key=key, value=value)
