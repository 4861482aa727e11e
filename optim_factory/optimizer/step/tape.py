"""Records the elementwise torch calls that a function makes, to replay them on other tensors.

The function runs as ordinary Python, so it may branch on numbers and call `math`. The numbers that
reach torch are kept apart from the calls. Two recordings that differ only in a learning rate, a
beta or a step count therefore have equal programs, and one compiled kernel serves both.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from optim_factory._compat import version

_SCALED = {"add": "alpha", "sub": "alpha", "subtract": "alpha", "addcmul": "value"}
_SCALED |= {"addcdiv": "value"}
"""For each of these operators, the argument that multiplies its second operand."""

_TAKE_NUMBERS = frozenset(
    """add sub subtract rsub mul multiply div divide rdiv truediv true_divide addcmul addcdiv lerp
    clamp clamp_min clamp_max clip pow rpow where masked_fill fill copysign fmod remainder xlogy
    eq ne lt le gt ge""".split()  # noqa: SIM905
)
"""The operators that accept a scalar tensor in the place of a number."""

_ELEMENTWISE = _TAKE_NUMBERS | frozenset(
    """abs absolute neg negative sign sgn signbit sqrt rsqrt square reciprocal exp exp2 expm1 log
    log2 log10 log1p sin cos tan asin acos atan atan2 arctan arctan2 sinh cosh tanh asinh atanh
    sigmoid erf erfc erfinv relu softplus hypot floor ceil round trunc frac heaviside maximum
    minimum fmax fmin logaddexp nan_to_num isnan isinf isfinite logical_and logical_or logical_xor
    logical_not bitwise_and bitwise_or bitwise_xor bitwise_not and or xor iand ior invert zero copy
    clone contiguous to type_as float double half bfloat16 bool int long zeros_like ones_like
    full_like empty_like""".split()  # noqa: SIM905
)

_NEED_NO_ELEMENTS = frozenset(
    """dtype device ndim dim is_cpu is_cuda is_floating_point is_complex is_sparse
    new_tensor new_full new_zeros new_ones untyped_storage""".split()  # noqa: SIM905
)

_RANDOM = frozenset(
    """rand randn randint randperm rand_like randn_like randint_like random uniform normal
    bernoulli binomial multinomial poisson exponential geometric cauchy log_normal dropout
    standard_gamma sample_dirichlet""".split()  # noqa: SIM905
)

_FROM_OUTSIDE = "it uses a tensor that does not come from `p`"

_CHEAP_POWERS = (2, 3, 0.5, -0.5, -1, -2)
"""These exponents stay in the program, where a compiler turns them into products and roots."""


class NotElementwise(Exception):
    """The function did something that a replay on other tensors would not reproduce."""


class Ref(NamedTuple):
    """A value in a program: an input, a "number", an outside "scalar" tensor, or a "result"."""

    kind: str
    key: int | str = 0


class Call(NamedTuple):
    function: Callable[..., Any] | None
    """None for a call of `Tape.emit`."""
    args: tuple[Any, ...]
    kwargs: tuple[tuple[str, Any], ...] = ()
    result: Ref = Ref("nothing")
    """A new value, or the one that the call changes in place."""
    dtype: torch.dtype | None = None


class Program(NamedTuple):
    calls: tuple[Call, ...]
    reads: tuple[Ref, ...]
    """The inputs that it uses."""
    writes: frozenset[Ref]
    """The inputs that it may change."""


class Recording(NamedTuple):
    program: Program
    constants: Mapping[Ref, Any]
    """The values of its numbers and of its outside scalars."""

    def of_kind(self, kind: str) -> list[Any]:
        return [value for ref, value in self.constants.items() if ref.kind == kind]


class Tape(TorchFunctionMode):
    """Records what is done to `inputs`, which are stand-ins whose values and sizes do not count.

    Besides them, the function may use `scalars` and the tensors that it makes by itself. Any other
    could hold a result that the tape has not seen, such as one of a TorchScript function.
    """

    def __init__(self, inputs: Mapping[Ref, Tensor], scalars: Iterable[object]) -> None:
        super().__init__()
        self.reads_ndim = False
        self._refs = {id(tensor): ref for ref, tensor in inputs.items()}
        self._inputs = inputs
        self._seen = {id(each): each for each in _tensors([*inputs.values(), *scalars])}
        """It keeps them alive, so that no id is used twice."""
        self._versions = {id(each): version(each) for each in inputs.values()}
        """What the recorded calls have raised each tensor's version counter to."""
        self._calls: list[Call] = []
        self._reads: dict[Ref, None] = {}
        self._writes: set[Ref] = set()
        self._constants: dict[Ref, Any] = {}
        self._refusal: NotElementwise | None = None

    def finish(self) -> Recording:
        if self._refusal:  # The function has caught it.
            raise self._refusal
        if any(version(self._seen[key]) != count for key, count in self._versions.items()):
            raise NotElementwise("it changes a tensor in code that is not Python")
        program = Program(tuple(self._calls), tuple(self._reads), frozenset(self._writes))
        return Recording(program, self._constants)

    def emit(self, *args: Any) -> None:
        """Has a replay call its own `emit` at this point."""
        self._calls.append(Call(None, tuple(self._operand(arg, False) for arg in args)))

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs, name = kwargs or {}, name_of(func)
        operands = [*args, *kwargs.values()]
        self.reads_ndim |= name in ("ndim", "dim")
        if name in _RANDOM:
            raise self._refuse(f"it draws random numbers, with `{name}`")
        if any(id(each) not in self._seen for each in _tensors(operands)):
            raise self._refuse(_FROM_OUTSIDE)
        used = _tensors(operands[1:] if name in _NEED_NO_ELEMENTS else operands)
        if not any(id(each) in self._refs for each in used):
            result = func(*args, **kwargs)
            self._seen |= {id(each): each for each in _tensors([result])}
            return result
        if name in ("detach", "data"):
            return args[0]
        is_binary = name in ("max", "min") and len(args) == 2 and isinstance(args[1], Tensor)
        if name not in _ELEMENTWISE and not is_binary:
            raise self._refuse(f"it uses `{name}`, which is not elementwise arithmetic")
        before = {id(each): version(each) for each in used}
        result = func(*args, **kwargs)
        is_in_place = id(result) in before
        if not isinstance(result, Tensor):
            raise self._refuse(f"it reads a tensor's values in Python, with `{name}`")
        if is_in_place and id(result) not in self._refs:
            raise self._refuse(f"its `{name}` writes to a tensor that does not come from `p`")

        if is_in_place and version(result) == before[id(result)]:
            return result  # Such as `float()` of a float32 tensor.

        is_power = name == "pow" and type(operands[1]) in (int, float)
        lifts = name in _TAKE_NUMBERS and not (is_power and operands[1] in _CHEAP_POWERS)
        lifts = lifts and (result.is_floating_point() or result.dtype == torch.bool)
        positional = tuple(self._operand(arg, lifts) for arg in args)
        named = tuple((key, self._operand(value, lifts)) for key, value in kwargs.items())
        key = id(result)
        ref = self._refs.setdefault(key, Ref("result", len(self._calls)))
        self._calls.append(Call(func, positional, named, ref, result.dtype))
        self._seen[key] = result
        self._versions[key] = self._versions.get(key, 0) + version(result) - before.get(key, 0)
        if ref in self._inputs:
            self._writes.add(ref)
        return result

    def _operand(self, value: Any, lifts: bool) -> Any:
        if ref := self._refs.get(id(value)):
            if ref in self._inputs:
                self._reads[ref] = None
            return ref
        if isinstance(value, Tensor):
            if value.ndim:
                raise self._refuse(_FROM_OUTSIDE)
            return self._constant("scalar", value.clone())
        if lifts and isinstance(value, Real) and not isinstance(value, bool):
            return self._constant("number", value)
        return value

    def _constant(self, kind: str, value: Any) -> Ref:
        self._constants[ref := Ref(kind, len(self._constants))] = value
        return ref

    def _refuse(self, reason: str) -> NotElementwise:
        self._refusal = NotElementwise(reason)
        return self._refusal


def replay(
    recording: Recording, inputs: Mapping[Ref, Tensor], emit: Callable[..., None] | None
) -> dict[Ref, Any]:
    """Repeats the calls on `inputs`, and returns all values. A number may have become a tensor."""
    values: dict[Ref, Any] = {**inputs, **recording.constants}
    has_tensors = any(isinstance(each, Tensor) for each in recording.constants.values())
    for function, args, named, result, _ in recording.program.calls:
        operands = [values[each] if type(each) is Ref else each for each in args]
        kwargs = {key: values[each] if type(each) is Ref else each for key, each in named}
        if function is None:
            assert emit
            emit(*operands)
        elif has_tensors:
            values[result] = _call(function, operands, kwargs)
        else:
            values[result] = function(*operands, **kwargs)
    return values


def _call(function: Callable[..., Tensor], args: list[Any], kwargs: dict[str, Any]) -> Tensor:
    """Calls an operator, with tensors even where torch would take only a number."""
    name = name_of(function)
    if name in _SCALED and isinstance(kwargs.get(_SCALED[name]), Tensor):
        factor = kwargs.pop(_SCALED[name])
        if len(args) > 1:
            args[1] = factor * args[1]
        else:
            key = "other" if "other" in kwargs else "tensor1"
            kwargs[key] = factor * kwargs[key]
    elif name == "rpow" and isinstance(args[1], Tensor):
        return torch.pow(args[1], args[0])
    return function(*args, **kwargs)


def _tensors(values: Iterable[Any]) -> list[Tensor]:
    """The tensors among these values, and in the lists among them."""
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += _tensors(value)
    return found


def name_of(function: Any) -> str:
    """The same for a function, a method, its in-place form and its Python operator."""
    is_property = function.__name__ == "__get__"
    return str(
        getattr(function.__self__, "__name__", "") if is_property else function.__name__
    ).strip("_")
