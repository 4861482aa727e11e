"""Tries someone's rule on a small matrix, for a mistake that would only show at scale."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from optim_factory.config import OptimizerConfig
from optim_factory.engine.optimizer import RuleOptimizer
from optim_factory.engine.options import Options
from optim_factory.engine.rule import Rule
from optim_factory.errors import warn
from optim_kernels.backend import Backend

_CPU = torch.device("cpu")


@torch.inference_mode(False)
def warn_unless_elementwise(rule: type[Rule], config: OptimizerConfig) -> None:
    """No element may depend on another, except through the sums of a pass."""
    values = torch.arange(1, 21, dtype=torch.float64, device=_CPU).view(4, 5)
    expected = _stepped(rule, config, values, piece_elements=20)
    if rule(config).passes():
        actual = _stepped(rule, config, values, piece_elements=5)
    else:
        actual = _stepped(rule, config, values.where(values > 1, 50.0), piece_elements=20)
    if not torch.allclose(actual[1:], expected[1:], equal_nan=True):
        warn(
            f"{rule.__name__} steps a matrix differently when it sees it in parts, as it will for "
            "a large or sharded one. Take sums over a parameter with `add_up`, in `passes`."
        )


def _stepped(
    rule: type[Rule], config: OptimizerConfig, values: Tensor, piece_elements: int
) -> Tensor:
    weight = nn.Parameter(values.sin())
    optimizer = RuleOptimizer([weight], rule, config, Options(), 0.1)
    optimizer._bind().backends[_CPU] = backend = Backend(_CPU)
    backend.piece_elements = piece_elements
    with torch.random.fork_rng(devices=[]):
        for step in (1, 2):
            weight.grad = values * (step * values).cos()
            optimizer._step()
    return weight.detach().flatten()
