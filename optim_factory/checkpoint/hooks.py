"""torch's load hooks, for a `load_state_dict` that does not call torch's."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from torch.optim import Optimizer

from optim_factory._compat import load_hooks


@contextlib.contextmanager
def loading(optimizer: Optimizer, state_dict: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Gives the checkpoint as the pre-hooks leave it. The post-hooks run if the load succeeds."""
    pre_hooks, post_hooks = load_hooks(optimizer)
    if pre_hooks:
        state_dict = dict(state_dict)  # They may edit it in place.
    for hook in pre_hooks:
        state_dict = hook(optimizer, state_dict) or state_dict
    yield state_dict
    for hook in post_hooks:
        hook(optimizer)
