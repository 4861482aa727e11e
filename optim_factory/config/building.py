"""Turns merged sources into a validated `TrainHyperParams`."""

from __future__ import annotations

from typing import Any

from optim_factory.config.classes import ClassConfig
from optim_factory.config.hyperparams import SECTIONS, TrainHyperParams
from optim_factory.config.merging import ROOT, own_origins, resolve_own
from optim_factory.config.provenance import blame, remember
from optim_factory.config.scheduler import SchedulerConfig
from optim_factory.config.tree import Document, KeyPath, children, lookup
from optim_factory.config.values import build, field_types, under, unknown_key
from optim_factory.errors import ConfigError


def resolved(merged: Document) -> Document:
    """The `hyperparams` section of merged sources, with every `${...}` replaced by its value."""
    origins = own_origins(merged)
    with blame(origins):
        data = _as_section(resolve_own(merged.data, (ROOT,)), ROOT)
    classes = {path[1:]: cls for path, cls in merged.classes.items() if path[:1] == (ROOT,)}
    return Document(data, origins, classes)


def unknown_top_level_key(config: Document) -> ConfigError | None:
    """The error for the first key that the top level does not have, if there is one."""
    known = field_types(config.classes.get((), TrainHyperParams))
    if (key := next((key for key in config.data if key not in known), None)) is None:
        return None
    error = unknown_key(key, config.data[key], [*field_types(TrainHyperParams), ROOT])
    if key == ROOT:
        error.fix = f"Keys and overrides start inside `{ROOT}`: leave it out."
        return error
    if isinstance(config.data[key], dict):
        error.fix += (
            f" In a larger file, put the optimizer and the scheduler under `{ROOT}:`, or pass "
            "section='.' to read only them."
        )
    for kind, section in SECTIONS.items():
        if (meant := "learning_rate" if key == "lr" else key) in section.known_keys():
            error.fix = f"Did you mean '{kind}.{meant}'?"
    return error


def build_config(config: Document) -> TrainHyperParams:
    """The config objects for a `resolved` document. They remember where each key was set."""
    data, origins = config.data, config.origins
    # A group could build its own schedule, but would not know its class or its source file.
    for index, group in children(lookup(data, ("optimizer", "lr_groups"))).items():
        if isinstance(keys := lookup(group, ("scheduler",)), dict):
            with under(f"optimizer.lr_groups[{index}]"):
                path = ("optimizer", "lr_groups", index, "scheduler")
                group["scheduler"] = _build_section(config, path, keys)
    for kind in SECTIONS:
        keys = _as_section(data.get(kind, {}), kind)
        if kind == "scheduler" and _wants_no_decay(config, keys):
            keys = keys | {"scheduler_type": "constant"}
        data[kind] = _build_section(config, (kind,), keys)
        for key in keys.keys() - field_types(type(data[kind])).keys():
            if key in getattr(data[kind], "args", ()):  # It went to another package's class.
                origins[kind, "args"] = origins[kind, "args", key] = origins[kind, key]
    built: TrainHyperParams = build(config.classes.get((), TrainHyperParams), data)
    remember(built, origins)
    return built


def _wants_no_decay(config: Document, keys: dict[str, Any]) -> bool:
    """Whether the optimizer is schedule-free, and the scheduler's `keys` ask for no curve."""
    optimizer, origins = config.data["optimizer"], config.origins
    stated = {key for key in keys if not origins.get(("scheduler", key), origins[()]).is_default}
    is_plain = stated <= field_types(SchedulerConfig).keys() - {"scheduler_type"}
    return is_plain and isinstance(optimizer, ClassConfig) and optimizer.is_schedule_free()


def _build_section(config: Document, path: KeyPath, keys: dict[str, Any]) -> Any:
    """Leaves out a config object's defaults, which a later change of type must not inherit."""
    kind = path[-1]
    origins = {key[-1]: at for key, at in config.origins.items() if key and key[:-1] == path}
    defaults = {key for key, at in origins.items() if at.is_default} - {f"{kind}_type"}
    stated = {key: value for key, value in keys.items() if key not in defaults}
    return SECTIONS[kind].build(stated, config.classes.get(path), origins)


def _as_section(value: object, key: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        fix = "Write its keys under it, indented."
        if key in SECTIONS and isinstance(value, str):
            fix = f"Write `{key}_type: {value:.40}` under it, indented."
        raise ConfigError("expected a section", fix=fix, key=key, value=value)
    return value
