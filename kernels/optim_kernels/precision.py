"""Full-precision arithmetic on tensors stored in 16 bits. Fused kernels match these bit rules."""

from __future__ import annotations

import math
from itertools import zip_longest

import torch
from torch import Tensor

from optim_kernels.noise import random_bits, stream_starts
from optim_kernels.operands import ParamShard, StepDecision
from optim_kernels.quantization import decode, encode, threshold


class Fp32View:
    """A shard in float32 (float64 stays), its gradient scaled. Change it in place, then `store`.

    Where the shard needs neither widening nor a guard against a skip, these are its own tensors.
    The first `self_skipping` of the weight and the moments need no guard: their kernel obeys it.
    """

    def __init__(self, shard: ParamShard, decision: StepDecision, self_skipping: int = 0) -> None:
        self._shard, self._skip, self._self_skipping = shard, decision.skip, self_skipping
        self._dtype = torch.promote_types(shard.weight.dtype, torch.float32)
        self._scale = decision.scale
        self.shape = shard.weight.shape
        self._weight: Tensor | None = None
        self._grad: Tensor | None = None
        self._starts: Tensor | None = None
        self.moments = tuple(
            self._widen(moment, stream) if scales is None else decode(moment, scales)
            for stream, (moment, scales) in enumerate(zip_longest(shard.moments, shard.scales), 1)
        )
        self.step: float | Tensor = (
            float(shard.step) if shard.step.device.type == "cpu" else shard.step.to(self._dtype)
        )

    @property
    def weight(self) -> Tensor:
        """Read on first use, so that a pass over the moments alone leaves the weight be."""
        if self._weight is None:
            weight, master = self._shard.weight, self._shard.master
            self._weight = self._widen(weight) if master is None else join_master(weight, master)
        return self._weight

    @property
    def grad(self) -> Tensor:
        """Read-only: it may be the user's own gradient."""
        if self._grad is None:
            grad, scale = self._shard.grad, self._scale
            if scale is None:
                self._grad = grad.to(self._dtype)
            elif grad.itemsize == 2 and (scale.dtype, scale.device) == (self._dtype, grad.device):
                self._grad = grad * scale.view((1,) * grad.ndim)  # With dimensions, it widens too.
            else:
                self._grad = grad.to(self._dtype) * scale
        return self._grad

    def store_moments(self) -> None:
        shard = self._shard
        moments = zip_longest(shard.moments, shard.scales, self.moments)
        for stream, (moment, scales, value) in enumerate(moments, 1):
            if scales is None:
                self._write(moment, value, stream)
            else:
                new_codes, new_scales = encode(value, scales, threshold(shard.step))
                StepDecision(skip=self._skip).write(moment, new_codes)
                StepDecision(skip=self._skip).write(scales, new_scales)

    def store(self) -> None:
        self.store_moments()
        shard = self._shard
        if shard.master is None:
            self._write(shard.weight, self.weight)
        else:
            weight, master = split_master(self.weight, shard.weight.dtype)
            self._write(shard.weight, weight)
            self._write(shard.master, master)

    def _widen(self, stored: Tensor, stream: int = 0) -> Tensor:
        wide = stored.to(self._dtype)  # torch-npu ignores `copy=True` beside a dtype alone.
        guarded = self._skip is not None and stream >= self._self_skipping
        return wide.clone() if wide is stored and guarded else wide

    def _write(self, stored: Tensor, value: Tensor, stream: int = 0) -> None:
        if value is stored:
            return
        shard = self._shard
        if shard.noise is not None and stored.dtype == torch.bfloat16:
            if self._starts is None:
                self._starts = stream_starts(shard.noise, shard.step, 1 + len(shard.moments))
            value = round_stochastically(value, random_bits(value, self._starts[stream]))
        if self._skip is None:
            stored.copy_(value)
            return
        value = value.to(stored.dtype)
        if stored.dtype == torch.int16:  # Ascend would select among those on its AI CPU.
            stored, value = (each.unsqueeze(-1).view(torch.int8) for each in (stored, value))
        torch.where(self._skip, stored, value, out=stored)


def join_master(weight: Tensor, master: Tensor) -> Tensor:
    """The float32 weight. A weight that was loaded or edited since the last step wins."""
    wide = weight.float()
    if weight.dtype == torch.float16:
        return torch.where(master.half() == weight, master, wide)
    # A stale remainder moves a weight by under half a bfloat16 step, but would take 0 or inf
    # to NaN. Nothing that `split_master` writes does that.
    joined = (wide.view(torch.int32) + master).view(torch.float32)
    return torch.where(joined.isnan(), wide, joined)


def split_master(value: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The nearest 16-bit weight (bfloat16 ties round away from zero), and what restores `value`."""
    if dtype == torch.float16:
        return value.half(), value
    bits = _bits(value)
    weight = (bits + 0x8000).bitwise_and_(-0x10000)
    return weight.view(torch.float32).bfloat16(), bits.sub_(weight).to(torch.int16)


def round_stochastically(value: Tensor, bits: Tensor) -> Tensor:
    """To a float32 that bfloat16 holds, away from zero with the probability that leaves no bias."""
    return _bits(value).add_(bits).bitwise_and_(-0x10000).view(torch.float32)


def _bits(value: Tensor) -> Tensor:
    """A copy in int32, where NaN is the one that stays NaN whatever is added to its low half."""
    return value.nan_to_num(math.nan, math.inf, -math.inf).view(torch.int32)
