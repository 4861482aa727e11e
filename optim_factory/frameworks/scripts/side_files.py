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
from optim_factory.frameworks.scripts import shell
from optim_factory.frameworks.scripts.launches import CONFIG_FLAG, Launch

_FIX = "Pass its settings as another source."
_DEEPSPEED = "deepspeed_config"
_ADAPTIVE_CLIP = ("patch", "adaptive_clip_grad_norm")


class Survey:
    """Compares the files that a training command names with `flags`, the settings that we read."""

    def __init__(self, launch: Launch, trace: shell.Trace, flags: dict[str, Any]) -> None:
        self._launch, self._trace, self._flags = launch, trace, flags

    def remarks(self) -> Iterator[Remark]:
        for flag, name in _pairs(self._launch.words):
            is_file = name.endswith((".json", ".toml", ".py")) or shell.MARK.search(name)
            if (CONFIG_FLAG.fullmatch(flag) and is_file) or flag == "--config-name":
                yield self._remark(f"{flag} {name}", "is not read", _FIX)
            elif flag in ("--deepspeed_config", "--deepspeed-config"):
                if (data := self._data(name)) is None:
                    fix = "Load the script from the folder that it is started in."
                    yield self._remark(f"{flag} {name}", "cannot be read", fix, _DEEPSPEED)
                else:
                    yield from self._deepspeed(name, data)
            elif flag == "--mm-model" and lookup(self._data(name), _ADAPTIVE_CLIP):
                problem = f"sets {'.'.join(_ADAPTIVE_CLIP)}, a clip that optim-factory lacks"
                yield self._remark(name, problem, "Turn it off there.", _ADAPTIVE_CLIP[-1])
        yield from self._accelerate()

    def _accelerate(self) -> Iterator[Remark]:
        """`accelerate launch` can bring in DeepSpeed, whose clipping replaces the program's."""
        words = self._launch.call.words
        options = dict(_pairs(words[: len(words) - len(self._launch.words)]))
        name = options.get("--config_file", "")
        data = self._data(name) or {}
        if data.get("distributed_type") == "DEEPSPEED":
            yield from self._deepspeed(name, data.get("deepspeed_config"))
        inner = lookup(data, ("deepspeed_config", "deepspeed_config_file"))
        if isinstance(inner := options.get("--deepspeed_config_file", inner), str):
            yield from self._deepspeed(inner, self._data(inner))

    def _deepspeed(self, name: str, data: Any) -> Iterator[Remark]:
        keys = [key for key in ("optimizer", "scheduler") if isinstance(lookup(data, (key,)), dict)]
        ours = self._flags.get("max_grad_norm", self._flags.get("clip_grad", 1))
        with contextlib.suppress(TypeError, ValueError):  # It is absent, or "auto".
            if float(lookup(data, ("gradient_clipping",))) != float(ours):
                keys.append("gradient_clipping")
        if keys:
            problem = f"gives DeepSpeed its own {' and '.join(keys)}, which is not read"
            fix = "Remove that there, or state it in a later source and ignore this file."
            yield self._remark(name, problem, fix, _DEEPSPEED)

    def _data(self, name: str) -> dict[str, Any] | None:
        call = self._launch.call
        write, path = self._trace.written(call, name), call.site.find(name)
        with contextlib.suppress(ConfigError):
            if write and write.text is not None:
                return read_file(Path(name), shell.MARK.sub("0", write.text)).data
            if path and not write:
                return read_file(path).data
        return None

    def _remark(self, subject: str, verdict: str, fix: str, name: str = "") -> Remark:
        problem = f"{self._trace.unknowns.shown(subject):.200} {verdict}"
        return Remark(self._launch.call.place, problem, fix, name)


def _pairs(words: list[str]) -> Iterator[tuple[str, str]]:
    """Each flag, with its first value."""
    for word, after in zip(words, [*words[1:], ""], strict=False):
        if word.startswith("--"):
            flag, equals, value = word.partition("=")
            yield flag, value if equals else after
