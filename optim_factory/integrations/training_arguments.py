"""Lays a config over transformers' `TrainingArguments`. It imports none of transformers."""

from __future__ import annotations

import copy
import dataclasses
import inspect
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

from torch import nn

from optim_factory.config import MatrixKeys, OptimizerConfig, TrainHyperParams
from optim_factory.config.classes import ClassConfig
from optim_factory.config.hyperparams import SECTIONS
from optim_factory.config.provenance import blame, origins_of, remember, stated, stated_keys
from optim_factory.config.settings import Settings, default_of
from optim_factory.config.tree import KeyPath, Origin
from optim_factory.config.values import field_types
from optim_factory.errors import ConfigError, listed, logger, warn
from optim_factory.frameworks.dialects.hf import HuggingFace
from optim_factory.frameworks.vocabulary import speaks_of_optimizer
from optim_factory.loading import load_config, load_on_top
from optim_factory.plan import make_plan
from optim_factory.registry import OPTIMIZERS
from optim_factory.rules.adamw import AdamWConfig

_Arguments = type("TrainingArguments", (dict,), {})
"""A dict whose type name errors show as their source."""

_NAMES = {*field_types(HuggingFace), *HuggingFace.lacking} - {"deepspeed"}
"""The arguments that are read. The Trainer checks that DeepSpeed's file agrees with them."""

_CHOICES = {
    "optimizer": {"optim", "adafactor", "use_muon", *HuggingFace.lacking},
    "scheduler": {"lr_scheduler_type", "lr_scheduler_kwargs"},
}
"""The arguments that pick a section's type."""

_LOOP_ARGUMENTS: dict[str, str] = {
    key: field.name
    for field in dataclasses.fields(HuggingFace)  # type: ignore[arg-type]
    if (key := field.metadata.get("gives")) in field_types(TrainHyperParams)
}
"""For each top-level key of a config, such as `seed`, the argument that it is read from."""

_WARMUP = "num_warmup_steps", "warmup_ratio"
_OVERRULING = {
    "learning_rate": ("learning_rate", "muon_lr"),
    "weight_decay": ("weight_decay", "muon_weight_decay"),
    **dict.fromkeys(("adam_beta1", "adam_beta2"), ("betas", "adamw_betas")),
    "adam_epsilon": ("eps", "adamw_eps"),
    "max_grad_norm": ("max_grad_norm", "enable_grad_clip"),
    **dict.fromkeys(("optim", *HuggingFace.lacking), ("optimizer_type",)),
    "lr_scheduler_type": ("scheduler_type",),
    **dict.fromkeys(("warmup_steps", "warmup_ratio"), _WARMUP),
    **{name: (key,) for key, name in _LOOP_ARGUMENTS.items()},
}
"""For an argument, the config keys that overrule it: the one it is read into, then any others."""


def over_arguments(config: TrainHyperParams, args: object) -> TrainHyperParams:
    """The config, with each key that it leaves out taken from a `TrainingArguments`."""
    return load_on_top(base_for(config, _translated(args, config)), config)


def base_for(config: TrainHyperParams, theirs: TrainHyperParams) -> TrainHyperParams:
    """The Trainer's translated settings, without those that do not fit `config`'s types."""
    _check_loop_keys(config, theirs)
    unfit = set(_unfit_keys(theirs, config))
    base = unstated(theirs, lambda path: path in unfit)
    if _needs_no_schedule(config):
        return load_on_top(base, {"scheduler": {"scheduler_type": "constant"}})
    return base


def unstated(config: TrainHyperParams, is_left_out: Callable[[KeyPath], bool]) -> TrainHyperParams:
    """A copy in which some keys count as left out, so that `load_on_top` passes over them."""
    origins, config = origins_of(config), copy.deepcopy(config)
    left_out = {key: at._replace(is_default=True) for key, at in origins.items() if key}
    remember(config, origins | {key: at for key, at in left_out.items() if is_left_out(key[:2])})
    return config


def with_edits(
    config: TrainHyperParams, before: TrainHyperParams, after: TrainHyperParams
) -> TrainHyperParams:
    """`config`, and on top of it what the program has assigned to `after`, a copy of `before`."""

    def edited(old: Settings, new: Settings) -> dict[str, Any]:
        changed = (key for key in stated_keys(new) if getattr(new, key) != vars(old).get(key, ...))
        return {key: getattr(new, key) for key in {*changed, *new.given_keys()} - SECTIONS.keys()}

    sections = {kind: edited(getattr(before, kind), getattr(after, kind)) for kind in SECTIONS}
    if not ((loop := edited(before, after)) or any(sections.values())):
        return config
    new = {kind for kind, keys in sections.items() if f"{kind}_type" in keys}
    return load_on_top(unstated(config, lambda path: path[0] in new), loop | sections)


def refuse_search(
    names: Collection[str], config: TrainHyperParams, args: object, model: nn.Module
) -> None:
    """Refuses a search over arguments that would not reach the run."""
    for name, reason in (*_overruled(names, config, args), *_hidden(names, config, model)):
        raise ConfigError(
            f"the search varies this argument, but it has no effect, since {reason}",
            fix="Leave the key out of optim_config, or have hp_space assign the trial's value to "
            "the key in trainer.optim_config and leave the argument out.",
            key=name,
            source="hyperparameter_search",
        )


def _hidden(
    names: Collection[str], config: TrainHyperParams, model: nn.Module
) -> Iterator[tuple[str, str]]:
    """The arguments that reach no parameter, since each is in a group with its own value."""
    for name, key in (("learning_rate", "lr"), ("weight_decay", "weight_decay")):
        groups = {g.name for g in (config.optimizer.lr_groups or []) if getattr(g, key) is not None}
        if name in names and groups:
            plans = make_plan(model, config.optimizer, strict=False).params.values()
            if all(plan.group in groups for plan in plans):
                yield name, f"every parameter is in a group with its own {key}"


def report_unused(config: TrainHyperParams, args: Any) -> None:
    """Warns of the arguments that were changed from their defaults and do not reach the run."""
    fields = dataclasses.fields(args)
    changed = [f.name for f in fields if f.init and getattr(args, f.name) != default_of(f)]
    given = [name for name in changed if getattr(args, name)]
    values = vars(config) | vars(config.scheduler) | vars(config.optimizer)
    # Under the llamafactory command, the config holds a translation of these very arguments.
    translated = {key for key, at in _written(config).items() if at.reading}
    for name, reason in _overruled(given, config, args):
        key = _OVERRULING[name][0]
        if key not in translated and values.get(key) != getattr(args, name):
            logger.warning(f"TrainingArguments.{name} is not used, since {reason}.")
    bases = [cls for cls in type(args).__mro__ if cls.__name__ == "TrainingArguments"]
    known = _NAMES.union(field.name for cls in bases[-1:] for field in dataclasses.fields(cls))
    if own := [name for name in given if name not in known and speaks_of_optimizer((name,))]:
        warn(
            f"ConfiguredTrainer does not read {listed(own)} of {type(args).__name__}. If that is "
            "meant for the optimizer or the schedule, express it in optim_config."
        )


def _translated(args: object, config: TrainHyperParams) -> TrainHyperParams:
    arguments = {name: getattr(args, name) for name in _NAMES if hasattr(args, name)}
    if "learning_rate" in stated_keys(config.optimizer) or _takes_no_learning_rate(config):
        arguments["learning_rate"] = config.optimizer.learning_rate  # `lr_start` is a share of it.
    for kind, names in _CHOICES.items():
        choices = {name: arguments.pop(name) for name in names & arguments.keys()}
        arguments |= _choices_that_hold(kind, choices, config)
    theirs = _read(arguments)
    # Users set `max_grad_norm=0` to leave the clipping to the optimizer, not to turn it off.
    is_off = not theirs.optimizer.max_grad_norm
    return unstated(theirs, lambda path: is_off and path == ("optimizer", "max_grad_norm"))


def _read(arguments: dict[str, Any]) -> TrainHyperParams:
    return load_config(_Arguments(arguments), dialect="hf")


def _choices_that_hold(
    kind: str, choices: dict[str, Any], config: TrainHyperParams
) -> dict[str, Any]:
    """The arguments that pick a type, or none of them where the config picks another type."""
    key, section = f"{kind}_type", getattr(config, kind)
    if kind == "scheduler" and _needs_no_schedule(config):
        return {}
    try:
        theirs = getattr(_read({"learning_rate": 1.0, **choices}), kind)
    except ConfigError as error:
        if (at := stated(section).get(key)) is None:
            error.fix = f"Change this argument, or overrule it with {kind}.{key} in optim_config."
        elif not at.reading and _picked_type(kind, choices) == getattr(section, key):
            error.fix = "Remove this argument, and write its settings in optim_config."
        else:
            return {}
        raise
    if key not in stated_keys(section) or getattr(theirs, key) == getattr(section, key):
        return choices
    if kind == "scheduler":
        return {}
    # The config's type still keeps its state in the format and the place that `optim` asks for.
    is_int8 = theirs.state_dtype == "int8"
    if theirs.offload_state:
        return {"optim": "paged_adamw_8bit" if is_int8 else "paged_adamw_32bit"}
    return {"optim": "adamw_8bit"} if is_int8 else {}


def _picked_type(kind: str, choices: dict[str, Any]) -> str | None:
    """The type that the arguments name, apart from the options that they give it."""
    named = {name: choices[name] for name in choices.keys() & {"optim", "lr_scheduler_type"}}
    try:
        return str(getattr(getattr(_read({"learning_rate": 1.0, **named}), kind), f"{kind}_type"))
    except ConfigError:
        return None


def _unfit_keys(theirs: TrainHyperParams, config: TrainHyperParams) -> Iterator[KeyPath]:
    if _needs_no_schedule(config):
        # A schedule-free optimizer needs no decay, but it does need a learning rate and a warm-up.
        kept = () if _sets_own_learning_rate(config) else (*_WARMUP, "lr_start")
        yield from (("scheduler", key) for key in vars(theirs.scheduler) if key not in kept)
    if stated_keys(config.scheduler).intersection(_WARMUP):
        yield "scheduler", "lr_start"  # Starting at 0 is part of the warm-up that was replaced.
    ours = config.optimizer
    if _takes_no_learning_rate(config):
        yield "optimizer", "learning_rate"
    given = ours.args if isinstance(ours, ClassConfig) else {}
    yield from (("optimizer", key) for key in given)
    is_same = ours.optimizer_type == theirs.optimizer.optimizer_type
    if is_same or "optimizer_type" not in stated_keys(ours):
        return
    defaults = _defaults(ours)
    runs_adam = isinstance(ours, AdamWConfig | MatrixKeys)
    has_adams_betas = defaults.get("betas") in ((0.9, 0.999), [0.9, 0.999])
    fits = {
        "betas": runs_adam or has_adams_betas,
        "eps": runs_adam or (has_adams_betas and defaults.get("eps") == 1e-8),
        **dict.fromkeys(
            ("state_dtype", "offload_state"), runs_adam or OPTIMIZERS.rule(ours.optimizer_type)
        ),
        "clip_scope": isinstance(ours, MatrixKeys),  # wall-x's dmuon clips its matrices apart.
    }
    known = defaults.keys() | field_types(OptimizerConfig).keys()
    unfit = (key for key in vars(theirs.optimizer) if not (key in known and fits.get(key, True)))
    yield from (("optimizer", key) for key in unfit)


def _defaults(config: OptimizerConfig) -> dict[str, Any]:
    """The keys that a type takes, with their defaults."""
    if isinstance(config, ClassConfig):
        parameters = inspect.signature(config.optimizer_class()).parameters
        return {name: each.default for name, each in parameters.items()}
    return {field.name: default_of(field) for field in dataclasses.fields(config)}


def _sets_own_learning_rate(config: TrainHyperParams) -> bool:
    """Whether the optimizer finds its own step size, as Prodigy does. Its default `lr` is 1."""
    is_class = isinstance(config.optimizer, ClassConfig)
    lr = _defaults(config.optimizer).get("lr" if is_class else "learning_rate")
    return isinstance(lr, int | float) and lr >= 1


def _takes_no_learning_rate(config: TrainHyperParams) -> bool:
    """Beside dmuon's `muon_lr` and `adamw_lr`, `learning_rate` would only rescale `min_lr`."""
    has_both = stated_keys(config.optimizer) >= {"muon_lr", "adamw_lr"}
    return has_both or _sets_own_learning_rate(config)


def _needs_no_schedule(config: TrainHyperParams) -> bool:
    is_free = isinstance(config.optimizer, ClassConfig) and config.optimizer.is_schedule_free()
    is_stated = "scheduler_type" in stated_keys(config.scheduler)
    return not is_stated and (is_free or _sets_own_learning_rate(config))


def _check_loop_keys(config: TrainHyperParams, theirs: TrainHyperParams) -> None:
    """Refuses a seed, batch size or epoch count that differs: the Trainer already uses its own."""
    saved = {at.layer for at in origins_of(config).values() if at.is_written_out}
    for key, at in _loop_keys(config).items():
        if (value := getattr(config, key)) == getattr(theirs, key):
            continue
        reading = origins_of(theirs)[key,].reading  # Each framework has its own name for it.
        name = reading.theirs[key].key if reading and key in reading.theirs else key
        error = ConfigError(
            f"the Trainer runs with {name} = {getattr(theirs, key)}",
            fix=f"Set the Trainer's {name} to {value}, or remove this key.",
            key=key,
            value=value,
        )
        if at.layer not in saved:
            with blame(config):
                raise error
        if value != getattr(TrainHyperParams, key):
            warn(f"{at.place}: {error}")  # A saved config does not show which keys its user chose.


def _loop_keys(config: TrainHyperParams) -> dict[str, Origin]:
    """The top-level keys that the user wrote, as opposed to another framework's defaults."""
    return {
        key: at
        for key, at in stated(config).items()
        if key in _LOOP_ARGUMENTS
        and not (at.reading and at.reading.theirs.get(key) in at.reading.defaulted)
    }


def _overruled(
    names: Iterable[str], config: TrainHyperParams, args: object
) -> Iterator[tuple[str, str]]:
    """The arguments among `names` that do not reach the run, each with the reason."""
    ours = config.optimizer
    unfit = {key for _, key in _unfit_keys(_translated(args, config), config)}
    written = _written(config)
    for name in names:
        keys = _OVERRULING.get(name, ())
        if key := next((key for key in keys if key in written), None):
            yield name, f"optim_config sets {key} ({written[key].place})"
        elif unfit.intersection(keys[:1]):
            yield name, f"{ours.optimizer_type} does not take it from the arguments"
        elif name == "max_grad_norm" and not getattr(args, name):
            yield name, "0 leaves gradient clipping to optim_config"


def _written(config: TrainHyperParams) -> dict[str, Origin]:
    schedule = stated(config.scheduler)
    written = {key: schedule[key] for key in schedule.keys() & {"scheduler_type", *_WARMUP}}
    written |= stated(config.optimizer) | _loop_keys(config)
    if config.optimizer.enable_grad_clip:
        written.pop("enable_grad_clip", None)
    return written
