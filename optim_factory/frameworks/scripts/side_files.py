"""Reports settings that we do not read, in other files that a training command names."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from optim_factory.config.ignoring import Remark
from optim_factory.config.sources import read_file
from optim_factory.config.tree import lookup
from optim_factory.errors import ConfigError
from optim_factory.frameworks.scripts.launches import CONFIG_FLAG, Launch
from optim_factory.frameworks.scripts.shell.trace import FROM_ITS_FOLDER
from optim_factory.frameworks.scripts.shell.unknowns import MARK

_DEEPSPEED = "deepspeed_config"
_ADAPTIVE_CLIP = "adaptive_clip_grad_norm"


def remarks(launch: Launch, flags: dict[str, Any]) -> Iterator[Remark]:
    """Compares the files that a training command names with `flags`, the settings that we read."""
    place, shown = launch.call.place, launch.trace.unknowns.shown
    deepspeed: list[tuple[str, Any]] = []
    for flag, name in _pairs(launch.words):
        is_file = name.endswith((".json", ".toml", ".py")) or MARK.search(name)
        if (CONFIG_FLAG.fullmatch(flag) and is_file) or flag == "--config-name":
            fix = "Pass its settings as another source."
            yield Remark(place, f"{flag} {shown(name)} is not read", fix)
        elif flag in ("--deepspeed_config", "--deepspeed-config"):
            if (data := _data(launch, name)) is None:
                problem = f"{flag} {shown(name)} cannot be read"
                yield Remark(place, problem, FROM_ITS_FOLDER, _DEEPSPEED)
            deepspeed.append((name, data))
        elif flag == "--mm-model" and lookup(_data(launch, name), ("patch", _ADAPTIVE_CLIP)):
            problem = f"{shown(name)} sets patch.{_ADAPTIVE_CLIP}, a clip that optim-factory lacks"
            yield Remark(place, problem, "Turn it off there.", _ADAPTIVE_CLIP)
    our_clip = flags.get("max_grad_norm", flags.get("clip_grad", 1))
    for name, data in [*deepspeed, *_from_accelerate(launch)]:
        keys = [key for key in ("optimizer", "scheduler") if isinstance(lookup(data, (key,)), dict)]
        with contextlib.suppress(TypeError, ValueError):  # It is absent, or "auto".
            if float(lookup(data, ("gradient_clipping",))) != float(our_clip):
                keys.append("gradient_clipping")
        if keys:
            problem = f"gives DeepSpeed its own {' and '.join(keys)}, which is not read"
            fix = "Remove that there, or state it in a later source and ignore this file."
            yield Remark(place, f"{shown(name)} {problem}", fix, _DEEPSPEED)


def _from_accelerate(launch: Launch) -> Iterator[tuple[str, Any]]:
    """The DeepSpeed settings that `accelerate launch` brings in, each with its file's name."""
    words = launch.call.words
    options = dict(_pairs(words[: len(words) - len(launch.words)]))
    data = _data(launch, name := options.get("--config_file", "")) or {}
    if data.get("distributed_type") == "DEEPSPEED":
        yield name, data.get(_DEEPSPEED)
    inner = lookup(data, (_DEEPSPEED, "deepspeed_config_file"))
    if isinstance(inner := options.get("--deepspeed_config_file", inner), str):
        yield inner, _data(launch, inner)


def _data(launch: Launch, name: str) -> dict[str, Any] | None:
    write, path = launch.file(name)
    with contextlib.suppress(ConfigError):
        if write and write.text is not None:
            return read_file(Path(name), MARK.sub("0", write.text)).data
        if path and not write:
            return read_file(path).data
    return None


def _pairs(words: list[str]) -> Iterator[tuple[str, str]]:
    """Each flag, with its first value."""
    for word, after in zip(words, [*words[1:], ""], strict=False):
        if word.startswith("--"):
            flag, equals, value = word.partition("=")
            yield flag, value if equals else after
