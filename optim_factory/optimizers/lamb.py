"""LAMB (You et al., arXiv 1904.00962): Adam's direction, at a length set by the weight's norm."""

from __future__ import annotations

from dataclasses import dataclass
from operator import itemgetter

import torch
from torch import Tensor

from optim_factory.config import OptimizerConfig, setting
from optim_factory.optimizers.adamw import MOMENTS
from optim_factory.optimizers.groups import group_defaults
from optim_factory.optimizers.pipeline import Gates, Pipeline, Slots, rate
from optim_factory.optimizers.roster import Group, Member, Roster
from optim_factory.registry import register_optimizer, register_optimizer_config
from optim_kernels.backend import Backend
from optim_kernels.operands import Slot
from optim_kernels.precision import Work
from optim_kernels.rules import debias, subtract_

_BIAS_CORRECTION = "Correct the moments for starting at zero, as Adam does."
_MAX_WEIGHT_NORM = "The cap on the weight's norm in the trust ratio. None: no cap."


@register_optimizer_config("lamb")
@dataclass
class LambConfig(OptimizerConfig):
    """LAMB as in its paper: each tensor moves by lr times its own norm."""

    optimizer_type: str = setting("lamb", "The registered update rule.")
    betas: tuple[float, float] = setting((0.9, 0.999), "Decay rates of the moments.", ge=0, lt=1)
    eps: float = setting(1e-6, "Added to the second moment's root and the update's norm.", ge=0)
    weight_decay: float = setting(0.01, "The weight times this is added to the update.", ge=0)
    bias_correction: bool = setting(True, _BIAS_CORRECTION)
    max_weight_norm: float | None = setting(None, _MAX_WEIGHT_NORM, gt=0)


@register_optimizer_config("jitlamb")
@dataclass
class JitLambConfig(LambConfig):
    """LAMB as archai runs it: no bias correction, and the weight's norm capped at 10."""

    optimizer_type: str = setting("jitlamb", "The registered update rule.")
    weight_decay: float = setting(0.0, "The weight times this is added to the update.", ge=0)
    bias_correction: bool = setting(False, _BIAS_CORRECTION)
    max_weight_norm: float | None = setting(10.0, _MAX_WEIGHT_NORM, gt=0)


class Lamb(Pipeline):
    """u = m/(√v + eps) + wd·w; trust = min(‖w‖, cap)/(‖u‖ + eps), or 1 where either norm is 0;
    w ← w − lr·trust·u.

    The norms are those of the whole tensor, so a first pass measures and a second one moves.
    """

    algorithm = "lamb"
    config_class = LambConfig
    needs_whole_tensors = True

    def moments(self, group: Group) -> tuple[str, ...]:
        return MOMENTS

    def _update(self, roster: Roster, slots: Slots, gates: Gates) -> None:
        norms = {m.name: self._measure(m, slot, roster, gates) for m, slot in slots}
        if roster.peers and (shared := [member for member in roster.members if member.layout]):
            zero = torch.zeros(2, dtype=torch.float32, device=roster.home)
            squares = [norms.get(m.name, zero).to(zero).square() / m.replicas for m in shared]
            totals = roster.peers.total(torch.stack(squares)).sqrt()
            norms.update(zip((member.name for member in shared), totals, strict=True))
        for member, slot in slots:
            group, backend = self.param_groups[member.group], roster.backend(member.device)
            w_norm, u_norm = norms[member.name].to(member.device)
            capped = w_norm.clamp_max(group["max_weight_norm"] or torch.inf)
            trust = torch.where((w_norm > 0) & (u_norm > 0), capped / (u_norm + group["eps"]), 1.0)
            for piece in _pieces(slot, backend):
                work = Work(piece, gates[member.device])
                subtract_(work.weight, _direction(work, group), trust * rate(group, member.device))
                work.store()

    def _measure(self, member: Member, slot: Slot, roster: Roster, gates: Gates) -> Tensor:
        """Advance the moments, and return this rank's ‖w‖ and ‖u‖."""
        if not slot.weight.numel():
            return torch.zeros(2, dtype=torch.float32, device=member.device)
        group, backend = self.param_groups[member.group], roster.backend(member.device)
        backend.ran["lamb", "portable"] += 1
        norms = []
        for piece in _pieces(slot, backend):
            work = Work(piece, gates[member.device])
            g, (m, v), (beta1, beta2) = work.grad(), work.moments, group["betas"]
            m.lerp_(g, 1 - beta1)
            v.mul_(beta2).addcmul_(g, g, value=1 - beta2)
            work.store()
            work = Work(piece, gates[member.device])  # Measure the moments as they were rounded.
            norms += [backend.norm([tensor]) for tensor in (work.weight, _direction(work, group))]
        return torch.stack(norms).view(-1, 2).square().sum(0).sqrt().to(work.weight.dtype)


def _pieces(slot: Slot, backend: Backend) -> list[Slot]:
    """Runs of rows, so that the temporaries of a large tensor stay small."""
    weight, limit = slot.weight, backend.batch_bytes // 32
    if weight.numel() <= limit:
        return [slot]
    width = weight.numel() // len(weight)
    rows = max(1, limit // width)
    starts = range(0, len(weight), rows)
    return [slot.view(itemgetter(slice(top, top + rows)), top * width) for top in starts]


def _direction(work: Work, group: Group) -> Tensor:
    (m, v), (beta1, beta2) = work.moments, group["betas"]
    if group["bias_correction"]:
        root = (v / debias(beta2, work.step)).sqrt_().add_(group["eps"])
        root.mul_(debias(beta1, work.step))
    else:
        root = v.sqrt().add_(group["eps"])
    return (m / root).add_(work.weight, alpha=group["weight_decay"])


@register_optimizer("lamb", "jitlamb")
def build(groups: list[Group], config: LambConfig) -> Lamb:
    return Lamb(groups, group_defaults(config))
