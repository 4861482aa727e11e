"""Which parameters Muon takes, and how it reads them as matrices."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from optim_factory.config import MatrixKeys, SplitConfig
from optim_factory.errors import ConfigError, listed
from optim_factory.plan.matching import Candidates, by_regex, shadowed
from optim_factory.plan.records import MatrixView
from optim_factory.plan.roles import Structure
from optim_factory.plan.tree import Param


class Route(NamedTuple):
    """Muon takes a parameter with a `matrix`; AdamW takes one without."""

    matrix: MatrixView | None
    reason: str
    guess: str = ""


def route(config: MatrixKeys, structure: Structure, pool: Candidates) -> dict[Param, Route]:
    routes = {}
    for param in pool.trainable:
        role = structure.role(param)
        routes[param] = Route(role.matrix, role.what, role.guess)
    routes.update(_overruled(config, structure, pool))
    for index, split in enumerate(config.splits):
        key = f"optimizer.splits[{index}]"
        matches = by_regex(pool.trainable, split.match)
        whole = {p: view for p in matches if (view := routes[p].matrix) and not view.splits}
        if pool.strict and not whole:
            by = "parameters that AdamW or an earlier split took"
            fix = "Name a Muon matrix, or send this one to Muon with muon_include."
            raise _dead(f"{key}.match", split.match, matches, by, fix, pool)
        for param, view in whole.items():
            view = _split(key, split, param, view, known=structure.view(param)[1])
            reason = f"{routes[param].reason}, split in {len(view.splits)}"
            routes[param] = Route(view, reason, routes[param].guess)
    if pool.strict and not any(route.matrix for route in routes.values()):
        roles = dict.fromkeys(route.reason for route in routes.values())
        raise ConfigError(
            f"Muon has no matrix to train, as AdamW takes every parameter ({listed(roles)})",
            fix="Use optimizer_type: adamw, or name a matrix in muon_include.",
            key="optimizer.optimizer_type",
            value=config.optimizer_type,
        )
    return routes


def _overruled(config: MatrixKeys, structure: Structure, pool: Candidates) -> dict[Param, Route]:
    """The routes that the config sets itself. Exclusion wins."""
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
            raise _dead(f"optimizer.muon_include[{index}]", pattern, matches, by, fix, pool)
        included.update({p: Route(structure.view(p)[0], "muon_include") for p in matrices})
    return included | excluded


def _split(
    key: str, split: SplitConfig, param: Param, view: MatrixView, *, known: bool
) -> MatrixView:
    outputs = param.shape[view.out_dim]
    if split.parts:
        if outputs % split.parts:
            problem = f"does not divide the {outputs} outputs of {param.name} {param.shape}"
            fix = "Give `sizes` for unequal matrices, or narrow `match`."
            raise ConfigError(problem, fix=fix, key=f"{key}.parts", value=split.parts)
        return replace(view, splits=(outputs // split.parts,) * split.parts)
    sizes = tuple(split.sizes or ())
    if sum(sizes) == outputs:
        return replace(view, splits=sizes)
    if not known and sum(sizes) == param.shape[-1] and len(param.shape) == 2 + view.stacked:
        # The sizes show that a bare tensor has its outputs last.
        return replace(view, out_dim=len(param.shape) - 1, splits=sizes)
    problem = f"sums to {sum(sizes)}, but {param.name} {param.shape} has {outputs} outputs"
    fix = f"Make the sizes sum to {outputs}, or narrow `match`."
    raise ConfigError(problem, fix=fix, key=f"{key}.sizes", value=split.sizes)


def _dead(
    key: str, pattern: str, matches: list[Param], by: str, fix: str, pool: Candidates
) -> ConfigError:
    return shadowed(key, pattern, matches, by, fix) if matches else pool.dead_regex(key, pattern)
