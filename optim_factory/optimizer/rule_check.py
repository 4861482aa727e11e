"""Tries someone's rule on a small matrix, for a mistake that would only show at scale."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor, nn

from optim_factory._compat import unhooked
from optim_factory.config import OptimizerConfig
from optim_factory.errors import logger
from optim_factory.optimizer.optimizer import RuleOptimizer
from optim_factory.optimizer.params.groups import GroupRules
from optim_factory.optimizer.run import Run
from optim_factory.rules.base import Rule
from optim_kernels.backends.portable.backend import Backend

_CPU = torch.device("cpu")


class _Trial(NamedTuple):
    weight: Tensor
    """Without its first element, which one trial changes."""
    random_state: Tensor

    def equals(self, other: _Trial) -> bool:
        return torch.allclose(self.weight, other.weight, equal_nan=True)


@torch.inference_mode(False)
def check_elementwise(rule: type[Rule], config: OptimizerConfig) -> None:
    """No element may depend on another, except through the sums of a pass."""
    values = torch.arange(1, 21, dtype=torch.float64, device=_CPU).view(4, 5)
    expected = _stepped(rule, config, values, chunk_elements=20)
    if rule(config).passes():
        actual = _stepped(rule, config, values, chunk_elements=5)
        has_same_noise = torch.equal(expected.random_state, torch.get_rng_state())  # It drew none.
    else:
        actual = _stepped(rule, config, values.where(values > 1, 50.0), chunk_elements=20)
        has_same_noise = torch.equal(expected.random_state, actual.random_state)
    if actual.equals(expected):
        return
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
