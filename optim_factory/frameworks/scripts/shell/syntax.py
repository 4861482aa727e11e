"""The tree of a shell script. A `place` is a file and a line, as errors spell them."""

from __future__ import annotations

from typing import NamedTuple, TypeAlias

from optim_factory.errors import ConfigError


class Quoted(NamedTuple):
    word: Word


class Parameter(NamedTuple):
    """`$name`, or `${prefix name[index] operator operand}` without the spaces."""

    place: str
    name: str
    prefix: str = ""
    subscript: Word | None = None
    operator: str = ""
    operand: Word = ()


class Substitution(NamedTuple):
    """`$(body)`."""

    body: Node


class Arithmetic(NamedTuple):
    """`$((expression))` in a word, or `((expression))` as a command."""

    place: str
    expression: Word


class Unread(NamedTuple):
    """A placeholder such as `<your path>`, or a form of expansion that we do not follow."""

    place: str
    text: str


Part: TypeAlias = "str | Quoted | Parameter | Substitution | Arithmetic | Unread"
Word: TypeAlias = "tuple[Part, ...]"


class Assignment(NamedTuple):
    name: str
    subscript: Word | None
    appends: bool
    value: Word | list[Word | Assignment]
    """A list is an array, in which `[key]=value` is an assignment without a name."""


class Mention(NamedTuple):
    """Where a flag is written, and what follows it on that line."""

    place: str
    rest: str


class Command(NamedTuple):
    place: str
    assignments: list[Assignment]
    words: list[Word | Assignment]
    """`export` and its kin take assignments as arguments."""
    outputs: list[tuple[str, Word]]
    """Each with its operator, such as `>>`."""
    inputs: list[Word]
    """Its here-documents."""
    mentions: list[tuple[str, Mention]]


class Test(NamedTuple):
    """`[[ words ]]`."""

    place: str
    words: list[Word]


class Block(NamedTuple):
    nodes: list[Node]


class Subshell(NamedTuple):
    body: Node


class Not(NamedTuple):
    body: Node


class Pipeline(NamedTuple):
    stages: list[Node]


class Chain(NamedTuple):
    """`first && a || b`."""

    first: Node
    rest: list[tuple[str, Node]]


class If(NamedTuple):
    branches: list[tuple[Node, Node]]
    otherwise: Node


class Case(NamedTuple):
    place: str
    subject: Word
    arms: list[tuple[list[Word], Node]]


class For(NamedTuple):
    place: str
    name: str
    items: list[Word]
    body: Node


class While(NamedTuple):
    test: Node
    body: Node
    step: Node


class Function(NamedTuple):
    name: str
    body: Node


class Broken(NamedTuple):
    """A syntax error. A shell runs the lines above it first."""

    error: ConfigError


Node: TypeAlias = (
    "Command | Test | Arithmetic | Block | Subshell | Not | Pipeline | Chain | If | Case | For"
    " | While | Function | Broken"
)
