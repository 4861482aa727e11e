"""A scheduler's `state_dict`, and the schedule that a resumed run goes on with.

torch.distributed.checkpoint raises on a key that a checkpoint lacks. So the state's three keys are
frozen, and all but the update index is in one JSON string, to which a later release may add.
"""

from __future__ import annotations

import contextlib
import dataclasses
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, SupportsFloat, TypeGuard

from optim_factory._compat import rates_in
from optim_factory.checkpoint.precedence import Difference, Precedence
from optim_factory.config import SchedulerConfig
from optim_factory.config.scheduler import SPELLINGS, DecayKeys
from optim_factory.config.sections import SCHEDULER_SECTION
from optim_factory.config.values import field_types
from optim_factory.errors import CheckpointError, ConfigError, changed_settings, listed, warn
from optim_factory.plan.records import BASE_GROUP
from optim_factory.schedules.run_schedule import GroupSchedule, RunSchedule

FORMAT = 3

Details = dict[str, Any]

_NEWER_KEYS: Details = {"ramps": None, "hold_on_skip": False, "decay_ratio": None}
"""The keys that format 1 may lack, each with the value that it had there."""
_WARMUP_KEYS = ("num_warmup_steps", "num_training_steps", "warmup_ratio", "warmup_rounding")


class Resumed(NamedTuple):
    """The schedule to go on with, and the other fields of the checkpoint's `details`."""

    schedule: RunSchedule
    differences: list[Difference]
    rates: list[tuple[float, float]]
    edited: dict[int, tuple[float, float]]
    followers: list[dict[str, bool]]
    is_due: bool
    is_idle: bool

    def require_length(self, length: float, groups: Sequence[str]) -> None:
        if self.schedule.ends_before(length, groups):
            raise CheckpointError(
                f"The checkpoint's schedule ends after {self.schedule.config.num_training_steps} "
                f"updates, and the run is to take {length}, the rest at a learning rate of 0. "
                "Nothing was loaded. To extend it, set `optimizer.resume_settings: config`."
            )

    def jumps(self, groups: Sequence[str], rates: Sequence[float]) -> list[str]:
        """A phrase for each lr group whose next learning rate is not the checkpoint's."""
        rows = list(zip(groups, self.rates, rates, strict=False))
        phrases = (
            f"from {before:.6g} to {after:.6g} in the group {name!r}"
            for name, (before, _), after in (rows if len(self.rates) == len(groups) else rows[:1])
            if not is_same(before, after)
        )
        return list(dict.fromkeys(phrases))


def is_same(rate: SupportsFloat, other: SupportsFloat) -> bool:
    return math.isclose(rate, other, rel_tol=1e-5)  # A tensor `lr` is rounded.


def pack(step: int, details: Details) -> dict[str, Any]:
    return {"format": FORMAT, "step": step, "details": json.dumps(details)}


def unpack(state: object, *, may_wait: bool) -> tuple[int, Details]:
    """The update index and the details. The state of one of torch's schedulers has no settings.

    Only a stage of `SequentialLR` may wait for its turn, at an index below 0.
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
        raise _damaged(listed(broken))
    return state["step"], details


def _rates_in_torchs(state: Mapping[str, Any]) -> list[tuple[float, float]]:
    try:
        return list(zip(map(float, rates_in(state)), state["base_lrs"], strict=True))
    except (KeyError, TypeError, ValueError):
        return []


@contextlib.contextmanager
def reporting_damage() -> Iterator[None]:
    """Surrounds the reading of a state's details, any of which may be missing or malformed."""
    try:
        yield
    except CheckpointError:
        raise
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise _damaged(f"{type(error).__name__}: {error}") from error


def _damaged(parts: str) -> CheckpointError:
    return CheckpointError(
        f"The scheduler's state has missing or damaged parts ({parts}), and nothing was loaded. "
        "Pass all that scheduler.state_dict() returned."
    )


def settings_of(config: SchedulerConfig) -> dict[str, Any]:
    """The settings as JSON gives them back. Any that JSON cannot hold follow the config."""
    settings = {}
    for key in field_types(type(config)):
        with contextlib.suppress(TypeError, ValueError):
            settings[key] = json.loads(json.dumps(getattr(config, key)))
    return settings


def is_count(value: object) -> TypeGuard[int]:
    return isinstance(value, int) and not isinstance(value, bool) and value >= 0


def details_of(schedule: RunSchedule) -> Details:
    groups = {name: group for name, group in schedule.groups.items() if not group.is_plain}
    return {
        "settings": settings_of(schedule.config),
        "learning_rate": schedule.learning_rate,
        "groups": {name: _group_details(group) for name, group in groups.items()},
        "warmups": {
            name: math.ceil(t.section.warmup_length()) for name, t in schedule.tracks.items()
        },
        "kept_warmups": list(schedule.kept_warmups),
    }


def read(live: RunSchedule, details: Details, step: int, precedence: Precedence) -> Resumed:
    """What a saved state means for a scheduler whose schedule is `live`. It changes nothing."""
    rates = [(float(lr), float(initial)) for lr, initial in details["rates"]]
    schedule, differences = live, []
    if details["settings"] is not None:
        schedule = _continued(live, details, step, precedence)
        differences = list(_differences(live, schedule, details, precedence))
    for name in schedule.tracks if step >= 0 else ():
        schedule.multiplier(step, name)  # A plug-in's curve may fail at this update.
    return Resumed(
        schedule,
        differences,
        rates,
        {int(i): (float(initial), float(lr)) for i, initial, lr in details.get("edited", ())},
        [dict(keys) for keys in details.get("followers", ())],
        bool(details.get("is_due")),
        bool(details.get("is_idle")),
    )


def _continued(
    live: RunSchedule, details: Details, step: int, precedence: Precedence
) -> RunSchedule:
    if precedence.mode == "config":
        schedule = RunSchedule(live.config, live.learning_rate, live.groups)
    else:
        try:
            schedule = _merged(live, details, precedence)
        except ConfigError as error:
            if not precedence.changed:
                raise
            raise CheckpointError(
                "The config's changes do not fit the checkpoint's other settings, and nothing was "
                f"loaded: {error}"
            ) from None
    kept = dict(_finished_warmups(schedule, details, step))
    return (
        RunSchedule(schedule.config, schedule.learning_rate, schedule.groups, kept)
        if kept
        else schedule
    )


def _group_details(group: GroupSchedule) -> dict[str, Any]:
    return group._asdict() | {"scheduler": group.scheduler and settings_of(group.scheduler)}


def _group_in(details: Details, name: str) -> dict[str, Any]:
    record: dict[str, Any] = details.get("groups", {}).get(name, _group_details(GroupSchedule()))
    return record


def _merged(live: RunSchedule, details: Details, precedence: Precedence) -> RunSchedule:
    """The checkpoint's schedule, with the keys for which the config holds."""
    saved, ours = details["settings"], settings_of(live.config)
    types = {saved["scheduler_type"], live.config.scheduler_type}
    # The saved type can stay, unless only one side is a plateau, which has a class of its own.
    may_keep_type = precedence.mode == "auto" and "scheduler_type" not in precedence.dropped
    if len(types) > 1 and precedence.takes("scheduler_type"):
        saved = {key: saved[key] for key in saved.keys() & field_types(DecayKeys)}
    elif len(types) > 1 and not (may_keep_type and "reduce_on_plateau" not in types):
        raise CheckpointError(
            f"The checkpoint's schedule is {saved['scheduler_type']}, not "
            f"{live.config.scheduler_type}, and nothing was loaded. To switch at this update, "
            "set `optimizer.resume_settings: config`."
        )
    taken = set(filter(precedence.takes, ours))
    taken.update(*(pair for pair in SPELLINGS if not taken.isdisjoint(pair)))
    section = _section(saved | {key: ours[key] for key in taken & ours.keys()}, live.config)
    groups = dict(live.groups)
    for name in () if precedence.takes("lr_groups") else groups:
        record = _group_in(details, name)
        start, stop, own = record["start_step"], record["stop_step"], record["scheduler"]
        own = own and _section(own, groups[name].scheduler)
        groups[name] = GroupSchedule(int(start), stop and int(stop), own, record["learning_rate"])
    rate = live.learning_rate if precedence.takes("learning_rate") else details["learning_rate"]
    return RunSchedule(section, float(rate), groups)


def _section(saved: Mapping[str, Any], live: SchedulerConfig | None) -> SchedulerConfig:
    """The saved section. What JSON cannot hold comes from the live one, if it is of that type."""
    if live and live.scheduler_type == saved["scheduler_type"]:
        saved = _NEWER_KEYS | dict(saved)
        edited = changed_settings(saved, settings_of(live))
        return dataclasses.replace(live, **{key: saved[key] for key in edited})
    known = field_types(SCHEDULER_SECTION.config_class(saved["scheduler_type"]))
    section: SchedulerConfig = SCHEDULER_SECTION.build({k: saved[k] for k in saved if k in known})
    return section


def _finished_warmups(
    schedule: RunSchedule, details: Details, step: int
) -> Iterator[tuple[str, int]]:
    """The saved length of each warm-up that is over, and that `schedule` would go back into.

    One that an earlier resume kept stays kept, since the decay is measured from its end.
    """
    if (lengths := details.get("warmups")) is None:
        saved = {key: value for key, value in details["settings"].items() if key in _WARMUP_KEYS}
        lengths = {BASE_GROUP: math.ceil(SchedulerConfig(**saved).warmup_length())}
    for name, (start, section, _) in schedule.tracks.items():
        # A group that had no curve of its own was on that of `base`.
        was_on = name if name in lengths else BASE_GROUP
        length, elapsed = int(lengths[was_on]), step - start
        if start != _group_in(details, name)["start_step"] or elapsed < max(length, 1):
            continue
        if name in details.get("kept_warmups", ()) or elapsed < section.warmup_length():
            yield name, length


def _differences(
    live: RunSchedule, chosen: RunSchedule, details: Details, precedence: Precedence
) -> Iterator[Difference]:
    ours = details_of(live)
    unused = _section_edits(details_of(chosen), ours, "settings")
    for key, how in _section_edits(details, ours, "settings").items():
        yield Difference(key, f"{key}: {how}", key not in unused)
    for name in dict.fromkeys([*details.get("groups", ()), *ours["groups"]]):
        saved, now = _group_in(details, name), _group_in(ours, name)
        edits = changed_settings(_outline(saved), _outline(now))
        if saved["scheduler"] and now["scheduler"] and "scheduler" not in edits:
            edits |= _section_edits(saved, now, "scheduler")
        for key, how in edits.items():
            text = f"{key} of the group {name!r}: {how}"
            yield Difference("lr_groups", text, precedence.takes("lr_groups"))
    for name in chosen.kept_warmups.keys() - details.get("kept_warmups", ()):
        whose = "" if name == BASE_GROUP else f" of the group {name!r}"
        length = chosen.kept_warmups[name]
        text = f"The warm-up{whose} is over, and keeps its length of {length} updates."
        yield Difference("num_warmup_steps", text, True)


def _outline(record: Mapping[str, Any]) -> dict[str, Any]:
    kind = record["scheduler"]["scheduler_type"] if record["scheduler"] else "the run's"
    return {key: record[key] for key in ("start_step", "stop_step")} | {"scheduler": kind}


def _section_edits(saved: Details, live: Details, key: str) -> dict[str, str]:
    """Ignores a key that only one side has, which is from a later release or another type."""
    theirs, ours = _NEWER_KEYS | saved[key], live[key]
    # The learning rate shapes the curve only through these two keys.
    if any(side.get(name) for side in (theirs, ours) for name in ("min_lr", "lr_start")):
        theirs = {**theirs, "learning_rate": saved["learning_rate"]}
        ours = {**ours, "learning_rate": live["learning_rate"]}
    return changed_settings(theirs, ours)
