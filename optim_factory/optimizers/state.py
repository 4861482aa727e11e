"""A parameter's state: which tensors it has, in which dtype, and how they are laid out."""

from __future__ import annotations

import copy
import zlib
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from optim_factory.distributed import boxes
from optim_factory.distributed.layouts import is_dtensor, like, local
from optim_factory.errors import ConfigError
from optim_factory.optimizers.roster import Member
from optim_kernels.operands import Noise

State = dict[str, Tensor]

_NARROW = (torch.bfloat16, torch.float16)
_MASTERS = ("remainder", "master")
_ALWAYS_WIDE = ("ema",)  # A slow average would never move in 16 bits.


def state_dtypes(
    dtype: torch.dtype, moments: Sequence[str], precision: str
) -> dict[str, torch.dtype]:
    """The tensors that are shaped like a parameter of `dtype`. Its state also has a `step`."""
    wide = torch.promote_types(dtype, torch.float32)
    mastered = precision == "master" and dtype in _NARROW
    dtypes = {name: wide if mastered or name in _ALWAYS_WIDE else dtype for name in moments}
    if mastered:
        dtypes |= {"remainder": torch.int16} if dtype == torch.bfloat16 else {"master": wide}
    return dtypes


def is_frozen(param: Tensor) -> bool:
    return not param.requires_grad and param.grad is None


def check_dtype(name: str, param: Tensor, precision: str) -> None:
    if is_frozen(param):
        return
    if param.dtype not in (*_NARROW, torch.float32, torch.float64) or param.layout != torch.strided:
        raise TypeError(
            f"Parameter {name!r} is {param.layout} {param.dtype}, and only dense real ones of 16 "
            "bits or more can be stepped. Freeze it, or store it as one (see torch.view_as_real)."
        )
    if precision == "stochastic" and param.dtype == torch.float16:
        problem, fix = f"it rounds to bfloat16, and {name!r} is float16", "Use `master`."
        raise ConfigError(problem, fix=fix, key="optimizer.precision", value=precision)


def noise(member: Member, seed: int) -> Noise:
    """By name and global position, so that it depends on neither the rank nor the grouping."""
    key = zlib.crc32(f"{seed}:{member.name}".encode())
    return Noise(key, boxes.first_index(member.box, boxes.whole(member.shape)))


def fits(state: State, member: Member, dtypes: Mapping[str, torch.dtype]) -> bool:
    param = member.param
    return (
        "step" in state
        and all(name in dtypes for name in _MASTERS if name in state)
        and (state["step"].device, state["step"].dtype) == (member.device, torch.int64)
        and all(
            name in state
            and (state[name].dtype, state[name].shape) == (dtype, param.shape)
            and local(state[name]).device == member.device
            and getattr(state[name], "placements", None) == getattr(param, "placements", None)
            for name, dtype in dtypes.items()
        )
    )


@torch.inference_mode(False)
@torch.no_grad()
def make_state(member: Member, dtypes: Mapping[str, torch.dtype], source: State) -> State:
    """New tensors laid out like the parameter: copies of what `source` has, zeros for the rest.

    Entries that are not ours, such as a Lookahead wrapper's, are copied as they are.
    """
    param = member.param
    state = {"step": torch.zeros((), dtype=torch.int64, device=member.device)}
    for name, dtype in dtypes.items():
        state[name] = like(torch.zeros_like(local(param), dtype=dtype), param)
    for name, value in source.items():
        if name in state:
            part = _own_part(torch.as_tensor(value).detach(), state[name], member)
            local(state[name]).copy_(part)
        elif name not in _MASTERS:
            is_tensor = isinstance(value, Tensor)
            state[name] = value.to(member.device, copy=True) if is_tensor else copy.deepcopy(value)
    return state


def _own_part(source: Tensor, target: Tensor, member: Member) -> Tensor:
    if not is_dtensor(source):
        whole = boxes.whole(member.shape)
        return source[boxes.slices(member.box, whole)] if is_dtensor(target) else source
    if source.device_mesh.size() > 1 and not same_shard(source, target):
        raise ValueError(
            f"Parameter {member.name!r} was resharded during training. Build a new optimizer, and "
            "move the state over with torch.distributed.checkpoint."
        )
    return local(source)


def same_shard(a: Tensor, b: Tensor) -> bool:
    """Whether two DTensors hold the same part. A pickled one remembers whose it was."""
    if not (is_dtensor(a) and is_dtensor(b)):
        return False
    if a.placements != b.placements or not torch.equal(a.device_mesh.mesh, b.device_mesh.mesh):
        return False
    ours, theirs = (tensor.device_mesh.get_coordinate() or () for tensor in (a, b))
    return all(
        p.is_replicate() or i == j for p, i, j in zip(a.placements, ours, theirs, strict=False)
    )
