"""The optimizers that a user would run instead of ours, each with its fastest settings."""

from __future__ import annotations

import importlib
import importlib.util
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from optim_factory.config import MatrixKeys, OptimizerConfig
from optim_factory.optimizer.params.table import Group
from optim_factory.plan import MatrixView
from optim_kernels._compat import foreach_lerp_
from optim_kernels.newton_schulz.coefficients import JORDAN


class Baseline(NamedTuple):
    name: str
    build: Callable[[list[Group], Any], Sequence[Optimizer]]
    """From the plan's groups and the optimizer's config. The caller adds the clipping."""
    ns_dtype: torch.dtype | None = None
    """What its Newton-Schulz multiplies in, which can be very slow on a CPU."""


_FOREACH = {"loop": {"foreach": False}, "foreach": {"foreach": True}}
_FUSED = {"fused": {"fused": True}, "foreach": {"foreach": True}}
_ADAMW = [("torch.optim.AdamW", _FUSED)]
# For each rule, the classes that have it, and the ways to run each of them.
_CLASSES: dict[str, list[tuple[str, dict[str, dict[str, Any]]]]] = {
    "adam": [("torch.optim.Adam", _FUSED)],
    "sgd": [("torch.optim.SGD", _FUSED)],
    "adagrad": [("torch.optim.Adagrad", _FUSED)],
    "adafactor": [
        ("torch.optim.Adafactor", _FOREACH),
        ("transformers.Adafactor", {"": {"relative_step": False, "lr": 1e-3}}),
    ],
    "lion": [
        ("lion_pytorch.Lion", {"loop": {}}),
        ("lion_pytorch.foreach.Lion", {"foreach": {}}),
        ("pytorch_optimizer.Lion", _FOREACH),
    ],
    "lamb": [("pytorch_optimizer.Lamb", _FOREACH)],
}
_CLASSES["jitlamb"] = _CLASSES["lamb"]
_DEEPSPEED = {"adam": "Adam", "adamw": "Adam", "ema_adamw": "Adam"}
_DEEPSPEED |= {"adagrad": "Adagrad", "lion": "Lion"}


def baselines_of(config: OptimizerConfig) -> list[Baseline]:
    """A rule that no installed package has is compared with AdamW."""
    if isinstance(config, MatrixKeys):
        return list(_muon_baselines())
    kind = config.optimizer_type
    if kind.endswith("ema_adamw"):
        return [_averaged(_baseline("torch.optim.AdamW", "fused", _FUSED["fused"]))]
    classes = [each for each in _CLASSES.get(kind, ()) if _installed(each[0].partition(".")[0])]
    baselines = [_baseline(path, *way) for path, ways in classes or _ADAMW for way in ways.items()]
    if config.state_dtype == "int8":
        packages = filter(_installed, ("bitsandbytes", "torchao"))
        baselines += (_baseline(f"{package}.optim.AdamW8bit", "", {}) for package in packages)
    if kind.endswith("adamw") and _installed("heavyball"):
        baselines.append(
            Baseline("HeavyBall AdamW", lambda groups, _: [_heavyball("AdamW", groups)])
        )
    return baselines


def deepspeed_baselines(device: torch.device, rule: str) -> list[Baseline]:
    """DeepSpeed's CPU optimizer, which compiles when first built. Its state follows `precision`."""
    if not (rule in _DEEPSPEED and device.type == "cpu" and _installed("deepspeed")):
        return []
    name = _DEEPSPEED[rule]

    def build(groups: list[Group], config: OptimizerConfig) -> list[Optimizer]:
        module = importlib.import_module(f"deepspeed.ops.{name.lower()}")
        cls = getattr(module, f"DeepSpeedCPU{name}")
        return [cls(_bare(groups), fp32_optimizer_states=config.precision == "master")]

    baseline = Baseline(f"DeepSpeedCPU{name}", build)
    return [_averaged(baseline) if rule == "ema_adamw" else baseline]


def muon_baseline(
    name: str, orthogonalize: Callable[[Tensor], Tensor], dtype: torch.dtype | None = None
) -> Baseline:
    """A plain Muon step around a function of one matrix, or of one stack of them."""

    def build(groups: list[Group], config: MatrixKeys) -> list[Optimizer]:
        return [_PlainMuon(matrices(groups), orthogonalize, config), *_adamw_for_the_rest(groups)]

    return Baseline(name, build, dtype)


def plain_newton_schulz(x: Tensor, steps: int = 5, dtype: torch.dtype = torch.float32) -> Tensor:
    """The usual loop of full products, with the sums folded into them."""
    if x.shape[-2] > x.shape[-1]:
        return plain_newton_schulz(x.mT, steps, dtype).mT
    a, b, c = JORDAN
    multiply_add = torch.addmm if x.ndim == 2 else torch.baddbmm
    x = x.to(dtype)
    x = x / x.norm(dim=(-2, -1), keepdim=True).clamp_min(1e-7)
    for _ in range(steps):
        gram = x @ x.mT
        x = multiply_add(x, multiply_add(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


def matrices(groups: Iterable[Group], unstack: bool = False) -> list[Tensor]:
    """The matrices that our Muon sees, as parameters of their own with gradients."""
    cuts = []
    for group in groups:
        for param, view in zip(group["params"], group.get("matrices", ()), strict=False):
            weights, grads = (_cut(tensor, view, unstack) for tensor in (param.data, param.grad))
            for weight, grad in zip(weights, grads, strict=True):
                weight.requires_grad_().grad = grad
                cuts.append(weight)
    return cuts


def _cut(tensor: Tensor, view: MatrixView, unstack: bool) -> Iterator[Tensor]:
    for part in tensor.split(list(view.splits), view.out_dim) if view.splits else [tensor]:
        if not view.stacked and part.ndim > 2:
            part = part.movedim(view.out_dim, 0).flatten(1)
        yield from map(Tensor.detach, part if unstack and view.stacked else [part])


class _PlainMuon(Optimizer):
    def __init__(
        self, params: list[Tensor], orthogonalize: Callable[[Tensor], Tensor], config: MatrixKeys
    ) -> None:
        super().__init__(params, {"lr": config.learning_rate, "momentum": config.momentum})
        self._orthogonalize = orthogonalize
        self.state.update({param: {"momentum": torch.zeros_like(param)} for param in params})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        lr, momentum = self.defaults["lr"], self.defaults["momentum"]
        for param, state in self.state.items():
            assert param.grad is not None
            buffer = state["momentum"].lerp_(param.grad, 1 - momentum)
            update = self._orthogonalize(param.grad.lerp(buffer, momentum))
            param.mul_(1 - 0.01 * lr).sub_(update, alpha=0.2 * max(param.shape[-2:]) ** 0.5 * lr)


class _Average(Optimizer):
    def __init__(self, params: list[Tensor]) -> None:
        super().__init__(params, {})
        self._weights = [param.detach() for param in params]
        self._averages = [weight.clone() for weight in self._weights]
        self.state.update({p: {"ema": a} for p, a in zip(params, self._averages, strict=True)})

    def step(self, closure: Any = None) -> Any:
        foreach_lerp_(self._averages, self._weights, 1e-4)


def _muon_baselines() -> Iterator[Baseline]:
    def plain(groups: list[Group], config: MatrixKeys) -> Sequence[Optimizer]:
        loop = muon_baseline("", lambda x: plain_newton_schulz(x, config.ns_steps))
        return loop.build(groups, config)

    def torchs(groups: list[Group], config: MatrixKeys) -> list[Optimizer]:
        params = matrices(groups, unstack=True)
        return [torch.optim.Muon(params, ns_steps=config.ns_steps), *_adamw_for_the_rest(groups)]

    def heavyballs(groups: list[Group], config: MatrixKeys) -> list[Optimizer]:
        return [
            _heavyball("Muon", [{"params": matrices(groups, True)}]),
            *_adamw_for_the_rest(groups),
        ]

    def pytorch_optimizers(groups: list[Group], config: MatrixKeys) -> list[Optimizer]:
        group = {"params": matrices(groups, unstack=True), "use_muon": True}
        cls = importlib.import_module("pytorch_optimizer").Muon
        return [cls([group], ns_steps=config.ns_steps), *_adamw_for_the_rest(groups)]

    yield Baseline("plain fp32 loop", plain, torch.float32)
    if hasattr(torch.optim, "Muon"):  # From torch 2.9.
        yield Baseline("torch.optim.Muon", torchs, torch.bfloat16)
    if _installed("heavyball"):
        yield Baseline("HeavyBall Muon", heavyballs, torch.bfloat16)
    if _installed("pytorch_optimizer"):
        yield Baseline("pytorch_optimizer Muon", pytorch_optimizers, torch.bfloat16)


def _baseline(path: str, way: str, keys: dict[str, Any]) -> Baseline:
    module, _, name = path.rpartition(".")

    def build(groups: list[Group], config: OptimizerConfig) -> list[Optimizer]:
        shared = {key: getattr(config, key) for key in ("momentum", "nesterov") if name == "SGD"}
        return [getattr(importlib.import_module(module), name)(_bare(groups), **shared, **keys)]

    return Baseline(f"{module.partition('.')[0]} {name} {way}".rstrip(), build)


def _averaged(baseline: Baseline) -> Baseline:
    def build(groups: list[Group], config: OptimizerConfig) -> list[Optimizer]:
        params = [param for group in groups for param in group["params"]]
        return [*baseline.build(groups, config), _Average(params)]

    return Baseline(f"{baseline.name} + average", build)


def _adamw_for_the_rest(groups: list[Group]) -> list[Optimizer]:
    rest = _bare(group for group in groups if "matrices" not in group)
    return [torch.optim.AdamW(rest, fused=True)] if rest else []


def _heavyball(name: str, groups: list[Group]) -> Optimizer:
    optimizer = getattr(importlib.import_module("heavyball"), name)(_bare(groups))
    optimizer.consume_grad = False
    return optimizer  # type: ignore[no-any-return]


def _bare(groups: Iterable[Group]) -> list[Group]:
    return [{key: g[key] for key in ("params", "lr", "weight_decay") if key in g} for g in groups]


def _installed(package: str) -> bool:
    return importlib.util.find_spec(package) is not None
