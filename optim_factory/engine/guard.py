"""One norm and one decision for each step, the same on every rank: skip it, or clip it."""

from __future__ import annotations

import logging
import warnings
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from optim_factory.engine.clip_watch import ClipWatch
from optim_factory.engine.fingerprint import Fingerprint, rank_fingerprint, rates_on_device
from optim_factory.engine.loss_scaling import LossScale
from optim_factory.engine.options import Options
from optim_factory.engine.replicas import ReplicaWatch
from optim_factory.engine.table import Group, ParamTable, digest
from optim_kernels.operands import StepDecision

logger = logging.getLogger("optim_factory")

LONG_STREAK = 20  # A GradScaler's first overflows end sooner: it starts at 2**16 and halves.
_FIX = (
    "Nothing was changed. Give every rank the same config, model, schedule and checkpoint, and a "
    "gradient for the same parameters (under DDP, set find_unused_parameters=True)."
)


class Guard:
    """Decides on the device. The outcome reaches the host later, to be counted and logged."""

    def __init__(self) -> None:
        self.norm: float | None = None
        self.skipped = 0
        self.resumed_at = 0
        """The step count of the last checkpoint loaded: every rank must have loaded it."""
        self._streak = 0
        self._pending: deque[tuple[Callable[[bool], list[float] | None], bool, Fingerprint]] = (
            deque()
        )
        self._mismatch: Fingerprint | None = None
        self._accepted = True
        self._replicas = ReplicaWatch()
        self._stages_agree = False
        self._clip_watch = ClipWatch()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self.settled())

    def settled(self, wait: bool = True) -> Guard:
        """Take in the outcomes that have arrived; with `wait`, all of them."""
        while self._pending and (outcome := self._pending[0][0](wait)) is not None:
            _, measured, fingerprint = self._pending.popleft()
            norm, skipped, ranks_differ = outcome
            self.norm = norm if measured else None
            self._accepted = not skipped
            if ranks_differ:
                self._mismatch = fingerprint
            elif skipped:
                self._count_skip(norm)
            else:
                self._streak = 0
                self._clip_watch.observe(norm)
        return self

    def decide(
        self,
        table: ParamTable,
        grads: Sequence[Tensor | None],
        groups: Sequence[Group],
        options: Options,
        loss: LossScale,
    ) -> StepDecision | None:
        """The decision for these local gradients, or None for a skip that the host knows of."""
        self._raise_mismatch(table)
        self._clip_watch.limit = options.max_grad_norm
        measured = options.max_grad_norm > 0 or options.skip_nonfinite
        is_shared = table.ranks is not None or table.stages is not None
        if not (measured or is_shared or loss.overflows is not None or loss.scale is not None):
            self.norm = None
            return StepDecision()

        norm = _local_norm(table, grads if measured else ())
        skip = ranks_differ = torch.zeros_like(norm, dtype=torch.bool)
        if loss.overflows is not None:
            skip = torch.as_tensor(loss.overflows).to(norm).reshape(()) > 0
        fingerprint: Fingerprint = {}
        if table.ranks:
            norm, skip, ranks_differ, fingerprint = self._gather(table, groups, options, norm, skip)

        if table.stages:
            norm, skip = self._gather_stages(table, options, norm, skip)
        if is_shared and loss.overflows is not None:
            loss.report(skip)

        scale = None if loss.scale is None else loss.scale.to(norm).reshape(()).reciprocal()
        if scale is not None:
            norm = norm * scale
        if options.skip_nonfinite:
            skip = skip | ~norm.isfinite()
        if options.max_grad_norm > 0:
            clip = (options.max_grad_norm / (norm + 1e-6)).clamp_max(1.0)
            scale = clip if scale is None else clip * scale

        outcome = torch.stack([norm, skip.to(norm), ranks_differ.to(norm)])
        self._pending.append((table.backend(table.home).fetch(outcome), measured, fingerprint))
        if table.ranks:
            self._check_replicas(table, grads)
        if table.home.type != "cpu":
            # The portable kernels copy their tensors if a skip is possible, so pass None if not.
            may_skip = options.skip_nonfinite or is_shared or loss.overflows is not None
            return StepDecision(
                None if scale is None else scale.float(), skip if may_skip else None
            )
        self._raise_mismatch(table)
        return (
            None if skip else StepDecision(None if scale is None or scale == 1 else scale.float())
        )

    def _gather(
        self,
        table: ParamTable,
        groups: Sequence[Group],
        options: Options,
        norm: Tensor,
        skip: Tensor,
    ) -> tuple[Tensor, Tensor, Tensor, Fingerprint]:
        """One all-gather: the global norm, whether to skip, and whether the ranks disagree."""
        assert table.ranks
        fingerprint = rank_fingerprint(table, groups, options, self.resumed_at)
        rates = rates_on_device(groups, norm)
        row = torch.stack([norm, skip.to(norm), torch.full_like(norm, digest(fingerprint)), rates])
        rows = table.ranks.gather(row)
        ranks_differ = (rows[:, 2:] != rows[0, 2:]).any()
        fingerprint["the sum of the tensor rates"] = rates
        return (
            _combine(rows[:, 0]),
            (rows[:, 1] > 0).any() | ranks_differ,
            ranks_differ,
            fingerprint,
        )

    def _gather_stages(
        self, table: ParamTable, options: Options, norm: Tensor, skip: Tensor
    ) -> tuple[Tensor, Tensor]:
        """One all-gather among the ranks that hold other parameters."""
        assert table.stages
        if not self._stages_agree:
            facts = {key: getattr(options, key) for key in ("max_grad_norm", "skip_nonfinite")}
            table.stages.agree(facts, "Give every rank of the norm_group the same values.")
            self._stages_agree = True
        rows = table.stages.gather(torch.stack([norm * table.ranks_in_stage**-0.5, skip.to(norm)]))
        return _combine(rows[:, 0]), (rows[:, 1] > 0).any()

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

    def _count_skip(self, norm: float) -> None:
        self.skipped += 1
        self._streak += 1
        logger.warning("Skipped a step with gradient norm %s (%d so far).", norm, self.skipped)
        if self._streak % LONG_STREAK == 0:
            message = (
                f"The last {self._streak} steps were all skipped for NaN or inf gradients: the "
                "model is not training. Check the loss and the data, or lower the learning rate."
            )
            logger.error(message)
            warnings.warn(message, RuntimeWarning, stacklevel=2)


def _local_norm(table: ParamTable, grads: Sequence[Tensor | None]) -> Tensor:
    """This rank's share: an element that r ranks hold counts 1/r on each.

    Every replica reads its own copy, so an overflow on any one of them is seen.
    """
    batches = {
        key: [grad for index in indices if (grad := grads[index]) is not None]
        for key, indices in (table.by_replication.items() if grads else ())
    }
    dtype = torch.float64 if table.home.type in ("cpu", "cuda") else torch.float32
    norms = [
        table.backend(device).norm(batch).to(table.home).to(dtype) * replicas**-0.5
        for (device, replicas), batch in batches.items()
        if batch
    ]
    if len(norms) > 1:
        return _combine(torch.stack(norms))
    return norms[0] if norms else torch.zeros((), dtype=dtype, device=table.home)


def _combine(norms: Tensor) -> Tensor:
    peak = norms.amax().clamp(1.0, torch.finfo(norms.dtype).max)  # So that no square overflows.
    return peak * (norms / peak).square().sum().sqrt()
