"""The ranks that step together, and the small collectives by which they stay in agreement."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from optim_factory._compat import device_types
from optim_factory.errors import listed
from optim_kernels.backends.devices import made_current

T = TypeVar("T")


class RankGroup:
    """Every method is a collective. All ranks get the same answer, or raise the same error."""

    def __init__(self, group: dist.ProcessGroup, device: torch.device) -> None:
        self.group, self.rank, self.size = group, group.rank(), group.size()
        served = device_types(group)
        # Offloaded parameters lie on the CPU, which NCCL and HCCL do not serve.
        self.device = device if device.type in served else torch.device(served[0])

    def gather(self, values: Tensor) -> Tensor:
        """Each rank's vector, as a row. float64 travels as pairs of float32."""
        sent = values.to(self.device).view(torch.float32)
        rows = sent.new_empty(self.size, len(sent))
        dist.all_gather(list(rows), sent, group=self.group)
        return rows.view(values.dtype).to(values.device)

    def totals(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Each tensor's sum over the ranks, in one all-reduce."""
        is_wide = self.device.type != "npu" and any(t.dtype == torch.float64 for t in tensors)
        dtype = torch.float64 if is_wide else torch.float32  # HCCL reduces no float64.
        packed = torch.cat([tensor.to(dtype).to(self.device).reshape(-1) for tensor in tensors])
        dist.all_reduce(packed, group=self.group)
        sums = packed.split([tensor.numel() for tensor in tensors])
        return [each.view(like.shape).to(like) for each, like in zip(sums, tensors, strict=True)]

    def share(self, value: T) -> list[T]:
        """Each rank's object. This waits for the device, so a routine step never calls it."""
        shared: list[Any] = [None] * self.size
        with made_current(self.device):  # NCCL takes the current one.
            dist.all_gather_object(shared, value, group=self.group)
        return shared

    def agree(self, facts: Mapping[str, object], fix: str) -> None:
        """Raises if any rank's `facts` differ from rank 0's, and lists the differences."""
        mine = {key: repr(value) for key, value in facts.items()}
        first, *others = self.share(mine)
        for rank, theirs in enumerate(others, 1):
            differences = [
                f"\n  {key}: {first.get(key, 'absent'):.200} on rank 0, "
                f"{theirs.get(key, 'absent'):.200} on rank {rank}"
                for key in {**first, **theirs}
                if first.get(key) != theirs.get(key)
            ]
            if differences:
                raise RuntimeError(f"The ranks disagree on{listed(differences)}\n{fix}")
