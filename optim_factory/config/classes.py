"""The config of another package's optimizer class, named by a dotted path or registered."""

from __future__ import annotations

import difflib
import importlib
import inspect
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from torch.optim import Optimizer

from optim_factory.config.groups import OWN_GROUP_KEYS
from optim_factory.config.optimizer import OptimizerConfig
from optim_factory.config.provenance import stated_keys
from optim_factory.config.settings import setting
from optim_factory.config.values import coerce, under
from optim_factory.errors import ConfigError, did_you_mean, warn
from optim_factory.registry import OPTIMIZERS

MODULES = (
    "torch.optim",
    "bitsandbytes.optim",
    "heavyball",
    "prodigyopt",
    "pytorch_optimizer",
    "schedulefree",
    "timm.optim",
    "torchao.optim",
)
"""The only modules that a config can have imported."""

_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


@dataclass
class ClassConfig(OptimizerConfig):
    """Another package's optimizer, with groups, clipping, skipping and schedules around it."""

    build_only_keys = ("args",)
    registered_class: ClassVar[type[Optimizer] | None] = None

    learning_rate: float = setting(
        1e-4, "The class's `lr` argument. Omitted: the class's own default.", ge=0
    )
    weight_decay: float | None = setting(
        None, "The class's `weight_decay` argument. Omitted: the class's own default.", ge=0
    )
    args: dict[str, Any] = setting({}, "The class's other arguments, by name.")

    def __post_init__(self) -> None:
        super().__post_init__()
        cls = self.optimizer_class()
        known, takes_any = _arguments(cls)
        with under("args"):
            self._respell("args", {key: _checked(cls, key, v) for key, v in self.args.items()})
        if missing := [k for k, p in known.items() if p.default is p.empty and k not in self.args]:
            raise ConfigError(
                f"{cls.__name__} needs this argument",
                fix="Add it under `args`.",
                key=f"args.{missing[0]}",
            )
        if self.weight_decay is not None and "weight_decay" in self.args:
            fix = "Keep one of them."
            raise ConfigError(
                "is in `args` too", fix=fix, key="weight_decay", value=self.weight_decay
            )
        decays = [self.weight_decay, *(group.weight_decay for group in self.lr_groups or ())]
        if any(decays) and not (takes_any or "weight_decay" in known):
            raise ConfigError(
                f"{cls.__name__} has no weight decay", fix="Remove the key.", key="weight_decay"
            )

    @classmethod
    def claim_key(cls, name: str, keys: dict[str, Any], key: str, value: Any) -> bool:
        """Moves a key such as `betas` into `args`, if the class has that argument."""
        if key not in _arguments(cls.registered_class or _import_class(name))[0]:
            return False
        with under("args"):
            args = coerce(keys.get("args", {}), dict)
        if key in args:
            fix = f"Set args.{key} alone."
            raise ConfigError("is in `args` too", fix=fix, key=key, value=value)
        keys["args"] = {**args, key: value}
        return True

    def _derive_defaults(self) -> None:
        """An unstated learning rate is the class's own. That of Adadelta and Prodigy is 1."""
        if "learning_rate" in stated_keys(self):
            return
        inits = (vars(base).get("__init__") for base in self.optimizer_class().__mro__[:-1])
        named = (inspect.signature(init).parameters.get("lr") for init in inits if init)
        own = next((each.default for each in named if each), None)
        if isinstance(own, int | float):
            self._default_to("learning_rate", float(own))

    def optimizer_class(self) -> type[Optimizer]:
        return self.registered_class or _import_class(self.optimizer_type)

    def is_schedule_free(self) -> bool:
        """Such a class averages its iterates in place of a decay, and so has two modes."""
        return all(hasattr(self.optimizer_class(), mode) for mode in ("train", "eval"))

    def _checked_values(self, given: dict[str, Any], fields: dict[str, str]) -> dict[str, Any]:
        """A group's keys are arguments of the class."""
        try:
            own = replace(self, lr_groups=None, args={**self.args, **given})
        except ConfigError as error:
            error.key = error.key.removeprefix("args.")
            if error.key in given and not error.fix.startswith("Did"):
                error.fix = f"{did_you_mean(error.key, OWN_GROUP_KEYS)} {error.fix}".lstrip()
            raise
        return {key: own.args[key] for key in given}

    def __reduce_ex__(self, protocol: Any) -> Any:
        """No module holds the class that `register_optimizer_class` makes, so it goes by name."""
        usual = super().__reduce_ex__(2)
        is_generated = vars(type(self)).get("registered_class")
        return (blank_config, (self.optimizer_type,), *usual[2:]) if is_generated else usual


def register_optimizer_class(name: str, cls: type[Optimizer]) -> None:
    """Makes an optimizer class a type, whose arguments stand under the key `args`.

    Args:
        name: The value of `optimizer_type` that selects it.
        cls: A `torch.optim.Optimizer` class that takes parameter groups first, and `lr` by name.
    """
    if not (isinstance(cls, type) and issubclass(cls, Optimizer)):
        raise TypeError(f"{cls!r} cannot be registered: it is not an Optimizer class.")
    body = {"registered_class": cls, "__doc__": f"`{cls.__module__}.{cls.__qualname__}`."}
    body["__module__"] = cls.__module__
    OPTIMIZERS.register_config(name)(type(f"{cls.__name__}Config", (ClassConfig,), body))
    OPTIMIZERS.register_builder(name)(cls)


OPTIMIZERS.class_of_dotted_names = ClassConfig


def blank_config(name: str) -> ClassConfig:
    """What a pickle calls to make the config of a registered class."""
    cls: type[ClassConfig] = OPTIMIZERS.config_class(name)
    return cls.__new__(cls)  # type: ignore[no-any-return]


def _import_class(name: str) -> type[Optimizer]:
    def refusal(problem: str, fix: str) -> ConfigError:
        return ConfigError(problem, fix=fix.strip(), key="optimizer_type", value=name)

    home = next((module for module in MODULES if name.startswith(f"{module}.")), None)
    if home is None:
        raise refusal(
            "a config may import an optimizer only from a short list of packages",
            f"Name a class in {', '.join(MODULES)}, or call register_optimizer_class first.",
        )
    package = home.partition(".")[0]
    try:
        found: Any = importlib.import_module(home)
    except Exception as error:  # A package that does not fit its torch raises all sorts.
        if isinstance(error, ModuleNotFoundError) and error.name == package:
            raise refusal(f"{package} is not installed", f"Run: pip install {package}") from None
        raise refusal(f"{home} cannot be imported ({error!r})", "Reinstall it.") from error
    for part in name.removeprefix(f"{home}.").split("."):
        inside = inspect.ismodule(found) and f"{found.__name__}.".startswith(f"{home}.")
        members = vars(found) if inside else {}
        if part not in members:
            classes = [key for key, member in members.items() if _is_optimizer_class(member)]
            raise refusal(f"{home} has no such class", did_you_mean(part, classes))
        found = members[part]
    if not _is_optimizer_class(found):
        raise refusal("is not an optimizer class", "Name a subclass of torch.optim.Optimizer.")
    return found  # type: ignore[no-any-return]


def _is_optimizer_class(value: object) -> bool:
    return isinstance(value, type) and issubclass(value, Optimizer) and value is not Optimizer


def _arguments(cls: type[Optimizer]) -> tuple[dict[str, inspect.Parameter], bool]:
    """The class's named arguments except `params` and `lr`, and whether it takes `**kwargs`."""
    parameters = list(inspect.signature(cls).parameters.values())
    named = {p.name: p for p in parameters[1:] if p.kind not in _VARIADIC and p.name != "lr"}
    return named, any(p.kind is p.VAR_KEYWORD for p in parameters)


def _checked(cls: type[Optimizer], key: str, value: Any) -> Any:
    """An argument as the type of its default, where a file could spell that another way."""
    known, takes_any = _arguments(cls)
    if key in ("lr", "params"):
        fix = "Set `learning_rate` beside `args`." if key == "lr" else "Remove it."
        raise ConfigError(
            "is passed to the class by build_optimizer", fix=fix, key=key, value=value
        )
    if key not in known:
        # Many classes take **kwargs, and drop in silence what they do not know.
        if not takes_any or difflib.get_close_matches(key, known, cutoff=0.85):
            fix = did_you_mean(key, known) or f"It takes {', '.join(known)}."
            raise ConfigError(f"{cls.__name__} has no such argument", fix=fix, key=key, value=value)
        warn(f"optimizer.args.{key} is not among the named arguments of {cls.__name__}.")
        return value
    with under(key):
        return _like(value, known[key].default)


def _like(value: Any, default: Any) -> Any:
    if isinstance(default, tuple) and isinstance(value, list | tuple):
        return tuple(_like(item, default[0] if default else None) for item in value)
    if isinstance(default, tuple) and isinstance(value, str):
        return coerce(value, tuple[float, ...])
    if isinstance(value, str) and isinstance(default, bool | float):
        return coerce(value, type(default))
    return coerce(value, int | float) if isinstance(value, str) and type(default) is int else value
