"""The config that a run last started with, which a resume compares the new config to.

Comparing the config with the optimizer's saved values would not do: a callback or a scheduler may
have changed those, and a later release may have other defaults.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from optim_factory.config.provenance import origins_of, stated_keys
from optim_factory.config.settings import Settings
from optim_factory.config.sources import plain
from optim_factory.optimizer.params.groups import comparable_settings
from optim_factory.optimizer.params.table import Group

Values = dict[str, Any]


def as_json(value: Any) -> Any:
    """The value as a checkpoint gives it back, so that the two can be compared."""
    return json.loads(json.dumps(value, default=repr))


@dataclass
class RunStart:
    """One section of the config, as this process was given it.

    Attributes:
        stated: The keys that a file, an override or a constructor gave.
        overridden: The keys that an override gave.
        recorded: What checkpoints get: `values`, and after a load the saved ones of unstated keys.
        groups: Each parameter group's settings before the run changed any.
    """

    values: Values
    stated: set[str]
    overridden: set[str]
    recorded: Values
    groups: dict[object, Values] = field(default_factory=dict)

    @classmethod
    def of(cls, section: Settings, **stated: Any) -> RunStart:
        """`stated` are further values, from outside the section."""
        keys = stated_keys(section)
        derived = section.derived_keys() - keys
        values = {key: value for key, value in plain(section).items() if key not in derived}
        overridden = {key[0] for key, at in origins_of(section).items() if key and at.is_override}
        values = as_json(values | stated)
        return cls(values, keys | stated.keys(), overridden, values)

    def add_groups(self, groups: Sequence[Group], first: int = 0) -> None:
        """Records the settings that the groups from index `first` on start with."""
        for index in range(first, len(groups)):
            self.set_group(index, groups[index], comparable_settings(groups[index]))

    def set_group(self, index: int, group: Group, settings: Values) -> None:
        self.groups[_group_key(index, group)] = as_json(settings)

    def settings_of(self, index: int, group: Group) -> Values | None:
        return self.groups.get(_group_key(index, group))


def _group_key(index: int, group: Group) -> object:
    return next(iter(group.get("param_names", ())), index)
