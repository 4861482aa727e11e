"""From a rule to a registered type, and to the optimizer class that carries its name."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from optim_factory.config import MatrixKeys, OptimizerConfig
from optim_factory.optimizer.optimizer import RuleOptimizer
from optim_factory.optimizer.options import Options
from optim_factory.optimizer.params.table import Group
from optim_factory.optimizer.rule_check import check_elementwise
from optim_factory.registry import register_optimizer
from optim_factory.rules.base import MatrixRule, Rule

RuleClass = TypeVar("RuleClass", bound=type[Rule])

OPTIMIZER_CLASSES: dict[type[Rule], type[RuleOptimizer]] = {}
"""The optimizer class of each rule. `AdamW` and `Muon` are listed; the others are generated."""


def register_rule(*names: str) -> Callable[[RuleClass], RuleClass]:
    """Decorates a `Rule`, in place of a builder. Its keys come from `register_optimizer_config`.

    Args:
        names: The type names that it serves. Checkpoints record the first.
    """
    register = register_optimizer(*names)

    def decorate(rule: RuleClass) -> RuleClass:
        if not (isinstance(rule, type) and issubclass(rule, Rule)):
            raise TypeError(f"{rule!r} cannot be registered: it is not a subclass of Rule.")
        if rule.direction is Rule.direction:
            raise TypeError(f"{rule.__name__} has no formula. Give it a `direction` method.")
        if issubclass(rule, MatrixRule) and rule.passes is not Rule.passes:
            raise TypeError(f"{rule.__name__} sees whole matrices in `transform`: drop `passes`.")
        register(RuleBuilder(rule))
        if "name" not in vars(rule):
            rule.name = names[0]
        return rule

    return decorate


class RuleBuilder:
    def __init__(self, rule: type[Rule]) -> None:
        self.rule, self.__module__ = rule, rule.__module__

    def __repr__(self) -> str:
        return repr(self.rule)

    def __call__(self, groups: list[Group], config: OptimizerConfig) -> RuleOptimizer:
        if issubclass(self.rule, MatrixRule) != isinstance(config, MatrixKeys):
            raise TypeError(
                f"{self.rule.__name__} does not go with {type(config).__name__}: the config of a "
                "MatrixRule derives from MuonConfig, and that of any other rule does not."
            )
        if not (issubclass(self.rule, MatrixRule) or self.__module__.startswith("optim_factory.")):
            check_elementwise(self.rule, config)
        optimizer = blank_optimizer(self.rule)
        RuleOptimizer.__init__(
            optimizer, groups, self.rule, config, Options(), config.learning_rate
        )
        return optimizer


def optimizer_class(rule: type[Rule]) -> type[RuleOptimizer]:
    """A subclass that adds only the rule's name, which trainers log and the profiler shows."""
    if rule not in OPTIMIZER_CLASSES:
        parent = next((base for base in rule.__bases__ if "name" in vars(base)), None)
        base = optimizer_class(parent) if parent and issubclass(parent, Rule) else RuleOptimizer
        body = {
            "__module__": rule.__module__,
            "__doc__": rule.__doc__,
            "__reduce__": _reduce,
            "_rule": rule,
        }
        OPTIMIZER_CLASSES[rule] = type(rule.__name__, (base,), body)
    return OPTIMIZER_CLASSES[rule]


def blank_optimizer(rule: type[Rule]) -> RuleOptimizer:
    return object.__new__(optimizer_class(rule))


def _reduce(optimizer: RuleOptimizer) -> tuple[Any, ...]:
    """No module holds a generated class, so pickle finds it by its rule."""
    return blank_optimizer, (optimizer._rule,), optimizer.__getstate__()
