"""Tells which other shell code a command starts, as `bash -c` and `sbatch` do."""

from __future__ import annotations

import os
import re
from typing import NamedTuple

from optim_factory.config.files import SCRIPT_SUFFIXES
from optim_factory.frameworks.scripts.shell.scanner import NAME

_SHELLS = ("bash", "sh", "zsh")
_STARTERS = (*_SHELLS, "sbatch", "srun", "mpirun", "nohup", "setsid", "env", "exec")
_HOOK = re.compile(r"--([\w-]*(prolog|epilog)|rcfile)")
_SETTING = re.compile(rf"(?:--env=)?({NAME})=(.*)", re.DOTALL)


class Start(NamedTuple):
    script: str
    """The file that is started, or "" where the code is in `text`."""
    text: str | None
    """None where the code comes from a file or from the standard input."""
    arguments: list[str]
    variables: dict[str, str]
    """What the starter adds to the environment."""
    inherited: list[str] | None
    """The only variables that it passes on, where it does not pass all."""


def start_of(words: list[str]) -> Start | None:
    """The code that a command hands to a shell, also behind a launcher such as `srun`."""
    starter = ""
    for index, word in enumerate(words):
        name, rest = os.path.basename(word), words[index + 1 :]
        if word.endswith(".py") or re.fullmatch(r"python[\d.]*|torchrun", name):
            return None
        if starter in _SHELLS and re.fullmatch(r"-[a-z]*c", word):
            return Start("", "".join(rest[:1]), rest[2:], *_environment(words[:index]))
        if starter == "sbatch" and word.partition("=")[0] == "--wrap":
            text = word.partition("=")[2] or "".join(rest[:1])
            return Start("", text, [], *_environment(words))
        is_script = word.endswith(SCRIPT_SUFFIXES) and not re.match(rf"-|{NAME}=", word)
        if is_script and (not index or (starter and not _HOOK.fullmatch(words[index - 1]))):
            return Start(word, None, rest, *_environment(words[:index]))
        starter = name if name in _STARTERS else starter
    return Start("", None, [], *_environment(words)) if starter in (*_SHELLS, "sbatch") else None


def _environment(options: list[str]) -> tuple[dict[str, str], list[str] | None]:
    """From `env A=1`, `docker run -e A=1` and Slurm's `--export=ALL,A=1`."""
    settings: list[str] = []
    inherited = None
    for before, word in zip(["", *options], options, strict=False):
        if before == "--export" or word.startswith("--export="):
            items = word.removeprefix("--export=").split(",")
            settings += items
            inherited = None if "ALL" in items else items
        else:
            settings.append(word)
    return {found[1]: found[2] for found in map(_SETTING.fullmatch, settings) if found}, inherited
