"""Whose value of each setting holds after a load: the checkpoint's or the config's."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

from optim_factory.errors import CheckpointError, as_lines, listed, logger, warn
from optim_factory.optimizer.run_start import RunStart, Values, as_json

_GROUPING = {"lr_groups", "width", "action_lr_keywords", "train_action_expert_only"}
_SOURCES = {
    "lr": _GROUPING
    | {"learning_rate", "muon_lr", "adamw_lr", "action_expert_learning_rate"}
    | {"lr_scaling_plan", "layer_decay", "stack_order"},
    "weight_decay": _GROUPING
    | {"weight_decay", "muon_weight_decay", "adamw_weight_decay", "args"}
    | {"no_decay_params", "no_decay_modules", "no_decay_1d", "no_decay_norms_and_biases"},
    "max_grad_norm": {"max_grad_norm", "enable_grad_clip"},
}
"""The settings that are worked out from several keys of the config."""


class Difference(NamedTuple):
    """A setting that the checkpoint and this process have different values for."""

    setting: str
    text: str
    is_taken: bool
    """Whether the value of this process holds."""


class Precedence:
    """Whose value of each setting holds in one load.

    Attributes:
        changed: The stated keys that had another value at the run's last start.
        dropped: The keys that are now left out, and had another value then.
    """

    def __init__(self, mode: str, start: RunStart | None, record: Mapping[str, Any] | None) -> None:
        self.mode, self._start, self._record = mode, start, record if start else None
        self.changed: set[str] = set()
        self.dropped: set[str] = set()
        if start and record is not None:
            differing = {
                key for key, value in start.values.items() if record.get(key, ...) != value
            }
            self.changed = differing & start.stated
            self.dropped = (differing - start.stated) & record.keys()

    def takes(self, setting: str) -> bool:
        """Whether the config's value of a setting holds."""
        if self.mode != "auto":
            return self.mode == "config"
        sources = _SOURCES.get(setting, {setting})
        changed, unclear = sorted(self.changed & sources), sorted(self.dropped & sources)
        if changed and unclear and self._record:
            raise CheckpointError(
                f"The config changes {listed(changed)} and leaves out {unclear[0]}, which was "
                f"{self._record[unclear[0]]}. Both decide {setting}, so nothing was loaded. "
                f"State {unclear[0]}, or set `resume_settings: config`."
            )
        return bool(changed)

    def states(self, key: str) -> bool:
        return self._start is not None and key in self._start.stated

    def taken(self, ours: Values, configured: Values) -> set[str]:
        """The settings of a group that take the config's value. The run began with `configured`."""
        if self.mode != "auto":
            return {*ours, *configured} if self.mode == "config" else set()
        moved = {key for key, value in as_json(ours).items() if configured.get(key) != value}
        indirect = (key for key in moved - self.dropped if self._comes_from(key, self.changed))
        return {*filter(self.takes, moved), *indirect}

    def _comes_from(self, setting: str, keys: Collection[str]) -> bool:
        """Whether one of these keys of the config may decide a setting."""
        if setting in _SOURCES:
            return not _SOURCES[setting].isdisjoint(keys)
        names = {setting, f"adamw_{setting}"}
        is_renamed = self._start and names.isdisjoint(self._start.values)  # A builder may do that.
        return bool(keys) and bool(is_renamed or {*names, "lr_groups", "args"} & {*keys})

    def report(self, differences: Iterable[Difference], subject: str = "Settings differ") -> None:
        """Logs what takes effect, and refuses or warns where a stated key may not."""
        differences = list(dict.fromkeys(differences))
        kept = [each for each in differences if not each.is_taken]
        start, heading = self._start, f"{subject} from the checkpoint's:"

        def kept_from(keys: Collection[str]) -> str:
            return as_lines([each.text for each in kept if self._comes_from(each.setting, keys)])

        if start and self.mode == "checkpoint":
            is_known = self._record is not None
            overrides = start.overridden & self.changed if is_known else start.overridden
            if lines := kept_from(overrides):
                raise CheckpointError(
                    "`resume_settings: checkpoint` would discard an override, and nothing was "
                    f"loaded:{lines}\nRemove the override, or set `resume_settings: "
                    f"{'auto' if is_known else 'config'}`."
                )
        if lines := as_lines([each.text for each in differences if each.is_taken]):
            logger.warning("%s%s\nThe config's values hold from here on.", heading, lines)
        if self.mode == "auto" and self._record is not None:
            if lines := as_lines([each.text for each in kept]):
                outcome = (
                    "The checkpoint's values hold, since the config states no new value for them."
                )
                logger.warning("%s%s\n%s", heading, lines, outcome)
            return
        # Without a record, the run itself may have changed the value.
        lines = as_lines([each.text for each in kept])
        if start and self.mode == "auto":
            lines = kept_from(start.stated)
        if lines:
            warn(
                f"{heading}{lines}\nThe checkpoint's values hold. To take the new ones and keep "
                "the rest of the state, set `resume_settings: config`."
            )

    def record_start(self, in_effect: Values | None = None) -> None:
        """Once the load has succeeded. `in_effect` are the values that the run goes on with."""
        if (start := self._start) is None:
            return
        stated = {key: value for key, value in start.values.items() if key in start.stated}
        if self.mode == "config":
            start.recorded = start.values
        elif self.mode == "checkpoint" and self._record is not None:
            start.recorded = dict(self._record)
        else:
            start.recorded = {**(in_effect or self._record or {}), **stated}
