"""One config and one call: config -> plan -> optimizer."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from optim_factory import plan as planning
from optim_factory.config import DMuonConfig, MuonKeys, OptimizerConfig, blame, load_for_optimizer
from optim_factory.config.provenance import warn
from optim_factory.distributed.layouts import local
from optim_factory.distributed.owners import Matrices, make_schedule
from optim_factory.distributed.wrapping import Wrapping, reshard
from optim_factory.errors import ConfigError
from optim_factory.optimizers.foreign import StepHooks
from optim_factory.optimizers.model_watch import ModelWatch
from optim_factory.optimizers.muon import recipe
from optim_factory.optimizers.options import Options
from optim_factory.optimizers.pipeline import Pipeline
from optim_factory.optimizers.roster import Group
from optim_factory.plan import Plan
from optim_factory.registry import OPTIMIZERS
from optim_kernels.backend import Backend


def explain(model: nn.Module, cfg: Any, *, process_group: dist.ProcessGroup | None = None) -> Plan:
    """The plan that `build_optimizer` follows: which parameter gets what, and why.

    It allocates and changes nothing, and works on the meta device. Print it for a table.
    """
    hyperparams = load_for_optimizer(cfg)
    with blame(hyperparams):
        config = hyperparams.optimizer
        plan = planning.make_plan(model, config)
    if not (isinstance(config, MuonKeys) and dist.is_available() and dist.is_initialized()):
        return plan
    return _with_rank_loads(plan, model, config, _wrapping(model, config, process_group))


def build_optimizer(
    model: nn.Module, cfg: Any, *, process_group: dist.ProcessGroup | None = None
) -> Optimizer:
    """An optimizer that clips and skips inside `step()`. Call it once the model is final.

    `cfg` is anything that `load_config` takes, or the optimizer section alone. `process_group`
    names the ranks that step together, where no wrapper or DTensor does.
    """
    hyperparams = load_for_optimizer(cfg)
    with blame(hyperparams):
        config = copy.deepcopy(hyperparams.optimizer)
        builder = OPTIMIZERS.builder(config.optimizer_type)
        if isinstance(model, nn.Module):
            reshard(model)
        plan = planning.make_plan(model, config)
        optimizer = builder(planning.param_groups(plan, model), config)
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"{builder!r} must return a torch Optimizer, not {type(optimizer)}.")
        optimizer.defaults["lr"] = config.learning_rate  # The rate that a schedule refers to.

        options = Options.of(config, hyperparams.seed)
        wrapping, watch = _wrapping(model, config, process_group), ModelWatch(model, plan.params)
        if isinstance(optimizer, Pipeline):
            optimizer._attach(options, wrapping, watch, _Replanner(model, config))
        elif config.precision == "native":
            StepHooks(options, wrapping, watch).install(optimizer)
        else:
            raise ConfigError(
                f"only built-in rules have it, and {config.optimizer_type} is not one",
                fix="Use `native`.",
                key="optimizer.precision",
                value=config.precision,
            )
    planning.freeze(plan, model)
    return optimizer


def freeze(model: nn.Module, cfg: Any) -> None:
    """Apply `train_action_expert_only` now. DDP has to see it before it wraps the model."""
    hyperparams = load_for_optimizer(cfg)
    with blame(hyperparams):
        planning.freeze(planning.make_plan(model, hyperparams.optimizer), model)


def _wrapping(
    model: nn.Module, config: OptimizerConfig, group: dist.ProcessGroup | None
) -> Wrapping:
    return Wrapping.of(model, group, assume_replicas=isinstance(config, DMuonConfig))


def _with_rank_loads(plan: Plan, model: nn.Module, config: MuonKeys, wrapping: Wrapping) -> Plan:
    tensors = planning.named_parameters(model)
    group, layouts = wrapping.locate({name: tensors[name] for name in plan.params})
    if group is None:
        return plan
    how = recipe(vars(config), config.ns_dtype)
    matrices = {
        name: Matrices(plan.params[name].shape, view, how, layouts.get(name))
        for each in planning.param_groups(plan, model)  # The order breaks ties between owners.
        for name, view in zip(each["param_names"], each.get("matrices", ()), strict=False)
    }
    device = local(tensors[next(iter(matrices))]).device
    if device.type == "meta":
        device = torch.device(group._device_types[0].type)
    schedule = make_schedule(matrices, Backend(device))
    return dataclasses.replace(plan, ranks=schedule.loads(group.size()))


@dataclasses.dataclass
class _Replanner:
    """Plans the parameters that `add_param_group` is given, such as a newly unfrozen layer."""

    model: nn.Module | None
    config: OptimizerConfig

    def __reduce__(self) -> tuple[Any, ...]:
        return _Replanner, (None, self.config)  # A copy's parameters are not this model's.

    def __call__(self, params: Sequence[Tensor]) -> list[Group]:
        if (model := self.model) is None:
            warn(
                "A copied optimizer has no model, so the config's routing, rates and no-decay "
                "rules do not reach the added parameters. Set those in the group."
            )
            return []
        reshard(model)
        plan = planning.make_plan(model, self.config, strict=False)
        wanted = set(map(id, params))
        tensors = planning.named_parameters(model)
        names = [name for name in plan.params if id(tensors[name]) in wanted]
        return planning.param_groups(plan, model, names)
