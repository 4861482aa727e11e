"""Runs a config's rule and schedule inside DeepSpeed, under ZeRO 0 to 3."""

from __future__ import annotations

import copy
import os
from typing import Any

import torch.distributed as dist
from torch import nn

from optim_factory.integrations.deepspeed.building import build_for
from optim_factory.integrations.deepspeed.partitioned import PartitionedOptimizer
from optim_factory.integrations.deepspeed.settings import check_settings, read_settings
from optim_factory.loading import load_for_optimizer
from optim_factory.schedules import build_scheduler

__all__ = ["initialize"]


def initialize(
    model: nn.Module,
    cfg: Any,
    *,
    config: dict[str, Any] | str | os.PathLike[str] | None = None,
    num_training_steps: int | None = None,
    **kwargs: Any,
) -> tuple[Any, Any, Any, Any]:
    """`deepspeed.initialize`, with the groups, the rule, the clip and the schedule of `cfg`.

    It returns the same four: the engine, its optimizer, a data loader and the scheduler.

    Args:
        model: The model, which may have been made under `deepspeed.zero.Init`.
        cfg: Anything that `load_config` takes.
        config: DeepSpeed's own settings or their file, with no `optimizer` or `scheduler`. As in
            DeepSpeed, `args.deepspeed_config` may name the file instead.
        num_training_steps: The total number of updates, where `cfg` does not state it.
        kwargs: Passed on to `deepspeed.initialize`.

    Raises:
        ConfigError: The two configs conflict, or the rule cannot work under these settings.
    """
    try:
        import deepspeed  # type: ignore[import-not-found, import-untyped, unused-ignore]
    except ImportError as error:
        raise ImportError("This needs DeepSpeed: pip install deepspeed") from error
    if taken := kwargs.keys() & {"optimizer", "lr_scheduler", "model_parameters"}:
        raise TypeError(f"`cfg` builds the optimizer and the scheduler. Leave out {min(taken)}.")
    given = [config, kwargs.pop("config_params", None)]
    if named := getattr(kwargs.get("args"), "deepspeed_config", None):
        kwargs["args"] = args = copy.copy(kwargs["args"])
        args.deepspeed_config = None  # DeepSpeed is to get the edited settings.
    if len(sources := [each for each in (*given, named) if each is not None]) != 1:
        raise TypeError("Give DeepSpeed's settings once: as `config`, or in args.deepspeed_config.")
    settings = read_settings(sources[0])
    check_settings(settings, "cfg")
    hyperparams = load_for_optimizer(cfg)

    if kwargs.get("dist_init_required") is not False:
        deepspeed.init_distributed(distributed_port=kwargs.get("distributed_port", 29500))
    mpu = model.mpu() if isinstance(model, deepspeed.PipelineModule) else kwargs.get("mpu")
    optimizer = build_for(settings, model, hyperparams, mpu and _replicas(mpu))
    scheduler = build_scheduler(optimizer, hyperparams, num_training_steps=num_training_steps)
    parts = deepspeed.initialize(
        model=model, optimizer=optimizer, lr_scheduler=scheduler, config=settings, **kwargs
    )
    if isinstance(optimizer, PartitionedOptimizer):
        optimizer.bind(parts[0])
    return parts  # type: ignore[no-any-return]


def _replicas(mpu: Any) -> dist.ProcessGroup:
    """The ranks that train the same weights. Ulysses' `mpu` has only the first of these methods."""
    find = getattr(mpu, "get_sequence_data_parallel_group", None) or mpu.get_data_parallel_group
    return find()  # type: ignore[no-any-return]
