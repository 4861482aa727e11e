"""How an optimizer calls its scheduler: weakly, so that one which was dropped sets no rates."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable

from torch.optim import Optimizer

from optim_factory.optimizer.torch_schedulers import innermost


def add_hook(
    optimizer: Optimizer, register: Callable[..., object], method: Callable[[], None]
) -> None:
    reference = weakref.WeakMethod(method)

    def hook(*_: object) -> None:
        if (alive := reference()) is not None:
            alive()

    # An optimizer that skips Optimizer.__init__ has no hooks.
    with contextlib.suppress(AttributeError):
        register(innermost(optimizer), hook)


class WeakClock:
    """What a `Timeline` follows."""

    def __init__(self, method: Callable[[], int | None]) -> None:
        self._method = weakref.WeakMethod(method)

    def current_update(self) -> int | None:
        alive = self._method()
        return alive() if alive else None
