"""The keys that every optimizer takes."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from dataclasses import KW_ONLY, MISSING, dataclass
from typing import Any, ClassVar

from optim_factory.config.provenance import warn
from optim_factory.config.settings import Settings, at_most_one, setting, type_name
from optim_factory.errors import ConfigError
from optim_factory.registry import OPTIMIZERS


@dataclass
class LRGroupConfig(Settings):
    """Parameters that share a learning rate and a weight decay."""

    name: str = setting(MISSING, "The group's name: unique, and not `base`.")
    lr: float | None = setting(None, "The group's absolute rate. Omitted: inherited.", ge=0)
    include: list[str] = setting([], "Case-sensitive substrings of the parameters' names.")
    fail_on_empty: bool = setting(True, "Whether a group that gets no parameter is an error.")
    weight_decay: float | None = setting(None, "The group's decay. Omitted: inherited.", ge=0)
    include_1d: bool = setting(False, "Also take the vectors that no group's `include` names.")
    _: KW_ONLY
    start_step: int = setting(0, "The first 0-based update that the group takes part in.", ge=0)
    stop_step: int | None = setting(None, "The first update that it no longer takes part in.", gt=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.name.strip() in ("", "base"):
            problem = "a group needs a name, and `base` is kept for the ungrouped parameters"
            raise ConfigError(problem, fix="Choose another.", key="name", value=self.name)
        if not (self.include or self.include_1d):
            fix = "List parts of the parameters' names."
            raise ConfigError("selects nothing", fix=fix, key="include", value=self.include)
        _refuse_blanks(self, "include")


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
class OptimizerConfig(Settings):
    """What every optimizer takes: the rate, clipping, groups and precision."""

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
        None, "Named groups with their own rate and decay. The other parameters form `base`."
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
        "native",
        "How 16-bit weights are updated: as torch does, in fp32, or with stochastic rounding.",
        choices=("native", "master", "stochastic"),
    )
    resume_settings: str = setting(
        "checkpoint",
        "Whose settings hold when a checkpoint's differ. The moments are kept either way.",
        choices=("checkpoint", "config"),
    )
    _: KW_ONLY
    cautious_weight_decay: bool = setting(
        False, "Decay an element only where the update also moves it towards zero."
    )
    local_params: Sequence[str] = setting(
        (), "Regexes of plain tensors that differ between ranks, such as experts.", regex=True
    )
    clip_scope: str = setting(
        "global",
        "Clip all gradients together, or a matrix rule's matrices apart from the rest.",
        choices=("global", "algorithm"),
    )
    skip_spikes: SkipSpikesConfig | None = setting(None, "Skip and count a step that is a spike.")
    weight_average: WeightAverageConfig | None = setting(None, "Keep an average of the weights.")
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
            _refuse_blanks(self, key)
        if self.lr_groups:
            at_most_one(self, "lr_groups", "action_expert_learning_rate")
        names = [group.name for group in self.lr_groups or ()]
        for index, name in enumerate(names):
            if name in names[:index]:
                key = f"lr_groups[{index}].name"
                raise ConfigError("names two groups", fix="Rename one.", key=key, value=name)

    def _shared_key(self, key: str) -> Any:
        """The value of a key that is newer than the first release.

        A subclass may have had a key of that name for its own builder. Then ours has its default.
        """
        subclasses = (cls for cls in type(self).__mro__ if cls is not OptimizerConfig)
        redeclared = any(key in inspect.get_annotations(cls) for cls in subclasses)
        is_theirs = redeclared and not OPTIMIZERS.rule(self.optimizer_type)
        return getattr(OptimizerConfig if is_theirs else self, key)

    def _algorithms(self) -> tuple[str, ...]:
        """What a plan calls the rule. A matrix rule's fallback comes second."""
        return (self.optimizer_type,)

    def _rate_and_decay(self, algorithm: str, has_groups: bool) -> tuple[float, float | None]:
        """What a parameter gets before groups, scales and no-decay rules."""
        return self.learning_rate, getattr(self, "weight_decay", None)

    def _warn_of_idle_keys(self, has_groups: bool) -> None:
        """Warns of settings that the rest of the config leaves without effect."""
        if self.action_lr_keywords and not has_groups:
            warn(
                "optimizer.action_lr_keywords has no effect without action_expert_learning_rate "
                "or train_action_expert_only."
            )


def _refuse_blanks(config: object, key: str) -> None:
    if "" in (words := getattr(config, key) or ()):
        problem = "an empty string is part of every name"
        raise ConfigError(problem, fix="Remove it.", key=key, value=words)
