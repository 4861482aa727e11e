"""The self-check's cases: every fused kernel, in each format and layout that it treats apart.

To check a new elementwise kernel, add it to `_updates`, and its formula to `expected_direction`.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from optim_kernels.backends.normuon import OutputVariances
from optim_kernels.backends.portable.backend import Backend
from optim_kernels.newton_schulz.coefficients import resolve
from optim_kernels.newton_schulz.iteration import NewtonSchulz
from optim_kernels.ops.operands import Noise, ParamShard, StepDecision
from optim_kernels.ops.precision import Fp32View, join_master, split_master
from optim_kernels.ops.quantization import encode, scales_shape
from optim_kernels.ops.updates import (
    Adafactor,
    Adagrad,
    Adam,
    Fused,
    Lamb,
    Lion,
    MatrixJob,
    Muon,
    Sgd,
    TwoPass,
    Update,
    debias,
)

_CPU = torch.device("cpu")
Results = dict[str, Tensor]

# The dtype of the weight, that of its moments, and the precision.
_FORMATS = (
    (torch.float32, torch.float32, "native"),
    (torch.float16, torch.float16, "native"),
    (torch.bfloat16, torch.bfloat16, "native"),
    (torch.float16, torch.float32, "master"),
    (torch.bfloat16, torch.float32, "master"),
    (torch.bfloat16, torch.bfloat16, "stochastic"),
)
_NOISE = 0xC0FFEE42, 2**32 - 100
_SIZES = (264, 259)  # One size takes the aligned variant of a kernel, and one does not.
_LONG = 17000  # More elements than one Triton program covers.
_ALSO_IN_INT8 = ("Adam with an average", "Lion", "Muon")
_INT8_SHAPES = ((5, 72), (7, 3, 15), (130, 129))  # Each has rows that end in part of a block.
_FACTORED_SHAPES = ((8, 3, 11), (2, 515, 17))  # Short and aligned lines; long and unaligned ones.
_SIDE, _OTHER_SIDE = 272, 336  # Past the smallest that a product kernel takes, and not whole tiles.


class Case(NamedTuple):
    name: str
    kernels: tuple[str, ...]
    """The keys in `Backend.failed` of the kernels that may be at fault, least important first."""
    run: Callable[[Backend], Results]
    tolerance: float | None = None


def cases() -> Iterator[Case]:
    yield Case("the norm", ("norm",), _norms)
    for name, (update, moments) in _updates().items():
        is_muon = isinstance(update.fused, Muon)
        kernels = ("muon_direction", "muon_descend") if is_muon else (update.name,)
        for int8 in (False, True) if name in _ALSO_IN_INT8 else (False,):
            title = f"{name}, in int8," if int8 else name
            step = functools.partial(_step, update, moments, int8)
            yield Case(title, kernels, functools.partial(step, False))
            yield Case(f"a skipped step of {title}", kernels, functools.partial(step, True), 0.0)
    for skip in (False, True):
        title = "a skipped normalization of NorMuon" if skip else "NorMuon's normalization"
        yield Case(title, ("normalize_outputs",), functools.partial(_normalizations, skip), 1e-5)
    yield Case("stochastic rounding on torch's operators", ("rounding",), _roundings)
    yield Case("the symmetric product", ("symmetric",), _symmetric_products, 2e-3)
    suspects = "orthogonalize", "symmetric", "product", "float16"
    # Products that round once are off by 0.02. CANN's round each term, and come to 0.05 to 0.09.
    yield Case("Newton-Schulz", suspects, _newton_schulz, 0.15)
    yield Case("Newton-Schulz near float16's subnormals", suspects, _faint_rows, 0.1)
    # Rounding the result is off by 5e-4. Sums that are kept in float16 are off by 0.015 and 0.027.
    yield Case("the long sums of a product", ("product", "symmetric", "float16"), _long_sums, 4e-3)


def _updates() -> dict[str, tuple[Update, int]]:
    """Each update, with its number of moments. Large settings make a fault visible in 16 bits."""

    def update(fused: Fused, **options: Any) -> Update:
        direction = functools.partial(expected_direction, fused)
        return Update(type(fused).__name__.lower(), direction, 0.3, fused=fused, **options)

    fixed_average = {"ema_decay": 0.7, "ema_warmup": False}
    decay = {"weight_decay": 0.4, "ema_decay": 0.7}
    return {
        "AdamW": (update(Adam(0.8, 0.9, 0.1), weight_decay=0.4), 2),
        "cautious AdamW": (update(Adam(0.8, 0.9, 0.1), weight_decay=0.4, cautious=True), 2),
        "Adam with an average": (update(Adam(0.8, 0.9, 0.1, l2=0.4), ema_decay=0.7), 2),
        "SGD": (update(Sgd(0.0, False, l2=0.4)), 0),
        "SGD with momentum": (update(Sgd(0.8, False, l2=0.0)), 1),
        "SGD with an average": (update(Sgd(0.0, False, l2=0.4), **fixed_average), 0),
        "Adagrad": (update(Adagrad(0.1, l2=0.4)), 1),
        "Adagrad with an average": (update(Adagrad(0.1, l2=0.0), ema_decay=0.7), 1),
        "Lion": (update(Lion(0.83, 0.91), weight_decay=0.4), 1),
        "cautious Lion": (
            update(Lion(0.83, 0.91), weight_decay=0.4, cautious=True, **fixed_average),
            1,
        ),
        "LAMB": (update(Lamb(0.8, 0.9, 0.1, 0.4, True, math.inf)), 2),
        "LAMB with an average": (update(Lamb(0.8, 0.9, 0.1, 0.0, False, 10.0), ema_decay=0.7), 2),
        "Adafactor on vectors": (update(Adafactor(-0.8, 0.5, 2.0, 1.0, True, False), **decay), 1),
        "Adafactor on matrices": (
            update(Adafactor(-0.3, None, 0.1, 1.5, False, True), cautious=True, **decay),
            0,
        ),
        "Muon": (update(Muon(0.8, True), weight_decay=0.4), 1),
        "cautious Muon": (update(Muon(0.8, False), weight_decay=0.4, cautious=True), 1),
        "Muon with an average": (update(Muon(0.8, True), **fixed_average), 1),
    }


def expected_direction(fused: Fused, p: Fp32View) -> Tensor:
    """The formula of each fused kernel. The rules cannot supply it: they import this package."""
    assert not isinstance(fused, TwoPass), "its passes state their own formula"
    if isinstance(fused, Lion):
        direction = p.moments[0].lerp(p.grad, 1 - fused.beta1).sign()
        p.moments[0].lerp_(p.grad, 1 - fused.beta2)
        return direction
    g = p.grad if isinstance(fused, Muon) else p.grad + fused.l2 * p.weight
    if isinstance(fused, Adam):
        m = p.moments[0].lerp_(g, 1 - fused.beta1) / debias(fused.beta1, p.step)
        v = p.moments[1].lerp_(g * g, 1 - fused.beta2) / debias(fused.beta2, p.step)
        return m / (v.sqrt() + fused.eps)
    if isinstance(fused, Adagrad):
        return g / (p.moments[0].add_(g * g).sqrt() + fused.eps)
    if not fused.momentum:
        return g
    buffer = p.moments[0].mul_(fused.momentum).add_(g)
    return g + fused.momentum * buffer if fused.nesterov else buffer


def _sampler() -> Callable[..., Tensor]:
    generator = torch.Generator().manual_seed(0)
    return functools.partial(torch.randn, generator=generator, dtype=torch.float32, device=_CPU)


def _norms(backend: Backend) -> Results:
    sample = _sampler()
    tensors = [
        sample(size).to(backend.device, dtype)
        for dtype in (torch.float32, torch.float16, torch.bfloat16)
        for size in (*_SIZES, _LONG)
    ]
    results = {"finite gradients": backend.norm(tensors)}
    for bad in (math.inf, math.nan):
        results[f"a gradient of {bad}"] = backend.norm([tensors[0], tensors[1] * bad]).isfinite()
    return results


def _step(update: Update, moments: int, int8: bool, skip: bool, backend: Backend) -> Results:
    device, sample = backend.device, _sampler()
    is_factored = isinstance(update.fused, Adafactor) and not moments
    vectors = [(size,) for size in (*_SIZES, _LONG)]
    *sizes, long = _INT8_SHAPES if int8 else _FACTORED_SHAPES if is_factored else vectors
    kinds = [(size, *form) for form in _FORMATS for size in sizes] + [(long, *_FORMATS[0])]
    if isinstance(update.fused, Adafactor):  # Its moment is always float32.
        kinds = [(size, dtype, torch.float32, precision) for size, dtype, _, precision in kinds]
    steps = itertools.cycle((7, 1) if skip else (7, 0, 10**6))
    shards = [
        _shard(sample, device, moments, update.averages, next(steps), *kind) for kind in kinds
    ]
    if int8:
        shards = [_quantized(shard, moments, sample) for shard in shards]
    if is_factored:
        shards = [_factored(shard, sample) for shard in shards]
    # Halved 16-bit gradients could cancel a quantized moment, and its last bit then decide a scale.
    factor = math.nan if skip else math.sqrt(0.5) if int8 else 0.5
    scale = torch.full((), factor, dtype=torch.float32, device=device)
    decision = StepDecision(scale, scale.isnan())
    directions = [torch.zeros_like(shard.grad, dtype=torch.float32) for shard in shards]
    backend.advance([shard.step for shard in shards], decision)
    if isinstance(update.fused, Muon):
        jobs = [MatrixJob(shard, update, 1.5) for shard in shards]
        backend.muon_direction(jobs, directions, decision)
        backend.muon_descend(
            jobs, [sample(s.grad.shape).half().to(device) for s in shards], decision
        )
    elif isinstance(update.fused, TwoPass):
        if is_factored:
            backend.advance_factors(update, shards, decision)
        trusts = update.fused.trusts(backend.measure(update, shards, decision) / _SIZES[0])
        backend.descend(update, shards, trusts, decision)
    else:
        backend.update(update, shards, decision)
    results: Results = {}
    for (size, dtype, _, precision), shard, direction in zip(
        kinds, shards, directions, strict=True
    ):
        parts = {"step": shard.step, "weight": shard.weight, "gradient": shard.grad}
        parts |= {f"moment {index}": moment for index, moment in enumerate(shard.moments, 1)}
        parts |= {f"scales {n}": each for n, each in enumerate(shard.scales, 1) if each is not None}
        parts |= dict(zip(("row_var", "col_var"), shard.reduced, strict=False))
        if shard.master is not None:
            parts["master"] = join_master(shard.weight.cpu(), shard.master.cpu())
        if not skip:
            parts["direction"] = direction
        results |= {f"the {part} ({size} of {dtype}, {precision})": parts[part] for part in parts}
    return results


def _shard(
    sample: Callable[..., Tensor],
    device: torch.device,
    moments: int,
    averages: bool,
    steps: int,
    size: tuple[int, ...],
    dtype: torch.dtype,
    moment_dtype: torch.dtype,
    precision: str,
) -> ParamShard:
    weight, master = sample(size), None
    if precision == "master":
        weight, master = split_master(weight, dtype)
    moment_dtypes = [moment_dtype] * moments + [torch.float32] * averages
    return ParamShard(
        weight.to(device, dtype),
        sample(size).to(device, dtype),
        torch.full((), steps, dtype=torch.int64, device=device),
        tuple(sample(size).abs().to(device, each) for each in moment_dtypes),
        None if master is None else master.to(device),
        Noise(*_NOISE, as_fused=True) if precision == "stochastic" else None,
    )


def _quantized(shard: ParamShard, count: int, sample: Callable[..., Tensor]) -> ParamShard:
    """The shard with `count` quantized moments: the first signed, the second non-negative."""
    shape, device = shard.weight.shape, shard.weight.device
    like = torch.empty(scales_shape(shape), device=_CPU)
    pairs = [encode(values, like, 0.5) for values in (sample(shape), sample(shape).abs())[:count]]
    values, scales = ([each.to(device) for each in column] for column in zip(*pairs, strict=True))
    return shard._replace(moments=(*values, *shard.moments[count:]), scales=tuple(scales))


def _factored(shard: ParamShard, sample: Callable[..., Tensor]) -> ParamShard:
    *stack, height, width = shard.weight.shape
    shapes = (*stack, height, 1), (*stack, 1, width), (*stack, 1, 1)
    reduced = (sample(shape).abs().to(shard.weight.device) for shape in shapes)
    return shard._replace(reduced=tuple(reduced))


def _normalizations(skip: bool, backend: Backend) -> Results:
    """Both layouts in each dtype, on matrices of more than one tile, with a matrix of zeros."""
    sample, device, results = _sampler(), backend.device, {}
    decision = StepDecision(skip=torch.full((), skip, device=device))
    dtypes = torch.float32, torch.float16, torch.bfloat16
    for dtype, inputs_first in itertools.product(dtypes, (False, True)):
        batch, variance = sample(3, 70, 131), sample(3, 131 if inputs_first else 70).abs()
        batch[1], variance[1] = 0, 0
        variance, kind = variance.to(device), f"({dtype}, inputs first: {inputs_first})"
        variances = OutputVariances(variance.split([2, 1]), 0.7, inputs_first)
        update = backend.normalize_outputs(batch.to(device, dtype), variances, decision)
        results[f"the variances {kind}"] = variance
        if not skip:
            results[f"the update {kind}"] = update
    return results


def _roundings(backend: Backend) -> Results:
    """Rounds with the portable kernels' own noise. `_step` uses the fused kernels' noise."""
    form = torch.bfloat16, torch.bfloat16, "stochastic"
    shard = _shard(_sampler(), backend.device, 1, False, 7, (_LONG,), *form)
    p = Fp32View(shard._replace(noise=Noise(*_NOISE)), StepDecision())
    for value in (p.weight, *p.moments):
        value.mul_(0.9)
    p.store(jitter=True)
    return {"the weight": shard.weight, "the moment": shard.moments[0]}


def _symmetric_products(backend: Backend) -> Results:
    """Each pair of layouts, with and without the addend; then whether the mirror is exact."""
    sample = _sampler()
    dtype = torch.float32 if type(backend) is Backend else torch.float16
    wide = sample(2, _SIDE, _OTHER_SIDE).half().to(backend.device, dtype)
    tall = wide.mT.contiguous()
    square = sample(2, _SIDE, _SIDE)
    square = (square + square.mT).half().to(backend.device, dtype)
    products = {
        "a wide matrix": backend.symmetric(wide, wide.mT),
        "a tall matrix": backend.symmetric(tall.mT, tall),
        "a square": backend.symmetric(square, square, alpha=0.25, beta=-3.0),
    }
    return products | {f"the mirror of {name}": x == x.mT for name, x in products.items()}


def _newton_schulz(backend: Backend) -> Results:
    """In the dtype that the back end chooses, on matrices of very different scales."""
    sample, ns = _sampler(), NewtonSchulz(resolve("default", 5))
    results = {}
    for rows, cols in ((32, 96), (75, 21), (35, 35)):
        batch = torch.stack([sample(rows, cols) * scale for scale in (1e-12, 0.0, 1e12)])
        results[f"{rows} × {cols}"] = backend.orthogonalize(batch.to(backend.device), ns)
    return results


def _long_sums(backend: Backend) -> Results:
    """One large term and then many small ones, all of which a float16 accumulator would drop."""
    dtype = backend.ns_dtype(NewtonSchulz(resolve("default", 5)), 32, 4096)
    full = functools.partial(torch.full, dtype=dtype, device=_CPU)
    wide, tall, ones = (
        full((1, 32, 4096), 1 / 8),
        full((1, 1024, 16), 1 / 32),
        full((1, 1024, 1024), 1),
    )
    wide[:, :, 0], tall[:, 0] = 48, 2048
    wide, tall, ones = (each.to(backend.device) for each in (wide, tall, ones))
    return {
        "a symmetric product": backend.symmetric(wide, wide.mT),
        "a general product": backend.product(ones, tall),
    }


def _faint_rows(backend: Backend) -> Results:
    """At norm 1 all rows but the first are subnormal in float16, as much of a large matrix is."""
    batch = _sampler()(1, 32, 1024)
    batch[:, 1:] *= 2e-3
    ns = NewtonSchulz(resolve("default", 5))
    return {"a matrix with faint rows": backend.orthogonalize(batch.to(backend.device), ns)}
