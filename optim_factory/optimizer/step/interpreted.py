"""Translates a recorded rule into instructions for the interpreter of the CPU's native kernels.

The interpreter needs no compiler, and steps tensors of any sizes and formats in one pass over
memory. It knows float32 arithmetic, comparisons, and sums over a whole parameter.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from itertools import compress, count
from typing import Any

import torch

from optim_factory.optimizer.step.formulas import Formulas, access_of, shard_refs
from optim_factory.optimizer.step.tape import Call, Recording, Ref, name_of
from optim_kernels.backends.packing import MAX_REGISTERS, Access, Instruction, assemble
from optim_kernels.backends.packing import Opcode as Op

Expression = Any
"""A `Ref`, a number, or a tuple of an opcode and the expressions of its operands."""


def _clamp(x: Ref, min: Expression = None, max: Expression = None) -> Expression:
    raised = x if min is None else (Op.MAXIMUM, x, min)
    return raised if max is None else (Op.MINIMUM, raised, max)


def _power(x: Ref, exponent: Expression) -> Expression:
    root, square = (Op.SQRT, x), (Op.MULTIPLY, x, x)
    powers = {0.5: root, 2: square, 3: (Op.MULTIPLY, square, x), -1: (Op.DIVIDE, 1, x)}
    return (powers | {-0.5: (Op.DIVIDE, 1, root), -2: (Op.DIVIDE, 1, square)})[exponent]


_CONDITIONS: dict[str, Callable[..., Expression]] = {
    "lt": lambda x, other: (Op.LESS, x, other),
    "gt": lambda x, other: (Op.LESS, other, x),
    "le": lambda x, other: (Op.LESS_EQUAL, x, other),
    "ge": lambda x, other: (Op.LESS_EQUAL, other, x),
    "eq": lambda x, other: (Op.EQUAL, x, other),
    "ne": lambda x, other: (Op.EQUAL, (Op.EQUAL, x, other), 0),
    "and": lambda x, other: (Op.MINIMUM, x, other),
    "or": lambda x, other: (Op.MAXIMUM, x, other),
    "invert": lambda x: (Op.EQUAL, x, 0),
}
"""The operators whose result may be a bool. A register holds it as 0 or 1."""

_OPERATORS: dict[str, Callable[..., Expression]] = _CONDITIONS | {
    "add": lambda x, other, *, alpha=1: (Op.MULTIPLY_ADD, other, alpha, x),
    "sub": lambda x, other, *, alpha=1: (Op.MULTIPLY_ADD, other, (Op.MULTIPLY, alpha, -1), x),
    "rsub": lambda x, other: (Op.MULTIPLY_ADD, x, -1, other),
    "neg": lambda x: (Op.MULTIPLY, x, -1),
    "mul": lambda x, other: (Op.MULTIPLY, x, other),
    "div": lambda x, other: (Op.DIVIDE, x, other),
    "rdiv": lambda x, other: (Op.MULTIPLY, (Op.DIVIDE, 1, x), other),
    "addcmul": lambda x, a, b, *, value=1: (Op.MULTIPLY_ADD, (Op.MULTIPLY, value, a), b, x),
    "addcdiv": lambda x, a, b, *, value=1: (Op.ADD, x, (Op.DIVIDE, (Op.MULTIPLY, value, a), b)),
    "lerp": lambda x, end, weight: (Op.LERP, x, end, weight),
    "pow": _power,
    "square": lambda x: _power(x, 2),
    "sqrt": lambda x: _power(x, 0.5),
    "rsqrt": lambda x: _power(x, -0.5),
    "reciprocal": lambda x: _power(x, -1),
    "abs": lambda x: (Op.ABS, x),
    "sign": lambda x: (Op.SIGN, x),
    "clamp": _clamp,
    "clip": _clamp,
    **dict.fromkeys(("clamp_min", "maximum", "max"), lambda x, min: _clamp(x, min=min)),
    **dict.fromkeys(("clamp_max", "minimum", "min"), lambda x, max: _clamp(x, max=max)),
    "where": lambda condition, x, other: (Op.WHERE, condition, x, other),
    "masked_fill": lambda x, mask, value: (Op.WHERE, mask, value, x),
    **dict.fromkeys(("copy", "fill", "full_like"), lambda x, value: (Op.SECOND, x, value)),
    **dict.fromkeys(("zero", "zeros_like"), lambda x: (Op.SECOND, x, 0)),
    "ones_like": lambda x: (Op.SECOND, x, 1),
    **dict.fromkeys(("clone", "float", "to", "type_as"), lambda x, *_, **__: (Op.SECOND, x, x)),
}
"""Each rounds as torch's CPU operator does, and takes the common forms of its arguments."""

_TEMPORARIES = 8
"""The first registers hold the constants and intermediate results of one call."""


@functools.lru_cache(64)  # A group comes in many parts where each tensor is clipped by itself.
def translate(formulas: Formulas, moments: int, is_quantized: bool) -> list[bytes] | None:
    """The instructions of each pass over memory, or None if the interpreter lacks an operator."""
    passes: list[list[Instruction]] = []
    sums: dict[Ref, int] = {}
    if formulas.along_axes:
        return None
    for recording in formulas.stages:
        try:
            stage = _Stage(
                recording, access_of(recording, moments, is_quantized), sums, 2 * len(passes)
            )
        except (KeyError, TypeError):  # An operator, or a form of its arguments, is not listed.
            return None
        if any(each.out >= MAX_REGISTERS for each in stage.code):
            return None
        sums = sums | stage.sums
        # A pass yields two sums. For more, it is repeated, and only the last repetition stores.
        for _ in range(0, len(stage.sums) or 1, 2):
            kept = (i for i in stage.code if i.opcode != Op.ADD_UP or i.a // 2 == len(passes))
            passes.append(list(kept))
        # The gradient is always copied, since `READ` also clips it.
        passes[-1] = [
            i._replace(opcode=Op.BORROW) if i.opcode == Op.READ and i.a else i for i in passes[-1]
        ]
        passes[-1] += stage.stores
    return list(map(assemble, passes))


class _Stage:
    """The instructions for one recording. `known` numbers the earlier sums, and its own follow."""

    def __init__(
        self, recording: Recording, access: Access, known: dict[Ref, int], first_sum: int
    ) -> None:
        self._constants, self._known, self._first_sum = recording.constants, known, first_sum
        self._streams = shard_refs(len(access.reads) - 2)
        self._registers: dict[Ref, int] = {}
        self._unused = count(_TEMPORARIES)
        self._freed: list[int] = []
        """The registers of results that are no longer needed. They are still in the cache."""
        self.sums: dict[Ref, int] = {}
        self.code: list[Instruction] = []
        calls = recording.program.calls
        last_uses = {ref: call for call in calls for ref in _results_in(call)}
        for call in calls:
            self._temporaries = count()
            self._translate(call)
            self._freed += [self._registers[r] for r in _results_in(call) if last_uses[r] is call]
        self.stores = [
            Instruction(Op.WRITE, self._value(ref), stream)
            for stream, ref in compress(enumerate(self._streams), access.writes)
        ]

    def _translate(self, call: Call) -> None:
        if call.function is None:
            name, terms, _ = call.args
            number = self.sums.setdefault(Ref("sum", name), self._first_sum + len(self.sums))
            self.code.append(Instruction(Op.ADD_UP, self._value(terms), number))
            return
        name, args, kwargs = name_of(call.function), call.args, dict(call.kwargs)
        if call.function is torch.Tensor.where:
            args = (*args[1:2], args[0], *args[2:])
        out = kwargs.pop("out", None)
        assert call.dtype
        operators = {torch.float32: _OPERATORS, torch.bool: _CONDITIONS}[call.dtype]
        expression = operators[name](*args, **kwargs)
        self._value((Op.SECOND, out, expression) if out else expression, call.result)

    def _value(self, expression: Expression, result: Ref | None = None) -> int:
        """Emits what computes the expression, and returns the register that then holds it."""
        if type(expression) is tuple:
            opcode, *operands = expression
            a, b, c, *_ = [self._value(each) for each in operands] * 3
            out = self._register(result) if result else next(self._temporaries)
            self.code.append(Instruction(opcode, out, a, b, c))
        elif not isinstance(expression, Ref) or expression in self._constants:
            out, value = next(self._temporaries), self._constants.get(expression, expression)
            self.code.append(Instruction(Op.CONSTANT, out, constant=float(value)))
        elif expression in self._registers:
            out = self._registers[expression]
        elif expression in self._streams:
            out = self._register(expression)
            self.code.append(Instruction(Op.READ, out, self._streams.index(expression)))
        else:
            out = self._register(expression)
            self.code.append(Instruction(Op.READ_SUM, out, self._known[expression]))
        return out

    def _register(self, ref: Ref) -> int:
        if ref not in self._registers:
            is_reused = ref.kind == "result" and self._freed
            self._registers[ref] = self._freed.pop() if is_reused else next(self._unused)
        return self._registers[ref]


def _results_in(call: Call) -> set[Ref]:
    values = call.result, *call.args, *dict(call.kwargs).values()
    return {each for each in values if isinstance(each, Ref) and each.kind == "result"}
