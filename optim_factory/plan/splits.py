"""Cuts Muon's fused weights into their matrices, as `splits` says."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace
from itertools import groupby

from optim_factory.config import MatrixKeys, SplitConfig
from optim_factory.config.provenance import origins_of
from optim_factory.errors import ConfigError, listed, logger
from optim_factory.plan.matching import Candidates, by_regex
from optim_factory.plan.records import MatrixView
from optim_factory.plan.routing import Route
from optim_factory.plan.structure.fused import find_fused, has_outputs, head_size
from optim_factory.plan.structure.roles import Structure
from optim_factory.plan.structure.tree import Param
from optim_factory.plan.table import examples


class Splitter:
    """Applies the entries of `splits` in turn to `routes`. The first that cuts a weight wins."""

    def __init__(self, routes: dict[Param, Route], structure: Structure, pool: Candidates) -> None:
        self._routes, self._structure, self._pool = routes, structure, pool
        self._unconfirmed: set[Param] = set()
        """The projections that `per_head` matched, and whose heads it could not count."""

    def apply(self, config: MatrixKeys) -> list[str]:
        """Returns a note for each kind of weight that looks fused and stays whole."""
        entries = [config.splits] if isinstance(config.splits, str) else config.splits
        for index, entry in enumerate(entries):
            if isinstance(entry, str):
                # Other frameworks split where they can, so in their files no cut is no mistake.
                self._cut_fused(may_be_none=bool(origins_of(config)["splits",].reading))
            else:
                self._cut_matches(f"optimizer.splits[{index}]", entry)
        left: dict[str, list[str]] = defaultdict(list)
        for param in self._whole(self._pool.trainable):
            if fused := find_fused(param, self._structure):
                why = "`splits: auto` would cut it" if fused.sizes else fused.what
                left[f"looks fused, and {why}"].append(param.name)
            elif param in self._unconfirmed:
                left["stays whole, as the number of heads confirms no cut"].append(param.name)
        return [f"{why}: {examples(names)}" for why, names in left.items()]

    def _whole(self, params: list[Param]) -> dict[Param, MatrixView]:
        return {p: view for p in params if (view := self._routes[p].matrix) and not view.splits}

    def _cut(self, param: Param, view: MatrixView, how: str = "", guess: str = "") -> None:
        route = self._routes[param]
        reason = f"{route.reason}, split in {len(view.splits)}"
        if how:
            runs = ((size, len(list(run))) for size, run in groupby(view.splits))
            sizes = (f"{n} x {size}" if n > 3 else " + ".join([str(size)] * n) for size, n in runs)
            reason += f" ({how}: {' + '.join(sizes)})"
        self._routes[param] = Route(view, reason, route.guess or guess)

    def _cut_fused(self, *, may_be_none: bool) -> None:
        """Applies `auto`. It is an error if weights look fused and none of them can be cut."""
        whole = self._whole(self._pool.trainable)
        found = {p: fused for p in whole if (fused := find_fused(p, self._structure))}
        for param, fused in found.items():
            if fused.sizes:
                view = replace(whole[param], splits=fused.sizes)
                self._cut(param, view, fused.what, fused.guess)
        if may_be_none or not self._pool.strict or any(fused.sizes for fused in found.values()):
            return
        if not found:
            logger.info("`splits: auto` finds no fused weight left to cut among Muon's matrices.")
            return
        param, fused = next(iter(found.items()))
        problem = f"cannot cut any fused weight, such as {param.name}: {fused.what}"
        fix = "Remove it, or name the weight and its parts: {match: ..., sizes: [...]}."
        self._pool.refuse_unused(
            ConfigError(problem, fix=fix, key="optimizer.splits", value="auto")
        )

    def _cut_matches(self, key: str, split: SplitConfig) -> None:
        whole = self._whole(by_regex(self._pool.trainable, split.match))
        if self._pool.strict and not whole:
            by = "parameters that AdamW or an earlier split took"
            fix = "Name a Muon matrix, or send this one to Muon with muon_include."
            raise self._pool.dead_regex(f"{key}.match", split.match, by, fix)
        views = {p: view for p, view in whole.items() if has_outputs(p, p.shape[view.out_dim])}
        if self._pool.strict and not views:
            problem = (
                f"matches only the input matrices of adapters ({listed(p.name for p in whole)})"
            )
            fix = "Match the adapted layer."
            error = ConfigError(problem, fix=fix, key=f"{key}.match", value=split.match)
            self._pool.refuse_unused(error)
        is_sized = bool(split.sizes or split.parts)
        if is_sized:
            views = {p: self._as_stated(key, split, p, view) for p, view in views.items()}
        if split.per_head:
            views = self._by_head(f"{key}.per_head", views, is_sized=is_sized)
        for param, view in views.items():
            self._cut(param, view, "heads" if split.per_head else "")

    def _as_stated(
        self, key: str, split: SplitConfig, param: Param, view: MatrixView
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
        _, known = self._structure.view(param)
        if not known and sum(sizes) == param.shape[-1] and len(param.shape) == 2 + view.stacked:
            # The sizes show that a bare tensor has its outputs last.
            return replace(view, out_dim=len(param.shape) - 1, splits=sizes)
        problem = f"sums to {sum(sizes)}, but {param.name} {param.shape} has {outputs} outputs"
        fix = f"Make the sizes sum to {outputs}, or narrow `match`."
        raise ConfigError(problem, fix=fix, key=f"{key}.sizes", value=split.sizes)

    def _by_head(
        self, key: str, views: dict[Param, MatrixView], *, is_sized: bool
    ) -> dict[Param, MatrixView]:
        """The views of the weights whose outputs are attention heads, cut at each head."""
        cut = {}
        for param, view in views.items():
            size = head_size(param, self._structure, by_name=not is_sized)
            parts = view.splits or (param.shape[view.out_dim],)
            if size and any(part % size for part in parts):
                problem = f"heads of size {size} do not fill the parts {parts} of {param.name}"
                raise ConfigError(problem, fix="Correct the sizes.", key=key, value=True)
            if size:
                cut[param] = replace(view, splits=(size,) * (sum(parts) // size))
            elif size == 0:
                self._unconfirmed.add(param)
        missed = [param.name for param in views if param not in cut]
        if missed and (is_sized or (self._pool.strict and not cut)):
            raise ConfigError(
                f"finds no attention heads in {examples(missed)}",
                fix="Match a projection of queries, keys or values whose module has `num_heads`, "
                "or give the number of heads as `parts`, without per_head.",
                key=key,
                value=True,
            )
        return cut
