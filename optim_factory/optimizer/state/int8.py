"""`state_dtype: int8`: which parameters it applies to, and converting state to it and back."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from optim_factory.distributed.regions import Region
from optim_factory.errors import ConfigError
from optim_factory.optimizer.params.param import ParamInfo
from optim_factory.optimizer.state.blank import is_zero
from optim_factory.plan import MatrixView
from optim_kernels.ops.chunks import cut
from optim_kernels.ops.operands import Index, scales_index
from optim_kernels.ops.quantization import BLOCK, CHUNK_ELEMENTS, decode, encode, row_start

SCALES = "_scales"
"""The suffix of the name under which a quantized moment's scales are kept."""
SMALLEST = 4096
"""Smaller tensors, like all vectors, hold too little of a model to be worth any error."""


def suits_int8(shape: tuple[int, ...], dtype: torch.dtype, view: MatrixView) -> bool:
    """By the whole parameter, so that the answer is the same under any sharding."""
    if len(shape) < 2 or math.prod(shape) < SMALLEST or dtype.itemsize > 4:
        return False
    is_swapped = view.out_dim == 1 and not view.stacked and len(shape) > 2
    edges = itertools.accumulate(view.splits[:-1])
    is_long = math.prod(shape[row_start(shape) :]) >= BLOCK
    return is_long and not is_swapped and _keeps_blocks(shape, view.out_dim, edges)


def is_quantized(state: Mapping[str, Any], name: str) -> bool:
    return getattr(state.get(name), "dtype", None) == torch.int8 and name + SCALES in state


def scales_of(state: Mapping[str, Tensor], moments: Sequence[str]) -> tuple[Tensor | None, ...]:
    """`ParamShard.scales`. A KeyError asks for the state to be laid out again, and so checked."""
    found = [state.get(name + SCALES) for name in moments]
    for name, scales in zip(moments, found, strict=True):
        is_int8 = state[name].dtype == torch.int8
        if is_int8 if scales is None else not (is_int8 and scales.dtype == torch.bfloat16):
            raise KeyError(name + SCALES)
    while found and found[-1] is None:
        found.pop()
    return tuple(found)


def check_readable(param: str, state: Mapping[str, Tensor], name: str) -> None:
    """Raises if a caller has parted a moment from its scales, or spoiled either by a cast."""
    moment, scales = state[name], state.get(name + SCALES)
    if scales is None and moment.dtype == torch.int8:
        raise RuntimeError(f"{param!r} has lost its {name + SCALES}. Clear all its state.")
    if scales is None or (moment.dtype == torch.int8 and scales.dtype != torch.float16):
        return
    if not is_zero(moment):  # Zeros mean zeros in any dtype.
        cast = name + SCALES if moment.dtype == torch.int8 else name
        raise RuntimeError(
            f"The {cast} of {param!r} has become {state[cast].dtype}, but with `state_dtype: int8` "
            f"{name} holds quantized values in int8, and {name + SCALES} their scales in bfloat16. "
            "Move the optimizer's state without casting it, and mask it in place. To give a moment "
            f"values of your own, assign them as floats and delete {name + SCALES}."
        )


def _keeps_blocks(shape: tuple[int, ...], dim: int, edges: Iterable[int]) -> bool:
    """Whether cuts at these places of a dimension go between blocks, and never through one."""
    start, inner = row_start(shape), math.prod(shape[dim + 1 :])
    return dim < start or all(dim == start and edge * inner % BLOCK == 0 for edge in edges)


def check_layout(info: ParamInfo) -> None:
    """Raises if the sharding cuts through a block of quantized values, or cuts rows unevenly."""
    if info.layout is None:
        return
    for dim in info.layout.cut_dims:
        sizes = {stop - start for held in info.layout.regions for start, stop in held[dim]}
        is_even = dim < row_start(info.shape) or len(sizes) == 1
        if not (is_even and _keeps_blocks(info.shape, dim, sizes)):
            raise refusal(
                f"the shards of {info.name} {info.shape} cut through its blocks of {BLOCK}",
                f"Shard it by rows, or by columns into equal multiples of {BLOCK}; or give it a "
                "group with `state_dtype: auto`.",
            )


def refusal(problem: str, fix: str) -> ConfigError:
    return ConfigError(problem, fix=fix, key="optimizer.state_dtype", value="int8")


def flat_refusal(stack: str) -> ConfigError:
    return refusal(
        f"{stack} saves only state that is shaped like its flat shards",
        "Use FSDP2 (fully_shard), DDP or tensor parallel, or remove the key.",
    )


def scales_region(info: ParamInfo) -> Region:
    """The part of a moment's scales that this rank holds."""
    dim = row_start(info.shape)
    inner = math.prod(info.shape[dim + 1 :])
    blocks = ((a * inner // BLOCK, -(-b * inner // BLOCK)) for a, b in info.region[dim])
    return (*info.region[:dim], tuple(blocks))


def convert(source: Tensor, scales: Tensor | None, out: Tensor, out_scales: Tensor | None) -> None:
    """Quantizes or dequantizes a moment into `out`, a chunk at a time. The int8 side has scales."""
    some = out_scales if scales is None else scales
    assert some is not None
    for index, blocks in chunk_indices(out, some):
        part = source[index].to(out.device)
        if scales is not None:
            out[index] = decode(part, scales[blocks].to(out.device))
        else:
            out[index], some[blocks] = encode(part, some[blocks], 0.5)


def chunk_indices(moment: Tensor, scales: Tensor) -> Iterator[tuple[Index, Index]]:
    """The index of each chunk of a moment, with the index of that chunk's scales."""
    start = scales.ndim - 1
    for index in cut(moment.shape, CHUNK_ELEMENTS, start) if moment.numel() else ():
        yield index, scales_index(index, moment.shape, start)
