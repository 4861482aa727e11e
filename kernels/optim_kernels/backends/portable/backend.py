"""The operations that a back end provides, and their portable form in plain torch.

A faster back end subclasses `Backend`, and calls `super()` for what its kernels cannot take.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from optim_kernels import _compat
from optim_kernels.backends.devices import cuda_allows_tf32
from optim_kernels.backends.normuon import OutputVariances, joined, normalize_outputs_
from optim_kernels.backends.portable import adafactor, lamb, torch_ops
from optim_kernels.backends.portable import adam as torch_adam
from optim_kernels.newton_schulz.iteration import NewtonSchulz, direction_dtype, newton_schulz
from optim_kernels.newton_schulz.products import normalized
from optim_kernels.ops.chunks import chunks_of
from optim_kernels.ops.operands import ParamShard, StepDecision
from optim_kernels.ops.precision import Fp32View
from optim_kernels.ops.shards import MatrixJobs
from optim_kernels.ops.updates import Adam, Lamb, MatrixJob, Muon, Update

CPU_BATCH_BYTES, DEVICE_BATCH_BYTES = 32 << 20, 256 << 20
_AMX_MIN_SIDE = 256
_FLOAT16_MAX = 65504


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
        self.adam_operator = torch_adam.OPERATORS.get(device.type, torch_adam.Operator())
        self.batch_bytes = CPU_BATCH_BYTES if device.type == "cpu" else DEVICE_BATCH_BYTES
        """The most float32 matrices in one batch, in bytes. Scratch memory is a few times that."""
        self.muon_batch_bytes = self.batch_bytes
        """`batch_bytes` for the batches that go to `muon`."""
        self.chunk_elements = self.batch_bytes // (32 if device.type == "cpu" else 64)
        """The most elements of a tensor that a rule gets at once, which bounds its temporaries."""
        self.prefers_fast = False
        """Whether the method "fast" has been measured to be quicker here than "gram"."""
        self.has_fast_bfloat16 = False
        """Whether `ns_dtype` may choose the bfloat16 products of a CPU's vector units."""
        self.ran: Counter[tuple[str, str]] = Counter()
        """(operation, kernel) → how many tensors or matrices it has handled."""
        self.failed: Mapping[str, str] = {}
        """Kernel → how it failed the self-check. A subclass calls `super()` in their place."""

    def retire(self, failed: Mapping[str, str]) -> None:
        """Stop using these kernels. Results then round differently, so `name` changes too."""
        self.failed = failed
        if failed:
            self.name = f"{type(self).name} without {', '.join(sorted(failed))}"

    def variants(self, kernel: str) -> Sequence[Backend]:
        """Back ends that together run every compiled variant of `kernel`, for the self-check."""
        return [self]

    def norm(self, tensors: Sequence[Tensor]) -> Tensor:
        """The L2 norm over non-empty tensors: in float64, or float32 if the device lacks that."""
        self.ran["norm", "portable"] += len(tensors)
        return torch_ops.norm(tensors)

    def norm_of_each(self, tensors: Sequence[Tensor]) -> Tensor:
        """A vector with each tensor's `norm`."""
        return torch.stack([self.norm([tensor]) for tensor in tensors])

    def advance(self, steps: Sequence[Tensor], decision: StepDecision) -> None:
        """Count one more update, unless it is skipped."""
        count = steps[0].new_ones(()) if decision.skip is None else (~decision.skip).long()
        # `alpha` picks the overload that adds one tensor. On Ascend no other takes int64.
        _compat.foreach_add_(list(steps), count, alpha=1)

    def update(self, update: Update, shards: Sequence[ParamShard], decision: StepDecision) -> None:
        """Apply an elementwise update to non-empty shards whose steps have been advanced."""
        is_adam = isinstance(update.fused, Adam) and not update.cautious
        style, limit = self.adam_style if is_adam else "loop", self.chunk_elements
        listed = []
        for shard in shards:
            suits = style == "foreach" or (style == "fused" and self.adam_operator.takes(shard))
            if suits and not shard.scales:
                listed.append(shard)
                continue
            self.ran[update.name, "portable"] += 1
            for _, chunk in chunks_of(shard, limit):
                update.apply(p := Fp32View(chunk, decision))
                p.store(update.jitters)
        if listed:
            self.ran[update.name, f"portable/{style}"] += len(listed)
            if style == "fused":
                torch_adam.fused(self.adam_operator, update, listed, decision, limit)
            else:
                torch_adam.foreach(update, listed, decision, limit)

    def advance_factors(
        self, update: Update, shards: Sequence[ParamShard], decision: StepDecision
    ) -> None:
        """Adafactor's first pass over non-empty matrices, which writes their `reduced` tensors."""
        self.ran["adafactor_factors", "portable"] += len(shards)
        for shard in shards:
            adafactor.advance_factors(update, shard, decision, self.chunk_elements)

    def measure(
        self, update: Update, shards: Sequence[ParamShard], decision: StepDecision
    ) -> Tensor:
        """Advance a `TwoPass` rule's moments. Returns ‖w‖² and ‖a‖² for each non-empty shard."""
        self.ran[f"{update.name}_measure", "portable"] += len(shards)
        measure = lamb.measure if isinstance(update.fused, Lamb) else adafactor.measure
        return torch.stack([measure(update, s, decision, self.chunk_elements) for s in shards])

    def descend(
        self, update: Update, shards: Sequence[ParamShard], trusts: Tensor, decision: StepDecision
    ) -> None:
        """Step each shard along a `TwoPass` rule's update a, times the shard's trust ratio."""
        self.ran[f"{update.name}_descend", "portable"] += len(shards)
        descend = lamb.descend if isinstance(update.fused, Lamb) else adafactor.descend
        for shard, trust in zip(shards, trusts.unbind(), strict=True):
            descend(update, shard, trust, decision, self.chunk_elements)

    def muon(
        self,
        jobs: Sequence[MatrixJob],
        rows: int,
        cols: int,
        ns: NewtonSchulz,
        decision: StepDecision,
        variances: OutputVariances | None = None,
    ) -> None:
        """A whole update of Muon, or with `variances` of NorMuon.

        In row-major order, each shard is some rows × cols matrices.
        """

        def transform(batch: Tensor) -> Tensor:
            batch = self.orthogonalize(batch, ns)
            return self.normalize_outputs(batch, variances, decision) if variances else batch

        self.matrix_update(jobs, rows, cols, direction_dtype(ns), transform, decision)

    def matrix_update(
        self,
        jobs: Sequence[MatrixJob],
        rows: int,
        cols: int,
        dtype: torch.dtype,
        transform: Callable[[Tensor], Tensor],
        decision: StepDecision,
    ) -> None:
        """Like `muon`, but `transform` replaces Newton-Schulz. It gets a batch of `dtype`."""
        jobs = MatrixJobs.of(jobs)
        updates = transform(self._directions(jobs, rows, cols, dtype, decision))
        self.muon_descend(jobs, jobs.shards.views_of(updates), decision)

    def _directions(
        self, jobs: MatrixJobs, rows: int, cols: int, dtype: torch.dtype, decision: StepDecision
    ) -> Tensor:
        count = sum(map(Tensor.numel, jobs.shards.weights)) // (rows * cols)
        batch = torch.empty(count, rows, cols, dtype=dtype, device=self.device)
        self.muon_direction(jobs, jobs.shards.views_of(batch), decision)
        return batch

    def muon_direction(
        self, jobs: Sequence[MatrixJob], outs: Sequence[Tensor | None], decision: StepDecision
    ) -> None:
        """Advance the momentum, and write Newton-Schulz's input to each `out` that is given."""
        self.ran["muon_direction", "portable"] += len(jobs)
        for job, out in zip(jobs, outs, strict=True):
            shard = job.shard._replace(moments=job.update.split_moments(job.shard)[0])
            is_cut = job.update.fused or shard.scales  # A custom rule may need the whole shard.
            chunks = chunks_of(shard, self.chunk_elements) if is_cut else [(None, shard)]
            for index, chunk in chunks:
                p = Fp32View(chunk, decision)
                _write_direction(
                    job.update, chunk, p, out if out is None or index is None else out[index]
                )
                for stored, moment in zip(chunk.moments, p.moments, strict=True):
                    if stored.dtype == torch.float16:  # One inf would turn a whole matrix into NaN.
                        moment.copy_(moment.clamp(-_FLOAT16_MAX, _FLOAT16_MAX))
                p.store_moments()

    def muon_descend(
        self, jobs: Sequence[MatrixJob], updates: Sequence[Tensor], decision: StepDecision
    ) -> None:
        """Apply weight decay, subtract `updates` of any float dtype, and update the average."""
        self.ran["muon_descend", "portable"] += len(jobs)
        for job, update in zip(jobs, updates, strict=True):
            _, average = job.update.split_moments(job.shard)
            shard = job.shard._replace(moments=average, scales=())
            for index, chunk in chunks_of(shard, self.chunk_elements):
                with job.update.averaging([p := Fp32View(chunk, decision)]):
                    job.update.descend(p, update if index is None else update[index], job.scale)
                p.store()

    def orthogonalize(self, batch: Tensor, ns: NewtonSchulz) -> Tensor:
        """Orthogonalize a contiguous 3-D batch; overwrites it. The result is in `ns_dtype`."""
        kernel = "portable" if "orthogonalize" in self.failed else self.name
        self.ran["orthogonalize", kernel] += len(batch)
        dtype = self.ns_dtype(ns, *batch.shape[1:])
        return self._iterate(normalized(batch, dtype), ns)

    def normalize_outputs(
        self, batch: Tensor, variances: OutputVariances, decision: StepDecision
    ) -> Tensor:
        """NorMuon's update, in at least float32, from an orthogonalized batch; overwrites it."""
        self.ran["normalize_outputs", "portable"] += len(batch)
        batch = batch.to(torch.promote_types(batch.dtype, torch.float32))
        by_output = batch.mT if variances.inputs_first else batch
        with joined(variances.tensors, batch.dtype, decision) as variance:
            normalize_outputs_(by_output, variance.view(len(batch), -1, 1), variances.beta2)
        return batch

    def _iterate(self, unit: Tensor, ns: NewtonSchulz) -> Tensor:
        if unit.dtype == torch.float32 and self._narrows_float32():
            ns = ns._replace(method="direct")  # Gram steps would amplify that rounding.
        return newton_schulz(unit, ns, self)

    def _narrows_float32(self) -> bool:
        """Whether the user lets float32 products round their inputs to about 10 bits."""
        return self.device.type == "cuda" and cuda_allows_tf32()

    def ns_dtype(self, ns: NewtonSchulz, rows: int, cols: int) -> torch.dtype:
        """The dtype of the products: `ns.dtype`, or the fastest one that is accurate enough."""
        if ns.dtype is not None:
            return ns.dtype
        if self.device.type != "cpu":
            return torch.float32 if "float16" in self.failed else torch.float16
        return torch.bfloat16 if suits_amx(rows, cols) else torch.float32

    def product(self, a: Tensor, b: Tensor, beta: float = 0.0) -> Tensor:
        """See `Products`."""
        self.ran["product", "portable"] += len(a)
        return torch_ops.product(a, b, beta)

    def symmetric(self, a: Tensor, b: Tensor, alpha: float = 1.0, beta: float = 0.0) -> Tensor:
        """See `Products`."""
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


def _write_direction(update: Update, shard: ParamShard, p: Fp32View, out: Tensor | None) -> None:
    """Advance the momentum in `p`, and write the direction to `out`."""
    muon = update.fused
    if isinstance(muon, Muon) and shard.moments[0].dtype == torch.bfloat16:
        # This saves two passes of the rule's own formula: an upcast, and the copy to `out`.
        direction = p.grad.add(shard.moments[0], alpha=muon.momentum)
        p.moments = (direction,)
        if muon.nesterov and out is not None:
            torch.add(p.grad, direction, alpha=muon.momentum, out=out)
            return
    else:
        direction = update.direction(p)
    if out is not None:
        out.copy_(direction)


def suits_amx(rows: int, cols: int) -> bool:
    """Whether to use the CPU's matrix units, which only torch's bfloat16 products reach."""
    return min(rows, cols) >= _AMX_MIN_SIDE and _compat.has_amx()
