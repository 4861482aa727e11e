"""A part of a config whose keys depend on a registered type, and the choice of its class."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

from optim_factory.config.scheduler import SchedulerConfig
from optim_factory.config.settings import check_fields, type_name
from optim_factory.config.subclassing import ensure_dataclass
from optim_factory.config.tree import Origin
from optim_factory.config.values import build, coerce, field_types, under
from optim_factory.errors import ConfigError, logger, warn
from optim_factory.registry import SCHEDULERS, Registry


class Section(NamedTuple):
    """The optimizer's section, or a schedule's."""

    registry: Registry
    base: type[Any]

    def known_keys(self) -> set[str]:
        """The keys of every registered type."""
        names = [name for name, cls in self.registry.classes.items() if issubclass(cls, self.base)]
        return {key for name in names for key in field_types(self.config_class(name))}

    def config_class(self, name: str) -> type[Any]:
        cls = self.registry.config_class(name)
        if not issubclass(cls, self.base):
            raise ConfigError(
                f"{cls.__name__} is not a config class",
                fix=f"Derive it from {self.base.__name__}.",
                key=f"{self.registry.kind}.{self.registry.kind}_type",
                value=name,
            )
        ensure_dataclass(cls)
        return cls

    def type_of(self, config: object) -> str:
        """The type name of a config object. An unregistered class must not pass for the default."""
        cls, kind = type(config), self.registry.kind
        if cls is not self.base and not self.registry.nearest_class(cls):
            raise ConfigError(
                f"{cls.__name__} is not a registered {kind} config",
                fix=f"Decorate it with @register_{kind}_config, or derive it from one that is.",
                key=kind,
            )
        with under(kind):
            return type_name(config, self.registry)

    def first_keys(self) -> set[str]:
        """The keys that `save_config` has written in every release. Later ones are keyword-only."""
        return {field.name for field in dataclasses.fields(self.base) if not field.kw_only}

    def build(
        self,
        data: Mapping[str, Any],
        given_class: type | None = None,
        origins: Mapping[str, Origin] | None = None,
    ) -> Any:
        """A section as the class that its type selects, or as the user's own subclass of that."""
        kind = self.registry.kind
        type_key = f"{kind}_type"
        if given_class and not issubclass(given_class, self.base):
            problem = f"a {given_class.__name__} has no {kind} settings"
            raise ConfigError(problem, fix=f"Pass a kind of {self.base.__name__}.", key=kind)
        with under(f"{kind}.{type_key}"):
            name = coerce(data.get(type_key, getattr(self.base, type_key)), str).strip()
        name = self.registry.spelling(name)
        cls = self.config_class(name)
        is_unregistered = given_class not in self.registry.classes.values()
        if given_class and is_unregistered and issubclass(given_class, cls):
            cls = given_class

        if not data.keys() <= field_types(cls).keys():
            self.registry.names()  # The key may be a plugin's.
        origins = {key: (origins or {}).get(key, Origin("")) for key in (type_key, *data)}
        with under(kind):
            data = self._without_other_types(cls, name, data, origins)
            config = build(cls, {**data, type_key: name})
            check_fields(config)  # A user's __post_init__ may not call ours.
            config.mark_given(data)
        return config

    def _without_other_types(
        self, cls: type[Any], name: str, data: Mapping[str, Any], origins: Mapping[str, Origin]
    ) -> dict[str, Any]:
        """Drops the keys that an earlier type left behind. Any other type's key is an error."""
        kind, own = self.registry.kind, field_types(cls)
        others = [key for key in data if key not in own and key in self.known_keys()]
        kept = {key: value for key, value in data.items() if key not in others}
        for key in others:
            at, hint = origins[key], _replacement(key, own)
            if not at.is_written_out and cls.claim_key(name, kept, key, data[key]):
                continue
            dropped = f"{at.place}: {kind}.{key} is dropped, since {name} has no such key. {hint}"
            if at.layer < origins[f"{kind}_type"].layer:
                logger.warning(dropped.strip())
            elif at.is_composed or at.is_written_out:
                warn(dropped.strip())
            else:
                problem = f"is a key of another {kind}, and {name} would not read it"
                fix = hint or (
                    f"Remove it, or set the {kind}_type that it is meant for. If {name} is your "
                    "own type, declare the key in its config class."
                )
                raise ConfigError(problem, fix=fix, key=key, value=data[key])
        return kept


SCHEDULER_SECTION = Section(SCHEDULERS, SchedulerConfig)


def _replacement(key: str, own: Mapping[str, Any]) -> str:
    """Points from `muon_lr` to `learning_rate`, and from `adamw_betas` to `betas`."""
    bare = key.removeprefix("adamw_").removeprefix("muon_")
    meant = "learning_rate" if bare == "lr" else bare
    return f"Did you mean {meant!r}?" if meant in own else ""
