"""The shell's own commands that change its variables, its options or its working directory."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator

from optim_factory.config.tree import MAX_DEPTH
from optim_factory.frameworks.scripts.shell import syntax
from optim_factory.frameworks.scripts.shell.expansion import Expander
from optim_factory.frameworks.scripts.shell.scanner import NAME
from optim_factory.frameworks.scripts.shell.syntax import Assignment, Word
from optim_factory.frameworks.scripts.shell.unknowns import MARK

# The code that these tools print for `eval` sets no training variables.
_SET_UP_TOOL = re.compile(r"`(conda|\w*mamba|pyenv|brew|spack|modulecmd|ssh-agent)`")


def declare(shell: Expander, command: syntax.Command) -> None:
    """Follows `export`, `local`, `declare`, `typeset` or `readonly`."""
    (kind,), options = command.words[0], ""  # type: ignore[misc]
    # All values are expanded before any is assigned.
    for items in [list(_declared(shell, word, command.place)) for word in command.words[1:]]:
        for item in items:
            if isinstance(item, str) and item.startswith("-"):
                options += item
                continue
            name = item if isinstance(item, str) else item.name
            is_local = kind in ("local", "declare", "typeset") and "g" not in options
            if is_local and shell.hidden and name not in shell.hidden[-1]:
                shell.hidden[-1][name] = shell.items(name)
                if isinstance(item, str):
                    shell.scope.variables[name] = {}
            if kind == "export" and "n" in options:
                shell.scope.exported -= {name}
            elif kind == "export" or "x" in options:
                shell.scope.exported |= {name}
            if "A" in options:
                shell.scope.associative |= {name}
            marked = shell.scope.exported | shell.scope.associative | shell.scope.readonly
            shell.guard.count(len(marked) // 50, 0)
            if isinstance(item, Assignment):
                shell.assign(item, command.place)
            if kind != "export" and set(options) & set("inlu"):
                # These options also alter later assignments. An unknown subscript keeps the
                # variable unknown through those.
                mark = shell.unknown(command.place, f"`{kind} {options}`, which is not read")
                shell.set_variable(name, mark, key=mark)
            if (kind == "readonly" or "r" in options) and not (is_local and shell.hidden):
                shell.scope.readonly |= {name}


def _declared(shell: Expander, word: Word | Assignment, place: str) -> Iterator[str | Assignment]:
    if isinstance(word, Assignment):
        given = word.value
        yield word if isinstance(given, list) else word._replace(value=(shell.text(given),))
        return
    note_printed_code(shell, texts := shell.fields([word]), place)
    for text in texts:
        name, equals, value = text.partition("=")
        yield Assignment(name, None, False, (value,)) if equals else name


def change_scope(shell: Expander, name: str, arguments: list[str], place: str) -> bool:
    """Follows `unset`, `shift`, `set`, `cd` and the like. True if the command surely succeeds."""
    scope, names = shell.scope, [word for word in arguments if re.fullmatch(NAME, word)]
    if name == "unset" and "-f" in arguments:
        scope.functions = {key: f for key, f in scope.functions.items() if key not in names}
    elif name == "unset":
        scope.exported -= set(names)
        for variable, bracket, _ in (word.partition("[") for word in arguments):
            gap = {"0": shell.unknown(place, "an array's unset item")}
            scope.variables[variable] = gap if bracket else {}
    elif name == "shift" and scope.arguments is not None:
        count = arguments[0][:4] if "".join(arguments).isdecimal() else "1"
        scope.arguments = scope.arguments[int(count) :]
    elif name == "set":
        _set_options(shell, arguments)
    elif name in ("cd", "pushd", "popd"):
        _change_folder(shell, name, "".join(arguments[-1:]))
    elif name in ("read", "mapfile", "readarray", "getopts") or (
        name == "printf" and arguments[:1] == ["-v"]
    ):
        for variable in names + ["OPTARG"] * (name == "getopts"):
            scope.variables[variable] = {"0": shell.unknown(place, f"the command `{name}`")}
        return False
    else:
        return name == "shift"
    return True


def _set_options(shell: Expander, arguments: list[str]) -> None:
    for index, word in enumerate(arguments):
        before = arguments[index - 1] if index else ""
        if re.fullmatch(r"[-+]\w*o", before):
            word = before[0] + "a" * (word == "allexport")
        if word == "--" or not word.startswith(("-", "+")):
            shell.scope.arguments = arguments[index + (word == "--") :]
            return
        if "a" in word:
            shell.scope.exports_all = word[0] == "-"


def _change_folder(shell: Expander, name: str, target: str) -> None:
    scope, left = shell.scope, shell.scope.folder
    if name == "popd":
        scope.folder, scope.pushed = (left, *scope.pushed)[-1], scope.pushed[:-1]
    elif target == "-":
        scope.folder = scope.previous
    else:
        target = os.path.expanduser(target) if target[:2] == "~/" else target
        scope.folder = os.path.normpath(os.path.join(left, target))[:4096]
        scope.pushed = (*scope.pushed[-MAX_DEPTH:], left) if name == "pushd" else scope.pushed
    scope.previous = left


def output_of(shell: Expander, name: str, arguments: list[str], place: str) -> str | None:
    """What `pwd`, `expr`, `dirname`, `realpath` or `readlink` prints. None for other commands."""
    paths = [word for word in arguments if not word.startswith("-")]
    if name == "pwd":
        return os.path.abspath(shell.scope.folder)
    if name == "expr" and all(re.fullmatch(r"[1-9]\d*|[-+*/%()0]", a) for a in arguments):
        return shell.calculate(" ".join(arguments), place)
    if len(paths) != 1 or MARK.search(paths[0]):
        return None
    if name == "dirname":
        return os.path.dirname(paths[0].rstrip("/")) or "."
    if name in ("realpath", "readlink"):
        return os.path.abspath(os.path.join(shell.scope.folder, paths[0]))
    return None


def note_printed_code(shell: Expander, words: list[str], place: str) -> None:
    """Records where a command's output is run as code, since that may set any variable."""
    for word in filter(MARK.fullmatch, words):
        unknown = shell.unknowns.first(word)
        if unknown and not unknown.variable and not _SET_UP_TOOL.search(unknown.cause):
            shell.note_unread_code(unknown._replace(place=place))
