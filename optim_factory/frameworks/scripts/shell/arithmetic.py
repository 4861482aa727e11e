"""The integer arithmetic of `$((...))`."""

from __future__ import annotations

import operator
import re
from collections.abc import Callable

from optim_factory.config.tree import MAX_DEPTH, SizeGuard

_NAME = re.compile(r"[A-Za-z_]\w*(\[\w+\])?")
_TOKEN = re.compile(rf"{_NAME.pattern}|[\w#]+|\*\*|\+\+|--|&&|\|\||<<|>>|[-+*/%<>=!]=|\S")


def _divide(left: int, right: int) -> int:
    """Towards zero, as in C."""
    return abs(left) // abs(right) * (1 if (left < 0) == (right < 0) else -1)


def _power(left: int, right: int) -> int:
    if right < 0:
        raise ArithmeticError
    return pow(left, right, 2**64)


_LEVELS: list[dict[str, Callable[[int, int], int]]] = [
    {"||": lambda left, right: bool(left or right)},
    {"&&": lambda left, right: bool(left and right)},
    {"|": operator.or_},
    {"^": operator.xor},
    {"&": operator.and_},
    {"==": operator.eq, "!=": operator.ne},
    {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge},
    {"<<": lambda left, right: left << right % 64, ">>": lambda left, right: left >> right % 64},
    {"+": operator.add, "-": operator.sub},
    {"*": operator.mul, "/": _divide, "%": lambda left, right: left - _divide(left, right) * right},
    {"**": _power},
]
_BINARY = {sign: (rank, do) for rank, level in enumerate(_LEVELS) for sign, do in level.items()}
_UNARY: dict[str, Callable[[int], int]] = {
    "-": operator.neg,
    "+": operator.pos,
    "--": operator.pos,
    "++": operator.pos,
    "!": operator.not_,
    "~": operator.invert,
}
_ASSIGNING = ("=", "+=", "-=", "*=", "/=", "%=")


def assigned_names(text: str) -> list[str]:
    """The variables that an expression may change."""
    pattern = r"\b([A-Za-z_]\w*)\s*(?:\+\+|--|(?:[-+*/%&|^]|<<|>>)?=(?!=))|(?:\+\+|--)\s*(\w+)"
    return [before or after for before, after in re.findall(pattern, text)]


class Calculator:
    """Raises `ArithmeticError` where bash would fail, and lets the errors of `read` through."""

    def __init__(
        self, read: Callable[[str], str], write: Callable[[str, str], None], guard: SizeGuard
    ) -> None:
        self._read, self._write, self._guard = read, write, guard
        self._tokens: list[str] = []
        self._depth = 0
        self._is_skipping = False

    def evaluate(self, text: str) -> int:
        self._guard.count(1 + len(text) // 2, 0)
        outer, self._tokens = self._tokens, [token[0] for token in _TOKEN.finditer(text)][::-1]
        value = self._sequence() if self._tokens else 0
        if self._tokens:
            raise ArithmeticError
        self._tokens = outer
        return value

    def _take(self, *options: str) -> str:
        return self._tokens.pop() if self._tokens and self._tokens[-1] in options else ""

    def _sequence(self) -> int:
        value = self._choice()
        while self._take(","):
            value = self._choice()
        return value

    def _choice(self) -> int:
        value = self._binary(0)
        if not self._take("?"):
            return value
        first = self._inner(self._sequence, skip=not value)
        if not self._take(":"):
            raise ArithmeticError
        second = self._inner(self._choice, skip=bool(value))
        return first if value else second

    def _inner(self, parse: Callable[[], int], *, skip: bool = False) -> int:
        """One level down. A side that is skipped is parsed, but reads and changes nothing."""
        if self._depth >= MAX_DEPTH:
            raise ArithmeticError
        was_skipping, self._is_skipping = self._is_skipping, self._is_skipping or skip
        self._depth += 1
        value = parse()
        self._depth -= 1
        self._is_skipping = was_skipping
        return value

    def _binary(self, lowest: int) -> int:
        value = self._operand()
        while self._tokens:
            if self._tokens[-1] in ("++", "--"):  # As in `1--2`.
                self._tokens += list(self._tokens.pop())
            if _BINARY.get(self._tokens[-1], (-1,))[0] < lowest:
                break
            value = self._apply(value, self._tokens.pop())
        return value

    def _apply(self, left: int, sign: str) -> int:
        rank, do = _BINARY[sign]
        is_settled = sign == ("||" if left else "&&")
        right = self._inner(lambda: self._binary(rank + (sign != "**")), skip=is_settled)
        return 0 if self._is_skipping else _wrapped(do(left, right))

    def _operand(self) -> int:
        if not self._tokens:
            raise ArithmeticError
        token = self._tokens.pop()
        if token in ("++", "--") and self._tokens and _NAME.fullmatch(self._tokens[-1]):
            name = self._tokens.pop()
            return self._store(name, self._load(name) + int(f"{token[0]}1"))
        if token in _UNARY:
            return _wrapped(_UNARY[token](self._inner(self._operand)))
        if token == "(":
            value = self._inner(self._sequence)
            if not self._take(")"):
                raise ArithmeticError
            return value
        return self._variable(token) if _NAME.fullmatch(token) else _number(token)

    def _variable(self, name: str) -> int:
        if sign := self._take(*_ASSIGNING):
            value = self._inner(self._choice)
            if sign != "=" and not self._is_skipping:
                value = _BINARY[sign[0]][1](self._load(name), value)
            return self._store(name, value)
        value = self._load(name)
        if sign := self._take("++", "--"):
            self._store(name, value + int(f"{sign[0]}1"))
        return value

    def _load(self, name: str) -> int:
        return 0 if self._is_skipping else self._inner(lambda: self.evaluate(self._read(name)))

    def _store(self, name: str, value: int) -> int:
        if not self._is_skipping:
            self._write(name, str(_wrapped(value)))
        return _wrapped(value)


def _number(token: str) -> int:
    if not re.fullmatch(r"(\d\d?#)?[0-9a-zA-Z]{1,64}", token):
        raise ArithmeticError
    base, _, digits = token.rpartition("#")
    implied = 16 if digits[:2].lower() == "0x" else 8 if digits[0] == "0" else 10
    try:
        return _wrapped(int(digits, int(base) if base else implied))
    except ValueError:
        raise ArithmeticError from None


def _wrapped(value: int) -> int:
    return (value + 2**63) % 2**64 - 2**63
