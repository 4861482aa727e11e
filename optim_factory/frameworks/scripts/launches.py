"""Tells a script's training command from its others, and its flags from the launcher's."""

from __future__ import annotations

import re
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from optim_factory.frameworks.scripts.shell.trace import Call, Trace, Write
from optim_factory.frameworks.scripts.shell.unknowns import MARK

_TOOLS = ("swift", "megatron", "llamafactory-cli", "lmf")
_TRAINING_VERBS = ("sft", "pt", "rlhf", "train", "dpo", "rm")
_LAUNCHER_MODULES = ("torch.distributed", "accelerate", "deepspeed", "debugpy")
CONFIG_FLAG = re.compile(r"--(config([-_](file|path))?|yaml([-_]cfg)?|cfg)")
TRAINING_FLAG = re.compile(
    r"--([\w.]{1,100}\.)?(lr|learning.rate|weight.decay|train.(iters|samples)|num.train.epochs"
    r"|do.train|lr.decay.style|lr.scheduler.type|per.device.train.batch.size)(=|$)"
)


class Launch(NamedTuple):
    trace: Trace
    call: Call
    program: tuple[str, ...]
    words: list[str]
    """What the program gets, but for the name of its config file."""
    config: str
    likelihood: int
    """2 for a command that plainly trains, 1 for one that is given a config file, else 0."""

    def file(self, name: str) -> tuple[Write | None, Path | None]:
        """Where the script last wrote a file that this command is given, and its path on disk."""
        site = self.call.site
        return self.trace.last_write(site, name, self.call.writes), self.trace.find(site, name)


def launches(trace: Trace) -> list[Launch]:
    """The calls that are most likely to train."""
    found = [_launch(trace, call) for call in trace.calls if not call.words[0].startswith("--")]
    best = max((launch.likelihood for launch in found), default=0)
    return [launch for launch in found if launch.likelihood == best > 0]


def _launch(trace: Trace, call: Call) -> Launch:
    program, start = _program(call.words)
    is_tool, words, config = program[0] in _TOOLS, call.words[start:], ""
    if start:
        words, config = _without_config(words)
    if is_tool:
        trains = program[-1] in _TRAINING_VERBS
    else:
        is_named = bool(config and re.search("train|tune|sft", program[-1]))
        trains = is_named or any(map(TRAINING_FLAG.match, words))
    likelihood = 2 if trains else int(bool(config) and not is_tool)
    return Launch(trace, call, program, words, config, likelihood)


def _program(words: list[str]) -> tuple[tuple[str, ...], int]:
    """The names of the launcher and of the program, and where the program's own words start."""
    first = PurePosixPath(words[0]).name
    for index, word in enumerate(words):
        name, before = word.rpartition("/")[2], words[index - 1] if index else ""
        after = "".join(words[index + 1 : index + 2])
        if name in _TOOLS and not before.startswith("--") and after.isalpha():
            return (name, after), index + 2
        is_module = before in ("-m", "--module") and not word.startswith(_LAUNCHER_MODULES)
        if is_module or (word.endswith(".py") and not word.startswith("-")):
            if swift := re.search(r"swift[./]cli[./](_megatron[./])?(\w+)", word):
                return ("megatron" if swift[1] else "swift", swift[2]), index + 1
            if word.endswith("llamafactory.cli") and after:
                return ("llamafactory-cli", after), index + 2
            return (first, name)[not index :], index + 1
    return (first,), 0


def _without_config(words: list[str]) -> tuple[list[str], str]:
    """Splits off the config file's name. Beside training flags, only a YAML file counts as one."""
    has_flags = any(TRAINING_FLAG.match(word) and "." not in word.split("=")[0] for word in words)

    def is_config(name: str) -> bool:
        may_be = name.endswith(".json") or MARK.fullmatch(name)
        is_named = name.endswith((".yaml", ".yml")) or (may_be and not has_flags)
        return bool(is_named) and not name.startswith("-")

    if words and is_config(words[0]):
        return words[1:], words[0]
    for index, word in enumerate(words):
        flag, equals, value = word.partition("=")
        end = index + (1 if equals else 2)
        name = value if equals else "".join(words[index + 1 : end])
        if CONFIG_FLAG.fullmatch(flag) and is_config(name):
            # Megatron drops every flag beside its YAML file.
            return [] if flag == "--yaml-cfg" else words[:index] + words[end:], name
    return words, ""
