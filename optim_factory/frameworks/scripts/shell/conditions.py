"""The tests of `[ ... ]`, `[[ ... ]]` and `(( ... ))`."""

from __future__ import annotations

import functools
import glob
import itertools
import operator
import re
from collections.abc import Callable

from optim_factory.frameworks.scripts.shell.expansion import Shell, is_special
from optim_factory.frameworks.scripts.shell.syntax import Word
from optim_factory.frameworks.scripts.shell.unknowns import MARK, Question, Status, Unknown

_NUMERIC = {f"-{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_EQUALITY = ("=", "==", "!=")
_BINARY = {"=~", "<", ">", "-nt", "-ot", "-ef", *_EQUALITY, *_NUMERIC}
# Regexes that Python reads differently from bash, or that could take very long to match.
_HARD_REGEX = re.compile(r"\\\w|\{|[(*+?][*+?]|\)[*+]|\[[^]]*([\[\\]|--|&&|\|\||~~)")
_OPERATORS = {"!", "(", ")", *_BINARY}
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
        return Question(f"{self._place} {self._unknowns.key(expression)}", unknown, presumed)

    def double_brackets(self, words: list[Word]) -> bool:
        texts = [self._shell.text(word) for word in words[:2]]
        if len(words) == 3 and texts[1] in ("=~", *_EQUALITY):
            escape = re.escape if texts[1] == "=~" else glob.escape
            return self._holds([*texts, self._shell.pattern(words[2], self._place, escape)])
        return self._holds([*texts, *map(self._shell.text, words[2:])])

    def single_brackets(self, words: list[str]) -> bool:
        """`[ words ]` has no patterns and no octal numbers, and is false where it is malformed."""
        if ("(" in words[:-1] and len(words) > 3) or "=~" in words or not self._is_counted(words):
            return self._open("a test that is not read")
        for index, sign in enumerate(words[1:-1], start=1):
            if sign in _EQUALITY:
                words[index + 1] = glob.escape(words[index + 1])
            for side in (index - 1, index + 1) if sign in _NUMERIC else ():
                if re.fullmatch(r"\s*[-+]?[0-9]{1,18}\s*", words[side]):
                    words[side] = str(int(words[side]))
                elif re.search(r"\d{19}", words[side]) or words[side] in ("!", "-a", "-o"):
                    return self._open("a test that is not read")
                elif not MARK.search(words[side]):
                    return False
        if len(words) == 2 and _BINARY & set(words):
            return words[0] == "-n"  # An empty variable has left the comparison without a side.
        if len(words) < 4:
            return self._holds(words)
        alternatives = [_split(some, "-a") for some in _split(words, "-o")]
        if not all(_is_well_formed(test) for tests in alternatives for test in tests):
            return self._open("a test that is not read")
        return any(all(map(self._holds, tests)) for tests in alternatives)

    def _is_counted(self, words: list[str]) -> bool:
        """Whether the test reads the same if an unknown word is no word at all."""
        if any(self._unknowns.without_pattern_marks(word) != word for word in words):
            return False
        if not (vanishing := [word for word in words if self._unknowns.is_uncounted(word)]):
            return True
        if words[:-1] in ([], ["!"], ["-z"], ["!", "-z"]):
            return bool(MARK.fullmatch(vanishing[0])) or not MARK.sub("", vanishing[0])
        if len(words) == 2 and re.fullmatch("-[a-mo-z]", words[0]):  # A test of a file.
            return True
        return len(words) == 3 and words[1] in _BINARY and ("" not in words or "!=" in words)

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
                variable = self._shell.variable(name)
                is_plain = name.isidentifier() and not (is_special(name) or variable.unknown)
                if is_plain and not MARK.search(variable.items.get("0", "")):
                    return "0" in variable.items
            case [sign, text] if re.fullmatch("-.", sign):
                return self._open("a file", f"{sign} {text} {self._uses(text)}")
        return self._open("a test that is not read")

    def _uses(self, file: str) -> int:
        """How many commands have named a file so far. Each may have made or removed it."""
        trace = self._shell.trace
        trace.guard.spend((len(trace.calls) + len(trace.writes)) // 5)
        named = [*(call.words for call in trace.calls), *([write.name] for write in trace.writes)]
        return min(sum(file in words for words in named), 3)

    def _compare(self, left: str, sign: str, right: str) -> bool:
        if sign in _EQUALITY:
            return self._equal(left, right) != (sign == "!=")
        if sign in _NUMERIC:
            left, right = (s if MARK.fullmatch(s) else self._calculate(s) for s in (left, right))
            return self._ask(lambda a, b: _NUMERIC[sign](int(a), int(b)), left, sign, right)
        if sign == "=~":
            self._shell.update(
                "BASH_REMATCH", unknown=self._shell.unknown(self._place, "a match of =~")
            )
            if (is_found := self._search(right, left)) is not None:
                return is_found
        return self._open(f"text with {sign}", f"{left}{sign}{right}")

    def _equal(self, text: str, pattern: str) -> bool:
        if not MARK.search(text + pattern) or pattern == "*":
            return self._shell.matches(text, pattern)
        if not pattern or (
            not text and MARK.fullmatch(pattern) and not self._unknowns.presumed(pattern)
        ):
            return self._is_empty(text + pattern)
        if pattern.isalnum() and text[:-1] == pattern:
            return self._is_empty(text[-1])  # The old `[ x$A = x ]`.
        return self._ask(self._shell.matches, text, "==", pattern)

    def _search(self, regex: str, text: str) -> bool | None:
        """Whether the regex matches, or None where that is unknown."""
        if (
            len(regex) > 100
            or "\n" in text
            or MARK.search(regex + text)
            or _HARD_REGEX.search(regex)
        ):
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
        return self._decide(Question(f"-z {self._unknowns.key(text)}", unknown, presumed))

    def _ask(self, test: Callable[[str, str], bool], left: str, sign: str, right: str) -> bool:
        if not (unknown := self._unknowns.first(left + right)):
            return test(left, right)
        sides = [self._unknowns.presumed(side) or "0" for side in (left, right)]
        counts_arguments = unknown.variable == "#" and not any(map(MARK.search, sides))
        presumed = test(*sides) if counts_arguments else None
        key = self._unknowns.key(f"{left} {sign} {right}")
        return self._decide(Question(key, unknown._replace(place=self._place), presumed))

    def _open(self, cause: str, key: str = "") -> bool:
        unknown = Unknown(self._place, cause)
        if not key:
            return self._decide(self._shell.trace.question(unknown))
        return self._decide(Question(self._unknowns.key(key), unknown))


def _is_well_formed(test: list[str]) -> bool:
    match test[test[:1] == ["!"] :]:
        case [left, sign, right]:
            return sign in _BINARY and not {left, right} & _OPERATORS
        case [sign, text]:
            return bool(re.fullmatch("-[a-zA-Z]", sign)) and text not in _OPERATORS
    return False


def _split(words: list[str], separator: str) -> list[list[str]]:
    cuts = [-1, *(index for index, word in enumerate(words) if word == separator), len(words)]
    return [words[start + 1 : end] for start, end in itertools.pairwise(cuts)]
