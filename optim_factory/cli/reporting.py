"""How a command fails and warns: one message on standard error, and no traceback."""

from __future__ import annotations

import contextlib
import importlib
import warnings
from collections.abc import Iterator
from types import ModuleType

import torch
import typer

from optim_factory.errors import ConfigError


class CommandError(Exception):
    """Something that the user can put right. The message says how."""


_USERS_ERRORS = (CommandError, ConfigError, OSError, UnicodeError, torch.OutOfMemoryError)


@contextlib.contextmanager
def reported(
    *, strict: bool = False, errors: tuple[type[Exception], ...] = _USERS_ERRORS
) -> Iterator[None]:
    """Prints each warning and error as a message. Under `strict`, a warning fails the command."""
    shown: set[str] = set()

    def show(message: Warning | str, *_: object, **__: object) -> None:
        if str(message) not in shown:
            shown.add(str(message))
            _say("warning", typer.colors.YELLOW, message)

    with warnings.catch_warnings():
        warnings.simplefilter("always", UserWarning)
        warnings.showwarning = show
        try:
            yield
        except BrokenPipeError:  # The reader has seen enough, and typer leaves quietly.
            raise
        except errors as error:
            _say("error", typer.colors.RED, error)
            raise typer.Exit(1) from None
    if strict and shown:
        raise typer.Exit(1)


def require(package: str, purpose: str) -> ModuleType:
    """Imports an optional package."""
    try:
        return importlib.import_module(package)
    except ImportError as error:
        message = f"{purpose} needs {package} ({error}). Run: pip install {package}"
        raise CommandError(message) from None


def _say(level: str, color: str, message: object) -> None:
    typer.echo(f"{typer.style(level, fg=color, bold=True)}: {message}", err=True)
