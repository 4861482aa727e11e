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
from optim_factory.config import (
    MatrixKeys,
    OptimizerConfig,
    TrainHyperParams,
    blame,
    load_for_optimizer,
)
from optim_factory.distributed.owners import Matrices, plan_exchange
from optim_factory.distributed.wrapping import Wrapping, reshard
from optim_factory.engine.foreign import StepHooks, refuse_engine_options
from optim_factory.engine.matrix_step import recipe_of
from optim_factory.engine.model_watch import ModelWatch
from optim_factory.engine.optimizer import RuleOptimizer
from optim_factory.engine.options import Options, redeclares
from optim_factory.engine.replanning import Replanner
from optim_factory.plan import Plan
from optim_factory.registry import OPTIMIZERS
from optim_kernels.backend import Backend


def explain(model: nn.Module, cfg: Any, *, process_group: dist.ProcessGroup | None = None) -> Plan:
    """The plan that `build_optimizer` follows: which parameter gets what, and why.

    It allocates and changes nothing, and works on the meta device. Print it for a table.

    Args:
        model: The model, wrapped as it will train.
        cfg: Anything that `load_config` takes, or the optimizer section alone.
        process_group: As for `build_optimizer`.
    """
    hyperparams = load_for_optimizer(cfg)
    with blame(hyperparams):
        config = hyperparams.optimizer
        plan = planning.make_plan(model, config)
    if not (isinstance(config, MatrixKeys) and dist.is_available() and dist.is_initialized()):
        return plan
    return _with_rank_loads(plan, model, config, _wrapping(model, config, process_group))


def build_optimizer(
    model: nn.Module, cfg: Any, *, process_group: dist.ProcessGroup | None = None
) -> Optimizer:
    """An optimizer that clips and skips inside `step()`. Call it once the model is final.

    Args:
        model: The model, wrapped as it will train.
        cfg: Anything that `load_config` takes, or the optimizer section alone.
        process_group: The ranks that step together, where no wrapper or DTensor names them.

    Raises:
        ConfigError: The config is invalid, or does not fit the model.
    """
    hyperparams = load_for_optimizer(cfg)
    with blame(hyperparams):
        config = copy.deepcopy(hyperparams.optimizer)
        builder, options = OPTIMIZERS.builder(config.optimizer_type), options_of(hyperparams)
        if isinstance(model, nn.Module):
            reshard(model)
        plan = planning.make_plan(model, config)
        optimizer = builder(planning.param_groups(plan, model), config)
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"{builder!r} must return a torch Optimizer, not {type(optimizer)}.")
        optimizer.defaults["lr"] = config.learning_rate  # The rate that a schedule refers to.

        wrapping, watch = _wrapping(model, config, process_group), ModelWatch(model, plan.params)
        if isinstance(optimizer, RuleOptimizer):
            optimizer._attach(options, wrapping, watch, Replanner(model, config))
        else:
            refuse_engine_options(config, options)
            StepHooks(options, wrapping, watch).install(optimizer)
    planning.freeze(plan, model)
    return optimizer


def freeze(model: nn.Module, cfg: Any) -> None:
    """Applies `train_action_expert_only` now. DDP has to see it before it wraps the model.

    Args:
        model: The model, not yet wrapped.
        cfg: Anything that `load_config` takes, or the optimizer section alone.
    """
    hyperparams = load_for_optimizer(cfg)
    with blame(hyperparams):
        planning.freeze(planning.make_plan(model, hyperparams.optimizer), model)


def options_of(hyperparams: TrainHyperParams) -> Options:
    config = hyperparams.optimizer
    options = Options.of(config, hyperparams.seed)
    # A program's own builder reads a key that its own config class declares.
    if not OPTIMIZERS.rule(config.optimizer_type) and redeclares(config, "cautious_weight_decay"):
        return dataclasses.replace(options, cautious_weight_decay=False)
    return options


def _wrapping(
    model: nn.Module, config: OptimizerConfig, group: dist.ProcessGroup | None
) -> Wrapping:
    return Wrapping.of(model, group, assume_replicas=config.assumes_replicas)


def _with_rank_loads(plan: Plan, model: nn.Module, config: MatrixKeys, wrapping: Wrapping) -> Plan:
    tensors = planning.named_parameters(model)
    group, layouts = wrapping.locate({name: tensors[name] for name in plan.params})
    if group is None:
        return plan
    how, is_muon = recipe_of(config), config.algorithms()[0] == "muon"
    matrices = {
        name: Matrices(plan.params[name].shape, view, how, layouts.get(name), is_muon)
        for each in planning.param_groups(plan, model)  # The order breaks ties between owners.
        for name, view in zip(each["param_names"], each.get("matrices", ()), strict=False)
    }
    device = local(tensors[next(iter(matrices))]).device
    if device.type == "meta":
        device = torch.device(device_types(group)[0])
    exchange = plan_exchange(matrices, Backend(device))
    return dataclasses.replace(plan, ranks=exchange.loads(group.size()))
