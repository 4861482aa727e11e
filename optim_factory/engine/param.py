"""One parameter as the engine sees it."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from optim_factory.distributed.boxes import Box
from optim_factory.distributed.layouts import Layout


class ParamInfo(NamedTuple):
    name: str
    param: Tensor
    group: int
    device: torch.device
    shape: tuple[int, ...]
    layout: Layout | None
    """None where no other rank holds any of it."""
    box: Box
    """The part that this rank holds."""

    @property
    def replicas(self) -> int:
        return self.layout.grid.replicas if self.layout else 1
