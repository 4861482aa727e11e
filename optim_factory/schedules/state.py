"""A scheduler's saved state: the update index, and one JSON string for all else.

torch.distributed.checkpoint raises on a key that a checkpoint lacks. So the three keys are frozen,
and whatever a later release adds goes into the string.
"""

from __future__ import annotations

import contextlib
import json
from collections.abc import Mapping
from typing import Any, TypeGuard

from torch.optim.lr_scheduler import LRScheduler

from optim_factory.config import SchedulerConfig
from optim_factory.config.values import field_types
from optim_factory.errors import CheckpointError, listed, warn

FORMAT = 3

Details = dict[str, Any]


def pack(step: int, details: Details) -> dict[str, Any]:
    return {"format": FORMAT, "step": step, "details": json.dumps(details)}


def unpack(state: object, *, may_wait: bool) -> tuple[int, Details]:
    """The update index and the details. The state of one of torch's schedulers has no settings.

    Only a stage of `SequentialLR` may wait, at an index below 0.
    """
    if not isinstance(state, Mapping):
        raise CheckpointError(f"Expected a scheduler's state_dict, not {type(state).__name__}.")
    if "format" not in state and "base_lrs" in state and is_count(state.get("last_epoch")):
        warn("This state is from one of torch's schedulers. Only its update count is taken.")
        return state["last_epoch"], {"settings": None, "rates": _rates_in_torchs(state)}
    if is_count(state.get("format")) and state["format"] > FORMAT:
        raise CheckpointError(
            f"The scheduler's state has format {state['format']}, and this release reads up to "
            f"format {FORMAT}. Upgrade optim-factory."
        )
    try:
        details = json.loads(state["details"])
    except (KeyError, TypeError, ValueError):
        details = None
    parts = {
        "format": is_count(state.get("format")),
        "step": is_count(state.get("step")) or (may_wait and type(state.get("step")) is int),
        "details": isinstance(details, dict),
    }
    if broken := [name for name, is_sound in parts.items() if not is_sound]:
        raise damaged(listed(broken))
    return state["step"], details


def _rates_in_torchs(state: Mapping[str, Any]) -> list[tuple[float, float]]:
    """Such a state is the scheduler's attributes, so its own method can read the rates."""
    scheduler = object.__new__(LRScheduler)
    vars(scheduler).update(state)
    try:
        return list(zip(map(float, scheduler.get_last_lr()), state["base_lrs"], strict=True))
    except (AttributeError, TypeError, ValueError):
        return []


def damaged(parts: str) -> CheckpointError:
    return CheckpointError(
        f"The scheduler's state has missing or damaged parts ({parts}), and nothing was loaded. "
        "Pass all that scheduler.state_dict() returned."
    )


def settings_of(config: SchedulerConfig) -> dict[str, Any]:
    """The settings as JSON gives them back. One that JSON cannot hold always follows the config."""
    settings = {}
    for key in field_types(type(config)):
        with contextlib.suppress(TypeError, ValueError):
            settings[key] = json.loads(json.dumps(getattr(config, key)))
    return settings


def is_count(value: object) -> TypeGuard[int]:
    return isinstance(value, int) and not isinstance(value, bool) and value >= 0
