"""Redistributes DTensor gradients whose placements differ from their parameters'."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from itertools import compress, count
from operator import is_not
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from optim_factory._compat import all_specs, local
from optim_factory.distributed.layouts import is_dtensor, like


class GradientPlacer:
    """Sequence parallelism leaves every norm layer a `Partial` gradient. One all-reduce sums them.

    A parameter stays in that all-reduce even without a gradient, so that all ranks send one size.
    """

    def __init__(self, params: Sequence[Tensor]) -> None:
        self._params = params
        self._accepted: list[Any] = [None] * len(params)
        """The spec of each parameter's last well-placed gradient. DTensor reuses its specs."""
        self._partial: dict[int, tuple[Any, ...]] = {}

    def place(self, grads: list[Tensor | None]) -> None:
        """Changes the list so that every gradient is placed like its parameter."""
        unsummed, specs = {}, all_specs(grads)
        for index in compress(count(), map(is_not, specs, self._accepted)):
            param, grad = self._params[index], grads[index]
            if not (is_dtensor(param) and is_dtensor(grad)) or grad.placements == param.placements:
                self._accepted[index] = specs[index]
                continue
            pairs = list(zip(param.placements, grad.placements, strict=True))
            dims = tuple(dim for dim, (wanted, found) in enumerate(pairs) if wanted != found)
            if all(pairs[d][0].is_replicate() and _is_unsummed(pairs[d][1]) for d in dims):
                wide = torch.promote_types(param.dtype, torch.float32)
                self._partial[index], unsummed[index] = (param.device_mesh, dims, wide), local(grad)
            else:
                grads[index] = grad.redistribute(placements=param.placements)

        together = defaultdict(list)
        for index in sorted(self._partial):
            together[self._partial[index]].append(index)
        for (mesh, dims, wide), indices in together.items():
            parts = [unsummed.get(index, local(self._params[index])) for index in indices]
            packed = torch.cat([part.flatten().to(wide) for part in parts])
            for dim in dims:
                dist.all_reduce(packed, group=mesh.get_group(dim))
            sums = packed.split([part.numel() for part in parts])
            for index, part, summed in zip(indices, parts, sums, strict=True):
                if index in unsummed:
                    grads[index] = like(summed.view(part.shape).to(part.dtype), self._params[index])


def _is_unsummed(placement: Any) -> bool:
    # torch 2.6's `is_partial` takes no argument.
    return bool(placement.is_partial() and placement.reduce_op == "sum")
