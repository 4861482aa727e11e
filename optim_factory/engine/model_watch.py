"""Notices when the optimizer's parameters are no longer the model's."""

from __future__ import annotations

import warnings
from collections.abc import Collection, Mapping, Sequence

from torch import Tensor, nn

from optim_factory._compat import own_parameters
from optim_factory.engine.param import ParamInfo
from optim_factory.errors import listed

_FIX = "Build the optimizer after the model is final: wrapped, materialized and with its adapters."
_EVERY = 100  # Steps between walks of the model while the same parameters get gradients.
_IDLE_EVERY = 4  # Steps between looks at the parameters that the last walk found left out.


class ModelWatch:
    def __init__(self, model: nn.Module | None = None, names: Collection[str] = ()) -> None:
        self.model = model
        self._names = frozenset(names)
        self._pattern: list[bool] = []
        self._idle: list[tuple[Mapping[str, Tensor | None], str]] = []
        """Where the model keeps each of those. The tensors themselves may be replaced."""
        self._steps = 0
        self._warned: set[str] = set()

    def __reduce__(self) -> tuple[type[ModelWatch], tuple[()]]:
        return ModelWatch, ()  # A copy's parameters are not this model's.

    def check(self, infos: Sequence[ParamInfo], grads: Sequence[Tensor | None]) -> None:
        pattern = [grad is not None for grad in grads]
        self._steps += 1
        is_usual = pattern == self._pattern and self._steps % _EVERY and any(pattern)
        if is_usual and (self._steps % _IDLE_EVERY or not self._has_thawed()):
            return
        if self.model is not None:
            self._compare(self.model, infos, any(pattern))
        if not any(pattern):
            self._warn(f"step() found no gradient at all. Call backward() first. {_FIX}")
        self._pattern = pattern

    def _has_thawed(self) -> bool:
        return any(getattr(own.get(key), "grad", None) is not None for own, key in self._idle)

    def _compare(self, model: nn.Module, infos: Sequence[ParamInfo], any_grad: bool) -> None:
        live = dict(model.named_parameters())
        ours, theirs = {id(m.param) for m in infos}, set(map(id, live.values()))
        self._idle = [
            (own, key)
            for own in map(own_parameters, model.modules())
            for key, param in own.items()
            if param is not None and id(param) not in ours and param.grad is None
        ]
        missed = [name for name, p in live.items() if id(p) not in ours and p.grad is not None]
        if not missed:
            return
        problem = f"The model has gradients for {listed(missed)}, which this optimizer lacks"
        gone = [m.name for m in infos if m.name in self._names and id(m.param) not in theirs]
        if gone or not any_grad:
            raise RuntimeError(f"{problem}: its parameters are no longer the model's. {_FIX}")
        self._warn(f"{problem}. To train them too, pass them to add_param_group.")

    def _warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(message, stacklevel=2)
