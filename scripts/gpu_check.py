"""Test the kernels on this machine's GPU or NPU: python -m scripts.gpu_check [key=value ...]

Writes <out>/report.md after each part, so a crash keeps the finished parts. Takes the benchmarks'
keys, `tiny` and `minutes`. Exits with 1 if a check fails, but not for a missed speed target.
"""

from __future__ import annotations

import importlib.util
import math
import os
import subprocess
import sys
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch

from optim_factory import ConfigError, setting
from optim_factory.cli.bench import BenchSettings, Result, load_settings, measure
from optim_factory.cli.bench.probes import describe_machine
from optim_kernels.selection import select
from scripts import gpu_cases
from tests.kernels.devices import checks
from tests.optimizer import support

ROOT = Path(__file__).resolve().parent.parent
BACKENDS = {"cuda": "triton", "npu": "npu", "cpu": "auto"}
TARGETS = {("muon", "torch.optim.Muon"): 1.5, ("adamw", "torch AdamW fused"): 1.3}
BYTE_RATIOS = {("adamw", "torch AdamW fused"): 1.25}
LESS_MEMORY = [[], ["step_in_backward"], ["offload_state"], ["step_in_backward", "offload_state"]]
BYTE_RATIO_NOTE = (
    "- AdamW's target lies above the byte ratio: torch's clip and step read or write each tensor's "
    "size 10 times, and ours 8. Beyond 1.25×, our kernels must reach more of the bandwidth."
)


@dataclass
class CheckSettings(BenchSettings):
    out: str = setting("out/gpu-check", "The folder for the report.")
    seconds: float = setting(3.0, "A contender takes no more turns after this long.", gt=0)
    tiny: bool = setting(False, "Rehearse on small shapes, without compiled baselines.")
    minutes: float = setting(12.0, "No benchmark starts after this long.", gt=0)


class Section(NamedTuple):
    passed: bool
    lines: list[str]


def self_check(settings: CheckSettings, deadline: float) -> Section:
    device = settings.torch_device
    return Section(True, [f"The `{select(device, BACKENDS[device.type]).name}` back end runs."])


def device_tests(settings: CheckSettings, deadline: float) -> Section:
    if settings.torch_device.type == "cpu":
        return Section(True, ["Not run: they need a GPU or an NPU."])
    command = [sys.executable, "-m", "pytest", "tests/kernels", "-m", "gpu", "-q"]
    command += ["-rfEs", "--tb=short", "--color=no", "-p", "no:cacheprovider"]
    timeout = max(60.0, (deadline - time.monotonic()) / 2)
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=timeout)
    output = done.stdout + done.stderr
    Path(settings.out, "tests.log").write_text(output, encoding="utf-8")
    summary = output.rpartition("short test summary info")[2].strip("= \n").splitlines()
    return Section(done.returncode == 0, ["```", *summary[-20:], "```"])


def accuracy(settings: CheckSettings, deadline: float) -> Section:
    shape = (32, 128) if settings.tiny else (384, 1536)
    rows, passed = [], True
    for name, x in checks.hard_matrices(*shape).items():
        for dtype in (torch.float16, torch.float32):
            found = checks.accuracy(x, settings.torch_device, dtype)
            passed &= found.holds
            rows.append([name, dtype, *(f"{figure:.3g}" for figure in found), _word(found.holds)])
    header = [f"{shape[0]}×{shape[1]}", "Products", "Error", "Limit", "Top singular value", ""]
    return Section(passed, _table(header, rows))


def host_syncs(settings: CheckSettings, deadline: float) -> Section:
    device, rows = settings.torch_device, []
    if device.type == "cpu":
        return Section(True, ["Not run: a CPU has nothing to wait for."])
    for rule in support.RULES:
        optimizer = gpu_cases.ready_optimizer(rule, device)
        optimizer.step()
        try:
            with checks.no_host_sync(device):
                optimizer.step()
                optimizer.step()
            outcome = _word(True)
        except RuntimeError as error:
            outcome = f"{_word(False)}: {str(error).splitlines()[0]}"
        rows.append([rule, ", ".join(sorted(support.kernels_of(optimizer))), outcome])
    passed = all(row[-1] == _word(True) for row in rows)
    return Section(passed, _table(["Rule", "Kernels", "Two steps without a sync"], rows))


def less_memory(settings: CheckSettings, deadline: float) -> Section:
    """Real streams and pinned memory, with real gradients, at the real sizes of the pieces."""
    device, rows = settings.torch_device, []
    for rule in ("adamw", "muon"):
        expected = None
        for keys in LESS_MEMORY:
            trained = gpu_cases.train(rule, keys, device, settings.tiny)
            expected = expected or trained.weights
            is_same = all(map(torch.equal, trained.weights, expected))
            figures = f"{trained.peak:.2f}", f"{1e3 * trained.seconds:.1f}"
            rows.append(
                [rule, ", ".join(keys) or "neither", *figures, "same" if is_same else "FAILED"]
            )
    header = ["Rule", "Keys", "Peak bytes a parameter", "ms for a training step", "Bits"]
    return Section(all(row[-1] == "same" for row in rows), _table(header, rows))


def tilings(settings: CheckSettings, deadline: float) -> Section:
    device = settings.torch_device
    is_nvidia = device.type == "cuda" and torch.version.hip is None
    if not is_nvidia or torch.cuda.get_device_capability(device) < (8, 0):
        return Section(True, ["Not run: the Triton product needs Ampere or a later NVIDIA GPU."])
    with torch.cuda.device(device):
        return sweep(device, -math.inf if settings.tiny else (time.monotonic() + deadline) / 2)


def sweep(device: torch.device, deadline: float) -> Section:
    """Times the tilings, shape by shape, until the deadline. At least one shape is timed."""
    from scripts import gpu_sweep  # It imports Triton.

    found, rows, notes = {}, [], []
    for n, k in gpu_sweep.SHAPES:
        if rows and time.monotonic() > deadline:
            notes.append("- Time ran out before the other shapes. Raise `minutes` to run them.")
            break
        timings = found[n, k] = gpu_sweep.time_shape(n, k, device)
        times, best = timings.milliseconds, timings.best
        gains = (times.get(other, math.nan) / times[best] for other in (gpu_sweep.DEFAULT, None))
        cells = best or "vendor", f"{times[best]:.3f}", *(f"{gain:.2f}×" for gain in gains)
        rows.append([f"{n}×{k}", *cells])
        notes += (f"- {_word(False)}: {tiling} is wrong on {n}×{k}." for tiling in timings.wrong)
    header = ["Product", "Best", "ms", "Gain on the default", "Gain on GEMM and mirror"]
    entry = gpu_sweep.entry(torch.cuda.get_device_capability(device), found)
    paste = [
        "Append this to kernels/optim_kernels/backends/triton/tilings.py:",
        "",
        "```python",
        *entry,
    ]
    passed = not any(timings.wrong for timings in found.values())
    return Section(passed, [*_table(header, rows), "", *paste, "```", "", *notes])


def speed(settings: CheckSettings, deadline: float) -> Section:
    results: list[Result] = []
    notes = [BYTE_RATIO_NOTE]
    for make_case in gpu_cases.cases(settings, settings.tiny):
        if time.monotonic() > deadline:
            notes.append("- Time ran out before the other cases. Raise `minutes` to run them.")
            break
        results += measure([make_case()], settings).results
    if not importlib.util.find_spec("gram_newton_schulz"):
        notes.append("- gram-newton-schulz is not installed.")
    header = ["Case", "Contender", "ms", "Time over the first row's", "Note"]
    return Section(True, [*_table(header, map(_speed_row, results)), "", *notes])


def _speed_row(result: Result) -> list[str]:
    names = [f"{result.suite}: {result.case}", result.contender]
    if result.median is None or result.ratio is None:
        return [*names, "", "", f"skipped: {result.skipped}"]
    note = ", ".join(result.kernels)
    key = result.suite, result.contender
    if key in TARGETS and result.case.startswith("llama_8b"):
        bars = {"target": TARGETS[key], "byte ratio": BYTE_RATIOS.get(key)}
        note = "; ".join(
            f"{name} {bar}×: {'met' if result.ratio >= bar else 'MISSED'}"
            for name, bar in bars.items()
            if bar
        )
    return [*names, f"{1e3 * result.median:.3f}", f"{result.ratio:.2f}×", note]


def _word(passed: bool) -> str:
    return "passed" if passed else "FAILED"


def _table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> list[str]:
    cells = [header, ["---"] * len(header), *rows]
    return ["| " + " | ".join(map(str, row)) + " |" for row in cells]


PARTS: dict[str, Callable[[CheckSettings, float], Section]] = {
    "Self-check": self_check,
    "Device tests": device_tests,
    "Accuracy contract": accuracy,
    "Host syncs": host_syncs,
    "Less memory": less_memory,
    "Tilings": tilings,
    "Speed": speed,
}


def sections(settings: CheckSettings) -> Iterator[Section]:
    deadline = time.monotonic() + 60 * settings.minutes
    for title, part in PARTS.items():
        start = time.monotonic()
        try:
            passed, lines = part(settings, deadline)
        except Exception:  # The other parts may still tell something.
            passed, lines = False, ["```", traceback.format_exc(limit=-3).strip(), "```"]
        heading = f"## {title}{'' if passed else ': FAILED'} ({time.monotonic() - start:.0f} s)"
        yield Section(passed, ["", heading, "", *lines])


def _versions() -> str:
    names = [name for name in ("triton", "torch_npu") if importlib.util.find_spec(name)]
    return "".join(f", {name} {importlib.import_module(name).__version__}" for name in names)


def main(overrides: Sequence[str]) -> int:
    try:
        settings = load_settings(overrides, CheckSettings)
        device = settings.torch_device
        if device.type not in BACKENDS or (device.type == "cpu" and not settings.tiny):
            fix = "Run it where torch sees a CUDA GPU or an Ascend NPU, or rehearse with tiny=true."
            raise ConfigError("has no kernels to check", fix=fix, key="device", value=device.type)
        path = Path(settings.out, "report.md")
        path.parent.mkdir(parents=True, exist_ok=True)
    except (ConfigError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    os.environ.pop("OPTIM_KERNEL", None)  # It would put other kernels under test.
    lines, passed = [f"# {describe_machine(device)}{_versions()}"], True
    print(*lines)
    for section in sections(settings):
        passed &= section.passed
        lines += section.lines
        path.write_text("\n".join(lines) + "\n", encoding="utf-8")
        print(*section.lines, sep="\n", flush=True)
    print(f"\n{'Passed' if passed else 'FAILED'}. The report is {path}.")
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
