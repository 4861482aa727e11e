"""What `ns_backend: auto` and `ns_dtype: auto` stand for in one run.

They go by the hardware, yet all ranks must choose alike, and a resumed run must go on as it began.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch

from optim_factory.config import MatrixKeys
from optim_factory.distributed.rank_group import RankGroup
from optim_kernels.backends.portable.backend import Backend
from optim_kernels.newton_schulz.iteration import NewtonSchulz


def newton_schulz_of(config: MatrixKeys, prefers_fast: bool = False) -> NewtonSchulz:
    dtype = None if config.ns_dtype == "auto" else getattr(torch, config.ns_dtype)
    steps, coefficients = config.ns_steps, config.ns_coefficients
    return NewtonSchulz.of(steps, coefficients, config.ns_backend, dtype, prefers_fast)


@dataclass
class AutoChoices:
    """Each is None until the run's first step, and from then on is part of its checkpoints.

    Attributes:
        fast: Whether `ns_backend: auto` takes `fast`, on any hardware that the run moves to.
        bfloat16: Whether `ns_dtype: auto` may use the bfloat16 of a CPU's vector units.
    """

    fast: bool | None = None
    bfloat16: bool | None = None

    def settle(self, backends: Sequence[Backend]) -> None:
        if self.fast is None:
            self.fast = all(backend.prefers_fast for backend in backends)
        if self.bfloat16 is None:
            self.bfloat16 = any(backend.has_fast_bfloat16 for backend in backends)

    def resolve(self, config: MatrixKeys, backend: Backend) -> NewtonSchulz:
        ns = newton_schulz_of(config, bool(self.fast))
        if ns.dtype is None and backend.has_fast_bfloat16 and not self.bfloat16:
            return ns._replace(dtype=torch.float32)
        return ns

    def saved(self) -> list[bool | None]:
        return [self.fast, self.bfloat16]

    def resume(self, saved: Sequence[bool | None] | None) -> None:
        """A checkpoint without them names its method in each group, and had no such bfloat16."""
        self.fast, self.bfloat16 = saved or (None, False)


def agree_on_hardware(backends: Iterable[Backend], ranks: RankGroup) -> None:
    """Takes from these back ends each preference that those of some other rank lack."""
    backends = list(backends)
    own = all(b.prefers_fast for b in backends), any(b.has_fast_bfloat16 for b in backends)
    fast, bfloat16 = map(all, zip(*ranks.share(own), strict=True))
    for backend in backends:
        backend.prefers_fast &= fast
        backend.has_fast_bfloat16 &= bfloat16
