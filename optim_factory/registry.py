"""Names to config classes and builders, for optimizers and for schedules."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Callable
from importlib.metadata import entry_points
from typing import Any, TypeVar

from optim_factory.errors import ConfigError, did_you_mean

Class = TypeVar("Class", bound=type)
Builder = TypeVar("Builder", bound=Callable[..., Any])


class Registry:
    """The types of one kind. Other packages' entry points load when a name is first missed."""

    def __init__(self, kind: str) -> None:
        self.kind = kind
        self.classes: dict[str, type[Any]] = {}
        self._builders: dict[str, Callable[..., Any]] = {}
        self._plugins_loaded = False

    def register_config(self, *names: str) -> Callable[[Class], Class]:
        """Decorates the config dataclass that these type names select."""
        return self._decorator(self.classes, names, inspect.isclass, "a class")

    def register_builder(self, *names: str) -> Callable[[Builder], Builder]:
        """Decorates the builder of these type names."""
        return self._decorator(self._builders, names, callable, "callable")

    def names(self) -> list[str]:
        """Every registered type name, sorted."""
        self._load_plugins()
        return sorted(self.classes)

    def config_class(self, name: str) -> type[Any]:
        if name not in self.classes and name not in (names := self.names()):
            fix = f"Use one of {', '.join(names)}, or add it with @register_{self.kind}_config."
            hint = did_you_mean(name.lower(), names)
            raise self._error(name, f"no such {self.kind}", f"{hint} {fix}".strip())
        return self.classes[name]

    def nearest_class(self, cls: type[Any]) -> type[Any] | None:
        """`cls` if it is registered, or else its nearest registered base."""
        return next((base for base in cls.__mro__ if base in self.classes.values()), None)

    def builder(self, name: str) -> Callable[..., Any]:
        if name not in self._builders:
            self._load_plugins()
        if name not in self._builders:
            self.config_class(name)
            fix = f"Decorate a function with @register_{self.kind}({name!r})."
            raise self._error(name, "has a config class but no builder", fix)
        return self._builders[name]

    def _error(self, name: str, problem: str, fix: str) -> ConfigError:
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
                raise ValueError(f"The {self.kind} name {taken!r} is taken by {table[taken]!r}.")
            table.update(dict.fromkeys(names, entry))
            return entry

        return register

    def _load_plugins(self) -> None:
        if self._plugins_loaded:
            return
        self._plugins_loaded = True
        for plugin in entry_points(group=f"optim_factory.{self.kind}s"):
            try:
                plugin.load()  # Importing it runs its decorators.
            except Exception as error:
                message = f"The {self.kind} plugin {plugin.value!r} failed to load: {error!r}"
                warnings.warn(message, stacklevel=2)


OPTIMIZERS = Registry("optimizer")
SCHEDULERS = Registry("scheduler")

register_optimizer_config = OPTIMIZERS.register_config
register_optimizer = OPTIMIZERS.register_builder
registered_optimizers = OPTIMIZERS.names
register_scheduler_config = SCHEDULERS.register_config
register_scheduler = SCHEDULERS.register_builder
registered_schedulers = SCHEDULERS.names
