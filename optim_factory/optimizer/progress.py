"""How far a run has come: its updates, its skipped steps, and which lr groups train now."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from optim_factory.errors import logger
from optim_factory.optimizer.grads.spikes import SpikeWindow
from optim_factory.optimizer.step.matrix_auto import AutoChoices

Stage = tuple[int, int | None]
"""An lr group's `start_step` and `stop_step`."""
WHOLE_RUN: Stage = (0, None)


class Outcome(NamedTuple):
    """What became of one step."""

    grad_norm: float | None
    is_skipped: bool
    is_nonfinite: bool
    nonfinite_by_name: Mapping[str, bool] | None = None
    """Under `clip_scope: parameter`, that flag for each parameter that had a gradient."""


class Progress:
    """Steps are decided on the device, so read the norm and the skips from `settled()`.

    Attributes:
        update: The 0-based update that is under way, or else the next one. Each `step()` adds
            one. Our scheduler sets it as an update begins, since a schedule may hold or jump.
        stages: By the name of each lr group, the updates in which it trains.
        grad_norm: The last global norm before clipping, if it was measured.
        skipped: How many steps were skipped.
        streak: How many of the latest steps had a NaN or inf gradient.
        streaks: Under `clip_scope: parameter`, that count for each parameter where it is not zero.
            `streak` is then the longest of them.
        spikes: The recent norms, which `skip_spikes` compares a new one with.
        newton_schulz: What `ns_backend: auto` and `ns_dtype: auto` chose as the run began.
        resumed_at: The step count of the last checkpoint loaded. All ranks must agree on it.
        unfinished: The call that is changing the state, or that was stopped while doing so.
    """

    def __init__(self, stages: Mapping[str, Stage] | None = None) -> None:
        self.update = 0
        self.stages = dict(stages or {})
        self.grad_norm: float | None = None
        self.skipped = self.streak = self.resumed_at = 0
        self.streaks: dict[str, int] = {}
        self.spikes, self.newton_schulz = SpikeWindow(), AutoChoices()
        self.unfinished: str | None = None
        self._pending: deque[Callable[[bool], Outcome | None]] = deque()

    @property
    def has_stages(self) -> bool:
        """Whether some lr group trains in only a part of the run."""
        return any(stage != WHOLE_RUN for stage in self.stages.values())

    def is_training(self, lr_group: str) -> bool:
        start, stop = self.stages.get(lr_group, WHOLE_RUN)
        return start <= self.update and (stop is None or self.update < stop)

    def expect(self, outcome: Callable[[bool], Outcome | None]) -> None:
        """`outcome(wait)` gives a step's outcome, or None while only the device knows it."""
        self._pending.append(outcome)

    @property
    def longest_streak(self) -> int:
        """What `streak` would be if every step that is still on the device had overflowed."""
        return self.streak + len(self._pending)

    def settled(self, wait: bool = True) -> Progress:
        """Counts the outcomes that have reached the host; with `wait`, all of them."""
        while self._pending and (outcome := self._pending[0](wait)) is not None:
            self._pending.popleft()
            self.grad_norm = outcome.grad_norm
            self._count_streaks(outcome)
            if outcome.is_skipped:
                self.skipped += 1
                logger.warning(
                    "Skipped a step with gradient norm %s (%d so far).",
                    self.grad_norm,
                    self.skipped,
                )
        return self

    def _count_streaks(self, outcome: Outcome) -> None:
        if (flags := outcome.nonfinite_by_name) is None:
            self.streak, self.streaks = self.streak + 1 if outcome.is_nonfinite else 0, {}
            return
        before = self.streaks
        self.streaks = {name: count for name, count in before.items() if name not in flags}
        self.streaks |= {name: before.get(name, 0) + 1 for name, flag in flags.items() if flag}
        self.streak = max(self.streaks.values(), default=0)

    def saved(self) -> dict[str, Any]:
        """The counts that a checkpoint keeps."""
        self.settled()
        counts = {"update": self.update, "skipped_steps": self.skipped, "streak": self.streak}
        saved = {**counts, "ns_auto": self.newton_schulz.saved()}
        return {**saved, "streaks": self.streaks} if self.streaks else saved

    def resume(self, saved: Mapping[str, Any], steps: int) -> None:
        """`steps` is the most updates that any parameter has had, for a record without `update`."""
        self.settled().skipped, self.streak = saved.get("skipped_steps", 0), saved.get("streak", 0)
        self.update, self.resumed_at = saved.get("update", steps + self.skipped), steps
        self.streaks = dict(saved.get("streaks", {}))
        self.spikes = SpikeWindow(**saved.get("spikes", {}))
        self.newton_schulz.resume(saved.get("ns_auto"))

    @contextlib.contextmanager
    def changing(self, call: str) -> Iterator[None]:
        """Surrounds every write to the weights or the state. An exception leaves the mark set."""
        self.unfinished = call
        yield
        self.unfinished = None

    def require_whole(self) -> None:
        if self.unfinished:
            raise RuntimeError(
                f"{self.unfinished} did not finish, so the optimizer holds a mix of old and new "
                "state. Load the model and the optimizer from a checkpoint. To do that with "
                "torch.distributed.checkpoint, build a new optimizer first."
            )
