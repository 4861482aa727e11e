"""One norm and one decision for each step, the same on every rank: skip it, or clip it."""

from __future__ import annotations

import logging
import warnings
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from optim_factory.distributed.layouts import local
from optim_factory.optimizers.ballot import Ballot, make_ballot, rates_on_device
from optim_factory.optimizers.clip_watch import ClipWatch
from optim_factory.optimizers.loss_scaling import LossScale
from optim_factory.optimizers.options import Options
from optim_factory.optimizers.roster import Group, Roster, digest
from optim_kernels.operands import Gate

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
        self._pending: deque[tuple[Callable[[bool], list[float] | None], bool, Ballot]] = deque()
        self._disputed: Ballot | None = None
        self._accepted = True
        self._checked: set[str] = set()
        self._clip_watch = ClipWatch()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self.settled())

    def settled(self, wait: bool = True) -> Guard:
        """Take in the outcomes that have arrived; with `wait`, all of them."""
        while self._pending and (outcome := self._pending[0][0](wait)) is not None:
            _, measured, ballot = self._pending.popleft()
            norm, skipped, disputed = outcome
            self.norm = norm if measured else None
            self._accepted = not skipped
            if disputed:
                self._disputed = ballot
            elif skipped:
                self._count_skip(norm)
            else:
                self._streak = 0
                self._clip_watch.observe(norm)
        return self

    def decide(
        self,
        roster: Roster,
        grads: Sequence[Tensor | None],
        groups: Sequence[Group],
        options: Options,
        loss: LossScale,
    ) -> Gate | None:
        """The gate for these local gradients, or None where the host knows that it is a skip."""
        self._raise_dispute(roster)
        self._clip_watch.limit = options.max_grad_norm
        measured = options.max_grad_norm > 0 or options.skip_nonfinite
        if not (measured or roster.peers or loss.overflows is not None or loss.scale is not None):
            self.norm = None
            return Gate()

        norm = _local_norm(roster, grads if measured else ())
        skip = disputed = torch.zeros_like(norm, dtype=torch.bool)
        if loss.overflows is not None:
            skip = torch.as_tensor(loss.overflows).to(norm).reshape(()) > 0
        ballot: Ballot = {}
        if roster.peers:
            norm, skip, disputed, ballot = self._vote(roster, groups, options, norm, skip)

        scale = None if loss.scale is None else loss.scale.to(norm).reshape(()).reciprocal()
        if scale is not None:
            norm = norm * scale
        if options.skip_nonfinite:
            skip = skip | ~norm.isfinite()
        if options.max_grad_norm > 0:
            clip = (options.max_grad_norm / (norm + 1e-6)).clamp_max(1.0)
            scale = clip if scale is None else clip * scale

        outcome = torch.stack([norm, skip.to(norm), disputed.to(norm)])
        self._pending.append((roster.backend(roster.home).fetch(outcome), measured, ballot))
        if roster.peers:
            self._check_replicas(roster, grads)
        if roster.home.type != "cpu":
            # Outside fused kernels a possible skip costs copies, so rule it out where we can.
            may_skip = options.skip_nonfinite or roster.peers or loss.overflows is not None
            return Gate(None if scale is None else scale.float(), skip if may_skip else None)
        self._raise_dispute(roster)
        return None if skip else Gate(None if scale is None or scale == 1 else scale.float())

    def _vote(
        self, roster: Roster, groups: Sequence[Group], options: Options, norm: Tensor, skip: Tensor
    ) -> tuple[Tensor, Tensor, Tensor, Ballot]:
        """One all-gather: the global norm, whether to skip, and whether the ranks disagree."""
        assert roster.peers
        ballot = make_ballot(roster, groups, options, self.resumed_at)
        rates = rates_on_device(groups, norm)
        vote = torch.stack([norm, skip.to(norm), torch.full_like(norm, digest(ballot)), rates])
        votes = roster.peers.gather(vote)
        disputed = (votes[:, 2:] != votes[0, 2:]).any()
        ballot["the sum of the tensor rates"] = rates
        return _combine(votes[:, 0]), (votes[:, 1] > 0).any() | disputed, disputed, ballot

    def _check_replicas(self, roster: Roster, grads: Sequence[Tensor | None]) -> None:
        """Once for each parameter that is only taken for a replica, at its first real update."""
        new = [
            (member, member.layout, grad)
            for member, grad in zip(roster.members, grads, strict=True)
            if member.layout and member.layout.assumed and grad is not None
            if member.name not in self._checked
        ]
        if new and roster.peers and self.settled()._accepted:
            tensors = {
                f"the {kind} of {member.name}": (tensor, layout)
                for member, layout, grad in new
                for kind, tensor in (("weights", local(member.param)), ("gradients", grad))
            }
            roster.peers.check_replicas(tensors)
            self._checked.update(member.name for member, _, _ in new)

    def _raise_dispute(self, roster: Roster) -> None:
        # Ranks must learn of a dispute at the same step, so they wait for the last step's outcome.
        self.settled(wait=roster.peers is not None)
        if self._disputed is not None and roster.peers:
            ballot, self._disputed = self._disputed, None
            read = {key: v.item() if isinstance(v, Tensor) else v for key, v in ballot.items()}
            roster.peers.agree({**read, **roster.describe()}, _FIX)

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


def _local_norm(roster: Roster, grads: Sequence[Tensor | None]) -> Tensor:
    """This rank's share: an element that r ranks hold counts 1/r on each.

    Every replica reads its own copy, so an overflow on any one of them is seen.
    """
    batches = {
        key: [grad for index in indices if (grad := grads[index]) is not None]
        for key, indices in (roster.by_replication.items() if grads else ())
    }
    dtype = torch.float64 if roster.home.type in ("cpu", "cuda") else torch.float32
    norms = [
        roster.backend(device).norm(batch).to(roster.home).to(dtype) * replicas**-0.5
        for (device, replicas), batch in batches.items()
        if batch
    ]
    if len(norms) > 1:
        return _combine(torch.stack(norms))
    return norms[0] if norms else torch.zeros((), dtype=dtype, device=roster.home)


def _combine(norms: Tensor) -> Tensor:
    peak = norms.amax().clamp(1.0, torch.finfo(norms.dtype).max)  # So that no square overflows.
    return peak * (norms / peak).square().sum().sqrt()
