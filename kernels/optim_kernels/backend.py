"""The operations that a back end provides, and their portable form in plain torch.

A faster back end subclasses `Backend`, overrides what it can, and hands the rest to `super()`.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from optim_kernels import torch_ops
from optim_kernels.newton_schulz import Recipe, newton_schulz, normalize_
from optim_kernels.operands import Gate, Slot, chunks
from optim_kernels.precision import Work
from optim_kernels.rules import Adam, MuonJob, Rule

CPU_BATCH_BYTES, DEVICE_BATCH_BYTES = 32 << 20, 256 << 20
_AMX_MIN_SIDE = 256


class Backend:
    """Kernels for one device. Call them with gradients and autocast off."""

    name = "portable"
    """Back ends of one name give the same bits for the same input."""

    def __init__(self, device: torch.device, adam_style: str = "fused") -> None:
        self.device = device
        # Ascend's fused operator is left to the npu back end, which checks it first.
        unchecked = (device.type, adam_style) == ("npu", "fused")
        self.adam_style = "foreach" if unchecked else adam_style
        """Which of torch's operators run Adam here: "fused", "foreach" or "loop"."""
        self.batch_bytes = CPU_BATCH_BYTES if device.type == "cpu" else DEVICE_BATCH_BYTES
        """The most float32 input in one batch. Scratch memory is a small multiple of it."""
        self.ran: Counter[tuple[str, str]] = Counter()
        """(operation, kernel) → how many tensors or matrices it has handled."""

    def norm(self, tensors: Sequence[Tensor]) -> Tensor:
        """The L2 norm over non-empty tensors: a float64 scalar, float32 where there is none."""
        self.ran["norm", "portable"] += len(tensors)
        return torch_ops.norm(tensors)

    def advance(self, steps: Sequence[Tensor], gate: Gate) -> None:
        """Count one more update, unless it is skipped."""
        count = steps[0].new_ones(()) if gate.skip is None else (~gate.skip).long()
        # `alpha` picks the form that adds one tensor. On Ascend the others take no int64.
        torch._foreach_add_(list(steps), count, alpha=1)

    def update(self, rule: Rule, slots: Sequence[Slot], gate: Gate) -> None:
        """Apply an elementwise rule to non-empty slots whose steps have been advanced."""
        operation = type(rule).__name__.lower()
        for chunk in chunks(slots, lambda slot: 4 * slot.weight.numel(), self.batch_bytes // 8):
            works = [Work(slot, gate) for slot in chunk]
            self.ran[operation, self._apply(rule, works)] += len(works)
            for work in works:
                work.store()

    def _apply(self, rule: Rule, works: Sequence[Work]) -> str:
        if isinstance(rule, Adam):
            if self.adam_style == "fused" and all(map(torch_ops.suits_fused_adam, works)):
                with rule.averaging(works):
                    torch_ops.fused_adam(rule, works)
                return "portable/fused"
            if self.adam_style == "foreach":
                with rule.averaging(works):
                    torch_ops.foreach_adam(rule, works)
                return "portable/foreach"
        for work in works:
            rule.apply(work)
        return "portable"

    def muon(
        self, jobs: Sequence[MuonJob], rows: int, cols: int, recipe: Recipe, gate: Gate
    ) -> None:
        """A whole update. In row-major order, each slot is one or more rows × cols matrices."""
        sizes = [job.slot.weight.numel() for job in jobs]

        def by_job(batch: Tensor) -> list[Tensor]:
            parts = zip(batch.reshape(-1).split(sizes), jobs, strict=True)
            return [part.view(job.slot.weight.shape) for part, job in parts]

        shape = sum(sizes) // (rows * cols), rows, cols
        batch = torch.empty(shape, dtype=direction_dtype(recipe), device=self.device)
        self.muon_direction(jobs, by_job(batch), gate)
        self.muon_descend(jobs, by_job(self.orthogonalize(batch, recipe)), gate)

    def muon_direction(
        self, jobs: Sequence[MuonJob], outs: Sequence[Tensor | None], gate: Gate
    ) -> None:
        """Advance the momentum, and write Newton-Schulz's input to each `out` that is given."""
        self.ran["muon_direction", "portable"] += len(jobs)
        for job, out in zip(jobs, outs, strict=True):
            work = Work(job.slot, gate)
            direction = job.rule.direction(work)
            if out is not None:
                out.copy_(direction)
            work.store()

    def muon_descend(self, jobs: Sequence[MuonJob], updates: Sequence[Tensor], gate: Gate) -> None:
        """Decay the weights and subtract the orthogonal updates, which have any float dtype."""
        self.ran["muon_descend", "portable"] += len(jobs)
        for job, update in zip(jobs, updates, strict=True):
            work = Work(job.slot._replace(moments=()), gate)
            job.rule.descend(work, update, job.scale)
            work.store()

    def orthogonalize(self, batch: Tensor, recipe: Recipe) -> Tensor:
        """Use up a contiguous 3-D batch in `direction_dtype`; the result is in `ns_dtype`."""
        self.ran["orthogonalize", self.name] += len(batch)
        dtype = self.ns_dtype(recipe, *batch.shape[1:])
        return self._iterate(normalize_(batch).to(dtype), recipe)

    def _iterate(self, unit: Tensor, recipe: Recipe) -> Tensor:
        if unit.dtype == torch.float32 and self._narrows_float32():
            recipe = recipe._replace(method="direct")  # Gram steps would amplify that rounding.
        return newton_schulz(unit, recipe, self)

    def _narrows_float32(self) -> bool:
        """Whether the user lets float32 products round their inputs to about 10 bits."""
        return self.device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32"

    def ns_dtype(self, recipe: Recipe, rows: int, cols: int) -> torch.dtype:
        """The recipe's dtype, or else the fastest one that is accurate enough."""
        if recipe.dtype is not None:
            return recipe.dtype
        if self.device.type != "cpu":
            return torch.float16
        # Without matrix units a CPU multiplies 16-bit floats several times slower than float32.
        fast = min(rows, cols) >= _AMX_MIN_SIDE and _has_amx()
        return torch.bfloat16 if fast else torch.float32

    def product(self, a: Tensor, b: Tensor, beta: float = 0.0) -> Tensor:
        """See `newton_schulz.Products`."""
        self.ran["product", "portable"] += len(a)
        return torch_ops.product(a, b, beta)

    def symmetric(self, a: Tensor, b: Tensor, alpha: float = 1.0, beta: float = 0.0) -> Tensor:
        """See `newton_schulz.Products`."""
        self.ran["symmetric", "portable"] += len(a)
        return torch_ops.symmetric(a, b, alpha, beta)

    def fetch(self, values: Tensor) -> Callable[[bool], list[float] | None]:
        """Start copying a vector to the host. `read(wait)` gives None until it has arrived."""
        if self.device.type == "cpu":
            return lambda wait: values.tolist()
        copy = values.to("cpu", non_blocking=True)
        arrived = torch.Event(self.device)
        arrived.record(torch.accelerator.current_stream(self.device))

        def read(wait: bool) -> list[float] | None:
            if wait:
                arrived.synchronize()
            return copy.tolist() if arrived.query() else None

        return read


def direction_dtype(recipe: Recipe) -> torch.dtype:
    """Newton-Schulz's input is normalised before it is narrowed, so it arrives wide."""
    return torch.float64 if recipe.dtype == torch.float64 else torch.float32


def _has_amx() -> bool:
    return bool(torch.cpu._is_amx_tile_supported() and torch.cpu._init_amx())
