"""The tile sizes of the symmetric product. They depend on the shape, never on the batch size."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple


class Tiling(NamedTuple):
    rows: int
    cols: int
    depth: int
    """How much of the inner dimension one stage loads."""
    warps: int
    stages: int
    group: int
    """Programs run down this many rows of tiles before they move right, sharing loads in L2."""


Tilings = Mapping[tuple[int, int], Tiling | None]
"""(n, k) of an n × n product over k → its tiling, or None where the vendor's GEMM is faster."""

DEFAULT = Tiling(rows=128, cols=128, depth=64, warps=4, stages=3, group=8)

TUNED: dict[tuple[int, int], Tilings] = {}
"""By compute capability. `make gpu-check` prints the entry for its GPU."""


def for_gpu(capability: tuple[int, int]) -> Tilings:
    return TUNED.get(capability) or {(1, 1): DEFAULT}


def nearest(tilings: Tilings, n: int, k: int) -> Tiling | None:
    """The tiling of the listed shape that is nearest to (n, k) on a log scale."""
    shape = min(tilings, key=lambda each: math.hypot(math.log(each[0] / n), math.log(each[1] / k)))
    return tilings[shape]
