"""How gradients are clipped: which ones share a norm, and the factor that each norm gives."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from optim_factory.errors import warn
from optim_factory.optimizer.options import Options

_HITS = 5
_TOLERANCE = 1e-4


class Scopes(NamedTuple):
    """The sets of parameter groups whose gradients are clipped together: one or two."""

    number: int
    of_group: Sequence[int]


def scopes(options: Options, holds_matrices: Sequence[bool]) -> Scopes:
    if options.clip_scope == "algorithm":
        return Scopes(2, list(map(int, holds_matrices)))
    return Scopes(1, [0] * len(holds_matrices))


def factors(options: Options, norms: Tensor) -> Tensor | None:
    """From each scope's unscaled norm, the factor on its gradients. None if nothing is clipped."""
    if options.max_grad_norm > 0:
        return (options.max_grad_norm / (norms + 1e-6)).clamp_max(1.0)
    return None


class ClipWatch:
    """Notices a trainer that clips before `step()`, and so overrules our higher limit.

    That shows as a ceiling: a round norm that is reached again and again, and never passed.
    """

    def __init__(self) -> None:
        self.limit = 0.0
        self._ceiling = 0.0
        self._hits = 0

    def observe(self, norm: float) -> None:
        if not math.isclose(norm, self._ceiling, rel_tol=_TOLERANCE):
            if norm < self._ceiling:
                return
            self._ceiling, self._hits = norm, 0
        self._hits += 1
        if self._hits != _HITS:
            return
        ceiling = float(f"{norm:.2g}")
        if 0 < ceiling < self.limit and math.isclose(norm, ceiling, rel_tol=_TOLERANCE):
            warn(
                f"The gradients seem to arrive clipped to {ceiling:g}, so max_grad_norm = "
                f"{self.limit:g} has no effect. Turn the trainer's clipping off: max_grad_norm=0 "
                "in TrainingArguments, no gradient_clip_val, no clip_grad_norm_."
            )
