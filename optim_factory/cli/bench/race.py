"""Runs contenders in turn, so that a drift in the machine's speed reaches them all."""

from __future__ import annotations

import contextlib
import functools
import re
import statistics
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import torch
from rich.console import Console
from rich.progress import Progress

from optim_factory.cli.bench import probes
from optim_factory.cli.bench.cases import Case, Contender, Work
from optim_factory.cli.bench.report import Report, Result
from optim_factory.cli.bench.settings import BenchSettings
from optim_kernels.backends.devices import made_current

_TURN_SECONDS = 0.05  # A quicker call is repeated, and its turn counts as the median.


def measure(cases: Iterable[Case], settings: BenchSettings) -> Report:
    """Cases from a generator are freed one by one."""
    results: list[Result] = []
    console = Console(stderr=True)
    # A refresh thread would compete with the contenders.
    bar = Progress(
        console=console, auto_refresh=False, transient=True, disable=not console.is_terminal
    )
    with _on_device(settings), bar:
        for case in cases:
            task = bar.add_task(f"{case.suite}: {case.name}")

            def show(done: int, total: int) -> None:
                bar.update(task, completed=done, total=total, refresh=True)  # noqa: B023

            results += _race(case, settings, show)
            del case
        return Report(probes.describe_machine(settings.torch_device), settings, results)


@contextlib.contextmanager
def _on_device(settings: BenchSettings) -> Iterator[None]:
    threads = torch.get_num_threads()
    torch.set_num_threads(settings.threads or threads)
    try:
        with made_current(settings.torch_device):
            yield
    finally:
        torch.set_num_threads(threads)


def _race(case: Case, settings: BenchSettings, show: Callable[[int, int], None]) -> list[Result]:
    runners = [
        _Runner(case, contender, settings)
        for contender in case.contenders
        if contender.role == "ours" or any(re.match(p, contender.name) for p in settings.peers)
    ]
    moves = [runner.warm_up for runner in runners]
    for turn in range(settings.rounds):  # Rotated, so that nobody always follows the same rival.
        moves += [runners[(turn + i) % len(runners)].take_turn for i in range(len(runners))]
    for done, move in enumerate(moves):
        show(done, len(moves))
        move()
    show(len(moves), len(moves))
    for runner in runners:
        runner.finish(runners[0].result)
    return [runner.result for runner in runners]


class _Runner:
    def __init__(self, case: Case, contender: Contender, settings: BenchSettings) -> None:
        self._contender, self._settings, self._device = contender, settings, settings.torch_device
        self._work: Work | None = None
        self._peak: int | None = None
        self._spent = 0.0
        self.result = Result(case.suite, case.name, contender.name, contender.role, case.parameters)

    def warm_up(self) -> None:
        estimate, budget = self._contender.estimate, self._settings.seconds
        if estimate > budget:
            self.result.skipped = f"up to {estimate:.0f} s a call; raise `seconds` to time it"
            return
        try:
            if estimate > budget / 4:  # There is time for one call, and it dwarfs any warm-up.
                self._work, self._spent = self._contender.build(), budget
                self.take_turn()
            else:
                self._prepare()
        except Exception as error:
            if self._contender.role == "ours":
                raise
            self._work, self.result.skipped = (
                None,
                f"{type(error).__name__}: {error}".split("\n")[0],
            )

    def _prepare(self) -> None:
        """The first start imports and compiles, which counts as neither build time nor memory."""
        calls = self._settings.warmup
        if self._settings.memory:  # Only the second call is sure to have all state in place.
            self._start(1)
            start = functools.partial(self._start, max(2, calls))
            self._work, self._peak = probes.peak_bytes(start, self._device)
        else:
            self._work = self._start(calls)
        self.result.build_seconds = probes.clock(self._contender.build, self._device)

    def _start(self, calls: int) -> Work:
        work = self._contender.build()
        if work.reset:
            work.reset()
        for _ in range(calls):
            work.run()
        return work

    def take_turn(self) -> None:
        work = self._work
        if work is None or (self.result.seconds and self._spent >= self._settings.seconds):
            return
        if work.reset:
            work.reset()
        calls: list[float] = []
        while sum(calls) < min(_TURN_SECONDS, self._settings.seconds / self._settings.rounds):
            calls.append(probes.clock(work.run, self._device))
        self._spent += sum(calls)
        self.result.seconds.append(statistics.median(calls) * work.scale)

    def finish(self, first: Result) -> None:
        work, result, settings = self._work, self.result, self._settings
        if work is None:
            return
        if pairs := list(zip(result.seconds, first.seconds, strict=False)):
            result.ratio = statistics.median(own / other for own, other in pairs)
        if work.optimizers:
            result.state_bytes = probes.state_bytes(work.optimizers)
        if self._peak is not None and result.role != "bound":
            result.scratch_bytes = max(0, self._peak - (result.state_bytes or 0))
        ran = [each for o in work.optimizers for each in getattr(o, "kernels", {}).values()]
        result.kernels = sorted(set().union(*ran))
        if settings.profile.enabled and result.role == "ours":
            stem = re.sub(r"\W+", "_", f"{result.suite} {result.case} {result.contender}")
            path = probes.trace(work.run, settings.profile, Path(settings.out, "traces", stem))
            result.trace = str(path or "")
