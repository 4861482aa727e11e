"""Makes DeepSpeed's settings agree with a config, and builds the optimizer that they call for."""

from __future__ import annotations

from typing import Any

import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from optim_factory.config import TrainHyperParams
from optim_factory.config.provenance import warn
from optim_factory.engine.options import Options
from optim_factory.errors import ConfigError
from optim_factory.factory import build_optimizer
from optim_factory.integrations.deepspeed.partitioned import PartitionedOptimizer

Settings = dict[str, Any]

_SOURCE = "DeepSpeed's config"


def check_settings(settings: Settings, ours: str) -> None:
    """Refuses those under which DeepSpeed would step with an optimizer of its own."""
    for key in ("optimizer", "scheduler"):
        if key in settings:
            fix = f"Remove that section from {_SOURCE}."
            raise ConfigError(f"{ours} sets the {key} too", fix=fix, key=key, source=_SOURCE)
    zero = settings.get("zero_optimization") or {}
    offloads = {key: zero.get(key) or {} for key in ("offload_optimizer", "offload_param")}
    unsupported = {f"{key}.device": each.get("device") == "nvme" for key, each in offloads.items()}
    unsupported["offload_optimizer.ratio"] = offloads["offload_optimizer"].get("ratio", 1) != 1
    unsupported["offload_optimizer.super_offload"] = offloads["offload_optimizer"].get(
        "super_offload"
    )
    unsupported["zenflow"] = "zenflow" in zero
    if found := next((key for key, is_set in unsupported.items() if is_set), None):
        problem, fix = "works only with DeepSpeed's own Adam", "Offload wholly, and to the CPU."
        raise ConfigError(problem, fix=fix, key=f"zero_optimization.{found}", source=_SOURCE)


def build_for(
    settings: Settings,
    model: nn.Module,
    hyperparams: TrainHyperParams,
    replicas: dist.ProcessGroup | None = None,
) -> Optimizer:
    """The optimizer to hand to DeepSpeed. It edits `settings`, so that one side clips, once."""
    limit = Options.of(hyperparams.optimizer, hyperparams.seed).max_grad_norm
    if (theirs := settings.get("gradient_clipping", "auto")) not in ("auto", 0, limit):
        warn(f"{_SOURCE} has gradient_clipping = {theirs}. The config's limit, {limit}, holds.")
    stage = int((settings.get("zero_optimization") or {}).get("stage", 0))
    if not stage and _is_on(settings.get("fp16")):
        raise ConfigError(
            "without ZeRO, DeepSpeed divides the gradients by a loss scale that it never applied",
            fix="Use ZeRO 1, or bf16.",
            key="fp16.enabled",
            source=_SOURCE,
        )
    is_narrow = any(_is_on(settings.get(key)) for key in ("bf16", "bfloat16"))
    if not (stage or is_narrow):  # DeepSpeed then steps the model's own parameters, as DDP does.
        if replicas is not None and replicas.size() < dist.get_world_size():
            raise ConfigError(
                "with `mpu`, the norm would leave out the other model-parallel ranks",
                fix="Use ZeRO 1, or bf16.",
                source=_SOURCE,
            )
        settings["gradient_clipping"] = 0.0
        return build_optimizer(model, hyperparams, process_group=dist.group.WORLD)
    settings["gradient_clipping"] = limit
    settings |= {"zero_allow_untested_optimizer": True, "zero_force_ds_cpu_optimizer": False}
    return PartitionedOptimizer.of(model, hyperparams, is_flat=stage > 0)


def _is_on(section: Any) -> bool:
    return isinstance(section, dict) and section.get("enabled") in (True, "true")
