"""The average of the weights for another package's optimizer, kept in that optimizer's state."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, Optimizer

from optim_factory._compat import local
from optim_factory.errors import ConfigError
from optim_factory.optimizer.params.groups import allows_average
from optim_factory.optimizer.params.table import Group
from optim_factory.optimizer.run import AnyRun
from optim_factory.optimizer.state.average import AVERAGE_COUNT, AveragedWeights, start_average
from optim_factory.optimizer.state.specs import AVERAGE


class ForeignAverage(AveragedWeights):
    def __init__(self, run: AnyRun) -> None:
        super().__init__()
        self._run = run
        self._aside: dict[Tensor, Tensor] = {}
        """The averages that have not begun. Many optimizers initialize only an empty state."""
        self._stepped: list[tuple[Tensor, float | None]] = []
        """The parameters of this update, each with the decay that a ramp gives it."""
        self._check_fsdp1(dict(plan.settings) for plan in run.planner.plans.values())

    def before_update(self, optimizer: Optimizer) -> None:
        """Call it once the gradients of the parameters that shall not move are hidden."""
        self._check_fsdp1(optimizer.param_groups)
        self._stepped = []
        if self._run.options.weight_average:
            self._drop_stale(optimizer)
        for group in self._groups(optimizer):
            ramped = self._run.ramped_decay(group)
            self._stepped += ((p, ramped) for p in group["params"] if p.grad is not None)
        for param, _ in self._stepped:
            self._average_of(optimizer, param)

    @torch.no_grad()
    def after_update(self, optimizer: Optimizer, is_dummy: bool = False) -> None:
        """DCP's dummy step only puts the averages into the state, as targets to load into."""
        config, stepped, self._stepped = self._run.options.weight_average, self._stepped, []
        for param, ramped in stepped:
            state = optimizer.state[param]
            if AVERAGE not in state:
                state.update({AVERAGE: self._aside.pop(param), AVERAGE_COUNT: 0})
            if config and not is_dummy:
                average, k = local(state[AVERAGE]), state[AVERAGE_COUNT] + 1
                least = 9 / (10 + k) if config.warmup else 0.0
                decay = config.decay if ramped is None else ramped
                average.lerp_(local(param).to(average), max(least, 1 - decay))
                state[AVERAGE_COUNT] = k

    def by_param(self, optimizer: Optimizer) -> dict[Tensor, Tensor]:
        params = (param for group in self._groups(optimizer) for param in group["params"])
        return {
            param: self._average_of(optimizer, param)
            for param in params
            if param.requires_grad or _has_begun(optimizer.state.get(param, {}))
        }

    def before_save(self, optimizer: Optimizer) -> None:
        """Puts the weights in the place of each average that has not begun.

        DCP needs the same keys in the optimizer that saves as in the one that loads. Its dummy step
        does not see to that where the class makes its state at the build, as Adagrad does, or has
        none.
        """
        has_stepped_sgd = self._run.progress.update > 0 and isinstance(optimizer, SGD)
        for group in self._groups(optimizer):
            is_stateless = has_stepped_sgd and not group["momentum"]
            for param in group["params"]:
                state = optimizer.state.get(param, {})
                trains = param.requires_grad and param.numel()  # FSDP1 leaves some ranks no part.
                if trains and (state or is_stateless) and not _has_begun(state):
                    optimizer.state[param].update({AVERAGE: _widened(param), AVERAGE_COUNT: 0})

    def after_load(self, optimizer: Optimizer, loaded: Mapping[str, Any] | None) -> None:
        """torch's load casts the averages to the weights' dtype, where they might not move.

        `loaded` is the checkpoint, if it has torch's format.
        """
        self._aside = {}
        self._drop_stale(optimizer)
        if loaded is None:
            return
        keys = (key for group in loaded["param_groups"] for key in group["params"])
        params = (param for group in optimizer.param_groups for param in group["params"])
        for key, param in zip(keys, params, strict=False):
            if AVERAGE in (state := optimizer.state.get(param, {})):
                saved = loaded["state"].get(key, state).get(AVERAGE, state[AVERAGE])
                state[AVERAGE] = _widened(saved).to(param.device)

    def _check_fsdp1(self, groups: Iterable[Group]) -> None:
        run = self._run
        if (
            run.wrapping.fsdp1
            and run.options.weight_average
            and not all(map(allows_average, groups))
        ):
            raise ConfigError(
                "FSDP1 can save another package's optimizer only if all parameters have the same "
                "state, and a group has `weight_average: false`",
                fix="Remove that key, or use a rule such as adamw, or FSDP2 (fully_shard).",
                key="optimizer.lr_groups",
            )

    def _groups(self, optimizer: Optimizer) -> Iterator[Group]:
        """The groups that keep an average."""
        groups = optimizer.param_groups if self._run.options.weight_average else ()
        return filter(allows_average, groups)

    @torch.inference_mode(False)
    def _average_of(self, optimizer: Optimizer, param: Tensor) -> Tensor:
        """One that has not begun gets the current weights."""
        if _has_begun(state := optimizer.state.get(param, {})):
            average: Tensor = state[AVERAGE]
            return average
        aside = self._aside.get(param)
        if aside is not None and (aside.device, aside.shape) == (param.device, param.shape):
            start_average(aside, param)
            return aside
        self._aside[param] = _widened(param)
        return self._aside[param]

    def _drop_stale(self, optimizer: Optimizer) -> None:
        """Removes from the state the averages that no update keeps up with the weights."""
        kept = {id(param) for group in self._groups(optimizer) for param in group["params"]}
        for key, state in list(optimizer.state.items()):
            has_average = isinstance(state, dict) and AVERAGE_COUNT in state
            if has_average and not (id(key) in kept and _has_begun(state)):
                del state[AVERAGE_COUNT], state[AVERAGE]
                if not state:  # DCP takes its dummy step only where the whole state is empty.
                    del optimizer.state[key]


def _has_begun(state: Mapping[str, Any]) -> bool:
    return bool(state.get(AVERAGE_COUNT))


def _widened(tensor: Tensor) -> Tensor:
    return tensor.detach().to(torch.promote_types(tensor.dtype, torch.float32), copy=True)
