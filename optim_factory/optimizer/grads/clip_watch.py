"""Notices a trainer that clips before step(), and so overrules the optimizer's higher limit."""

from __future__ import annotations

import math

from optim_factory.errors import warn

_HITS = 5
_TOLERANCE = 1e-4


class ClipWatch:
    """Clipping shows as a ceiling: a round norm that is reached again and again, never passed."""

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
