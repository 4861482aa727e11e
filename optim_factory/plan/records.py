"""What a plan holds: plain, immutable records."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

BASE_GROUP = "base"


@dataclass(frozen=True)
class MatrixView:
    """How a matrix rule reads a parameter as matrices."""

    out_dim: int = 0
    """The dimension that counts outputs: 0 for Linear and Conv, 1 where inputs come first.

    Without `stacked`, all other dimensions together count the inputs.
    """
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
    """Set exactly where a matrix rule takes the parameter."""
    aliases: tuple[str, ...] = ()
    """The other names of a tied weight."""
    depth: int | None = None
    """The power of `layer_decay` in `lr`; None without that key."""
    guessed: bool = False
    """Whether the model's structure left a choice open. `reason` says which."""
    settings: tuple[tuple[str, Any], ...] = ()
    """The keys of the rule that its group sets, by their names in `param_groups`."""
    own_decay: bool = False
    """Whether a no-decay rule or its group sets its `weight_decay`, which no ramp then changes."""
    decay_scale: float = 1.0
    """The factor from `width` that is part of `weight_decay`. It multiplies a ramp's values too."""
    start_step: int = 0
    """The first update that it takes part in."""
    stop_step: int | None = None
    """The group stops training at this update."""


class ParamPlans(Mapping[str, ParamPlan]):
    """A read-only mapping that lists each parameter once and finds it by any of its names."""

    def __init__(self, params: Iterable[ParamPlan]) -> None:
        self._by_name = {param.name: param for param in params}
        self._by_alias = {
            alias: param for param in self._by_name.values() for alias in param.aliases
        }

    def __getitem__(self, name: str) -> ParamPlan:
        return self._by_name.get(name) or self._by_alias[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._by_name)

    def __len__(self) -> int:
        return len(self._by_name)

    def __hash__(self) -> int:
        return hash(frozenset(self._by_name))

    def __repr__(self) -> str:
        return f"ParamPlans({list(self._by_name.values())})"


@dataclass(frozen=True)
class RankLoad:
    """One rank's share of a Muon step."""

    matrices: int
    multiply_adds: int
    bytes_sent: int
    bytes_received: int
