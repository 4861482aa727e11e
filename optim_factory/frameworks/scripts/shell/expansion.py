"""A shell's variables, and the words that they expand to."""

from __future__ import annotations

import fnmatch
import glob
import itertools
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from optim_factory.config.tree import CHARACTERS_PER_VALUE
from optim_factory.frameworks.scripts.shell import arithmetic, syntax
from optim_factory.frameworks.scripts.shell.syntax import Assignment, Node, Parameter, Word
from optim_factory.frameworks.scripts.shell.trace import Site, Trace
from optim_factory.frameworks.scripts.shell.unknowns import MARK, Status, Unknown

_Piece = tuple[str, bool] | None
"""Text and whether it is quoted, or None for the gap between two words."""

_WHITESPACE = " \t\n"
_ALL_ITEMS = (("@",), ("*",))
_PATTERN = re.compile(r"[*?\[{]")
_RANGE = re.compile(r"\{(0|[1-9]\d{0,3})\.\.([1-9]\d{0,3})\}")
_CLASSES = {"digit": "0-9", "alpha": "a-zA-Z", "alnum": "a-zA-Z0-9", "space": _WHITESPACE}
_CLASSES |= {"upper": "A-Z", "lower": "a-z", "blank": " \t", "xdigit": "0-9a-fA-F"}


class Variable(NamedTuple):
    items: dict[str, str]
    """By subscript. A plain variable has only "0". The dict is never changed in place."""
    is_exported: bool = False
    is_readonly: bool = False
    is_associative: bool = False
    unknown: str = ""
    """A mark that stands for the value from now on, whatever is assigned later."""


@dataclass
class Shell:
    """The state of one shell process, which expands words. A subshell is a copy."""

    trace: Trace
    run_to_exit: Callable[[Shell, Node], Status]
    """The interpreter, for `$(...)`."""
    site: Site
    arguments: list[str] | None = None
    """`$1`, `$2` and so on. None in the main script, whose arguments we do not know."""
    variables: dict[str, Variable] = field(default_factory=dict)
    functions: dict[str, Node] = field(default_factory=dict)
    hidden: dict[str, Variable] | None = None
    """Inside a function, the outer variables that its local variables hide."""
    previous_folder: str = "."
    pushed_folders: tuple[str, ...] = ()
    exports_all: bool = False
    printed: list[str] = field(default_factory=list)
    substituted: Status = True
    """The status of the latest `$(...)`, which becomes that of a line of assignments."""

    def subshell(self, printed: list[str]) -> Shell:
        self.trace.guard.spend((len(self.variables) + len(self.functions)) // 50)
        inner = replace(self, hidden=None if self.hidden is None else {}, printed=printed)
        inner.variables, inner.functions = dict(self.variables), dict(self.functions)
        return inner

    def unknown(self, place: str, cause: str) -> str:
        return self.trace.unknowns.mark(Unknown(place, cause))

    def variable(self, name: str) -> Variable:
        if name in self.variables:
            return self.variables[name]
        if name == "IFS":
            return Variable({"0": _WHITESPACE})
        if name == "PWD":
            return Variable({"0": os.path.abspath(self.site.folder)})
        if name not in os.environ:
            return Variable({})
        value = self.trace.unknowns.environment.setdefault(name, MARK.sub("?", os.environ[name]))
        return Variable({"0": value}, is_exported=True)

    def update(self, name: str, **changes: Any) -> None:
        self.variables[name] = self.variable(name)._replace(**changes)

    def set(self, name: str, value: str, key: str = "0") -> None:
        self._store(name, self.variable(name).items | {key: self.trace.guard.counted(value)})

    def _store(self, name: str, items: dict[str, str]) -> None:
        self.trace.guard.spend(len(items))
        if not (old := self.variable(name)).is_readonly:
            is_exported = old.is_exported or self.exports_all
            unknown = old.unknown or self.trace.unknowns.derived("".join(items))
            self.update(name, items=items, is_exported=is_exported, unknown=unknown)
            self.trace.set_since.add(name)

    def assign(self, assignment: Assignment, place: str) -> None:
        name, subscript, appends, value = assignment
        items = dict(self.variable(name).items) if appends else {}
        if not isinstance(value, list):
            key = self._key(name, subscript, place)
            self.set(name, items.get(key, "") + self.text(value), key)
            return
        last = max((int(key) for key in items if key.isdecimal()), default=-1)
        for item in value:
            if not isinstance(item, Assignment):
                for text in self.items(item, place):
                    items[str(last := last + 1)] = text
            elif not isinstance(item.value, list):
                key = self._key(name, item.subscript, place)
                items[key], last = self.text(item.value), int(key) if key.isdecimal() else last
        self._store(name, items)

    def text(self, word: Word) -> str:
        """A word as one string, as an assignment takes it."""
        return "".join(piece[0] if piece else " " for piece in self._pieces(word, quoted=True))

    def pattern(self, word: Word, escape: Callable[[str], str] = glob.escape) -> str:
        """A word as a glob or a regex, with `[:digit:]` and the like spelled out for Python."""
        pieces = filter(None, self._pieces(word, quoted=False, splits=False))
        pattern = "".join(escape(text) if quoted else text for text, quoted in pieces)
        return re.sub(r"\[:(\w+):\]", lambda found: _CLASSES.get(found[1], found[0]), pattern)

    def matches(self, text: str, pattern: str) -> bool:
        self.trace.guard.spend(1 + len(pattern) // 4 + len(text) * len(pattern) // 2000)
        return fnmatch.fnmatchcase(text, pattern.replace("[^", "[!"))

    def fields(self, word: Word, pattern_mark: str = "") -> Iterator[str]:
        """A word as a command's arguments. `pattern_mark` follows each that may be a pattern."""
        for _, group in itertools.groupby(self._pieces(word, quoted=False), key=bool):
            if pieces := [piece for piece in group if piece and any(piece)]:
                self.trace.guard.spend(1)
                is_pattern = any(_PATTERN.search(text) for text, quoted in pieces if not quoted)
                yield "".join(text for text, _ in pieces) + (pattern_mark if is_pattern else "")

    def items(self, word: Word, place: str) -> list[str]:
        """A word as the items of an array or a loop. Of the patterns, only a range is expanded."""
        span = _RANGE.fullmatch("".join(part if isinstance(part, str) else "$" for part in word))
        if span and (numbers := range(int(span[1]), int(span[2]) + 1)):
            return [self.trace.guard.counted(str(number)) for number in numbers]
        unknown = Unknown(place, "a file name pattern or braces", is_pattern=True)
        return list(self.fields(word, self.trace.unknowns.mark(unknown)))

    def calculate(self, text: str, place: str) -> str:
        """The value of `$((text))`, or a mark."""

        def read(reference: str) -> str:
            value = self.text((Parameter(place, *_name_and_subscript(reference)),))
            self.trace.guard.spend(len(value) // 2)
            return value

        def write(reference: str, value: str) -> None:
            self.assign(Assignment(*_name_and_subscript(reference), False, (value,)), place)

        self.trace.guard.spend(1 + len(text) // 2)
        try:
            return str(arithmetic.evaluate(text, read, write))
        except (ArithmeticError, RecursionError) as error:
            cause = f"$(({self.trace.unknowns.shown(text).strip():.60})), which is no whole number"
            result = self.trace.unknowns.derived(str(error)) or self.unknown(place, cause)
        for reference in arithmetic.assigned_variables(text):
            write(reference, result)
        return result

    def _pieces(self, word: Word, *, quoted: bool, splits: bool = True) -> Iterator[_Piece]:
        for part in word:
            if isinstance(part, str):
                yield self.trace.guard.counted(part), quoted
            elif isinstance(part, syntax.Quoted):
                yield from self._pieces(part.word or ("",), quoted=True)
            else:
                with self.trace.guard.nested():
                    pieces = self._expansion(part, quoted)
                gaps = self.variable("IFS").items.get("0", _WHITESPACE)[:20] if splits else ""
                for piece in pieces:
                    if piece and gaps and not piece[1]:
                        yield from _apart(re.split(f"[{re.escape(gaps)}]+", piece[0]), quoted=False)
                    else:
                        yield piece

    def _expansion(self, part: syntax.Expansion, quoted: bool) -> list[_Piece]:
        match part:
            case Parameter():
                return self._parameter(part, quoted)
            case syntax.Subshell(body):
                inner = self.subshell(printed=[])
                self.substituted = self.run_to_exit(inner, body)
                return [(self.trace.guard.counted("\n".join(inner.printed)), quoted)]
            case syntax.Arithmetic(place, expression):
                return [(self.calculate(self.text(expression), place), quoted)]
        return [(self.trace.unknowns.mark(part), quoted)]

    def _parameter(self, part: Parameter, quoted: bool) -> list[_Piece]:
        unknowns, values = self.trace.unknowns, self._values(part)
        joined, action = "".join(values), part.operator.removeprefix(":") or part.operator
        is_list = (spread := part.subscript or (part.name,)) in _ALL_ITEMS
        is_absent = not unknowns.presumed(joined)
        if values and not joined:  # Only `:-` and the like take an empty value for an absent one.
            is_absent = action != part.operator
        if action == "+" and (is_absent or MARK.fullmatch(joined)):
            values = ["" if is_absent else unknowns.derived(joined)]
        elif action == "+" or (action == "-" and is_absent):
            return list(self._pieces(part.operand, quoted=quoted, splits=False)) or [("", quoted)]
        elif action == "=" and is_absent:
            values = [self.text(part.operand)]
            self.set(part.name, values[0])
        elif part.prefix == "#" and is_list:
            doubt = "".join(filter(MARK.fullmatch, values)) or self._patterns(values)
            values = [unknowns.derived(doubt) or str(len(values))]
        elif part.prefix == "#":
            values = [unknowns.derived(joined) or str(len(joined))]
        elif not values and not (is_list and (part.name in "@*" or part.name in self.variables)):
            values = [self._unset(part)]
        elif values and action not in ("", "-", "=", "?"):
            values = self._edited(values, part, is_list)
        if quoted and spread == ("*",):
            values = [self.variable("IFS").items.get("0", " ")[:1].join(values)]
        return _apart([self.trace.guard.counted(value) for value in values], quoted)

    def _patterns(self, values: list[str]) -> str:
        """Those of an array's items that leave the number and the positions of the items open."""
        return "".join(v for v in values if self.trace.unknowns.without_pattern_marks(v) != v)

    def _unset(self, part: Parameter) -> str:
        name, unknowns = part.name, self.trace.unknowns
        if name.isdecimal() and self.arguments is not None:
            return ""
        shown = unknowns.shown(name).lstrip("$")  # Arithmetic takes a value for a name.
        cause = f"the argument ${name}" if name.isdecimal() else f"${shown}, which is not set"
        return unknowns.mark(Unknown(part.place, cause, shown, presumed=""))

    def _values(self, part: Parameter) -> list[str]:
        """The items that a parameter selects, before its operator acts. Empty where it is unset."""
        name, arguments, trace = part.name, self.arguments, self.trace
        if part.prefix == "!" and part.subscript not in _ALL_ITEMS:
            name = "".join(self._values(part._replace(prefix="")))
            if not name.isidentifier():
                return [self.unknown(part.place, f"${{!{part.name}}}")]
        if name in ("@", "*"):
            return arguments or []
        if name.isdecimal():
            return [self.site.script, *(arguments or [])][int(name) : int(name) + 1]
        if name == "#":
            count = Unknown(part.place, "the number of arguments", "#", presumed="0")
            return [trace.unknowns.mark(count) if arguments is None else str(len(arguments))]
        if name in ("?", "$", "!", "-", "RANDOM", "SECONDS"):
            return [self.unknown(part.place, f"${name}")]
        trace.note_use(name)
        if (variable := self.variable(name)).unknown:
            return [variable.unknown]
        items = variable.items
        if part.subscript in _ALL_ITEMS:
            keys = sorted(items, key=lambda key: (len(key), key))
            if part.prefix != "!":
                return [items[key] for key in keys]
            doubt = trace.unknowns.derived(self._patterns([*items.values()]))
            return [doubt] if doubt else keys
        doubt = key = self._key(name, part.subscript, part.place)
        if part.subscript is not None:
            trace.guard.spend(len(items) // CHARACTERS_PER_VALUE)
            first = (
                "" if key in items else items.get("0", "")
            )  # If unknown, it may be several words.
            doubt += first + self._patterns([*items.values()])
        if mark := trace.unknowns.derived(doubt):
            return [mark]
        return [items[key]] if key in items else []

    def _key(self, name: str, subscript: Word | None, place: str) -> str:
        if subscript is None:
            return "0"
        if self.variable(name).is_associative:
            return self.text(subscript)
        key = self.calculate(self.text(subscript), place)
        return str(len(self.variable(name).items) + int(key)) if key[0] == "-" else key

    def _edited(self, values: list[str], part: Parameter, is_list: bool) -> list[str]:
        """The operators that cut or change a value."""
        operator, derived = part.operator, self.trace.unknowns.derived
        operand = self.pattern(part.operand) if operator[0] in "#%" else self.text(part.operand)
        if operator == ":":
            bounds = [self.calculate(text, part.place) for text in operand.split(":")[:2]]
            source = self._patterns(values) if is_list else values[0]
            if mark := derived("".join(bounds) + source):
                return [mark]
            start, end = int(bounds[0]), int(bounds[1]) if bounds[1:] else None
            start -= part.name in ("@", "*") and start > 0  # `$0` comes first.
            return values[start:][:end] if is_list else [values[0][start:][:end]]
        if mark := derived(operand + "".join(values)):
            return [mark]
        if operator[0] in "#%":
            return [self._trimmed(value, operator, operand) for value in values]
        if operator in ("^^", ",,") and not operand:
            return [value.upper() if operator == "^^" else value.lower() for value in values]
        old, _, new = operand.partition("/")
        is_plain = all(isinstance(piece, str) for piece in part.operand) or operand.count("/") < 2
        if operator[0] != "/" or not is_plain or re.search(r"^[#%/]|^$|[*?\[&]", operand):
            return [self.unknown(part.place, f"a pattern on ${part.name}, which is not read")]
        self.trace.guard.spend("".join(values).count(old) * len(new) // CHARACTERS_PER_VALUE)
        return [value.replace(old, new, -1 if operator == "//" else 1) for value in values]

    def _trimmed(self, value: str, operator: str, pattern: str) -> str:
        cuts = range(len(value) + 1)
        for cut in cuts if operator in ("#", "%%") else reversed(cuts):
            head, tail = value[:cut], value[cut:]
            if self.matches(head if operator[0] == "#" else tail, pattern):
                return tail if operator[0] == "#" else head
        return value


def _name_and_subscript(reference: str) -> tuple[str, Word | None]:
    name, _, subscript = reference.rstrip("]").partition("[")
    return name, (subscript,) if subscript else None


def _apart(texts: list[str], quoted: bool) -> list[_Piece]:
    """The texts as separate words."""
    return [piece for text in texts for piece in (None, (text, quoted))][1:]
