"""The commands that change a shell's variables, its options or its working directory."""

from __future__ import annotations

import os
import re

from optim_factory.config.ignoring import Remark
from optim_factory.config.tree import MAX_DEPTH
from optim_factory.frameworks.scripts.shell.expansion import Shell, Variable
from optim_factory.frameworks.scripts.shell.syntax import NAME, Assignment, Command, Unreadable
from optim_factory.frameworks.scripts.shell.unknowns import MARK

# The code that these tools print for `eval` sets no training variables.
_SET_UP_TOOL = re.compile(r"`(conda|\w*mamba|pyenv|brew|spack|modulecmd|ssh-agent)`")
_READS_ALL = (["", "-d", "-r"], ["", "-rd"])


def declare(shell: Shell, kind: str, arguments: list[str], command: Command) -> None:
    """Follows `export`, `local`, `declare`, `typeset` or `readonly`."""
    note_printed_code(shell, arguments, command.place)
    options = "".join(word[1:] for word in arguments if word.startswith("-"))
    declared: list[tuple[str, Assignment | None]] = []
    for name, equals, value in (word.partition("=") for word in arguments if word[:1] != "-"):
        declared.append((name, Assignment(name, None, False, (value,)) if equals else None))
    for each in command.declared:  # All values are expanded before any is assigned.
        given = each.value if isinstance(each.value, list) else (shell.text(each.value),)
        declared.append((each.name, each._replace(value=given)))
    hidden = None if kind in ("export", "readonly") or "g" in options else shell.hidden
    for name, assignment in declared:
        if hidden is not None and name not in hidden:
            hidden[name] = shell.variable(name)
            shell.update(name, items=hidden[name].items if assignment else {})
        if kind == "export" or "x" in options:
            shell.update(name, is_exported=kind != "export" or "n" not in options)
        if "A" in options:
            shell.update(name, is_associative=True)
        if assignment:
            shell.assign(assignment, command.place)
        if kind != "export" and set(options) & set("inlu"):  # These alter later assignments too.
            cause = f"`{kind} -{options}`, which is not read"
            for affected in [name, _referent(shell, name, command)] if "n" in options else [name]:
                shell.update(affected, unknown=shell.unknown(command.place, cause))
        if (kind == "readonly" or "r" in options) and hidden is None:
            shell.update(name, is_readonly=True)


def _referent(shell: Shell, name: str, command: Command) -> str:
    """The variable that assignments to `name` change after `declare -n`."""
    if found := re.fullmatch(rf"({NAME})(\[.*)?", shell.variable(name).items.get("0", "")):
        return found[1]
    problem = "a reference to a variable that is not named here is not read"
    raise Unreadable(problem, fix="Assign to the variable itself.", source=command.place)


def follow(shell: Shell, words: list[str], command: Command) -> bool | None:
    """The status of a command that runs no other code. None where only a run would tell it."""
    place, folder = command.place, shell.site.folder
    match words:
        case ["true" | ":" | "false" as name, *_]:
            return name != "false"
        case ["getopts", *_] if not shell.arguments:
            return False
        case ["read", *options, name] if command.here_documents and sorted(options) in _READS_ALL:
            shell.set(name, shell.text(command.here_documents[-1]).strip())
            return False  # `read` fails when it reaches the end of its input.
        case ["read" | "mapfile" | "readarray" | "getopts", *names] | ["printf", "-v", *names]:
            for name in [*names, "OPTARG"] if words[0] == "getopts" else names:
                shell.update(name, items={"0": shell.unknown(place, f"the command `{words[0]}`")})
            return None
        case ["unset", *names] if "-f" in names:
            for name in names:
                shell.functions.pop(name, None)
        case ["unset", *names]:
            for name, bracket, _ in (word.partition("[") for word in names):
                items = {"0": shell.unknown(place, "an array's unset item")} if bracket else {}
                shell.variables[name] = Variable(items, unknown=shell.variable(name).unknown)
        case ["shift", *counts]:
            count = int(counts[0][:4]) if counts and counts[0].isdecimal() else 1
            shell.arguments = shell.arguments and shell.arguments[count:]
        case ["set", *options]:
            _set_options(shell, options)
        case ["cd" | "pushd" | "popd" as name, *targets]:
            _change_folder(shell, name, "".join(targets[-1:]))
        case ["pwd", *_]:
            shell.printed.append(os.path.abspath(folder))
        case ["expr", *terms] if all(re.fullmatch(r"[1-9]\d*|[-+*/%()0]", each) for each in terms):
            shell.printed.append(shell.calculate(" ".join(terms), place))
        case ["dirname", *options, path] if _is_one_path(options, path):
            shell.printed.append(os.path.dirname(path.rstrip("/")) or ".")
        case ["realpath" | "readlink", *options, path] if _is_one_path(options, path):
            shell.printed.append(os.path.abspath(os.path.join(folder, path)))
        case _:
            return None
    return True


def _is_one_path(options: list[str], path: str) -> bool:
    return all(option.startswith("-") for option in options) and not MARK.search(path)


def _set_options(shell: Shell, arguments: list[str]) -> None:
    for index, word in enumerate(arguments):
        before = arguments[index - 1] if index else ""
        if re.fullmatch(r"[-+]\w*o", before):
            word = before[0] + "a" * (word == "allexport")
        if word == "--" or not word.startswith(("-", "+")):
            shell.arguments = arguments[index + (word == "--") :]
            return
        if "a" in word:
            shell.exports_all = word[0] == "-"


def _change_folder(shell: Shell, name: str, target: str) -> None:
    left, pushed = shell.site.folder, shell.pushed_folders
    if name == "popd":
        folder, shell.pushed_folders = (left, *pushed)[-1], pushed[:-1]
    elif target == "-":
        folder = shell.previous_folder
    else:
        target = os.path.expanduser(target) if target[:2] == "~/" else target
        folder = os.path.normpath(os.path.join(left, target))[:4096]
        shell.pushed_folders = (*pushed[-MAX_DEPTH:], left) if name == "pushd" else pushed
    shell.site, shell.previous_folder = shell.site._replace(folder=folder), left


def note_printed_code(shell: Shell, words: list[str], place: str) -> None:
    """Records where a command's output is run as code, since that may set any variable."""
    for word in filter(MARK.fullmatch, words):
        unknown = shell.trace.unknowns.first(word)
        if unknown and not unknown.variable and not _SET_UP_TOOL.search(unknown.cause):
            shell.trace.unread_code, shell.trace.set_since = Remark(place, unknown.cause), set()
