"""Full-precision arithmetic on tensors stored in 16 bits. Fused kernels match these bit rules."""

from __future__ import annotations

from itertools import zip_longest
from typing import TypeVar

import torch
from torch import Tensor

from optim_kernels.operands import Noise, ParamShard, StepDecision
from optim_kernels.quantization import decode, encode, threshold

_Word = TypeVar("_Word", int, Tensor)
_MASK = 0xFFFFFFFF


class Fp32View:
    """A shard in float32 (float64 stays), its gradient scaled. Change it in place, then `store`.

    Where the shard needs neither widening nor a guard against a skip, these are its own tensors.
    """

    def __init__(self, shard: ParamShard, decision: StepDecision) -> None:
        self._shard, self._skip = shard, decision.skip
        self._dtype = torch.promote_types(shard.weight.dtype, torch.float32)
        self._scale = decision.scale
        self.shape = shard.weight.shape
        self._weight: Tensor | None = None
        self._grad: Tensor | None = None
        self.moments = tuple(
            self._widen(moment) if scales is None else decode(moment, scales)
            for moment, scales in zip_longest(shard.moments, shard.scales)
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
            grad = self._shard.grad.to(self._dtype)
            self._grad = grad if self._scale is None else grad * self._scale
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

    def _widen(self, stored: Tensor) -> Tensor:
        wide = stored.to(self._dtype)  # torch-npu ignores `copy=True` beside a dtype alone.
        return wide.clone() if wide is stored and self._skip is not None else wide

    def _write(self, stored: Tensor, value: Tensor, stream: int = 0) -> None:
        if value is stored:
            return
        noise = self._shard.noise
        if noise is not None and stored.dtype == torch.bfloat16:
            value = round_stochastically(value, random_bits(value, noise, self._shard.step, stream))
        if self._skip is not None:
            value = torch.where(self._skip, stored, value.to(stored.dtype))
        stored.copy_(value)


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
    bits = value.view(torch.int32)
    weight = _truncate(value, 0x8000)
    return weight.bfloat16(), (bits - weight.view(torch.int32)).to(torch.int16)


def round_stochastically(value: Tensor, bits: Tensor) -> Tensor:
    """float32 to bfloat16, away from zero with the probability that leaves no bias."""
    return _truncate(value, bits).bfloat16()


def _truncate(value: Tensor, carry: int | Tensor) -> Tensor:
    """Add `carry` to the low 16 bits, then clear them. NaN stays NaN."""
    cut = ((value.view(torch.int32) + carry) & -0x10000).view(torch.float32)
    return torch.where(value.isnan(), value, cut)


def random_bits(like: Tensor, noise: Noise, step: Tensor, stream: int) -> Tensor:
    """16 bits for each element, from a hash: no generator has to be saved, shared or disturbed.

    In uint32 arithmetic, mix(offset + index + mix(key + mix(4·step + stream))) >> 16, where
    stream 0 rounds the weight and stream i the i-th moment.
    """
    start = mix(mix((4 * step + stream) & _MASK) + noise.key & _MASK) + noise.offset
    index = torch.arange(like.numel(), device=like.device).view(like.shape)
    return (mix(index + start & _MASK) >> 16).int()


def mix(x: _Word) -> _Word:
    """Chris Wellons' 32-bit integer hash, lowbias32, on values held in 64 bits."""
    x = (x ^ x >> 16) * 0x7FEB352D & _MASK
    x = (x ^ x >> 15) * 0x846CA68B & _MASK
    return x ^ x >> 16
