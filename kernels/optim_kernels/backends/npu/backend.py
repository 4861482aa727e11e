"""AdamW through torch-npu's fused operator, and products shaped for Ascend's matrix unit.

There `_fused_adamw_` runs aclnnApplyAdamWV2 on each tensor. It accepts `grad_scale` and
`found_inf` but ignores both, and it has no form that takes the learning rate as a tensor.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from optim_kernels import _compat
from optim_kernels.backends.portable import adam as torch_adam
from optim_kernels.backends.portable.backend import Backend
from optim_kernels.backends.portable.torch_ops import COPY_ELEMENTS, l2_norm
from optim_kernels.newton_schulz.iteration import NewtonSchulz, is_fast
from optim_kernels.newton_schulz.products import normalized, padded
from optim_kernels.ops.chunks import split
from optim_kernels.ops.operands import ParamShard, StepDecision
from optim_kernels.ops.updates import Adam, Update

_CUBE_SIDE = 16  # The matrix unit multiplies 16 × 16 blocks of float16.
_MIN_PADDED_SIDE = 32  # Padding a thinner matrix would hide that it needs a restart at every step.
# Each product is rounded before its addend is added. In a thinner matrix, too few of those errors
# cancel for Gram steps.
_MIN_GRAM_SIDE = 128
_MAX_DIMS = 8
# The operator takes float16 too, but a scaled gradient could underflow in that dtype.
_ADAMW = torch_adam.Operator(narrow=(torch.bfloat16,), strided=True)


class NpuBackend(Backend):
    name = "npu"

    def __init__(self, device: torch.device) -> None:
        super().__init__(device, adam_style="loop")

    def norm(self, tensors: Sequence[Tensor]) -> Tensor:
        """One pass, in float32: a norm above 1e19 comes out as inf, and its step is skipped."""
        if "norm" in self.failed:
            return super().norm(tensors)
        self.ran["norm", self.name] += len(tensors)
        tensors = list(split(tensors, COPY_ELEMENTS))
        # The foreach operator would first copy all 16-bit tensors to float32, at once.
        wide = [tensor for tensor in tensors if tensor.dtype == torch.float32]
        norms = [*_compat.foreach_norm(wide)] if wide else []
        norms += [l2_norm(tensor) for tensor in tensors if tensor.dtype != torch.float32]
        return l2_norm(torch.cat([norm.view(1) for norm in norms]))  # foreach may give vectors.

    def update(self, update: Update, shards: Sequence[ParamShard], decision: StepDecision) -> None:
        adam, others = update.fused, shards
        plain = isinstance(adam, Adam) and not (adam.l2 or update.cautious)
        if plain and not isinstance(update.lr, Tensor) and "adam" not in self.failed:
            others = [shard for shard in shards if not _suits_adamw(shard)]
            if fused := list(filter(_suits_adamw, shards)):
                self.ran[update.name, self.name] += len(fused)
                torch_adam.fused(_ADAMW, update, fused, decision, self.chunk_elements)
        super().update(update, others, decision)

    def orthogonalize(self, batch: Tensor, ns: NewtonSchulz) -> Tensor:
        """Pads to the matrix unit's blocks once, so that no product has to pad its operands."""
        count, rows, cols = batch.shape
        if ns.method == "fast" and not is_fast(ns, rows, cols):
            ns = ns._replace(method="gram")  # Padding must not change the method.
        is_whole = rows % _CUBE_SIDE == cols % _CUBE_SIDE == 0
        if is_whole or min(rows, cols) < _MIN_PADDED_SIDE or "orthogonalize" in self.failed:
            return super().orthogonalize(batch, ns)
        self.ran["orthogonalize", self.name] += count
        unit = normalized(batch, self.ns_dtype(ns, rows, cols))
        return self._iterate(padded(unit, _CUBE_SIDE), ns)[:, :rows, :cols].contiguous()

    def symmetric(self, a: Tensor, b: Tensor, alpha: float = 1.0, beta: float = 0.0) -> Tensor:
        """One whole product for the batch: Ascend's operators would copy each strided strip."""
        if "symmetric" in self.failed:
            return super().symmetric(a, b, alpha, beta)
        self.ran["symmetric", self.name] += len(a)
        full = _multiply(a, b, alpha, beta, a)
        lower = torch.ones(full.shape[1:], dtype=torch.bool, device=self.device).tril_()
        return torch.where(lower, full, full.mT)

    def product(self, a: Tensor, b: Tensor, beta: float = 0.0) -> Tensor:
        if "product" in self.failed:
            return super().product(a, b, beta)
        self.ran["product", self.name] += len(a)
        if not b.is_contiguous() and b.mT.is_contiguous():
            return _multiply(b.mT, a, 1.0, beta, b.mT).mT
        return _multiply(a, b, 1.0, beta, b)

    def _iterate(self, unit: Tensor, ns: NewtonSchulz) -> Tensor:
        is_small = unit.dtype == torch.float16 and min(unit.shape[1:]) < _MIN_GRAM_SIDE
        if is_small and ns.method == "gram":
            ns = ns._replace(method="direct")
        return super()._iterate(unit, ns)

    def _narrows_float32(self) -> bool:
        return bool(torch.get_device_module(self.device).matmul.allow_hf32)


def _multiply(a: Tensor, b: Tensor, alpha: float, beta: float, addend: Tensor) -> Tensor:
    """Avoids CANN's `baddbmm`, which rounds beta·addend: Gram steps would amplify that error."""
    full = torch.bmm(a, b) if alpha == 1 else torch.bmm(a, b).mul_(alpha)
    return full.add_(addend, alpha=beta) if beta else full


def _suits_adamw(shard: ParamShard) -> bool:
    return 1 <= shard.weight.ndim <= _MAX_DIMS and not shard.scales and _ADAMW.takes(shard)
