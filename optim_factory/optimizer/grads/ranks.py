"""The all-gathers that give every rank the same norm, and check that all take the same step."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from optim_factory.distributed.rank_group import RankGroup
from optim_factory.optimizer.grads.norms import combined
from optim_factory.optimizer.grads.replicas import ReplicaWatch
from optim_factory.optimizer.options import Options
from optim_factory.optimizer.params.groups import RECORD
from optim_factory.optimizer.params.table import Group, ParamTable, digest
from optim_factory.optimizer.progress import Progress
from optim_factory.optimizer.run import AnyRun

Fingerprint = dict[str, object]
"""What must be equal on every rank for a step to mean the same."""

_SHARED_BY_NORM_GROUP = ("max_grad_norm", "skip_nonfinite", "clip_scope", "skip_spikes")
_FIX = (
    "Give every rank the same config, model, schedule and checkpoint, and a gradient for the same "
    "parameters (under DDP, set find_unused_parameters=True)."
)


class RankChecks:
    def __init__(self) -> None:
        self._mismatch: Fingerprint | None = None
        self._was_applied = True
        self._norm_group_agrees = False
        self._replicas = ReplicaWatch()

    def gather(
        self,
        ranks: RankGroup,
        norms: Tensor,
        skip: Tensor,
        fingerprint: Fingerprint,
        groups: Sequence[Group],
    ) -> tuple[Tensor, Tensor, Tensor]:
        """One all-gather: the global norms, whether to skip, and whether the ranks disagree."""
        lrs = _sum_of_device_lrs(groups, norms[0])
        facts = torch.stack([skip.to(norms), torch.full_like(lrs, digest(fingerprint)), lrs])
        # Always two norms, so that ranks with different scopes send as much and can report it.
        rows = ranks.gather(torch.cat([facts, norms.expand(2)]))
        ranks_differ = (rows[:, 1:3] != rows[0, 1:3]).any()
        fingerprint["the sum of the learning rates that are tensors"] = lrs
        skip = (rows[:, 0] > 0).any() | ranks_differ
        return _by_scope(rows[:, 3 : 3 + len(norms)]), skip, ranks_differ

    def gather_norm_group(
        self, table: ParamTable, options: Options, norms: Tensor, skip: Tensor, restarts: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """One all-gather in the `norm_group`, whose ranks hold other parameters."""
        assert table.norm_group
        if not self._norm_group_agrees:
            facts = {key: getattr(options, key) for key in _SHARED_BY_NORM_GROUP}
            table.norm_group.agree(facts, "Give every rank of the norm_group the same values.")
            self._norm_group_agrees = True
        flags = torch.stack([skip, restarts]).to(norms)
        rows = table.norm_group.gather(torch.cat([flags, norms * table.norm_copies**-0.5]))
        return _by_scope(rows[:, 2:]), (rows[:, 0] > 0).any(), (rows[:, 1] > 0).any()

    def note(self, was_applied: bool, mismatch: Fingerprint | None) -> None:
        """Takes a step's outcome. `mismatch` is its fingerprint, if another rank's differed."""
        self._was_applied, self._mismatch = was_applied, mismatch or self._mismatch

    def raise_mismatch(self, table: ParamTable, options: Options) -> None:
        if self._mismatch is not None and table.ranks:
            fingerprint, self._mismatch = self._mismatch, None
            read = {key: v.item() if isinstance(v, Tensor) else v for key, v in fingerprint.items()}
            fix = _FIX if options.step_in_backward else f"Nothing was changed. {_FIX}"
            table.ranks.agree({**read, **table.describe()}, fix)

    def check_replicas(
        self, table: ParamTable, grads: Sequence[Tensor | None], progress: Progress
    ) -> None:
        if new := self._replicas.unchecked(table, grads):
            progress.settled()
            if self._was_applied:
                self._replicas.check_first(table, grads, new)
        self._replicas.check_now_and_then(table)


def fingerprint_of(
    run: AnyRun,
    table: ParamTable,
    groups: Sequence[Group],
    grads: Sequence[Tensor | None],
    order: Sequence[str | None],
) -> Fingerprint:
    """This rank's settings, as far as the host can read them without waiting for a device.

    `order` has the parameters' names in the order of their updates, under `step_in_backward`.
    """
    facts = table.describe_gradients(grads) | run.options.effective()
    facts["the parameters"] = table.digest
    if run.options.step_in_backward:  # In another order, a collective would mix two parameters.
        shared = {info.name for info in table.params if info.layout}
        reached = [name for name in order if name in shared]
        facts["the order in which backward() reached the parameters"] = digest(reached)
    if run.progress.has_stages or run.options.track_stats:
        facts["the update that the run is at"] = run.progress.update
        facts["track_stats"] = run.options.track_stats
    if not table.has_flat:  # A rank may hold none of the parameters that have had the most steps.
        facts["the step that was resumed from"] = run.progress.resumed_at
    for index, group in enumerate(groups):
        for key, value in group.items():
            if isinstance(value, Tensor) and value.is_cpu and value.numel() == 1:
                value = value.item()
            if key not in ("param_names", RECORD) and _is_plain(value):
                facts[f"group {index} {key}"] = value
    return facts


def _sum_of_device_lrs(groups: Sequence[Group], like: Tensor) -> Tensor:
    """The sum of the learning rates on an accelerator, which ranks compare without waiting."""
    total = torch.zeros_like(like)
    for lr in (group.get("lr") for group in groups):
        if isinstance(lr, Tensor) and not lr.is_cpu:
            total += lr.to(like).reshape(())
    return total


def _by_scope(rows: Tensor) -> Tensor:
    return torch.stack([combined(column) for column in rows.unbind(1)])


def _is_plain(value: object) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return isinstance(value, str | int | float)
