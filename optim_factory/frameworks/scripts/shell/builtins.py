"""The commands that change a shell's variables, its options or its working directory."""

from __future__ import annotations

import math
import os
import re

from optim_factory.config.tree import MAX_DEPTH
from optim_factory.frameworks.scripts.shell.expansion import Shell, Variable
from optim_factory.frameworks.scripts.shell.syntax import NAME, Assignment, Command
from optim_factory.frameworks.scripts.shell.unknowns import MARK, Question, Status, Unknown

STATEFUL = re.compile(
    r"[.!]|alias|bind|break|builtin|cd|command|comp(gen|lete|opt)|continue|coproc|declare|enable"
    r"|eval|exit|export|fc|getopts|hash|history|jobs|let|local|logout|mapfile|popd|printf|pushd"
    r"|read|readarray|readonly|return|select|set|shift|shopt|source|suspend|trap|typeset|unset|wait"
)
"""Each of bash's commands that can change the shell. A use that is not modelled is a doubt."""

# The uses of those commands that change no value. A pattern's matches are unknown in any case.
_HARMLESS = re.compile(
    r"command -[vV] .*|hash( -r| [^-].*)?|jobs( -[lprs]+)*|wait( -n)?( [^-].*)?|printf( .*)?"
    r"|shopt -[su]( (null|dot|ext)glob| globstar)+",
    re.DOTALL,
)
_OPTIONS = {"allexport": "a", "errexit": "e", "nounset": "u", "xtrace": "x", "verbose": "v"}
_OPTIONS |= {"errtrace": "E", "noglob": "f", "monitor": "m", "pipefail": "p"}
_SIGNAL = re.compile(r"(?i)(SIG)?(EXIT|INT|TERM|HUP|QUIT|USR[12])|0|1|2|3|15")
_ONLY_REPORTS = re.compile(r"(?!.*(=|\(|\[))\s*(echo [^;&|\n]*;?)?\s*(exit[ \d]*)?", re.DOTALL)
_READS_ALL = (["-r", "-d", ""], ["-d", "", "-r"], ["-rd", ""])
_TERM = r"(\( )*(0|[1-9]\d{0,17})( \))*"


def declare(shell: Shell, kind: str, arguments: list[str], command: Command) -> Status:
    """Follows `export`, `local`, `declare`, `typeset` or `readonly`."""
    place, unknowns = command.place, shell.trace.unknowns
    flags = [word for word in arguments if word.startswith(("-", "+"))]
    options, shown = "".join(flags).replace("-", ""), " ".join([kind, *flags])
    unread = Unknown(place, f"`{unknowns.shown(shown):.40}`, which is not read")
    words = [word for word in arguments if word not in flags]
    declared: list[tuple[str, Assignment | None]] = []
    for name, equals, value in (word.partition("=") for word in words):
        if shown == "export -f":
            shell.variables[f"function {name}"] = Variable({}, is_exported=True)
        elif re.fullmatch(NAME, name):
            declared.append((name, Assignment(name, None, False, (value,)) if equals else None))
        elif shown == "export" and MARK.search(name):
            shell.forget(name, unknowns.derived(name))
        elif re.match(rf"{NAME}[+[]", name) or MARK.search(name):
            shell.give_up(place, kind)
    follows_array = False
    for each in command.declared:  # All values are expanded before any is assigned, but for arrays.
        declared.append((each.name, shell.expanded(each, place)))
        if each.subscript is not None or (
            follows_array and not all(isinstance(p, str) for p in each.value)
        ):
            shell.give_up(place, kind)
        follows_array |= isinstance(each.value, list)
    if kind == "local" and shell.hidden is None:
        return False
    if shell.failure and len(declared) == 1 and not flags:
        shell.forget(declared[0][0], shell.unknown(place, "an expansion that fails"))
        return False
    shell.go_on()
    if not declared:
        shell.printed.append(unknowns.mark(unread))
    is_plain = set(options) <= set({"export": "n", "readonly": "aA"}.get(kind, "aAgrx"))
    has_options_first = arguments[: len(flags)] == flags and not command.has_late_words
    is_ambiguous = len(dict(declared)) < len(declared) or (flags and not has_options_first)
    if command.assignments or is_ambiguous or (set(options) & set("fFp") and shown != "export -f"):
        shell.give_up(place, kind)
    hidden = None if kind in ("export", "readonly") or "g" in options else shell.hidden
    for name, assignment in declared:
        old = shell.variable(name)
        if old.scope == "command" or (old.scope and "g" in options) or "-" in flags:
            shell.give_up(place, kind)
        if hidden is not None and name not in hidden and not old.is_readonly:
            hidden[name] = old
            old = Variable({}, old.is_exported, unknown=old.unknown, scope="function")
            shell.variables[name] = old
        elif hidden is not None and old.is_readonly:
            shell.give_up(place, kind)
        if kind == "export" or "x" in options:
            shell.update(name, is_exported=kind != "export" or "n" not in options)
        if set(options) & set("aA"):
            shell.update(name, is_array=True, is_associative="A" in options)
            changes_type = old.is_associative != ("A" in options) and (old.items or old.is_array)
            if changes_type or (kind == "readonly" and not assignment):
                shell.update(name, unknown=unknowns.mark(unread))
        if not is_plain:  # An attribute alters later assignments too.
            shell.update(name, unknown=unknowns.mark(unread))
            shell.update(name, is_integer=old.is_integer or "i" in options)
        if assignment:
            is_text = shell.variable(name).is_array and not isinstance(assignment.value, list)
            shell.assign(assignment, place)
            if is_text:  # `declare -a A='(1 2)'` parses its value again.
                shell.give_up(place, kind)
        if "n" in options and kind != "export":
            _refer(shell, name, unread)
        if kind == "readonly" or "r" in options:
            shell.update(name, is_readonly=True)
    return (is_plain and len(declared) >= len(words)) or shell.trace.question(unread)


def _refer(shell: Shell, name: str, unread: Unknown) -> None:
    """After `declare -n`, neither the name nor the variable that it refers to is known."""
    if not re.fullmatch(NAME, target := shell.variable(name).items.get("0", "")):
        shell.give_up(unread.place, "declare", "a reference to a variable that is not named here")
    shell.refer(name, shell.trace.unknowns.mark(unread))
    shell.refer(target, shell.trace.unknowns.mark(unread))


def follow(shell: Shell, words: list[str], command: Command) -> Status | None:
    """The status of a command that runs no other code. None where only a run would tell it."""
    place, folder, name = command.place, shell.site.folder, words[0]
    match words:
        case ["true" | ":" | "false", *_]:
            return name != "false"
        case ["getopts", _, target] if not shell.arguments:
            _forget(shell, [name, target], place)
            return False
        case ["read", *options, target] if options in _READS_ALL and _reads_all(shell, command):
            text = shell.text(command.here_documents[-1])
            shell.forget(target, text.strip(shell.separators()))
            return False  # `read` fails when it reaches the end of its input.
        case ["read" | "mapfile" | "readarray" | "getopts", *_]:
            _forget(shell, words, place)
            return None
        case ["printf", option, *rest] if option.startswith("-v") and "%n" not in "".join(rest):
            _forget(shell, [name, option[2:] or "".join(rest[:1])], place)
            return None
        case ["unset", "-f", *names]:
            for each in names:
                shell.functions.pop(each, None)
        case ["unset", "-v", *names] | ["unset", *names]:
            for each in names:
                _unset(shell, each, place)
        case ["shift", *counts] if not shell.arguments:
            status = Unknown(place, "the number of arguments")
            return counts == ["0"] or Question(f"{place} shift", status, presumed=False)
        case ["shift", *counts] if re.fullmatch(r"\d{1,9}", " ".join(counts or ["1"])):
            return _shift(shell, int(counts[0]) if counts else 1, place)
        case ["set", *options] if options:
            rest = set_options(shell, options, place)
            if rest:
                shell.arguments = rest[rest[0] == "--" :]
        case ["trap", code, *signals] if signals and all(_is_quiet(code, s) for s in signals):
            shell.may_stop = True  # At the exit, the code may print or change the status.
        case ["cd" | "pushd" | "popd", *targets]:
            return _change_folder(shell, name, "".join(targets[-1:]), place)
        case ["pwd"] | ["pwd", "-P" | "-L"]:
            shell.printed.append(os.path.abspath(folder))
        case ["expr", *terms] if _is_small_sum(terms):
            shell.printed.append(value := shell.calculate(" ".join(terms), place))
            return None if MARK.search(value) else value != "0"
        case ["dirname", *options, path] if _is_one_path(options, path):
            shell.printed.append(os.path.dirname(path.rstrip("/") or "/") or ".")
        case ["realpath", *options, path] if _is_one_path(options, path):
            shell.printed.append(os.path.abspath(os.path.join(folder, path)))
        case ["readlink", "-f" | "-e" | "-m", *options, path] if _is_one_path(options, path):
            shell.printed.append(os.path.abspath(os.path.join(folder, path)))
        case _:
            if _has_effects(words):
                shell.give_up(place, name, f"`{shell.trace.unknowns.shown(' '.join(words)):.60}`")
            return None
    return True


def _has_effects(words: list[str]) -> bool:
    """Whether a command that is not modelled may change the shell."""
    match words:
        case ["printf", text, *rest] if re.search(r"%[^a-zA-Z%]*n", " ".join([text, *rest[:1]])):
            return True
        case ["command", name, *_] if name[:1] != "-" and not MARK.search(name):
            return bool(STATEFUL.fullmatch(name)) or name == "exec"
    return bool(STATEFUL.fullmatch(words[0])) and not _HARMLESS.fullmatch(" ".join(words))


def _is_quiet(code: str, signal: str) -> bool:
    """Whether a trap changes nothing while the script runs undisturbed."""
    return bool(_SIGNAL.fullmatch(signal) or (signal == "ERR" and _ONLY_REPORTS.fullmatch(code)))


def _reads_all(shell: Shell, command: Command) -> bool:
    return bool(command.here_documents) and not (command.inputs or shell.separators().strip())


def _is_one_path(options: list[str], path: str) -> bool:
    is_plain = set(options) <= {"--", "-e", "-m", "-s"}
    return is_plain and path[:1] not in ("", "-") and not MARK.search(path)


def _is_small_sum(terms: list[str]) -> bool:
    """Whether `expr` computes as the shell does: it has no signs, and it never overflows."""
    if len(terms) > 99 or not re.fullmatch(rf"{_TERM}( [-+*/%] {_TERM})*", " ".join(terms)):
        return False
    pairs = zip(["", *terms], terms, strict=False)
    return math.prod(int(n) + 1 for sign, n in pairs if n.isdecimal() and sign != "/") < 2**63


def _forget(shell: Shell, words: list[str], place: str) -> None:
    """Makes each variable unknown that a command such as `read` is given."""
    name, mark = words[0], shell.unknown(place, f"the command `{words[0]}`")
    is_array, is_value = name in ("mapfile", "readarray"), False
    for word in words[1:]:
        if is_value:
            is_value = False
        elif re.fullmatch(r"-[rset]*a", word):
            is_array = True
        elif re.fullmatch(r"-[rse]*t", word):
            is_value = name == "read"
        elif option := re.fullmatch(r"-[rse]*(?:[dinNpuO](.*))?", word):
            is_value = option[1] == ""
        elif word.startswith("-"):
            shell.give_up(place, name)
        else:
            shell.forget(word, mark, is_array=is_array)


def _unset(shell: Shell, name: str, place: str) -> None:
    if not re.fullmatch(NAME, name) and name[:1] != "-":
        shell.forget(name, shell.unknown(place, "what `unset` leaves"))
        return
    old = shell.variable(name)
    # Unsetting a caller's local variable uncovers the variable that it hides.
    uncovers = old.scope and name not in (shell.hidden or ())
    if uncovers or old.is_readonly or name in shell.functions or name[0] == "-":
        shell.give_up(place, "unset")
    shell.variables[name] = Variable({}, unknown=old.unknown, scope=old.scope)


def _shift(shell: Shell, count: int, place: str) -> Status:
    arguments, unknowns = shell.arguments or [], shell.trace.unknowns
    if doubt := shell.uncounted(arguments[:count]):
        shell.arguments = [unknowns.spread(doubt)]
        return shell.trace.question(Unknown(place, "the number of arguments"))
    if count <= len(arguments):
        shell.arguments = arguments[count:]
    return count <= len(arguments)


def set_options(shell: Shell, words: list[str], place: str) -> list[str]:
    """Follows the options that `set` or `bash` is given, and returns the words after them."""
    rest = words[::-1]
    while rest and rest[-1] != "--" and rest[-1].startswith(("-", "+")):
        sign, letters = (word := rest.pop())[0], word[1:]
        for letter in letters or "?":
            option = _OPTIONS.get(rest.pop(), "?") if letter == "o" and rest else letter
            if option not in _OPTIONS.values():
                shell.give_up(place, "set", f"the option {shell.trace.unknowns.shown(word):.40}")
            shell.exports_all = sign == "-" if option == "a" else shell.exports_all
            shell.may_stop |= option == "e"
            shell.stops_at_unset |= option == "u"
    return rest[::-1]


def _change_folder(shell: Shell, name: str, target: str, place: str) -> Status:
    left, pushed = shell.site.folder, shell.pushed_folders
    if name == "popd":
        folder, shell.pushed_folders = (left, *pushed)[-1], pushed[:-1]
    elif target == "-":
        folder = shell.previous_folder
    else:
        folder = os.path.normpath(os.path.join(left, target or os.path.expanduser("~")))[:4096]
        shell.pushed_folders = (*pushed[-MAX_DEPTH:], left) if name == "pushd" else pushed
    shell.site, shell.previous_folder = shell.site._replace(folder=folder), left
    shell.variables.pop("PWD", None)
    unknown = Unknown(place, f"the command `{name}`")
    if name != "cd" or target == "-":
        shell.printed.append(shell.trace.unknowns.mark(unknown))
    elif shell.trace.is_folder(shell.site):
        return True
    return shell.trace.question(unknown)
