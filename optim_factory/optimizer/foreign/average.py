"""The average of the weights for another package's optimizer, kept in that optimizer's state."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from optim_factory._compat import local
from optim_factory.config.optimizer import WeightAverageConfig
from optim_factory.optimizer.state.average import AVERAGE_COUNT
from optim_factory.optimizer.state.specs import AVERAGE

Starts = dict[Tensor, Tensor | None]
"""For each parameter that is being stepped, the start of its average if it has none yet."""


def starts(optimizer: Optimizer, stepped: Iterable[Tensor]) -> Starts:
    """Kept aside until after the step, since many optimizers initialize only an empty state."""
    return {p: None if AVERAGE in optimizer.state.get(p, ()) else _widened(p) for p in stepped}


@torch.no_grad()
def advance(optimizer: Optimizer, stepped: Starts, config: WeightAverageConfig | None) -> None:
    """Without a `config`, the averages are only started."""
    for param, start in stepped.items():
        state = optimizer.state[param]
        if start is not None:
            state.update({AVERAGE: start, AVERAGE_COUNT: 0})
        if config:
            average, k = local(state[AVERAGE]), state[AVERAGE_COUNT] + 1
            least = 9 / (10 + k) if config.warmup else 0.0
            average.lerp_(local(param).to(average), max(least, 1 - config.decay))
            state[AVERAGE_COUNT] = k


def restore(optimizer: Optimizer, loaded: Mapping[str, Any]) -> None:
    """torch's load casts the averages to the weights' dtype, and in 16 bits they would not move."""
    keys = (key for group in loaded["param_groups"] for key in group["params"])
    params = (param for group in optimizer.param_groups for param in group["params"])
    for key, param in zip(keys, params, strict=False):
        if AVERAGE in (state := optimizer.state.get(param, {})):
            saved = loaded["state"].get(key, state).get(AVERAGE, state[AVERAGE])
            state[AVERAGE] = _widened(saved).to(param.device)


def drop(optimizer: Optimizer) -> None:
    """Removes loaded averages that this run does not keep, since they would go stale."""
    for state in optimizer.state.values():
        if isinstance(state, dict) and AVERAGE_COUNT in state:
            del state[AVERAGE_COUNT], state[AVERAGE]


def _widened(tensor: Tensor) -> Tensor:
    return tensor.detach().to(torch.promote_types(tensor.dtype, torch.float32), copy=True)
