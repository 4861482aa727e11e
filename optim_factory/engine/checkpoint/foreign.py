"""What is added to the checkpoint of an optimizer that is not ours: how far the run has come.

DCP keeps only group keys, and refuses a checkpoint that lacks one. So that goes in the groups,
except where a builder's optimizer may have older checkpoints without the key. Its count of skips is
an attribute of `state`: `torch.save` keeps that, and DCP passes over it.
"""

from __future__ import annotations

import dataclasses
import json
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import Any

from optim_factory.engine.checkpoint.format import RECORD, Progress
from optim_factory.engine.table import Group


def add_record(groups: Sequence[Group]) -> None:
    for group in groups:
        group[RECORD] = "{}"


def write_progress(groups: Sequence[Group], progress: Progress) -> None:
    text = json.dumps(progress)
    for group in groups:
        if RECORD in group:
            group[RECORD] = text


def progress_in(groups: Sequence[Group]) -> Progress:
    return json.loads(groups[0].get(RECORD, "{}")) if groups else {}


def progress_beside(packed: Mapping[str, Any]) -> Progress:
    return {"skipped_steps": getattr(packed.get("state"), "skipped_steps", 0)}


def finish(packed: dict[str, Any], progress: Progress) -> dict[str, Any]:
    """Adds the progress, and turns the plan's matrix views into data that `weights_only` loads."""
    write_progress(packed.get("param_groups", ()), progress)
    for group in packed.get("param_groups", ()):
        if all(map(dataclasses.is_dataclass, views := group.get("matrices", [None]))):
            group["matrices"] = list(map(dataclasses.astuple, views))
    if progress["skipped_steps"] and "state" in packed:
        packed["state"] = OrderedDict(packed["state"])
        packed["state"].skipped_steps = progress["skipped_steps"]
    return packed


def restore(loaded: Sequence[Group], live: Sequence[Group]) -> None:
    """torch replaces the groups by the saved ones, which may lack what we keep in them."""
    for new, old in zip(loaded, live, strict=False):
        if "matrices" in old:
            new["matrices"] = old["matrices"]
        if RECORD in old:
            new.setdefault(RECORD, "{}")
