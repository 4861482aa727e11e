"""Writes a config in our own format, so that it loads back equal."""

from __future__ import annotations

import json
import shutil
import uuid
from pathlib import Path
from typing import Any

import yaml

from optim_factory.config.files import scalar
from optim_factory.config.hyperparams import TrainHyperParams
from optim_factory.config.sources import plain
from optim_factory.config.tree import Interpolation
from optim_factory.errors import ConfigError


def to_yaml(config: TrainHyperParams) -> str:
    """A loaded config as YAML, with every key written out."""
    return yaml.dump(plain(config), Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def to_json(config: TrainHyperParams) -> str:
    """A loaded config as JSON, with every key written out."""
    return json.dumps(plain(config), indent=2, default=_text_of) + "\n"


def write(config: TrainHyperParams, path: Path) -> None:
    """Writes a temporary file and renames it, so that a failure leaves the old file whole."""
    target = path.expanduser().resolve()
    text = to_json(config) if target.suffix.lower() == ".json" else to_yaml(config)
    if target.exists() and not target.is_file():
        target.write_text(text, encoding="utf-8")  # A pipe or a device cannot be replaced.
        return
    draft = target.with_name(f".{target.name}.{uuid.uuid4().hex}")
    try:
        draft.write_text(text, encoding="utf-8")
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def _text_of(value: object) -> str:
    if not isinstance(value, Interpolation):
        raise ConfigError("cannot be written to a file", fix="Use plain data.", value=value)
    return value.text


class _Dumper(yaml.SafeDumper):
    def represent_data(self, data: Any) -> yaml.Node:
        if isinstance(data, list):
            is_flat = not any(isinstance(item, dict | list) for item in data)
            return self.represent_sequence("tag:yaml.org,2002:seq", data, flow_style=is_flat)
        if data is None or isinstance(data, dict | int | float):
            return super().represent_data(data)
        text = data if isinstance(data, str) else _text_of(data)
        is_word = text.isidentifier() and scalar(text) == text
        return self.represent_scalar("tag:yaml.org,2002:str", text, None if is_word else "'")
