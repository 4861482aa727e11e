"""Applies a config's rules to a model's parameters."""

from __future__ import annotations

from torch import nn

from optim_factory.config import LRGroupConfig, MatrixKeys, OptimizerConfig
from optim_factory.errors import ConfigError
from optim_factory.plan import rates
from optim_factory.plan.checks import check_can_freeze, check_model
from optim_factory.plan.depth import Depths
from optim_factory.plan.matching import Candidates, by_regex
from optim_factory.plan.no_decay import find_no_decay
from optim_factory.plan.records import BASE_GROUP, ParamPlan, ParamPlans
from optim_factory.plan.roles import Structure
from optim_factory.plan.routing import Route, route
from optim_factory.plan.table import Plan
from optim_factory.plan.tree import Param, Tree


def make_plan(
    model: nn.Module, config: OptimizerConfig, *, strict: bool = True, thawed: bool = False
) -> Plan:
    """What each parameter gets. Changes nothing, and reads no tensor's values.

    Without `strict`, rules and settings that have no effect pass in silence. With `thawed`,
    parameters that are frozen now are planned as if they were not.
    """
    tree = Tree(model)
    check_model(tree, config)
    groups = rates.lr_groups(config)
    pool = _candidates(tree, [p for p in tree.params if thawed or p.tensor.requires_grad], strict)
    grouped = rates.assign_groups(groups, pool)
    if config.train_action_expert_only:
        pool = _only_grouped(tree, pool, grouped)
    scales = rates.assign_scales(config, pool)
    no_decay = find_no_decay(config, tree, pool)
    local = _local_params(config, pool)
    routes, depths = _read_structure(config, tree, pool)
    if strict:
        config._warn_of_idle_keys(has_groups=bool(groups))
    algorithms = config._algorithms()

    def plan_one(param: Param) -> ParamPlan:
        algorithm, matrix, reasons, guesses = algorithms[0], None, [], []
        if taken := routes.get(param):
            algorithm, matrix = algorithms[taken.matrix is None], taken.matrix
            reasons.append(taken.reason)
            guesses.append(taken.guess)
        group = grouped.get(param)
        lr, decay = rates.starting_values(config, algorithm, group, has_groups=bool(groups))
        if group:
            reasons.append(f"in group {group.name}")
        if param in scales:
            lr *= scales[param]
            reasons.append(f"lr_scaling_plan x{scales[param]:g}")
        depth = None
        if depths and config.layer_decay:
            depth, guess = depths.of(param)
            lr *= config.layer_decay**depth
            reasons.append("layer_decay")
            guesses.append(guess)
        if param in no_decay:
            decay = 0.0
            reasons.append(no_decay[param])
        if param in local:
            reasons.append("local_params")
        reasons += [f"guess: {guess}" for guess in dict.fromkeys(guesses) if guess]
        return ParamPlan(
            name=param.name,
            shape=param.shape,
            group=group.name if group else BASE_GROUP,
            algorithm=algorithm,
            lr=lr,
            weight_decay=decay,
            reason="; ".join(reasons) or "no rule applies",
            matrix=matrix,
            aliases=tuple(param.names[1:]),
            depth=depth,
            guessed=any(guesses),
        )

    return Plan(ParamPlans(map(plan_one, pool.trainable)), tuple(p.name for p in pool.frozen))


def _candidates(tree: Tree, trainable: list[Param], strict: bool) -> Candidates:
    chosen = set(trainable)
    return Candidates(trainable, [param for param in tree.params if param not in chosen], strict)


def _only_grouped(tree: Tree, pool: Candidates, grouped: dict[Param, LRGroupConfig]) -> Candidates:
    if not grouped:
        raise ConfigError(
            "leaves nothing to train, as no group has a parameter",
            fix="Name the parameters to train in lr_groups.",
            key="optimizer.train_action_expert_only",
            value=True,
        )
    if pool.strict:
        check_can_freeze([param for param in pool.trainable if param not in grouped])
    return _candidates(tree, [param for param in pool.trainable if param in grouped], pool.strict)


def find_local(model: nn.Module, config: OptimizerConfig) -> frozenset[str]:
    """The names of the parameters that `local_params` matches, frozen ones too."""
    if not config._shared_key("local_params"):
        return frozenset()
    tree = Tree(model)
    pool = Candidates(tree.params, [], strict=False)
    return frozenset(param.name for param in _local_params(config, pool))


def _local_params(config: OptimizerConfig, pool: Candidates) -> set[Param]:
    found = set()
    for index, pattern in enumerate(config._shared_key("local_params")):
        found.update(matches := by_regex(pool.trainable, pattern))
        if pool.strict and not matches and not by_regex(pool.frozen, pattern):
            raise pool.dead_regex(f"optimizer.local_params[{index}]", pattern)
    return found


def _read_structure(
    config: OptimizerConfig, tree: Tree, pool: Candidates
) -> tuple[dict[Param, Route], Depths | None]:
    """Routes under a matrix rule, and depths under `layer_decay`: nothing else needs it."""
    if len(config._algorithms()) == 1 and not config.layer_decay:
        return {}, None
    structure = Structure(tree)
    routes = route(config, structure, pool) if isinstance(config, MatrixKeys) else {}
    depths = Depths(structure) if config.layer_decay else None
    if depths and not depths.stacks:
        raise ConfigError(
            "the model has no blocks or hidden layers to count",
            fix="Keep the blocks in an nn.ModuleList, or use lr_scaling_plan.",
            key="optimizer.layer_decay",
            value=config.layer_decay,
        )
    return routes, depths
