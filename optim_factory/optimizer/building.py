"""From a rule to a registered type, and to the optimizer class that carries its name."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from optim_factory.config import MatrixKeys, OptimizerConfig
from optim_factory.optimizer.classes import rule_optimizer
from optim_factory.optimizer.optimizer import RuleOptimizer
from optim_factory.optimizer.params.groups import GroupRules
from optim_factory.optimizer.params.table import Group
from optim_factory.optimizer.rule_check import check_elementwise
from optim_factory.optimizer.run import Run
from optim_factory.registry import register_optimizer
from optim_factory.rules.base import MatrixRule, Rule

RuleClass = TypeVar("RuleClass", bound=type[Rule])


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
        return rule_optimizer(groups, Run(GroupRules(self.rule, config)), config.learning_rate)
