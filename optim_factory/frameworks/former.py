"""How to get back what the first release made of a source whose reading has been corrected."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Iterator

from optim_factory.config.hyperparams import SECTIONS
from optim_factory.config.settings import default_of
from optim_factory.config.tree import Document
from optim_factory.errors import ConfigError
from optim_factory.frameworks.base import Dialect, Keys
from optim_factory.frameworks.source import Source


def former_overrides(document: Document, then: type[Dialect], now: Keys) -> tuple[str, ...]:
    """The overrides that turn the translation `now` into that of the dialect `then`."""
    data = {key: value for key, value in document.data.items() if key != "deepspeed"}
    try:
        old = then.of(Source(dataclasses.replace(document, data=data))).translate()
    except ConfigError:  # That release refused it, so it wrote no checkpoint.
        return ()
    return tuple(line for kind in SECTIONS for line in _overrides(kind, old[kind], now[kind]))


def _overrides(kind: str, old: Keys, new: Keys) -> Iterator[str]:
    fields = dataclasses.fields(SECTIONS[kind].config_class(old[f"{kind}_type"]))
    for key, default in ((field.name, default_of(field)) for field in fields):
        if (value := old.get(key, default)) != new.get(key, default):
            yield f"{kind}.{key}={value if isinstance(value, str) else json.dumps(value)}"
