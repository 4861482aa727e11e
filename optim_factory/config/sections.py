"""A part of a config whose keys depend on a registered type, and the choice of its class."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from optim_factory.config.scheduler import SchedulerConfig
from optim_factory.config.settings import check_fields, type_name
from optim_factory.config.subclassing import ensure_dataclass
from optim_factory.config.values import build, coerce, field_types, under
from optim_factory.errors import ConfigError, warn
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

    def build(
        self, data: Mapping[str, Any], *, given_class: type | None = None, place: str = ""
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

        own = field_types(cls)
        if not data.keys() <= own.keys():
            self.registry.names()  # The key may be a plugin's.
        others = [key for key in data if key not in own and key in self.known_keys()]
        with under(kind):
            config = build(
                cls, {key: data[key] for key in data if key not in others} | {type_key: name}
            )
            check_fields(config)  # A user's __post_init__ may not call ours.
        config._given = frozenset(data)
        if others:
            dropped = "; ".join(f"{kind}.{key}{_replacement(key, own)}" for key in others)
            warn(f"{place}{place and ': '}{name} ignores these keys of other {kind}s: {dropped}")
        return config


SCHEDULER_SECTION = Section(SCHEDULERS, SchedulerConfig)


def _replacement(key: str, own: Mapping[str, Any]) -> str:
    """Points from `betas` to `adamw_betas`, and back."""

    def stem(name: str) -> str:
        bare = name.removeprefix("adamw_").removeprefix("muon_")
        return "learning_rate" if bare == "lr" else bare

    same = [name for name in own if stem(name) == stem(key)]
    return f" (use {' or '.join(same)})" if same else ""
