"""Which state tensors a parameter has, in which dtype and shape."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from optim_factory.distributed import boxes, regions
from optim_factory.distributed.regions import Region
from optim_factory.errors import ConfigError
from optim_factory.optimizer.options import Options
from optim_factory.optimizer.params.param import ParamInfo
from optim_factory.optimizer.params.table import Group
from optim_factory.optimizer.run import AnyRun
from optim_factory.optimizer.state.int8 import SCALES, scales_region, suits_int8
from optim_factory.plan import MatrixView
from optim_factory.rules.base import Axes, MatrixRule, Rule, StateSpec, own_average_decay
from optim_kernels.ops.quantization import scales_shape

State = dict[str, Tensor]

AVERAGE = "ema"
MASTERS = ("remainder", "master")


class TensorSpec(NamedTuple):
    """A `StateSpec`, worked out for one parameter."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    reduced: tuple[int, ...] | None = None
    """The parameter's dimensions that it is reduced over. None if it is shaped like that."""
    is_scales: bool = False
    """Whether it has one value for each block of a quantized moment."""

    def region(self, info: ParamInfo) -> Region:
        """The part that this rank holds."""
        if self.is_scales:
            return scales_region(info)
        return regions.collapsed(info.region, self.reduced or ())


Specs = Mapping[str, TensorSpec]


def wants_int8(group: Group, options: Options) -> bool:
    if (state_dtype := group.get("state_dtype") or options.state_dtype) not in ("auto", "int8"):
        raise ConfigError("is neither auto nor int8", key="state_dtype", value=state_dtype)
    return state_dtype == "int8"


def scales_spec(shape: tuple[int, ...]) -> TensorSpec:
    return TensorSpec(torch.bfloat16, scales_shape(shape), is_scales=True)


def average_decay(rule: Rule, options: Options, ramped: float | None = None) -> float | None:
    """None where no average of the weights is kept. `ramped` is `Run.ramped_decay`."""
    if not rule.allows_average:
        return None
    if options.weight_average is None:
        return own_average_decay(rule)
    return options.weight_average.decay if ramped is None else ramped


def declared_state(rule: Rule, shape: tuple[int, ...], options: Options) -> Mapping[str, StateSpec]:
    """The rule's own state, then the average that the optimizer keeps for it."""
    specs = rule.state(shape)
    if taken := specs.keys() & {"step", AVERAGE, *MASTERS, *(name + SCALES for name in specs)}:
        raise ValueError(f"The optimizer keeps the state {min(taken)!r}. Rename {rule.name}'s.")
    if average_decay(rule, options) is None:
        return specs
    return {**specs, AVERAGE: StateSpec(dtype=torch.float32)}  # In 16 bits it would never move.


def param_specs(run: AnyRun, info: ParamInfo, rule: Rule, int8: bool) -> Specs:
    """`tensor_specs`, for the part of a parameter that this rank stores."""
    view = run.view(info.name)
    specs = tensor_specs(rule, info.shape, info.param.dtype, view, run.options, int8)
    return flat_specs(specs, rule, tuple(info.param.shape)) if info.is_flat else specs


def tensor_specs(
    rule: Rule,
    shape: tuple[int, ...],
    dtype: torch.dtype,
    view: MatrixView,
    options: Options,
    int8: bool = False,
) -> dict[str, TensorSpec]:
    """All the state of a parameter but its `step`. Only a matrix rule goes by the `view`."""
    wide = torch.promote_types(dtype, torch.float32)
    mastered = options.precision_of(dtype) == "master"
    as_matrices = view if isinstance(rule, MatrixRule) else MatrixView()
    is_quantized = int8 and suits_int8(shape, dtype, as_matrices)
    specs: dict[str, TensorSpec] = {}
    for name, spec in declared_state(rule, shape, options).items():
        stored = wide if mastered or spec.axes is not None else dtype
        stored = torch.promote_types(stored, spec.dtype or stored)
        if is_quantized and spec == StateSpec():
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


def flat_specs(specs: Specs, rule: Rule, shape: tuple[int, ...]) -> dict[str, TensorSpec]:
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
    """The dimensions that `axes` leaves out. Those that stack matrices are always kept."""
    if axes is None:
        return tuple(range(ndim))
    first = max(0, ndim - 2) if view is None else int(view.stacked)
    out = first if view is None else view.out_dim
    return tuple(dim for dim in range(first, ndim) if ("out" if dim == out else "in") not in axes)
