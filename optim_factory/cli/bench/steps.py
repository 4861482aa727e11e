"""A whole optimizer step on a model: ours, its baselines', and the floor under Muon."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import nn

from optim_factory.cli.bench import probes
from optim_factory.cli.bench.baselines import Baseline, baselines_of, matrices
from optim_factory.cli.bench.cases import Case, Contender, Work
from optim_factory.cli.bench.settings import BenchSettings
from optim_factory.config import MatrixKeys
from optim_factory.factory import build_optimizer, explain
from optim_factory.loading import load_for_optimizer
from optim_factory.optimizer.options import Options
from optim_factory.optimizer.step.matrix_auto import newton_schulz_of
from optim_factory.plan import param_groups
from optim_kernels.newton_schulz.iteration import NewtonSchulz, multiply_adds
from optim_kernels.selection import select

Shape = tuple[int, int, int]  # The count, rows and columns of a batch of matrices.


def step_case(
    name: str,
    model: nn.Module,
    cfg: Any,
    settings: BenchSettings,
    *,
    suite: str | None = None,
    extra_baselines: Iterable[Baseline] = (),
) -> Case:
    """All contenders step the model's weights with the same random gradients, which ruins them."""
    hyperparams, device = load_for_optimizer(cfg), settings.torch_device
    config = hyperparams.optimizer
    limit = Options.of(config, hyperparams.seed).max_grad_norm
    _materialize(model, device)
    groups = param_groups(explain(model, hyperparams), model)
    params = [param for group in groups for param in group["params"]]
    generator = torch.Generator(device).manual_seed(hyperparams.seed)
    originals = [torch.empty_like(p).normal_(std=1e-3, generator=generator) for p in params]
    grads = [torch.empty_like(grad) for grad in originals]

    def reset() -> None:
        for param, grad, original in zip(params, grads, originals, strict=True):
            param.grad = grad.copy_(original)

    def ours() -> Work:
        optimizer = build_optimizer(model, hyperparams)
        return Work(optimizer.step, reset, [optimizer])

    def rival(baseline: Baseline) -> Contender:
        def build() -> Work:
            optimizers = baseline.build(groups, config)

            def run() -> None:
                if limit:
                    nn.utils.clip_grad_norm_(params, limit)
                for optimizer in optimizers:
                    optimizer.step()

            return Work(run, reset, optimizers)

        return Contender(
            baseline.name, build, estimate=plain_seconds(shapes, baseline.ns_dtype, device)
        )

    reset()
    shapes = [(len(m) if m.ndim == 3 else 1, m.shape[-2], m.shape[-1]) for m in matrices(groups)]
    contenders = [Contender("optim-factory", ours, "ours")]
    contenders += map(rival, [*baselines_of(config), *extra_baselines])
    if isinstance(config, MatrixKeys):
        ns = newton_schulz_of(config, select(device).prefers_fast)
        contenders.append(floor(shapes, ns, device))
    return Case(suite or config.optimizer_type, name, contenders, sum(p.numel() for p in params))


def floor(shapes: Sequence[Shape], ns: NewtonSchulz, device: torch.device) -> Contender:
    """Newton-Schulz's multiply-adds, symmetric products at half price, at `torch.mm`'s rate."""
    largest = max(shapes, key=lambda shape: min(shape[1:]))
    dtype = select(device).ns_dtype(ns, *largest[1:])
    total = sum(count * multiply_adds(ns, rows, cols, dtype) for count, rows, cols in shapes)

    def build() -> Work:
        side, _ = probes.gemm_side(device, dtype)
        return Work(probes.gemm(side, device, dtype), scale=total / side**3)

    return Contender("floor", build, "bound")


def plain_seconds(
    shapes: Sequence[Shape], dtype: torch.dtype | None, device: torch.device
) -> float:
    """About how long five steps of full products take in `dtype`."""
    if dtype is None:
        return 0.0
    side, seconds = probes.gemm_side(device, dtype)
    sides = [(count, min(rows, cols), max(rows, cols)) for count, rows, cols in shapes]
    return sum(count * (10 * n * n * m + 5 * n**3) for count, n, m in sides) * seconds / side**3


def _materialize(model: nn.Module, device: torch.device) -> None:
    """Puts real weights on the device. `to_empty` would untie shared ones."""
    real: dict[int, nn.Parameter] = {}
    slots = [
        (module, name, param)
        for module in model.modules()
        for name, param in module.named_parameters(recurse=False, remove_duplicate=False)
    ]
    for module, name, param in slots:
        if id(param) not in real:
            data = torch.empty_like(param, device=device) if param.is_meta else param.to(device)
            if param.is_meta and data.is_floating_point():
                data.normal_(std=0.02)
            real[id(param)] = nn.Parameter(data.detach(), param.requires_grad)
        module.register_parameter(name, real[id(param)])
