"""Reads what `torch.optim.AdamW` and `torch.optim.Adam` saved, so that a run can switch to ours."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from optim_factory.engine.checkpoint.format import Live, Saved, SavedParam, settings_of
from optim_factory.errors import CheckpointError

_BACK_END_KEYS = ("foreach", "fused", "capturable", "differentiable")
TORCH_VARIANTS = ("amsgrad", "maximize")


def is_torch_adam(checkpoint: Mapping[str, Any]) -> bool:
    return all("amsgrad" in group for group in checkpoint["param_groups"])


def read(checkpoint: Mapping[str, Any], names: Sequence[Sequence[str]], live: Live) -> Saved:
    trained = {info.name for info in live.params}
    params, algorithm = {}, live.algorithm if live.algorithm == "adam" else "adamw"
    for group, group_names in zip(checkpoint["param_groups"], names, strict=True):
        settings = settings_of(group)
        for key in _BACK_END_KEYS:
            settings.pop(key, None)
        for key in TORCH_VARIANTS:
            if settings.pop(key, False):
                raise CheckpointError(f"The checkpoint uses {key}=True, which no rule here has.")
        decoupled = settings.pop("decoupled_weight_decay", algorithm == "adamw")
        if settings["weight_decay"] and decoupled != (live.algorithm != "adam"):
            algorithm = "adamw" if decoupled else "adam"
        for key, name in zip(group["params"], group_names, strict=True):
            # torch has no state for a parameter that never had a gradient, such as a frozen one.
            state = checkpoint["state"].get(key, {})
            if state or name in trained:
                params[name] = SavedParam(settings, state)
    return Saved(algorithm, params, {}, foreign=True)
