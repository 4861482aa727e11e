"""Makes DeepSpeed's settings agree with a config, and builds the optimizer that they call for."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from optim_factory.config import TrainHyperParams
from optim_factory.config.provenance import stated_keys
from optim_factory.errors import ConfigError
from optim_factory.factory import build_optimizer
from optim_factory.integrations.deepspeed.partitioned import PartitionedOptimizer
from optim_factory.loading import load_config
from optim_factory.optimizer.options import Options

Settings = dict[str, Any]

_SOURCE = "DeepSpeed's config"


def check_settings(settings: Settings, ours: str) -> None:
    """Refuses those under which DeepSpeed would not step or resume as the config says."""
    for key in ("optimizer", "scheduler"):
        if key in settings:
            fix = f"Remove that section from {_SOURCE}."
            raise ConfigError(f"{ours} sets the {key} too", fix=fix, key=key, source=_SOURCE)
    for key, problem, fix in _unsupported(settings):
        raise ConfigError(problem, fix=fix, key=key, source=_SOURCE)


def _unsupported(settings: Settings) -> Iterator[tuple[str, str, str]]:
    """The key, the problem and the fix."""
    zero = settings.get("zero_optimization") or {}
    needs_its_adam = {
        "offload_optimizer.device": _get(zero, "offload_optimizer.device") == "nvme",
        "offload_param.device": _get(zero, "offload_param.device") == "nvme",
        "offload_optimizer.ratio": _get(zero, "offload_optimizer.ratio") not in (None, 1),
        "offload_optimizer.super_offload": _get(zero, "offload_optimizer.super_offload"),
        "zenflow": _get(zero, "zenflow") is not None,
    }
    for key in filter(needs_its_adam.get, needs_its_adam):
        problem = "works only with DeepSpeed's own Adam"
        yield f"zero_optimization.{key}", problem, "Offload wholly, and to the CPU."
    if _get(settings, "checkpoint.load_universal"):
        problem = "a universal checkpoint drops the groups' settings, and all state but Adam's"
        yield "checkpoint.load_universal", problem, "Resume on as many ranks as saved."
    if _is_on(settings, "fp16") and not _stage(settings):
        problem = (
            "without ZeRO, DeepSpeed divides the gradients by a loss scale that it never applied"
        )
        yield "fp16.enabled", problem, "Use ZeRO 1, or bf16."
    is_bfloat16 = str(_get(settings, "torch_autocast.dtype")).endswith(("bf16", "bfloat16"))
    if _is_on(settings, "torch_autocast") and _stage(settings) and not is_bfloat16:
        problem = "under ZeRO, DeepSpeed clips float16 autocast's gradients before it unscales them"
        yield "torch_autocast.dtype", problem, "Set it to bfloat16, or use the fp16 section."


def build_for(
    settings: Settings,
    model: nn.Module,
    hyperparams: TrainHyperParams,
    replicas: dist.ProcessGroup | None = None,
) -> Optimizer:
    """The optimizer to hand to DeepSpeed. It edits `settings`, so that one side clips, once."""
    if any(getattr(param, "allreduce", True) is False for param in model.parameters()):
        problem = "DeepSpeed's MoE layers need parameter groups of its own making"
        raise ConfigError(problem, fix="Shard the experts as DTensors, under FSDP2.")
    hyperparams = _with_their_clip(settings, hyperparams)
    options = Options.of(hyperparams.optimizer, hyperparams.seed)
    limit, stage = options.max_grad_norm, _stage(settings)
    bf16 = [settings[key] for key in ("bf16", "bfloat16") if _is_on(settings, key)]
    if not (stage or bf16):  # DeepSpeed then steps the model's own parameters, as DDP does.
        if replicas is not None and replicas.size() < dist.get_world_size():
            raise ConfigError(
                "with `mpu`, the norm would leave out the other model-parallel ranks",
                fix="Use ZeRO 1, or bf16.",
                source=_SOURCE,
            )
        settings["gradient_clipping"] = 0.0
        return build_optimizer(model, hyperparams, process_group=dist.group.WORLD)
    settings["gradient_clipping"] = limit
    for section in bf16 if options.skip_nonfinite else ():
        section["check_grad_overflow"] = True
    settings |= {"zero_allow_untested_optimizer": True, "zero_force_ds_cpu_optimizer": False}
    return PartitionedOptimizer.of(model, hyperparams, is_flat=stage > 0)


def _with_their_clip(settings: Settings, hyperparams: TrainHyperParams) -> TrainHyperParams:
    """A limit of 0 there is how users keep DeepSpeed from clipping a second time."""
    limit = Options.of(hyperparams.optimizer, hyperparams.seed).max_grad_norm
    if (theirs := settings.get("gradient_clipping", "auto")) in ("auto", 0, limit):
        return hyperparams
    if limit and "max_grad_norm" not in stated_keys(hyperparams.optimizer):
        return load_config(hyperparams, {"optimizer": {"max_grad_norm": theirs}})
    problem, fix = f"the config's limit is {limit}", 'Remove it, or set it to "auto".'
    raise ConfigError(problem, fix=fix, key="gradient_clipping", value=theirs, source=_SOURCE)


def _get(settings: Any, path: str) -> Any:
    for key in path.split("."):
        settings = settings.get(key) if isinstance(settings, dict) else None
    return settings


def _is_on(settings: Settings, section: str) -> bool:
    return _get(settings, f"{section}.enabled") in (True, "true")


def _stage(settings: Settings) -> int:
    return int(_get(settings, "zero_optimization.stage") or 0)
