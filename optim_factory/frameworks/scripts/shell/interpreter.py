"""Follows a script's control flow. It starts no process and writes no file."""

from __future__ import annotations

import abc
import contextlib
import glob
import re
from collections.abc import Iterator

from optim_factory.frameworks.scripts.shell import syntax
from optim_factory.frameworks.scripts.shell.conditions import Condition, Operand
from optim_factory.frameworks.scripts.shell.expansion import Expander, Scope
from optim_factory.frameworks.scripts.shell.syntax import Node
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


class Jump(Exception):
    """`exit`, `return`, `break` or `continue`."""

    def __init__(self, kind: str, status: Status = True, levels: int = 1) -> None:
        self.kind, self.status, self.levels = kind, status, levels


class Interpreter(Expander):
    def __init__(self, script: str, unknowns: Unknowns, answers: Answers) -> None:
        super().__init__(script, unknowns)
        self.answers = answers
        self.printed: list[str] = []
        self.substituted: Status = True
        """The status of the latest `$(...)`, which is that of a line of assignments."""

    @abc.abstractmethod
    def command(self, command: syntax.Command) -> Status:
        """Follows a simple command."""

    def output(self, body: Node) -> str:
        outer, self.printed = self.printed, []
        try:
            self.substituted = self.subshell(body)
            return "\n".join(self.printed)
        finally:
            self.printed = outer

    def subshell(self, body: Node, scope: Scope | None = None) -> Status:
        outer = self.scope
        self.guard.count((len(outer.variables) + len(outer.functions)) // 50, 0)
        self.scope = scope or outer.copy()
        try:
            return self.run(body)
        except Jump as jump:
            return jump.status
        finally:
            self.scope = outer

    def run(self, node: Node) -> Status:
        self.guard.count(1, 0)
        status: Status = True
        match node:
            case syntax.Command():
                return self.command(node)
            case syntax.Block(nodes):
                with self.nested():
                    for each in nodes:
                        status = self.run(each)
            case syntax.Subshell(body):
                return self.subshell(body)
            case syntax.Not(body):
                return not self._holds(body)
            case syntax.Pipeline(stages):
                start = len(self.printed)
                for stage in stages:
                    del self.printed[start:]
                    status = self.subshell(stage)
            case syntax.Chain(first, rest):
                status = self.run(first)
                for operator, each in rest:
                    if (status := self.answers.decide(status)) == (operator == "&&"):
                        status = self.run(each)
            case syntax.If(branches, otherwise):
                taken = (body for test, body in branches if self._holds(test))
                return self.run(next(taken, otherwise))
            case syntax.Case():
                return self._case(node)
            case syntax.For():
                self._for(node)
            case syntax.While():
                self._while(node)
            case syntax.Test(place, words):
                return Condition(self, self.answers, place).holds(list(self._operands(words)))
            case syntax.Arithmetic(place, expression):
                return self.is_not_zero(self.text(expression), place)
            case syntax.Function(name, body):
                self.scope.functions[name] = body
            case syntax.Broken(error):
                raise error
        return status

    def is_not_zero(self, expression: str, place: str) -> Status:
        value = self.calculate(expression, place)
        if not (unknown := self.unknowns.first(value)):
            return value != "0"
        presumed = None
        if unknown.variable == "#":
            presumed = self.calculate(self.unknowns.presumed(expression), place) != "0"
        return Question(f"{place} {self.unknowns.named(expression)}", unknown, presumed)

    def _operands(self, words: list[syntax.Word]) -> Iterator[Operand]:
        for before, word in zip([(), *words], words, strict=False):
            escape = re.escape if before == ("=~",) else glob.escape
            yield Operand(self.text(word), self.pattern(word, escape))

    def _holds(self, test: Node) -> bool:
        return self.answers.decide(self.run(test))

    def _case(self, node: syntax.Case) -> Status:
        subject, condition = self.text(node.subject), Condition(self, self.answers, node.place)
        for patterns, body in node.arms:
            if any(condition.equal(subject, self.pattern(pattern)) for pattern in patterns):
                return self.run(body)
        return True

    def _for(self, node: syntax.For) -> None:
        with self._until("break"):
            for item in self._loop_items(node):
                self.set(node.name, item)
                with self._until("continue"):
                    self.run(node.body)

    def _loop_items(self, node: syntax.For) -> Iterator[str]:
        for item in self.fields(node.items):
            if (span := _RANGE.fullmatch(item)) and int(span[1]) <= int(span[2]):
                yield from map(str, range(int(span[1]), int(span[2]) + 1))
            elif MARK.search(item) or _SEVERAL_WORDS.search(item[:200]):
                unknown = Unknown(node.place, "the items of a loop")
                is_several = self.answers.decide(Question(node.place, unknown))
                yield from [self.unknowns.mark(unknown)] * (1 + is_several)
            else:
                yield item

    def _while(self, node: syntax.While) -> None:
        """A loop of unknown length gets two rounds, which shows what changes between them."""
        open_rounds = 0
        with self._until("break"):
            while open_rounds < 2:
                before = len(self.answers.asked)
                if not self._holds(node.test):
                    return
                is_open = len(self.answers.asked) > before
                with self._until("continue"):
                    self.run(node.body)
                self.run(node.step)
                asked = len(self.answers.asked) > before
                open_rounds += is_open or (asked and _is_endless(node.test))

    @contextlib.contextmanager
    def _until(self, kind: str) -> Iterator[None]:
        try:
            yield
        except Jump as jump:
            if jump.levels > 1 and kind == "break":  # It leaves this loop for an outer one.
                jump.levels -= 1
                raise
            if jump.kind != kind or jump.levels > 1:
                raise


def _is_endless(test: Node) -> bool:
    match test:
        case syntax.Block([syntax.Command(words=[("true",) | (":",)])]):
            return True
    return False
