"""Zeros that take no memory until they are used, for the checkpoint of an unstepped optimizer.

Accelerate moves every optimizer's `state_dict()` to the device and loads it back, under FSDP2
before the model is sharded. DCP, though, needs tensors there that it can load into.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from optim_factory._compat import TO_COPY, StoragelessTensor, local, map_tensors

_COPIES = (TO_COPY, torch.ops.aten.clone.default)


class BlankTensor(StoragelessTensor):
    """A copy of it is blank too. Any other operator runs on the tensor that it stands for."""

    def __init__(
        self,
        like: Tensor,
        device: torch.device,
        find: Callable[[bool], Tensor | None] | None = None,
    ) -> None:
        """`find(allocate)` gives the optimizer's own tensor, or None while there is none."""
        self._find = find
        self._own: Tensor | None = None

    def materialize(self) -> Tensor:
        if self._own is None:
            self._own = self._find(True) if self._find else None
        if self._own is None:
            self._own = torch.zeros(self.shape, dtype=self.dtype, device=self.device)
        return self._own

    def existing(self) -> Tensor | None:
        return self._find(False) if self._own is None and self._find else self._own

    def viewed(self, view: Callable[[Tensor], Tensor]) -> BlankTensor:
        """A view that stays blank as long as this is."""

        def find(allocate: bool) -> Tensor | None:
            tensor = self.materialize() if allocate else self.existing()
            return None if tensor is None else view(tensor)

        return BlankTensor(
            view(torch.empty(self.shape, dtype=self.dtype, device="meta")), self.device, find
        )

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if operator in _COPIES and is_blank(args[0]):
            like = torch.empty(
                args[0].shape, dtype=kwargs.get("dtype", args[0].dtype), device="meta"
            )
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
    return isinstance(part, BlankTensor) and part.existing() is None


def backing(tensor: Tensor) -> Tensor:
    """The tensor that holds the data, where one does."""
    existing = tensor.existing() if isinstance(tensor, BlankTensor) else None
    return tensor if existing is None else existing
