"""Names to config classes and builders, for optimizers and for schedules."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from importlib.metadata import entry_points
from typing import Any, TypeVar

from optim_factory.errors import ConfigError, did_you_mean, folded, warn

Class = TypeVar("Class", bound=type)
Builder = TypeVar("Builder", bound=Callable[..., Any])


class _NameTakenError(ValueError):
    name = ""


class Registry:
    """The types of one kind.

    Other packages' entry points load when a config names one of them, or a type that is not known.
    """

    def __init__(self, kind: str) -> None:
        self.kind, self._group = kind, f"optim_factory.{kind}s"
        self.classes: dict[str, type[Any]] = {}
        self.class_of_dotted_names: type[Any] | None = None
        """The config class of every unregistered name such as `torch.optim.RMSprop`."""
        self._builders: dict[str, Callable[..., Any]] = {}
        self.rules: set[Callable[..., Any]] = set()
        """The entries that `register_rule` has put in the place of a builder."""
        self._plugins_loaded = False
        self._failures: list[str] = []
        self._rivals: dict[str, str] = {}
        """For each name that was taken when a plug-in claimed it, that plug-in's module."""

    def register_config(self, *names: str) -> Callable[[Class], Class]:
        """Decorates a config dataclass.

        Args:
            names: The values of `optimizer_type` or `scheduler_type` that select it.
        """
        return self._decorator(self.classes, names, inspect.isclass, "a class")

    def register_builder(self, *names: str) -> Callable[[Builder], Builder]:
        """Decorates a builder.

        An optimizer's takes torch's parameter groups and the config, and returns an `Optimizer`. A
        schedule's takes the config, and returns a function from the update to a multiplier.

        Args:
            names: The type names that it builds.
        """
        return self._decorator(self._builders, names, callable, "callable")

    def names(self) -> list[str]:
        """Every registered type name, sorted."""
        self._load_plugins()
        return sorted(self.classes)

    def spelling(self, name: str) -> str:
        """The registered name that a config's `name` spells in any letter case, or else `name`."""
        if name not in self.classes:
            name = next((known for known in self.names() if folded(known) == folded(name)), name)
        if not self._plugins_loaded and name in self._plugin_names:
            self._load_plugins()
        if name in self._rivals:
            problem = (
                f"the plug-in {self._rivals[name]!r} claims this name, which already belongs to "
                f"{self.classes[name].__module__}"
            )
            fix = "Register the plug-in's type under another name, or uninstall the plug-in."
            raise ConfigError(problem, fix=fix, key=f"{self.kind}.{self.kind}_type", value=name)
        return name

    def config_class(self, name: str) -> type[Any]:
        if name not in self.classes:
            self._load_plugins()
        if name in self.classes:
            return self.classes[name]
        if self.class_of_dotted_names and "." in name.strip("."):
            return self.class_of_dotted_names
        names = self.names()
        fix = (
            f"Use one of {', '.join(names)}, or add it with @register_{self.kind}_config. On the "
            "command line, `optim-factory --import MODULE` loads your own types."
        )
        hint = did_you_mean(name.lower(), names)
        raise self._error(name, f"no such {self.kind}", f"{hint} {fix}".strip())

    def nearest_class(self, cls: type[Any]) -> type[Any] | None:
        """`cls` if it is registered, or else its nearest registered base."""
        known = [*self.classes.values(), self.class_of_dotted_names]
        return next((base for base in cls.__mro__ if base in known), None)

    def builder(self, name: str) -> Callable[..., Any]:
        """What was registered to build this type: a function, a rule or an optimizer class."""
        if name not in self._builders:
            self._load_plugins()
        if name in self._builders:
            return self._builders[name]
        self.config_class(name)
        fix = f"Decorate a function with @register_{self.kind}({name!r})."
        raise self._error(name, "has a config class but no builder", fix)

    def rule(self, name: str) -> Any:
        """The class that `register_rule` gave this name, or None."""
        if name not in self._builders:
            self._load_plugins()
        entry = self._builders.get(name)
        return entry if isinstance(entry, type) and entry in self.rules else None

    def _error(self, name: str, problem: str, fix: str) -> ConfigError:
        fix = " ".join([fix, *self._failures])  # A plug-in that failed may have had the name.
        return ConfigError(problem, fix=fix, key=f"{self.kind}.{self.kind}_type", value=name)

    def _decorator(
        self, table: dict[str, Any], names: tuple[str, ...], fits: Callable[[Any], bool], what: str
    ) -> Callable[[Any], Any]:
        if not names or not all(isinstance(name, str) and name.strip() for name in names):
            raise ValueError(f"Register under one or more non-empty names, not {names!r}.")

        def register(entry: Any) -> Any:
            if not fits(entry):
                raise TypeError(f"{entry!r} cannot be registered: it is not {what}.")
            if taken := next((name for name in names if name in table), None):
                error = _NameTakenError(
                    f"The {self.kind} name {taken!r} is taken by {table[taken]!r}. Register yours "
                    f"under another name, and set {self.kind}_type to that."
                )
                error.name = taken
                raise error
            table.update(dict.fromkeys(names, entry))
            return entry

        return register

    @functools.cached_property
    def _plugin_names(self) -> set[str]:
        return entry_points(group=self._group).names

    def _load_plugins(self) -> None:
        if self._plugins_loaded:
            return
        self._plugins_loaded = True
        for plugin in entry_points(group=self._group):
            taken = set(self.classes)
            try:
                plugin.load()  # Importing it runs its decorators.
            except Exception as error:
                message = f"The {self.kind} plug-in {plugin.value!r} failed to load: {error!r}."
                self._failures.append(message)
                name = error.name if isinstance(error, _NameTakenError) else plugin.name
                if name in taken:
                    self._rivals[name] = plugin.value
                warn(message)


OPTIMIZERS = Registry("optimizer")
SCHEDULERS = Registry("scheduler")

register_optimizer_config = OPTIMIZERS.register_config
register_optimizer = OPTIMIZERS.register_builder
registered_optimizers = OPTIMIZERS.names
register_scheduler_config = SCHEDULERS.register_config
register_scheduler = SCHEDULERS.register_builder
registered_schedulers = SCHEDULERS.names
