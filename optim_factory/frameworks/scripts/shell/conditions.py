"""The tests of `[ ... ]`, `[[ ... ]]` and `(( ... ))`."""

from __future__ import annotations

import functools
import glob
import itertools
import operator
import re
from collections.abc import Callable

from optim_factory.frameworks.scripts.shell.expansion import Shell
from optim_factory.frameworks.scripts.shell.syntax import Word
from optim_factory.frameworks.scripts.shell.unknowns import MARK, Question, Status, Unknown

_NUMERIC = {f"-{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_EQUALITY = ("=", "==", "!=")
_BINARY = {"=~", "<", ">", "-nt", "-ot", "-ef", *_EQUALITY, *_NUMERIC}
# Regexes that Python reads differently from bash, or that could take very long to match.
_HARD_REGEX = re.compile(r"\\\w|\{|[(*+?][*+?]|\)[*+]|\[[^]]*([\[\\]|--|&&|\|\||~~)")
_MAX_REGEX_STEPS = 10**6


class Condition:
    """Evaluates a test. A test of a file is unknown, since training runs on another machine."""

    def __init__(self, shell: Shell, place: str) -> None:
        self._shell, self._place = shell, place
        self._unknowns, self._decide = shell.trace.unknowns, shell.trace.decide
        self._calculate = functools.partial(shell.calculate, place=place)

    def arithmetic(self, expression: str) -> Status:
        value = self._calculate(expression)
        if not (unknown := self._unknowns.first(value)):
            return value != "0"
        presumed = None
        if unknown.variable == "#":
            presumed = self._calculate(self._unknowns.presumed(expression)) != "0"
        return Question(f"{self._place} {self._unknowns.named(expression)}", unknown, presumed)

    def double_brackets(self, words: list[Word]) -> bool:
        texts = [self._shell.text(word) for word in words[:2]]
        if len(words) == 3 and texts[1] in ("=~", *_EQUALITY):
            escape = re.escape if texts[1] == "=~" else glob.escape
            return self._holds([*texts, self._shell.pattern(words[2], escape)])
        return self._holds([*texts, *map(self._shell.text, words[2:])])

    def single_brackets(self, words: list[str]) -> bool:
        """`[ words ]` has no patterns and no octal numbers, and is false where it is malformed."""
        if "(" in words[:-1] and len(words) > 3:
            return self._open("a test that is not read")
        for index, sign in enumerate(words[1:-1], start=1):
            if sign in _EQUALITY:
                words[index + 1] = glob.escape(words[index + 1])
            for side in (index - 1, index + 1) if sign in _NUMERIC else ():
                if re.fullmatch(r"\s*[-+]?[0-9]{1,19}\s*", words[side]):
                    words[side] = str(int(words[side]))
                elif not MARK.search(words[side]):
                    return False
        if len(words) == 2 and _BINARY & set(words):
            return words[0] == "-n"  # An empty variable has left the comparison without a side.
        if len(words) < 4:
            return self._holds(words)
        alternatives = [_split(some, "-a") for some in _split(words, "-o")]
        if any(len(test) < 2 for tests in alternatives for test in tests):
            return self._open("a test that is not read")
        return any(all(map(self._holds, tests)) for tests in alternatives)

    def _holds(self, words: list[str]) -> bool:
        match words:
            case [left, sign, right] if sign in _BINARY:
                return self._compare(left, sign, right)
            case [] | [_]:
                return not self._is_empty("".join(words))
            case ["!", *rest]:
                with self._shell.trace.guard.nested():
                    return not self._holds(rest)
            case ["-z" | "-n" as sign, text]:
                return self._is_empty(text) == (sign == "-z")
            case ["-v", name]:
                return bool(self._shell.variable(name).items)
            case [sign, text] if re.fullmatch("-.", sign):
                return self._open("a file", f"{sign} {text}")
        return self._open("a test that is not read")

    def _compare(self, left: str, sign: str, right: str) -> bool:
        if sign in _EQUALITY:
            return self._equal(left, right) != (sign == "!=")
        if sign in _NUMERIC:
            left, right = (s if MARK.fullmatch(s) else self._calculate(s) for s in (left, right))
            return self._ask(lambda a, b: _NUMERIC[sign](int(a), int(b)), left, sign, right)
        if sign == "=~":
            self._shell.set("BASH_REMATCH", self._shell.unknown(self._place, "a match of =~"))
            if (is_found := self._search(right, left)) is not None:
                return is_found
        return self._open(f"text with {sign}", f"{left}{sign}{right}")

    def _equal(self, text: str, pattern: str) -> bool:
        if not MARK.search(text + pattern) or pattern == "*":
            return self._shell.matches(text, pattern)
        if "" in (text, pattern):
            return self._is_empty(text + pattern)
        if pattern.isalnum() and text[:-1] == pattern:
            return self._is_empty(text[-1])  # The old `[ x$A = x ]`.
        return self._ask(self._shell.matches, text, "==", pattern)

    def _search(self, regex: str, text: str) -> bool | None:
        """Whether the regex matches, or None where that is unknown."""
        if len(regex) > 100 or MARK.search(regex + text) or _HARD_REGEX.search(regex):
            return None
        repeats, choices = (len(re.findall(signs, regex)) for signs in ("[*+]", "[?|]"))
        if (steps := (len(text) + 1) ** (repeats + 1) * 2**choices) > _MAX_REGEX_STEPS:
            return None
        self._shell.trace.guard.spend(10 + steps // 2000)
        try:
            return bool(re.search(regex, text))
        except re.error:
            return None

    def _is_empty(self, text: str) -> bool:
        if not (unknown := self._unknowns.first(text)) or MARK.sub("", text):
            return not text
        presumed = None if self._unknowns.presumed(text) else True
        return self._decide(Question(f"-z {self._unknowns.named(text)}", unknown, presumed))

    def _ask(self, test: Callable[[str, str], bool], left: str, sign: str, right: str) -> bool:
        if not (unknown := self._unknowns.first(left + right)):
            return test(left, right)
        sides = [self._unknowns.presumed(side) or "0" for side in (left, right)]
        counts_arguments = unknown.variable == "#" and not any(map(MARK.search, sides))
        presumed = test(*sides) if counts_arguments else None
        key = self._unknowns.named(f"{left} {sign} {right}")
        return self._decide(Question(key, unknown._replace(place=self._place), presumed))

    def _open(self, cause: str, key: str = "") -> bool:
        key = self._unknowns.named(key or self._place)
        return self._decide(Question(key, Unknown(self._place, cause)))


def _split(words: list[str], separator: str) -> list[list[str]]:
    cuts = [-1, *(index for index, word in enumerate(words) if word == separator), len(words)]
    return [words[start + 1 : end] for start, end in itertools.pairwise(cuts)]
