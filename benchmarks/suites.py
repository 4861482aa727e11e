"""The suites: each yields cases for `optim_factory.cli.bench` to measure."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.shapes import LARGE_MATRICES, MATRICES, SETS, blocks, usual_sets
from optim_factory import ConfigError, setting
from optim_factory.cli.bench import BenchSettings, Case, Contender, Work, step_case
from optim_factory.cli.bench.baselines import Baseline, deepspeed_baselines, plain_newton_schulz
from optim_factory.cli.bench.steps import floor, plain_seconds
from optim_kernels import orthogonalize
from optim_kernels.newton_schulz.iteration import NewtonSchulz
from optim_kernels.selection import select

_SUITES = ("newton_schulz", "muon", "precision", "offload", "int8", "scaling")
_NO_CLIP_OR_SKIP = {"max_grad_norm": 0, "skip_nonfinite": False}
_PRECISIONS = (
    ("float32", "native"),
    ("bfloat16", "native"),
    ("bfloat16", "stochastic"),
    ("bfloat16", "master"),
    ("float16", "master"),
)
_OFFLOADED = (("float32", "native"), ("bfloat16", "native"), ("bfloat16", "master"))
_INT8_PRECISIONS = (("float32", "native"), ("bfloat16", "stochastic"), ("bfloat16", "master"))


@dataclass
class SuiteSettings(BenchSettings):
    suites: list[str] = setting(list(_SUITES), "The suites to run.", choices=_SUITES)
    sets: list[str] | None = setting(None, "Shape sets. None: each suite's own.", choices=[*SETS])
    matrices: list[tuple[int, int, int]] | None = setting(
        None, "[count, rows, columns] for `newton_schulz`. None: the usual ones.", gt=0
    )
    dtype: str = setting("float32", "The weights.", choices=("float32", "bfloat16", "float16"))
    optimizer: dict[str, Any] = setting({}, "Keys for every config: optimizer.ns_kernel=portable.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if "optimizer_type" in self.optimizer:
            fix = "Choose with `suites`."
            raise ConfigError("is set by each suite", fix=fix, key="optimizer.optimizer_type")


def cases(settings: SuiteSettings) -> Iterator[Case]:
    suites = {
        "newton_schulz": _newton_schulz,
        "muon": _muon,
        "precision": _precision,
        "offload": _offload,
        "int8": _int8,
        "scaling": _scaling,
    }
    for name in settings.suites:
        yield from suites[name](settings)


def newton_schulz_case(
    count: int,
    rows: int,
    cols: int,
    settings: BenchSettings,
    extra_baselines: Mapping[str, Callable[[Tensor], Tensor]] | None = None,
) -> Case:
    """The default, then each back end and method (on a CPU in float32), and the plain loop."""
    device, shapes = settings.torch_device, [(count, rows, cols)]
    x = torch.randn(count, rows, cols, device=device)

    def calling(function: Callable[..., Tensor], **keys: Any) -> Callable[[], Work]:
        return lambda: Work(functools.partial(function, x, **keys))

    fastest, wide = select(device).name, torch.float32 if device.type == "cpu" else None
    contenders = [Contender(f"{fastest} auto", calling(orthogonalize, backend="auto"), "ours")]
    for name, kernel in {fastest: "auto", "portable": "portable"}.items():
        for method in ("gram", "direct"):
            build = calling(orthogonalize, backend=method, dtype=wide, kernel=kernel)
            contenders.append(Contender(f"{name} {method}", build, "ours"))
    narrow = calling(orthogonalize, dtype=torch.bfloat16)
    seconds = plain_seconds(shapes, torch.bfloat16, device) if fastest == "portable" else 0.0
    contenders.append(Contender(f"{fastest} bf16", narrow, "ours", estimate=seconds))
    for name, dtype in (("fp32", torch.float32), ("bf16", torch.bfloat16)):
        loop, seconds = (
            calling(plain_newton_schulz, dtype=dtype),
            plain_seconds(shapes, dtype, device),
        )
        contenders.append(Contender(f"plain {name} loop", loop, estimate=seconds))
    contenders += [
        Contender(name, calling(baseline)) for name, baseline in (extra_baselines or {}).items()
    ]
    default = NewtonSchulz.of(5, "default", "auto", None, select(device).prefers_fast)
    contenders.append(floor(shapes, default, device))
    return Case("newton_schulz", f"{count} of {rows}×{cols}", contenders)


def _newton_schulz(settings: SuiteSettings) -> Iterator[Case]:
    usual = MATRICES if settings.device == "cpu" else MATRICES + LARGE_MATRICES
    for count, rows, cols in settings.matrices or usual:
        yield newton_schulz_case(count, rows, cols, settings)


def _muon(settings: SuiteSettings) -> Iterator[Case]:
    for name in settings.sets or usual_sets(settings.device):
        yield _step("muon", name, SETS[name], settings, optimizer_type="muon")


def _precision(settings: SuiteSettings) -> Iterator[Case]:
    """AdamW under each precision."""
    for name in settings.sets or ["gpt2"]:
        contenders = []
        for dtype, precision in _PRECISIONS:
            case = _step("precision", name, SETS[name], settings, dtype, precision=precision)
            contenders.append(case.contenders[0]._replace(name=f"{dtype} {precision}"))
        yield case._replace(contenders=contenders)


def _offload(settings: SuiteSettings) -> Iterator[Case]:
    """The bare AdamW step that DeepSpeed runs on the host, after its own clipping."""
    peers = deepspeed_baselines(settings.torch_device, "adamw")
    for name, (dtype, precision) in itertools.product(settings.sets or ["gpt2"], _OFFLOADED):
        title, keys = f"{dtype} {precision} on {name}", {"precision": precision, **_NO_CLIP_OR_SKIP}
        case = _step("offload", title, SETS[name], settings, dtype, peers, **keys)
        yield case._replace(contenders=[c for c in case.contenders if "foreach" not in c.name])


def _int8(settings: SuiteSettings) -> Iterator[Case]:
    """Our float32 step, then int8 state under each precision, and other packages' 8-bit AdamW."""
    for name, kind in itertools.product(settings.sets or ["gpt2"], ("adamw", "muon")):
        step = functools.partial(_step, "int8", f"{kind} on {name}", SETS[name], settings)
        case = step("float32", optimizer_type=kind)
        contenders = [case.contenders[0]._replace(name="float32 state")]
        for dtype, precision in _INT8_PRECISIONS:
            keys = {"optimizer_type": kind, "precision": precision, "state_dtype": "int8"}
            ours, *peers = step(dtype, **keys).contenders
            contenders.append(ours._replace(name=f"int8, {dtype} {precision}"))
            contenders += (peer for peer in peers if "8bit" in peer.name and dtype == "float32")
        yield case._replace(contenders=contenders)


def _scaling(settings: SuiteSettings) -> Iterator[Case]:
    """Ten times the layers: the ratio, the build time and the scratch memory are the results."""
    for kind in ("muon", "adamw"):
        contenders = []
        for depth in (8, 80):
            model = functools.partial(blocks, depth, 256, vectors=True)
            case = _step("scaling", kind, model, settings, optimizer_type=kind)
            contenders.append(case.contenders[0]._replace(name=f"{depth} blocks"))
        yield Case("scaling", kind, contenders)


def _step(
    suite: str,
    name: str,
    make_model: Callable[[], nn.Module],
    settings: SuiteSettings,
    dtype: str | None = None,
    peers: Iterable[Baseline] = (),
    **keys: Any,
) -> Case:
    with torch.device("meta"):
        model = make_model().to(getattr(torch, dtype or settings.dtype))
    cfg = {"optimizer": {**settings.optimizer, **keys}}
    return step_case(name, model, cfg, settings, suite=suite, extra_baselines=peers)
