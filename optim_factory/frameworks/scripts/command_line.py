"""Reads the words of a command as flags, under their argparse names."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from optim_factory.config.ignoring import Remark
from optim_factory.errors import ConfigError

ASSIGNMENT = re.compile(r"\+{0,2}([A-Za-z_][\w.\[\]-]*)=(.*)", re.DOTALL)
_OVERRIDE = re.compile(r"\+{0,2}(optimizer|scheduler|hyperparams)\.[\w.\[\]]+=")
_HOLDS_FLAGS = re.compile(r"(ARGS?|OPTS|OPTIONS?|FLAGS?|PARAMS)(?![a-z])|EXTRA", re.IGNORECASE)
_HOLDS_GROUP = re.compile(r"(?i)(OPTIM|SCHED|HYPER|LR_)\w*")
ABOUT_UPDATES = re.compile(
    r"--[\w.-]{0,60}?(lr|rate|decay|warmup|clip|norm|optim|adam|muon|momentum|sched|b?fp?16|seed"
    r"|batch|accumulation|train.(iters|samples|epochs)|max.steps|deepspeed)"
)


class Flags(NamedTuple):
    values: dict[str, Any]
    """By the name as it was written. A bare flag is True, and the last of a repeated flag holds."""
    strays: list[str]
    """The words that are no flag's value."""
    comments: list[str]


def split_flags(words: Iterable[str], is_stray: Callable[[str, str, bool], bool]) -> Flags:
    """`is_stray` is asked of each word, with the flag before it and whether that has a value."""
    flags, name = Flags({}, [], []), ""
    comment: list[str] = []
    for word in words:
        if comment and (comment == ["#"] or not word.startswith("--")):
            comment.append(word)  # Its line's end is lost: it takes one flag, and what follows.
            flags.comments[-1] = " ".join(comment[:9])
            continue
        comment = []
        is_value = flags.values.get(name) == [] and re.match(r"#\w", word)
        if word.startswith("#") and not is_value:
            comment, name = [word.rstrip("#") or "#"], ""
            flags.comments.append(word)
        elif word.startswith("--"):
            name, has_value, value = word[2:].partition("=")
            flags.values.pop(name, None)
            flags.values[name] = [value] if has_value else []
        elif word == "\\":  # A script's line continuation.
            continue
        elif not name or _OVERRIDE.match(word) or is_stray(word, name, bool(flags.values[name])):
            flags.strays.append(word)
        else:
            flags.values[name].append(word)
    flags.values.update({key: " ".join(v) if v else True for key, v in flags.values.items()})
    return flags


def holds_flags(variable: str, flag: str = "") -> bool:
    """Whether a variable's name says that it is a run of flags rather than the value of `flag`."""
    is_misplaced = _HOLDS_GROUP.fullmatch(variable) and not ABOUT_UPDATES.match(f"--{flag}")
    return bool(_HOLDS_FLAGS.search(variable) or is_misplaced)


def comment_remark(place: str, comment: str) -> Remark:
    """An error where the comment holds a setting: a shell would pass that on."""
    setting = next(filter(ABOUT_UPDATES.match, comment.lstrip("#").split()), "")
    problem = f"{comment!r:.200} is taken for a comment that ends before the next flag"
    fix = "Remove it: among flags, # is a word like any other."
    return Remark(place, problem, fix, flag_name(setting))


def flag_name(word: str) -> str:
    """The argparse name in a word such as `--min-lr=0`."""
    return word.partition("=")[0].lstrip("-+").replace("-", "_")[:60]


def read_argv(argv: list[Any]) -> dict[str, Any]:
    """The flags in a list, whose items may be words or whole lines."""
    lines = (line for token in argv for line in str(token).splitlines())
    words = [word for line in lines for word in _without_comment(line).split()]
    flags = split_flags(words, _is_stray)
    if argv and not flags.values and not flags.comments and words:
        fix = "Pass several sources as separate arguments: load_config(*sources)."
        raise ConfigError("a list is read as --flags, and this has none", fix=fix, value=argv)
    for comment in flags.comments:
        comment_remark("command line", comment).report()
    entry = next((index for index, word in enumerate(words) if word.endswith(".py")), 0)
    launchers = set(words[:entry]) if entry and not words[0].startswith("--") else set()
    for word in flags.strays:
        if ASSIGNMENT.fullmatch(word) and not word.partition("=")[0].isupper():
            problem = f"{word:.200} is not a flag, and is not read"
            Remark("command line", problem, "Pass it in overrides.", flag_name(word)).report()
        elif (variable := _unexpanded(word)) and word not in launchers:
            problem = f"{word:.200} is not expanded, so flags in it are not read"
            fix = "Pass the script's path, or the flags themselves."
            Remark("command line", problem, fix, variable).report()
    return {flag.replace("-", "_"): value for flag, value in flags.values.items()}


def _without_comment(line: str) -> str:
    """A line of several words shows where its comment ends."""
    return re.sub(r"(?<!\S)#.*", "", line) if len(line.split()) > 1 else line


def _unexpanded(word: str) -> str:
    """The variable or the command that a word starts with, or ""."""
    found = re.match(r"[\"']?(?:\$[{(]?|`)([\w@*]{1,60})", word)
    return found[1] if found else ""


def _is_stray(word: str, flag: str, has_value: bool) -> bool:
    if variable := _unexpanded(word):
        return has_value or holds_flags(variable, flag) or variable in ("@", "*")
    return has_value and bool(ASSIGNMENT.fullmatch(word)) and not flag.endswith("args")
