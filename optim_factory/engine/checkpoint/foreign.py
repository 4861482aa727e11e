"""What is added to the checkpoint of an optimizer that is not ours: the count of skips.

DCP keeps only group keys, and refuses a checkpoint that lacks one. So an optimizer that is built
from its class has the count in its groups, while one from a builder, whose older checkpoints lack
that key, has it as an attribute of `state`: `torch.save` keeps that, and DCP passes over it.
"""

from __future__ import annotations

import dataclasses
import json
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import Any

from optim_factory.engine.checkpoint.format import RECORD
from optim_factory.engine.table import Group


def record(skipped: int) -> Group:
    return {RECORD: json.dumps({"skipped_steps": skipped})}


def count_skips(groups: Sequence[Group], skipped: int) -> None:
    for group in groups:
        if RECORD in group:
            group.update(record(skipped))


def skips_in(groups: Sequence[Group], default: int) -> int:
    has_record = bool(groups) and RECORD in groups[0]
    return json.loads(groups[0][RECORD]).get("skipped_steps", default) if has_record else default


def skips_beside(packed: Mapping[str, Any]) -> int:
    return getattr(packed.get("state"), "skipped_steps", 0)


def finish(packed: dict[str, Any], skipped: int) -> dict[str, Any]:
    """Adds the count, and turns the plan's matrix views into data that `weights_only` loads."""
    for group in packed.get("param_groups", ()):
        if all(map(dataclasses.is_dataclass, views := group.get("matrices", [None]))):
            group["matrices"] = list(map(dataclasses.astuple, views))
    if skipped and "state" in packed:
        packed["state"] = OrderedDict(packed["state"])
        packed["state"].skipped_steps = skipped
    return packed


def restore(loaded: Sequence[Group], live: Sequence[Group], skipped: int) -> None:
    """torch replaces the groups by the saved ones, which may lack what we keep in them."""
    for new, old in zip(loaded, live, strict=False):
        if "matrices" in old:
            new["matrices"] = old["matrices"]
        if RECORD in old:
            new.update(record(skipped))
