"""What a dialect is made of."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from optim_factory.config.settings import Settings, setting
from optim_factory.config.values import choose, under
from optim_factory.errors import ConfigError


def key(default: Any, **limits: Any) -> Any:
    """One of a framework's settings, with that framework's default."""
    return setting(default, "", **limits)


@dataclass
class Dialect(Settings):
    """A framework's settings under their own names, and their translation into ours."""

    section: ClassVar[str] = ""
    """The heading that the settings are under, if any."""
    lacking: ClassVar[Mapping[str, tuple[Any, ...]]] = {}
    """Settings that we cannot follow, each with the values besides null that are harmless."""
    companions: ClassVar[frozenset[str]] = frozenset()
    """Keys about other things that show whose file this is."""

    def translate(self) -> dict[str, Any]:
        """The same settings in our own format."""
        raise NotImplementedError

    def one_of(self, name: str, options: Mapping[str, Any] | tuple[str, ...], kind: str) -> str:
        """The optimizer or schedule that the key `name` picks; an error where we lack it."""
        try:
            with under(name):
                return choose(getattr(self, name), list(options))
        except ConfigError as error:
            error.problem = f"optim-factory has no such {kind}"
            error.fix += f" {how_to_register(kind)}"
            raise

    def not_above(self, name: str, limit: str) -> None:
        if getattr(self, name) > getattr(self, limit):
            problem = f"is above {limit} = {getattr(self, limit)}"
            raise ConfigError(problem, fix="Lower it.", key=name, value=getattr(self, name))


def how_to_register(kind: str) -> str:
    return (
        f"To bring your own, register it with @register_{kind}_config and @register_{kind}, "
        f"remove this setting, and select it with the override {kind}.{kind}_type=NAME."
    )


def muon_with_jordan_coefficients(**keys: Any) -> dict[str, Any]:
    """The Muon that MindSpeed-MM and LLaMA-Factory ship."""
    return {"optimizer_type": "muon", "ns_coefficients": "jordan", **keys}
