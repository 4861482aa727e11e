"""Each group's learning rate and the ramps over a run: as numbers, as text and as an image."""

from __future__ import annotations

import dataclasses
import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from rich import box
from rich.console import Console, ConsoleOptions, RenderResult
from rich.table import Column, Table
from rich.text import Text
from torch import nn

from optim_factory.cli.checking import rehearse
from optim_factory.cli.reporting import CommandError, require
from optim_factory.config import OptimizerConfig, TrainHyperParams
from optim_factory.config.normalize import normalize
from optim_factory.factory import explain
from optim_factory.plan.records import BASE_GROUP
from optim_factory.schedules import RunSchedule

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_POINTS = 1000
_CHART_ROWS = 10
_RAMP_ROWS = 4
_LEGEND_COLUMNS = 2
_LINE_STYLES = ("solid", "dashed", "dashdot", "dotted")


class Line(NamedTuple):
    """The parameters of one group and one algorithm that start from one learning rate."""

    group: str
    algorithm: str
    lr: float


class Band(NamedTuple):
    """A group's lowest and highest learning rate at each update. `layer_decay` spreads them."""

    group: str
    low: list[float]
    high: list[float]


@dataclasses.dataclass(frozen=True)
class Curves:
    updates: list[int]
    """Every update of a short run, or an even sample of a long one plus the curves' corners."""
    recipe: RunSchedule
    lines: dict[str, Line]

    @property
    def rates(self) -> dict[str, list[float]]:
        return {
            label: [lr * factor for factor in self._multipliers(group)]
            for label, (group, _, lr) in self.lines.items()
        }

    @property
    def bands(self) -> dict[str, Band]:
        """One for each group and algorithm, however many learning rates its layers have.

        Algorithms whose bands would cover each other share one.
        """
        peaks: dict[tuple[str, str], list[float]] = defaultdict(list)
        for group, algorithm, lr in self.lines.values():
            peaks[group, algorithm].append(lr)
        alike: dict[tuple[str, tuple[float, ...], str | None], list[str]] = defaultdict(list)
        for (group, algorithm), each in peaks.items():
            alike[group, tuple(each), None if len(each) > 1 else algorithm].append(algorithm)
        bands = {}
        for (group, lrs, _), algorithms in alike.items():
            count, curve = f", {len(lrs)} learning rates" * (len(lrs) > 1), self._multipliers(group)
            low, high = ([lr * factor for factor in curve] for lr in (min(lrs), max(lrs)))
            bands[f"{group} ({' and '.join(sorted(algorithms))}{count})"] = Band(group, low, high)
        return bands

    @property
    def ramps(self) -> dict[str, list[float]]:
        return {
            ramp.name if group == BASE_GROUP else f"{ramp.name} of {group}": [
                *map(ramp.at, self.updates)
            ]
            for group, ramp in self.recipe.all_ramps()
        }

    @property
    def active(self) -> dict[str, tuple[int, int | None]]:
        """`start_step` and `stop_step` of each group that has one."""
        groups = self.recipe.groups.items()
        return {name: (each.start_step, each.stop_step) for name, each in groups if each.is_staged}

    def as_json(self) -> dict[str, Any]:
        return {
            "updates": self.updates,
            "lr": self.rates,
            "ramps": self.ramps,
            "active": self.active,
        }

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        """A chart for each curve and each ramp, then the values at a few updates."""
        names = dict.fromkeys(
            BASE_GROUP if self.recipe.schedule_of(group).is_plain else group
            for group, *_ in self.lines.values()
        )
        curves = {name: self._multipliers(name) for name in names}
        for name, curve in curves.items():
            if not self.recipe.is_one_curve:
                yield Text(self._title(name), style="bold")
            yield self._chart(curve, 0, "x ", _CHART_ROWS, options)
        for label, values in self.ramps.items():
            yield Text(label, style="bold")
            yield self._chart(values, min(values), "", _RAMP_ROWS, options)
        last = len(self.updates) - 1
        places = sorted({0, last // 2, last, *(c.index(max(c)) for c in curves.values())})
        headings = (f"{self.updates[i]:,}" for i in places)
        columns = (
            Column(title, overflow="fold") for title in ("learning rate at update", *headings)
        )
        table = Table(*columns, box=box.SIMPLE_HEAD)
        for label, (_, low, high) in self.bands.items():
            ends = (dict.fromkeys([f"{low[i]:.3g}", f"{high[i]:.3g}"]) for i in places)
            table.add_row(Text(label), *map(" to\n".join, ends))
        for label, values in self.ramps.items():
            table.add_row(Text(label), *(f"{values[i]:.3g}" for i in places))
        yield table

    def save(self, path: Path) -> None:
        require("matplotlib", "Saving an image")
        from matplotlib.figure import Figure

        ramps, bands = self.ramps, self.bands
        heights = [4.0, *[1.2] * len(ramps), *[0.3 + 0.3 * len(self.active)] * bool(self.active)]
        legend_height = 0.25 * math.ceil(len(bands) / _LEGEND_COLUMNS)
        figure = Figure(figsize=(8, sum(heights) + legend_height), dpi=120, layout="constrained")
        if path.suffix[1:].lower() not in figure.canvas.get_supported_filetypes():
            raise CommandError(
                f"The name {path} ends in no known image format. Use .png, .svg or .pdf."
            )
        grid = figure.subplots(len(heights), sharex=True, squeeze=False, height_ratios=heights)
        panels = list(grid[:, 0])
        handles = self._draw_bands(panels[0], list(bands.values()))
        for axes, (label, values) in zip(panels[1:], ramps.items(), strict=False):
            axes.plot(self.updates, values, color="dimgray")
            axes.set_title(label, loc="left", fontsize="medium", parse_math=False)
        if self.active:
            self._draw_activity(panels[-1])
        for axes in panels:
            axes.grid(alpha=0.3)
        panels[-1].set_xlabel("update")
        # matplotlib would read $ as mathematics, and drop a label that starts with _.
        legend = figure.legend(
            handles, [" "] * len(bands), loc="outside lower center", ncols=_LEGEND_COLUMNS
        )
        for text, label in zip(legend.get_texts(), bands, strict=True):
            text.set(text=label, parse_math=False)
        path.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(path, bbox_inches="tight")  # Long names widen the image.

    def _multipliers(self, group: str) -> list[float]:
        return [self.recipe.multiplier(t, group) for t in self.updates]

    def _title(self, group: str) -> str:
        if group not in self.active:
            return group
        start, stop = self.active[group]
        return f"{group}, active from update {start:,} {f'to {stop - 1:,}' if stop else 'on'}"

    def _chart(
        self, values: list[float], low: float, unit: str, rows: int, options: ConsoleOptions
    ) -> Text:
        fills, wall = (" ...::::#", "|") if options.ascii_only else (" ▁▂▃▄▅▆▇█", "│")
        width, high = max(10, options.max_width - 10), max(values)
        samples = (values[column * len(values) // width] for column in range(width))
        eighths = [round(8 * rows * (sample - low) / (high - low or 1)) for sample in samples]
        labels = {rows - 1: f"{unit}{high:.3g}", 0: f"{low:.3g}"}
        lines = [
            f"{labels.get(row, ''):>8} {wall}"
            + "".join(fills[min(8, max(0, height - 8 * row))] for height in eighths).rstrip()
            for row in reversed(range(rows))
        ]
        return Text("\n".join([*lines, f"{0:>11}{self.updates[-1]:>{width - 1},}"]))

    def _draw_bands(self, axes: Axes, bands: list[Band]) -> list[Any]:
        """Returns the legend's handles. A group is drawn only at the updates at which it trains."""
        from matplotlib import colormaps

        palette = colormaps["tab10"]
        if len(bands) > palette.N:
            palette = colormaps["turbo"].resampled(len(bands))
        handles: list[Any] = []
        for index, (group, *edges) in enumerate(bands):
            is_active = [*map(self.recipe.schedule_of(group).is_active, self.updates)]
            low, high = (
                [lr if is_on else math.nan for lr, is_on in zip(edge, is_active, strict=True)]
                for edge in edges
            )
            # The styles tell similar colours apart, and show a line that lies on another.
            color, style = palette(index), _LINE_STYLES[index % len(_LINE_STYLES)]
            parts: list[Any] = axes.plot(self.updates, high, color=color, linestyle=style)
            if edges[0] != edges[1]:
                parts.insert(0, axes.fill_between(self.updates, low, high, color=color, alpha=0.25))
            handles.append(tuple(parts))
        axes.set_ylabel("learning rate")
        positive = [line.lr for line in self.lines.values() if line.lr]
        if positive and max(positive) > 30 * min(positive):
            axes.set_yscale("log")
            # A decay to zero would stretch the axis over many more decades than the groups span.
            axes.set_ylim(bottom=max(axes.get_ylim()[0], min(positive) / 100))
        else:
            axes.set_ylim(bottom=0)
        return handles

    def _draw_activity(self, axes: Axes) -> None:
        end = self.updates[-1] + 1
        for row, (start, stop) in enumerate(self.active.values()):
            length = max(0, min(stop or end, end) - start)
            axes.barh(row, length, left=min(start, end), height=0.6, color="dimgray")
        axes.set_yticks(range(len(self.active)), list(self.active), parse_math=False)
        axes.set_title("updates at which each group trains", loc="left", fontsize="medium")


def trace(cfg: TrainHyperParams, model: nn.Module | None, steps: int | None) -> Curves:
    """The curves over `steps` updates, which also serve as a missing `num_training_steps`."""
    length = steps or cfg.scheduler.num_training_steps
    if not length:
        raise CommandError(
            "The plot needs the total training steps. Pass --steps, or set "
            "scheduler.num_training_steps."
        )
    recipe = rehearse(cfg, length)
    sample = {point * (length - 1) // (_POINTS - 1) for point in range(_POINTS)}
    corners = {min(max(0, math.ceil(update)), length - 1) for update in _corners(recipe)}
    if model is None:
        groups = list(_configured_groups(cfg.optimizer))
    else:
        groups = [(p.group, p.algorithm, p.lr) for p in explain(model, cfg).params.values()]
    return Curves(sorted(sample | corners), recipe, _labelled(groups))


def _corners(recipe: RunSchedule) -> Iterator[float]:
    for track in recipe.tracks.values():
        yield track.start + track.section.warmup_length()
    for group in recipe.groups.values():
        for edge in filter(None, (group.start_step, group.stop_step)):
            yield from (edge - 1, edge)
    for _, ramp in recipe.all_ramps():
        yield from ramp.updates


def _configured_groups(config: OptimizerConfig) -> Iterator[tuple[str, str, float]]:
    """The name, algorithm and learning rate of each group that is known without a model."""
    if config.lr_scaling_plan or config.layer_decay:
        raise CommandError(
            "With lr_scaling_plan or layer_decay, the learning rates depend on the model's layers. "
            "Pass --model."
        )
    normalized = normalize(config)
    named = list(normalized.groups.values())
    for group in named if config.train_action_expert_only else [None, *named]:
        algorithms = normalized.algorithms_in(group)
        lacks_matrices = group and group.roles and "matrix" not in group.roles
        if lacks_matrices and not getattr(config, "muon_include", None):
            algorithms = algorithms[-1:]  # A matrix rule leaves the whole group to its fallback.
        yield from ((group.name if group else BASE_GROUP, a.name, a.lr) for a in algorithms)


def _labelled(groups: list[tuple[str, str, float]]) -> dict[str, Line]:
    """Each distinct group once, the highest learning rate first."""
    distinct = sorted(dict.fromkeys(groups), key=lambda group: -group[2])
    uses = Counter(group[:2] for group in distinct)
    return {
        f"{name} ({algorithm}{f', {lr:.6g}' if uses[name, algorithm] > 1 else ''})": Line(
            name, algorithm, lr
        )
        for name, algorithm, lr in distinct
    }
