"""The recent gradient norms, kept on the device, and whether a new one lies far above them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from optim_factory.config.optimizer import SkipSpikesConfig
from optim_factory.optimizer.params.table import digest

_ROUNDING = 1e-5  # Norms that a trainer has clipped are equal but for this, and have no deviation.


class SpikeWindow:
    def __init__(self, norms: Sequence[float] | Tensor = (), trained: int | None = None) -> None:
        self._norms = torch.as_tensor(norms, dtype=torch.float64, device="cpu")
        """Oldest first. NaN stands for one that is not known yet."""
        self._trained = trained
        """A digest of the names of the parameters that those norms were taken over."""
        self._names: list[str] = []

    def saved(self) -> dict[str, Any]:
        norms = [norm for norm in self._norms.tolist() if not math.isnan(norm)]
        return {"norms": norms, "trained": self._trained}

    def is_stale(self, names: list[str]) -> bool:
        """Whether other parameters train now than at the last call, as after unfreezing some."""
        if names == self._names:
            return False
        before, self._trained, self._names = self._trained, digest(sorted(names)), names
        return before != self._trained

    def is_spike(
        self, norm: Tensor, invalid: Tensor, reset: Tensor, config: SkipSpikesConfig
    ) -> Tensor:
        """Judges a norm, then adds it to the window even if it is a spike.

        So a lasting rise of the norm is accepted after a while. `invalid` norms are left out.
        """
        norms = self._norms[-config.window :].to(norm)
        if unknown := config.window - len(norms):
            norms = torch.cat([norms.new_full((unknown,), math.nan), norms])
        norms = norms.masked_fill(reset, math.nan)
        is_known = ~norms.isnan()
        count, known = is_known.sum(), norms.nan_to_num(0.0)
        mean = known.sum() / count
        deviation = (((known - mean) * is_known).square().sum() / (count - 1)).sqrt()
        limit = mean * (1 + _ROUNDING) + config.sigma * deviation
        moved = torch.cat([norms[1:], norm.reshape(1)])
        self._norms = torch.where(invalid | ~norm.isfinite(), norms, moved)
        return (2 * count >= config.window) & (norm > limit)
