"""Finds the keys of a source that were not read, and refuses or warns of those that matter."""

from __future__ import annotations

import difflib
import math
import re
from collections.abc import Iterable, Iterator
from typing import Any

from optim_factory.config.hyperparams import SECTIONS, TrainHyperParams
from optim_factory.config.ignoring import is_ignored, refuse
from optim_factory.config.interpolation import referred_keys
from optim_factory.config.merging import ROOT
from optim_factory.config.provenance import Reading, as_error_of
from optim_factory.config.tree import Deferred, Document, KeyPath, children, lookup
from optim_factory.config.values import field_types
from optim_factory.errors import ConfigError, did_you_mean, folded, warn
from optim_factory.frameworks.base import Dialect
from optim_factory.frameworks.source import Source, ignore_name, name_of
from optim_factory.frameworks.vocabulary import is_noise_schedule, speaks_of_optimizer

# Other frameworks' names for settings: no typos of a dialect's keys, but surely meant to be read.
_COMMON_SETTINGS = frozenset(
    {"lr", "learning_rate", "min_lr", "lr_min", "betas", "adam_eps", "adam_epsilon", "optimizer"}
    | {"clip_grad", "max_grad_norm", "lr_scheduler", "lr_scheduler_type", "warmup_ratio"}
    | {"warmup_steps", "num_warmup_steps", "lr_warmup_steps", "num_training_steps"}
)
_GENERIC_WORDS = frozenset({"args", "d", "splits", "width"})
# These arguments only pick a kernel, or hold a scheduler's own step count.
_HARMLESS_ARGUMENTS = frozenset(
    {"fused", "foreach", "legacy_fusion", "set_grad_none", "fp32_optimizer_states"}
    | {"last_batch_iteration"}
)
# Hydra's own keys, and the copy of the file that wall-x keeps in a saved config.
_NOT_SETTINGS = ("defaults", "hydra", "_raw_yaml")


def passed_over(source: Source) -> list[KeyPath]:
    """The unread keys. A section of which nothing is read stands for all that it holds."""
    used = _used(source)
    opened = _around(used)

    def walk(path: KeyPath) -> Iterator[KeyPath]:
        for key in children(lookup(source.data, path)):
            if (inner := (*path, key)) not in used:
                yield from walk(inner) if inner in opened else [inner]

    return list(walk(()))


def judge(source: Source, paths: list[KeyPath], verdict: str, dialect: Dialect | None) -> None:
    """Refuses each key under `paths` that is surely meant to be read, and warns if it may be."""

    def visit(path: KeyPath, value: Any, is_in_suspect: bool = False) -> None:
        name = ignore_name(path, dialect.heading if dialect else ())
        is_idle = dialect and dialect.is_idle(name_of(path[-1]), value)
        if is_idle or is_ignored(name) or is_noise_schedule(value):
            return
        advice = _advice(dialect, path, value) if dialect else ""
        advice = advice or _beside_read_keys(source, path, value)
        if advice and not source.origins.get(path, source.origins[()]).is_declared:
            error = ConfigError(verdict, fix=advice, value=value)
            refuse(name, as_error_of(source.entry(path), error))
        elif not (advice or is_in_suspect or speaks_of_optimizer(path)):
            for key, item in children(value).items():
                visit((*path, key), item)
        elif not _is_off(value):
            source.warn(path, f"{verdict}. {advice}".rstrip())

    for path in paths:
        around = (path[:depth] for depth in range(1, len(path)))
        visit(path, lookup(source.data, path), any(map(speaks_of_optimizer, around)))


def judge_beside_root(document: Document) -> None:
    """Judges the keys that stand beside `hyperparams`, and records them as passed over."""
    if ROOT not in document.data or len(document.data) == 1:
        return
    source = Source(document)
    source.read[ROOT,] = source.entry((ROOT,))
    paths, verdict = passed_over(source), f"is outside {ROOT}, so it is not read"
    # A program's own resolver may read any of the other keys without our seeing it.
    if not any(isinstance(leaf, Deferred) for leaf in _leaves(document.data[ROOT])):
        for kind in SECTIONS:
            if (kind,) in paths and _is_misplaced_section(source, kind):
                fix, place = f"Move it to {ROOT}.{kind}.", source.entry((kind,)).place
                refuse(kind, ConfigError(verdict, fix=fix, key=kind, source=place))
        judge(source, [path for path in paths if path[0] not in _NOT_SETTINGS], verdict, None)
    for message in source.warnings:
        warn(message)
    reading = Reading(source.place, tuple(source.entry(path).label for path in paths))
    origin = document.origins[()]._replace(reading=reading)
    document.origins |= {(): origin, (ROOT,): origin}


def _is_misplaced_section(source: Source, kind: str) -> bool:
    """A `scheduler` counts only with keys of ours: it may be a diffusion model's or a cluster's."""
    section = source.data[kind]
    if _is_off(section) or repr(section) == repr(lookup(source.data, (ROOT, kind))):
        return False
    has_our_keys = children(section).keys() & SECTIONS[kind].known_keys()
    return kind == "optimizer" or (bool(has_our_keys) and not is_noise_schedule(section))


def _advice(dialect: Dialect, path: KeyPath, value: Any) -> str:
    """The fix for an unread key among the dialect's keys or beside their section, or ""."""
    name = name_of(path[-1])
    if value is None or name in dialect.companions:
        return ""
    if path[:-1] == dialect.heading:
        return _near_miss(name, dialect) or _only_ours(name, value)
    if len(path) > 1:
        return ""
    return f"Put it under {dialect.section}." if name in dialect.specs else _only_ours(name, value)


def _beside_read_keys(source: Source, path: KeyPath, value: Any) -> str:
    """The fix for an unread key in an optimizer's section, such as `optimizer.params`, or ""."""
    section = path[:-1]
    is_read = any(each[:-1] == section for each in source.read)
    is_harmless = _is_off(value) or name_of(path[-1]) in _HARMLESS_ARGUMENTS
    if is_harmless or not (is_read and section and speaks_of_optimizer(section[:1])):
        return ""
    return f"Remove it. {did_you_mean(path[-1], source.sought[section])}".rstrip()


def _is_off(value: Any) -> bool:
    if isinstance(value, dict):
        return not value or any(_is_off(value[key]) for key in value.keys() & {"enable", "enabled"})
    if isinstance(value, str | list):
        return not value or folded(value) in ("false", "no", "off", "none", "null")
    return value is None or value is False or (isinstance(value, float) and value == math.inf)


def _used(source: Source) -> set[KeyPath]:
    """The keys that were read, and those that they refer to or are aliases of."""
    used, waiting = set(source.read), list(source.read)
    while waiting:
        for leaf in _leaves(lookup(source.data, waiting.pop())):
            fresh = referred_keys(leaf) - used
            used |= fresh
            waiting += fresh
    sections = _around(used)
    for path, origin in reversed(source.origins.items()):  # An anchor stands above its aliases.
        if origin.anchors and (path in sections or used & {path, *_around([path])}):
            used.update(origin.anchors)
    return used


def _around(paths: Iterable[KeyPath]) -> set[KeyPath]:
    return {path[:length] for path in paths for length in range(len(path))}


def _leaves(value: Any) -> list[Any]:
    if isinstance(value, dict | list):
        return [leaf for item in children(value).values() for leaf in _leaves(item)]
    return [value]


def _only_ours(key: str, value: Any) -> str:
    """The fix for a key of our own format, or "". A word such as `mode` may be any program's."""
    if key in _GENERIC_WORDS or (key == "precision" and re.search(r"\d", str(value))):
        return ""
    paths = [key] if key in field_types(TrainHyperParams) and key not in SECTIONS else []
    for kind, section in SECTIONS.items():
        if key in section.known_keys() and (kind == "optimizer" or "_" in key):
            paths.append(f"{kind}.{key}")
    return f"Set {paths[0]} in a later source or an override." if paths else ""


def _near_miss(key: str, dialect: Dialect) -> str:
    spelled = folded(key).replace("-", "_")
    cutoff = min(0.87, 0.999 - 1 / max(len(spelled), 4))  # Allows one typo, even in a short key.
    names = [*dialect.plain_keys(), *dialect.lacking]
    # With a word more, as in `eval_global_batch_size`, it is another setting and not a typo.
    words = f"_{spelled.replace('.', '_')}_"
    names = [name for name in names if spelled == name or f"_{name}_" not in words]
    if near := difflib.get_close_matches(spelled[:100], names, n=1, cutoff=cutoff):
        return f"Did you mean {near[0]!r}?"
    if spelled not in _COMMON_SETTINGS:
        return ""
    near = difflib.get_close_matches(spelled, dialect.plain_keys(), n=4, cutoff=0)
    return f"Its nearest keys are {', '.join(near)}. Another trainer may have other defaults too."
