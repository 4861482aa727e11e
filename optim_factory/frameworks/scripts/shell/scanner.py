"""Reads the words of a shell script: quotes, continuations and expansions."""

from __future__ import annotations

import abc
import bisect
import contextlib
import re
from collections.abc import Iterator

from optim_factory.config.tree import SizeGuard
from optim_factory.errors import ConfigError
from optim_factory.frameworks.scripts.shell import syntax
from optim_factory.frameworks.scripts.shell.syntax import Node, Part, Quoted, Word

NAME = r"[A-Za-z_][A-Za-z0-9_]*"
WORD_ENDS = " \t\n;&|<>()"

_PLAIN = re.compile(r"[^\\'\"$` \t\n;&|<>()\[\]}]+")
_PLACEHOLDER = r"<[^\s<>(&$\"'][^<>\n\"']{0,200}(?<! )>"
_OPERATOR = r":?[-=+?]|##?|%%?|//?|\^\^|,,|:"


class BadSyntax(ConfigError):
    """Text that a shell would refuse too."""


class Scanner(abc.ABC):
    """A position in a script. Text that is not `numbered`, as from `eval`, has no own lines."""

    def __init__(self, text: str, name: str, guard: SizeGuard, depth: int, numbered: bool) -> None:
        self.text, self.at = text, 0
        self._name, self._guard, self._depth = name, guard, depth
        self._breaks = [match.start() for match in re.finditer("\n", text)] if numbered else None

    @abc.abstractmethod
    def block(self) -> Node:
        """The commands up to a closing word or bracket."""

    def place(self, at: int | None = None) -> str:
        if self._breaks is None:
            return self._name
        line = bisect.bisect_left(self._breaks, self.at if at is None else at) + 1
        return f"{self._name}, line {line}"

    def error(self, problem: str, at: int | None = None) -> BadSyntax:
        fix = "Check the quotes and the brackets, here and above."
        return BadSyntax(f"not valid shell ({problem})", fix=fix, source=self.place(at))

    def peek(self, pattern: str) -> re.Match[str] | None:
        return re.compile(pattern).match(self.text, self.at)

    def take(self, pattern: str) -> str:
        """Moves past `pattern`, and returns what it matched."""
        match = self.peek(pattern)
        self.at = match.end() if match else self.at
        return match[0] if match else ""

    @contextlib.contextmanager
    def nested(self) -> Iterator[None]:
        self._depth += 1
        try:
            self._guard.count(1, self._depth)
            yield
        finally:
            self._depth -= 1

    def at_word(self) -> bool:
        is_plain = self.at < len(self.text) and self.text[self.at] not in WORD_ENDS
        return is_plain or bool(self.peek(rf"[<>]\(|{_PLACEHOLDER}"))

    def word(self, ends: str = WORD_ENDS, *, quoted: bool = False) -> Word:
        """The parts up to one of the characters `ends`."""
        parts: list[Part] = []
        while self.at < len(self.text):
            self._guard.count(1, 0)
            start = self.at
            if plain := _PLAIN.match(self.text, start):
                parts.append(plain[0])
                self.at = plain.end()
            elif ends == WORD_ENDS and self.take(_PLACEHOLDER):
                parts.append(syntax.Unread(self.place(), self.text[start : self.at]))
            elif ends == WORD_ENDS and self.take(r"[<>]\("):
                self._substitution(start)
                parts.append(syntax.Unread(self.place(start), "<(...)"))
            elif self.text[start] in ends:
                break
            elif quoted and (blanks := self.take(r"[ \t\n]+")):
                parts.append(blanks)
            elif not self.take(r"\\(\n|\Z)"):
                parts.append(self._special(quoted))
        return tuple(parts)

    def expression(self, closer: str) -> Word:
        """Arithmetic, up to and past its closing brackets."""
        parts: list[Part] = []
        start, depth = self.at, 0
        with self.nested():
            while True:
                parts += self.word("()" + closer[0])
                if not depth and self.take(re.escape(closer)):
                    return tuple(parts)
                bracket = self.take(r"[()\]]")
                depth += {"(": 1, ")": -1}.get(bracket, 0)
                if not bracket or depth < 0:
                    raise self.error(f"no closing {closer}", start)
                parts.append(bracket)

    def document(self) -> Word:
        """All the rest as a here-document, in which quotes are plain text."""
        parts: list[Part] = []
        while self.at < len(self.text):
            self._guard.count(1, 0)
            if plain := self.take(r'[^\\$`]+|\\"'):
                parts.append(plain)
            elif not self.take(r"\\\n"):
                parts.append(self._special(quoted=True))
        return tuple(parts)

    def _special(self, quoted: bool) -> Part:
        start, char = self.at, self.text[self.at]
        self.at += 1
        if char == "\\":
            escaped = self.take(r'[$`"\\]' if quoted else ".")
            return Quoted((escaped,)) if escaped else char
        if char == "'" and not quoted:
            return Quoted((self._until(r"[^']*", "'", start),))
        if char == '"':
            with self.nested():
                word = self.word('"', quoted=True)
            self._until("", '"', start)
            return Quoted(word)
        if char == "`":
            return self._backticks(self._until(r"(?s)[^`\\]*(?:\\.[^`\\]*)*", "`", start), start)
        return self._dollar(start, quoted) if char == "$" else char

    def _until(self, pattern: str, closer: str, start: int) -> str:
        text = self.take(pattern)
        if not self.take(re.escape(closer)):
            raise self.error(f"no closing {closer}", start)
        return text

    def _dollar(self, start: int, quoted: bool) -> Part:
        place = self.place(start)
        if name := self.take(rf"{NAME}(?:\\\n\w+)*|[0-9@*#?$!-]"):
            return syntax.Parameter(place, name.replace("\\\n", ""))
        if opener := self.take(r"\(\(|\["):
            return syntax.Arithmetic(place, self.expression("]" if opener == "[" else "))"))
        if self.take(r"\("):
            return self._substitution(start)
        if self.take(r"\{"):
            with self.nested():
                return self._braces(start, quoted)
        if not quoted and self.take("'"):
            text = self._until(r"(?s)[^'\\]*(?:\\.[^'\\]*)*", "'", start)
            text = text.replace("\\n", "\n").replace("\\t", "\t")
            return syntax.Unread(place, f"$'{text}'") if "\\" in text else Quoted((text,))
        return "" if not quoted and self.peek('"') else "$"

    def _braces(self, start: int, quoted: bool) -> Part:
        prefix = self.take(r"[#!](?=[\w@])")
        name = self.take(rf"{NAME}|[0-9]{{1,4}}|[@*#?$!-]")
        subscript = self.expression("]") if self.take(r"\[") else None
        operator = self.take(_OPERATOR)
        is_default = operator.lstrip(":") in ("-", "=", "+", "?")
        operand = self.word("}", quoted=quoted and is_default)
        self._until("", "}", start)
        if not name or (operand and not operator):
            return syntax.Unread(self.place(start), self.text[start : self.at])
        return syntax.Parameter(self.place(start), name, prefix, subscript, operator, operand)

    def _substitution(self, start: int) -> Part:
        body = self.block()
        self._until("", ")", start)
        return syntax.Substitution(body)

    def _backticks(self, text: str, start: int) -> Part:
        """A shell parses what is between backticks only when it gets there."""
        text, place = re.sub(r"\\([$`\\])", r"\1", text), self.place(start)
        inner = type(self)(text, place, self._guard, self._depth, numbered=False)
        with contextlib.suppress(BadSyntax):
            body = inner.block()
            if inner.at == len(text):
                return syntax.Substitution(body)
        return syntax.Unread(place, f"`{text}`")
