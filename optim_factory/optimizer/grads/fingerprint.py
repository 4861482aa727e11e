"""What must be equal on every rank for a step to mean the same."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from optim_factory.optimizer.options import Options
from optim_factory.optimizer.params.table import Group, ParamTable
from optim_factory.optimizer.timeline import Timeline

Fingerprint = dict[str, object]


def rank_fingerprint(
    table: ParamTable,
    grads: Sequence[Tensor | None],
    groups: Sequence[Group],
    options: Options,
    timeline: Timeline,
    resumed_at: int,
) -> Fingerprint:
    """This rank's settings, as far as the host can read them without waiting for a device."""
    facts = table.describe_gradients(grads) | options.effective()
    facts["the parameters"] = table.digest
    if timeline.has_stages or options.track_stats:
        facts["the update that the run is at"] = timeline.update
        facts["track_stats"] = options.track_stats
    if not table.has_flat:  # A rank may hold none of the parameters that have had the most steps.
        facts["the step that was resumed from"] = resumed_at
    for index, group in enumerate(groups):
        for key, value in group.items():
            if isinstance(value, Tensor) and value.is_cpu and value.numel() == 1:
                value = value.item()
            if key not in ("param_names", "optim_factory") and _is_plain(value):
                facts[f"group {index} {key}"] = value
    return facts


def rates_on_device(groups: Sequence[Group], like: Tensor) -> Tensor:
    """Sum of the lrs held on the device, which the fingerprint leaves out."""
    rates = [g["lr"] for g in groups if isinstance(g.get("lr"), Tensor) and not g["lr"].is_cpu]
    total = torch.zeros_like(like)
    for rate in rates:
        total += rate.to(like).reshape(())
    return total


def _is_plain(value: object) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return isinstance(value, str | int | float)
