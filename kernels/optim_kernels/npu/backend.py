"""AdamW through torch-npu's fused operator, and products shaped for Ascend's matrix unit.

There `_fused_adamw_` runs aclnnApplyAdamWV2 on each tensor. It accepts `grad_scale` and
`found_inf` but ignores both, and it has no form that takes the rate as a tensor.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from optim_kernels.backend import Backend
from optim_kernels.newton_schulz import Recipe, normalize_
from optim_kernels.operands import Gate, Slot, chunks
from optim_kernels.precision import Work
from optim_kernels.rules import Adam, Rule
from optim_kernels.torch_ops import launch_fused_adam

_CUBE_SIDE = 16  # The matrix unit multiplies 16 × 16 blocks of float16.
_MIN_PADDED_SIDE = 32  # Padding a thinner matrix would hide that it needs a restart at every step.
_MAX_DIMS = 8


class NpuBackend(Backend):
    name = "npu"

    def __init__(self, device: torch.device) -> None:
        super().__init__(device, adam_style="loop")

    def norm(self, tensors: Sequence[Tensor]) -> Tensor:
        """One pass, in float32: a norm above 1e19 comes out as inf, and its step is skipped."""
        self.ran["norm", self.name] += len(tensors)
        # The foreach operator would first copy all 16-bit tensors to float32, at once.
        wide = [tensor for tensor in tensors if tensor.dtype == torch.float32]
        norms = [*torch._foreach_norm(wide)] if wide else []
        norms += [_norm(tensor) for tensor in tensors if tensor.dtype != torch.float32]
        return _norm(torch.cat([norm.view(1) for norm in norms]))  # Its results may be vectors.

    def update(self, rule: Rule, slots: Sequence[Slot], gate: Gate) -> None:
        if not (
            isinstance(rule, Adam)
            and rule.decoupled
            and rule.ema_decay is None
            and not isinstance(rule.lr, Tensor)
        ):
            super().update(rule, slots, gate)
            return
        fused = [slot for slot in slots if _suits_adamw(slot)]
        for chunk in chunks(fused, lambda slot: 4 * slot.weight.numel(), self.batch_bytes // 4):
            self.ran["adam", self.name] += len(chunk)
            _adamw(rule, chunk, gate)
        super().update(rule, [slot for slot in slots if not _suits_adamw(slot)], gate)

    def orthogonalize(self, batch: Tensor, recipe: Recipe) -> Tensor:
        """Pad once to whole blocks, so that no product has to. Zero rows and columns stay zero."""
        count, rows, cols = batch.shape
        if rows % _CUBE_SIDE == cols % _CUBE_SIDE == 0 or min(rows, cols) < _MIN_PADDED_SIDE:
            return super().orthogonalize(batch, recipe)
        self.ran["orthogonalize", self.name] += count
        shape = count, rows + -rows % _CUBE_SIDE, cols + -cols % _CUBE_SIDE
        padded = batch.new_zeros(shape, dtype=self.ns_dtype(recipe, rows, cols))
        padded[:, :rows, :cols] = normalize_(batch)
        return self._iterate(padded, recipe)[:, :rows, :cols].contiguous()

    def symmetric(self, a: Tensor, b: Tensor, alpha: float = 1.0, beta: float = 0.0) -> Tensor:
        """One whole product for the batch: Ascend's operators would copy each strided strip."""
        self.ran["symmetric", self.name] += len(a)
        if beta:
            full = torch.baddbmm(a, a, b, beta=beta, alpha=alpha)
        else:
            full = torch.bmm(a, b) if alpha == 1 else torch.bmm(a, b).mul_(alpha)
        lower = torch.ones(full.shape[1:], dtype=torch.bool, device=self.device).tril_()
        return torch.where(lower, full, full.mT)

    def _narrows_float32(self) -> bool:
        return bool(torch.get_device_module(self.device).matmul.allow_hf32)


def _norm(tensor: Tensor) -> Tensor:
    norm: Tensor = torch.linalg.vector_norm(tensor, dtype=torch.float32)
    return norm


def _suits_adamw(slot: Slot) -> bool:
    return 1 <= slot.weight.ndim <= _MAX_DIMS


def _adamw(rule: Adam, slots: Sequence[Slot], gate: Gate) -> None:
    in_place = [slot for slot in slots if _needs_no_widening(slot)]
    works = [Work(slot, gate) for slot in slots if not _needs_no_widening(slot)]
    changed = [tensor for slot in in_place for tensor in (slot.weight, *slot.moments)]
    # The operator cannot be told to skip, so a skipped step is undone.
    before = [] if gate.skip is None else [tensor.clone() for tensor in changed]
    operands = [
        (s.weight, s.grad if gate.scale is None else s.grad * gate.scale, *s.moments, s.step)
        for s in in_place
    ] + [(work.weight, work.grad(), *work.moments, work.step) for work in works]
    launch_fused_adam(rule, operands)
    if gate.skip is not None:
        for tensor, old in zip(changed, before, strict=True):
            torch.where(gate.skip, old, tensor, out=tensor)
    for work in works:
        work.store()
    torch.autograd.graph.increment_version([slot.weight for slot in slots])


def _needs_no_widening(slot: Slot) -> bool:
    """The operator wants one dtype throughout. In float16 a scaled gradient could vanish."""
    dtype = slot.weight.dtype
    plain = slot.master is None and slot.noise is None and dtype != torch.float16
    return plain and all(tensor.dtype == dtype for tensor in (slot.grad, *slot.moments))
