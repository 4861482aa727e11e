"""Follows a script's commands and control flow. It starts no process and writes no file."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator

from optim_factory.config.ignoring import Remark
from optim_factory.frameworks.scripts.shell import builtins, syntax
from optim_factory.frameworks.scripts.shell.conditions import Condition
from optim_factory.frameworks.scripts.shell.expansion import Shell, Variable
from optim_factory.frameworks.scripts.shell.parser import parse
from optim_factory.frameworks.scripts.shell.starters import Start, environment, start_of
from optim_factory.frameworks.scripts.shell.syntax import Command, Node
from optim_factory.frameworks.scripts.shell.trace import FROM_ITS_FOLDER, Call, Site, Write
from optim_factory.frameworks.scripts.shell.unknowns import MARK, Question, Status, Unknown

# Set-up scripts are long, full of tests of the machine, and hold no training settings.
_TOOLKIT = re.compile(r"(?i)(ascend|cann).*/set_?env\.\w+$|(conda\.sh|activate|shrc|profile)$")
_IN_PLACE = re.compile(r"-[a-zA-Z]*i|--in-?place")


class _Jump(Exception):
    """`exit`, `return`, `break` or `continue`."""

    def __init__(self, kind: str, status: Status = True, levels: int = 1) -> None:
        self.kind, self.status, self.levels = kind, status, levels


def run_to_exit(shell: Shell, body: Node) -> Status:
    try:
        return _run(shell, body)
    except _Jump as jump:
        return jump.status


def _run(shell: Shell, node: Node) -> Status:
    shell.trace.guard.spend(1)
    status: Status = True
    match node:
        case bool():
            return node
        case list():
            with shell.trace.guard.nested():
                for each in node:
                    status = _run(shell, each)
        case Command():
            return _command(shell, node)
        case syntax.Subshell(body, is_piped):
            return run_to_exit(shell.subshell(printed=[] if is_piped else shell.printed), body)
        case syntax.Chain(first, rest):
            status = _run(shell, first)
            for operator, each in rest:
                if (status := shell.trace.decide(status)) == (operator == "&&"):
                    status = _run(shell, each)
        case syntax.If(branches, otherwise):
            taken = (body for test, body in branches if shell.trace.decide(_run(shell, test)))
            return _run(shell, next(taken, otherwise))
        case syntax.For():
            _for(shell, node)
        case syntax.While():
            _while(shell, node)
        case syntax.Test(place, words):
            return Condition(shell, place).double_brackets(words)
        case syntax.Arithmetic(place, expression):
            return Condition(shell, place).arithmetic(shell.text(expression))
        case syntax.Function(name, body):
            shell.functions[name] = body
        case syntax.Unreadable():
            raise node
    return status


def _for(shell: Shell, loop: syntax.For) -> None:
    """An unknown item runs once or twice, which shows the flags that differ between rounds."""
    unknown = Unknown(loop.place, "the items of a loop")
    with _until("break"):
        for item in [item for word in loop.items for item in shell.items(word, loop.place)]:
            if mark := shell.variable(loop.name).unknown:  # As after `declare -n`.
                shell.update(item, unknown=mark)
            is_known = not MARK.search(item)
            rounds = 1 if is_known else 1 + shell.trace.decide(Question(loop.place, unknown))
            for _ in range(rounds):
                shell.set(loop.name, item if is_known else shell.trace.unknowns.mark(unknown))
                with _until("continue"):
                    _run(shell, loop.body)


def _while(shell: Shell, loop: syntax.While) -> None:
    """A loop of unknown length runs twice, which shows the flags that differ between rounds."""
    asked, open_rounds, is_endless = shell.trace.asked, 0, False
    match loop.test:
        case [Command(words=[("true",) | (":",)])]:
            is_endless = True
    with _until("break"):
        while open_rounds < 2:
            before = len(asked)
            if not shell.trace.decide(_run(shell, loop.test)):
                return
            is_open = len(asked) > before
            with _until("continue"):
                _run(shell, loop.body)
            _run(shell, loop.step)
            open_rounds += is_open or (is_endless and len(asked) > before)


@contextlib.contextmanager
def _until(kind: str) -> Iterator[None]:
    try:
        yield
    except _Jump as jump:
        if jump.levels > 1 and kind == "break":  # It leaves this loop for an outer one.
            jump.levels -= 1
            raise
        if jump.kind != kind or jump.levels > 1:
            raise


def _command(shell: Shell, command: Command) -> Status:
    trace, place = shell.trace, command.place
    if command.words[:1] not in ([("echo",)], [("printf",)]):
        trace.guard.spend(len(command.mentions))
        for mention in command.mentions:
            trace.mentions[mention.flag] = [mention, *trace.mentions.get(mention.flag, [])[:8]]
    is_document = command.words == [("cat",)] and command.here_documents
    document = shell.text(command.here_documents[-1]) if is_document else None
    for operator, output in command.outputs:
        text = document if operator in (">", "1>", ">|") else None
        trace.writes.append(Write(place, shell.site, shell.text(output), text))
    if document is not None:
        if all(operator.startswith("2") for operator, _ in command.outputs):
            shell.printed.append(document.rstrip("\n"))
        return True
    shell.substituted = True
    words = [text for word in command.words for text in shell.fields(word)]
    if words and words[0] in syntax.DECLARERS:
        builtins.declare(shell, words[0], words[1:], command)
        return True
    # Assignments before a command hold for that command alone.
    outer = {each.name: shell.variable(each.name) for each in command.assignments if words}
    for assignment in command.assignments:
        shell.assign(assignment, place)
    for name in outer:
        shell.update(name, is_exported=True)
    try:
        return _execute(shell, words, command) if words else shell.substituted
    finally:
        shell.variables |= outer


def _execute(shell: Shell, words: list[str], command: Command) -> Status:
    place = command.place
    match words:
        case [name, *arguments] if name in shell.functions:
            return _call(shell, shell.functions[name], arguments)
        case ["[", *terms, _] | ["test", *terms]:
            return Condition(shell, place).single_brackets(terms)
        case ["let", *terms] if terms:
            return Condition(shell, place).arithmetic(",".join(terms))
        case ["exit" | "return" as kind, code] if not MARK.search(code):
            raise _Jump(kind, code == "0")
        case ["exit" | "return" as kind, *_]:
            raise _Jump(kind, Question(place, Unknown(place, "a status")))
        case ["break" | "continue" as kind, *levels]:
            raise _Jump(kind, levels=int(levels[0][:3]) if levels and levels[0].isdecimal() else 1)
        case ["source" | ".", name, *arguments]:
            _source(shell, name, arguments, place)
            return True
        case ["eval", *arguments]:
            builtins.note_printed_code(shell, arguments, place)
            return _run(shell, parse(" ".join(arguments), place, shell.trace.guard))
    status = builtins.follow(shell, words, command)
    return _external(shell, words, command) if status is None else status


def _call(shell: Shell, body: Node, arguments: list[str]) -> Status:
    outer = shell.arguments, shell.hidden
    shell.arguments, shell.hidden = arguments, {}
    try:
        return _run(shell, [body])
    except _Jump as jump:
        if jump.kind != "return":
            raise
        return jump.status
    finally:
        shell.variables |= shell.hidden
        shell.arguments, shell.hidden = outer


def _external(shell: Shell, words: list[str], command: Command) -> Status:
    trace, place, name = shell.trace, command.place, os.path.basename(words[0])
    words = [trace.unknowns.without_pattern_marks(word) for word in words]
    if changed := _changed_files(name, words[1:]):
        trace.writes += (Write(place, shell.site, file) for file in changed)
    elif name not in ("echo", "printf"):
        start = start_of(words)
        if not (start and _start(shell, start, command)):
            flags = {word[2:].partition("=")[0] for word in words if word.startswith("--")}
            mentions = {flag: trace.mentions.get(flag, []) for flag in flags}
            missing = start.script if start else ""
            trace.calls.append(Call(place, words, mentions, shell.site, len(trace.writes), missing))
    unknown = Unknown(place, f"the command `{trace.unknowns.shown(name):.40}`")
    shell.printed.append(trace.unknowns.mark(unknown))
    if name == "exec" and len(words) > 1:
        raise _Jump("exit", Question(place, unknown))
    return name in ("echo", "printf", "mkdir") or Question(place, unknown)


def _changed_files(name: str, arguments: list[str]) -> list[str]:
    """The words that may name a file which the command `name` changes."""
    if name in ("cp", "mv", "ln") and len(arguments) > 1:  # The target may be a folder.
        return [arguments[-1], os.path.join(arguments[-1], os.path.basename(arguments[-2]))]
    edits = name in ("sed", "perl", "yq") and any(map(_IN_PLACE.match, arguments))
    return arguments if edits or name == "tee" else []


def _script(shell: Shell, name: str) -> tuple[Node, str] | None:
    """The commands in a file, as the script last wrote it or else from disk, and its path."""
    trace = shell.trace
    write, path = trace.last_write(shell.site, name), shell.site.find(name)
    if write and write.text is not None:
        return parse(write.text, write.place, trace.guard), shell.site.script
    if write and path:
        shown = trace.unknowns.shown(name)
        problem = f"this changes {shown}, which can only be read as it is now"
        fix = "Make the change in that file."
        trace.remarks.append(Remark(write.place, problem, fix, os.path.basename(shown)))
    return (trace.parse_file(path), str(path)) if path else None


def _start(shell: Shell, start: Start, command: Command) -> bool:
    """Follows the code that a command hands to a new shell. False where it is not found."""
    if start.script and (found := _script(shell, start.script)):
        body, script = found
    elif not start.script and (start.text or command.here_documents):
        text = start.text or shell.text(command.here_documents[-1])
        body, script = parse(text, command.place, shell.trace.guard), shell.site.script
    else:
        return False
    inner = Shell(
        shell.trace, run_to_exit, Site(script, shell.site.folder), start.arguments or None
    )
    shell.trace.guard.spend(len(shell.variables) // 50)
    added, inherited = environment(start.options)
    for name, variable in shell.variables.items():
        if variable.is_exported and (inherited is None or name in inherited):
            inner.variables[name] = variable._replace(is_readonly=False)
        elif name in os.environ:
            inner.variables[name] = Variable({})
    for name, value in (added | {"BASH_SOURCE": script}).items():
        inner.variables[name] = Variable({"0": value}, is_exported=True)
    run_to_exit(inner, body)
    return True


def _source(shell: Shell, name: str, arguments: list[str], place: str) -> None:
    trace = shell.trace
    named, shown = trace.unknowns.named(name)[-500:], trace.unknowns.shown(name)
    if _TOOLKIT.search(named):
        return
    if found := _script(shell, name):
        outer, given = shell.variable("BASH_SOURCE"), shell.arguments
        shell.update("BASH_SOURCE", items={"0": found[1]})
        shell.arguments = arguments or given
        try:
            with _until("return"):
                _run(shell, found[0])
        finally:
            shell.variables["BASH_SOURCE"] = outer
            shell.arguments = given if arguments else shell.arguments
        return
    trace.unread_code, trace.set_since = Remark(place, f"{shown}, which is not found"), set()
    if "env" not in os.path.basename(named).lower():
        problem, fix = f"{shown} is not found", FROM_ITS_FOLDER
        if unknown := trace.unknowns.first(name):
            problem = f"the sourced file depends on {unknown.cause}"
            fix = "Write its path in the script."
        trace.remarks.append(Remark(place, f"{problem}, so what it sets is not read", fix))
        trace.unread_code = trace.remarks[-1]._replace(name=os.path.basename(shown))
