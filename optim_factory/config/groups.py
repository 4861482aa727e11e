"""The keys of one entry of `lr_groups`."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from dataclasses import KW_ONLY, MISSING, dataclass
from typing import Any

from optim_factory.config.scheduler import SchedulerConfig
from optim_factory.config.sections import SCHEDULER_SECTION
from optim_factory.config.settings import Settings, at_most_one, refuse_blanks, setting
from optim_factory.config.values import coerce, field_types, is_none, under
from optim_factory.errors import ConfigError


@dataclass
class LRGroupConfig(Settings):
    """Parameters with their own settings and schedule. Each selector that is given must hold."""

    name: str = setting(MISSING, "The group's name: unique, and not `base`.")
    lr: float | None = setting(
        None, "The group's absolute learning rate. Omitted: inherited.", ge=0
    )
    include: list[str] = setting([], "Case-sensitive substrings of the parameters' names.")
    fail_on_empty: bool = setting(True, "Whether a group that gets no parameter is an error.")
    weight_decay: float | None = setting(
        None, "The group's weight decay. Omitted: inherited.", ge=0
    )
    include_1d: bool = setting(False, "Also take the vectors that no other group selects.")
    _: KW_ONLY
    match: list[str] = setting(
        [], "Regexes, matched from the start of a parameter's name.", regex=True
    )
    roles: list[str] = setting(
        [],
        "Selects parameters by their role in the model.",
        choices=("embedding", "head", "matrix", "vector"),
    )
    lr_scale: float | None = setting(
        None, "Multiplies the learning rates that the group inherits.", ge=0
    )
    adamw_lr: float | None = setting(
        None, "Under Muon, the absolute learning rate of the group's AdamW parameters.", ge=0
    )
    start_step: int = setting(0, "The group trains from this update on, counted from 0.", ge=0)
    stop_step: int | None = setting(None, "The group stops training at this update.", gt=0)
    scheduler: SchedulerConfig | None = setting(
        None, "The group's own `scheduler` section. Omitted: the run's."
    )
    state_dtype: str | None = setting(
        None, "How the group's moments are stored. Omitted: inherited.", choices=("auto", "int8")
    )
    weight_average: bool | None = setting(
        None, "False keeps no average of the group's weights. Omitted: inherited."
    )
    settings: dict[str, Any] = setting(
        {}, "Keys of the rule, such as `betas`. A file writes them straight into the group."
    )

    @classmethod
    def fields_from_file(cls, data: Mapping[str, Any]) -> dict[str, Any]:
        """Moves the rule's keys to `settings`, where the optimizer's config checks them."""
        fields = {key: value for key, value in data.items() if key in field_types(cls)}
        if flat := {key: value for key, value in data.items() if key not in fields}:
            with under("settings"):
                fields["settings"] = coerce(fields.get("settings", {}), dict) | flat
        return fields | _long_forms(fields)

    def __post_init__(self) -> None:
        for key, value in _long_forms(vars(self)).items():
            self._respell(key, value)
        super().__post_init__()
        if self.name.strip() in ("", "base"):
            problem = "a group needs a name, and `base` is kept for the ungrouped parameters"
            raise ConfigError(problem, fix="Choose another.", key="name", value=self.name)
        for key in ("include", "match"):
            refuse_blanks(self, key)
        at_most_one(self, "lr", "lr_scale")
        if self.stop_step is not None and self.stop_step <= self.start_step:
            problem = f"is not after start_step ({self.start_step}), so the group would never train"
            raise ConfigError(problem, fix="Raise it.", key="stop_step", value=self.stop_step)
        if not self.settings:  # Otherwise one of them may be a misspelt selector.
            self._refuse_no_selector()

    def with_settings(self, settings: dict[str, Any]) -> LRGroupConfig:
        """The group with its `settings` as the optimizer's config has checked and spelled them."""
        self._refuse_no_selector()
        # A change goes into a copy, since this object may be part of another config too.
        group = self if settings == self.settings else copy.copy(self)
        object.__setattr__(group, "settings", settings)
        return group

    def _refuse_no_selector(self) -> None:
        if not (self.include or self.include_1d or self.match or self.roles):
            fix = "List parts of the parameters' names, or give `match` or `roles`."
            raise ConfigError("selects nothing", fix=fix, key="include", value=self.include)


OWN_GROUP_KEYS = tuple(key for key in field_types(LRGroupConfig) if key != "settings")
"""The keys that a file's group has under every optimizer type."""


def _long_forms(fields: Mapping[str, Any]) -> dict[str, Any]:
    """A single regex as a list, and a schedule's keys as the class that its type selects."""
    found: dict[str, Any] = {}
    if isinstance(match := fields.get("match"), str):
        found["match"] = [match]
    if isinstance(scheduler := fields.get("scheduler"), Mapping):
        found["scheduler"] = SCHEDULER_SECTION.build(scheduler)
    elif isinstance(scheduler, str) and not is_none(scheduler):
        fix = f"Write `scheduler_type: {scheduler:.40}` under it, indented."
        raise ConfigError("expected a section", fix=fix, key="scheduler", value=scheduler)
    return found
