"""Float32 arithmetic on tensors that are stored in 16 bits or fewer.

The C and Triton kernels round exactly as the functions here do.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from itertools import zip_longest

import torch
from torch import Tensor

from optim_kernels.ops import noise
from optim_kernels.ops.operands import ParamShard, StepDecision
from optim_kernels.ops.quantization import decode, encode, threshold

Rounding = Callable[[Tensor, Tensor, Tensor | None], Tensor]

_ONE_THREAD = 1 << 15  # torch splits a longer sum between threads, so its rounding would vary.


class Fp32View:
    """A shard in float32 (float64 stays), its gradient scaled. Change it in place, then `store`.

    A float32 tensor is not copied, unless the step may be skipped and its old value is needed.
    `self_skipping` counts the tensors, from the weight on through the moments, that go to an
    operator which skips the step by itself. Those are not copied either.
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
        self._hidden_skip: Tensor | None = None

    @functools.cached_property
    def step(self) -> float | Tensor:
        """Read on first use, so that code that does without it can be traced."""
        step = self._shard.step
        return float(step) if step.device.type == "cpu" else step.to(self._dtype)

    @property
    def weight(self) -> Tensor:
        """Converted on first use, so that a pass over the moments alone does not read it."""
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
                self._grad = grad * scale.view((1,) * grad.ndim)  # A 0-d scale would not upcast.
            else:
                self._grad = grad.to(self._dtype) * scale
            if self._hidden_skip is not None:
                self._grad = torch.where(self._hidden_skip, self._grad.new_ones(()), self._grad)
        return self._grad

    def hide_skip(self) -> None:
        """Make a skipped step look ordinary, for a formula that may raise on NaN or inf.

        Its gradient is then all ones, which is safe to divide by, and its `step` is at least 1.
        Call this before `grad` is first read.
        """
        if self._skip is not None:
            self._hidden_skip, step = self._skip, self.step
            self.step = step.clamp_min(1) if isinstance(step, Tensor) else max(step, 1.0)

    def shrink_weight(self, factor: float | Tensor) -> None:
        """Multiply the weight by `factor`, in the same pass as its upcast where possible."""
        stored = self._shard.weight
        is_narrow = self._weight is None and self._shard.master is None and stored.itemsize == 2
        if is_narrow and not isinstance(factor, Tensor):
            self._weight = stored * stored.new_full((1,) * stored.ndim, factor, dtype=self._dtype)
        else:
            self.weight.mul_(factor)

    def store_moments(self, jitter: bool = False) -> None:
        """Write the moments back. `jitter` picks `round_with_jitter` for stochastic rounding."""
        shard = self._shard
        moments = zip_longest(shard.moments, shard.scales, self.moments)
        for stream, (moment, scales, value) in enumerate(moments, 1):
            if scales is None:
                self._write(moment, value, stream, jitter)
            else:
                quantized, new_scales = encode(value, scales, threshold(shard.step))
                StepDecision(skip=self._skip).write(moment, quantized)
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
            if stored.dtype == torch.int16:  # Ascend runs `where` on int16 on its slow AI CPU.
                stored, value = (each.unsqueeze(-1).view(torch.int8) for each in (stored, value))
            torch.where(self._skip, stored, value, out=stored)

    def _write_stochastically(
        self, stored: Tensor, value: Tensor, stream: int, jitter: bool
    ) -> None:
        rounding, row = self._rounding(stream, jitter)
        # If the operator skipped the step itself, `value` is unchanged and rounds to `stored`.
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
        """The rounding function for a tensor, and the row of noise that repeats along it."""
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
    """The float32 weight. If `weight` was edited since the last step, it overrides `master`."""
    wide = weight.float()
    if weight.dtype == torch.float16:
        # In a comparison of floats, Inductor would skip the rounding and so drop the master.
        is_current = master.half().view(torch.int16) == weight.view(torch.int16)
        return torch.where(is_current, master, wide)
    # A stale remainder moves a weight by under half a bfloat16 step, but would take 0 or inf
    # to NaN. Nothing that `split_master` writes does that.
    joined = (wide.view(torch.int32) + master).view(torch.float32)
    return torch.where(joined.isnan(), wide, joined)


def split_master(value: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The nearest 16-bit weight (bfloat16 ties round away from zero), and its master."""
    if dtype == torch.float16:
        return value.half(), value
    bits = _bits(value)
    weight = (bits + 0x8000).bitwise_and_(-0x10000)
    return weight.view(torch.float32).bfloat16(), bits.sub_(weight).to(torch.int16)


def round_stochastically(value: Tensor, bits: Tensor, out: Tensor | None = None) -> Tensor:
    """Round to bfloat16, up or down at random, so that the mean is `value`."""
    rounded = _high_halves(value.view(torch.int32) + bits)
    # Adding the bits turns a GPU's NaN, 0x7FFFFFFF, into −0. This term restores the NaN, and is
    # too small to change any other value.
    return torch.add(rounded, _high_halves(value), alpha=2**-20, out=out)


def round_stochastically_(value: Tensor, bits: Tensor) -> Tensor:
    """`round_stochastically` in place, with a result in float32. A compiler can fuse this form."""
    words = value.nan_to_num_(math.nan, math.inf, -math.inf).view(torch.int32)
    words.add_(bits).bitwise_and_(-0x10000)
    return value


def round_with_jitter(value: Tensor, factors: Tensor, out: Tensor | None = None) -> Tensor:
    """Round to the nearest bfloat16 after multiplying by `noise.periodic_factors`.

    That moves a third of the bytes of `round_stochastically`, but adds noise even to a value that
    has not changed. So it suits only a moving average, in which old noise decays.
    """
    out = value.new_empty(value.shape, dtype=torch.bfloat16) if out is None else out
    return torch.mul(value, factors, out=out)


def wide_sum(terms: Tensor, dims: tuple[int, ...]) -> Tensor:
    """A sum that does not depend on the thread count, in float64 where the device has that.

    The summed dimensions are kept with size 1, unless all dimensions are summed.
    """
    if terms.ndim - 1 in dims and terms.ndim > 1 and terms.shape[-1] <= _ONE_THREAD:
        terms = terms.sum(-1, keepdim=True)
    dtype = torch.float64 if terms.device.type in ("cpu", "cuda") else terms.dtype
    if len(dims) == terms.ndim:
        return terms.sum(dtype=dtype)
    return terms.sum(dims, keepdim=True, dtype=dtype) if dims else terms.to(dtype, copy=True)


def _high_halves(words: Tensor) -> Tensor:
    return words.view(torch.bfloat16)[..., 1::2]


def _rows(tensor: Tensor, length: int) -> list[Tensor]:
    """The elements as a matrix with rows of `length`, then one shorter row if any remain."""
    flat = tensor.contiguous().view(-1)
    whole = len(flat) - len(flat) % length
    parts = flat[:whole].view(-1, length), flat[whole:].unsqueeze(0)
    return [part for part in parts if part.numel()]


def _bits(value: Tensor) -> Tensor:
    """The bits as int32, with each NaN replaced by one that survives a carry from the low half."""
    return value.nan_to_num(math.nan, math.inf, -math.inf).view(torch.int32)
