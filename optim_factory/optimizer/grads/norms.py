"""This rank's share of the L2 norm of the gradients."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from optim_factory.optimizer.grads.clipping import Scopes
from optim_factory.optimizer.params.table import ParamTable
from optim_kernels.ops.lists import pick, where_none, without


def local_norms(table: ParamTable, grads: Sequence[Tensor | None], scopes: Scopes) -> Tensor:
    """One norm for each scope. Without `grads` they are zero."""
    if scopes.number == 1:
        return _local_norm(table, grads).reshape(1)
    pairs = [(scopes.of_group[p.group], grad) for p, grad in zip(table.params, grads, strict=False)]
    parts = ([grad if own == n else None for own, grad in pairs] for n in range(scopes.number))
    return torch.stack([_local_norm(table, part) for part in parts])


def local_norm_of_each(table: ParamTable, grads: Sequence[Any]) -> Tensor:
    """One norm for each parameter. It is zero without a gradient, or without `grads`."""
    norms = [torch.zeros((), dtype=table.wide, device=table.home)] * len(table.params)
    for device, replicas, indices in _batches(table, grads):
        each = _share(table, table.backend(device).norm_of_each(pick(grads, indices)), replicas)
        if len(indices) == len(norms):
            return each
        for index, norm in zip(indices, each.unbind(), strict=True):
            norms[index] = norm
    return torch.stack(norms)


def combined(norms: Tensor) -> Tensor:
    """The norm of several norms, which lie along the last dimension."""
    peak = norms.amax(-1).clamp(1.0, torch.finfo(norms.dtype).max)  # So that no square overflows.
    return peak * (norms / peak.unsqueeze(-1)).square().sum(-1).sqrt()


def _local_norm(table: ParamTable, grads: Sequence[Any]) -> Tensor:
    norms = [
        _share(table, table.backend(device).norm(pick(grads, indices)), replicas)
        for device, replicas, indices in _batches(table, grads)
    ]
    if len(norms) > 1:
        return combined(torch.stack(norms))
    return norms[0] if norms else torch.zeros((), dtype=table.wide, device=table.home)


def _batches(
    table: ParamTable, grads: Sequence[Any]
) -> Iterator[tuple[torch.device, int, Sequence[int]]]:
    """A device, a number of replicas, and the parameters with both that have a gradient."""
    absent = where_none(grads)
    for (device, replicas), indices in table.by_replication.items() if grads else ():
        if present := without(indices, absent):
            yield device, replicas, present


def _share(table: ParamTable, norm: Tensor, replicas: int) -> Tensor:
    """An element that r ranks hold counts 1/r on each.

    Every replica reads its own copy, so an overflow on any one of them is seen.
    """
    norm, weight = norm.to(table.home).to(table.wide), float(replicas**-0.5)
    return norm if replicas == 1 else norm * weight
