"""The whole config, and the choice of each section's class."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from optim_factory.config.optimizer import OptimizerConfig
from optim_factory.config.provenance import warn
from optim_factory.config.scheduler import SchedulerConfig
from optim_factory.config.settings import Settings, check_fields, setting, type_name
from optim_factory.config.subclassing import ensure_dataclass
from optim_factory.config.values import build, coerce, field_types, under
from optim_factory.errors import ConfigError
from optim_factory.registry import OPTIMIZERS, SCHEDULERS, Registry


class Section(NamedTuple):
    """One of the two parts of a config whose keys depend on a registered type."""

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


SECTIONS = {
    "optimizer": Section(OPTIMIZERS, OptimizerConfig),
    "scheduler": Section(SCHEDULERS, SchedulerConfig),
}


@dataclass
class TrainHyperParams(Settings):
    """An optimizer, its schedule, and the numbers that a training loop reads beside them."""

    num_epoch: int = setting(1, "Passes over the data.", ge=1)
    batch_size_per_gpu: int = setting(1, "Samples per device and forward pass.", ge=1)
    gradient_accumulation_steps: int = setting(1, "Forward passes per update.", ge=1)
    seed: int = setting(42, "The run's seed.", ge=0)
    optimizer: OptimizerConfig = field(
        default_factory=lambda: OPTIMIZERS.classes["adamw"](),
        metadata={"doc": "The update rule and its groups."},
    )
    scheduler: SchedulerConfig = field(
        default_factory=lambda: SCHEDULERS.classes["cosine"](),
        metadata={"doc": "The learning-rate schedule."},
    )

    def __post_init__(self) -> None:
        for kind in SECTIONS:
            if isinstance(data := getattr(self, kind), Mapping):
                setattr(self, kind, build_section(kind, data))
        super().__post_init__()


def build_section(
    kind: str, data: Mapping[str, Any], *, given_class: type | None = None, place: str = ""
) -> Any:
    """A section as the class that its type selects, or as the user's own subclass of that."""
    section, type_key = SECTIONS[kind], f"{kind}_type"
    if given_class and not issubclass(given_class, section.base):
        problem = f"a {given_class.__name__} has no {kind} settings"
        raise ConfigError(problem, fix=f"Pass a kind of {section.base.__name__}.", key=kind)
    with under(f"{kind}.{type_key}"):
        name = coerce(data.get(type_key, getattr(section.base, type_key)), str).strip()
    name = section.registry.spelling(name)
    cls = section.config_class(name)
    is_unregistered = given_class not in section.registry.classes.values()
    if given_class and is_unregistered and issubclass(given_class, cls):
        cls = given_class

    own = field_types(cls)
    if not data.keys() <= own.keys():
        section.registry.names()  # The key may be a plugin's.
    others = [key for key in data if key not in own and key in section.known_keys()]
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


def _replacement(key: str, own: Mapping[str, Any]) -> str:
    """Points from `betas` to `adamw_betas`, and back."""

    def stem(name: str) -> str:
        bare = name.removeprefix("adamw_").removeprefix("muon_")
        return "learning_rate" if bare == "lr" else bare

    same = [name for name in own if stem(name) == stem(key)]
    return f" (use {' or '.join(same)})" if same else ""
