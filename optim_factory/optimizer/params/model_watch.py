"""Notices when the optimizer's parameters are no longer the model's."""

from __future__ import annotations

import weakref
from collections.abc import Collection, Sequence

from torch import Tensor, nn

from optim_factory._compat import own_parameters
from optim_factory.errors import listed, warn
from optim_factory.optimizer.params.param import ParamInfo
from optim_kernels.ops.lists import where_none

_FIX = "Build the optimizer after the model is final: wrapped, materialized and with its adapters."
_EVERY = 100  # Steps between walks of the model while the same parameters get gradients.
_IDLE_EVERY = 4  # Steps between looks at the parameters that the last walk found left out.


class ModelWatch:
    def __init__(self, model: nn.Module | None = None, names: Collection[str] = ()) -> None:
        self._model = model
        self._names = frozenset(names)
        self._pattern: object = None
        self._idle: list[tuple[weakref.ref[nn.Module], list[str]]] = []
        """Where the model keeps the left-out parameters. Nothing here may keep a weight alive."""
        self._steps = 0
        self._warned: set[str] = set()

    def check(self, infos: Sequence[ParamInfo], grads: Sequence[Tensor | None]) -> None:
        absent = where_none(grads)
        any_grad = len(absent) < len(grads)
        self._steps += 1
        is_usual = (len(grads), absent) == self._pattern and self._steps % _EVERY and any_grad
        if is_usual and (self._steps % _IDLE_EVERY or not self._has_unfrozen()):
            return
        if self._model is not None:
            self._compare(self._model, infos, any_grad)
        if not any_grad:
            self._warn(f"step() found no gradient at all. Call backward() first. {_FIX}")
        self._pattern = len(grads), absent

    def _has_unfrozen(self) -> bool:
        modules = ((alive(), keys) for alive, keys in self._idle)
        params = (
            own_parameters(m).get(key) for m, keys in modules if m is not None for key in keys
        )
        return any(param is not None and param.grad is not None for param in params)

    def _compare(self, model: nn.Module, infos: Sequence[ParamInfo], any_grad: bool) -> None:
        live = dict(model.named_parameters())
        ours, theirs = {id(m.param) for m in infos}, set(map(id, live.values()))
        idle = {id(p) for p in live.values() if id(p) not in ours and p.grad is None}
        self._idle = [
            (weakref.ref(module), keys)
            for module in (model.modules() if idle else ())
            if (keys := [key for key, p in own_parameters(module).items() if id(p) in idle])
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
            warn(message)
