"""Works out each parameter's group, algorithm, learning rate and weight decay."""

from __future__ import annotations

import dataclasses
import functools
import re
from collections.abc import Callable

from torch import nn

from optim_factory.config import LRGroupConfig, MatrixKeys, OptimizerConfig
from optim_factory.config.normalize import NormalizedConfig, normalize, refuse_idle_keys
from optim_factory.config.provenance import chosen_keys
from optim_factory.errors import ConfigError
from optim_factory.plan.checks import check_can_freeze, check_model
from optim_factory.plan.matching import Candidates, by_regex
from optim_factory.plan.no_decay import decayed_norms, find_no_decay
from optim_factory.plan.rates import assign_scales, width_factors
from optim_factory.plan.records import BASE_GROUP, ParamPlan, ParamPlans
from optim_factory.plan.routing import Route, route
from optim_factory.plan.selection import assign_groups, check_algorithms
from optim_factory.plan.splits import Splitter
from optim_factory.plan.structure.blocks import lacks_blocks
from optim_factory.plan.structure.depth import Depths, find_copies
from optim_factory.plan.structure.networks import find_networks
from optim_factory.plan.structure.roles import Structure
from optim_factory.plan.structure.tree import Param, Tree
from optim_factory.plan.table import Plan, examples


def make_plan(
    model: nn.Module,
    config: OptimizerConfig,
    *,
    strict: bool = True,
    include_frozen: bool = False,
    is_pipeline_stage: bool = False,
) -> Plan:
    """What each parameter gets. Changes nothing, and reads no tensor's values.

    Args:
        model: The model, wrapped or not.
        config: The optimizer's section.
        strict: Whether to report the keys that have no effect on this model.
        include_frozen: Plan the parameters that are frozen now, or that `train_action_expert_only`
            would freeze, as if they trained.
        is_pipeline_stage: Whether other ranks hold other parts of the model.
    """
    normalized = normalize(config)
    tree = Tree(model)
    check_model(tree, config)
    is_pipeline_stage = is_pipeline_stage or (strict and lacks_blocks(model))
    pool = Candidates(tree.params, [], strict, chosen_keys(config), is_pipeline_stage)
    planner = _Planner(model, tree, normalized, pool, include_frozen)
    params = ParamPlans(map(planner.plan, planner.pool.trainable))
    if strict:
        refuse_idle_keys(normalized)
    for key, group in normalized.groups.items() if strict and normalized.has_fallback else ():
        used = {p.algorithm for p in params.values() if p.group == group.name}
        check_algorithms(normalized, key, used, planner.pool)
    return Plan(params, tuple(p.name for p in planner.pool.frozen), notes=planner.notes(params))


class _Planner:
    """Finds the parameters that each key of a config applies to, and then plans each of them."""

    def __init__(
        self,
        model: nn.Module,
        tree: Tree,
        normalized: NormalizedConfig,
        pool: Candidates,
        include_frozen: bool,
    ) -> None:
        config = normalized.written
        self._model, self._tree, self._config, self._normalized = model, tree, config, normalized
        pool = _narrowed(tree, pool, lambda param: include_frozen or param.tensor.requires_grad)
        self._grouped = assign_groups(normalized.groups, pool, lambda p: self._structure.role(p))
        if config.train_action_expert_only and not include_frozen:
            pool = _only_grouped(tree, pool, self._grouped)
        self.pool = pool
        self._scales = assign_scales(config, pool)
        self._no_decay = find_no_decay(config, tree, pool)
        self._local = _local_params(config, pool)
        self._decayed_norms = decayed_norms(config, tree, self._no_decay)
        self._notes: list[str] = []
        self._routes: dict[Param, Route] = {}
        if isinstance(config, MatrixKeys):
            self._routes = route(config, self._structure, pool)
            self._notes += Splitter(self._routes, self._structure, pool).apply(config)
        self._depths = self._count_depths() if config.layer_decay else {}
        if config.width and pool.strict and not any(map(self._is_hidden, pool.trainable)):
            problem, fix = (
                "scales only hidden matrices, and none of them trains",
                "Remove this key.",
            )
            raise ConfigError(problem, fix=fix, key="optimizer.width")

    @functools.cached_property
    def _structure(self) -> Structure:
        """Only matrix rules, `layer_decay`, `width` and `roles` need it."""
        return Structure(self._tree)

    def _count_depths(self) -> dict[Param, tuple[int, str]]:
        """Each parameter's depth, and what was guessed. Only `stack_order` chains two networks."""
        names = {node.name for node in find_networks(self._tree.root)}
        depths: dict[int, tuple[int, str]] = {}
        for others in [set()] if self._config.stack_order else [names - {n} for n in sorted(names)]:
            depths |= self._depths_without(others)
        if not depths:
            raise ConfigError(
                "the model has no blocks or hidden layers to count",
                fix="Keep the blocks in an nn.ModuleList, or use lr_scaling_plan.",
                key="optimizer.layer_decay",
                value=self._config.layer_decay,
            )
        return {param: depths.get(id(param.tensor), (0, "")) for param in self.pool.trainable}

    def _depths_without(self, others: set[str]) -> dict[int, tuple[int, str]]:
        """By each tensor's id, its depth in the model without `others` and any frozen copies."""
        config, order = self._config, self._config.stack_order
        tree = Tree(self._model, without=others) if others else self._tree
        structure = Structure(tree) if others else self._structure
        grouped = {id(param.tensor) for param in self._grouped}

        def is_frozen(param: Param) -> bool:
            is_left_out = config.train_action_expert_only and id(param.tensor) not in grouped
            return is_left_out or not param.tensor.requires_grad

        copies = [
            node.name
            for node in find_copies(structure, is_frozen)
            if not any(re.match(each, below.name) for each in order for below in node.subtree())
        ]
        counts = [(tree, Depths(structure, order))]
        if copies:
            rest = Tree(self._model, without={*others, *copies})
            if (without := Depths(Structure(rest), order)).stacks:
                counts.append((rest, without))
                self._notes += [
                    f"guess: {name} is a frozen copy, and adds no depth" for name in copies
                ]
        self._notes += [f"guess: {guess}" for guess in counts[-1][1].guesses]
        trainable = {id(param.tensor) for param in self.pool.trainable}
        return {
            id(param.tensor): depths.of(param)
            for part, depths in counts
            for param in part.params
            if depths.stacks and id(param.tensor) in trainable
        }

    def notes(self, params: ParamPlans) -> tuple[str, ...]:
        norms = (param.name for param in self.pool.trainable if param in self._decayed_norms)
        if decayed := [name for name in norms if params[name].weight_decay != 0]:
            note = "norm layers that keep their weight decay, as in the Trainer (see no_decay_1d)"
            return (*self._notes, f"{note}: {examples(decayed)}")
        return tuple(self._notes)

    def _is_hidden(self, param: Param) -> bool:
        return self._structure.role(param).kind == "matrix"

    def plan(self, param: Param) -> ParamPlan:
        config, group = self._config, self._grouped.get(param)
        algorithms = self._normalized.algorithms_in(group)
        algorithm, matrix, reasons, guesses = algorithms[0], None, [], []
        if taken := self._routes.get(param):
            algorithm, matrix = algorithms[taken.matrix is None], taken.matrix
            reasons.append(taken.reason)
            guesses.append(taken.guess)
        lr, weight_decay = algorithm.lr, algorithm.weight_decay
        settings = group.settings if group else {}
        if group and group.state_dtype:
            settings = {**settings, "state_dtype": group.state_dtype}
        if group and group.weight_average is False:
            settings = {**settings, "weight_average": False}
        if group:
            reasons.append(f"in group {group.name}")
            if group.roles and not taken:
                guesses.append(self._structure.role(param).guess)
        if param in self._scales:
            lr *= self._scales[param]
            reasons.append(f"lr_scaling_plan x{self._scales[param]:g}")
        depth = None
        if config.layer_decay:
            depth, guess = self._depths[param]
            lr *= config.layer_decay**depth
            reasons.append("layer_decay")
            guesses.append(guess)
        decay_scale = 1.0
        if config.width and self._is_hidden(param):
            widening = config.width.model / config.width.base
            factor, decay_scale = width_factors(
                config, settings, widening, is_orthogonalized=bool(matrix)
            )
            lr, weight_decay = lr * factor, weight_decay and weight_decay * decay_scale
            reasons.append(f"width x{factor:.3g}")
        if param in self._no_decay:
            weight_decay, decay_scale = 0.0, 1.0
            reasons.append(self._no_decay[param])
        elif param in self._decayed_norms and weight_decay != 0:
            reasons.append("a norm layer that no_decay_norms_and_biases does not exempt")
        if param in self._local:
            reasons.append("local_params")
        reasons += [f"guess: {guess}" for guess in dict.fromkeys(guesses) if guess]
        return ParamPlan(
            name=param.name,
            shape=param.shape,
            group=group.name if group else BASE_GROUP,
            algorithm=algorithm.name,
            lr=lr,
            weight_decay=weight_decay,
            reason="; ".join(reasons) or "default settings",
            matrix=matrix,
            aliases=tuple(param.names[1:]),
            depth=depth,
            guessed=any(guesses),
            settings=tuple((key, _immutable(value)) for key, value in settings.items()),
            own_decay=param in self._no_decay or bool(group and group.weight_decay is not None),
            decay_scale=decay_scale,
            start_step=group.start_step if group else 0,
            stop_step=group.stop_step if group else None,
        )


def _immutable(value: object) -> object:
    return tuple(map(_immutable, value)) if isinstance(value, list) else value


def _narrowed(tree: Tree, pool: Candidates, trains: Callable[[Param], bool]) -> Candidates:
    frozen = [param for param in tree.params if not trains(param)]
    return dataclasses.replace(pool, trainable=list(filter(trains, tree.params)), frozen=frozen)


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
    return _narrowed(tree, pool, grouped.__contains__)


def find_local(model: nn.Module, config: OptimizerConfig) -> frozenset[str]:
    """The names of the parameters that `local_params` matches, frozen ones too."""
    if not config.local_params:
        return frozenset()
    tree = Tree(model)
    pool = Candidates(tree.params, [], strict=False)
    return frozenset(param.name for param in _local_params(config, pool))


def _local_params(config: OptimizerConfig, pool: Candidates) -> set[Param]:
    found = set()
    for index, pattern in enumerate(config.local_params):
        found.update(matches := by_regex(pool.trainable, pattern))
        if pool.strict and not matches and not by_regex(pool.frozen, pattern):
            raise pool.dead_regex(f"optimizer.local_params[{index}]", pattern)
    return found
