"""The tree of a shell script. A `place` is a file and a line, as errors spell them."""

from __future__ import annotations

from typing import NamedTuple, TypeAlias

from optim_factory.errors import ConfigError
from optim_factory.frameworks.scripts.shell.unknowns import Unknown

NAME = r"[A-Za-z_][A-Za-z0-9_]*"
ALL_ITEMS = (("@",), ("*",))
DECLARERS = ("export", "local", "declare", "typeset", "readonly")


class Unreadable(ConfigError):
    """Text at which reading stops, such as a syntax error. A shell runs the lines above it."""


class Unread(NamedTuple):
    """An expansion that is not modelled, and that may change a variable or fail."""

    unknown: Unknown
    only_fails: bool


class EndOfLine:
    """Where bash goes on after an expansion or an assignment has failed."""


class Quoted(NamedTuple):
    word: Word


class Parameter(NamedTuple):
    """`$name`, or `${prefix name[subscript] operator operand}` without the spaces."""

    place: str
    name: str
    subscript: Word | None = None
    prefix: str = ""
    operator: str = ""
    operand: Word = ()


class Arithmetic(NamedTuple):
    """`$((expression))` in a word, or `((expression))` as a command."""

    place: str
    expression: Word


class Subshell(NamedTuple):
    """`$(body)` in a word. As a command: `(body)`, `body &` or a stage of a pipeline."""

    body: Node
    is_piped: bool = False


class Assignment(NamedTuple):
    name: str
    subscript: Word | None
    appends: bool
    value: Word | list[Word | Assignment]
    """A list is an array, in which `[key]=value` is an assignment without a name."""


class Mention(NamedTuple):
    """Where a flag is written, and what follows it on that line."""

    flag: str
    place: str
    rest: str


class Command(NamedTuple):
    place: str
    assignments: list[Assignment]
    words: list[Word]
    declared: list[Assignment]
    """The assignments that follow one of the `DECLARERS`."""
    outputs: list[tuple[str, Word]]
    """Each with its operator, such as `>>`."""
    here_documents: list[Word]
    mentions: list[Mention]
    inputs: list[tuple[str, Word]]
    """The other redirections, each with its operator, such as `<`."""
    has_late_words: bool = False
    """Whether a word follows one of the `declared` assignments."""

    @classmethod
    def at(cls, place: str) -> Command:
        return cls(place, [], [], [], [], [], [], [])


class Test(NamedTuple):
    """One comparison in `[[ ... ]]`, or one pattern of a `case`."""

    place: str
    words: list[Word]


class Chain(NamedTuple):
    """`first && a || b`."""

    first: Node
    rest: list[tuple[str, Node]]


class If(NamedTuple):
    """Runs the body of the first branch whose test holds. It also stands for `case` and `!`."""

    branches: list[tuple[Node, Node]]
    otherwise: Node


class For(NamedTuple):
    place: str
    name: str
    items: list[Word]
    body: Node


class While(NamedTuple):
    test: Node
    body: Node
    step: Node = True


class Function(NamedTuple):
    name: str
    body: Node


Expansion: TypeAlias = "Parameter | Arithmetic | Subshell | Unknown | Unread"
Part: TypeAlias = "str | Quoted | Expansion"
Word: TypeAlias = "tuple[Part, ...]"
# A list runs in order. A bool is a command that only succeeds or fails.
# An `Unknown` is a command that may do either.
Node: TypeAlias = (
    "Command | Test | Arithmetic | Subshell | Chain | If | For | While | Function | Unreadable"
    " | Unknown | EndOfLine | list[Node] | bool"
)
