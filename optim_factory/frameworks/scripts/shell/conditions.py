"""The tests of `[ ... ]` and `[[ ... ]]`."""

from __future__ import annotations

import glob
import operator
import re
from collections.abc import Callable
from typing import NamedTuple

from optim_factory.frameworks.scripts.shell.expansion import Expander, without_classes
from optim_factory.frameworks.scripts.shell.unknowns import MARK, Answers, Question, Status, Unknown

_NUMERIC: dict[str, Callable[[int, int], bool]] = {
    f"-{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")
}
_BINARY = {"=", "==", "!=", "=~", "<", ">", "-nt", "-ot", "-ef", *_NUMERIC}
# Regexes that Python reads differently from bash, or that could take very long to match.
_HARD_REGEX = re.compile(r"\\\w|\{|[(*+?][*+?]|\)[*+]|\[[^]]*([\[\\]|--|&&|\|\||~~)")
_MAX_REGEX_STEPS = 10**6


class Operand(NamedTuple):
    text: str
    pattern: str
    """The text as a glob, on the right of `==`, or as a regex, on the right of `=~`."""


class Condition:
    """Evaluates one test. A test of a file is unknown, since training runs on another machine."""

    def __init__(self, shell: Expander, answers: Answers, place: str) -> None:
        self._shell, self._answers, self._place = shell, answers, place
        self._rest: list[Operand] = []

    def holds_in_single_brackets(self, words: list[str]) -> bool:
        """`[ words ]`, which has no patterns, and is false if a numeric operand is no number."""
        for left, sign, right in zip(words, words[1:], words[2:], strict=False):
            is_faulty = sign in _NUMERIC and not (_is_number(left) and _is_number(right))
            if is_faulty and not {"-a", "-o"} & set(words):
                return False
        if len(words) == 2 and (words[0] in _BINARY or words[1] in _BINARY):
            return words[0] == "-n"  # An empty variable has left the comparison without a side.
        return self.holds([Operand(word, glob.escape(word)) for word in words])

    def holds(self, operands: list[Operand]) -> bool:
        self._rest = operands[::-1]
        result = self._any(is_needed=True)
        return self._answers.decide(self._open("a test that is not read")) if self._rest else result

    def equal(self, text: str, pattern: str) -> bool:
        if not MARK.search(text + pattern) or pattern == "*":
            return self._shell.matches(text, pattern)
        if "" in (text, pattern):
            return self._is_empty(text + pattern)
        if pattern.isalnum() and text[:-1] == pattern:
            return self._is_empty(text[-1])  # The old `[ x$A = x ]`.
        return self._ask(lambda a, b: self._shell.matches(a, b), text, "==", pattern)

    def _take(self, *options: str) -> bool:
        is_next = bool(self._rest) and self._rest[-1].text in options
        if is_next:
            self._rest.pop()
        return is_next

    def _any(self, is_needed: bool) -> bool:
        result = self._all(is_needed)
        while self._take("-o", "||"):
            result |= self._all(is_needed and not result)
        return result

    def _all(self, is_needed: bool) -> bool:
        result = self._one(is_needed)
        while self._take("-a", "&&"):
            result &= self._one(is_needed and result)
        return result

    def _one(self, is_needed: bool) -> bool:
        """One operand. After a short circuit it is only parsed, so that it opens no branch."""
        words = [operand.text for operand in self._rest[:-4:-1]]
        if len(words) == 3 and words[1] in _BINARY:
            left, sign, right = (self._rest.pop() for _ in words)
            return is_needed and self._compare(left.text, sign.text, right)
        with self._shell.nested():
            if len(words) > 1 and self._take("!"):
                return not self._one(is_needed)
            if len(words) > 1 and self._take("("):
                result = self._any(is_needed)
                self._take(")")
                return result
        if len(words) > 1 and len(words[0]) == 2 and words[0][0] == "-":
            del self._rest[-2:]
            return is_needed and self._unary(words[0], words[1])
        return bool(words) and self._take(words[0]) and is_needed and not self._is_empty(words[0])

    def _unary(self, sign: str, text: str) -> bool:
        if sign in ("-z", "-n"):
            return self._is_empty(text) == (sign == "-z")
        if sign == "-v":
            return bool(self._shell.items(text))
        return self._answers.decide(self._open("a file", f"{sign} {text}"))

    def _compare(self, left: str, sign: str, right: Operand) -> bool:
        if sign in ("=", "==", "!="):
            return self.equal(left, right.pattern) != (sign == "!=")
        if sign in _NUMERIC:
            sides = [self._number(side) for side in (left, right.text)]
            return self._ask(lambda a, b: _NUMERIC[sign](int(a), int(b)), sides[0], sign, sides[1])
        if sign == "=~":
            self._shell.set_variable(
                "BASH_REMATCH", self._shell.unknown(self._place, "a match of =~")
            )
            if (is_found := self._search(without_classes(right.pattern), left)) is not None:
                return is_found
        return self._answers.decide(self._open(f"text with {sign}", f"{left}{sign}{right.text}"))

    def _search(self, regex: str, text: str) -> bool | None:
        """Whether the regex matches, or None where that is unknown."""
        if len(regex) > 100 or MARK.search(regex + text) or _HARD_REGEX.search(regex):
            return None
        repeats, choices = (len(re.findall(signs, regex)) for signs in ("[*+]", "[?|]"))
        if (steps := (len(text) + 1) ** (repeats + 1) * 2**choices) > _MAX_REGEX_STEPS:
            return None
        self._shell.guard.count(10 + steps // 2000, 0)
        try:
            return bool(re.search(regex, text))
        except re.error:
            return None

    def _number(self, text: str) -> str:
        if MARK.fullmatch(text):
            return text
        return self._shell.calculate(f"10#{text}" if text.isdecimal() else text, self._place)

    def _is_empty(self, text: str) -> bool:
        unknowns = self._shell.unknowns
        if not (unknown := unknowns.first(text)) or MARK.sub("", text):
            return not text
        presumed = None if unknowns.presumed(text) else True
        return self._answers.decide(Question(f"-z {unknowns.named(text)}", unknown, presumed))

    def _ask(self, test: Callable[[str, str], bool], left: str, sign: str, right: str) -> bool:
        unknowns = self._shell.unknowns
        if not (unknown := unknowns.first(left + right)):
            return test(left, right)
        presumed = None
        if unknown.variable == "#" and not MARK.search(unknowns.presumed(left + right)):
            presumed = test(unknowns.presumed(left) or "0", unknowns.presumed(right) or "0")
        key = unknowns.named(f"{left} {sign} {right}")
        return self._answers.decide(Question(key, unknown._replace(place=self._place), presumed))

    def _open(self, cause: str, key: str = "") -> Status:
        return Question(self._shell.unknowns.named(key or self._place), Unknown(self._place, cause))


def _is_number(text: str) -> bool:
    return bool(MARK.search(text) or re.fullmatch(r"\s*[-+]?[0-9]+\s*", text))
