"""The settings that a run goes on with after a load: the checkpoint's, or the config's.

Every kind of optimizer resumes its settings here, whatever way it loads its state.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from optim_factory.checkpoint.contents import Record, SavedGroup
from optim_factory.checkpoint.precedence import Difference
from optim_factory.errors import CheckpointError, changed_settings
from optim_factory.optimizer.options import Options
from optim_factory.optimizer.params.edits import cycled_keys
from optim_factory.optimizer.params.groups import (
    comparable_settings,
    without_ignored,
    write_settings,
)
from optim_factory.optimizer.params.table import Group
from optim_factory.optimizer.params.torch_keys import SWITCHES
from optim_factory.optimizer.run import AnyRun
from optim_factory.optimizer.run_start import as_json


class ResumedGroup(NamedTuple):
    settings: Group
    configured: Group
    """Its settings as of this start of the run."""


class ResumedSettings:
    """Call `add_group` for each live group, then `report`. Only `apply` changes anything."""

    def __init__(self, run: AnyRun, record: Record) -> None:
        self._run, self.precedence = run, record.precedence(run)
        # Formats 1 to 3 record `betas` for a ramp on `betas.0`.
        self._ramped = run.planner.ramped | (set(record.ramped) - run.planner.ramped_keys)
        self._ramped |= {name for name in record.ramped if "." in name}
        self._differences: list[Difference] = []
        self.options = self._resume_options(record)
        self.groups: list[ResumedGroup] = []

    def add_group(self, name: str | None, ours: Group, saved: Iterable[SavedGroup]) -> None:
        """`ours` are a live group's settings, and `saved` the groups its parameters were in."""
        label = f"group {len(self.groups)}" + (f" ({name})" if name else "")
        resumed = [self._resume_group(label, ours, each) for each in saved]
        first, *others = resumed or [ResumedGroup(ours, comparable_settings(ours))]
        wanted = comparable_settings(first.settings)
        if any(comparable_settings(other.settings) != wanted for other in others):
            raise CheckpointError(
                f"The parameters of {label} had different settings in the checkpoint, "
                "and nothing was loaded. Restore the old groups, or set `resume_settings: config`."
            )
        self.groups.append(first)

    def report(self, others: Iterable[Difference] = ()) -> None:
        """Logs the differences, and raises where an override would be lost."""
        self.precedence.report([*self._differences, *others])

    def apply(self, groups: Sequence[Group]) -> None:
        write_settings(groups, [each.settings for each in self.groups])
        self.record(groups)

    def record(self, groups: Sequence[Group]) -> None:
        """`apply`, for groups that have their settings already."""
        run = self._run
        run.options = self.options
        run.must_rebase |= any(d.setting == "lr" and d.is_taken for d in self._differences)
        self.precedence.record_start()
        if run.start:
            for index, (group, each) in enumerate(zip(groups, self.groups, strict=True)):
                run.start.set_group(index, group, each.configured)

    def _resume_options(self, record: Record) -> Options:
        ours, theirs, precedence = self._run.options, record.options, self.precedence
        kept = {key for key in ours.saved() if key in theirs and not precedence.takes(key)}
        if ours.step_in_backward:  # It has no global norm, whatever the checkpoint's run had.
            kept -= {"clip_scope", "skip_spikes"}
        is_left_out = ours.precision == "auto" and not precedence.states("precision")
        if not theirs.get("precision"):
            kept -= {"precision"}
        elif is_left_out:  # Even under `config`, since it decides what the state consists of.
            kept |= {"precision"}
        options = dataclasses.replace(ours, **{key: theirs[key] for key in kept})
        shown = ours.effective().keys() & options.effective().keys()
        if is_left_out or not theirs.get("precision"):
            shown -= {"precision", "seed"}
        changes = changed_settings(theirs, {key: ours.saved()[key] for key in sorted(shown)})
        self._differences += (Difference(k, f"{k}: {x}", k not in kept) for k, x in changes.items())
        return options

    def _resume_group(self, label: str, ours: Group, group: SavedGroup) -> ResumedGroup:
        theirs = _with_switches(without_ignored(group.settings, ours), ours)
        now, saved = comparable_settings(_with_switches(ours, theirs)), comparable_settings(theirs)
        configured = as_json(saved) | (group.configured or {})
        taken = self.precedence.taken(now, configured)
        settings = ours | {key: value for key, value in theirs.items() if key not in taken}
        settings.pop("initial_lr", None)
        base = now["lr"] if "lr" in taken else saved["lr"]
        if "lr" in taken:  # At the point that the schedule had reached.
            scheduled = theirs.get("initial_lr")
            settings["lr"] = theirs["lr"] * (base / scheduled) if scheduled else ours["lr"]
        if "initial_lr" in ours.keys() | theirs.keys():
            settings["initial_lr"] = base
        moving = self._ramped | set(cycled_keys(theirs))
        self._differences += (
            Difference(key, f"{key} of {label}: {how}", key in taken)
            for key, how in changed_settings(saved, now).items()
            if not _is_scheduled(key, saved[key], now[key], moving)
            and (key in taken or (key, now[key]) != ("ns_backend", "auto"))  # It follows the run.
        )
        return ResumedGroup(settings, configured | {key: now[key] for key in taken & now.keys()})


def _is_scheduled(key: str, saved: object, now: object, moving: set[str]) -> bool:
    """Whether a setting differs only where a schedule moves it, such as in `betas.0`."""
    if key in moving or not (isinstance(saved, tuple) and isinstance(now, tuple)):
        return key in moving
    pairs = enumerate(zip(saved, now, strict=False))
    return len(saved) == len(now) and all(a == b or f"{key}.{i}" in moving for i, (a, b) in pairs)


def _with_switches(theirs: Group, ours: Group) -> Group:
    """A group that lacks one of these keys had it off, or inherited it."""
    absent = {**dict.fromkeys(SWITCHES, False), "state_dtype": None, "weight_average": None}
    return {key: value for key, value in absent.items() if key in ours} | theirs
