"""Times each tiling of the Triton product on this GPU, for `TUNED` in the Triton back end."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from triton.runtime.errors import OutOfResources
from triton.testing import do_bench

from optim_kernels.backends.portable import torch_ops
from optim_kernels.backends.portable.backend import DEVICE_BATCH_BYTES
from optim_kernels.backends.triton.symmetric import symmetric
from optim_kernels.backends.triton.tilings import DEFAULT, Tiling

# Rows, columns, depth, warps and stages. The ordering is an argument, so it needs no other build.
BUILDS = [
    (64, 64, 64, 4, 4),
    (64, 128, 64, 4, 4),
    (128, 128, 32, 4, 4),
    (128, 128, 64, 4, 3),
    (128, 128, 64, 4, 5),
    (128, 128, 64, 8, 4),
    (128, 128, 128, 8, 3),
    (128, 256, 32, 8, 4),
    (128, 256, 64, 8, 3),
    (128, 256, 64, 8, 4),
    (256, 128, 64, 8, 3),
]
CANDIDATES = [Tiling(*build, group) for build in BUILDS for group in (1, 4, 8, 16)]
SHAPES = [(n, k) for n in (4096, 2048, 1024, 512, 256, 8192) for k in (n, 7 * n // 2)]
"""The sides n and k, with the likeliest first."""

_MAX_BATCH = 64
_NOISE = 1.02  # A smaller gain is not worth another build.

Product = tuple[Tensor, Tensor, float, float]


class Timings(NamedTuple):
    milliseconds: dict[Tiling | None, float]
    """None stands for the vendor's GEMM and a mirror. A tiling too large for the GPU is absent."""
    wrong: list[Tiling]

    @property
    def best(self) -> Tiling | None:
        fastest = min(self.milliseconds, key=self.milliseconds.__getitem__)
        is_near = self.milliseconds.get(DEFAULT, math.inf) <= _NOISE * self.milliseconds[fastest]
        return DEFAULT if is_near else fastest


def products(count: int, n: int, k: int, device: torch.device) -> list[Product]:
    """Newton-Schulz's layouts, on small integers: every right answer has the same bits."""
    wide = torch.randint(-1, 2, (count, n, k), device=device, dtype=torch.float16)
    tall = wide.mT.contiguous()
    squares = [(wide, tall, 0.5, -3.0)] if n == k else []
    return [(wide, wide.mT, 0.5, 0.0), (tall.mT, tall, 0.5, 0.0), *squares]


def exact(a: Tensor, b: Tensor, alpha: float, beta: float) -> Tensor:
    full = alpha * (a.float() @ b.float()) + (beta * a.float() if beta else 0)
    return (full.tril() + full.tril(-1).mT).half()


def time_shape(n: int, k: int, device: torch.device) -> Timings:
    """All layouts together, on the batch that a step would make."""
    cases = products(max(1, min(_MAX_BATCH, DEVICE_BATCH_BYTES // (4 * n * k))), n, k, device)
    expected, timings = [exact(*case) for case in cases], Timings({}, [])
    for tiling in CANDIDATES:
        try:
            pairs = zip(cases, expected, strict=True)
            is_right = all(torch.equal(symmetric(*case, tiling), want) for case, want in pairs)
        except OutOfResources:
            continue
        if is_right:
            timings.milliseconds[tiling] = _time(functools.partial(symmetric, tiling=tiling), cases)
        else:
            timings.wrong.append(tiling)
    timings.milliseconds[None] = _time(torch_ops.symmetric, cases)
    return timings


def _time(product: Callable[..., Tensor], cases: Sequence[Product]) -> float:
    def run() -> None:
        for case in cases:
            product(*case)

    return float(do_bench(run, warmup=10, rep=40, return_mode="median"))


def entry(capability: tuple[int, int], found: Mapping[tuple[int, int], Timings]) -> list[str]:
    """The lines of Python that record these timings in `TUNED`."""
    rows = [f"    {shape}: {found[shape].best}," for shape in sorted(found)]
    return [f"TUNED[{capability[0]}, {capability[1]}] = {{", *rows, "}"]
