"""Instruments: the clock, the allocator's peak, the profiler and the machine's GEMM rate."""

from __future__ import annotations

import functools
import gc
import itertools
import os
import platform
import re
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, profiler
from torch.optim import Optimizer

from optim_factory.cli.bench.settings import ProfileSettings

T = TypeVar("T")


def clock(run: Callable[[], object], device: torch.device) -> float:
    """The seconds until the device has finished one call."""
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    start = time.perf_counter()
    run()
    synchronize()
    return time.perf_counter() - start


def peak_bytes(run: Callable[[], T], device: torch.device) -> tuple[T, int | None]:
    """The result, and the most that torch's allocator held during the call, above the start."""
    gc.collect()  # Garbage freed during the call would hide as much of the peak.
    if device.type == "cpu":  # Its allocator keeps no statistics, but it tells the profiler.
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Or it logs every start and stop.
        with torch.autograd.profiler.profile(profile_memory=True) as session:
            result = run()
        assert session
        assert session.kineto_results
        events = [event for event in session.kineto_results.events() if event.name() == "[memory]"]
        changes = (event.nbytes() for event in sorted(events, key=lambda event: event.start_ns()))
        return result, max(itertools.accumulate(changes, initial=0))
    module = torch.get_device_module(device)
    if not hasattr(module, "max_memory_allocated"):
        return run(), None
    module.reset_peak_memory_stats(device)
    before = module.memory_allocated(device)
    return run(), module.max_memory_allocated(device) - before


def state_bytes(optimizers: Iterable[Optimizer]) -> int:
    def size(value: Any) -> int:
        if isinstance(value, dict):
            return sum(map(size, value.values()))
        return value.nbytes if isinstance(value, Tensor) else 0

    return sum(size(optimizer.state) for optimizer in optimizers)


def trace(run: Callable[[], object], settings: ProfileSettings, stem: Path) -> Path | None:
    """Profile some calls, and write a Chrome trace if this rank is one that should."""
    rank = int(os.environ.get("RANK", 0))
    if rank not in settings.ranks:
        return None
    path = stem.with_name(f"{stem.name}.rank{rank}.json")
    path.parent.mkdir(parents=True, exist_ok=True)
    with profiler.profile(
        schedule=profiler.schedule(
            wait=settings.wait, warmup=settings.warmup, active=settings.active, repeat=1
        ),
        on_trace_ready=lambda session: session.export_chrome_trace(str(path)),
        record_shapes=settings.shapes,
        profile_memory=settings.memory,
        with_stack=settings.stacks,
    ) as session:
        for _ in range(settings.wait + settings.warmup + settings.active):
            run()
            session.step()
    return path


def gemm(side: int, device: torch.device, dtype: torch.dtype) -> Callable[[], Tensor]:
    """A call that does side³ multiply-adds."""
    a, b, out = torch.randn(3, side, side, device=device, dtype=dtype)
    return functools.partial(torch.mm, a, b, out=out)


@functools.cache
def gemm_side(device: torch.device, dtype: torch.dtype) -> tuple[int, float]:
    """A size that runs at the full GEMM rate without taking long, and its seconds."""
    for side in (256, 512, 1024, 2048, 4096, 8192):
        run = gemm(side, device, dtype)
        seconds = min(clock(run, device) for _ in range(2))
        if seconds > 0.02:
            break
    return side, seconds


def describe_machine(device: torch.device) -> str:
    if device.type == "cpu":
        info = Path("/proc/cpuinfo")
        model = re.search(r"model name\s*: (.*)", info.read_text() if info.exists() else "")
        name = model[1] if model else platform.processor() or platform.machine()
        name += f" ({torch.backends.cpu.get_cpu_capability()}), {torch.get_num_threads()} threads"
    else:
        module = torch.get_device_module(device)
        name = module.get_device_name(device) if hasattr(module, "get_device_name") else str(device)
    return f"{name}, torch {torch.__version__}"
