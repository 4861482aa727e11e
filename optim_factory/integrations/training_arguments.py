"""Where transformers' `TrainingArguments` and a config disagree."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Iterator

from optim_factory.config import TrainHyperParams, load_config
from optim_factory.config.hyperparams import SECTIONS
from optim_factory.config.provenance import origins_of
from optim_factory.errors import ConfigError

_LOOP_ARGUMENTS = {
    "num_epoch": "num_train_epochs",
    "batch_size_per_gpu": "per_device_train_batch_size",
    "gradient_accumulation_steps": "gradient_accumulation_steps",
    "seed": "seed",
}
# Arguments that may ask for what we lack, by the section that overrules them, and harmless values.
_CHOICES: dict[str, dict[str, object]] = {
    "optimizer": {
        "optim": "adamw_torch",
        "optim_args": None,
        "optim_target_modules": None,
        "adafactor": False,
    },
    "scheduler": {"lr_scheduler_type": "linear", "lr_scheduler_kwargs": None},
}


def conflicts(config: TrainHyperParams, args: object) -> Iterator[str]:
    """What one side has set and the other overrules."""
    args = copy.copy(args)
    vars(args)["deepspeed"] = None  # Its file is checked apart.
    for kind, choices in _CHOICES.items():
        given = {name: getattr(args, name) for name in choices if getattr(args, name, None)}
        if not _is_comparable(given, args, config):
            ours = getattr(getattr(config, kind), f"{kind}_type")
            theirs = ", ".join(f"{name}={getattr(v, 'value', v)!r}" for name, v in given.items())
            yield f"{kind}.{kind}_type: the config's {ours!r} holds, not {theirs}"
            vars(args).update({name: choices[name] for name in given})
    yield from _overruled(config, args)


def _translated(arguments: object) -> TrainHyperParams:
    """These only serve a comparison, so a subclass's own arguments need no warning."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)
        return load_config(arguments, dialect="hf")


def _is_comparable(choices: dict[str, object], args: object, config: TrainHyperParams) -> bool:
    """Whether we can follow them, with a rule whose keys mean what the config's do."""
    named = {name: getattr(value, "value", value) for name, value in choices.items()}
    try:
        theirs = _translated({"learning_rate": vars(args)["learning_rate"], **named})
    except ConfigError:
        return False
    alike = "adamw", "sgd", "adagrad", config.optimizer.optimizer_type
    return theirs.optimizer.optimizer_type in alike


def _overruled(config: TrainHyperParams, args: object) -> Iterator[str]:
    theirs, defaults = _translated(args), _translated({})
    for kind in SECTIONS:
        ours, unset = vars(getattr(config, kind)), vars(getattr(defaults, kind))
        for key, value in vars(getattr(theirs, kind)).items():
            is_expected = key == "num_training_steps" or (key == "max_grad_norm" and not value)
            default = unset.get(key, getattr(type(getattr(theirs, kind)), key, None))
            if not is_expected and value not in (default, ours.get(key)):
                yield f"{kind}.{key}: the config's {ours.get(key)!r} holds, not {value!r}"
    origins = origins_of(config)
    for key, name in _LOOP_ARGUMENTS.items():
        if not origins[(key,)].is_default and getattr(config, key) != getattr(theirs, key):
            yield f"{key}: {name}={getattr(args, name)} holds, not {getattr(config, key)}"
