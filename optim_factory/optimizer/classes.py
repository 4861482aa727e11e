"""The optimizer classes that are made at run time, and how a pickle finds them again."""

from __future__ import annotations

from typing import Any, TypeVar

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import ParamsT

from optim_factory.checkpoint.foreign import keep_record_in
from optim_factory.optimizer.foreign.optimizer import subclass_of
from optim_factory.optimizer.foreign.step import ForeignStep
from optim_factory.optimizer.optimizer import RuleOptimizer
from optim_factory.optimizer.run import AnyRun, RuleRun
from optim_factory.registry import OPTIMIZERS
from optim_factory.rules.base import Rule

Class = TypeVar("Class", bound=type[Optimizer])

_OF_RULE: dict[type[Rule], type[RuleOptimizer]] = {}
_EXTENDED: dict[type[Optimizer], type[Any]] = {}


def rule_optimizer(params: ParamsT, run: RuleRun, lr: float | Tensor) -> RuleOptimizer:
    """An instance of the rule's class. It skips the constructors of `AdamW` and `Muon`."""
    optimizer = object.__new__(optimizer_class(type(run.rules.main)))
    RuleOptimizer.__init__(optimizer, params, run, lr)
    return optimizer


def optimizer_class(rule: type[Rule]) -> type[RuleOptimizer]:
    """A subclass that adds only the rule's name, which trainers log and the profiler shows."""
    if rule not in _OF_RULE:
        parent = next((base for base in rule.__bases__ if "name" in vars(base)), None)
        base = optimizer_class(parent) if parent and issubclass(parent, Rule) else RuleOptimizer
        body = {"__module__": rule.__module__, "__doc__": rule.__doc__, "rule_class": rule}
        serves_its_rule(type(rule.__name__, (base,), body))
    return _OF_RULE[rule]


def serves_its_rule(cls: Class) -> Class:
    """Makes `cls` the class that `build_optimizer` returns for its `rule_class`."""
    assert issubclass(cls, RuleOptimizer)
    _OF_RULE[cls.rule_class], cls.__reduce_ex__ = cls, _reduce  # type: ignore[method-assign, assignment]
    return cls


def extend(optimizer: Any, run: AnyRun) -> None:
    """Turns another package's optimizer, as a builder returned it, into one that has a run."""
    optimizer.__class__ = extended_class(type(optimizer))
    optimizer.optim_factory_step = step = ForeignStep(run)
    if "step" in vars(optimizer):
        step.wrap_own_step(optimizer)
    if run.options.skip_spikes or run.progress.has_stages:
        keep_record_in(optimizer.param_groups)
    step.params.note_groups(optimizer.param_groups)


def extended_class(cls: type[Optimizer]) -> type[Any]:
    cls = getattr(cls, "own_class", cls)
    if cls not in _EXTENDED:
        _EXTENDED[cls] = subclass_of(cls)
        _EXTENDED[cls].__reduce_ex__ = _reduce  # type: ignore[assignment]
    return _EXTENDED[cls]


def unpickle_optimizer(kind: str | type[Any]) -> Any:
    """What a pickle calls to make an optimizer, before it sets its state. Do not call it yourself.

    Args:
        kind: The name of a built-in rule, a plug-in's rule, or an optimizer class.
    """
    cls = OPTIMIZERS.rule(kind) if isinstance(kind, str) else kind
    if issubclass(cls, Rule):
        cls = optimizer_class(cls)
    return object.__new__(cls if issubclass(cls, RuleOptimizer) else extended_class(cls))


unpickle_optimizer.__module__ = "optim_factory"  # So that no pickle names this file.


def _reduce(optimizer: Optimizer, protocol: int) -> tuple[Any, ...]:
    """No module holds a class that was made here, so a pickle names what it was made from."""
    kind: Any = type(optimizer)
    if _OF_RULE.get(rule := getattr(kind, "rule_class", Rule)) is kind:
        kind = rule.name if rule.__module__.startswith("optim_factory.") else rule
    return unpickle_optimizer, (getattr(kind, "own_class", kind),), optimizer.__getstate__()
