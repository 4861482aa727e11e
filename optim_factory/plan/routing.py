"""Which parameters Muon takes, and how it reads them as matrices."""

from __future__ import annotations

from typing import NamedTuple

from optim_factory.config import MatrixKeys
from optim_factory.errors import ConfigError, listed
from optim_factory.plan.matching import Candidates, by_regex
from optim_factory.plan.records import MatrixView
from optim_factory.plan.structure.roles import Structure
from optim_factory.plan.structure.tree import Param


class Route(NamedTuple):
    """Muon takes a parameter with a `matrix`; AdamW takes one without."""

    matrix: MatrixView | None
    reason: str
    guess: str = ""


def route(config: MatrixKeys, structure: Structure, pool: Candidates) -> dict[Param, Route]:
    roles = {param: structure.role(param) for param in pool.trainable}
    routes = {param: Route(role.matrix, role.what, role.guess) for param, role in roles.items()}
    routes.update(_overruled(config, structure, pool))
    if pool.strict and not any(route.matrix for route in routes.values()):
        reasons = dict.fromkeys(route.reason for route in routes.values())
        raise ConfigError(
            f"Muon has no matrix to train, as AdamW takes every parameter ({listed(reasons)})",
            fix="Use optimizer_type: adamw, or name a matrix in muon_include.",
            key="optimizer.optimizer_type",
            value=config.optimizer_type,
        )
    return routes


def _overruled(config: MatrixKeys, structure: Structure, pool: Candidates) -> dict[Param, Route]:
    """The routes from `muon_include` and `muon_exclude`. Exclusion wins."""
    excluded = {}
    for index, pattern in enumerate(config.muon_exclude):
        matches = by_regex(pool.trainable, pattern)
        if pool.strict and not matches:
            raise pool.dead_regex(f"optimizer.muon_exclude[{index}]", pattern)
        excluded.update(dict.fromkeys(matches, Route(None, "muon_exclude")))
    included = {}
    for index, pattern in enumerate(config.muon_include):
        matches = by_regex(pool.trainable, pattern)
        matrices = [p for p in matches if len(p.shape) > 1 and all(p.shape) and p not in excluded]
        if pool.strict and not matrices:
            by, fix = "vectors and excluded parameters", "Name a matrix, or remove the rule."
            raise pool.dead_regex(f"optimizer.muon_include[{index}]", pattern, by, fix)
        included.update({p: Route(structure.view(p)[0], "muon_include") for p in matrices})
    return included | excluded
