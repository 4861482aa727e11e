"""Makes the state tensors of one parameter: zeros, or copies of those that it had."""

from __future__ import annotations

import copy
import math
import zlib
from collections.abc import Container
from typing import Any

import torch
from torch import Tensor

from optim_factory._compat import local
from optim_factory.distributed import boxes, regions
from optim_factory.distributed.layouts import is_dtensor, like, placements_of
from optim_factory.optimizer.params.param import ParamInfo
from optim_factory.optimizer.state.blank import is_blank
from optim_factory.optimizer.state.int8 import SCALES, check_readable, convert, is_quantized
from optim_factory.optimizer.state.specs import (
    AVERAGE,
    MASTERS,
    Specs,
    State,
    TensorSpec,
    scales_spec,
)
from optim_kernels.ops.operands import PLAIN_TYPES, Noise

_OPTIONAL = (*MASTERS, AVERAGE)
"""State that exists only under some settings, and is dropped under the others."""


def noise(info: ParamInfo, seed: int) -> Noise | None:
    """By name and global position, so that it depends on neither the rank nor the grouping."""
    if info.param.dtype != torch.bfloat16:
        return None
    key = zlib.crc32(f"{seed}:{info.name}".encode())
    first = regions.first_box(info.region)
    return Noise(key, boxes.first_index(first, boxes.whole(info.stored_shape)))


def is_offloaded(info: ParamInfo, spec: TensorSpec | None) -> bool:
    """The step count and the state by row or by column are small, and stay on the device."""
    return info.is_offloaded and spec is not None and spec.reduced is None


def device_of(info: ParamInfo, spec: TensorSpec | None) -> torch.device:
    return info.state_device if is_offloaded(info, spec) else info.device


def offloaded_bytes(info: ParamInfo, specs: Specs) -> int:
    """The most that any rank keeps on the host for this parameter. All ranks get one answer."""
    own = [spec for spec in specs.values() if is_offloaded(info, spec)]
    if info.is_flat:
        return info.largest_shard * sum(spec.dtype.itemsize for spec in own)
    whole = sum(math.prod(spec.shape) * spec.dtype.itemsize for spec in own)
    return whole and -(-whole * info.largest_shard // math.prod(info.shape))


def _is_placed(part: Tensor, info: ParamInfo, spec: TensorSpec | None) -> bool:
    if is_offloaded(info, spec):
        return part.is_cpu and (part.is_pinned() or not part.numel())
    return part.device == info.device


def fits(state: State, info: ParamInfo, specs: Specs) -> bool:
    """Whether a state is complete, and laid out for the parameter as it is now."""
    return (
        "step" in state
        and all(name in specs for name in _OPTIONAL if name in state)
        and (state["step"].device, state["step"].dtype) == (info.device, torch.int64)
        and all(
            name in state
            and (state[name].dtype, state[name].shape) == (spec.dtype, spec.shape)
            and _is_placed(local(state[name]), info, spec)
            and placements_of(state[name]) == placements_of(info.param, spec.reduced or ())
            for name, spec in specs.items()
        )
    )


@torch.inference_mode(False)
@torch.no_grad()
def make_state(info: ParamInfo, specs: Specs, source: State, kept: State | None = None) -> State:
    """Tensors laid out like the parameter: those `kept`, copies of what `source` has, else zeros.

    Entries that the rule does not need now are carried over as they are: a Lookahead wrapper's,
    or SGD's buffer while its momentum is 0.
    """
    kept = kept or {}
    state = {
        name: kept[name] if name in kept else zeros(info, specs.get(name))
        for name in ("step", *specs)
    }
    for name, value in source.items():
        if is_blank(value) or (name in kept and name in state):
            continue
        if name in specs:
            check_readable(info.name, source, name)
        if name in specs and is_quantized(source, name) != is_quantized(state, name):
            _convert(name, source, state, info, specs[name])
        elif name in state:
            part = _own_part(torch.as_tensor(value).detach(), info, specs.get(name))
            local(state[name]).copy_(part)
        elif name not in _OPTIONAL and name.removesuffix(SCALES) not in specs:
            state[name] = kept[name] if name in kept else _copied(value, info.device)
    return state


def cloned(tensor: Tensor, keeps_pinning: bool) -> Tensor:
    if keeps_pinning and (part := local(tensor)).is_cpu and part.is_pinned():
        return like(part.clone().pin_memory(), tensor)
    return tensor.clone()


def _copied(value: Any, device: torch.device) -> Any:
    return value.to(device, copy=True) if isinstance(value, Tensor) else copy.deepcopy(value)


def _convert(name: str, source: State, state: State, info: ParamInfo, spec: TensorSpec) -> None:
    given, scales = _own_part(source[name].detach(), info, spec), None
    if is_quantized(source, name):
        scales = _own_part(source[name + SCALES], info, scales_spec(info.shape))
    out_scales = None if scales is not None else local(state[name + SCALES])
    convert(given, scales, local(state[name]), out_scales)


def reusable(
    info: ParamInfo, specs: Specs, source: State, live: State, adoptable: Container[int]
) -> State:
    """The tensors that a load need not copy, because DCP has written into those it was given."""
    kept = {}
    for name, tensor in source.items():
        if not isinstance(tensor, Tensor) or is_blank(tensor):
            continue
        part, own, spec = local(tensor), live.get(name), specs.get(name)
        if isinstance(own, Tensor) and _is_same_memory(local(own), part):
            if spec is None or own.dtype == spec.dtype:
                kept[name] = own
        elif (
            (spec or name == "step")
            and adoptable
            and part.untyped_storage().data_ptr() in adoptable
        ):
            wanted = zeros(info, spec, torch.device("meta"))
            if _is_placed(part, info, spec) and _layout(tensor) == _layout(wanted):
                kept[name] = tensor
    return kept


def _layout(tensor: Tensor) -> tuple[object, ...]:
    return tensor.dtype, tensor.shape, local(tensor).stride(), placements_of(tensor)


def _is_same_memory(a: Tensor, b: Tensor) -> bool:
    if a is b or not PLAIN_TYPES.issuperset((type(a), type(b))):
        return a is b
    facts = ((t.data_ptr(), t.device, t.dtype, t.shape, t.stride()) for t in (a, b))
    return len(set(facts)) == 1


def zeros(info: ParamInfo, spec: TensorSpec | None, device: torch.device | None = None) -> Tensor:
    """One tensor of state. Without a spec it is the step count."""
    pins, device = device is None and is_offloaded(info, spec), device or device_of(info, spec)
    if spec is None:
        return torch.zeros((), dtype=torch.int64, device=device)
    if spec.reduced is None and not (spec.is_scales or spec.dtype == torch.int8):
        part = torch.zeros_like(local(info.param), dtype=spec.dtype, device=device)
        return like(part.pin_memory() if pins else part, info.param)
    part = torch.zeros(regions.extents(spec.region(info)), dtype=spec.dtype, device=device)
    return like(part.pin_memory() if pins else part, info.param, spec.shape, spec.reduced or ())


def _own_part(source: Tensor, info: ParamInfo, spec: TensorSpec | None) -> Tensor:
    if spec is None:
        return local(source)
    if not is_dtensor(source):
        return regions.take(source, spec.region(info)) if is_dtensor(info.param) else source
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
