"""Results as tables, JSON and a plot."""

from __future__ import annotations

import dataclasses
import importlib.util
import itertools
import json
import statistics
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from rich import box
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from optim_factory.cli.bench.cases import Role
from optim_factory.cli.bench.settings import BenchSettings

_COLOURS = {"ours": "tab:blue", "peer": "silver", "bound": "tab:green"}
_COLUMNS = ("ms", "range", "ratio", "build ms", "state B/param", "scratch MiB")


@dataclass
class Result:
    suite: str
    case: str
    contender: str
    role: Role
    parameters: int | None = None
    seconds: list[float] = field(default_factory=list)
    """One call's time, for each turn."""
    ratio: float | None = None
    """Its time over the first contender's: the median over the rounds."""
    build_seconds: float | None = None
    state_bytes: int | None = None
    scratch_bytes: int | None = None
    """The peak over the build and the warm-up, less the state."""
    kernels: list[str] = field(default_factory=list)
    trace: str = ""
    skipped: str = ""
    """Why there are no figures."""

    @property
    def median(self) -> float | None:
        return statistics.median(self.seconds) if self.seconds else None


@dataclass
class Report:
    machine: str
    settings: BenchSettings
    results: list[Result]

    def __rich__(self) -> RenderableType:
        legend = "ms: the median turn. ratio: the time over the first row's, round by round."
        return Group(*map(_table, self._cases()), Text(self.machine), Text(legend))

    def save(self, folder: str | Path) -> list[Path]:
        """Write bench.json, and bench.png where matplotlib is installed."""
        paths = [Path(folder, "bench.json")]
        paths[0].parent.mkdir(parents=True, exist_ok=True)
        paths[0].write_text(json.dumps(dataclasses.asdict(self), indent=1))
        if importlib.util.find_spec("matplotlib") and any(r.seconds for r in self.results):
            paths.append(Path(folder, "bench.png"))
            self._plot(paths[1])
        return paths

    def _cases(self) -> Iterator[list[Result]]:
        for _, results in itertools.groupby(self.results, lambda r: (r.suite, r.case)):
            yield list(results)

    def _plot(self, path: Path) -> None:
        from matplotlib.figure import Figure

        cases = [timed for case in self._cases() if (timed := [r for r in case if r.seconds])]
        columns = min(3, -(-len(cases) // 4))
        rows = -(-len(cases) // columns)
        figure = Figure(figsize=(6.5 * columns, 0.5 + 2 * rows), layout="constrained")
        figure.suptitle(self.machine)
        for index, case in enumerate(cases, 1):
            axes = figure.add_subplot(rows, columns, index)
            for place, result in enumerate(case):
                ms = [1e3 * seconds for seconds in result.seconds]
                middle = statistics.median(ms)
                spread = [[middle - min(ms)], [max(ms) - middle]]
                bar = axes.barh(place, middle, xerr=spread, color=_COLOURS[result.role])
                axes.bar_label(bar, [_number(result.ratio, unit="×")], padding=3)
            axes.set_yticks(range(len(case)), [result.contender for result in case])
            axes.set(title=f"{case[0].suite}: {case[0].case}", xlabel="ms")
            axes.margins(x=0.15)
            axes.invert_yaxis()
        figure.savefig(path)


def _table(case: list[Result]) -> RenderableType:
    first = case[0]
    size = f", {_number(first.parameters, 1e-6)}M parameters" if first.parameters else ""
    title = Text(f"\n{first.suite}: {first.case}{size}", style="bold")
    table = Table("", box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    table.columns[0].no_wrap = True
    for column in _COLUMNS:
        table.add_column(column, justify="right")
    notes = []
    for result in case:
        if result.seconds:
            style = "bold" if result.role == "ours" else None
            table.add_row(Text(result.contender), *_cells(result), style=style)
        facts = {"skipped": result.skipped, "ran": ", ".join(result.kernels), "trace": result.trace}
        notes += [f"{result.contender}, {kind}: {fact}" for kind, fact in facts.items() if fact]
    return Group(title, table, *(Text(note, style="dim") for note in notes))


def _cells(result: Result) -> tuple[str, ...]:
    low, high = min(result.seconds), max(result.seconds)
    return (
        _number(result.median, 1e3),
        f"{_number(low, 1e3)}–{_number(high, 1e3)}" if len(result.seconds) > 1 else "one turn",
        _number(result.ratio, unit="×"),
        _number(result.build_seconds, 1e3) if result.state_bytes is not None else "",
        _number(result.state_bytes, 1 / result.parameters) if result.parameters else "",
        _number(result.scratch_bytes, 2**-20),
    )


def _number(value: float | None, scale: float = 1.0, unit: str = "") -> str:
    """About three digits, and never an exponent."""
    if value is None:
        return ""
    value *= scale
    return f"{value:.{0 if value >= 100 else 1 if value >= 10 else 2}f}{unit}"
