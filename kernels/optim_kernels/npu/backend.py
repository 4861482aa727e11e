"""AdamW through torch-npu's fused operator, and products shaped for Ascend's matrix unit.

There `_fused_adamw_` runs aclnnApplyAdamWV2 on each tensor. It accepts `grad_scale` and
`found_inf` but ignores both, and it has no form that takes the rate as a tensor.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from optim_kernels import _compat
from optim_kernels.backend import Backend
from optim_kernels.newton_schulz import Recipe, normalize_
from optim_kernels.operands import ParamShard, StepDecision, chunks
from optim_kernels.precision import Fp32View
from optim_kernels.torch_ops import launch_fused_adam
from optim_kernels.updates import Adam, Update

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
        norms = [*_compat.foreach_norm(wide)] if wide else []
        norms += [_norm(tensor) for tensor in tensors if tensor.dtype != torch.float32]
        return _norm(torch.cat([norm.view(1) for norm in norms]))  # Its results may be vectors.

    def update(self, update: Update, shards: Sequence[ParamShard], decision: StepDecision) -> None:
        adam, has_options = update.fused, update.cautious or update.averages
        if not isinstance(adam, Adam) or adam.l2 or has_options or isinstance(update.lr, Tensor):
            super().update(update, shards, decision)
            return
        fused = [shard for shard in shards if _suits_adamw(shard)]
        for chunk in chunks(fused, lambda shard: 4 * shard.weight.numel(), self.batch_bytes // 4):
            self.ran["adam", self.name] += len(chunk)
            _adamw(adam, update, chunk, decision)
        super().update(update, [shard for shard in shards if not _suits_adamw(shard)], decision)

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


def _suits_adamw(shard: ParamShard) -> bool:
    return 1 <= shard.weight.ndim <= _MAX_DIMS and not shard.scales


def _adamw(
    adam: Adam, update: Update, shards: Sequence[ParamShard], decision: StepDecision
) -> None:
    in_place = [shard for shard in shards if _needs_no_widening(shard)]
    views = [Fp32View(shard, decision) for shard in shards if not _needs_no_widening(shard)]
    changed = [tensor for shard in in_place for tensor in (shard.weight, *shard.moments)]
    # The operator cannot be told to skip, so a skipped step is undone.
    before = [] if decision.skip is None else [tensor.clone() for tensor in changed]
    operands = [
        (
            s.weight,
            s.grad if decision.scale is None else s.grad * decision.scale,
            *s.moments,
            s.step,
        )
        for s in in_place
    ] + [(p.weight, p.grad, *p.moments, p.step) for p in views]
    launch_fused_adam(adam, update, operands)
    if decision.skip is not None:
        for tensor, old in zip(changed, before, strict=True):
            torch.where(decision.skip, old, tensor, out=tensor)
    for p in views:
        p.store()
    torch.autograd.graph.increment_version([shard.weight for shard in shards])


def _needs_no_widening(shard: ParamShard) -> bool:
    """The operator wants one dtype throughout. In float16 a scaled gradient could vanish."""
    dtype = shard.weight.dtype
    plain = shard.master is None and shard.noise is None and dtype != torch.float16
    return plain and all(tensor.dtype == dtype for tensor in (shard.grad, *shard.moments))
