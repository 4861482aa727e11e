"""Muon (Jordan et al., 2024) for matrices, with AdamW for the rest as groups of one optimizer."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

import torch
from torch.optim.optimizer import ParamsT

from optim_factory.config import DMuonConfig, MuonConfig, MuonKeys
from optim_factory.distributed.owners import Matrices, make_schedule
from optim_factory.distributed.wrapping import WHAT_WORKS
from optim_factory.optimizers.adamw import MOMENTS, adam_rule
from optim_factory.optimizers.options import OptionKeys
from optim_factory.optimizers.orthogonalizer import Orthogonalizer, Request
from optim_factory.optimizers.pipeline import Gates, Pipeline, Slots, rate
from optim_factory.optimizers.roster import Group, Roster
from optim_factory.plan import MatrixView
from optim_factory.registry import register_optimizer
from optim_kernels import rules
from optim_kernels.backend import Backend
from optim_kernels.coefficients import Coefficients
from optim_kernels.newton_schulz import Recipe, make_recipe
from optim_kernels.selection import select

if TYPE_CHECKING:
    from typing_extensions import Unpack

ALGORITHMS = ("muon", "adamw")


class Muon(Pipeline):
    """B ← μB + g; O = NS(g + μB with Nesterov, else B); w ← w(1 − lr·wd) − lr·s·O.

    A group's "algorithm" is "muon" or "adamw". Without that key, tensors of two or more dimensions
    go to Muon as (out, rest) matrices, embeddings too: only `build_optimizer` sees module roles.
    The arguments mean what the config keys mean, and `options` are those of `AdamW`.
    """

    algorithm = "muon"
    config_class = MuonConfig
    needs_whole_tensors = True
    _copied = ("_ns_dtype", "_ns_kernel", "_views")
    _assigned_for: object
    _orthogonalizers: dict[torch.device, Orthogonalizer]

    def __init__(
        self,
        params: ParamsT,
        lr: rules.Scalar = 1e-3,
        weight_decay: float = 0.0,
        momentum: float = 0.95,
        nesterov: bool = True,
        *,
        betas: tuple[float, float] = (0.9, 0.95),
        eps: float = 1e-8,
        ns_steps: int = 5,
        ns_backend: str = "gram",
        ns_coefficients: Coefficients = "default",
        ns_dtype: str = "auto",
        ns_kernel: str = "auto",
        update_scale: str = "match_adamw",
        matched_adamw_rms: float = 0.2,
        **options: Unpack[OptionKeys],
    ) -> None:
        # Not in the groups, where a checkpoint from another machine would overwrite them.
        checked = MuonConfig(ns_dtype=ns_dtype, ns_kernel=ns_kernel)
        self._ns_dtype, self._ns_kernel = checked.ns_dtype, checked.ns_kernel
        self._views: dict[str, MatrixView] = {}
        defaults = {
            "lr": lr,
            "weight_decay": weight_decay,
            "momentum": momentum,
            "nesterov": nesterov,
            "betas": tuple(betas),
            "eps": eps,
            "ns_steps": ns_steps,
            "ns_backend": ns_backend,
            "ns_coefficients": ns_coefficients,
            "update_scale": update_scale,
            "matched_adamw_rms": matched_adamw_rms,
        }
        super().__init__(params, defaults, **options)

    def moments(self, group: Group) -> tuple[str, ...]:
        return ("momentum_buffer",) if group["algorithm"] == "muon" else MOMENTS

    def rule(self, group: Group, lr: rules.Scalar) -> rules.Adam:
        return adam_rule(group, lr)

    def _update(self, roster: Roster, slots: Slots, gates: Gates) -> None:
        groups = self.param_groups
        requests = {
            (index, device): Request(
                rules.Muon(rate(g, device), g["momentum"], g["nesterov"], g["weight_decay"]),
                recipe(g, self._ns_dtype),
                g["matched_adamw_rms"] if g["update_scale"] == "match_adamw" else None,
            )
            for index, g in enumerate(groups)
            for device in gates
            if g["algorithm"] == "muon"
        }
        matrices, rest = {}, []
        for member, slot in slots:
            if request := requests.get((member.group, member.device)):
                matrices[member.name] = slot, request
            else:
                rest.append((member, slot))
        super()._update(roster, rest, gates)
        for device, gate in gates.items():
            with torch.autocast(device.type, enabled=False):
                self._orthogonalizer(roster, device).step(matrices, gate)

    def _orthogonalizer(self, roster: Roster, device: torch.device) -> Orthogonalizer:
        """Owners are assigned once for each roster and routing."""
        algorithms = [group["algorithm"] for group in self.param_groups]
        if self._assigned_for != (roster, algorithms):
            self._assigned_for, self._orthogonalizers = (roster, algorithms), {}
        if device not in self._orthogonalizers:
            matrices = {
                m.name: Matrices(
                    m.shape,
                    self._views.get(m.name, MatrixView()),
                    recipe(self.param_groups[m.group], self._ns_dtype),
                    m.layout,
                )
                for m in roster.members
                if m.device == device and algorithms[m.group] == "muon"
            }
            schedule = make_schedule(matrices, roster.backend(device))
            self._orthogonalizers[device] = Orthogonalizer(schedule, roster, device)
        return self._orthogonalizers[device]

    def _forget_bindings(self) -> None:
        super()._forget_bindings()
        self._assigned_for, self._orthogonalizers = None, {}

    def _select(self, device: torch.device) -> Backend:
        return select(device, self._ns_kernel)

    def _route(self, groups: Iterable[Group]) -> Iterator[Group]:
        for group in groups:
            views = group.pop("matrices", ())
            self._views.update(zip(group.get("param_names", ()), views, strict=False))
            if "algorithm" in group or not group["params"]:
                yield {"algorithm": "muon", **group}
                continue
            for algorithm in ALGORITHMS:
                chosen = [(p.ndim > 1) == (algorithm == "muon") for p in group["params"]]
                lists = {"params", "param_names"} & group.keys()
                if any(chosen):
                    half = {key: list(itertools.compress(group[key], chosen)) for key in lists}
                    yield {**group, **half, "algorithm": algorithm}

    def _validate(self, group: Group, held: set[int]) -> None:
        super()._validate(group, held)
        if group["algorithm"] not in ALGORITHMS:
            raise ValueError(f"A group's algorithm is in {ALGORITHMS}, not {group['algorithm']!r}.")
        _refuse_vectors(group)

    def _check(self, roster: Roster) -> None:
        super()._check(roster)
        for group in self.param_groups:
            _refuse_vectors(group)

    def _describe_views(self) -> dict[str, str]:
        return {
            name: f"out_dim={view.out_dim} stacked={view.stacked} splits={list(view.splits)}"
            for name, view in self._views.items()
        }

    def _describe(self) -> dict[str, object]:
        views = {f"the matrices of {name}": view for name, view in self._describe_views().items()}
        return {**super()._describe(), "ns_dtype": self._ns_dtype, **views}

    def _meet_peers(self, roster: Roster) -> None:
        super()._meet_peers(roster)
        assert roster.peers
        # `auto` goes by the hardware, and an update's dtype is that of its bucket.
        large = recipe(self.defaults, self._ns_dtype), 4096, 4096
        if len(set(roster.peers.share(str(roster.backend(roster.home).ns_dtype(*large))))) > 1:
            self._ns_dtype = "float32"


def recipe(settings: Group, ns_dtype: str) -> Recipe:
    dtype = None if ns_dtype == "auto" else getattr(torch, ns_dtype)
    return make_recipe(
        settings["ns_steps"], settings["ns_coefficients"], settings["ns_backend"], dtype
    )


def _refuse_vectors(group: Group) -> None:
    if group["algorithm"] == "muon" and any(param.ndim < 2 for param in group["params"]):
        raise ValueError(
            "A Muon group holds a vector or a scalar: give it to a group whose algorithm is "
            f"'adamw'. If a wrapper has flattened it, that cannot work. {WHAT_WORKS}"
        )


@register_optimizer("muon")
def build(groups: list[Group], config: MuonConfig) -> Muon:
    return _build(groups, config, config.weight_decay, config.betas, config.eps)


@register_optimizer("dmuon")
def build_dmuon(groups: list[Group], config: DMuonConfig) -> Muon:
    return _build(groups, config, config.muon_weight_decay, config.adamw_betas, config.adamw_eps)


def _build(
    groups: list[Group], config: MuonKeys, decay: float, betas: tuple[float, float], eps: float
) -> Muon:
    return Muon(
        groups,
        config.learning_rate,
        decay,
        config.momentum,
        config.nesterov,
        betas=betas,
        eps=eps,
        ns_steps=config.ns_steps,
        ns_backend=config.ns_backend,
        ns_coefficients=config.ns_coefficients,
        ns_dtype=config.ns_dtype,
        ns_kernel=config.ns_kernel,
        update_scale=config.update_scale,
        matched_adamw_rms=config.matched_adamw_rms,
    )
