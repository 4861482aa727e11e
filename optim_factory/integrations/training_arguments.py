"""Where transformers' `TrainingArguments` and a config disagree."""

from __future__ import annotations

import copy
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
    for kind, choices in _CHOICES.items():
        given = {name: getattr(args, name) for name in choices if getattr(args, name, None)}
        if not _can_follow(given, args):
            ours = getattr(getattr(config, kind), f"{kind}_type")
            theirs = ", ".join(f"{name}={getattr(v, 'value', v)!r}" for name, v in given.items())
            yield f"{kind}.{kind}_type: the config's {ours!r} holds, not {theirs}"
            vars(args).update({name: choices[name] for name in given})
    yield from _overruled(config, args)


def _can_follow(choices: dict[str, object], args: object) -> bool:
    named = {name: getattr(value, "value", value) for name, value in choices.items()}
    try:
        load_config({"learning_rate": vars(args)["learning_rate"], **named}, dialect="hf")
    except ConfigError:
        return False
    return True


def _overruled(config: TrainHyperParams, args: object) -> Iterator[str]:
    theirs, defaults = load_config(args, dialect="hf"), load_config({}, dialect="hf")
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
