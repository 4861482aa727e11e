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

from optim_factory.config.ignoring import Remark
from optim_factory.config.tree import CHARACTERS_PER_VALUE
from optim_factory.frameworks.scripts.shell import arithmetic, syntax
from optim_factory.frameworks.scripts.shell.syntax import (
    ALL_ITEMS,
    NAME,
    Assignment,
    Node,
    Parameter,
    Word,
)
from optim_factory.frameworks.scripts.shell.trace import Site, Trace
from optim_factory.frameworks.scripts.shell.unknowns import MARK, Status, Unknown

_Piece = tuple[str, bool] | None
"""Text and whether it is quoted, or None for the gap between two words."""

_WHITESPACE = " \t\n"
FILE_PATTERN = "a file name pattern"
_PATTERN = re.compile(r"[*?]|\[[^[]*\]")
_BRACES = re.compile(r"\{[^{]{0,999}?(,|\.\.).{0,999}\}", re.DOTALL)
_PLAIN_BRACKETS = re.compile(
    r"\[[!^]?(\[:(digit|alpha|alnum|space|upper|lower|blank|xdigit):\]|\w(-\w)?|[ .,/])+\]"
)
# Bash sets the variables of the first kind, and acts on an assignment to one of the second.
_SPECIAL = re.compile(
    r"BASH(?!_SOURCE$)(_\w+|PID|OPTS)?|S?RANDOM|(EPOCH)?SECONDS|EPOCHREALTIME|LINENO|FUNCNAME|_"
    r"|PIPESTATUS|OPT(IND|ARG|ERR)|REPLY|MAPFILE|OLDPWD|DIRSTACK|SHLVL|SHELL(OPTS)?|TERM|E?UID|PPID"
    r"|GROUPS|HOSTNAME|(HOST|MACH|OS)TYPE|HISTCMD|COMP_WORDBREAKS|PS[1-4]"
)
_ACTIVE = re.compile(
    r"BASH(_(?!SOURCE$|XTRACEFD$)\w+|OPTS)|POSIXLY_CORRECT|FUNCNEST|CDPATH|SHELLOPTS|E?UID|PPID"
    r"|GROUPS"
)
_UNKNOWN_TARGET = re.compile(
    rf"{MARK.pattern}\w*\s*([-+*/%]?=(?!=)|\+\+|--)|(\+\+|--)\s*{MARK.pattern}"
)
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
    is_array: bool = False
    is_integer: bool = False
    scope: str = ""
    """A local variable has "function", and one that is assigned before a command "command"."""


def is_special(name: str) -> bool:
    return bool(_SPECIAL.fullmatch(name))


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
    loops: int = 0
    can_return: bool = False
    is_subshell: bool = False
    doubts: tuple[Remark, ...] = ()
    """An error for each construct so far that is not modelled and may have changed anything."""
    failure: Remark | None = None
    """An error at which bash drops the rest of the line. It is a doubt if there is such a rest."""
    may_stop: bool = False
    """Whether `set -e` or the like may cut this shell's output short, or change its status."""
    stops_at_unset: bool = False
    forgotten: str = ""
    """A mark for each variable that has not been assigned since any of them may have been."""

    def subshell(self, printed: list[str]) -> Shell:
        self.trace.guard.spend((len(self.variables) + len(self.functions)) // 50)
        inner = replace(self, printed=printed, is_subshell=True, may_stop=False)
        inner.variables, inner.functions = dict(self.variables), dict(self.functions)
        inner.hidden = None if self.hidden is None else dict(self.hidden)
        return inner

    def give_up(self, place: str, name: str, what: str = "") -> None:
        """Records a construct that may change anything. `ignore` accepts it by its `name`."""
        problem = f"{what or f'this use of `{name}`'} is not read, and may change any later flag"
        self._doubt(Remark(place, problem, "Write the script without it.", name))

    def fail(self, place: str, what: str) -> None:
        problem = f"{what} may make bash skip the commands after it"
        self.failure = Remark(place, problem, "Correct it.", "skipped_commands")

    def go_on(self) -> None:
        """Notes that something is done which a failure on this line would have prevented."""
        if self.failure:
            self._doubt(self.failure)

    def _doubt(self, doubt: Remark) -> None:
        if all(doubt.name != each.name for each in self.doubts):
            self.trace.guard.spend(len(self.doubts))
            self.doubts = (*self.doubts, doubt)

    def forget(self, reference: str, mark: str, *, is_array: bool = False) -> None:
        """Gives `mark` to a variable, to the array of an item, or to all if the name is unknown."""
        unknowns = self.trace.unknowns
        name, bracket, subscript = unknowns.without_pattern_marks(reference).partition("[")
        if MARK.search(reference if not bracket else name):
            if not unknowns.may_vanish(name):
                self._forget_all(unknowns.derived(reference))
        elif bracket or is_array:
            self._forget_assigned(subscript, mark)
            self._store(name, {"0": unknowns.spread(mark)})
            self.update(name, is_array=True)
            if self.variable(name).is_associative:
                self.update(name, unknown=mark)
        else:
            self.set(name, mark)

    def _forget_all(self, mark: str) -> None:
        self.trace.guard.spend(len(self.variables))
        self.forgotten = mark
        for name, variable in self.variables.items():
            if name not in ("IFS", "BASH_SOURCE"):
                value = self.trace.unknowns.spread(mark) if variable.is_array else mark
                self.variables[name] = variable._replace(items={"0": value})

    def _forget_assigned(self, expression: str, mark: str) -> None:
        """Forgets what arithmetic may assign, also through a variable that holds more of it."""
        texts, seen = [expression], set[str]()
        for text in texts:
            self.trace.guard.spend(1 + len(text) // 2)
            for name in set(re.findall(NAME, text)) - seen:
                seen.add(name)
                texts += self.variable(name).items.values()
        for text in texts:
            for reference in arithmetic.assigned_variables(text):
                self.forget(reference, mark)

    def changes(self, before: Shell) -> list[str]:
        """The variables that differ from those of an earlier copy."""
        self.trace.guard.spend(len(self.variables) // 10)
        return [name for name in self.variables if self.variable(name) != before.variable(name)]

    def refer(self, name: str, mark: str) -> None:
        self.trace.referenced[name] = mark

    def separators(self) -> str:
        variable = self.variable("IFS")
        return variable.unknown or variable.items.get("0", _WHITESPACE)

    def uncounted(self, words: list[str]) -> str:
        """A mark where the number of the words, and so their positions, is unknown. Else ""."""
        self.trace.guard.spend(len(words) // 5)
        unknowns = self.trace.unknowns
        return unknowns.derived("".join(filter(unknowns.is_uncounted, words)))

    def unknown(self, place: str, cause: str) -> str:
        return self.trace.unknowns.mark(Unknown(place, cause))

    def variable(self, name: str) -> Variable:
        variable, mark = self._variable(name), self.trace.referenced.get(name)
        return variable._replace(unknown=mark) if mark else variable

    def _variable(self, name: str) -> Variable:
        if name in self.variables:
            return self.variables[name]
        if name == "IFS":
            return Variable({"0": _WHITESPACE})
        if name == "PWD":
            return Variable({"0": os.path.abspath(self.site.folder)})
        if self.forgotten:
            return Variable({"0": self.forgotten})
        if name not in os.environ:
            return Variable({})
        value = self.trace.unknowns.environment.setdefault(name, MARK.sub("?", os.environ[name]))
        return Variable({"0": value}, is_exported=True)

    def update(self, name: str, **changes: Any) -> None:
        self.variables[name] = self.variable(name)._replace(**changes)

    def set(self, name: str, value: str, key: str = "0") -> None:
        old = self.variable(name)
        if (
            old.is_array
            and not old.is_associative
            and (doubt := self.uncounted([*old.items.values()]))
        ):
            self.update(name, unknown=doubt)
        self._store(name, old.items | {key: self.trace.guard.counted(value)})

    def _store(self, name: str, items: dict[str, str]) -> None:
        self.trace.guard.spend(len(items))
        old, place = self.variable(name), self.site.script
        if _ACTIVE.fullmatch(name) or (name == "PS4" and re.search(r"=|\(\(|\$\[", str(items))):
            self.give_up(place, name, f"an assignment to {name}")
        if old.is_readonly:
            self.fail(place, f"an assignment to the read-only {name}")
            return
        is_exported = old.is_exported or self.exports_all
        unknown = old.unknown or self.trace.unknowns.derived("".join(items))
        self.update(name, items=items, is_exported=is_exported, unknown=unknown)
        self.trace.set_since.add(name)

    def expanded(self, assignment: Assignment, place: str) -> Assignment:
        """An assignment with its words replaced by their text."""
        if not isinstance(value := assignment.value, list):
            text = self.text(value)
            return assignment._replace(
                value=(self.unknown(place, "braces") if _has_braces(value) else text,)
            )
        items: list[Word | Assignment] = []
        for item in value:
            if isinstance(item, Assignment):
                items.append(self.expanded(item, place))
            else:
                items += ((syntax.Quoted((text,)),) for text in self.items(item, place))
        return assignment._replace(value=items)

    def assign(self, assignment: Assignment, place: str) -> None:
        name, subscript, appends, value = assignment
        self.go_on()
        if isinstance(value, list):
            self._assign_array(assignment, value, place)
            texts = [*self.variable(name).items.values()]
        else:
            texts = [self.text(value)]
            key = self._key(name, subscript, place)
            self.set(
                name, (self.variable(name).items.get(key, "") if appends else "") + texts[0], key
            )
        if subscript is not None or isinstance(value, list):
            self.update(name, is_array=True)
        if self.variable(name).is_integer or name in ("RANDOM", "SRANDOM", "OPTIND", "HISTCMD"):
            for text in texts:  # The value is unknown, but computing it may assign or fail.
                self._forget_assigned(text, self.unknown(place, f"an assignment to {name}"))
                with self.trace.guard.nested():
                    self._number(text, place)

    def _assign_array(
        self, assignment: Assignment, value: list[Word | Assignment], place: str
    ) -> None:
        name, old = assignment.name, self.variable(assignment.name)
        items = dict(old.items) if assignment.appends else {}
        last = max((int(key) for key in items if key.isdecimal()), default=-1)
        is_plain = assignment.subscript is None
        for item in value:
            if not isinstance(item, Assignment):
                is_plain &= not old.is_associative
                for text in self.items(item, place):
                    items[str(last := last + 1)] = text
            elif not isinstance(item.value, list):
                key = self._key(name, item.subscript, place, from_end=False)
                is_plain &= not (item.appends or self.uncounted([*items.values()]))
                items[key], last = self.text(item.value), int(key) if key.isdecimal() else last
        self._store(name, items)
        if not is_plain:
            self.update(name, unknown=self.unknown(place, "an array that is not read"))

    def text(self, word: Word) -> str:
        """A word as one string, as an assignment takes it."""
        return "".join(piece[0] if piece else " " for piece in self._pieces(word, quoted=True))

    def pattern(self, word: Word, place: str, escape: Callable[[str], str] = glob.escape) -> str:
        """A word as a glob or a regex, with `[:digit:]` and the like spelled out for Python."""
        pieces = [*filter(None, self._pieces(word, quoted=False, splits=False))]
        active = "".join("\0" if quoted else text for text, quoted in pieces)
        hard = r"[\\[]|[@!+*?]\(" if escape is glob.escape else r"\[:"
        if re.search(hard, _PLAIN_BRACKETS.sub("", active)):
            return self.unknown(place, "a pattern that is not read")
        pattern = "".join(escape(text) if quoted else text for text, quoted in pieces)
        return re.sub(r"\[:(\w+):\]", lambda found: _CLASSES.get(found[1], found[0]), pattern)

    def matches(self, text: str, pattern: str) -> bool:
        self.trace.guard.spend(1 + len(pattern) // 4 + len(text) * len(pattern) // 2000)
        return fnmatch.fnmatchcase(text, pattern.replace("[^", "[!"))

    def fields(self, word: Word, place: str) -> Iterator[str]:
        """A word as a command's arguments. A mark follows each that is a pattern."""
        unknowns = self.trace.unknowns
        for _, group in itertools.groupby(self._pieces(word, quoted=False), key=bool):
            if pieces := [piece for piece in group if piece and any(piece)]:
                self.trace.guard.spend(1)
                field = "".join(t if quoted else unknowns.spread(t) for t, quoted in pieces)
                is_file = _PATTERN.search("".join(text for text, quoted in pieces if not quoted))
                if cause := "braces" if _has_braces(word) else FILE_PATTERN if is_file else "":
                    field += unknowns.mark(Unknown(place, cause, is_spread=True, is_pattern=True))
                yield field

    def items(self, word: Word, place: str) -> list[str]:
        """A word as the items of an array or a loop. Of the patterns, only a range is expanded."""
        span = _RANGE.fullmatch("".join(part if isinstance(part, str) else "$" for part in word))
        if span and (numbers := range(int(span[1]), int(span[2]) + 1)):
            return [self.trace.guard.counted(str(number)) for number in numbers]
        return list(self.fields(word, place))

    def calculate(self, text: str, place: str) -> str:
        """The value of `$((text))`, or a mark."""

        def read(reference: str) -> str:
            value = self.text((Parameter(place, *_name_and_subscript(reference)),))
            self.trace.guard.spend(len(value) // 2)
            return value

        def write(reference: str, value: str) -> None:
            self.assign(Assignment(*_name_and_subscript(reference), False, (value,)), place)

        unknowns = self.trace.unknowns
        self.trace.guard.spend(1 + len(text) // 2)
        try:
            return str(arithmetic.evaluate(text, read, write))
        except (ArithmeticError, RecursionError) as error:
            cause = f"$(({unknowns.shown(text).strip():.60})), which is no whole number"
            result = unknowns.derived(str(error), text, is_number=True) or self.unknown(
                place, cause
            )
        self._forget_assigned(text, result)
        if target := _UNKNOWN_TARGET.search(text):
            self._forget_all(unknowns.derived(target[0]))
        return result

    def _number(self, text: str, place: str) -> str:
        """Arithmetic in a word. Bash drops the rest of the line if it fails."""
        value = self.calculate(text, place)
        if (unknown := self.trace.unknowns.first(value)) and not unknown.is_number:
            self.fail(place, f"{unknown.cause},")
        elif unknown and not MARK.search(presumed := self.trace.unknowns.presumed(text)):

            def read(name: str) -> str:
                value = self.trace.unknowns.presumed(self.variable(name).items.get("0", ""))
                return "1" if "[" in name or MARK.search(value) else self.trace.guard.counted(value)

            try:  # As in `$(($NODES * 8))` or `$((8 / NODES))`, where the variable is not set.
                arithmetic.evaluate(presumed, read, lambda *_: None)
            except (ArithmeticError, RecursionError):
                self.fail(place, f"arithmetic on {unknown.cause},")
        return value

    def _pieces(self, word: Word, *, quoted: bool, splits: bool = True) -> Iterator[_Piece]:
        for part in word:
            if isinstance(part, str):
                yield self.trace.guard.counted(part), quoted
            elif isinstance(part, syntax.Quoted):
                yield from self._pieces(part.word or ("",), quoted=True)
            else:
                with self.trace.guard.nested():
                    pieces = self._expansion(part, quoted)
                gaps = self.separators() if splits else ""
                for piece in pieces:
                    if piece and gaps and not piece[1]:
                        yield from _apart(self._split(piece[0], gaps), quoted=False)
                    else:
                        yield piece

    def _split(self, text: str, gaps: str) -> list[str]:
        """The words in an expansion. Empty ones, as `IFS=,` can leave, are not modelled."""
        if MARK.search(self.trace.guard.counted(gaps)):
            return [self.trace.unknowns.derived(gaps + text)]
        if not gaps.strip(_WHITESPACE):
            return re.split(f"[{gaps}]+", text)
        words = re.split(f"[{re.escape(gaps)}]", text)
        return words if all(words) else [self.unknown(self.site.script, "how IFS splits a word")]

    def _expansion(self, part: syntax.Expansion, quoted: bool) -> list[_Piece]:
        match part:
            case Parameter():
                return self._parameter(part, quoted)
            case syntax.Subshell(body):
                inner = self.subshell(printed=[])
                self.substituted = self.run_to_exit(inner, body)
                # An unknown line may stand for a redirection of the lines after it.
                output = next(filter(MARK.fullmatch, inner.printed), "\n".join(inner.printed))
                return [(self.trace.guard.counted(output), quoted)]
            case syntax.Arithmetic(place, expression):
                return [(self._number(self.text(expression), place), quoted)]
            case syntax.Unread(unknown, only_fails):
                text = unknown.cause.rpartition(", which")[0]
                if only_fails:
                    self.fail(unknown.place, text)
                else:
                    self.give_up(unknown.place, "expansion", text)
                return [(self.trace.unknowns.mark(unknown), quoted)]
        return [(self.trace.unknowns.mark(part), quoted)]

    def _parameter(self, part: Parameter, quoted: bool) -> list[_Piece]:
        unknowns, values = self.trace.unknowns, self._values(part)
        joined, action = "".join(values), part.operator.removeprefix(":") or part.operator
        is_list = (spread := part.subscript or (part.name,)) in ALL_ITEMS
        is_absent = not unknowns.presumed(joined)
        if values and not joined:  # Only `:-` and the like take an empty value for an absent one.
            is_absent = action != part.operator
        may_be_empty = not (is_absent or MARK.sub("", joined))
        if action == "?" and (is_absent or may_be_empty):
            self.may_stop = True
        if action in ("-", "+", "=") and (doubt := self._presence_doubt(part, values, is_list)):
            values = [doubt]
            self._forget_effects(part, doubt)
        elif action == "+" and is_absent:
            values = [] if is_list and not values else [""]
        elif action == "+" or (action == "-" and is_absent):
            return list(self._pieces(part.operand, quoted=quoted, splits=False)) or [("", quoted)]
        elif action == "=" and is_absent:
            self.assign(Assignment(part.name, None, False, (self.text(part.operand),)), part.place)
            values = self._values(part)
        elif part.prefix == "#" and is_list:
            values = [self.uncounted(values) or str(len(values))]
        elif part.prefix == "#":
            values = [unknowns.derived(joined, "#") or str(len(joined))]
        elif not values and not (is_list and (part.name in "@*" or part.name in self.variables)):
            values = [unknowns.spread(self._unset(part)) if is_list else self._unset(part)]
        elif (values or (action == ":" and part.name in "@*")) and action not in (
            "",
            "-",
            "=",
            "?",
        ):
            values = self._edited(values, part, is_list)
        if quoted and spread == ("*",):
            values = [self.separators()[:1].join(values)]
        return _apart([self.trace.guard.counted(value) for value in values], quoted)

    def _presence_doubt(self, part: Parameter, values: list[str], is_list: bool) -> str:
        """A mark where it is unknown whether `${A:-x}` or the like takes its operand. Else ""."""
        unknowns, joined = self.trace.unknowns, "".join(values)
        if is_list and values and not joined:
            return self.unknown(part.place, f"an array of empty items, ${part.name}")
        is_empty = part.operator[0] == ":" and not unknowns.presumed(joined)
        if is_empty or MARK.sub("", joined):
            return ""
        mark = unknowns.derived(joined, repr(part[4:]))
        return unknowns.spread(mark) if is_list else mark

    def _forget_effects(self, part: Parameter, mark: str) -> None:
        """Forgets what an operand that may or may not be expanded would assign."""
        if "=" in part.operator:
            self.set(part.name, mark)
        self.forget_effects(part.operand, mark)

    def forget_effects(self, word: Word, mark: str) -> None:
        """Forgets the variables that expanding a word would assign, as `$((i++))` does."""
        if _may_assign(word):
            trial = self.subshell(printed=[])
            trial.text(word)
            self.doubts = trial.doubts
            for name in trial.changes(self):
                self.forget(name, mark, is_array=trial.variable(name).is_array)

    def _unset(self, part: Parameter) -> str:
        name, unknowns = part.name, self.trace.unknowns
        self.may_stop |= self.stops_at_unset
        if name.isdecimal() and self.arguments is not None:
            return ""
        shown = unknowns.shown(name).lstrip("$")  # Arithmetic takes a value for a name.
        cause = f"the argument ${name}" if name.isdecimal() else f"${shown}, which is not set"
        return unknowns.mark(Unknown(part.place, cause, shown, presumed=""))

    def _values(self, part: Parameter) -> list[str]:
        """The items that a parameter selects, before its operator acts. Empty where it is unset."""
        name, arguments, trace = part.name, self.arguments, self.trace
        if part.prefix == "!" and part.subscript not in ALL_ITEMS:
            name = "".join(self._values(part._replace(prefix="")))
            if not name.isidentifier():
                mark = self.unknown(part.place, f"${{!{part.name}}}")
                self._forget_assigned(name, mark)
                if not (MARK.search(name) or name.isdecimal()):
                    self.fail(part.place, f"${{!{part.name}}}")
                return [trace.unknowns.spread(mark)]
        if name in ("@", "*"):
            return arguments or []
        if name.isdecimal():
            return self._item([self.site.script, *(arguments or [])], int(name))
        if name == "#":
            count = Unknown(part.place, "the number of arguments", "#", presumed="0")
            if arguments is None:
                return [trace.unknowns.mark(count)]
            return [self.uncounted(arguments) or str(len(arguments))]
        trace.note_use(name)
        is_list, variable = part.subscript in ALL_ITEMS, self.variable(name)
        key = "" if is_list else self._key(name, part.subscript, part.place)
        mark = variable.unknown or trace.unknowns.derived(key, name)
        if name in "?$!-" or is_special(name) or (name == "BASH_SOURCE" and key != "0"):
            mark = mark or self.unknown(part.place, f"${name}")
        if is_list and variable.is_associative and len(variable.items) > 1 and part.prefix != "#":
            mark = mark or self.unknown(part.place, f"the order of the items of ${name}")
        if mark:
            return [trace.unknowns.spread(mark) if is_list else mark]
        items = variable.items
        keys = sorted(items, key=lambda key: (len(key), key))
        trace.guard.spend(len(items) // CHARACTERS_PER_VALUE)
        if is_list and part.prefix != "!":
            return [items[key] for key in keys]
        if is_list:
            doubt = self.uncounted([*items.values()])
            return [trace.unknowns.spread(doubt)] if doubt else keys
        if variable.is_array and not variable.is_associative:
            if keys == [*map(str, range(len(keys)))]:
                return self._item([items[each] for each in keys], int(key))
            if doubt := self.uncounted([*items.values()]):
                return [doubt]
        return [items[key]] if key in items else []

    def _item(self, words: list[str], index: int) -> list[str]:
        """One of the words, or a mark where an earlier one may be several words or none."""
        rest = [*itertools.dropwhile(self.trace.unknowns.may_vanish, reversed(words))][::-1]
        if doubt := self.uncounted(rest[: index + 1]):
            return [self.trace.unknowns.derived(doubt, str(index))]
        return words[index : index + 1]

    def _key(self, name: str, subscript: Word | None, place: str, *, from_end: bool = True) -> str:
        if subscript is None:
            return "0"
        key, variable = self.text(subscript), self.variable(name)
        if variable.is_associative and key:
            return key
        if any(isinstance(p, syntax.Quoted) and str in map(type, p.word) for p in subscript):
            key = ""  # Bash does not remove single quotes here.
        if (key := self._number(key, place) if key else "-")[0] != "-":
            return key
        if mark := variable.unknown or self.uncounted([*variable.items.values()]):
            return mark
        if from_end and variable.is_array and key != "-" and not variable.is_associative:
            end = max(map(int, variable.items), default=-1) + 1
            if end + int(key) >= 0:
                return str(end + int(key))
        self.fail(place, f"a subscript of ${name}")
        return self.unknown(place, f"a subscript of ${name}, which is out of range")

    def _edited(self, values: list[str], part: Parameter, is_list: bool) -> list[str]:
        """The operators that cut or change a value."""
        operator, derived = part.operator, self.trace.unknowns.derived
        is_trim = operator[0] in "#%"
        operand = self.pattern(part.operand, part.place) if is_trim else self.text(part.operand)
        if operator == ":":
            return self._slice(values, part, operand, is_list)
        if mark := derived(operand + "".join(values), operator):
            return [self.trace.unknowns.spread(mark) if is_list else mark]
        if operator[0] in "#%":
            return [self._trimmed(value, operator, operand) for value in values]
        if operator in ("^^", ",,") and not operand:
            return [value.upper() if operator == "^^" else value.lower() for value in values]
        old, _, new = operand.partition("/")
        slashes = "".join(piece for piece in part.operand if isinstance(piece, str)).count("/")
        is_plain = slashes == operand.count("/") and not re.search(r"^[#%/]|^$|[*?\[&\\(]", operand)
        if operator[0] != "/" or not is_plain:
            mark = self.unknown(part.place, f"a pattern on ${part.name}, which is not read")
            return [mark] * len(values)
        self.trace.guard.spend("".join(values).count(old) * len(new) // CHARACTERS_PER_VALUE)
        return [value.replace(old, new, -1 if operator == "//" else 1) for value in values]

    def _slice(self, values: list[str], part: Parameter, operand: str, is_list: bool) -> list[str]:
        """`${A:start:length}`, of a text or of a list without gaps."""
        unknowns, texts = self.trace.unknowns, operand.split(":", 1)
        bounds = [self._number(text, part.place) for text in texts]
        source = self.uncounted(values) if is_list else values[0]
        if not (mark := unknowns.derived("".join(bounds) + source)):
            size, is_arguments = len(values if is_list else values[0]), part.name in ("@", "*")
            start, end = int(bounds[0]), int(bounds[1]) if bounds[1:] else None
            variable = self.variable(part.name)
            is_dense = variable.is_array and {*variable.items} == {*map(str, range(size))}
            is_plain = not is_list or (start != 0 if is_arguments else is_dense)
            start -= is_arguments and start > 0  # `$0` comes first.
            if end is not None and end < 0 and (is_list or len(values[0][start:]) < -end):
                self.fail(part.place, f"a negative length on ${part.name}")
            elif is_plain and start >= -size:
                return values[start:][:end] if is_list else [values[0][start:][:end]]
            mark = self.unknown(part.place, f"a part of ${part.name}, which is not read")
        return [unknowns.spread(mark) if is_list else mark]

    def _trimmed(self, value: str, operator: str, pattern: str) -> str:
        cuts = range(len(value) + 1)
        for cut in cuts if operator in ("#", "%%") else reversed(cuts):
            head, tail = value[:cut], value[cut:]
            if self.matches(head if operator[0] == "#" else tail, pattern):
                return tail if operator[0] == "#" else head
        return value


def _has_braces(word: Word) -> bool:
    return bool(_BRACES.search("".join(part if isinstance(part, str) else "$" for part in word)))


def _may_assign(word: Word) -> bool:
    return any(
        _may_assign(part.word)
        if isinstance(part, syntax.Quoted)
        else isinstance(part, syntax.Arithmetic | syntax.Unread)
        or (isinstance(part, Parameter) and any(part[2:]))
        for part in word
    )


def _name_and_subscript(reference: str) -> tuple[str, Word | None]:
    name, _, subscript = reference.rstrip("]").partition("[")
    return name, (subscript,) if subscript else None


def _apart(texts: list[str], quoted: bool) -> list[_Piece]:
    """The texts as separate words."""
    return [piece for text in texts for piece in (None, (text, quoted))][1:]
