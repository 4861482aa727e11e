"""One norm and one decision for each step, the same on every rank: skip it, or clip it."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from optim_factory.errors import logger
from optim_factory.optimizer.grads.clip_watch import ClipWatch
from optim_factory.optimizer.grads.fingerprint import Fingerprint, rank_fingerprint, rates_on_device
from optim_factory.optimizer.grads.loss_scaling import LossScale
from optim_factory.optimizer.grads.replicas import ReplicaWatch
from optim_factory.optimizer.grads.spikes import SpikeWindow
from optim_factory.optimizer.options import Options
from optim_factory.optimizer.params.table import Group, ParamTable, digest
from optim_factory.optimizer.timeline import Timeline
from optim_kernels.ops.lists import pick, where_none, without
from optim_kernels.ops.operands import StepDecision

_SHARED_BY_STAGES = ("max_grad_norm", "skip_nonfinite", "clip_scope", "skip_spikes")
_FIX = (
    "Nothing was changed. Give every rank the same config, model, schedule and checkpoint, and a "
    "gradient for the same parameters (under DDP, set find_unused_parameters=True)."
)


class Step(NamedTuple):
    """What a decision rests on."""

    table: ParamTable
    grads: Sequence[Tensor | None]
    """This rank's parts, dense and real. None for a group that is not active."""
    groups: Sequence[Group]
    holds_matrices: Sequence[bool]
    """For each group."""
    options: Options
    timeline: Timeline
    loss: LossScale
    largest_norm: float = math.inf
    """Above this, after the clip, the rule's own arithmetic would overflow."""

    @property
    def scopes(self) -> list[int]:
        """For each group, the set of gradients that it is clipped with."""
        apart = self.options.clip_scope == "algorithm"
        return [int(apart and holds) for holds in self.holds_matrices]


class Guard:
    """Decides on the device. The outcome reaches the host later, to be counted and logged."""

    def __init__(self) -> None:
        self.norm: float | None = None
        self.skipped = 0
        self.resumed_at = 0
        """The step count of the last checkpoint loaded: every rank must have loaded it."""
        self._streak = 0
        """How many of the latest steps had a NaN or inf gradient."""
        self._pending: deque[tuple[Callable[[bool], list[float] | None], bool, Fingerprint]] = (
            deque()
        )
        self._mismatch: Fingerprint | None = None
        self._accepted = True
        self._replicas = ReplicaWatch()
        self._stages_agree = False
        self._clip_watch = ClipWatch()
        self._spikes = SpikeWindow()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self.settled())

    def progress(self, options: Options) -> dict[str, Any]:
        """What a checkpoint keeps."""
        spikes = {"spikes": self._spikes.saved()} if options.skip_spikes else {}
        return {"skipped_steps": self.settled().skipped, "streak": self._streak, **spikes}

    def resume(self, progress: dict[str, Any]) -> None:
        self.settled().skipped = progress.get("skipped_steps", 0)
        self._streak = progress.get("streak", 0)
        self._spikes = SpikeWindow(**progress.get("spikes", {}))

    def settled(self, wait: bool = True) -> Guard:
        """Take in the outcomes that have arrived; with `wait`, all of them."""
        while self._pending and (outcome := self._pending[0][0](wait)) is not None:
            _, measured, fingerprint = self._pending.popleft()
            norm, skipped, ranks_differ, overflowed = outcome
            self._streak = self._streak + 1 if overflowed else 0
            self.norm = norm if measured else None
            self._accepted = not skipped
            if ranks_differ:
                self._mismatch = fingerprint
            elif skipped:
                self.skipped += 1
                logger.warning(
                    "Skipped a step with gradient norm %s (%d so far).", norm, self.skipped
                )
            else:
                self._clip_watch.observe(norm)
        return self

    def decide(self, step: Step) -> list[StepDecision] | None:
        """The decision for each group, or None for a skip that the host knows of."""
        table, options, loss = step.table, step.options, step.loss
        self._raise_mismatch(table)
        self._clip_watch.limit = options.max_grad_norm
        measured = options.max_grad_norm > 0 or options.skip_nonfinite or bool(options.skip_spikes)
        is_shared = table.ranks is not None or table.stages is not None
        if not (measured or is_shared or loss.overflows is not None or loss.scale is not None):
            self.norm = None
            return [StepDecision()] * len(step.groups)

        norms = _local_norms(step, measured)
        skip = ranks_differ = torch.zeros_like(norms[0], dtype=torch.bool)
        if loss.overflows is not None:
            skip = torch.as_tensor(loss.overflows).to(norms).reshape(()) > 0
        fingerprint: Fingerprint = {}
        if table.ranks:
            norms, skip, ranks_differ, fingerprint = self._gather(step, norms, skip)
        thawed = torch.full_like(skip, self._has_thawed(step))
        if table.stages:
            norms, skip, thawed = self._gather_stages(step, norms, skip, thawed)
        if is_shared and loss.overflows is not None:
            loss.report(skip)

        scales = None
        if loss.scale is not None:
            scales = loss.scale.to(norms).reshape(()).reciprocal().expand_as(norms)
            norms = norms * scales
        norm = _combine(norms) if len(norms) > 1 else norms[0]
        overflowed = skip | ~norm.isfinite()
        if (options.max_grad_norm or math.inf) > step.largest_norm:
            overflowed = overflowed | (norm > step.largest_norm)
        if options.skip_spikes:
            skip = skip | self._spikes.is_spike(norm, skip, thawed, options.skip_spikes)
        if options.skip_nonfinite:
            skip = skip | overflowed
        if options.max_grad_norm > 0:
            clips = (options.max_grad_norm / (norms + 1e-6)).clamp_max(1.0)
            scales = clips if scales is None else clips * scales

        outcome = torch.stack([norm, skip.to(norm), ranks_differ.to(norm), overflowed.to(norm)])
        self._pending.append((table.backend(table.home).fetch(outcome), measured, fingerprint))
        # Waiting only near the limit spares the device, and has all ranks raise at the same step.
        if self._streak + len(self._pending) >= (options.max_consecutive_skips or math.inf):
            check_streak(self.settled()._streak, options)
        if table.ranks:
            self._check_replicas(table, step.grads)
        factors = [None] * len(norms) if scales is None else scales.float().unbind()
        if table.home.type == "cpu":
            self._raise_mismatch(table)
            if skip:
                return None
            decisions = [StepDecision(None if f is None or f == 1 else f) for f in factors]
        else:
            # The portable kernels copy their tensors if a skip is possible, so pass None if not.
            may_skip = options.skip_nonfinite or options.skip_spikes or is_shared
            flag = skip if may_skip or loss.overflows is not None else None
            decisions = [StepDecision(factor, flag) for factor in factors]
        return [decisions[scope] for scope in step.scopes]

    def _has_thawed(self, step: Step) -> bool:
        if not step.options.skip_spikes:
            return False
        active = list(map(step.timeline.is_active, step.groups))
        params = step.table.params
        return self._spikes.is_stale(
            [info.name for info in params if active[info.group] and info.param.requires_grad]
        )

    def _gather(
        self, step: Step, norms: Tensor, skip: Tensor
    ) -> tuple[Tensor, Tensor, Tensor, Fingerprint]:
        """One all-gather: the global norms, whether to skip, and whether the ranks disagree."""
        table, groups = step.table, step.groups
        assert table.ranks
        fingerprint = rank_fingerprint(
            table, step.grads, groups, step.options, step.timeline, self.resumed_at
        )
        rates = rates_on_device(groups, norms[0])
        facts = torch.stack([skip.to(norms), torch.full_like(rates, digest(fingerprint)), rates])
        rows = table.ranks.gather(torch.cat([facts, _padded(norms)]))
        ranks_differ = (rows[:, 1:3] != rows[0, 1:3]).any()
        fingerprint["the sum of the tensor rates"] = rates
        skip = (rows[:, 0] > 0).any() | ranks_differ
        return _by_scope(rows[:, 3 : 3 + len(norms)]), skip, ranks_differ, fingerprint

    def _gather_stages(
        self, step: Step, norms: Tensor, skip: Tensor, thawed: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """One all-gather among the ranks that hold other parameters."""
        table = step.table
        assert table.stages
        if not self._stages_agree:
            facts = {key: getattr(step.options, key) for key in _SHARED_BY_STAGES}
            table.stages.agree(facts, "Give every rank of the norm_group the same values.")
            self._stages_agree = True
        flags = torch.stack([skip, thawed]).to(norms)
        rows = table.stages.gather(torch.cat([flags, norms * table.ranks_in_stage**-0.5]))
        return _by_scope(rows[:, 2:]), (rows[:, 0] > 0).any(), (rows[:, 1] > 0).any()

    def _check_replicas(self, table: ParamTable, grads: Sequence[Tensor | None]) -> None:
        if (new := self._replicas.unchecked(table, grads)) and self.settled()._accepted:
            self._replicas.check_first(table, grads, new)
        self._replicas.check_now_and_then(table)

    def _raise_mismatch(self, table: ParamTable) -> None:
        # Ranks must learn of a mismatch at the same step, so they wait for the last step's outcome.
        self.settled(wait=table.ranks is not None)
        if self._mismatch is not None and table.ranks:
            fingerprint, self._mismatch = self._mismatch, None
            read = {key: v.item() if isinstance(v, Tensor) else v for key, v in fingerprint.items()}
            table.ranks.agree({**read, **table.describe()}, _FIX)


def check_streak(streak: int, options: Options) -> None:
    """The default limit outlasts a GradScaler's first overflows: it starts at 2**16 and halves."""
    if streak >= (options.max_consecutive_skips or math.inf):
        raise RuntimeError(
            f"The last {streak} steps all had NaN or inf gradients, so the model is not training. "
            "Check the loss and the data, or lower the learning rate. To go on regardless, raise "
            "max_consecutive_skips or set it to null."
        )


def _local_norms(step: Step, measured: bool) -> Tensor:
    """One for each scope."""
    table, grads = step.table, step.grads if measured else ()
    if step.options.clip_scope == "global":
        return _local_norm(table, grads).reshape(1)
    scopes = step.scopes
    pairs = [(scopes[info.group], grad) for info, grad in zip(table.params, grads, strict=False)]
    halves = ([grad if scope == half else None for scope, grad in pairs] for half in (0, 1))
    return torch.stack([_local_norm(table, half) for half in halves])


def _local_norm(table: ParamTable, grads: Sequence[Tensor | None]) -> Tensor:
    """This rank's share: an element that r ranks hold counts 1/r on each.

    Every replica reads its own copy, so an overflow on any one of them is seen.
    """
    absent = where_none(grads)
    batches: dict[tuple[torch.device, int], list[Any]] = {
        key: pick(grads, without(indices, absent))
        for key, indices in (table.by_replication.items() if grads else ())
    }
    norms = [
        table.backend(device).norm(batch).to(table.home).to(table.wide) * replicas**-0.5
        for (device, replicas), batch in batches.items()
        if batch
    ]
    if len(norms) > 1:
        return _combine(torch.stack(norms))
    return norms[0] if norms else torch.zeros((), dtype=table.wide, device=table.home)


def _padded(norms: Tensor) -> Tensor:
    """Two values, so that ranks with different scopes send as much, and live to report it."""
    return norms.expand(2)


def _by_scope(rows: Tensor) -> Tensor:
    return torch.stack([_combine(column) for column in rows.unbind(1)])


def _combine(norms: Tensor) -> Tensor:
    peak = norms.amax().clamp(1.0, torch.finfo(norms.dtype).max)  # So that no square overflows.
    return peak * (norms / peak).square().sum().sqrt()
