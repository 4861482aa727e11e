"""What `gpu_check` times, with the cases that have a target first."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from benchmarks.shapes import SETS, llama
from benchmarks.suites import newton_schulz_case
from optim_factory import build_optimizer
from optim_factory.cli.bench import BenchSettings, Case, Contender, Work, step_case
from optim_factory.cli.bench.baselines import muon_baseline, plain_newton_schulz
from optim_factory.cli.bench.probes import clock, peak_bytes
from optim_kernels.backends.portable.backend import Backend
from optim_kernels.selection import select

Orthogonalize = Callable[[Tensor], Tensor]

# Count, rows and columns. The products lie on both sides of each limit in `triton.symmetric`.
MATRICES = [(1, 4096, 14336), (4, 4096, 4096), (32, 512, 2048)]
PRODUCTS = [(64, 128, 512), (1, 256, 256), (64, 256, 1024), (1, 512, 8192), (1, 512, 16384)]
PRODUCTS += [(2, 1024, 4096), (1, 4096, 4096), (1, 4096, 14336)]


def cases(settings: BenchSettings, tiny: bool) -> Iterator[Callable[[], Case]]:
    """Functions that each build a case, so that only one case at a time holds memory."""
    block = "small" if tiny else "llama_8b"
    for rule in ("muon", "adamw"):
        for dtype in (torch.float32,) if tiny else (torch.float32, torch.bfloat16):
            yield functools.partial(_step, rule, block, dtype, settings, {})
    for shape in [(2, 16, 32)] if tiny else PRODUCTS:
        yield functools.partial(_product, *shape, settings)
    for name in [] if tiny else ["gpt2", "lora"]:
        for rule in ("muon", "adamw"):
            yield functools.partial(_step, rule, name, torch.float32, settings, {})
    # Compiling takes longer than all the rest.
    baselines = {} if tiny else _compiled_baselines()
    for shape in [(2, 16, 32)] if tiny else MATRICES:
        yield functools.partial(newton_schulz_case, *shape, settings, baselines)
    if baselines:
        yield functools.partial(_step, "muon", block, torch.float32, settings, baselines)


def ready_optimizer(rule: str, device: torch.device) -> Optimizer:
    """On a block that is large enough for every kernel, with gradients in place."""
    model = llama(256, 64, 512).to(device)
    for param in model.parameters():
        param.grad = torch.randn(param.shape).to(device)
    return build_optimizer(model, {"optimizer_type": rule})


class Trained(NamedTuple):
    weights: list[Tensor]
    peak: float
    """Bytes for each parameter. NaN where the device keeps no statistics."""
    seconds: float


def train(rule: str, keys: Sequence[str], device: torch.device, tiny: bool) -> Trained:
    """Three steps in bfloat16 with these keys on, each clipped by parameter. The last is timed."""
    width, depth = (32, 2) if tiny else (4096, 16)
    section = {"optimizer_type": rule, "clip_scope": "parameter", **dict.fromkeys(keys, True)}

    def run() -> tuple[list[Tensor], float]:
        torch.manual_seed(0)
        where = {"device": device, "dtype": torch.bfloat16}
        model = nn.Sequential(*(nn.Linear(width, width, False, **where) for _ in range(depth)))
        optimizer, inputs = build_optimizer(model, section), torch.randn(width // 4, width, **where)

        def step() -> None:
            model(inputs).float().square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()

        *_, seconds = (clock(step, device) for _ in range(3))
        return [param.detach().cpu() for param in model.parameters()], seconds

    (weights, seconds), peak = peak_bytes(run, device)
    return Trained(weights, (peak or math.nan) / (depth * width**2), seconds)


def _compiled_baselines() -> dict[str, Orthogonalize]:
    plain = functools.partial(plain_newton_schulz, dtype=torch.bfloat16)
    baselines = {"compiled Newton-Schulz": torch.compile(plain, dynamic=False)}
    if importlib.util.find_spec("gram_newton_schulz"):
        # Built at its first call, where a failure skips this baseline alone.
        gram = functools.cache(
            lambda: importlib.import_module("gram_newton_schulz").GramNewtonSchulz()
        )
        baselines["gram-newton-schulz"] = lambda x: gram()(x)
    return baselines


def _step(
    rule: str,
    name: str,
    dtype: torch.dtype,
    settings: BenchSettings,
    baselines: dict[str, Orthogonalize],
) -> Case:
    with torch.device("meta"):
        model = (llama(32, 16, 64) if name == "small" else SETS[name]()).to(dtype)
    title = (
        f"{name}, {str(dtype).removeprefix('torch.')}{', compiled baselines' if baselines else ''}"
    )
    extra = [muon_baseline(*baseline) for baseline in baselines.items()]
    return step_case(title, model, {"optimizer_type": rule}, settings, extra_baselines=extra)


def _product(count: int, rows: int, cols: int, settings: BenchSettings) -> Case:
    """XXᵀ as the back end routes it, beside the vendor's GEMM with and without the mirror."""
    x = torch.randn(count, rows, cols, dtype=torch.float16, device=settings.torch_device)
    backend = select(x.device)
    backend.symmetric(x, x.mT)
    ((_, kernel),) = backend.ran

    def calling(product: Callable[[Tensor, Tensor], Tensor]) -> Callable[[], Work]:
        return lambda: Work(functools.partial(product, x, x.mT))

    contenders = [
        Contender(f"routed to {kernel}", calling(backend.symmetric), "ours"),
        Contender("GEMM and mirror", calling(Backend(x.device).symmetric)),
        Contender("GEMM alone", calling(torch.bmm)),
    ]
    return Case("symmetric", f"{count} of {rows}×{cols}", contenders)
