"""`clip_scope: parameter`: each parameter is clipped and skipped by its own gradient's norm."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import compress
from typing import NamedTuple

import torch
from torch import Tensor

from optim_factory.optimizer.grads import norms
from optim_factory.optimizer.params.table import ParamTable
from optim_kernels.ops.lists import pick
from optim_kernels.ops.operands import StepDecision

_AS_IS = StepDecision()


class Verdicts(NamedTuple):
    """What the gradient norms say of each parameter in a table. The tensors stay on the device."""

    names: list[str | None]
    """None for a parameter without a gradient."""
    local_norms: Tensor
    """This rank's share of each norm, before any unscaling."""
    scales: Tensor | None
    nonfinite: Tensor
    skips_nonfinite: bool

    def decisions(self, skip_all: Tensor | None = None) -> list[StepDecision]:
        """One for each parameter. Those that get the same object share a kernel call."""
        count, skips = len(self.names), self.nonfinite if self.skips_nonfinite else None
        if skip_all is not None:
            skips = skip_all.expand(count) if skips is None else skips | skip_all
        if self.scales is None and skips is None:
            return [_AS_IS] * count
        scales = None if self.scales is None else self.scales.float()
        if self.nonfinite.is_cpu:
            return _on_the_host(count, scales, skips)
        columns = ([None] * count if each is None else each.unbind() for each in (scales, skips))
        return list(map(StepDecision, *columns))


def _on_the_host(count: int, scales: Tensor | None, skips: Tensor | None) -> list[StepDecision]:
    """Only the parameters that are clipped or skipped get a decision of their own."""
    decisions = [_AS_IS] * count
    if scales is not None:
        for index in compress(range(count), (scales != 1).tolist()):
            decisions[index] = StepDecision(scales[index])
    if skips is not None:
        for index in compress(range(count), skips.tolist()):
            decisions[index] = StepDecision(skip=skips[index])
    return decisions


def whole_norms(table: ParamTable, grads: Sequence[Tensor | None]) -> tuple[Tensor, Tensor]:
    """Each gradient's norm over all of its shards, and this rank's share of each.

    The all-gather has a place for every shared parameter, with or without a gradient. So ranks that
    disagree on which gradients exist do not hang, and can report it.
    """
    shares = norms.local_norm_of_each(table, grads)
    if table.ranks and (shared := [i for i, info in enumerate(table.params) if info.layout]):
        wholes = list(shares.unbind())
        by_rank = table.ranks.gather(torch.stack(pick(wholes, shared)))
        for index, norm in zip(shared, norms.combined(by_rank.T.contiguous()), strict=True):
            wholes[index] = norm
        return torch.stack(wholes), shares
    return shares, shares
