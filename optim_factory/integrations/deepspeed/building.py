"""Builds the optimizer that DeepSpeed's settings call for."""

from __future__ import annotations

import copy
import dataclasses

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from optim_factory import plan as planning
from optim_factory.config import OptimizerConfig, TrainHyperParams, blame
from optim_factory.config.provenance import stated, stated_keys
from optim_factory.errors import ConfigError
from optim_factory.factory import build_optimizer, refuse_partial_depths, start_run
from optim_factory.integrations.deepspeed.partitioned import PartitionedOptimizer
from optim_factory.integrations.deepspeed.settings import (
    SOURCE,
    Settings,
    bf16_section,
    is_off,
    is_on,
    value_at,
    zero_stage,
)
from optim_factory.loading import load_config
from optim_factory.optimizer.building import make_optimizer
from optim_factory.optimizer.optimizer import RuleOptimizer
from optim_factory.optimizer.options import Options
from optim_factory.optimizer.params.table import Group
from optim_factory.optimizer.run import RuleRun
from optim_factory.optimizer.state.int8 import flat_refusal
from optim_factory.optimizer.state.specs import flat_specs, tensor_specs, wants_int8

_FIX = "Remove it, or use DDP or FSDP2."


def build_for(
    settings: Settings,
    model: nn.Module,
    hyperparams: TrainHyperParams,
    replicas: dist.ProcessGroup | None = None,
) -> Optimizer:
    """The optimizer to hand to DeepSpeed. It edits `settings`, so that only one side clips.

    `replicas` are the ranks that train the same weights, where an `mpu` names them.
    """
    if any(getattr(param, "allreduce", True) is False for param in model.parameters()):
        problem = "DeepSpeed's MoE layers need parameter groups of its own making"
        raise ConfigError(problem, fix="Shard the experts as DTensors, under FSDP2.")
    hyperparams = _with_deepspeeds_clip(settings, hyperparams)
    options, stage = Options.of(hyperparams.optimizer, hyperparams.seed), zero_stage(settings)
    if options.step_in_backward:
        raise ConfigError(
            "DeepSpeed takes the gradients and averages them by itself",
            fix="Use FSDP2 (fully_shard), or turn step_in_backward off.",
            key="optimizer.step_in_backward",
            value=True,
        )
    bf16 = bf16_section(settings)
    is_split = replicas is not None and replicas.size() < dist.get_world_size()
    if not stage and (is_split or int(value_at(settings, "tensor_parallel.autotp_size") or 1) > 1):
        raise ConfigError(
            "under tensor or pipeline parallelism without ZeRO, the gradient norm would leave out "
            "the other ranks' weights",
            fix="Use ZeRO 1.",
            source=SOURCE,
        )
    if not (stage or is_on(settings, f"{bf16}.enabled")):
        # DeepSpeed then steps the model's own parameters, as DDP does.
        settings["gradient_clipping"] = 0.0
        return build_optimizer(model, hyperparams, process_group=dist.group.WORLD)
    if options.max_grad_norm and is_off(settings, key := "zero_optimization.compute_grad_norm"):
        problem = f"the clip at max_grad_norm = {options.max_grad_norm} needs the gradient norm"
        fix = "Remove it, or set optimizer.max_grad_norm to 0."
        raise ConfigError(problem, fix=fix, key=key, value=False, source=SOURCE)
    settings["gradient_clipping"] = options.max_grad_norm
    if options.skip_nonfinite and is_on(settings, f"{bf16}.enabled"):
        settings[bf16]["check_grad_overflow"] = True
    settings |= {"zero_allow_untested_optimizer": True, "zero_force_ds_cpu_optimizer": False}
    with blame(hyperparams):
        return _build_partitioned(model, hyperparams, is_flat=stage > 0)


def _with_deepspeeds_clip(settings: Settings, hyperparams: TrainHyperParams) -> TrainHyperParams:
    """`gradient_clipping: 0` is no conflict: users write it so that DeepSpeed does not clip too."""
    limit = Options.of(hyperparams.optimizer, hyperparams.seed).max_grad_norm
    if (theirs := settings.get("gradient_clipping", "auto")) in ("auto", 0, limit):
        return hyperparams
    if limit and "max_grad_norm" not in stated_keys(hyperparams.optimizer):
        return load_config(hyperparams, {"optimizer": {"max_grad_norm": theirs}})
    problem, fix = f"the config's limit is {limit}", 'Remove it, or set it to "auto".'
    raise ConfigError(problem, fix=fix, key="gradient_clipping", value=theirs, source=SOURCE)


def _build_partitioned(
    model: nn.Module, hyperparams: TrainHyperParams, is_flat: bool
) -> PartitionedOptimizer:
    """`build_optimizer` would refuse the parameters, which are empty under `zero.Init`."""
    config = copy.deepcopy(hyperparams.optimizer)
    refuse_partial_depths(model, config, is_pipeline_stage=getattr(model, "num_stages", 1) > 1)
    plan = planning.make_plan(model, config)
    started = start_run(model, plan, hyperparams)
    plain = make_optimizer(planning.param_groups(plan, model, started.planner.ramped_keys), config)
    if not isinstance(plain, RuleOptimizer):
        raise ConfigError(
            "is another package's class, and might take DeepSpeed's flat partitions for weights",
            fix="Use a rule, or pass the optimizer to deepspeed.initialize yourself.",
            key="optimizer.optimizer_type",
            value=config.optimizer_type,
        )
    built, groups = plain.optim_factory_run, plain.param_groups
    run: RuleRun = dataclasses.replace(started, rules=built.rules, views=built.views)  # type: ignore[assignment]
    _refuse_unsupported_keys(config, run, groups)
    if is_flat:
        _refuse_factored_state(plan, run, groups)
    planning.freeze(plan, model)
    return PartitionedOptimizer(groups, plain.defaults, run, is_flat)


def _refuse_unsupported_keys(config: OptimizerConfig, run: RuleRun, groups: list[Group]) -> None:
    if config.local_params:
        problem = "DeepSpeed averages every gradient"
        raise ConfigError(problem, fix=_FIX, key="optimizer.local_params")
    reason = "the whole step, and DeepSpeed clips, skips and gathers the weights by itself"
    if run.progress.has_stages:
        problem = f"start_step and stop_step need {reason}"
        raise ConfigError(problem, fix=_FIX, key="optimizer.lr_groups")
    # Where the key stands for a Trainer's `paged_*` optimizer, the user never wrote it.
    if run.options.offload_state and not stated(config)["offload_state"].reading:
        problem = "DeepSpeed decides where the optimizer state lies"
        fix = "Remove it, and set zero_optimization.offload_optimizer in DeepSpeed's config."
        raise ConfigError(problem, fix=fix, key="optimizer.offload_state")
    for key in ("clip_scope", "skip_spikes", "track_stats", "weight_average"):
        if getattr(run.options, key) != getattr(Options(), key):
            raise ConfigError(f"needs {reason}", fix=_FIX, key=f"optimizer.{key}")
    if any(wants_int8(group, run.options) for group in groups):
        raise flat_refusal("DeepSpeed")
    run.rules.check(run.options)


def _refuse_factored_state(plan: planning.Plan, run: RuleRun, groups: list[Group]) -> None:
    """ZeRO saves only state that has a value for each element of a parameter."""
    for group in groups:
        rule = run.rules.of(group)
        for name in group["param_names"]:
            shape, view = plan.params[name].shape, run.view(name)
            flat_specs(tensor_specs(rule, shape, torch.float32, view, run.options), rule, ())
