"""Reads what torch's `AdamW`, `Adam` and `Muon` saved, so that a run can switch to ours."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from optim_factory.checkpoint.contents import Live, Record, Saved, SavedGroup, SavedParam
from optim_factory.optimizer.params.groups import settings_of
from optim_factory.optimizer.params.table import Group
from optim_factory.optimizer.params.torch_keys import SWITCHES, translate_muon
from optim_factory.optimizer.state.specs import State

_BACK_END_KEYS = ("foreach", "fused", "capturable", "differentiable")


def is_torchs(groups: Sequence[Group]) -> bool:
    return any(all(key in group for group in groups) for key in ("amsgrad", "adjust_lr_fn"))


def read(
    states: Mapping[Any, State], groups: Sequence[Group], names: Sequence[Sequence[str]], live: Live
) -> Saved:
    trained = {info.name for info in live.params}
    params, algorithms = {}, set()
    for place, (group, group_names) in enumerate(zip(groups, names, strict=True)):
        is_muon = "adjust_lr_fn" in group
        algorithm, settings = _muon(group) if is_muon else _adam(group, live.algorithm)
        algorithms.add(algorithm)
        for key, name in zip(group["params"], group_names, strict=True):
            # torch has no state for a parameter that never had a gradient, such as a frozen one.
            state = states.get(key, {})
            if state and is_muon:
                state = _summed(state, settings["momentum"])
            if state or name in trained:
                params[name] = SavedParam(SavedGroup(settings, place=place), state)
    other = min(algorithms - {live.algorithm}, default=live.algorithm)
    return Saved(Record(other), params, is_torchs=True)


def _adam(group: Group, ours: str) -> tuple[str, Group]:
    """Without decay, Adam and AdamW are the same."""
    settings = {
        key: value
        for key, value in settings_of(group).items()
        if key not in _BACK_END_KEYS and (value or key not in SWITCHES)
    }
    decoupled = settings.pop("decoupled_weight_decay", ours != "adam")
    is_adam = not decoupled if settings["weight_decay"] else ours == "adam"
    return "adam" if is_adam else "adamw", settings


def _muon(group: Group) -> tuple[str, Group]:
    settings = translate_muon(settings_of(group))
    del settings["eps"]  # It guards torch's Newton-Schulz, and ours needs none.
    return "muon", {**settings, "algorithm": "muon"}


def _summed(state: State, momentum: float) -> State:
    """torch keeps a running mean of the gradients where we keep their sum, and counts no steps."""
    buffer = state["momentum_buffer"] / (1 - momentum)
    return {**state, "momentum_buffer": buffer, "step": torch.ones((), dtype=torch.int64)}
