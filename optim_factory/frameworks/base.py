"""What a dialect is made of: a table of a framework's keys, and their translation."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, ClassVar

from optim_factory.config.hyperparams import SECTIONS
from optim_factory.config.ignoring import refuse
from optim_factory.config.provenance import as_error_of
from optim_factory.config.settings import check_fields, setting
from optim_factory.config.tree import KeyPath, split_key
from optim_factory.config.values import choose, coerce, field_types, is_none, under
from optim_factory.errors import ConfigError
from optim_factory.frameworks.source import Source, ignore_name

Keys = dict[str, Any]
JORDAN_MUON: Keys = {"optimizer_type": "muon", "ns_coefficients": "jordan"}
"""The Muon that MindSpeed-MM, MindSpeed-LLM, LLaMA-Factory and ms-swift ship."""
_HOW_TO_REGISTER = (
    "To bring your own, register it with @register_{0}_config and @register_{0}, "
    "and select it with the override {0}.{0}_type=NAME."
)


def key(default: Any, gives: str = "", *, at: str = "", minor: bool = False, **limits: Any) -> Any:
    """One of a framework's settings.

    Args:
        default: The framework's own default.
        gives: The key of ours that it is translated to, so that an error in that key can name this
            setting. A top-level key, such as `seed`, takes the value unchanged, and is `minor`.
        at: Its path in the source, where that is not its name.
        minor: It seldom affects the updates, so a value that only running a script would tell is
            an error only where it is `needed`.
        limits: As for `setting`.
    """
    spec = {"gives": gives, "at": at, "minor": minor or len(split_key(gives)) == 1}
    return dataclasses.field(default=default, metadata=setting(0, "", **limits).metadata | spec)


def refused(*harmless: Any) -> Any:
    """A setting that we cannot follow: an error, unless it is null or one of these values."""
    return dataclasses.field(default=None, metadata=key(None).metadata | {"harmless": harmless})


class Table:
    """A framework's settings under their own names. The source records which were taken from it.

    Attributes:
        paths: Where the source has each setting that it gives a value.
        blanks: Where it has each setting whose value is `blank`.
        unknown: For each minor setting whose value could not be read, the error that says why.
    """

    section: ClassVar[str] = ""
    """The heading that the settings may be under."""
    blank: ClassVar[str] = ""
    """A value that leaves a setting to another program, such as DeepSpeed's "auto"."""
    specs: ClassVar[dict[str, Mapping[str, Any]]]
    lacking: ClassVar[list[str]]
    """The settings that are `refused`."""

    def __init_subclass__(cls) -> None:
        fields = dataclasses.fields(dataclasses.dataclass(init=False)(cls))  # type: ignore[arg-type]
        cls.specs = {field.name: field.metadata for field in fields}
        cls.lacking = [name for name, spec in cls.specs.items() if "harmless" in spec]

    def __init__(self, source: Source) -> None:
        self.source = source
        self.heading: KeyPath = (self.section,) if self.section in source.data else ()
        self.paths: dict[str, KeyPath] = {}
        self.blanks: dict[str, KeyPath] = {}
        self.unknown: dict[str, ConfigError] = {}
        with self.blamed():
            if self.heading and not source.keys(self.section):
                with under(self.section):
                    coerce(source.data[self.section], dict)
            for name in self.specs:
                self._take(name)
            for name in self.lacking:
                self._refuse_unless_harmless(name)
            check_fields(self)

    def _take(self, name: str) -> None:
        gives = self.specs[name]["gives"]
        if (path := self.source.find(self.path_of(name))) is None:
            if getattr(self, name) is not None:
                self.set_default(name, getattr(self, name))
                if gives and gives != "scheduler.num_training_steps":
                    self.source.theirs[gives] = self.source.defaulted[self.path_of(name)]
            return
        self.paths[name] = path
        try:
            value = self.source.take(path, gives)
        except ConfigError as error:
            if not self.specs[name]["minor"]:
                raise
            self.unknown[name] = error
            return
        if self.blank and value == self.blank:
            self.blanks[name] = self.paths.pop(name)
        else:
            setattr(self, name, value)

    def _refuse_unless_harmless(self, name: str) -> None:
        value, harmless = getattr(self, name), self.specs[name]["harmless"]
        with under(name):
            if is_none(value) or any(coerce(value, type(each)) == each for each in harmless):
                return
        problem = "changes the optimizer or the schedule in a way that optim-factory lacks"
        self.decline(name, problem, f"Remove it. {_HOW_TO_REGISTER.format('optimizer')}")

    def path_of(self, name: str) -> KeyPath:
        """Where the source has a setting, or would have it."""
        return self.paths.get(name) or (*self.heading, *split_key(self.specs[name]["at"] or name))

    @contextlib.contextmanager
    def blamed(self) -> Iterator[None]:
        """Gives an error about one of the settings the key and the line that the user wrote."""
        try:
            yield
        except ConfigError as error:
            name = next(iter(split_key(error.key)), "")
            if error.source or name not in self.specs:
                error.source = error.source or self.source.entry(split_key(error.key)).place
                raise
            entry = self.source.entry(self.path_of(name), inside=error.key.removeprefix(name))
            raise as_error_of(entry, error) from None

    def needed(self, name: str) -> Any:
        """The value of a minor setting that matters here. Raises if it is unknown."""
        if name in self.unknown:
            raise self.unknown[name]
        return getattr(self, name)

    def set_default(self, name: str, value: Any) -> None:
        """Gives a setting this value if the source omits it or leaves it null."""
        if name not in self.paths or getattr(self, name) is None:
            setattr(self, name, value)
            self.source.defaulted[self.path_of(name)] = self.source.entry(self.path_of(name), value)

    def refusal(self, name: str, problem: str, fix: str) -> ConfigError:
        value = getattr(self, name) if name in self.paths else ...
        return ConfigError(problem, fix=fix, key=name, value=value)

    def decline(self, name: str, problem: str, fix: str) -> None:
        """Refuses a setting that would not take effect. If the user ignores it, it is reset."""
        refuse(ignore_name(self.path_of(name), self.heading), self.refusal(name, problem, fix))
        self.source.ignored.append(self.path_of(name))
        delattr(self, name)

    def one_of(self, name: str, options: Collection[str], kind: str = "optimizer") -> str:
        """The optimizer or schedule that the key `name` picks; an error where we lack it.

        If the user ignores that error, the result is the key's default, or "" if there is none.
        """
        try:
            return choose(getattr(self, name), list(options))
        except ConfigError as error:
            fix = f"{error.fix} {_HOW_TO_REGISTER.format(kind)}"
        self.decline(name, f"optim-factory has no such {kind}", fix)
        return getattr(self, name) or ""

    def not_above(self, limit: str, *names: str) -> None:
        for name in names:
            if getattr(self, name) > getattr(self, limit):
                raise self.refusal(name, f"is above {limit} = {getattr(self, limit)}", "Lower it.")


class Dialect(Table):
    """A table that translates into a whole config."""

    companions: ClassVar[tuple[str, ...]] = ()
    """Keys that are not about the optimizer, but help to recognize the framework."""
    dashes: ClassVar[bool] = False
    """Whether its flags are written with dashes rather than underscores."""
    variant_of: ClassVar[tuple[str, ...]] = ()
    """The dialects whose name also selects this one, for a source that it claims."""

    @classmethod
    def claims(cls, source: Source) -> bool:
        """Whether a source has keys or a program name that only this framework uses."""
        return False

    def is_idle(self, name: str, value: Any) -> bool:
        """Whether an unread key only sounds like an optimizer setting, and needs no warning."""
        return False

    @classmethod
    def plain_keys(cls) -> set[str]:
        """The settings that we read and that a source writes under their own names."""
        return {name for name, spec in cls.specs.items() if not spec["at"]} - {*cls.lacking}

    @classmethod
    def settings(cls) -> set[str]:
        """The keys that are about the optimizer or the schedule."""
        return {name for name, spec in cls.specs.items() if not spec["minor"]} - {*cls.companions}

    def translate(self) -> Keys:
        """The same settings in our own format."""
        loop = {}
        for name, spec in self.specs.items():
            if len(split_key(ours := spec["gives"])) == 1:
                if error := self.unknown.get(name):
                    self.source.warn(self.path_of(name), f"is not read: it {error.problem}.")
                if (value := getattr(self, name)) is not None:
                    loop[ours] = max(1, math.ceil(value)) if ours == "num_epoch" else value
        optimizer, scheduler = self.optimizer_keys(), _with_whole_decay(self.scheduler_keys())
        return loop | {"optimizer": optimizer, "scheduler": scheduler}

    def optimizer_keys(self) -> Keys:
        raise NotImplementedError

    def scheduler_keys(self) -> Keys:
        raise NotImplementedError

    def shares_of_default_horizon(self) -> dict[str, float]:
        """Where the total steps are the default: each scheduler key's fraction of that total."""
        return {}


def _with_whole_decay(keys: Keys) -> Keys:
    """States the absence of a floor and of an early end.

    A run that is resumed with another kind of schedule would otherwise keep those of the old kind.
    """
    known = field_types(SECTIONS["scheduler"].config_class(keys.get("scheduler_type", "cosine")))
    floors = "min_lr", "min_lr_ratio"
    absent = "decay_end_step", *(floors if keys.keys().isdisjoint(floors) else ())
    return {key: None for key in absent if key in known} | keys


def shared_keys(lr: float, weight_decay: float, max_grad_norm: float) -> Keys:
    """The keys that every optimizer has."""
    return {"learning_rate": lr, "weight_decay": weight_decay, "max_grad_norm": max_grad_norm}


def adamw(betas: Sequence[float] = (0.9, 0.999), eps: float = 1e-8) -> Keys:
    """AdamW's keys. Muon has the same for the parameters that it leaves to AdamW."""
    return {"optimizer_type": "adamw", "betas": list(betas), "eps": eps}


def schedule(name: str, total_steps: int | None, **keys: Any) -> Keys:
    """A schedule that warms up from a learning rate of 0."""
    keys = {"scheduler_type": name, "lr_start": 0.0} | keys
    return keys | {"num_training_steps": positive(total_steps)}


def positive(total_steps: int | None) -> int | None:
    """Frameworks write 0 or -1 where the trainer works out the total steps."""
    return max(total_steps or 0, 0) or None
