"""Makes the optimizer of a config's type: from a rule, an optimizer class or a builder."""

from __future__ import annotations

import random
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from optim_factory._compat import unhooked
from optim_factory.checkpoint.foreign import keep_record_in
from optim_factory.config import MatrixKeys, OptimizerConfig
from optim_factory.config.classes import ClassConfig
from optim_factory.config.normalize import normalize
from optim_factory.errors import ConfigError, logger
from optim_factory.optimizer.classes import rule_optimizer
from optim_factory.optimizer.optimizer import RuleOptimizer
from optim_factory.optimizer.params.groups import GroupRules
from optim_factory.optimizer.params.table import Group
from optim_factory.optimizer.run import Run
from optim_factory.registry import OPTIMIZERS
from optim_factory.rules.base import MatrixRule, Rule
from optim_kernels.backends.portable.backend import Backend

_CPU = torch.device("cpu")


def make_optimizer(groups: list[Group], config: OptimizerConfig) -> Optimizer:
    """The optimizer over planned groups. It has no run yet, and so no clipping or options."""
    normalized = normalize(config)
    if normalized.rule:
        return _of_rule(groups, normalized.rule, normalized.rule_config)
    if isinstance(config, ClassConfig):
        return _of_class(groups, config)
    builder = OPTIMIZERS.builder(config.optimizer_type)
    optimizer = builder(groups, config)
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"{builder!r} must return a torch Optimizer, not {type(optimizer)}.")
    return optimizer


def _of_class(groups: list[Group], config: ClassConfig) -> Optimizer:
    cls, args = config.optimizer_class(), dict(config.args)
    if config.weight_decay is not None:
        args["weight_decay"] = config.weight_decay
    try:
        optimizer = cls(groups, lr=config.learning_rate, **args)  # type: ignore[call-arg]
    except (AssertionError, TypeError, ValueError) as error:
        problem = f"{cls.__name__} refuses its settings ({str(error).rstrip('.')})"
        raise ConfigError(problem, key="optimizer.args", value=config.args) from error
    keep_record_in(optimizer.param_groups)
    return optimizer


def _of_rule(groups: list[Group], rule: type[Rule], config: OptimizerConfig) -> RuleOptimizer:
    if issubclass(rule, MatrixRule) != isinstance(config, MatrixKeys):
        raise TypeError(
            f"{rule.__name__} does not go with {type(config).__name__}: the config of a "
            "MatrixRule derives from MuonConfig, and that of any other rule does not."
        )
    if not (issubclass(rule, MatrixRule) or rule.__module__.startswith("optim_factory.")):
        _check_elementwise(rule, config)
    return rule_optimizer(groups, Run(GroupRules(rule, config)), config.learning_rate)


class _Trial(NamedTuple):
    weight: Tensor
    """Without its first element, which one trial changes."""
    random_state: Tensor

    def equals(self, other: _Trial) -> bool:
        """To the rounding of the largest element, since a small one may come from cancellation."""
        largest = self.weight.nan_to_num(0, 0, 0).abs().max().item()
        return torch.allclose(self.weight, other.weight, 0, 1e-5 * largest, equal_nan=True)


@torch.inference_mode(False)
def _check_elementwise(rule: type[Rule], config: OptimizerConfig) -> None:
    """Tries a user's rule on a small matrix, for a mistake that would only show at scale.

    No element's update may depend on another element, except through the sums of a pass.
    """
    values = torch.arange(1, 21, dtype=torch.float32, device=_CPU).view(4, 5)
    pythons_state = random.getstate()
    expected = _stepped(rule, config, values, chunk_elements=20)
    if rule(config).passes():
        actual = _stepped(rule, config, values, chunk_elements=5)
        has_same_noise = torch.equal(expected.random_state, torch.get_rng_state())  # It drew none.
    else:
        actual = _stepped(rule, config, values.where(values > 1, 50.0), chunk_elements=20)
        has_same_noise = torch.equal(expected.random_state, actual.random_state)
    if actual.equals(expected):
        return
    has_same_noise &= random.getstate() == pythons_state
    if has_same_noise and _stepped(rule, config, values, chunk_elements=20).equals(expected):
        raise TypeError(
            f"{rule.__name__} steps a matrix differently when it sees it in parts, as it will for "
            "a large or sharded one. Take sums over a parameter with `add_up`, in `passes`, or "
            "write a MatrixRule, which sees whole matrices."
        )
    logger.info("%s draws random numbers, so it is taken to be elementwise.", rule.__name__)


def _stepped(
    rule: type[Rule], config: OptimizerConfig, values: Tensor, chunk_elements: int
) -> _Trial:
    weight = nn.Parameter(values.sin())
    run = Run(GroupRules(rule, config))
    optimizer = RuleOptimizer([weight], run, 0.1)
    run.backends[_CPU] = backend = Backend(_CPU)
    backend.chunk_elements = chunk_elements
    with torch.random.fork_rng(devices=[]):
        for step in (1, 2):
            weight.grad = values * (step * values).cos()
            unhooked(RuleOptimizer.step)(optimizer)
        return _Trial(weight.detach().flatten()[1:], torch.get_rng_state())
