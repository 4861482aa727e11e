"""Gives out the average of the weights, or swaps it into the model and the live weights back."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from optim_factory._compat import clear_parametrization_cache, in_summon_full_params, local
from optim_factory.distributed.wrapping import drop_gathered
from optim_factory.optimizer.params.groups import allows_average
from optim_factory.optimizer.state.parked import Parked
from optim_factory.optimizer.state.specs import AVERAGE

AVERAGE_COUNT = "ema_updates"
"""In the state of another package's optimizer, how many updates the average has had."""


class AveragedWeights:
    """An average begins at its parameter's first update, so that it sees loaded weights."""

    def __init__(self) -> None:
        self._depth = 0
        self.missing: list[Tensor] = []
        """The parameters that were resumed without an average."""

    def start_missing(self, state: Mapping[Tensor, Any]) -> None:
        """Starts those at the weights. Not at the load, since the weights may be loaded later."""
        for param in self.missing if not self._depth else ():
            if AVERAGE in (held := state.get(param, ())):
                start_average(held[AVERAGE], param)

    def before_step(self, state: Mapping[Tensor, Any]) -> None:
        if self._depth:
            raise RuntimeError(
                "step() inside ema_weights() would be undone. Leave that `with` block first."
            )
        if self.missing:
            self.start_missing(state)
            self.missing = []

    def by_param(self, optimizer: Optimizer) -> dict[Tensor, Tensor]:
        """The tensors that the updates move. One that has not begun gets the current weights."""
        states = self._states(optimizer)
        for param in states.keys() - begun(states):
            start_average(states[param][AVERAGE], param)
        return {param: state[AVERAGE] for param, state in states.items()}

    @contextmanager
    def swapped_in(self, optimizer: Optimizer, model: nn.Module | None) -> Iterator[None]:
        if model is not None and in_summon_full_params(model):
            raise RuntimeError(
                "ema_weights() swaps this rank's shards, which summon_full_params() has replaced "
                "by whole weights. Enter ema_weights() first, and summon_full_params() inside it."
            )
        states = self._states(optimizer)
        drop_gathered(states, model)  # A prefetch may have left a flat parameter whole.
        averages = {param: local(states[param][AVERAGE]) for param in begun(states)}
        with Parked([local(param).detach() for param in states]) as live:
            self._depth += 1
            try:
                _write(averages, averages.values(), model)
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

    def _states(self, optimizer: Optimizer) -> dict[Tensor, Mapping[str, Any]]:
        """The state of each parameter that has an average."""
        self.start_missing(state := optimizer.state)
        groups = optimizer.param_groups
        left_out = {p for group in groups if not allows_average(group) for p in group["params"]}
        return {
            key: held
            for key, held in state.items()
            if isinstance(key, Tensor) and AVERAGE in held and key not in left_out
        }


def start_average(average: Tensor, param: Tensor) -> None:
    """It writes through `data`, since a teacher's graph may hold the average."""
    local(average).data.copy_(local(param).data)


def begun(states: Mapping[Any, Mapping[str, Any]]) -> list[Any]:
    """The keys of the states whose average has had an update. It waits once for each device."""
    counts = {key: state.get(AVERAGE_COUNT, state.get("step")) for key, state in states.items()}
    by_device = defaultdict[torch.device, dict[Any, Tensor]](dict)
    for key, count in counts.items():
        if isinstance(count, Tensor):
            by_device[count.device][key] = local(count)
    for tensors in by_device.values():
        counts.update(zip(tensors, torch.stack([*tensors.values()]).tolist(), strict=True))
    return [key for key, count in counts.items() if count]


@torch.no_grad()
def _write(params: Collection[Tensor], values: Iterable[Tensor], model: nn.Module | None) -> None:
    """Also drops every copy that torch keeps of the old weights, so that the model uses the new."""
    drop_gathered(params, model)
    torch.clear_autocast_cache()
    clear_parametrization_cache()
    copies = iter(values)
    for param in params:  # `zip` would keep each value alive while the next one is read.
        local(param).copy_(next(copies))
