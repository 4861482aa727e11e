"""Reads what `torch.optim.AdamW` and `torch.optim.Adam` saved, so that a run can switch to ours."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from optim_factory.errors import CheckpointError
from optim_factory.optimizers.checkpoint.format import Live, Saved, SavedParam, settings_of
from optim_factory.plan import named_parameters

_BACK_END_KEYS = ("foreach", "fused", "capturable", "differentiable")
_VARIANT_KEYS = ("amsgrad", "maximize")


def is_torch_adam(checkpoint: Mapping[str, Any]) -> bool:
    return all("amsgrad" in group for group in checkpoint["param_groups"])


def names_by_position(checkpoint: Mapping[str, Any], live: Live) -> list[list[str]]:
    """Names for parameters saved without: those of groups like ours, or of `model.parameters()`."""
    sizes = [len(group["params"]) for group in checkpoint["param_groups"]]
    if live.model is not None and len(sizes) == 1:
        params = named_parameters(live.model)
        for names in (list(params), [name for name, p in params.items() if p.requires_grad]):
            if len(names) == sizes[0]:
                return [names]
    ours = [len(group["params"]) for group in live.groups]
    if sizes != ours:
        raise CheckpointError(
            f"The checkpoint names no parameters, and its groups have the sizes {sizes} where "
            f"these have {ours}. Configure the same groups, or add `param_names` to each saved one."
        )
    return [[m.name for m in live.members if m.group == index] for index in range(len(ours))]


def read(checkpoint: Mapping[str, Any], names: Sequence[Sequence[str]], live: Live) -> Saved:
    trained = {member.name for member in live.members}
    params, algorithm = {}, live.algorithm if live.algorithm == "adam" else "adamw"
    for group, group_names in zip(checkpoint["param_groups"], names, strict=True):
        settings = settings_of(group)
        for key in _BACK_END_KEYS:
            settings.pop(key, None)
        for key in _VARIANT_KEYS:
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
