"""The zeros in the `state_dict()` of an optimizer that has not stepped.

They must take no memory: Accelerate moves every optimizer's `state_dict()` to the device and loads
it back, under FSDP2 before the model is sharded. DCP, though, needs tensors that it can load into.
And later steps must never show in them, so that loading them again resets the optimizer.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from optim_factory._compat import TO_COPY, StoragelessTensor, local, map_tensors
from optim_factory.distributed.layouts import like

_COPIES = (TO_COPY, torch.ops.aten.clone.default)


class BlankTensor(StoragelessTensor):
    """Zeros that get memory of their own when an operator other than a copy runs on them."""

    stored: Tensor | None = None
    is_adopted = False
    """Whether an optimizer has taken `stored` as its state. Any other one must copy it."""

    def __init__(self, like: Tensor, device: torch.device) -> None:
        """It has the shape, the strides and the dtype of `like`."""

    @torch.inference_mode(False)
    def materialize(self) -> Tensor:
        if self.stored is None:
            layout = self.shape, self.stride()
            self.stored = torch.empty_strided(*layout, dtype=self.dtype, device=self.device).zero_()
        return self.stored

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if operator in _COPIES and is_blank(args[0]):
            dtype = kwargs.get("dtype", args[0].dtype)
            like = torch.empty(args[0].shape, dtype=dtype, device="meta")
            return BlankTensor(like, kwargs.get("device") or args[0].device)
        args, kwargs = map_tensors(BlankTensor, BlankTensor.materialize, (args, kwargs))
        return operator(*args, **kwargs)

    # These do not go through the dispatcher.

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.materialize().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.clone()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"zeros({tuple(self.shape)})" if is_blank(self) else repr(self.materialize())

    def tolist(self) -> Any:
        return self.materialize().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self.materialize().numpy(force=force)

    def data_ptr(self) -> int:
        return self.materialize().data_ptr()

    def untyped_storage(self) -> torch.UntypedStorage:
        return self.materialize().untyped_storage()


def is_blank(value: object) -> bool:
    part = local(value) if isinstance(value, Tensor) else None
    return isinstance(part, BlankTensor) and part.stored is None


def viewed(part: Tensor, view: Callable[[Tensor], Tensor]) -> Tensor:
    """A view of a rank's part, or a blank in its shape and dtype where the part is blank."""
    if not is_blank(part):
        return view(part)
    meta = torch.empty_strided(part.shape, part.stride(), dtype=part.dtype, device="meta")
    return BlankTensor(view(meta), part.device)


def unwrapped(value: Any, written: list[BlankTensor]) -> Any:
    """A checkpoint's entry as a load reads it: the data written into a blank, or else a blank.

    The blanks that were written into are appended to `written`.
    """
    part = local(value) if isinstance(value, Tensor) else None
    if not isinstance(part, BlankTensor) or part.stored is None:
        return value
    if not part.is_adopted and is_zero(part.stored):  # It was only read, as by torch.save.
        part.stored = None
        return value
    written.append(part)
    return like(part.stored, value)


def blank_like(tensor: Tensor, device: torch.device | None = None) -> Tensor:
    part = local(tensor)
    return like(BlankTensor(part, device or part.device), tensor)


def is_zero(tensor: Tensor) -> bool:
    return tensor.is_meta or is_blank(tensor) or not local(tensor).any()
