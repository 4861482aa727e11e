"""The keys that nobody has read: a list of them all, and a verdict on those that may matter."""

from __future__ import annotations

import difflib
import math
import re
from collections.abc import Iterable, Iterator
from typing import Any

from optim_factory.config.hyperparams import SECTIONS, TrainHyperParams
from optim_factory.config.ignoring import is_ignored, refuse
from optim_factory.config.provenance import as_error_of
from optim_factory.config.tree import Deferred, Interpolation, KeyPath, children, lookup, split_key
from optim_factory.config.values import field_types
from optim_factory.errors import ConfigError, did_you_mean, folded
from optim_factory.frameworks.base import Dialect
from optim_factory.frameworks.source import Source, ignore_name, name_of
from optim_factory.frameworks.vocabulary import is_noise_schedule, speaks_of_optimizer

# Spellings that are too far from a dialect's own to be typos, but are surely meant to be read.
_RATE_KEYS = frozenset(
    {"lr", "learning_rate", "min_lr", "lr_min", "betas", "adam_eps", "adam_epsilon", "optimizer"}
    | {"clip_grad", "max_grad_norm", "lr_scheduler", "lr_scheduler_type", "warmup_ratio"}
    | {"warmup_steps", "num_warmup_steps", "lr_warmup_steps", "num_training_steps"}
)
_ANYONES_WORDS = frozenset({"args", "d", "splits", "width"})
# They pick a kernel, or are a scheduler's own count.
_HARMLESS_ARGUMENTS = frozenset(
    {"fused", "foreach", "legacy_fusion", "set_grad_none", "fp32_optimizer_states"}
    | {"last_batch_iteration"}
)
_REFERENCE = re.compile(r"\$\{\s*(?:oc\.select\s*:\s*['\"]?)?([^${}:,'\"\s]+)")


def passed_over(source: Source) -> list[KeyPath]:
    """The unread keys. A section of which nothing is read stands for all that it holds."""
    used = _used(source)
    opened = _around(used)

    def walk(path: KeyPath) -> Iterator[KeyPath]:
        for key in children(lookup(source.data, path)):
            if (inner := (*path, key)) not in used:
                yield from walk(inner) if inner in opened else [inner]

    return list(walk(()))


def judge(
    source: Source, paths: list[KeyPath], verdict: str, dialect: type[Dialect] | None = None
) -> None:
    """Refuses each key at or under these paths that is meant to be read, or warns if it may be."""
    heading = dialect.heading(source) if dialect else ()

    def visit(path: KeyPath, value: Any, is_in_suspect: bool = False) -> None:
        name = ignore_name(path, heading)
        if is_ignored(name) or is_noise_schedule(value):
            return
        if dialect and dialect.is_idle(name_of(path[-1]), value):
            return
        advice = _advice(dialect, heading, path, value) if dialect else ""
        advice = advice or _beside_read_keys(source, path, value)
        if advice and not source.origins.get(path, source.origins[()]).is_declared:
            error = ConfigError(verdict, fix=advice, value=value)
            refuse(name, as_error_of(source.entry(path), error))
        elif not (advice or is_in_suspect or speaks_of_optimizer(path)):
            for key, item in children(value).items():
                visit((*path, key), item)
        elif not is_off(value):
            source.warn(path, f"{verdict}. {advice}".rstrip())

    for path in paths:
        around = (path[:depth] for depth in range(1, len(path)))
        visit(path, lookup(source.data, path), any(map(speaks_of_optimizer, around)))


def is_opaque(section: Any) -> bool:
    """Whether a program's own resolver gives one of its values, from keys that we cannot see."""
    return any(isinstance(leaf, Deferred) for leaf in _leaves(section))


def _advice(dialect: type[Dialect], heading: KeyPath, path: KeyPath, value: Any) -> str:
    """On a key that stands among the dialect's own, or beside their section."""
    name = name_of(path[-1])
    if value is None or name in dialect.companions:
        return ""
    if path[:-1] == heading:
        return _near_miss(name, dialect) or _only_ours(name, value)
    if len(path) == 1:
        is_theirs = name in field_types(dialect) or name in dialect.lacking
        return f"Put it under {heading[0]}." if is_theirs else _only_ours(name, value)
    return ""


def _beside_read_keys(source: Source, path: KeyPath, value: Any) -> str:
    """On a key in a section that is all the optimizer's, such as DeepSpeed's `optimizer.params`."""
    section = path[:-1]
    is_read = any(each[:-1] == section for each in source.read)
    if not (is_read and section and speaks_of_optimizer(section[:1])) or is_off(value):
        return ""
    if name_of(path[-1]) in _HARMLESS_ARGUMENTS:
        return ""
    return f"Remove it. {did_you_mean(path[-1], source.sought[section])}".rstrip()


def is_off(value: Any) -> bool:
    if isinstance(value, dict):
        return not value or any(is_off(value[key]) for key in value.keys() & {"enable", "enabled"})
    if isinstance(value, str | list):
        return not value or folded(value) in ("false", "no", "off", "none", "null")
    return value is None or value is False or (isinstance(value, float) and value == math.inf)


def _used(source: Source) -> set[KeyPath]:
    """The keys that were read, and those that they refer to or are aliases of."""
    used, waiting = set(source.read), list(source.read)
    while waiting:
        for leaf in _leaves(lookup(source.data, waiting.pop())):
            references = _REFERENCE.findall(leaf.text) if isinstance(leaf, Interpolation) else ()
            fresh = set(map(split_key, references)) - used - {()}
            used |= fresh
            waiting += fresh
    sections = _around(used)
    for path, origin in reversed(source.origins.items()):  # An anchor stands above its aliases.
        if origin.anchors and (path in sections or used & {path, *_around([path])}):
            used.update(origin.anchors)
    return used


def _around(paths: Iterable[KeyPath]) -> set[KeyPath]:
    return {path[:length] for path in paths for length in range(len(path))}


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, dict | list):
        for item in children(value).values():
            yield from _leaves(item)
    else:
        yield value


def _only_ours(key: str, value: Any) -> str:
    """Where one of our keys belongs. A schedule's plain words, such as `mode`, may be anyone's."""
    if key in _ANYONES_WORDS or (key == "precision" and re.search(r"\d", str(value))):
        return ""
    paths = [key] if key in field_types(TrainHyperParams) and key not in SECTIONS else []
    for kind, section in SECTIONS.items():
        if key in section.known_keys() and (kind == "optimizer" or "_" in key):
            paths.append(f"{kind}.{key}")
    return f"Set {paths[0]} in a later source or an override." if paths else ""


def _near_miss(key: str, dialect: type[Dialect]) -> str:
    spelled = folded(key).replace("-", "_")
    cutoff = min(0.87, 0.999 - 1 / max(len(spelled), 4))  # One slip, even in a short key.
    names = [*dialect.plain_keys(), *dialect.lacking]
    # With a word more, as in `eval_global_batch_size`, it is another setting and no slip.
    words = f"_{spelled.replace('.', '_')}_"
    names = [name for name in names if spelled == name or f"_{name}_" not in words]
    if near := difflib.get_close_matches(spelled[:100], names, n=1, cutoff=cutoff):
        return f"Did you mean {near[0]!r}?"
    if spelled not in _RATE_KEYS:
        return ""
    near = difflib.get_close_matches(spelled, dialect.plain_keys(), n=4, cutoff=0)
    return f"Its nearest keys are {', '.join(near)}. Another trainer may have other defaults too."
