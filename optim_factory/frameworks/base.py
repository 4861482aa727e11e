"""What a dialect is made of: a table of a framework's keys, and their translation."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

from typing_extensions import Self

from optim_factory.config.ignoring import refuse
from optim_factory.config.provenance import as_error_of
from optim_factory.config.settings import Settings, setting
from optim_factory.config.tree import KeyPath, split_key
from optim_factory.config.values import build, choose, coerce, field_types, is_none, under
from optim_factory.errors import ConfigError
from optim_factory.frameworks.source import Source, ignore_name

Keys = dict[str, Any]


def key(default: Any, gives: str = "", *, at: str = "", **limits: Any) -> Any:
    """One of a framework's settings.

    Args:
        default: The framework's own default.
        gives: The key of ours that it is translated to, so that an error in that key can name this
            setting. A top-level key, such as `seed`, takes the value unchanged.
        at: Its path in the source, where that is not its name.
        limits: As for `setting`.
    """
    checks = setting(default, "", **limits).metadata
    return field(default=default, metadata={**checks, "gives": gives, "at": at})


@dataclass
class Table(Settings):
    """A framework's settings under their own names."""

    sections: ClassVar[tuple[str, ...]] = ()
    """The headings that the settings may be under."""
    lacking: ClassVar[Mapping[str, tuple[Any, ...]]] = {}
    """Settings that we cannot follow, each with the values besides null that are harmless."""
    incidental: ClassVar[frozenset[str]] = frozenset()
    """Settings that seldom matter, so an unknown value is an error only where it is `needed`."""
    blank: ClassVar[str] = ""
    """A value that leaves a setting to another program, such as DeepSpeed's "auto"."""

    source: Source = field(default_factory=Source, init=False, repr=False, compare=False)
    paths: dict[str, KeyPath] = field(default_factory=dict, init=False)
    """Where the source has each setting that it gives a value."""
    blanks: dict[str, KeyPath] = field(default_factory=dict, init=False)
    unknown: dict[str, ConfigError] = field(default_factory=dict, init=False)
    """For each setting whose value could not be read, the error that says why."""

    @classmethod
    def heading(cls, source: Source) -> KeyPath:
        return next(((name,) for name in cls.sections if name in source.data), ())

    @classmethod
    def of(cls, source: Source) -> Self:
        """The table with a source's values. The source records what was taken."""
        table = cls()
        values: Keys = {}
        table.source = source
        with table.blamed():
            if (heading := cls.heading(source)) and not source.keys(*heading):
                with under(heading[0]):
                    coerce(source.data[heading[0]], dict)
            for name in (*field_types(cls), *cls.lacking):
                values |= table._take(name)
            for name, harmless in cls.lacking.items():
                table._refuse_unless_harmless(name, values.pop(name, None), harmless)
            filled = build(cls, values)
        vars(table).update({name: getattr(filled, name) for name in values})
        return table

    def _take(self, name: str) -> Keys:
        source, path = self.source, self.source.find(self.path_of(name))
        gives = self._metadata(name).get("gives")
        if path is None:
            if name not in self.lacking and getattr(self, name) is not None:
                path = self.path_of(name)
                source.defaulted[path] = source.entry(path, getattr(self, name))
                if gives and gives != "scheduler.num_training_steps":
                    source.theirs[gives] = source.defaulted[path]
            return {}
        self.paths[name] = path
        try:
            value = source.value(path)
        except ConfigError as error:
            if name not in self.incidental and not self._gives_top_level_key(name):
                raise
            self.unknown[name], source.read[path] = error, source.entry(path)
            return {}
        source.read[path] = source.entry(path, value)
        if gives:
            source.theirs[gives] = source.read[path]
        if self.blank and value == self.blank:
            self.blanks[name] = self.paths.pop(name)
            return {}
        return {name: value}

    def _refuse_unless_harmless(self, name: str, value: Any, harmless: tuple[Any, ...]) -> None:
        with under(name):
            if is_none(value) or any(coerce(value, type(each)) == each for each in harmless):
                return
        problem = "changes the optimizer or the schedule in a way that optim-factory lacks"
        fix = f"Remove it. {_how_to_register('optimizer')}"
        self._drop(name, ConfigError(problem, fix=fix, key=name, value=value))

    @classmethod
    def _metadata(cls, name: str) -> Mapping[str, Any]:
        return next((each.metadata for each in dataclasses.fields(cls) if each.name == name), {})

    @classmethod
    def _gives_top_level_key(cls, name: str) -> bool:
        return len(split_key(cls._metadata(name).get("gives", ""))) == 1

    def path_of(self, name: str) -> KeyPath:
        """Where the source has a setting, or would have it."""
        inside = split_key(self._metadata(name).get("at") or name)
        return self.paths.get(name) or (*self.heading(self.source), *inside)

    @contextlib.contextmanager
    def blamed(self) -> Iterator[None]:
        """Gives an error about one of the settings the key and the line that the user wrote."""
        try:
            yield
        except ConfigError as error:
            name = next(iter(split_key(error.key)), "")
            if name not in field_types(type(self)) and name not in self.lacking:
                error.source = error.source or self.source.entry(split_key(error.key)).place
                raise
            entry = self.source.entry(self.path_of(name))
            key = entry.key + error.key.removeprefix(name) if not error.source else error.key
            place = self.source.entry(split_key(key)).place
            flag = entry.flag and entry.flag + key.removeprefix(entry.key)
            raise as_error_of(entry._replace(key=key, flag=flag, place=place), error) from None

    def needed(self, name: str) -> Any:
        """The value of an incidental setting that matters here. Raises if it is unknown."""
        if name in self.unknown:
            raise self.unknown[name]
        return getattr(self, name)

    def set_default(self, name: str, value: Any) -> None:
        """Gives an omitted setting a default that depends on other settings."""
        setattr(self, name, value)
        self.source.defaulted[self.path_of(name)] = self.source.entry(self.path_of(name), value)

    def refusal(self, name: str, problem: str, fix: str) -> ConfigError:
        value = getattr(self, name) if name in self.paths else ...
        return ConfigError(problem, fix=fix, key=name, value=value)

    def decline(self, name: str, problem: str, fix: str) -> None:
        """Refuses a setting that would not take effect. If the user ignores it, it is reset."""
        self._drop(name, self.refusal(name, problem, fix))

    def _drop(self, name: str, error: ConfigError) -> None:
        path = self.path_of(name)
        refuse(ignore_name(path, self.heading(self.source)), error)
        self.source.ignored.append(path)
        vars(self).pop(name, None)

    def one_of(self, name: str, options: Collection[str], kind: str) -> str:
        """The optimizer or schedule that the key `name` picks; an error where we lack it.

        If the user ignores that error, the result is the key's default, or "" if there is none.
        """
        try:
            with under(name):
                return choose(getattr(self, name), list(options))
        except ConfigError as error:
            error.problem = f"optim-factory has no such {kind}"
            error.fix += f" {_how_to_register(kind)}"
            self._drop(name, error)
        return getattr(self, name) or ""

    def not_above(self, name: str, limit: str) -> None:
        if getattr(self, name) > getattr(self, limit):
            problem = f"is above {limit} = {getattr(self, limit)}"
            raise ConfigError(problem, fix="Lower it.", key=name, value=getattr(self, name))


@dataclass
class Dialect(Table):
    """A table that translates into a whole config."""

    companions: ClassVar[frozenset[str]] = frozenset()
    """Keys that are not about the optimizer, but help to recognize the framework."""
    dashes: ClassVar[bool] = False
    """Whether its flags are written with dashes rather than underscores."""
    variant_of: ClassVar[tuple[str, ...]] = ()
    """The dialects whose name also selects this one, for a source that it claims."""

    @classmethod
    def claims(cls, source: Source) -> bool:
        """Whether a source has keys or a program name that only this framework uses."""
        return False

    @classmethod
    def is_idle(cls, name: str, value: Any) -> bool:
        """Whether an unread key only sounds like an optimizer setting, and needs no warning."""
        return False

    @classmethod
    def keys(cls) -> set[str]:
        """Every key that the dialect knows."""
        return {*field_types(cls), *cls.lacking, *cls.companions}

    @classmethod
    def plain_keys(cls) -> list[str]:
        """The settings that a source writes under their own names."""
        return [name for name in field_types(cls) if not cls._metadata(name)["at"]]

    @classmethod
    def settings(cls) -> set[str]:
        """The keys that are about the optimizer or the schedule."""
        names = {*field_types(cls), *cls.lacking} - cls.incidental - cls.companions
        return {name for name in names if not cls._gives_top_level_key(name)}

    def translate(self) -> Keys:
        """The same settings in our own format."""
        names = [name for name in field_types(type(self)) if self._gives_top_level_key(name)]
        for name in (name for name in names if name in self.unknown):
            self.source.warn(self.path_of(name), f"is not read: it {self.unknown[name].problem}.")
        given = (name for name in names if getattr(self, name) is not None)
        loop = {self._metadata(name)["gives"]: getattr(self, name) for name in given}
        if "num_epoch" in loop:
            loop["num_epoch"] = max(1, math.ceil(loop["num_epoch"]))
        return loop | {"optimizer": self.optimizer_keys(), "scheduler": self.scheduler_keys()}

    def optimizer_keys(self) -> Keys:
        raise NotImplementedError

    def scheduler_keys(self) -> Keys:
        raise NotImplementedError

    def shares_of_default_horizon(self) -> dict[str, float]:
        """Where the total steps are the default: each scheduler key's fraction of that total."""
        return {}


def _how_to_register(kind: str) -> str:
    return (
        f"To bring your own, register it with @register_{kind}_config and @register_{kind}, "
        f"and select it with the override {kind}.{kind}_type=NAME."
    )


def muon_with_jordan_coefficients(**keys: Any) -> Keys:
    """The Muon that MindSpeed-MM, MindSpeed-LLM, LLaMA-Factory and ms-swift ship."""
    return {"optimizer_type": "muon", "ns_coefficients": "jordan", **keys}
