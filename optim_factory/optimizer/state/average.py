"""Swaps the average of the weights into the model, and the live weights back."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from optim_factory._compat import clear_parametrization_cache, in_summon_full_params, local
from optim_factory.distributed.wrapping import drop_gathered
from optim_factory.optimizer.state.specs import AVERAGE

AVERAGE_COUNT = "ema_updates"
"""In the state of another package's optimizer, how many updates the average has had."""


class AveragedWeights:
    def __init__(self) -> None:
        self._depth = 0
        self.missing: list[Tensor] = []
        """The parameters that were resumed without an average."""

    @torch.no_grad()
    def start_missing(self, state: Mapping[Tensor, Any]) -> None:
        """Starts those at the weights. Not at the load, since the weights may be loaded later."""
        for param in self.missing:
            if held := state.get(param):
                local(held[AVERAGE]).copy_(local(param) * (held["step"] > 0))

    def before_step(self, state: Mapping[Tensor, Any]) -> None:
        if self._depth:
            raise RuntimeError("step() inside ema_weights() would be undone. Leave it first.")
        if self.missing:
            self.start_missing(state)
            self.missing = []

    @contextmanager
    def swapped_in(self, optimizer: Optimizer, model: nn.Module | None) -> Iterator[None]:
        if model is not None and in_summon_full_params(model):
            raise RuntimeError(
                "ema_weights() swaps this rank's shards, which summon_full_params() has replaced "
                "by whole weights. Enter ema_weights() first, and summon_full_params() inside it."
            )
        if not self._depth:
            self.start_missing(optimizer.state)
        held = optimizer.state.items()
        states = {key: s for key, s in held if isinstance(key, Tensor) and AVERAGE in s}
        drop_gathered(states, model)  # A prefetch may have left a flat parameter whole.
        live = [local(param).detach().clone() for param in states]
        self._depth += 1
        try:
            _write(states, map(_average, states.values(), live), model)
            yield
        finally:
            interrupt = None
            while True:  # Ctrl-C waits for the live weights, which exist only in `live`.
                try:
                    _write(states, live, model)
                    break
                except (KeyboardInterrupt, SystemExit) as error:
                    interrupt = error
            self._depth -= 1
            if interrupt:
                raise interrupt


def _average(state: Mapping[str, Any], weight: Tensor) -> Tensor:
    """The kernels start the average at a parameter's first update."""
    average = local(state[AVERAGE])
    return average if AVERAGE_COUNT in state else torch.where(state["step"] > 0, average, weight)


@torch.no_grad()
def _write(params: Collection[Tensor], values: Iterable[Tensor], model: nn.Module | None) -> None:
    """Also drops every copy that torch keeps of the old weights, so that the model uses the new."""
    drop_gathered(params, model)
    torch.clear_autocast_cache()
    clear_parametrization_cache()
    for param, value in zip(params, values, strict=True):
        local(param).copy_(value)
