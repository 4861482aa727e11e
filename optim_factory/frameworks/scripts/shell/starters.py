"""Tells which other shell code a command starts, as `bash -c` and `sbatch` do."""

from __future__ import annotations

import itertools
import os
import re
from typing import NamedTuple

from optim_factory.config.files import SCRIPT_SUFFIXES
from optim_factory.frameworks.scripts.shell.syntax import NAME

_SHELLS = ("bash", "sh", "zsh")
_STARTERS = (*_SHELLS, "sbatch", "srun", "mpirun", "nohup", "setsid", "env", "exec")
_HOOK = re.compile(r"--([\w-]*(prolog|epilog)|rcfile)")
_SETTING = re.compile(rf"(?:--env=)?({NAME})=(.*)", re.DOTALL)


class Start(NamedTuple):
    """Without a `script` or a `text`, the code comes from the standard input."""

    options: list[str]
    arguments: list[str]
    script: str = ""
    text: str = ""


def start_of(words: list[str]) -> Start | None:
    """The code that a command hands to a shell, also behind a launcher such as `srun`."""
    starter = ""
    for index, word in enumerate(words):
        name, rest = os.path.basename(word), words[index + 1 :]
        if word.endswith(".py") or re.fullmatch(r"python[\d.]*|torchrun", name):
            return None
        if starter in _SHELLS and re.fullmatch(r"-[a-z]*c", word):
            return Start([*words[:index], word[:-1]], rest[2:], text="".join(rest[:1]))
        if starter == "sbatch" and word.partition("=")[0] == "--wrap":
            return Start(words, [], text=word.partition("=")[2] or "".join(rest[:1]))
        is_script = word.endswith(SCRIPT_SUFFIXES) and not re.match(rf"-|{NAME}=", word)
        if is_script and (not index or (starter and not _HOOK.fullmatch(words[index - 1]))):
            return Start(words[:index], rest, script=word)
        starter = name if name in _STARTERS else starter
    return Start(words, []) if starter in (*_SHELLS, "sbatch") else None


def shell_options(options: list[str]) -> list[str]:
    """The new shell's options, as `set` takes them, without those for its start-up files."""
    starts = [index for index, word in enumerate(options) if os.path.basename(word) in _SHELLS]
    words = options[starts[-1] + 1 :] if starts else []
    words = [word for word in words if word not in ("--login", "--norc", "--noprofile")]
    words = [re.sub("[il]", "", word) if re.fullmatch(r"-\w*", word) else word for word in words]
    return [word for word in words if word != "-"]


def changes_environment(options: list[str]) -> bool:
    """Whether an option such as `env -i` withholds variables."""
    pairs = itertools.pairwise(map(os.path.basename, options))
    return any(name in ("env", "exec") and option.startswith("-") for name, option in pairs)


def environment(options: list[str]) -> tuple[dict[str, str], list[str] | None]:
    """The variables that `env A=1` or the like adds, and those that `--export` limits it to."""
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
