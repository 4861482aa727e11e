"""Reads the words of a command as flags, under their argparse names."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, NoReturn

from optim_factory.config import files
from optim_factory.config.ignoring import Remark
from optim_factory.config.merging import ROOT, split_override
from optim_factory.config.sources import read_object
from optim_factory.config.tree import Deferred, Document, KeyPath, lookup, split_key
from optim_factory.errors import ConfigError

ASSIGNMENT = re.compile(r"\+{0,2}([A-Za-z_][\w.\[\]-]*)=(.*)", re.DOTALL)
_OVERRIDE = re.compile(r"\+{0,2}(optimizer|scheduler|hyperparams)\.[\w.\[\]]+=")
_HOLDS_FLAGS = re.compile(r"(ARGS?|OPTS|OPTIONS?|FLAGS?|PARAMS)(?![a-z])|EXTRA", re.IGNORECASE)
_HOLDS_GROUP = re.compile(r"(?i)(OPTIM|SCHED|HYPER|LR_)\w*")
ABOUT_UPDATES = re.compile(
    r"--[\w.-]{0,60}?(lr|rate|decay|warmup|clip|norm|optim|adam|muon|momentum|sched|b?fp?16|seed"
    r"|batch|accumulation|train.(iters|samples|epochs)|max.steps|deepspeed)"
)
# For a key of ours, the flags that mean the same in any framework.
_FLAGS_OF = {
    "optimizer.learning_rate": ("lr", "learning_rate"),
    "optimizer.weight_decay": ("weight_decay", "adam_weight_decay"),
    "optimizer.max_grad_norm": ("clip_grad", "max_grad_norm"),
    "optimizer.eps": ("adam_eps", "adam_epsilon"),
    "optimizer.betas.0": ("adam_beta1",),
    "optimizer.betas.1": ("adam_beta2",),
    "scheduler.scheduler_type": ("lr_decay_style", "lr_scheduler_type"),
    "scheduler.min_lr": ("min_lr",),
    "scheduler.num_training_steps": ("train_iters", "max_steps", "max_train_steps"),
    "scheduler.decay_end_step": ("lr_decay_iters",),
    "scheduler.num_warmup_steps": ("lr_warmup_iters", "lr_warmup_steps", "warmup_steps"),
    "scheduler.warmup_ratio": ("lr_warmup_fraction", "warmup_ratio"),
    "batch_size_per_gpu": ("micro_batch_size", "per_device_train_batch_size"),
    "gradient_accumulation_steps": ("gradient_accumulation_steps",),
    "num_epoch": ("num_train_epochs",),
    "seed": ("seed",),
}
OUR_KEY = {flag: key for key, flags in _FLAGS_OF.items() for flag in flags}


class UnknownValue(Deferred):
    """A flag's value that only running its script would tell. Reading it raises."""

    def __init__(self, flag: str, place: str, cause: str, variable: str) -> None:
        self.our_key = OUR_KEY.get(flag.replace("-", "_").rpartition(".")[2], "")
        ways = [f"set {variable} in the environment"] if variable.isidentifier() else []
        ways += [f"pass the override {self.our_key}=VALUE"] if self.our_key else []
        ways += [f"pass ['--{flag}', 'VALUE'] as a later source"]

        def fail() -> NoReturn:
            fix = f"The script is not run: write the value in it, or {', or '.join(ways)}."
            raise ConfigError(f"depends on {cause}", fix=fix, source=place)

        super().__init__(fail)


def fill_unknown_values(
    data: dict[str, Any], later: list[Document], overrides: Sequence[str]
) -> None:
    """Replaces each `UnknownValue` by what a later source or an override gives for our key."""
    for flag, value in data.items():
        if isinstance(value, dict):
            fill_unknown_values(value, later, overrides)
        elif isinstance(value, UnknownValue) and value.our_key:
            given = _last_value(split_key(value.our_key), later, overrides)
            data[flag] = given if isinstance(given, str | int | float) else value


def _last_value(path: KeyPath, documents: list[Document], overrides: Sequence[str]) -> Any:
    values = [lookup(each.data.get(ROOT, each.data), path) for each in documents]
    for key, text in map(split_override, overrides):
        if path[: len(start := split_key(key))] == start:
            value = files.parse(text, f"override {key!r:.100}", numbered=False)[0]
            values.append(lookup(value, path[len(start) :]))
    return next((value for value in reversed(values) if value is not None), None)


class Flags(NamedTuple):
    values: dict[str, Any]
    """By the name as it was written. A bare flag is True, and the last of a repeated flag holds."""
    strays: list[str]
    """The words that are no flag's value."""
    comments: list[str]


def split_flags(words: Iterable[str], is_stray: Callable[[str, str, bool], bool]) -> Flags:
    """Groups words by flag. `is_stray(word, flag, flag_has_value)` keeps a word from its flag."""
    flags, name = Flags({}, [], []), ""
    comment: list[str] = []
    for word in words:
        if comment and (comment == ["#"] or not word.startswith("--")):
            # The line breaks are lost, so a comment is taken to hold one flag and its values.
            comment.append(word)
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
    """An error if the comment holds a setting, which a shell would pass to the program."""
    setting = next(filter(ABOUT_UPDATES.match, comment.lstrip("#").split()), "")
    problem = f"{comment!r:.200} is taken for a comment that ends before the next flag"
    fix = "Remove it: among flags, # is a word like any other."
    return Remark(place, problem, fix, flag_name(setting))


def flag_name(word: str) -> str:
    """The argparse name in a word such as `--min-lr=0`."""
    return word.partition("=")[0].lstrip("-+").replace("-", "_")[:60]


def read_argv(argv: list[Any]) -> Document:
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
    values = {flag.replace("-", "_"): value for flag, value in flags.values.items()}
    return read_object(values, "command line", from_command_line=True)


def _without_comment(line: str) -> str:
    """Cuts the comment off an argv item that is a whole line, and not a single word."""
    return re.sub(r"(?<!\S)#.*", "", line) if len(line.split()) > 1 else line


def _unexpanded(word: str) -> str:
    """The variable or the command that a word starts with, or ""."""
    found = re.match(r"[\"']?(?:\$[{(]?|`)([\w@*]{1,60})", word)
    return found[1] if found else ""


def _is_stray(word: str, flag: str, has_value: bool) -> bool:
    if variable := _unexpanded(word):
        return has_value or holds_flags(variable, flag) or variable in ("@", "*")
    return has_value and bool(ASSIGNMENT.fullmatch(word)) and not flag.endswith("args")
