"""Variables, and the words that they expand to."""

from __future__ import annotations

import contextlib
import fnmatch
import glob
import os
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from optim_factory.config.tree import CHARACTERS_PER_VALUE, SizeGuard
from optim_factory.frameworks.scripts.shell import arithmetic, syntax
from optim_factory.frameworks.scripts.shell.syntax import Assignment, Node, Parameter, Word
from optim_factory.frameworks.scripts.shell.unknowns import MARK, Unknown, Unknowns

Items = dict[str, str]
"""A variable by subscript. A plain one has only "0". It is replaced, never changed in place."""

_Piece = tuple[str, bool] | None
"""Text and whether it is quoted, or None for the gap between two words."""

_WHITESPACE = " \t\n"
_CLASSES = {"digit": "0-9", "alpha": "a-zA-Z", "alnum": "a-zA-Z0-9", "space": _WHITESPACE}
_CLASSES |= {"upper": "A-Z", "lower": "a-z", "blank": " \t", "xdigit": "0-9a-fA-F"}


def without_classes(pattern: str) -> str:
    """Spells out `[:digit:]` and its kin, which Python's patterns lack."""
    return re.sub(r"\[:(\w+):\]", lambda found: _CLASSES.get(found[1], found[0]), pattern)


@dataclass
class Scope:
    """A shell's variables, functions and working directory. A subshell gets a copy."""

    script: str
    variables: dict[str, Items] = field(default_factory=dict)
    exported: frozenset[str] = frozenset()
    readonly: frozenset[str] = frozenset()
    associative: frozenset[str] = frozenset()
    functions: dict[str, Node] = field(default_factory=dict)
    arguments: list[str] | None = None
    """`$1`, `$2` and so on. None in the main script, whose arguments we do not know."""
    folder: str = "."
    previous: str = "."
    """The folder that `cd -` goes back to."""
    pushed: tuple[str, ...] = ()
    """The folders that `popd` goes back to."""
    exports_all: bool = False
    """Whether `set -a` is on, which exports every assigned variable."""

    def copy(self) -> Scope:
        return replace(self, variables=dict(self.variables), functions=dict(self.functions))


class _UnknownOperand(Exception):
    """Arithmetic needs an unknown value. The argument is the text that holds its mark."""


class Expander:
    """Holds a shell's variables and expands words. `output(body)` gives the text of `$(body)`."""

    def __init__(self, script: str, unknowns: Unknowns, output: Callable[[Node], str]) -> None:
        self.scope, self.unknowns, self._output = Scope(script), unknowns, output
        self.hidden: list[dict[str, Items]] = []
        """For each function call in progress, the outer variables that its locals hide."""
        self.guard = SizeGuard("Look for a loop or a variable that keeps growing.")
        self.maybe_set: dict[str, Unknown] = {}
        """Each variable that unread code may have set before its use, with that code."""
        self._unread: Unknown | None = None
        self._set_since: set[str] = set()
        self._depth = 0

    @contextlib.contextmanager
    def nested(self) -> Iterator[None]:
        self._depth += 1
        try:
            self.guard.count(1, self._depth)
            yield
        finally:
            self._depth -= 1

    def unknown(self, place: str, cause: str) -> str:
        return self.unknowns.mark(Unknown(place, cause))

    def note_unread_code(self, code: Unknown) -> None:
        """Records code that we cannot read, after which any variable may have changed."""
        self._unread, self._set_since = code, set()

    def items(self, name: str) -> Items:
        if name in self.scope.variables:
            return self.scope.variables[name]
        if name == "IFS":
            return {"0": _WHITESPACE}
        if name == "PWD":
            return {"0": str(Path(self.scope.folder).absolute())}
        if name not in os.environ:
            return {}
        return {"0": self.unknowns.environment.setdefault(name, MARK.sub("?", os.environ[name]))}

    def set_variable(self, name: str, value: str, key: str = "0") -> None:
        self.guard.count(len(items := self.items(name)), 0)
        self._store(name, items | {key: self._counted(value)})

    def _store(self, name: str, items: Items) -> None:
        if name in self.scope.readonly:
            return
        self.scope.variables[name] = items
        self._set_since.add(name)
        if self.scope.exports_all and name not in self.scope.exported:
            self.guard.count(len(self.scope.exported) // 50, 0)
            self.scope.exported |= {name}

    def assign(self, assignment: Assignment, place: str) -> None:
        name, subscript, appends, value = assignment
        if not isinstance(value, list):
            key = "0" if subscript is None else self._key(name, subscript, place)
            text = self.text(value)
            self.set_variable(name, self.items(name).get(key, "") + text if appends else text, key)
            return
        items = dict(self.items(name)) if appends else {}
        self.guard.count(len(items), 0)
        last = max((int(key) for key in items if key.isdecimal()), default=-1)
        for item in value:
            if not isinstance(item, Assignment):
                for text in self.fields([item]):
                    items[str(last := last + 1)] = text
            elif not isinstance(item.value, list):
                key = self._key(name, item.subscript or (), place)
                items[key], last = self.text(item.value), int(key) if key.isdecimal() else last
        self._store(name, items)

    def text(self, word: Word) -> str:
        """A word as one string, as an assignment takes it."""
        return "".join(piece[0] if piece else " " for piece in self._pieces(word, quoted=True))

    def pattern(self, word: Word, escape: Callable[[str], str] = glob.escape) -> str:
        """A word as a glob or a regex, in which only the unquoted wildcards are wild."""
        pieces = filter(None, self._pieces(word, quoted=False, splits=False))
        return "".join(escape(text) if quoted else text for text, quoted in pieces)

    def matches(self, text: str, pattern: str) -> bool:
        self.guard.count(1 + len(pattern) // 4 + len(text) * len(pattern) // 2000, 0)
        return fnmatch.fnmatchcase(text, without_classes(pattern).replace("[^", "[!"))

    def fields(self, words: Iterable[Word]) -> list[str]:
        """Words as a command's arguments. File names and braces are not expanded."""
        fields: list[str] = []
        for word in words:
            current: list[str] = []
            for piece in [*self._pieces(word, quoted=False), None]:
                if piece is None and current:
                    fields.append("".join(current))
                    current = []
                elif piece and any(piece):
                    current.append(piece[0])
        self.guard.count(len(fields), 0)
        return fields

    def calculate(self, text: str, place: str) -> str:
        def read(reference: str) -> str:
            name, _, subscript = reference.rstrip("]").partition("[")
            with self.nested():
                value = self.text(
                    (Parameter(place, name, "", (subscript,) if subscript else None),)
                )
            if MARK.search(value):
                raise _UnknownOperand(value)
            return value

        try:
            if MARK.search(text):
                raise _UnknownOperand(text)
            return str(arithmetic.Calculator(read, self.set_variable, self.guard).evaluate(text))
        except _UnknownOperand as error:
            result = self._derived(error.args[0])
        except ArithmeticError:
            shown = self.unknowns.shown(text).strip()
            result = self.unknown(place, f"$(({shown:.60})), which is no whole number")
        for name in arithmetic.assigned_names(text):
            self.set_variable(name, result)
        return result

    def _derived(self, text: str) -> str:
        """The mark for a result that is computed from the unknown in `text`."""
        unknown = self.unknowns.first(text)
        return self.unknowns.mark(unknown._replace(presumed=None)) if unknown else text

    def _counted(self, text: str) -> str:
        self.guard.count(1 + len(text) // CHARACTERS_PER_VALUE, 0)
        return text

    def _pieces(self, word: Word, *, quoted: bool, splits: bool = True) -> list[_Piece]:
        pieces: list[_Piece] = []
        for part in word:
            if isinstance(part, str):
                pieces.append((self._counted(part), quoted))
            elif isinstance(part, syntax.Quoted):
                pieces += self._pieces(part.word, quoted=True) if part.word else [("", True)]
            else:
                with self.nested():
                    inner = self._expansion(part, quoted)
                pieces += self._split(inner) if splits else inner
        return pieces

    def _split(self, pieces: list[_Piece]) -> Iterator[_Piece]:
        gaps = self.scope.variables.get("IFS", {}).get("0", _WHITESPACE)
        for piece in pieces:
            if piece is None or piece[1] or not gaps:
                yield piece
                continue
            for index, text in enumerate(re.split(f"[{re.escape(gaps[:20])}]+", piece[0])):
                yield from [None, (text, False)] if index else [(text, False)]

    def _expansion(self, part: syntax.Part, quoted: bool) -> list[_Piece]:
        match part:
            case Parameter():
                return self._parameter(part, quoted)
            case syntax.Substitution(body):
                return [(self._counted(self._output(body)), quoted)]
            case syntax.Arithmetic(place, expression):
                return [(self.calculate(self.text(expression), place), quoted)]
        assert isinstance(part, syntax.Unread)
        return [(self.unknown(part.place, f"{part.text:.60}, which is not read"), quoted)]

    def _parameter(self, part: Parameter, quoted: bool) -> list[_Piece]:
        values, action = self._values(part), part.operator.lstrip(":")
        if action in ("-", "=", "+"):
            joined = "".join(values)
            is_absent = not values or (joined != "" and not self.unknowns.presumed(joined))
            is_absent |= part.operator[0] == ":" and not joined
            if action == "+" and not is_absent and MARK.fullmatch(joined):
                values = [self._derived(joined)]
            elif action == "=" and is_absent:
                self.set_variable(part.name, value := self.text(part.operand))
                values = [value]
            elif is_absent == (action == "-") and action != "=":
                return self._pieces(part.operand, quoted=quoted, splits=False) or [("", quoted)]
            elif action == "+":
                values = [""]
        is_list = part.name in ("@", "*") or part.subscript in (("@",), ("*",))
        if part.prefix == "#":
            whole = "".join(values)
            is_known = is_list and not any(MARK.fullmatch(value) for value in values)
            size = str(len(values if is_list else whole))
            values = [size if is_known or not MARK.search(whole) else self._derived(whole)]
        elif not values and not (is_list and (self.scope.variables.get(part.name) == {})):
            values = [] if part.name in ("@", "*") else [self._unset(part)]
        elif part.operator and action not in ("-", "=", "+", "?"):
            values = self._edited(values, part, is_list)
        if quoted and "*" in (part.name, *(part.subscript or ())[:1]):
            values = [self.scope.variables.get("IFS", {}).get("0", " ")[:1].join(values)]
        pieces = [piece for value in values for piece in (None, (self._counted(value), quoted))]
        return pieces[1:]

    def _unset(self, part: Parameter) -> str:
        name = part.name
        if name.isdecimal() and self.scope.arguments is not None:
            return ""
        shown = self.unknowns.shown(name).lstrip("$")  # Arithmetic takes a value for a name.
        cause = f"the argument ${name}" if name.isdecimal() else f"${shown}, which is not set"
        return self.unknowns.mark(Unknown(part.place, cause, shown, presumed=""))

    def _values(self, part: Parameter) -> list[str]:
        name, arguments = part.name, self.scope.arguments
        if part.prefix == "!":
            if part.subscript in (("@",), ("*",)):
                return list(self.items(name))
            target = "".join(self._values(part._replace(prefix="")))
            if MARK.search(target) or not target.isidentifier():
                return [self.unknown(part.place, f"${{!{name}}}")]
            name = target
        if name in ("@", "*"):
            return arguments or []
        if name.isdecimal():
            return [self.scope.script, *(arguments or [])][int(name) : int(name) + 1]
        if name == "#":
            count = Unknown(part.place, "the number of arguments", "#", presumed="0")
            return [self.unknowns.mark(count) if arguments is None else str(len(arguments))]
        if name in ("?", "$", "!", "-", "RANDOM", "SECONDS"):
            return [self.unknown(part.place, f"${name}")]
        if self._unread and name not in self._set_since:
            self.maybe_set.setdefault(name, self._unread)
        items = self.items(name)
        if part.subscript in (("@",), ("*",)):
            return [items[key] for key in sorted(items, key=lambda key: (len(key), key))]
        key = "0" if part.subscript is None else self._key(name, part.subscript, part.place)
        self.guard.count(len(items) // CHARACTERS_PER_VALUE, 0)
        if MARK.search(keys := key + "".join(items)):
            return [self._derived(keys)]
        if key != "0" and key not in items and MARK.search(items.get("0", "")):
            return [self._derived(items["0"])]  # It may have been several words.
        return [items[key]] if key in items else []

    def _key(self, name: str, subscript: Word, place: str) -> str:
        if name in self.scope.associative:
            return self.text(subscript)
        key = self.calculate(self.text(subscript), place)
        return str(len(self.items(name)) + int(key)) if key[0] == "-" else key

    def _edited(self, values: list[str], part: Parameter, is_list: bool) -> list[str]:
        """The operators that cut or change a value."""
        is_pattern = part.operator[0] in "#%"
        operand = self.pattern(part.operand) if is_pattern else self.text(part.operand)
        if part.operator == ":":
            bounds = [self.calculate(text, part.place) for text in operand.split(":")[:2]]
            operand = "".join(bounds)
        slices_list = is_list and part.operator == ":"
        if MARK.search(both := operand + ("" if slices_list else "".join(values))):
            return [self._derived(both)]
        if part.operator == ":":
            start, *length = map(int, bounds)
            start -= part.name in ("@", "*") and start > 0  # `$0` comes first.
            end = length[0] if length else None
            return values[start:][:end] if is_list else [values[0][start:][:end]]
        if is_pattern:
            return [self._trimmed(value, part.operator, operand) for value in values]
        if part.operator in ("^^", ",,") and not operand:
            return [value.upper() if part.operator == "^^" else value.lower() for value in values]
        old, _, new = operand.partition("/")
        is_plain = all(isinstance(piece, str) for piece in part.operand) or operand.count("/") < 2
        if part.operator[0] != "/" or not is_plain or re.search(r"^[#%/]|^$|[*?\[&]", operand):
            return [self.unknown(part.place, f"a pattern on ${part.name}, which is not read")]
        self.guard.count("".join(values).count(old) * len(new) // CHARACTERS_PER_VALUE, 0)
        return [value.replace(old, new, -1 if part.operator == "//" else 1) for value in values]

    def _trimmed(self, value: str, operator: str, pattern: str) -> str:
        lengths = range(len(value) + 1)
        for length in reversed(lengths) if len(operator) == 2 else lengths:
            cut = length if operator[0] == "#" else len(value) - length
            gone, kept = (value[:cut], value[cut:])[:: 1 if operator[0] == "#" else -1]
            if self.matches(gone, pattern):
                return kept
        return value
