"""What must be equal on every rank for a step to mean the same."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from optim_factory.optimizers.options import Options
from optim_factory.optimizers.roster import Group, Roster

Ballot = dict[str, object]


def make_ballot(
    roster: Roster, groups: Sequence[Group], options: Options, resumed_at: int
) -> Ballot:
    """All that the host can read without waiting for a device."""
    ballot = roster.describe_gradients() | options.effective()
    ballot |= {"the parameters": roster.digest, "the step that was resumed from": resumed_at}
    for index, group in enumerate(groups):
        for key, value in group.items():
            if isinstance(value, Tensor) and value.is_cpu and value.numel() == 1:
                value = value.item()
            if key != "param_names" and _is_plain(value):
                ballot[f"group {index} {key}"] = value
    return ballot


def rates_on_device(groups: Sequence[Group], like: Tensor) -> Tensor:
    """The sum of the rates that it cannot."""
    rates = [g["lr"] for g in groups if isinstance(g.get("lr"), Tensor) and not g["lr"].is_cpu]
    total = torch.zeros_like(like)
    for rate in rates:
        total += rate.to(like).reshape(())
    return total


def _is_plain(value: object) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return isinstance(value, str | int | float)
