"""One pass over a script: follows the shell's own commands, and notes every other."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from optim_factory.config import files
from optim_factory.config.ignoring import Remark
from optim_factory.config.tree import CHARACTERS_PER_VALUE, MAX_DEPTH, SizeGuard
from optim_factory.frameworks.scripts.shell import syntax
from optim_factory.frameworks.scripts.shell.conditions import Condition
from optim_factory.frameworks.scripts.shell.expansion import Items, Scope
from optim_factory.frameworks.scripts.shell.interpreter import Interpreter, Jump
from optim_factory.frameworks.scripts.shell.parser import DECLARERS, parse
from optim_factory.frameworks.scripts.shell.paths import Site, Write, changed_by, last_write
from optim_factory.frameworks.scripts.shell.scanner import NAME, BadSyntax
from optim_factory.frameworks.scripts.shell.starters import Start, start_of
from optim_factory.frameworks.scripts.shell.syntax import Assignment, Mention, Node, Word
from optim_factory.frameworks.scripts.shell.unknowns import (
    MARK,
    Answers,
    Question,
    Status,
    Unknown,
    Unknowns,
)

# These are long, full of tests of the machine, and hold no training settings.
_TOOLKIT = re.compile(r"(?i)(ascend|cann).*/set_?env\.\w+$|(conda\.sh|activate|shrc|profile)$")
_SET_UP_TOOL = re.compile(r"`(conda|\w*mamba|pyenv|brew|spack|modulecmd|ssh-agent)`")
_READS_ALL = (["", "-d", "-r"], ["", "-rd"])


class Call(NamedTuple):
    """A program that the script would start."""

    place: str
    words: list[str]
    mentions: dict[str, list[Mention]]
    site: Site
    writes: int
    """How many of the pass's writes come before it."""
    missing: str
    """The script that it starts, where that is not found."""


class Library:
    """The parsed files and the unknowns that all passes share."""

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


class Pass(Interpreter):
    def __init__(self, path: Path, library: Library, answers: Answers) -> None:
        super().__init__(str(path), library.unknowns, answers)
        self.calls: list[Call] = []
        self.orphans: list[Call] = []
        """Flags that a broken continuation has made a command of their own."""
        self.writes: list[Write] = []
        self.missing: list[str] = []
        """A sentence for each script that it starts and that is not found."""
        self.remarks: list[Remark] = []
        self.unsourced: dict[Unknown, Remark] = {}
        """The files that it sources and that are not read, each with its error."""
        self.error: BadSyntax | None = None
        self._library, self._path = library, path
        self._mentions: dict[str, list[Mention]] = {}
        self._shadowed: list[dict[str, Items]] = []
        """For each function being followed, the variables that its locals hide."""

    def follow(self) -> None:
        self.scope.variables["BASH_SOURCE"] = {"0": str(self._path)}
        try:
            self.subshell(self._library.tree(self._path))
        except BadSyntax as error:
            self.error = error

    def written(self, call: Call, name: str) -> Write | None:
        """Where the script last wrote a file that `call` is given."""
        self.guard.count(call.writes // CHARACTERS_PER_VALUE, 0)
        return last_write(self.writes[: call.writes], call.site, name)

    def command(self, command: syntax.Command) -> Status:
        place = command.place
        if command.words[:1] not in ([("echo",)], [("printf",)]):
            self.guard.count(len(command.mentions), 0)
            for flag, mention in command.mentions:
                self._mentions[flag] = [mention, *self._mentions.get(flag, [])[:8]]
        is_document = command.words == [("cat",)] and command.inputs
        document = self.text(command.inputs[-1]) if is_document else None
        for operator, output in command.outputs:
            text = document if operator in (">", "1>", ">|") else None
            self.writes.append(Write(place, self._site, self.text(output), text))
        if document is not None:
            if all(operator.startswith("2") for operator, _ in command.outputs):
                self.printed.append(document.rstrip("\n"))
            return True
        self.substituted = True
        if any(command.words[:1] == [(name,)] for name in DECLARERS):
            return self._declare(command)
        words = self.fields(word for word in command.words if not isinstance(word, Assignment))
        names = [assignment.name for assignment in command.assignments] if words else []
        outer, exported = {name: self.items(name) for name in names}, self.scope.exported
        for assignment in command.assignments:
            self.assign(assignment, place)
        if not words:
            return self.substituted
        self.scope.exported |= set(names)
        try:
            return self._dispatch(words, place, command.inputs)
        finally:
            self.scope.variables |= outer
            self.scope.exported -= set(names) - exported

    def _dispatch(self, words: list[str], place: str, inputs: list[Word]) -> Status:
        name, *arguments = words
        if name in self.scope.functions:
            return self._call(self.scope.functions[name], arguments)
        if name in ("[", "test"):
            texts = arguments[:-1] if name == "[" else arguments
            return Condition(self, self.answers, place).holds_plainly(texts)
        if name in ("exit", "return"):
            return self._leave(name, arguments, place)
        if name in ("break", "continue"):
            raise Jump(name, levels=int(arguments[0][:3]) if "".join(arguments).isdecimal() else 1)
        if name in ("source", ".") and arguments:
            return self._source(arguments[0], arguments[1:], place)
        if name == "eval":
            self._pass_over_output(arguments, place)
            return self.run(parse(" ".join(arguments), place, self.guard, numbered=False))
        if name in ("true", ":", "false"):
            return name != "false"
        if name == "let" and arguments:
            return self.is_not_zero(",".join(arguments), place)
        if name == "getopts" and not self.scope.arguments:
            return False
        if name == "read" and inputs and sorted(arguments[:-1]) in _READS_ALL:
            self.set(arguments[-1], self.text(inputs[-1]).strip())
            return False  # It meets the end of the text.
        if self._changes_scope(name, arguments, place):
            return True
        if (result := self._result(name, arguments, place)) is not None:
            self.printed.append(result)
            return True
        return self._external(words, place, inputs)

    def _leave(self, kind: str, arguments: list[str], place: str) -> Status:
        is_known = arguments and not MARK.search(arguments[0])
        status = arguments == ["0"] if is_known else Question(place, Unknown(place, "a status"))
        raise Jump(kind, status)

    def _call(self, body: Node, arguments: list[str] | None) -> Status:
        outer, self.scope.arguments = self.scope.arguments, arguments
        self._shadowed.append({})
        try:
            with self.nested():
                return self.run(body)
        except Jump as jump:
            if jump.kind != "return":
                raise
            return jump.status
        finally:
            self.scope.variables |= self._shadowed.pop()
            self.scope.arguments = outer

    def _declare(self, command: syntax.Command) -> Status:
        (kind,), options = command.words[0], ""  # type: ignore[misc]
        # All values are expanded before any is assigned.
        for items in [list(self._declared(word, command.place)) for word in command.words[1:]]:
            for item in items:
                if isinstance(item, str) and item.startswith("-"):
                    options += item
                    continue
                name = item if isinstance(item, str) else item.name
                is_local = kind in ("local", "declare", "typeset") and "g" not in options
                if is_local and self._shadowed and name not in self._shadowed[-1]:
                    self._shadowed[-1][name] = self.items(name)
                    if isinstance(item, str):
                        self.scope.variables[name] = {}
                if kind == "export" and "n" in options:
                    self.scope.exported -= {name}
                elif kind == "export" or "x" in options:
                    self.scope.exported |= {name}
                if "A" in options:
                    self.scope.keyed |= {name}
                marked = self.scope.exported | self.scope.keyed | self.scope.readonly
                self.guard.count(len(marked) // 50, 0)
                if isinstance(item, Assignment):
                    self.assign(item, command.place)
                if kind != "export" and set(options) & set("inlu"):
                    # Later assignments mean something else too. An unknown subscript outlasts them.
                    mark = self.unknown(command.place, f"`{kind} {options}`, which is not read")
                    self.set(name, mark, key=mark)
                if (kind == "readonly" or "r" in options) and not (is_local and self._shadowed):
                    self.scope.readonly |= {name}
        return True

    def _declared(self, word: Word | Assignment, place: str) -> Iterator[str | Assignment]:
        if isinstance(word, Assignment):
            given = word.value
            yield word if isinstance(given, list) else word._replace(value=(self.text(given),))
            return
        self._pass_over_output(texts := self.fields([word]), place)
        for text in texts:
            name, equals, value = text.partition("=")
            yield Assignment(name, None, False, (value,)) if equals else name

    def _changes_scope(self, name: str, arguments: list[str], place: str) -> bool:
        scope, names = self.scope, [word for word in arguments if re.fullmatch(NAME, word)]
        if name == "unset" and "-f" in arguments:
            scope.functions = {key: f for key, f in scope.functions.items() if key not in names}
        elif name == "unset":
            scope.exported -= set(names)
            for variable, bracket, _ in (word.partition("[") for word in arguments):
                gap = {"0": self.unknown(place, "an array's unset item")}
                scope.variables[variable] = gap if bracket else {}
        elif name == "shift" and scope.arguments is not None:
            count = arguments[0][:4] if "".join(arguments).isdecimal() else "1"
            scope.arguments = scope.arguments[int(count) :]
        elif name == "set":
            self._set_options(arguments)
        elif name in ("cd", "pushd", "popd"):
            self._change_folder(name, "".join(arguments[-1:]))
        elif name in ("read", "mapfile", "readarray", "getopts") or (
            name == "printf" and arguments[:1] == ["-v"]
        ):
            for variable in names + ["OPTARG"] * (name == "getopts"):
                scope.variables[variable] = {"0": self.unknown(place, f"the command `{name}`")}
            return False
        else:
            return name == "shift"
        return True

    def _set_options(self, arguments: list[str]) -> None:
        for index, word in enumerate(arguments):
            before = arguments[index - 1] if index else ""
            if re.fullmatch(r"[-+]\w*o", before):
                word = before[0] + "a" * (word == "allexport")
            if word == "--" or not word.startswith(("-", "+")):
                self.scope.arguments = arguments[index + (word == "--") :]
                return
            if "a" in word:
                self.scope.exports_all = word[0] == "-"

    def _change_folder(self, name: str, target: str) -> None:
        scope, left = self.scope, self.scope.folder
        if name == "popd":
            scope.folder, scope.pushed = (left, *scope.pushed)[-1], scope.pushed[:-1]
        elif target == "-":
            scope.folder = scope.previous
        else:
            target = os.path.expanduser(target) if target[:2] == "~/" else target
            scope.folder = os.path.normpath(os.path.join(left, target))[:4096]
            scope.pushed = (*scope.pushed[-MAX_DEPTH:], left) if name == "pushd" else scope.pushed
        scope.previous = left

    def _result(self, name: str, arguments: list[str], place: str) -> str | None:
        """What the few commands print that scripts find their own files and sizes with."""
        paths = [word for word in arguments if not word.startswith("-")]
        if name == "pwd":
            return os.path.abspath(self.scope.folder)
        if name == "expr" and all(re.fullmatch(r"[1-9]\d*|[-+*/%()0]", a) for a in arguments):
            return self.calculate(" ".join(arguments), place)
        if len(paths) != 1 or MARK.search(paths[0]):
            return None
        if name == "dirname":
            return os.path.dirname(paths[0].rstrip("/")) or "."
        if name in ("realpath", "readlink"):
            return os.path.abspath(os.path.join(self.scope.folder, paths[0]))
        return None

    def _external(self, words: list[str], place: str, inputs: list[Word]) -> Status:
        name = os.path.basename(words[0])
        unknown = Unknown(place, f"the command `{self.unknowns.shown(name):.40}`")
        if words[0].startswith("--"):
            self.orphans.append(self._as_call(words, place))
        elif changed := changed_by(name, words[1:]):
            self.writes += (Write(place, self._site, file) for file in changed)
        elif name not in ("echo", "printf"):
            start = start_of(words)
            if not (start and self._start(start, place, inputs)):
                self.calls.append(self._as_call(words, place, start.script if start else ""))
        self.printed.append(self.unknowns.mark(unknown))
        if name == "exec" and len(words) > 1:
            raise Jump("exit", Question(place, unknown))
        return name in ("echo", "printf", "mkdir") or Question(place, unknown)

    def _as_call(self, words: list[str], place: str, missing: str = "") -> Call:
        flags = {word[2:].partition("=")[0] for word in words if word.startswith("--")}
        mentions = {flag: self._mentions.get(flag, []) for flag in flags}
        return Call(place, words, mentions, self._site, len(self.writes), missing)

    @property
    def _site(self) -> Site:
        return Site(self.scope.script, self.scope.folder)

    def _script(self, name: str) -> tuple[Node, str] | None:
        """The commands in a file as the script has left it, and its path."""
        self.guard.count(len(self.writes), 0)
        write, path = last_write(self.writes, self._site, name), self._site.find(name)
        if write and write.text is not None:
            return parse(write.text, write.place, self.guard, numbered=False), self.scope.script
        if write and path:
            shown = f"{self.unknowns.shown(name):.200}"
            problem = f"this changes {shown}, which can only be read as it is now"
            fix = "Make the change in that file."
            self.remarks.append(Remark(write.place, problem, fix, os.path.basename(shown)))
        return (self._library.tree(path), str(path)) if path else None

    def _start(self, start: Start, place: str, inputs: list[Word]) -> bool:
        """Follows the code that a command hands to a new shell, if it is there."""
        if start.script:
            if not (found := self._script(start.script)):
                shown = self.unknowns.shown(start.script)
                self.missing.append(f"{place}: {shown:.200} is not found.")
                return False
            body, script = found
        elif start.text is not None or inputs:
            text = self.text(inputs[-1]) if start.text is None else start.text
            body, script = parse(text, place, self.guard, numbered=False), self.scope.script
        else:
            return False
        names = self.scope.exported | (self.scope.variables.keys() & os.environ.keys())
        variables = {
            name: self.items(name) if start.inherited is None or name in start.inherited else {}
            for name in names
        }
        variables |= {name: {"0": value} for name, value in start.variables.items()}
        scope = Scope(script, variables, frozenset(variables), folder=self.scope.folder)
        scope.variables["BASH_SOURCE"], scope.arguments = {"0": script}, start.arguments or None
        self.subshell(body, scope)
        return True

    def _source(self, name: str, arguments: list[str], place: str) -> Status:
        named, shown = self.unknowns.named(name)[-500:], self.unknowns.shown(name)
        if _TOOLKIT.search(named):
            return True
        if not (found := self._script(name)):
            self.pass_over(code := Unknown(place, f"{shown:.200}, which is not found"))
            if "env" not in os.path.basename(named).lower():
                problem = f"{shown:.200} is not found"
                fix = "Load the script from the folder that it is started in."
                if unknown := self.unknowns.first(name):
                    problem = f"the sourced file depends on {unknown.cause}"
                    fix = "Write its path in the script."
                problem += ", so what it sets is not read"
                self.unsourced[code] = Remark(place, problem, fix, os.path.basename(shown)[:200])
            return True
        outer, given = self.items("BASH_SOURCE"), self.scope.arguments
        self.scope.variables["BASH_SOURCE"] = {"0": found[1]}
        self.scope.arguments = arguments or given
        try:
            with self._until("return"):
                self.run(found[0])
        finally:
            self.scope.variables["BASH_SOURCE"] = outer
            self.scope.arguments = given if arguments else self.scope.arguments
        return True

    def _pass_over_output(self, words: list[str], place: str) -> None:
        """For words that are taken as code: one that a command prints may set any variable."""
        for word in filter(MARK.fullmatch, words):
            unknown = self.unknowns.first(word)
            if unknown and not unknown.variable and not _SET_UP_TOOL.search(unknown.cause):
                self.pass_over(unknown._replace(place=place))
