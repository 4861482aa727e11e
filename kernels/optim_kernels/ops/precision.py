"""Full-precision arithmetic on tensors stored in 16 bits. Fused kernels match these bit rules."""

from __future__ import annotations

import math
from collections.abc import Callable
from itertools import zip_longest

import torch
from torch import Tensor

from optim_kernels.ops import noise
from optim_kernels.ops.operands import ParamShard, StepDecision
from optim_kernels.ops.quantization import decode, encode, threshold

Rounding = Callable[[Tensor, Tensor, Tensor | None], Tensor]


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
        self._moments: tuple[Tensor, ...] | None = None
        self._words: Tensor | None = None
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
    def moments(self) -> tuple[Tensor, ...]:
        if self._moments is None:
            stored = zip_longest(self._shard.moments, self._shard.scales)
            self._moments = tuple(
                self._widen(moment, stream) if scales is None else decode(moment, scales)
                for stream, (moment, scales) in enumerate(stored, 1)
            )
        return self._moments

    @moments.setter
    def moments(self, values: tuple[Tensor, ...]) -> None:
        self._moments = values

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

    def shrink_weight(self, factor: float | Tensor) -> None:
        """Multiply the weight, in the pass that widens it if that is yet to come."""
        stored = self._shard.weight
        is_narrow = self._weight is None and self._shard.master is None and stored.itemsize == 2
        if is_narrow and not isinstance(factor, Tensor):
            self._weight = stored * stored.new_full((1,) * stored.ndim, factor, dtype=self._dtype)
        else:
            self.weight.mul_(factor)

    def store_moments(self, jitter: bool = False) -> None:
        """With `jitter`, stochastic rounding is `round_with_jitter`."""
        shard = self._shard
        moments = zip_longest(shard.moments, shard.scales, self.moments)
        for stream, (moment, scales, value) in enumerate(moments, 1):
            if scales is None:
                self._write(moment, value, stream, jitter)
            else:
                new_codes, new_scales = encode(value, scales, threshold(shard.step))
                StepDecision(skip=self._skip).write(moment, new_codes)
                StepDecision(skip=self._skip).write(scales, new_scales)

    def store(self, jitter: bool = False) -> None:
        self.store_moments(jitter)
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

    def _write(self, stored: Tensor, value: Tensor, stream: int = 0, jitter: bool = False) -> None:
        if value is stored:
            return
        if self._shard.noise is not None and stored.dtype == torch.bfloat16:
            self._write_stochastically(stored, value, stream, jitter)
        elif self._skip is None:
            stored.copy_(value)
        else:
            value = value.to(stored.dtype)
            if stored.dtype == torch.int16:  # Ascend would select among those on its AI CPU.
                stored, value = (each.unsqueeze(-1).view(torch.int8) for each in (stored, value))
            torch.where(self._skip, stored, value, out=stored)

    def _write_stochastically(
        self, stored: Tensor, value: Tensor, stream: int, jitter: bool
    ) -> None:
        rounding, row = self._rounding(stream, jitter)
        # Where the kernel obeyed a skip, the value is the stored one, and rounds to itself.
        skip = self._skip if stream >= self._self_skipping else None
        dense = stored.contiguous()
        for target, part in zip(_rows(dense, len(row)), _rows(value, len(row)), strict=True):
            own = row[: part.shape[1]]
            if skip is None:
                rounding(part, own, target)
            else:
                torch.where(skip, target, rounding(part, own, None), out=target)
        if dense is not stored:
            stored.copy_(dense)

    def _rounding(self, stream: int, jitter: bool) -> tuple[Rounding, Tensor]:
        """How to round a stream, and the row of noise that repeats along its elements."""
        shard, count = self._shard, max(self.shape.numel(), 1)
        assert shard.noise is not None
        if self._words is None:
            self._words = noise.stream_words(shard.noise, shard.step, 1 + len(shard.moments))
        place = shard.noise, self._words[stream], count
        if shard.noise.as_fused:
            return round_stochastically, noise.hashed_bits(*place)
        if not jitter:
            return round_stochastically, noise.periodic_bits(*place)
        factors = noise.periodic_factors(*place)
        if self._skip is not None and stream < self._self_skipping:
            factors.masked_fill_(self._skip, 1)
        return round_with_jitter, factors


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


def round_stochastically(value: Tensor, bits: Tensor, out: Tensor | None = None) -> Tensor:
    """To bfloat16, away from zero with the probability that leaves no bias."""
    rounded = _high_halves(value.view(torch.int32) + bits)
    # The carry takes a GPU's NaN, 0x7FFFFFFF, to −0. This term restores it, and moves no number.
    return torch.add(rounded, _high_halves(value), alpha=2**-20, out=out)


def round_with_jitter(value: Tensor, factors: Tensor, out: Tensor | None = None) -> Tensor:
    """To bfloat16 in a third of the bytes, but with noise even where a value has not changed.

    So it suits only a moving average, which forgets that noise. See `noise.periodic_factors`.
    """
    out = value.new_empty(value.shape, dtype=torch.bfloat16) if out is None else out
    return torch.mul(value, factors, out=out)


def _high_halves(words: Tensor) -> Tensor:
    return words.view(torch.bfloat16)[..., 1::2]


def _rows(tensor: Tensor, length: int) -> list[Tensor]:
    """Its elements in row-major order: a matrix of whole rows, then a shorter row if any remain."""
    flat = tensor.contiguous().view(-1)
    whole = len(flat) - len(flat) % length
    parts = flat[:whole].view(-1, length), flat[whole:].unsqueeze(0)
    return [part for part in parts if part.numel()]


def _bits(value: Tensor) -> Tensor:
    """A copy in int32, where NaN is the one that stays NaN whatever is added to its low half."""
    return value.nan_to_num(math.nan, math.inf, -math.inf).view(torch.int32)
