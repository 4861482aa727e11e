"""From a command-line argument to the user's module, or to a model without its weights."""

from __future__ import annotations

import contextlib
import functools
import importlib
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import nn
from typer.core import TyperGroup

from optim_factory._compat import model_from_config
from optim_factory.cli.reporting import CommandError, require
from optim_factory.plan.structure.networks import as_module

_FORMS = "MODEL is module:function, file.py:function, or a Hugging Face model's name or folder."


def load_model(spec: str, *, meta: bool, dtype: str | None) -> nn.Module:
    """Builds the model that `spec` names. A Hugging Face model's weights are never read."""
    with contextlib.redirect_stdout(sys.stderr):  # What the user's code prints would spoil JSON.
        model = _build(spec, meta)
    return model.to(getattr(torch, dtype)) if dtype else model


def _build(spec: str, meta: bool) -> nn.Module:
    is_callable = ":" in spec and not Path(spec).exists()
    build = _imported(spec) if is_callable else _from_transformers(spec)
    try:
        with torch.device("meta") if meta else contextlib.nullcontext():
            model = build()
    except Exception as error:
        fix = "It must take no arguments." if isinstance(error, TypeError) else ""
        if meta and "meta" in str(error).lower():
            fix = "Pass --no-meta to build it with real weights."
        raise CommandError(f"Building {spec} raised {_named(error)}. {fix}".strip()) from None
    try:
        return as_module(model)
    except TypeError:
        raise CommandError(
            f"{spec} must return a torch.nn.Module, or a dict or a list of modules and parameters, "
            f"not {type(model).__name__}."
        ) from None


class ImportsFirst(TyperGroup):
    """Takes the program's option `--import` after the command too."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        imports, others, words = [], [], iter(args)
        for word in words:
            if word == "--import" and (module := next(words, None)):
                imports += [word, module]
            elif word.startswith("--import="):
                imports.append(word)
            else:  # What follows `--` belongs to a training script.
                others += [word, *words] if word == "--" else [word]
        return super().parse_args(ctx, [*imports, *others])


def import_module(name: str) -> ModuleType:
    """Imports the user's module by its name, or by the path of its file."""
    file = Path(name).resolve() if name.endswith(".py") else None
    if file and not file.is_file():
        raise CommandError(f"There is no file {name}.")
    sys.path.insert(0, str(file.parent if file else Path.cwd()))  # As Python itself does.
    try:
        with contextlib.redirect_stdout(sys.stderr):
            module = importlib.import_module(file.stem if file else name)
    except Exception as error:
        raise CommandError(f"Importing {name} raised {_named(error)}.") from None
    if file and Path(getattr(module, "__file__", None) or "").resolve() != file:
        raise CommandError(f"Another module is already called {file.stem}. Rename {name}.")
    return module


def _imported(spec: str) -> Callable[[], Any]:
    name, _, attribute = spec.rpartition(":")
    try:
        found: Any = functools.reduce(getattr, attribute.split("."), import_module(name))
    except (AttributeError, CommandError) as error:
        raise CommandError(f"{str(error).rstrip('.')}. {_FORMS}") from None
    if isinstance(found, nn.Module | torch.Tensor | dict | list | tuple):
        return lambda: found
    if not callable(found):
        raise CommandError(f"{spec} is neither callable nor a model. {_FORMS}")
    return found  # type: ignore[no-any-return]


def _from_transformers(name: str) -> Callable[[], Any]:
    if name.endswith(".py"):
        raise CommandError(f"Say which function in the file builds the model: {name}:function.")
    transformers = require("transformers", f"Reading {name!r} as a Hugging Face model")
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    except Exception as error:
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        raise CommandError(f"Cannot read a model's config from {name}: {cause}. {_FORMS}") from None
    if isinstance(dtype := getattr(config, "dtype", None), str):
        config.torch_dtype = dtype  # An older transformers reads it only by this name.
    classes = (getattr(transformers, each, None) for each in config.architectures or ())
    cls = next(filter(None, classes), None)

    def build() -> object:
        auto = functools.partial(transformers.AutoModel.from_config, trust_remote_code=False)
        model = model_from_config(cls, config) if cls else auto(config)
        model.tie_weights()  # Some releases skip this on the meta device.
        return model

    return build


def _named(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).rstrip('.')}"
