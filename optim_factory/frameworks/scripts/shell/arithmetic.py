"""The integer arithmetic of `$((...))`."""

from __future__ import annotations

import contextlib
import operator
import re
from collections.abc import Callable

from optim_factory.config.tree import MAX_DEPTH
from optim_factory.frameworks.scripts.shell.unknowns import MARK

_VARIABLE = r"\b[A-Za-z_]\w*(?:\[[^][=@]{1,40}\])?"
_TOKEN = re.compile(rf"{_VARIABLE}|[\w#]+|\*\*|&&|\|\||<<|>>|[-+*/%<>=!]=|\S")


def _divide(left: int, right: int) -> int:
    """Towards zero, as in C."""
    return abs(left) // abs(right) * (1 if (left < 0) == (right < 0) else -1)


# From the loosest to the tightest. Python's `ast` cannot serve, since it ranks them differently.
_LEVELS: list[dict[str, Callable[[int, int], int]]] = [
    {",": lambda _, right: right},
    {},  # An assignment, which is read together with its variable.
    {"?": lambda _, chosen: chosen},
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
    {"**": lambda left, right: pow(left, right, 2**64)},
]
_RANKS = {sign: rank for rank, level in enumerate(_LEVELS) for sign in level}


def assigned_variables(text: str) -> list[str]:
    """The variables that an expression may change."""
    text, sign = _without_increments(text), r"\s*(?:[-+*/%&|^]|<<|>>)?=(?!=)"
    arrays = re.findall(r"\b[A-Za-z_]\w*\[", text) if re.search(rf"\]{sign}", text) else []
    return [*re.findall(rf"\b([A-Za-z_]\w*){sign}", text), *(f"{array}0]" for array in arrays)]


def evaluate(
    text: str, read: Callable[[str], str], write: Callable[[str, str], None], depth: int = 0
) -> int:
    """Raises `ArithmeticError` where bash would fail, or with the text that holds an unknown."""
    if MARK.search(text):
        raise ArithmeticError(text)
    tokens = ["", *reversed(_TOKEN.findall(_without_increments(text)) or ["0"])]

    def expect(token: str) -> None:
        if tokens.pop() != token:
            raise ArithmeticError

    def expression(lowest: int, depth: int, is_live: bool) -> int:
        """A side that `&&`, `||` or `?` skips is not live: its variables count as 0."""
        value = _wrapped(operand(depth + 1, is_live, may_assign=lowest < _RANKS["?"]))
        while (rank := _RANKS.get(tokens[-1], -1)) >= lowest:
            if (sign := tokens.pop()) == "?":
                first = expression(0, depth + 1, is_live and value != 0)
                expect(":")
                second = expression(rank, depth + 1, is_live and value == 0)
                right = first if value else second
            else:
                is_needed = is_live and sign != ("||" if value else "&&")
                right = expression(rank + (sign != "**"), depth + 1, is_needed)
            value = _apply(sign, value, right, is_live)
        return value

    def operand(depth: int, is_live: bool, may_assign: bool = False) -> int:
        if not (token := tokens.pop()) or depth > MAX_DEPTH:
            raise ArithmeticError
        if token in ("+", "-", "!", "~"):
            value = operand(depth + 1, is_live)
            return {"+": value, "-": -value, "!": int(not value), "~": ~value}[token]
        if token == "(":
            value = expression(0, depth, is_live)
            expect(")")
            return value
        if not re.fullmatch(_VARIABLE, token):
            return _number(token)
        signs = ("=", "+=", "-=", "*=", "/=", "%=") if may_assign else ()
        sign = tokens.pop() if tokens[-1] in signs else ""
        value = evaluate(read(token), read, write, depth) if is_live and sign != "=" else 0
        if sign:
            right = expression(_RANKS["?"] - 1, depth, is_live)
            value = right if sign == "=" else _apply(sign[0], value, right, is_live)
            if is_live:
                write(token, str(value))
        return value

    value = expression(0, depth, is_live=True)
    expect("")
    return value


def _without_increments(text: str) -> str:
    """Spells `i++` as `((i+=1)-(+1))`, and `++i` as `(i+=1)`."""
    text = re.sub(rf"({_VARIABLE})\s*([-+])\2", r"((\1\2=1)-(\g<2>1))", text)
    return re.sub(rf"([-+])\1\s*({_VARIABLE})", r"(\2\1=1)", text)


def _apply(sign: str, left: int, right: int, is_live: bool) -> int:
    if sign == "**" and right < 0:  # Bash fails on this even where it is not live.
        raise ArithmeticError
    if sign in ("/", "%") and not (right or is_live):
        right = 1
    return _wrapped(_LEVELS[_RANKS[sign]][sign](left, right))


def _number(token: str) -> int:
    base, _, digits = token.rpartition("#")
    implied = 16 if token[:2].lower() == "0x" else 8 if token[0] == "0" else 10
    if re.fullmatch(r"0[xX][0-9a-fA-F]{1,64}|([1-9]\d?#)?(?!0[a-zA-Z])[0-9a-zA-Z]{1,64}", token):
        with contextlib.suppress(ValueError):
            return int(digits, int(base or implied))
    raise ArithmeticError


def _wrapped(value: int) -> int:
    return (value + 2**63) % 2**64 - 2**63
