"""What a plan holds: plain, immutable records."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class MatrixView:
    """How Muon reads a parameter as matrices."""

    out_dim: int = 0
    """The dimension that counts outputs: 0 for Linear and Conv, 1 where inputs come first."""
    stacked: bool = False
    """A 3-D stack of matrices along dimension 0; `out_dim` is then 1 or 2."""
    splits: tuple[int, ...] = ()
    """Sizes along `out_dim` of the separate matrices in a fused weight."""


@dataclass(frozen=True)
class ParamPlan:
    """What one trainable parameter gets, and why."""

    name: str
    shape: tuple[int, ...]
    group: str
    algorithm: str
    lr: float
    weight_decay: float | None
    """None where neither the optimizer's config nor a rule sets one."""
    reason: str
    matrix: MatrixView | None = None
    """Set exactly where `algorithm` is "muon"."""


@dataclass(frozen=True)
class RankLoad:
    """One rank's share of a Muon step."""

    matrices: int
    multiply_adds: int
    bytes_sent: int
    bytes_received: int


@dataclass(frozen=True)
class Plan:
    """Every trainable parameter by canonical name, in the model's order."""

    params: Mapping[str, ParamPlan]
    frozen: tuple[str, ...] = ()
    ranks: tuple[RankLoad, ...] = ()
    """Empty on one process and without Muon."""
