"""The record: a JSON string in each saved group, with all that torch's format has no place for.

DCP keeps nothing but `state` and `param_groups`, and raises on a key that a checkpoint lacks. So
the keys of both are frozen. A new field is written in `write` and read in `read`, with a default
for the checkpoints that lack it.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from optim_factory.checkpoint.contents import Record
from optim_factory.errors import CheckpointError
from optim_factory.optimizer.params.table import Group
from optim_factory.optimizer.progress import WHOLE_RUN
from optim_factory.optimizer.run import AnyRun

FORMAT = 4
"""The format that this release writes. It reads all earlier ones."""

Fields = dict[str, Any]


def write(run: AnyRun, groups: Sequence[Group]) -> Iterator[Fields]:
    """Each group's fields. All have the short ones, since DCP may leave out any group."""
    shared = {"format": FORMAT, "ramped": sorted(run.planner.ramped), **run.progress.saved()}
    if run.rules:
        shared["algorithm"] = run.rules.main.name
        shared["options"] = run.options.saved() | run.rules.added_keys()
    for index, group in enumerate(groups):
        fields, lr_group = dict(shared), run.planner.lr_group_of(group)
        if (stage := run.progress.stages.get(lr_group, WHOLE_RUN)) != WHOLE_RUN:
            fields["stages"] = {lr_group: stage}
        if run.start:
            fields["configured"] = run.start.settings_of(index, group)
        if run.start and index == 0:
            fields["config"] = run.start.recorded
        if run.options.skip_spikes and index == 0:
            fields["spikes"] = run.progress.spikes.saved()
        yield fields


def read(groups: Iterable[Fields]) -> Record:
    """The inverse of `write`."""
    groups, fields, stages = list(groups), Fields(), Fields()
    for each in groups:
        fields |= each
        stages |= each.get("stages", {})
    if fields.get("format", 1) > FORMAT:
        raise CheckpointError(
            f"The checkpoint has format {fields['format']}, and this release reads up to "
            f"format {FORMAT}. Upgrade optim-factory."
        )
    return Record(
        fields.get("algorithm"),
        fields.get("options", {}),
        fields,
        fields.get("ramped", ()),
        {name: (start, stop) for name, (start, stop) in stages.items()},
        fields.get("config"),
        groups,
    )
