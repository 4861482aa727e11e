"""A parameter's state: which tensors it has, in which dtype, and how they are laid out."""

from __future__ import annotations

import copy
import zlib
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from optim_factory._compat import local
from optim_factory.distributed import boxes
from optim_factory.distributed.boxes import Box
from optim_factory.distributed.layouts import is_dtensor, like, placements_of
from optim_factory.errors import ConfigError
from optim_factory.optimizer.options import Options
from optim_factory.optimizer.params.param import ParamInfo
from optim_factory.optimizer.state import int8 as small_state
from optim_factory.optimizer.state.blank import backing, is_blank
from optim_factory.optimizer.state.int8 import SCALES
from optim_factory.plan import MatrixView
from optim_factory.rules.base import Axes, MatrixRule, Rule, StateSpec
from optim_kernels.ops.operands import PLAIN_TYPES, Noise
from optim_kernels.ops.quantization import scales_shape

State = dict[str, Tensor]

AVERAGE = "ema"
_MASTERS = ("remainder", "master")
_OPTIONAL = (*_MASTERS, AVERAGE)
"""What the engine keeps under some settings only."""
NARROW = (torch.bfloat16, torch.float16)
_STEPPED = (*NARROW, torch.float32, torch.float64, torch.complex64, torch.complex128)


class TensorSpec(NamedTuple):
    """A `StateSpec`, worked out for one parameter."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    reduced: tuple[int, ...] | None = None
    """The dimensions of size 1. None where the tensor is shaped like the parameter."""
    is_scales: bool = False
    """Whether it has one value for each block of a moment's codes."""

    def box(self, info: ParamInfo) -> Box:
        """The part that this rank holds."""
        if self.is_scales:
            return small_state.scales_box(info)
        return boxes.collapsed(info.box, self.reduced or ())


def wants_int8(rule: Rule, options: Options) -> bool:
    return (rule._state_dtype or options.state_dtype) == "int8"


def scales_spec(shape: tuple[int, ...]) -> TensorSpec:
    return TensorSpec(torch.bfloat16, scales_shape(shape), is_scales=True)


def is_in_codes(state: State, name: str) -> bool:
    return _are_codes(state.get(name)) and name + SCALES in state


def _are_codes(value: object) -> bool:
    return isinstance(value, Tensor) and value.dtype == torch.int8


def scales_of(state: State, moments: Sequence[str]) -> tuple[Tensor | None, ...]:
    """`ParamShard.scales`. Codes that have lost theirs raise a KeyError."""
    scales = [state[n + SCALES] if state[n].dtype == torch.int8 else None for n in moments]
    while scales and scales[-1] is None:
        scales.pop()
    return tuple(scales)


def average_decay(rule: Rule, options: Options) -> float | None:
    """None where no average of the weights is kept."""
    return options.weight_average.decay if options.weight_average else rule._average_decay()


def declared_state(rule: Rule, shape: tuple[int, ...], options: Options) -> Mapping[str, StateSpec]:
    """The rule's own state, then the average that the engine keeps for it."""
    specs = rule.state(shape)
    if taken := specs.keys() & {"step", AVERAGE, *_MASTERS, *(name + SCALES for name in specs)}:
        raise ValueError(f"The engine keeps the state {min(taken)!r}. Rename {rule.name}'s.")
    if average_decay(rule, options) is None:
        return specs
    return {**specs, AVERAGE: StateSpec(dtype=torch.float32)}  # In 16 bits it would never move.


def tensor_specs(
    rule: Rule, shape: tuple[int, ...], dtype: torch.dtype, view: MatrixView, options: Options
) -> dict[str, TensorSpec]:
    """All the state of a parameter but its `step`. Only a matrix rule goes by the `view`."""
    wide = torch.promote_types(dtype, torch.float32)
    mastered = options.precision_of(dtype) == "master"
    as_matrices = view if isinstance(rule, MatrixRule) else MatrixView()
    in_codes = wants_int8(rule, options) and small_state.suits(shape, dtype, as_matrices)
    specs: dict[str, TensorSpec] = {}
    for name, spec in declared_state(rule, shape, options).items():
        stored = wide if mastered or spec.axes is not None else dtype
        stored = torch.promote_types(stored, spec.dtype or stored)
        if in_codes and spec == StateSpec():
            specs |= {name: TensorSpec(torch.int8, shape), name + SCALES: scales_spec(shape)}
            continue
        if spec.axes is None:
            specs[name] = TensorSpec(stored, shape)
            continue
        reduced = reduced_dims(
            spec.axes, len(shape), view if isinstance(rule, MatrixRule) else None
        )
        if view.splits and view.out_dim in reduced:
            problem = f"the matrices of a split weight cannot each have {rule.name}'s {name!r}"
            raise ConfigError(problem, fix="Remove the splits.", key="optimizer.splits")
        kept = boxes.extents(boxes.collapsed(boxes.whole(shape), reduced))
        specs[name] = TensorSpec(stored, kept, reduced)
    if mastered and dtype == torch.bfloat16:
        specs["remainder"] = TensorSpec(torch.int16, shape)
    elif mastered:
        specs["master"] = TensorSpec(wide, shape)
    return specs


def flat_specs(
    specs: Mapping[str, TensorSpec], rule: Rule, shape: tuple[int, ...]
) -> dict[str, TensorSpec]:
    """The same state, for a range of the flattened parameter."""
    if any(spec.reduced is not None for spec in specs.values()):
        raise ConfigError(
            f"{rule.name} keeps state by row or by column, and FSDP1 and DeepSpeed ZeRO can only "
            "save state that is shaped like the parameter",
            fix="Use FSDP2 (fully_shard) or DDP, or another rule.",
            key="optimizer.optimizer_type",
        )
    return {name: spec._replace(shape=shape) for name, spec in specs.items()}


def reduced_dims(axes: Axes | None, ndim: int, view: MatrixView | None = None) -> tuple[int, ...]:
    """The dimensions of a parameter that are not among `axes`. A stack's own are always kept."""
    if axes is None:
        return tuple(range(ndim))
    first = max(0, ndim - 2) if view is None else int(view.stacked)
    out = first if view is None else view.out_dim
    return tuple(dim for dim in range(first, ndim) if ("out" if dim == out else "in") not in axes)


def is_frozen(param: Tensor) -> bool:
    return not param.requires_grad and param.grad is None


def can_thaw(param: Tensor) -> bool:
    return param.dtype in _STEPPED


def check_dtype(name: str, param: Tensor, precision: str) -> None:
    if is_frozen(param):
        return
    if param.dtype not in _STEPPED or param.layout != torch.strided:
        raise TypeError(
            f"Parameter {name!r} is {param.layout} {param.dtype}, and only dense floating-point "
            "ones of 16 bits or more can be stepped. Freeze it, or store it as one."
        )
    if precision == "stochastic" and param.dtype == torch.float16:
        problem, fix = f"it rounds to bfloat16, and {name!r} is float16", "Use `master`."
        raise ConfigError(problem, fix=fix, key="optimizer.precision", value=precision)


def noise(info: ParamInfo, seed: int) -> Noise | None:
    """By name and global position, so that it depends on neither the rank nor the grouping."""
    if info.param.dtype != torch.bfloat16:
        return None
    key = zlib.crc32(f"{seed}:{info.name}".encode())
    return Noise(key, boxes.first_index(info.box, boxes.whole(info.stored_shape)))


def fits(state: State, info: ParamInfo, specs: Mapping[str, TensorSpec]) -> bool:
    """Whether a state is complete, and laid out for the parameter as it is now."""
    return (
        "step" in state
        and all(name in specs for name in _OPTIONAL if name in state)
        and (state["step"].device, state["step"].dtype) == (info.device, torch.int64)
        and all(
            name in state
            and (state[name].dtype, state[name].shape) == (spec.dtype, spec.shape)
            and local(state[name]).device == info.device
            and placements_of(state[name]) == placements_of(info.param, spec.reduced or ())
            for name, spec in specs.items()
        )
    )


@torch.inference_mode(False)
@torch.no_grad()
def make_state(
    info: ParamInfo, specs: Mapping[str, TensorSpec], source: State, kept: State | None = None
) -> State:
    """Tensors laid out like the parameter: those `kept`, copies of what `source` has, else zeros.

    Entries that are not ours, such as a Lookahead wrapper's, are copied as they are.
    """
    kept = kept or {}
    state = {
        name: kept[name] if name in kept else zeros(info, specs.get(name))
        for name in ("step", *specs)
    }
    for name, value in source.items():
        if name in kept or is_blank(value):
            continue
        if name in specs and _are_codes(value) and name + SCALES not in source:
            raise RuntimeError(f"{info.name!r} has lost its {name + SCALES}. Clear all its state.")
        if name not in state and name.endswith(SCALES) and name.removesuffix(SCALES) in specs:
            continue  # Used up with its codes.
        if name in specs and is_in_codes(source, name) != is_in_codes(state, name):
            _convert(name, source, state, info, specs[name])
        elif name in state:
            part = _own_part(torch.as_tensor(value).detach(), info, specs.get(name))
            local(state[name]).copy_(part)
        elif name not in _OPTIONAL:
            is_tensor = isinstance(value, Tensor)
            state[name] = value.to(info.device, copy=True) if is_tensor else copy.deepcopy(value)
    return state


def _convert(name: str, source: State, state: State, info: ParamInfo, spec: TensorSpec) -> None:
    given, scales = _own_part(source[name].detach(), info, spec), None
    if is_in_codes(source, name):
        scales = _own_part(source[name + SCALES], info, scales_spec(info.shape))
    out_scales = None if scales is not None else local(state[name + SCALES])
    small_state.convert(given, scales, local(state[name]), out_scales)


def already_loaded(state: State, source: State, specs: Mapping[str, TensorSpec]) -> State:
    """The tensors that a checkpoint has not copied: DCP loads into those that it was given."""
    return {
        name: tensor
        for name, tensor in state.items()
        if isinstance(tensor, Tensor) and isinstance(source.get(name), Tensor)
        if name not in specs or tensor.dtype == specs[name].dtype
        if _is_same_memory(local(tensor), backing(local(source[name])))
    }


def _is_same_memory(a: Tensor, b: Tensor) -> bool:
    if a is b or not PLAIN_TYPES.issuperset((type(a), type(b))):
        return a is b
    facts = ((t.data_ptr(), t.device, t.dtype, t.shape, t.stride()) for t in (a, b))
    return len(set(facts)) == 1


def zeros(info: ParamInfo, spec: TensorSpec | None, device: torch.device | None = None) -> Tensor:
    """One tensor of state. Without a spec it is the step count."""
    device = device or info.device
    if spec is None:
        return torch.zeros((), dtype=torch.int64, device=device)
    if spec.reduced is None and not (spec.is_scales or spec.dtype == torch.int8):
        part = torch.zeros_like(local(info.param), dtype=spec.dtype, device=device)
        return like(part, info.param)
    part = torch.zeros(boxes.extents(spec.box(info)), dtype=spec.dtype, device=device)
    return like(part, info.param, spec.shape, spec.reduced or ())


def _own_part(source: Tensor, info: ParamInfo, spec: TensorSpec | None) -> Tensor:
    if spec is None:
        return local(source)
    if not is_dtensor(source):
        is_cut = is_dtensor(info.param)
        return source[boxes.slices(spec.box(info), boxes.whole(spec.shape))] if is_cut else source
    if source.device_mesh.size() > 1 and not is_own_shard(source, info.param, spec):
        raise ValueError(
            f"Parameter {info.name!r} was resharded during training. Build a new optimizer, and "
            "move the state over with torch.distributed.checkpoint."
        )
    return local(source)


def is_own_shard(tensor: Tensor, param: Tensor, spec: TensorSpec) -> bool:
    """Whether a DTensor of state holds this rank's part. A pickled one remembers whose it was."""
    if not (is_dtensor(tensor) and is_dtensor(param)):
        return False
    if tensor.placements != placements_of(param, spec.reduced or ()):
        return False
    if not torch.equal(tensor.device_mesh.mesh, param.device_mesh.mesh):
        return False
    ours, theirs = (each.device_mesh.get_coordinate() or () for each in (param, tensor))
    return all(
        p.is_replicate() or i == j for p, i, j in zip(tensor.placements, ours, theirs, strict=False)
    )
