"""The average of the weights: putting it into the model, and keeping it where no kernel does."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from optim_factory._compat import local
from optim_factory.config.optimizer import WeightAverageConfig
from optim_factory.distributed.wrapping import reshard
from optim_factory.optimizer.state.tensors import AVERAGE

_COUNT = "ema_updates"


class AveragedWeights:
    def __init__(self) -> None:
        self._depth = 0
        self.late: list[Tensor] = []
        """The parameters that were resumed without an average."""

    @torch.no_grad()
    def start_late(self, state: Mapping[Tensor, Any]) -> None:
        """Not at the load, since the model's weights may be loaded after the optimizer."""
        for param in self.late:
            if held := state.get(param):
                local(held[AVERAGE]).copy_(local(param) * (held["step"] > 0))

    def before_step(self, state: Mapping[Tensor, Any]) -> None:
        if self._depth:
            raise RuntimeError("step() inside ema_weights() would be undone. Leave it first.")
        if self.late:
            self.start_late(state)
            self.late = []

    @contextmanager
    def swapped_in(self, optimizer: Optimizer, model: nn.Module | None) -> Iterator[None]:
        if model is not None:
            reshard(model)
        if not self._depth:
            self.start_late(optimizer.state)
        held = optimizer.state.items()
        states = {key: s for key, s in held if isinstance(key, Tensor) and AVERAGE in s}
        live = [local(param).detach().clone() for param in states]
        self._depth += 1
        try:
            _write(states, map(_average, states.values(), live))
            yield
        finally:
            self._depth -= 1
            if model is not None:
                reshard(model)
            _write(states, live)


def _average(state: Mapping[str, Any], weight: Tensor) -> Tensor:
    """The kernels start it at the first update."""
    average = local(state[AVERAGE])
    return average if _COUNT in state else torch.where(state["step"] > 0, average, weight)


@torch.no_grad()
def _write(params: Iterable[Tensor], values: Iterable[Tensor]) -> None:
    for param, value in zip(params, values, strict=True):
        local(param).copy_(value)


class HookedAverage:
    """The average for another package's optimizer, in that optimizer's own state.

    It goes in only after a parameter's first step: many take an empty state as their cue to start.
    """

    def __init__(self, config: WeightAverageConfig) -> None:
        self._config = config
        self._starts: dict[Tensor, Tensor | None] = {}
        self._loading: list[Tensor | None] = []

    def before_step(self, optimizer: Optimizer, stepped: Iterable[Tensor]) -> None:
        self._starts = {
            param: None if AVERAGE in optimizer.state.get(param, ()) else _widened(param)
            for param in stepped
        }

    @torch.no_grad()
    def after_step(self, optimizer: Optimizer, counts: bool) -> None:
        for param, start in self._starts.items():
            state = optimizer.state[param]
            if start is not None:
                state.update({AVERAGE: start, _COUNT: 0})
            if counts:
                average, k = local(state[AVERAGE]), state[_COUNT] + 1
                least = 9 / (10 + k) if self._config.warmup else 0.0
                average.lerp_(local(param).to(average), max(least, 1 - self._config.decay))
                state[_COUNT] = k
        self._starts = {}

    def before_load(self, packed: Mapping[str, Any]) -> None:
        keys = (key for group in packed["param_groups"] for key in group["params"])
        self._loading = [packed["state"].get(key, {}).get(AVERAGE) for key in keys]

    def after_load(self, optimizer: Optimizer) -> None:
        """torch has cast the averages to the weights' dtype, and in 16 bits they would not move."""
        params = (param for group in optimizer.param_groups for param in group["params"])
        saved = dict(zip(params, self._loading, strict=False))
        for param, state in optimizer.state.items():
            if isinstance(param, Tensor) and AVERAGE in state:
                source = state[AVERAGE] if saved.get(param) is None else saved[param]
                state[AVERAGE] = _widened(source).to(param.device)  # type: ignore[arg-type]
        self._loading = []


def drop_hooked_average(optimizer: Optimizer) -> None:
    """It would go stale."""
    for state in optimizer.state.values():
        if isinstance(state, dict) and _COUNT in state:
            del state[_COUNT], state[AVERAGE]


def _widened(tensor: Tensor) -> Tensor:
    return tensor.detach().to(torch.promote_types(tensor.dtype, torch.float32), copy=True)
