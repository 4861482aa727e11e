"""One config and one call: config -> plan -> optimizer."""

from __future__ import annotations

import copy
import dataclasses
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from optim_factory import plan as planning
from optim_factory._compat import device_types, local
from optim_factory.checkpoint.average import let_wrappers_load_average
from optim_factory.config import MatrixKeys, OptimizerConfig, TrainHyperParams, blame
from optim_factory.config.normalize import normalize
from optim_factory.config.provenance import stated_keys
from optim_factory.distributed.owners import Matrices, plan_exchange
from optim_factory.distributed.wrapping import Wrapping, check_group, reshard
from optim_factory.errors import ConfigError
from optim_factory.loading import load_for_optimizer
from optim_factory.optimizer.building import make_optimizer
from optim_factory.optimizer.classes import extend
from optim_factory.optimizer.foreign.checks import check_built
from optim_factory.optimizer.optimizer import RuleOptimizer
from optim_factory.optimizer.options import Options
from optim_factory.optimizer.params.planner import Planner
from optim_factory.optimizer.progress import Progress
from optim_factory.optimizer.run import AnyRun, Run
from optim_factory.optimizer.run_start import RunStart
from optim_factory.optimizer.step.matrix_auto import newton_schulz_of
from optim_factory.plan import Plan
from optim_factory.plan.planner import find_local
from optim_factory.plan.structure.blocks import lacks_blocks
from optim_factory.plan.structure.networks import Model, as_module
from optim_factory.schedules import describe_schedule, ramped_names
from optim_kernels.backends.portable.backend import Backend
from optim_kernels.selection import select


def explain(model: Model, cfg: Any, *, process_group: dist.ProcessGroup | None = None) -> Plan:
    """The plan that `build_optimizer` follows: which parameter gets what, and why.

    It allocates and changes nothing, and works on the meta device. Print it for a table.

    Args:
        model: As for `build_optimizer`.
        cfg: Anything that `load_config` takes, or the optimizer section alone.
        process_group: As for `build_optimizer`.
    """
    hyperparams, model = load_for_optimizer(cfg), as_module(model)
    with blame(hyperparams):
        config = hyperparams.optimizer
        plan = planning.make_plan(model, config)
        plan = dataclasses.replace(plan, recipe=describe_schedule(hyperparams))
    if not (isinstance(config, MatrixKeys) and dist.is_available() and dist.is_initialized()):
        return plan
    return _with_rank_loads(plan, model, config, _wrapping(model, config, process_group))


def build_optimizer(
    model: Model,
    cfg: Any,
    *,
    process_group: dist.ProcessGroup | None = None,
    norm_group: dist.ProcessGroup | None = None,
) -> Optimizer:
    """An optimizer that clips and skips inside `step()`. Call it once the model is final.

    Args:
        model: The model, wrapped as it will train. For several networks, a dict or a list of
            modules and parameters, whose keys or positions start the parameters' names.
        cfg: Anything that `load_config` takes, or the optimizer section alone.
        process_group: The ranks that step together, where no wrapper or DTensor names them.
        norm_group: Ranks that hold different parameters, such as pipeline stages. They share one
            gradient norm and one skip.

    Raises:
        ConfigError: The config is invalid, or does not fit the model.
    """
    hyperparams, model = load_for_optimizer(cfg), as_module(model)
    with blame(hyperparams):
        config = copy.deepcopy(hyperparams.optimizer)
        reshard(model)
        check_group("norm_group", norm_group)
        is_pipeline_stage = norm_group is not None and norm_group.size() > 1
        plan = planning.make_plan(model, config, is_pipeline_stage=is_pipeline_stage)
        run = start_run(model, plan, hyperparams)
        groups = planning.param_groups(plan, model, run.planner.ramped_keys)
        optimizer = make_optimizer(groups, config)
        optimizer.defaults["lr"] = config.learning_rate  # A schedule's `min_lr` is relative to it.

        wrapping = _wrapping(model, config, process_group, norm_group)
        run.wrapping = dataclasses.replace(wrapping, clips=run.options.clips)
        refuse_partial_depths(model, config, is_pipeline_stage)
        if isinstance(optimizer, RuleOptimizer):
            optimizer.attach(run)
        else:
            check_built(optimizer, config, run.options)
            extend(optimizer, run)
    planning.freeze(plan, model)
    let_wrappers_load_average(model, run)
    return optimizer


def freeze(model: Model, cfg: Any) -> None:
    """Applies `train_action_expert_only` now. DDP has to see it before it wraps the model.

    Args:
        model: As for `build_optimizer`, but not yet wrapped.
        cfg: Anything that `load_config` takes, or the optimizer section alone.
    """
    hyperparams, model = load_for_optimizer(cfg), as_module(model)
    with blame(hyperparams):
        planning.freeze(planning.make_plan(model, hyperparams.optimizer), model)


def start_run(model: nn.Module, plan: Plan, hyperparams: TrainHyperParams) -> AnyRun:
    """A run at update 0, with the config noted for a later resume to compare with."""
    section = hyperparams.optimizer
    stages = {group.name: (group.start_step, group.stop_step) for group in section.lr_groups or ()}
    seed = {"seed": hyperparams.seed} if "seed" in stated_keys(hyperparams) else {}
    return Run(
        None,
        Options.of(section, hyperparams.seed),
        planner=Planner(copy.deepcopy(section), model, plan.params, ramped_names(hyperparams)),
        progress=Progress(stages),
        start=RunStart.of(section, **seed),
    )


def _wrapping(
    model: nn.Module,
    config: OptimizerConfig,
    group: dist.ProcessGroup | None,
    norm_group: dist.ProcessGroup | None = None,
) -> Wrapping:
    wrapping = Wrapping.of(model, group, normalize(config).assumes_replicas and norm_group is None)
    return dataclasses.replace(
        wrapping, local_names=find_local(model, config), norm_group=norm_group
    )


def refuse_partial_depths(
    model: nn.Module, config: OptimizerConfig, is_pipeline_stage: bool
) -> None:
    """`layer_decay` counts blocks from the top, and a pipeline stage does not see them all."""
    if not (config.layer_decay and dist.is_available() and dist.is_initialized()):
        return
    if is_pipeline_stage or (dist.get_world_size() > 1 and lacks_blocks(model)):
        raise ConfigError(
            "this rank holds only some of the model's blocks, so it cannot count their depths",
            fix="Give each block its factor in lr_scaling_plan, with fail_on_empty: false.",
            key="optimizer.layer_decay",
            value=config.layer_decay,
        )


def _with_rank_loads(plan: Plan, model: nn.Module, config: MatrixKeys, wrapping: Wrapping) -> Plan:
    tensors = planning.named_parameters(model)
    group, layouts = wrapping.locate({name: tensors[name] for name in plan.params})
    if group is None:
        return plan
    device = local(next(tensors[name] for name, p in plan.params.items() if p.matrix)).device
    if device.type == "meta":
        device = torch.device(device_types(group)[0])
    # An accelerator's own back end chooses as the portable one does, and would run its self-check.
    backend = select(device, config.ns_kernel) if device.type == "cpu" else Backend(device)
    how = newton_schulz_of(config, backend.prefers_fast)
    is_muon = normalize(config).algorithms[0].name == "muon"
    matrices = {
        name: Matrices(plan.params[name].shape, view, how, layouts.get(name), is_muon)
        for each in planning.param_groups(plan, model)  # The order breaks ties between owners.
        for name, view in zip(each["param_names"], each.get("matrices", ()), strict=False)
    }
    exchange = plan_exchange(matrices, backend)
    return dataclasses.replace(plan, ranks=exchange.loads(group.size()))
