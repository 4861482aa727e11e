"""wall-x. Its keys are ours, but its trainer leaves some of them without effect.

So a source is only marked as wall-x's, and merges like one of ours. `Adapter` then rewrites the
keys that still come from it, after merging and after references are resolved.
"""

from __future__ import annotations

import dataclasses
import re
from typing import Any

from optim_factory.config.hyperparams import SECTIONS
from optim_factory.config.ignoring import refuse
from optim_factory.config.provenance import Entry, Reading
from optim_factory.config.settings import default_of
from optim_factory.config.tree import Document, KeyPath, children, lookup
from optim_factory.config.values import coerce, is_none, under
from optim_factory.errors import ConfigError, folded, logger

_EXPERT_LR = "action_expert_learning_rate"
_OTHER_SECTIONS = {"task", "model", "data", "distributed", "logging", "checkpoint", "debug"}
# For each shared key of ours, wall-x's keys in its place under dmuon, with their defaults.
_DMUON: dict[str, dict[str, Any]] = {
    "learning_rate": {"muon_lr": 0.02, "adamw_lr": 1e-3},
    "weight_decay": {"muon_weight_decay": 0.0, "adamw_weight_decay": 0.01},
    "betas": {"adamw_betas": [0.9, 0.999]},
    "eps": {"adamw_eps": 1e-8},
}
# wall-x's types, the default first, with the keys that only some of them read.
_TYPES = {
    "optimizer": {
        "adamw": {"betas", "weight_decay", "eps", "fused", "foreach"},
        "dmuon": {"momentum", "nesterov", "ns_steps", "ns_backend", "ns_coefficients"}.union(
            *_DMUON.values()
        ),
    },
    "scheduler": {
        "cosine": {"num_warmup_steps", "min_lr"},
        "constant": set(),
        "step": {"step_size", "gamma", "num_warmup_steps", "min_lr"},  # wall-x rejects it.
    },
}


def marked(document: Document, dialect: str) -> Document:
    """Marks the keys of a wall-x file. Those of its config objects are marked when copied."""
    is_named = dialect == "wall_x" and not document.classes
    if dialect != "native" and not (is_named or _has_its_sections(document.whole or document.data)):
        return document
    origins = {k: at._replace(is_wall_x=dialect != "native") for k, at in document.origins.items()}
    return dataclasses.replace(document, origins=origins)


def as_written(config: Any, written: Any) -> Any:
    """One of wall-x's config objects as data, with the keys of the file that its loader dropped.

    `written` is the same part of that file. A value that the program has assigned since then wins.
    """
    if isinstance(config, list) and all(map(dataclasses.is_dataclass, config)):
        by_name = {children(group).get("name"): group for group in children(written).values()}
        return [as_written(group, by_name.get(group.name)) for group in config]
    if not dataclasses.is_dataclass(config):
        return config
    keys = dict(children(written))
    for field in dataclasses.fields(config):
        name, value = field.name, getattr(config, field.name)
        if name in keys or name in SECTIONS or name.endswith("_type") or value != default_of(field):
            keys[name] = as_written(value, keys.get(name))
    return keys


def _has_its_sections(data: dict[str, Any]) -> bool:
    """Any program may have `model:` and `data:` beside our section, so those do not show it."""
    task = children(data.get("task"))
    has_its_model = data.get("model_type") == "qwen2_5" and data.keys() & _OTHER_SECTIONS
    is_marked = "dof_config" in task or has_its_model or ("model_type" in data and task)
    return "hyperparams" in data and bool(is_marked)


class Adapter:
    """Changes a merged and resolved config in place, so that it trains as it does in wall-x."""

    def __init__(self, config: Document) -> None:
        self._data, self._origins = config.data, config.origins
        self._origin = next(at for at in self._origins.values() if at.is_wall_x)
        self._optimizer = children(self._data.get("optimizer"))
        self._dropped: list[str] = []
        self._defaulted: list[KeyPath] = []

    def run(self) -> None:
        for kind, types in _TYPES.items():
            if name := self._type(kind):
                for key in sorted(set().union(*types.values()) - types[name]):
                    self._drop(kind, key)
        has_groups = self._adapt_groups()
        if self._type("optimizer") == "dmuon":
            self._dmuon(has_groups)
        self._record()

    def _is_theirs(self, *path: str) -> bool:
        return path in self._origins and self._origins[path].is_wall_x

    def _type(self, kind: str) -> str:
        """The section's type, or "" if wall-x lacks that type or another source chose it."""
        keys, key = children(self._data.get(kind)), f"{kind}_type"
        if key not in keys:
            return next(iter(_TYPES[kind]))
        name = folded(keys[key])
        return name if name in _TYPES[kind] and self._is_theirs(kind, key) else ""

    def _drop(self, kind: str, key: str) -> None:
        if key in children(self._data.get(kind)) and self._is_theirs(kind, key):
            place = self._origins.pop((kind, key)).place
            del self._data[kind][key]
            self._dropped.append(f"{kind}.{key}")
            logger.info("%s: %s.%s has no effect in wall-x, and so none here.", place, kind, key)

    def _set_default(self, key: str, value: Any) -> None:
        if key not in self._optimizer:
            self._optimizer[key] = value
            # The default must not lose to any wall-x key that it replaces.
            layer = max(at.layer for at in self._origins.values() if at.is_wall_x)
            self._origins["optimizer", key] = self._origin._replace(layer=layer)
            self._defaulted.append(("optimizer", key))

    def _adapt_groups(self) -> bool:
        """Adapts the parameter groups, and returns whether there are any."""
        groups = children(self._optimizer.get("lr_groups"))
        for index, group in groups.items():
            path = ("optimizer", "lr_groups", index)
            if (match := self._any_keyword(*path, "include")) and "match" not in group:
                del group["include"]
                group["match"] = match
                self._origins[(*path, "match")] = self._origins[(*path, "include")]
        if groups:
            return True
        if not is_none(self._optimizer.get(_EXPERT_LR)):
            self._expert_group()
            return True
        key = "train_action_expert_only"
        with under(f"optimizer.{key}"):
            freezes = coerce(self._optimizer.get(key, False), bool)
        if freezes and not self._is_theirs("optimizer", key):
            return True
        if freezes:
            problem = "freezes nothing in wall-x without a group, so the whole model would train"
            fix = "To train only the action expert, set action_expert_learning_rate."
            refuse(key, ConfigError(problem, fix=fix, key=f"optimizer.{key}", value=True))
            self._drop("optimizer", key)
        self._drop("optimizer", "action_lr_keywords")
        return False

    def _any_keyword(self, *path: str) -> list[str]:
        """Joins keywords into one regex, since wall-x allows a keyword that matches nothing."""
        words = lookup(self._data, path)
        if not isinstance(words, list) or len(words) < 2:
            return []
        are_words = all(isinstance(word, str) and word.strip() for word in words)
        are_theirs = all(self._is_theirs(*path, index) for index in children(words))
        return [f".*({'|'.join(map(re.escape, words))})"] if are_words and are_theirs else []

    def _expert_group(self) -> None:
        if match := self._any_keyword("optimizer", "action_lr_keywords"):
            del self._optimizer["action_lr_keywords"]
            rate, path = self._optimizer.pop(_EXPERT_LR), ("optimizer", "lr_groups")
            self._optimizer["lr_groups"] = [{"name": "action_lr_group", "lr": rate, "match": match}]
            self._origins[path] = self._origins.pop(("optimizer", "action_lr_keywords"))
            self._origins[(*path, "0", "lr")] = self._origins.pop(("optimizer", _EXPERT_LR))

    def _dmuon(self, has_groups: bool) -> None:
        for shared, keys in _DMUON.items():
            is_ours = shared in self._optimizer and not self._is_theirs("optimizer", shared)
            for key, default in keys.items():
                if has_groups and shared == "learning_rate":
                    self._drop("optimizer", key)
                elif not is_ours or self._origins["optimizer", shared].is_default:
                    self._set_default(key, default)
        self._set_default("clip_scope", "algorithm")
        coefficients = self._optimizer.get("ns_coefficients")
        if is_none(coefficients):
            self._drop("optimizer", "ns_coefficients")
        if is_none(coefficients) or folded(coefficients) == "default":
            self._drop("optimizer", "ns_steps")

    def _record(self) -> None:
        """Notes what became of the keys, and unmarks them: the result is in our own format."""
        entries = {
            path: Entry(".".join(path), "", lookup(self._data, path), at.place)
            for path, at in self._origins.items()
            if at.is_wall_x and path and len(path) == 1 + (path[0] in SECTIONS)
        }
        beside = self._origin.reading.passed_over if self._origin.reading else ()
        reading = Reading(
            f"{self._origin.place.partition(', line ')[0]} (read as wall_x)",
            (*self._dropped, *beside),
            read=tuple(entry for path, entry in entries.items() if path not in self._defaulted),
            defaulted=tuple(entries[path] for path in self._defaulted),
        )
        for path, at in self._origins.items():
            if at.is_wall_x:
                self._origins[path] = at._replace(is_wall_x=False, reading=reading)
