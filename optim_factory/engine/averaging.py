"""Puts the average of the weights into the model for a while."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from optim_factory._compat import local
from optim_factory.distributed.wrapping import reshard
from optim_factory.engine.state import AVERAGE


class AveragedWeights:
    def __init__(self) -> None:
        self._depth = 0

    @contextmanager
    def swapped_in(self, optimizer: Optimizer, model: nn.Module | None) -> Iterator[None]:
        states = {param: state for param, state in optimizer.state.items() if AVERAGE in state}
        live = [local(param).detach().clone() for param in states]
        averages = (
            torch.where(state["step"] > 0, local(state[AVERAGE]), weight)
            for state, weight in zip(states.values(), live, strict=True)
        )
        self._depth += 1
        try:
            _write(states, averages, model)
            yield
        finally:
            self._depth -= 1
            _write(states, live, model)

    def refuse_step(self) -> None:
        if self._depth:
            raise RuntimeError("step() inside ema_weights() would be undone. Leave it first.")


@torch.no_grad()
def _write(params: Iterable[Tensor], values: Iterable[Tensor], model: nn.Module | None) -> None:
    if model is not None:
        reshard(model)
    for param, value in zip(params, values, strict=True):
        local(param).copy_(value)
