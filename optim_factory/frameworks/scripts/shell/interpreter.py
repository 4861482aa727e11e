"""Follows a script's commands and control flow. It starts no process and writes no file."""

from __future__ import annotations

import contextlib
import glob
import os
import re
from collections.abc import Iterator
from pathlib import Path

from optim_factory.config import files
from optim_factory.config.ignoring import Remark
from optim_factory.config.tree import CHARACTERS_PER_VALUE, SizeGuard
from optim_factory.frameworks.scripts.shell import builtins, syntax
from optim_factory.frameworks.scripts.shell.conditions import Condition, Operand
from optim_factory.frameworks.scripts.shell.expansion import Expander, Scope
from optim_factory.frameworks.scripts.shell.parser import DECLARERS, parse
from optim_factory.frameworks.scripts.shell.paths import Site, Write, changed_by, last_write
from optim_factory.frameworks.scripts.shell.scanner import BadSyntax
from optim_factory.frameworks.scripts.shell.starters import Start, start_of
from optim_factory.frameworks.scripts.shell.syntax import Assignment, Mention, Node, Word
from optim_factory.frameworks.scripts.shell.trace import Call, Trace
from optim_factory.frameworks.scripts.shell.unknowns import (
    MARK,
    Answers,
    Question,
    Status,
    Unknown,
    Unknowns,
)

_SEVERAL_WORDS = re.compile(r"[*?]|\{.*(,|\.\.)")
_RANGE = re.compile(r"\{(\d{1,4})\.\.(\d{1,4})\}")
# Set-up scripts are long, full of tests of the machine, and hold no training settings.
_TOOLKIT = re.compile(r"(?i)(ascend|cann).*/set_?env\.\w+$|(conda\.sh|activate|shrc|profile)$")
_READS_ALL = (["", "-d", "-r"], ["", "-rd"])


class Library:
    """The parsed files and the unknowns that all the traces of one script share."""

    def __init__(self) -> None:
        self.unknowns = Unknowns()
        self._guard = SizeGuard("Check that this is the launch script.")
        self._trees: dict[Path, Node] = {}

    def tree(self, path: Path) -> Node:
        if path not in self._trees:
            # The files under /proc claim to be empty, and reading one may block.
            is_empty = path.is_file() and not path.stat().st_size
            text = "" if is_empty else MARK.sub("?", files.read_text(path))
            self._guard.count(len(text) // CHARACTERS_PER_VALUE, 0)
            self._trees[path] = parse(text, str(path), self._guard)
        return self._trees[path]


class _Jump(Exception):
    """`exit`, `return`, `break` or `continue`."""

    def __init__(self, kind: str, status: Status = True, levels: int = 1) -> None:
        self.kind, self.status, self.levels = kind, status, levels


class Interpreter:
    """Takes one way through a script. `answers` decides each test whose outcome is unknown."""

    def __init__(self, path: Path, library: Library, answers: Answers) -> None:
        self._path, self._library, self._answers = path, library, answers
        self._shell = Expander(str(path), library.unknowns, self._output)
        self._trace = Trace(library.unknowns, self._shell.guard, self._shell.maybe_set)
        self._mentions: dict[str, list[Mention]] = {}
        self._printed: list[str] = []
        self._substituted: Status = True
        """The status of the latest `$(...)`, which becomes that of a line of assignments."""

    def follow(self) -> Trace:
        self._shell.scope.variables["BASH_SOURCE"] = {"0": str(self._path)}
        try:
            self._subshell(self._library.tree(self._path))
        except BadSyntax as error:
            self._trace.error = error
        return self._trace

    def _output(self, body: Node) -> str:
        outer, self._printed = self._printed, []
        try:
            self._substituted = self._subshell(body)
            return "\n".join(self._printed)
        finally:
            self._printed = outer

    def _subshell(self, body: Node, scope: Scope | None = None) -> Status:
        outer = self._shell.scope
        self._shell.guard.count((len(outer.variables) + len(outer.functions)) // 50, 0)
        self._shell.scope = scope or outer.copy()
        try:
            return self._run(body)
        except _Jump as jump:
            return jump.status
        finally:
            self._shell.scope = outer

    def _run(self, node: Node) -> Status:
        self._shell.guard.count(1, 0)
        status: Status = True
        match node:
            case syntax.Command():
                return self._command(node)
            case syntax.Block(nodes):
                with self._shell.nested():
                    for each in nodes:
                        status = self._run(each)
            case syntax.Subshell(body):
                return self._subshell(body)
            case syntax.Not(body):
                return not self._holds(body)
            case syntax.Pipeline(stages):
                start = len(self._printed)
                for stage in stages:
                    del self._printed[start:]
                    status = self._subshell(stage)
            case syntax.Chain(first, rest):
                status = self._run(first)
                for operator, each in rest:
                    if (status := self._answers.decide(status)) == (operator == "&&"):
                        status = self._run(each)
            case syntax.If(branches, otherwise):
                taken = (body for test, body in branches if self._holds(test))
                return self._run(next(taken, otherwise))
            case syntax.Case():
                return self._case(node)
            case syntax.For():
                self._for(node)
            case syntax.While():
                self._while(node)
            case syntax.Test(place, words):
                return Condition(self._shell, self._answers, place).holds(
                    list(self._operands(words))
                )
            case syntax.Arithmetic(place, expression):
                return self._is_not_zero(self._shell.text(expression), place)
            case syntax.Function(name, body):
                self._shell.scope.functions[name] = body
            case syntax.Broken(error):
                raise error
        return status

    def _is_not_zero(self, expression: str, place: str) -> Status:
        value = self._shell.calculate(expression, place)
        if not (unknown := self._shell.unknowns.first(value)):
            return value != "0"
        presumed = None
        if unknown.variable == "#":
            presumed = (
                self._shell.calculate(self._shell.unknowns.presumed(expression), place) != "0"
            )
        return Question(f"{place} {self._shell.unknowns.named(expression)}", unknown, presumed)

    def _operands(self, words: list[Word]) -> Iterator[Operand]:
        for before, word in zip([(), *words], words, strict=False):
            escape = re.escape if before == ("=~",) else glob.escape
            yield Operand(self._shell.text(word), self._shell.pattern(word, escape))

    def _holds(self, test: Node) -> bool:
        return self._answers.decide(self._run(test))

    def _case(self, node: syntax.Case) -> Status:
        subject, condition = (
            self._shell.text(node.subject),
            Condition(self._shell, self._answers, node.place),
        )
        for patterns, body in node.arms:
            if any(condition.equal(subject, self._shell.pattern(pattern)) for pattern in patterns):
                return self._run(body)
        return True

    def _for(self, node: syntax.For) -> None:
        with self._until("break"):
            for item in self._loop_items(node):
                self._shell.set_variable(node.name, item)
                with self._until("continue"):
                    self._run(node.body)

    def _loop_items(self, node: syntax.For) -> Iterator[str]:
        for item in self._shell.fields(node.items):
            if (span := _RANGE.fullmatch(item)) and int(span[1]) <= int(span[2]):
                yield from map(str, range(int(span[1]), int(span[2]) + 1))
            elif MARK.search(item) or _SEVERAL_WORDS.search(item[:200]):
                unknown = Unknown(node.place, "the items of a loop")
                is_several = self._answers.decide(Question(node.place, unknown))
                yield from [self._shell.unknowns.mark(unknown)] * (1 + is_several)
            else:
                yield item

    def _while(self, node: syntax.While) -> None:
        """A loop of unknown length runs twice, which shows the flags that differ between rounds."""
        open_rounds = 0
        with self._until("break"):
            while open_rounds < 2:
                before = len(self._answers.asked)
                if not self._holds(node.test):
                    return
                is_open = len(self._answers.asked) > before
                with self._until("continue"):
                    self._run(node.body)
                self._run(node.step)
                asked = len(self._answers.asked) > before
                open_rounds += is_open or (asked and _is_endless(node.test))

    @contextlib.contextmanager
    def _until(self, kind: str) -> Iterator[None]:
        try:
            yield
        except _Jump as jump:
            if jump.levels > 1 and kind == "break":  # It leaves this loop for an outer one.
                jump.levels -= 1
                raise
            if jump.kind != kind or jump.levels > 1:
                raise

    def _command(self, command: syntax.Command) -> Status:
        place = command.place
        if command.words[:1] not in ([("echo",)], [("printf",)]):
            self._shell.guard.count(len(command.mentions), 0)
            for flag, mention in command.mentions:
                self._mentions[flag] = [mention, *self._mentions.get(flag, [])[:8]]
        is_document = command.words == [("cat",)] and command.inputs
        document = self._shell.text(command.inputs[-1]) if is_document else None
        for operator, output in command.outputs:
            text = document if operator in (">", "1>", ">|") else None
            self._trace.writes.append(Write(place, self._site, self._shell.text(output), text))
        if document is not None:
            if all(operator.startswith("2") for operator, _ in command.outputs):
                self._printed.append(document.rstrip("\n"))
            return True
        self._substituted = True
        if any(command.words[:1] == [(name,)] for name in DECLARERS):
            builtins.declare(self._shell, command)
            return True
        words = self._shell.fields(
            word for word in command.words if not isinstance(word, Assignment)
        )
        names = [assignment.name for assignment in command.assignments] if words else []
        outer, exported = (
            {name: self._shell.items(name) for name in names},
            self._shell.scope.exported,
        )
        for assignment in command.assignments:
            self._shell.assign(assignment, place)
        if not words:
            return self._substituted
        self._shell.scope.exported |= set(names)
        try:
            return self._dispatch(words, place, command.inputs)
        finally:
            self._shell.scope.variables |= outer
            self._shell.scope.exported -= set(names) - exported

    def _dispatch(self, words: list[str], place: str, inputs: list[Word]) -> Status:
        name, *arguments = words
        if name in self._shell.scope.functions:
            return self._call(self._shell.scope.functions[name], arguments)
        if name in ("[", "test"):
            texts = arguments[:-1] if name == "[" else arguments
            return Condition(self._shell, self._answers, place).holds_in_single_brackets(texts)
        if name in ("exit", "return"):
            return self._leave(name, arguments, place)
        if name in ("break", "continue"):
            raise _Jump(name, levels=int(arguments[0][:3]) if "".join(arguments).isdecimal() else 1)
        if name in ("source", ".") and arguments:
            return self._source(arguments[0], arguments[1:], place)
        if name == "eval":
            builtins.note_printed_code(self._shell, arguments, place)
            return self._run(parse(" ".join(arguments), place, self._shell.guard, numbered=False))
        if name in ("true", ":", "false"):
            return name != "false"
        if name == "let" and arguments:
            return self._is_not_zero(",".join(arguments), place)
        if name == "getopts" and not self._shell.scope.arguments:
            return False
        if name == "read" and inputs and sorted(arguments[:-1]) in _READS_ALL:
            self._shell.set_variable(arguments[-1], self._shell.text(inputs[-1]).strip())
            return False  # `read` fails when it reaches the end of its input.
        if builtins.change_scope(self._shell, name, arguments, place):
            return True
        if (result := builtins.output_of(self._shell, name, arguments, place)) is not None:
            self._printed.append(result)
            return True
        return self._external(words, place, inputs)

    def _leave(self, kind: str, arguments: list[str], place: str) -> Status:
        is_known = arguments and not MARK.search(arguments[0])
        status = arguments == ["0"] if is_known else Question(place, Unknown(place, "a status"))
        raise _Jump(kind, status)

    def _call(self, body: Node, arguments: list[str] | None) -> Status:
        outer, self._shell.scope.arguments = self._shell.scope.arguments, arguments
        self._shell.hidden.append({})
        try:
            with self._shell.nested():
                return self._run(body)
        except _Jump as jump:
            if jump.kind != "return":
                raise
            return jump.status
        finally:
            self._shell.scope.variables |= self._shell.hidden.pop()
            self._shell.scope.arguments = outer

    def _external(self, words: list[str], place: str, inputs: list[Word]) -> Status:
        name = os.path.basename(words[0])
        unknown = Unknown(place, f"the command `{self._shell.unknowns.shown(name):.40}`")
        if words[0].startswith("--"):
            self._trace.orphans.append(self._as_call(words, place))
        elif changed := changed_by(name, words[1:]):
            self._trace.writes += (Write(place, self._site, file) for file in changed)
        elif name not in ("echo", "printf"):
            start = start_of(words)
            if not (start and self._start(start, place, inputs)):
                self._trace.calls.append(self._as_call(words, place, start.script if start else ""))
        self._printed.append(self._shell.unknowns.mark(unknown))
        if name == "exec" and len(words) > 1:
            raise _Jump("exit", Question(place, unknown))
        return name in ("echo", "printf", "mkdir") or Question(place, unknown)

    def _as_call(self, words: list[str], place: str, missing: str = "") -> Call:
        flags = {word[2:].partition("=")[0] for word in words if word.startswith("--")}
        mentions = {flag: self._mentions.get(flag, []) for flag in flags}
        return Call(place, words, mentions, self._site, len(self._trace.writes), missing)

    @property
    def _site(self) -> Site:
        return Site(self._shell.scope.script, self._shell.scope.folder)

    def _script(self, name: str) -> tuple[Node, str] | None:
        """The commands in a file, as the script last wrote it or else from disk, and its path."""
        self._shell.guard.count(len(self._trace.writes), 0)
        write, path = last_write(self._trace.writes, self._site, name), self._site.find(name)
        if write and write.text is not None:
            return parse(
                write.text, write.place, self._shell.guard, numbered=False
            ), self._shell.scope.script
        if write and path:
            shown = f"{self._shell.unknowns.shown(name):.200}"
            problem = f"this changes {shown}, which can only be read as it is now"
            fix = "Make the change in that file."
            self._trace.remarks.append(Remark(write.place, problem, fix, os.path.basename(shown)))
        return (self._library.tree(path), str(path)) if path else None

    def _start(self, start: Start, place: str, inputs: list[Word]) -> bool:
        """Follows the code that a command hands to a new shell. False where it is not found."""
        if start.script:
            if not (found := self._script(start.script)):
                shown = self._shell.unknowns.shown(start.script)
                self._trace.missing.append(f"{place}: {shown:.200} is not found.")
                return False
            body, script = found
        elif start.text is not None or inputs:
            text = self._shell.text(inputs[-1]) if start.text is None else start.text
            body, script = (
                parse(text, place, self._shell.guard, numbered=False),
                self._shell.scope.script,
            )
        else:
            return False
        names = self._shell.scope.exported | (
            self._shell.scope.variables.keys() & os.environ.keys()
        )
        variables = {
            name: self._shell.items(name)
            if start.inherited is None or name in start.inherited
            else {}
            for name in names
        }
        variables |= {name: {"0": value} for name, value in start.variables.items()}
        scope = Scope(script, variables, frozenset(variables), folder=self._shell.scope.folder)
        scope.variables["BASH_SOURCE"], scope.arguments = {"0": script}, start.arguments or None
        self._subshell(body, scope)
        return True

    def _source(self, name: str, arguments: list[str], place: str) -> Status:
        named, shown = self._shell.unknowns.named(name)[-500:], self._shell.unknowns.shown(name)
        if _TOOLKIT.search(named):
            return True
        if not (found := self._script(name)):
            self._shell.note_unread_code(
                code := Unknown(place, f"{shown:.200}, which is not found")
            )
            if "env" not in os.path.basename(named).lower():
                problem = f"{shown:.200} is not found"
                fix = "Load the script from the folder that it is started in."
                if unknown := self._shell.unknowns.first(name):
                    problem = f"the sourced file depends on {unknown.cause}"
                    fix = "Write its path in the script."
                problem += ", so what it sets is not read"
                self._trace.unsourced[code] = Remark(
                    place, problem, fix, os.path.basename(shown)[:200]
                )
            return True
        outer, given = self._shell.items("BASH_SOURCE"), self._shell.scope.arguments
        self._shell.scope.variables["BASH_SOURCE"] = {"0": found[1]}
        self._shell.scope.arguments = arguments or given
        try:
            with self._until("return"):
                self._run(found[0])
        finally:
            self._shell.scope.variables["BASH_SOURCE"] = outer
            self._shell.scope.arguments = given if arguments else self._shell.scope.arguments
        return True


def _is_endless(test: Node) -> bool:
    match test:
        case syntax.Block([syntax.Command(words=[("true",) | (":",)])]):
            return True
    return False
