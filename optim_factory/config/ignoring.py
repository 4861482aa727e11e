"""Errors about what we cannot follow or read, which `ignore` accepts one by one."""

from __future__ import annotations

import contextlib
import contextvars
import shlex
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from optim_factory.errors import ConfigError, logger, warn

_IGNORED = contextvars.ContextVar("ignored", default=frozenset[str]())


@contextlib.contextmanager
def ignoring(names: Iterable[str] | None) -> Iterator[None]:
    """Inside this context, the errors with these names are logged and not raised."""
    names = [names] if isinstance(names, str) else names or ()
    token = _IGNORED.set(_IGNORED.get().union(map(_plain, names)))
    try:
        yield
    finally:
        _IGNORED.reset(token)


def is_ignored(name: str) -> bool:
    return _plain(name) in _IGNORED.get()


def refuse(name: str, error: ConfigError) -> None:
    """Raises the error and says how to ignore it, unless the user has already ignored `name`."""
    if not is_ignored(name):
        way = f"pass ignore=[{name!r}], or --ignore {shlex.quote(name)}"
        error.fix = f"{error.fix} To load the config without this setting, {way}.".lstrip()
        raise error
    logger.info("%s is ignored, as asked.", name)


class Remark(NamedTuple):
    """A problem in a source, which a reader can collect and report later if it turns out to matter.

    With a `name` it is an error that `ignore` accepts, and without one a warning.
    """

    place: str
    problem: str
    fix: str = ""
    name: str = ""

    def __str__(self) -> str:
        return f"{self.place}: {self.problem}. {self.fix}".rstrip()

    def report(self) -> None:
        if self.name:
            refuse(self.name, ConfigError(self.problem, fix=self.fix, source=self.place))
        else:
            warn(str(self))


def _plain(name: str) -> str:
    """`--use-mup` is `use_mup`, and `$ARGS` is `ARGS`."""
    return str(name).strip().lstrip("-$").replace("-", "_")
