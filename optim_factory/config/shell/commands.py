"""One pass over a script: follows the shell's own commands, and notes every other."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from optim_factory.config import files
from optim_factory.config.shell import syntax
from optim_factory.config.shell.conditions import Condition, Operand
from optim_factory.config.shell.expansion import Items
from optim_factory.config.shell.interpreter import Interpreter, Jump
from optim_factory.config.shell.parser import DECLARERS, parse
from optim_factory.config.shell.scanner import NAME, BadSyntax
from optim_factory.config.shell.syntax import Assignment, Mention, Node
from optim_factory.config.shell.unknowns import MARK, Answers, Question, Status, Unknown, Unknowns
from optim_factory.config.tree import CHARACTERS_PER_VALUE, SizeGuard

_SHELLS = ("bash", "sh", "zsh")
# These are long, full of tests of the machine, and hold no training settings.
_TOOLKIT = re.compile(r"(?i)(ascend|cann).*/set_?env\.\w+$|(conda\.sh|activate|shrc|profile)$")


class Call(NamedTuple):
    """A program that the script would start."""

    place: str
    words: list[str]
    mentions: dict[str, list[Mention]]
    folders: list[Path]
    """Where a relative path may start from, the likeliest first."""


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


def find(name: str, folders: list[Path]) -> Path | None:
    """The regular file that a script means by `name`."""
    paths = (folder / os.path.expanduser(name) for folder in folders)
    is_name = len(name) < 4096 and "\0" not in name and not MARK.search(name)
    return next(filter(os.path.isfile, paths), None) if is_name else None


class Pass(Interpreter):
    def __init__(self, path: Path, library: Library, answers: Answers) -> None:
        super().__init__(str(path), library.unknowns, answers)
        self.calls: list[Call] = []
        self.orphans: list[Call] = []
        """Flags that a broken continuation has made a command of their own."""
        self.written: dict[str, str] = {}
        """The files that the script writes, and where it does."""
        self.missing: list[str] = []
        """A sentence for each script that it starts and that is not found."""
        self.remarks: list[str] = []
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

    def command(self, command: syntax.Command) -> Status:
        place = command.place
        if command.words[:1] not in ([("echo",)], [("printf",)]):
            self.guard.count(len(command.mentions), 0)
            for flag, mention in command.mentions:
                self._mentions[flag] = [mention, *self._mentions.get(flag, [])[:8]]
        for output in command.outputs:
            self.written[os.path.normpath(self.text(output))] = place
        if any(command.words[:1] == [(name,)] for name in DECLARERS):
            return self._declare(command)
        words = self.fields(word for word in command.words if not isinstance(word, Assignment))
        names = [assignment.name for assignment in command.assignments] if words else []
        outer, exported = {name: self.items(name) for name in names}, self.scope.exported
        for assignment in command.assignments:
            self.assign(assignment, place)
        if not words:
            return True
        self.scope.exported |= set(names)
        try:
            return self._dispatch(words, place)
        finally:
            self.scope.variables |= outer
            self.scope.exported -= set(names) - exported

    def _dispatch(self, words: list[str], place: str) -> Status:
        name, *arguments = words
        if name in self.scope.functions:
            return self._call(self.scope.functions[name], arguments)
        if name in ("[", "test"):
            texts = arguments[:-1] if name == "[" else arguments
            operands = [Operand(text, glob.escape(text)) for text in texts]
            return Condition(self, self.answers, place).holds(operands)
        if name in ("exit", "return"):
            return self._leave(name, arguments, place)
        if name in ("break", "continue"):
            raise Jump(name, levels=int(arguments[0][:3]) if "".join(arguments).isdecimal() else 1)
        if name in ("source", ".") and arguments:
            return self._source(arguments[0], arguments[1:], place)
        if name == "eval":
            return self.run(parse(" ".join(arguments), place, self.guard, numbered=False))
        if name in ("true", ":", "false"):
            return name != "false"
        if name == "let" and arguments:
            return self.is_not_zero(",".join(arguments), place)
        if name == "getopts" and not self.scope.arguments:
            return False
        if self._changes_scope(name, arguments, place):
            return True
        if (result := self._result(name, arguments, place)) is not None:
            self.printed.append(result)
            return True
        return self._external(words, place)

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
        for word in command.words[1:]:
            for item in [word] if isinstance(word, Assignment) else self._declared(word):
                if isinstance(item, str) and item.startswith("-"):
                    options += item
                    continue
                name = item if isinstance(item, str) else item.name
                is_local = kind in ("local", "declare", "typeset") and "g" not in options
                if is_local and self._shadowed and name not in self._shadowed[-1]:
                    self._shadowed[-1][name] = self.items(name)
                    if isinstance(item, str):
                        self.scope.variables[name] = {}
                if kind == "export" or "x" in options:
                    self.scope.exported |= {name}
                if "A" in options:
                    self.scope.keyed |= {name}
                self.guard.count(len(self.scope.exported | self.scope.keyed) // 50, 0)
                if isinstance(item, Assignment):
                    self.assign(item, command.place)
                if kind != "export" and set(options) & set("inlu"):
                    # Later assignments mean something else too. An unknown subscript outlasts them.
                    mark = self.unknown(command.place, f"`{kind} {options}`, which is not read")
                    self.set(name, mark, key=mark)
        return True

    def _declared(self, word: syntax.Word) -> Iterator[str | Assignment]:
        for text in self.fields([word]):
            name, equals, value = text.partition("=")
            yield Assignment(name, None, False, (value,)) if equals else name

    def _changes_scope(self, name: str, arguments: list[str], place: str) -> bool:
        scope, names = self.scope, [word for word in arguments if re.fullmatch(NAME, word)]
        if name == "unset":
            for variable, bracket, _ in (word.partition("[") for word in arguments):
                gap = {"0": self.unknown(place, "an array's unset item")}
                scope.variables[variable] = gap if bracket else {}
        elif name == "shift" and scope.arguments is not None:
            count = arguments[0][:4] if "".join(arguments).isdecimal() else "1"
            scope.arguments = scope.arguments[int(count) :]
        elif name == "set" and "--" in arguments:
            scope.arguments = arguments[arguments.index("--") + 1 :]
        elif name in ("cd", "pushd") and arguments:
            scope.folder = os.path.normpath(os.path.join(scope.folder, arguments[-1]))[:4096]
        elif name in ("read", "mapfile", "readarray", "getopts") or (
            name == "printf" and arguments[:1] == ["-v"]
        ):
            for variable in names:
                scope.variables[variable] = {"0": self.unknown(place, f"the command `{name}`")}
            return False
        else:
            return name in ("set", "shift")
        return True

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

    def _external(self, words: list[str], place: str) -> Status:
        name = os.path.basename(words[0])
        unknown = Unknown(place, f"the command `{self.unknowns.shown(name):.40}`")
        if words[0].startswith("--"):
            self.orphans.append(Call(place, words, {}, []))
        elif name in ("cp", "mv", "tee") or (name in ("sed", "yq") and "-i" in words):
            self.written[os.path.normpath(words[-1])] = place
        elif name not in ("echo", "printf") and not self._starts_shell(words, place):
            flags = {word[2:].partition("=")[0] for word in words if word.startswith("--")}
            mentions = {flag: self._mentions.get(flag, []) for flag in flags}
            self.calls.append(Call(place, words, mentions, self._folders()))
        self.printed.append(self.unknowns.mark(unknown))
        return name in ("echo", "printf", "mkdir") or Question(place, unknown)

    def _folders(self) -> list[Path]:
        """Scripts are written to be started from their own folder, or from the project's root."""
        script = Path(os.path.abspath(self.scope.script))
        return [Path(self.scope.folder), *(each / self.scope.folder for each in script.parents)]

    def _starts_shell(self, words: list[str], place: str) -> bool:
        """Follows `bash -c TEXT` and `bash other.sh`, also behind a launcher such as `srun`."""
        for index, word in enumerate(words):
            if word.endswith(".py"):
                break
            before = [os.path.basename(each) for each in words[max(index - 3, 0) : index]]
            after_shell = any(each in (*_SHELLS, "sbatch", "srun", "nohup") for each in before)
            script, arguments = self.scope.script, words[index + 1 :]
            if after_shell and re.fullmatch(r"-[a-z]*c", word) and set(before) & set(_SHELLS):
                body: Node = parse("".join(arguments[:1]), place, self.guard, numbered=False)
                arguments = arguments[2:]
            elif (after_shell or not index) and word.endswith(".sh"):
                if not (path := find(word, self._folders())):
                    self.missing.append(f"{place}: {self.unknowns.shown(word):.200} is not found.")
                    return False
                body, script = self._library.tree(path), str(path)
            else:
                continue
            variables = {name: self.items(name) for name in self.scope.exported}
            settings = (word.partition("=") for word in words[:index] if re.match(NAME + "=", word))
            variables |= {name: {"0": value} for name, _, value in settings}  # After `env`.
            scope = replace(self.scope, script=script, variables=variables, functions={})
            scope.variables["BASH_SOURCE"], scope.arguments = {"0": script}, arguments or None
            self.subshell(body, scope)
            return True
        return False

    def _source(self, name: str, arguments: list[str], place: str) -> Status:
        named = self.unknowns.named(name)[-500:]
        if _TOOLKIT.search(named):
            return True
        if not (path := find(name, self._folders())):
            if "env" not in os.path.basename(named).lower():
                self.remarks.append(
                    f"{place}: {self.unknowns.shown(name):.200} is not found, so what it sets is "
                    "not read. Load the script from the folder that it is started in."
                )
            return True
        outer, given = self.items("BASH_SOURCE"), self.scope.arguments
        self.scope.variables["BASH_SOURCE"] = {"0": str(path)}
        self.scope.arguments = arguments or given
        try:
            with self._until("return"):
                self.run(self._library.tree(path))
        finally:
            self.scope.variables["BASH_SOURCE"] = outer
            self.scope.arguments = given if arguments else self.scope.arguments
        return True
