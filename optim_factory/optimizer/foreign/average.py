"""The average of the weights for another package's optimizer, kept in that optimizer's state."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, Optimizer

from optim_factory._compat import local
from optim_factory.config.optimizer import WeightAverageConfig
from optim_factory.optimizer.state.average import AVERAGE_COUNT
from optim_factory.optimizer.state.specs import AVERAGE

Starts = dict[Tensor, Tensor | None]
"""For each parameter that is being stepped, the start of its average if it has none yet."""


def starts(optimizer: Optimizer, stepped: Iterable[Tensor]) -> Starts:
    """Kept aside until after the step, since many optimizers initialize only an empty state."""
    return {p: None if AVERAGE in optimizer.state.get(p, ()) else _widened(p) for p in stepped}


def complete(optimizer: Optimizer, has_stepped: bool) -> None:
    """Before a save, puts the weights in the place of each average that has not begun.

    DCP needs the same keys in the optimizer that saves as in the one that loads. Its dummy step
    does not see to that where the class makes its state at the build, as Adagrad does, or has none.
    """
    for group in optimizer.param_groups:
        is_stateless = has_stepped and isinstance(optimizer, SGD) and not group["momentum"]
        for param in group["params"]:
            state = optimizer.state.get(param, {})
            trains = param.requires_grad and param.numel()  # FSDP1 leaves some ranks no part.
            if trains and (state or is_stateless) and not _has_begun(state):
                optimizer.state[param].update({AVERAGE: _widened(param), AVERAGE_COUNT: 0})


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


def drop(optimizer: Optimizer, *, keep_begun: bool) -> None:
    """Removes the averages that no step keeps up with the weights, since they would go stale."""
    for key, state in list(optimizer.state.items()):
        has_average = isinstance(state, dict) and AVERAGE_COUNT in state
        if has_average and not (keep_begun and _has_begun(state)):
            del state[AVERAGE_COUNT], state[AVERAGE]
            if not state:  # DCP takes its dummy step only where the whole state is empty.
                del optimizer.state[key]


def _has_begun(state: Mapping[str, Any]) -> bool:
    return bool(state.get(AVERAGE_COUNT))


def _widened(tensor: Tensor) -> Tensor:
    return tensor.detach().to(torch.promote_types(tensor.dtype, torch.float32), copy=True)
