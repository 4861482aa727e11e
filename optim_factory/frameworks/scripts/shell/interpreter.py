"""Follows a script's commands and control flow. It starts no process and writes no file."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator

from optim_factory.config.ignoring import Remark
from optim_factory.frameworks.scripts.shell import builtins, syntax
from optim_factory.frameworks.scripts.shell.conditions import Condition
from optim_factory.frameworks.scripts.shell.expansion import FILE_PATTERN, Shell, Variable
from optim_factory.frameworks.scripts.shell.parser import parse
from optim_factory.frameworks.scripts.shell.starters import (
    Start,
    changes_environment,
    environment,
    shell_options,
    start_of,
)
from optim_factory.frameworks.scripts.shell.syntax import NAME, Command, Node
from optim_factory.frameworks.scripts.shell.trace import FROM_ITS_FOLDER, Call, Site, Write
from optim_factory.frameworks.scripts.shell.unknowns import MARK, Status, Unknown

# Set-up scripts are long, full of tests of the machine, and hold no training settings.
_TOOLKIT = re.compile(r"(?i)(ascend|cann).*/set_?env\.\w+$|(conda\.sh|activate|shrc|profile)$")
# What these print sets no training variables: set-up code, a program's path, or nothing at all,
# as in `if $(ssh host test -f file)`.
_SET_UP_TOOL = re.compile(r"`(conda|\w*mamba|pyenv|brew|spack|modulecmd|ssh(-agent)?|which)`")
_IN_PLACE = re.compile(r"-[a-zA-Z]*i|--in-?place")


class _Jump(Exception):
    """`exit`, `return`, `break` or `continue`."""

    def __init__(self, kind: str, status: Status = True, levels: int = 1) -> None:
        self.kind, self.status, self.levels = kind, status, levels


def run_to_exit(shell: Shell, body: Node) -> Status:
    doubts = shell.doubts
    try:
        status = _run(shell, body)
    except _Jump as jump:
        status = jump.status
        if jump.kind in ("break", "continue"):
            shell.give_up(shell.site.script, jump.kind)
    reason = shell.failure or (shell.doubts[-1] if shell.doubts != doubts else None)
    if not (reason or shell.may_stop):
        return status
    unknown = Unknown(reason.place if reason else shell.site.script, "how far a subshell gets")
    shell.printed.append(shell.trace.unknowns.mark(unknown))
    return shell.trace.question(unknown)


def _run(shell: Shell, node: Node) -> Status:
    shell.trace.guard.spend(1)
    if not isinstance(node, list | bool):
        shell.go_on()
    status: Status = True
    match node:
        case bool():
            return node
        case list():
            with shell.trace.guard.nested():
                for each in node:
                    if not isinstance(each, syntax.EndOfLine):
                        status = _run(shell, each)
                    elif shell.failure and not shell.is_subshell:
                        status = shell.trace.question(Unknown(shell.failure.place, "a status"))
                        shell.failure = None
        case Unknown():
            return shell.trace.question(node)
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
        case syntax.For() | syntax.While():
            return _loop(shell, node)
        case syntax.Test(place, words):
            return Condition(shell, place).double_brackets(words)
        case syntax.Arithmetic(place, expression):
            return Condition(shell, place).arithmetic(shell.text(expression))
        case syntax.Function(name, body):
            shell.functions[name] = body
        case syntax.Unreadable():
            raise node
    return status


def _loop(shell: Shell, loop: syntax.For | syntax.While) -> Status:
    shell.loops += 1
    try:
        with _until("break"):
            return _for(shell, loop) if isinstance(loop, syntax.For) else _while(shell, loop)
        return True
    finally:
        shell.loops -= 1


def _round(shell: Shell, body: Node) -> Status:
    with _until("continue"):
        return _run(shell, body)
    return True


def _for(shell: Shell, loop: syntax.For) -> Status:
    trace, unknown = shell.trace, Unknown(loop.place, "the items of a loop")
    status: Status = True
    for item in [item for word in loop.items for item in shell.items(word, loop.place)]:
        if mark := shell.trace.referenced.get(loop.name):
            shell.refer(item, mark)
        is_open, widened = trace.unknowns.is_uncounted(item), set[str]()
        while not is_open or trace.decide(trace.question(unknown)):
            value = trace.unknowns.derived(trace.unknowns.mark(unknown), item) if is_open else item
            shell.assign(syntax.Assignment(loop.name, None, False, (value,)), loop.place)
            before = shell.subshell([]) if is_open else shell
            status = _round(shell, loop.body)
            if not (is_open and _widen(shell, before, widened, unknown)):
                break
    return status


def _while(shell: Shell, loop: syntax.While) -> Status:
    asked, widened, is_endless = shell.trace.asked, set[str](), False
    status: Status = True
    match loop.test:
        case [Command(words=[("true",) | (":",)])]:
            is_endless = True
    while True:
        count, before = len(asked), shell.subshell([])
        if not shell.trace.decide(_run(shell, loop.test)):
            return status
        is_open = len(asked) > count
        status = _round(shell, loop.body)
        _run(shell, loop.step)
        if is_open or (is_endless and len(asked) > count):
            unknown = Unknown(asked[count].unknown.place, "how often a loop runs")
            if not _widen(shell, before, widened, unknown):
                return status


def _widen(shell: Shell, before: Shell, widened: set[str], unknown: Unknown) -> bool:
    """Forgets what a round has changed, in a loop of unknown length. False if nothing is new.

    The next round then stands for all the later ones.
    """
    mark, count = shell.trace.unknowns.mark(unknown), len(widened)
    for name in shell.changes(before):
        variable = shell.variable(name)
        widened.add(name)
        is_known = variable.is_array or not MARK.search(variable.items.get("0", ""))
        if is_known and not variable.is_readonly:
            shell.forget(name, mark, is_array=variable.is_array)
    if shell.arguments != before.arguments:
        shell.arguments = [shell.trace.unknowns.spread(mark)]
        widened.add("@")
    return len(widened) > count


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
    is_cat = command.words == [("cat",)] and "cat" not in shell.functions
    is_document = is_cat and command.here_documents and not command.inputs
    document = shell.text(command.here_documents[-1]) if is_document else None
    if not _redirect(shell, command, document):
        return False
    printed = len(shell.printed)
    status = True if document is not None else _simple(shell, command)
    if document is not None:
        shell.printed.append(document.rstrip("\n"))
    # Without words, it redirects a block or is `$(<file)`.
    is_diverted = any(operator[0] != "2" for operator, _ in command.outputs)
    if (command.inputs and not command.words) or (
        is_diverted and (len(shell.printed) > printed or not command.words)
    ):
        shell.printed[printed:] = [shell.unknown(place, "a redirection")]
    return status


def _redirect(shell: Shell, command: Command, document: str | None) -> bool:
    """Records the files that a command writes. False on the way where an input is missing."""
    trace, place = shell.trace, command.place
    redirections = command.outputs + command.inputs
    # Some commands expand their redirections in a subshell, and others do not.
    for word in [*(word for _, word in redirections), *command.here_documents]:
        shell.forget_effects(word, shell.unknown(place, "a redirection"))
    for index, (operator, output) in enumerate(command.outputs):
        is_last = all(later[0] == "2" for later, _ in command.outputs[index + 1 :])
        is_whole = operator in (">", "1>", ">|") and is_last and not shell.doubts
        trace.writes.append(
            Write(place, shell.site, shell.text(output), document if is_whole else None)
        )
    for operator, _ in redirections:
        if operator[0] == "{":
            shell.forget(operator[1:].partition("}")[0], shell.unknown(place, "a redirection"))
    reads_file = any(
        operator.lstrip("0123456789") == "<" and word != ("/dev/null",)
        for operator, word in command.inputs
    )
    if reads_file and not _is_program(shell, command):  # A program's status is unknown anyway.
        return trace.decide(trace.question(Unknown(place, "a file")))
    return True


def _is_program(shell: Shell, command: Command) -> bool:
    match command.words:
        case [(str(name),), *_]:
            is_modelled = name in (":", "true", "[", "test", "expr") or name in shell.functions
            return not (is_modelled or builtins.STATEFUL.fullmatch(name))
    return False


def _simple(shell: Shell, command: Command) -> Status:
    place = command.place
    shell.substituted = True
    words = [text for word in command.words for text in shell.fields(word, place)]
    if words and words[0] in syntax.DECLARERS:
        if words[0] in shell.functions:
            shell.give_up(place, words[0], f"a function named {words[0]}")
        return builtins.declare(shell, words[0], words[1:], command)
    # Assignments before a command hold for that command alone.
    outer: dict[str, Variable] = {}
    for assignment in command.assignments:
        if words:  # The value's expansion may itself assign, and that lasts.
            assignment = shell.expanded(assignment, place)
            outer.setdefault(assignment.name, shell.variable(assignment.name))
        shell.assign(assignment, place)
    for name in outer:
        shell.update(name, is_exported=True, scope="command")
        if outer[name].is_array or shell.variable(name).is_array or outer[name].is_readonly:
            shell.give_up(place, name, f"an assignment to {name} before a command")
    try:
        return _execute(shell, words, command) if words else shell.substituted
    finally:
        shell.variables |= outer


def _execute(shell: Shell, words: list[str], command: Command) -> Status:
    place, unknowns = command.place, shell.trace.unknowns
    if builtins.STATEFUL.fullmatch(words[0]):
        shell.go_on()
    match words:
        case [name, *arguments] if name in shell.functions:
            return _call(shell, shell.functions[name], arguments)
        case ["[", *terms, "]"] | ["test", *terms]:
            return Condition(shell, place).single_brackets(terms)
        case ["let", *terms] if terms:
            terms = [unknowns.without_pattern_marks(term, FILE_PATTERN) for term in terms]
            has_braces = any(unknowns.without_pattern_marks(term) != term for term in terms)
            if has_braces or any(MARK.search(term.partition("=")[0]) for term in terms):
                shell.give_up(place, "let")
            return Condition(shell, place).arithmetic(",".join(terms))
        case ["return", *_] if not shell.can_return:
            return False
        case ["exit" | "return" as kind, *codes] if len(codes) < 2:
            is_known = re.fullmatch(r"\d{1,9}", code := "".join(codes))
            unknown = Unknown(place, "a status")
            raise _Jump(kind, int(code) % 256 == 0 if is_known else shell.trace.question(unknown))
        case ["break" | "continue" as kind, *levels] if re.fullmatch(
            "[1-9]", " ".join(levels or "1")
        ):
            if not shell.loops:
                return True
            raise _Jump(kind, levels=min(int(levels[0]) if levels else 1, shell.loops))
        case ["source" | ".", name, *arguments] if not name.startswith("-"):
            return _source(shell, name, arguments, place)
        case ["eval", *arguments] if arguments[:1] != ["--"]:
            text = unknowns.without_pattern_marks(" ".join(arguments), FILE_PATTERN)
            return _run(shell, parse(text, place, shell.trace.guard))
    status = builtins.follow(shell, words, command)
    if status is None:
        status = _external(shell, words, command)
        _doubt_name(shell, words, place)
    return status


def _doubt_name(shell: Shell, words: list[str], place: str) -> None:
    """Gives up where what was taken for a program may have acted on the shell itself."""
    unknowns = shell.trace.unknowns
    name = next(filter(None, map(unknowns.presumed, words)), "")
    if unknown := unknowns.first(name):
        is_program = "/" in name or any(word.endswith(".py") for word in words)
        if not (is_program or _SET_UP_TOOL.search(unknown.cause)):
            shell.give_up(place, "eval", f"code that depends on {unknown.cause}")
    elif name != words[0]:  # An unset variable stands before the name, or in it.
        is_own = builtins.STATEFUL.fullmatch(name) or name in shell.functions or name == "exec"
        if is_own or re.match(rf"{NAME}[=+[]", name):
            shell.give_up(place, "eval", "a command that starts with an unset variable")
    elif f"function {name}" in shell.variables:
        shell.give_up(place, name, f"the exported function {name}")
    elif name == "kill" and any(
        w == "0" or re.search(r"\$\$|PID$", _cause(shell, w)) for w in words
    ):
        shell.give_up(place, name, "a signal to the script itself")
        shell.trace.doubts += shell.doubts[-1:]


def _cause(shell: Shell, word: str) -> str:
    return unknown.cause if (unknown := shell.trace.unknowns.first(word)) else ""


def _call(shell: Shell, body: Node, arguments: list[str]) -> Status:
    outer = shell.arguments, shell.hidden, shell.loops, shell.can_return
    shell.arguments, shell.hidden, shell.loops, shell.can_return = arguments, {}, 0, True
    try:
        return _run(shell, [body])
    except _Jump as jump:
        if jump.kind != "return":
            raise
        return jump.status
    finally:
        shell.variables |= shell.hidden
        shell.arguments, shell.hidden, shell.loops, shell.can_return = outer


def _external(shell: Shell, words: list[str], command: Command) -> Status:
    trace, place, name = shell.trace, command.place, os.path.basename(words[0])
    words = [_as_passed(shell, word) for word in words]
    if changed := _changed_files(name, words[1:]):
        trace.writes += (Write(place, shell.site, file) for file in changed)
    elif name not in ("echo", "printf"):
        start = start_of(words)
        if not (start and _start(shell, start, command)):
            flags = {word[2:].partition("=")[0] for word in words if word.startswith("--")}
            mentions = {flag: trace.mentions.get(flag, []) for flag in flags}
            missing = start.script if start else ""
            writes = len(trace.writes)
            trace.calls.append(
                Call(
                    place, words, mentions, shell.site, writes, missing, shell.doubts + trace.doubts
                )
            )
    unknown = Unknown(place, f"the command `{trace.unknowns.shown(name):.40}`")
    status = trace.question(unknown, trace.unknowns.key(" ".join(words)))
    shell.printed.append(trace.unknowns.mark(unknown._replace(source=hash(status.key))))
    if words[0] == "exec" and len(words) > 1:
        raise _Jump("exit", status)
    return name == "echo" or status


def _as_passed(shell: Shell, word: str) -> str:
    """A pattern stays unknown, but brackets alone, as in `[0.9,0.95]`, are passed as text."""
    unknowns = shell.trace.unknowns
    if (text := unknowns.without_pattern_marks(word)) == word:
        return word
    has_braces = unknowns.without_pattern_marks(word, FILE_PATTERN) != text
    return re.sub(r"[*?{]" if has_braces else r"[*?]", unknowns.derived(word), text)


def _changed_files(name: str, arguments: list[str]) -> list[str]:
    """The words that may name a file which the command `name` changes."""
    if name in ("cp", "mv", "ln") and len(arguments) > 1:  # The target may be a folder.
        inside = os.path.join(arguments[-1], os.path.basename(arguments[-2]))
        return [*(arguments if name == "mv" else arguments[-1:]), inside]
    edits = name in ("sed", "perl", "yq") and any(map(_IN_PLACE.match, arguments))
    return arguments if edits or name in ("tee", "rm", "truncate") else []


def _script(shell: Shell, name: str) -> tuple[Node, str] | None:
    """The commands in a file, as the script last wrote it or else from disk, and its path."""
    trace = shell.trace
    write, path = trace.last_write(shell.site, name), trace.find(shell.site, name)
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
    inner.doubts, inner.forgotten = shell.doubts, shell.forgotten
    builtins.set_options(inner, shell_options(start.options), command.place)
    if changes_environment(start.options):
        inner.give_up(command.place, "env", "an option of `env` or `exec`")
    added, inherited = environment(start.options)
    for name, variable in shell.variables.items():
        is_passed = variable.is_exported and not variable.is_array and name != "IFS"
        if variable.unknown or (is_passed and (inherited is None or name in inherited)):
            items = {"0": variable.unknown} if variable.unknown else variable.items
            inner.variables[name] = Variable(items, is_exported=True)
        elif name in os.environ and not shell.forgotten:
            inner.variables[name] = Variable({})
    for name, value in (added | {"BASH_SOURCE": script}).items():
        inner.variables[name] = Variable({"0": value}, is_exported=True)
    run_to_exit(inner, body)
    return True


def _source(shell: Shell, name: str, arguments: list[str], place: str) -> Status:
    trace = shell.trace
    named, shown = trace.unknowns.named(name)[-500:], trace.unknowns.shown(name)
    status: Status = trace.question(Unknown(place, "the command `source`"))
    if _TOOLKIT.search(named):
        return status
    if found := _script(shell, name):
        outer, given, could_return = (
            shell.variable("BASH_SOURCE"),
            shell.arguments,
            shell.can_return,
        )
        shell.update("BASH_SOURCE", items={"0": found[1]})
        shell.arguments, shell.can_return = arguments or given, True
        try:
            with _until("return"):
                status = _run(shell, found[0])
        finally:
            shell.variables["BASH_SOURCE"], shell.can_return = outer, could_return
            if arguments and shell.arguments is not arguments:  # Bash keeps some such changes.
                given = [trace.unknowns.spread(shell.unknown(place, "a sourced file's arguments"))]
            shell.arguments = given if arguments else shell.arguments
        return status
    is_output = MARK.fullmatch(name) and trace.unknowns.presumed(name)
    is_pattern = trace.unknowns.without_pattern_marks(name) != name
    if is_output or is_pattern or name.startswith("/dev/") or trace.last_write(shell.site, name):
        shell.give_up(place, "source", "code that is only known when the script runs")
        return status
    trace.unread_code, trace.set_since = Remark(place, f"{shown}, which is not found"), set()
    if "env" not in os.path.basename(named).lower():
        problem, fix = f"{shown} is not found", FROM_ITS_FOLDER
        if unknown := trace.unknowns.first(name):
            problem = f"the sourced file depends on {unknown.cause}"
            fix = "Write its path in the script."
        trace.remarks.append(Remark(place, f"{problem}, so what it sets is not read", fix))
        trace.unread_code = trace.remarks[-1]._replace(name=os.path.basename(shown))
    return status
