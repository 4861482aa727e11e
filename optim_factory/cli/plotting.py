"""Each group's learning rate over a run: as numbers, as text and as an image."""

from __future__ import annotations

import dataclasses
import math
from collections import Counter
from pathlib import Path

from rich import box
from rich.console import Console, ConsoleOptions, RenderResult
from rich.table import Table
from rich.text import Text
from torch import nn

from optim_factory.cli.checking import rehearse
from optim_factory.cli.reporting import CommandError, require
from optim_factory.config import OptimizerConfig, TrainHyperParams
from optim_factory.factory import explain
from optim_factory.plan import rates
from optim_factory.plan.records import BASE_GROUP

_POINTS = 1000
_CHART_ROWS = 10
_LEGEND_ROWS = 12


@dataclasses.dataclass(frozen=True)
class Curves:
    updates: list[int]
    """Every update of a short run, or an even sample of a long one and the end of its warm-up."""
    multipliers: list[float]
    starting_rates: dict[str, float]

    @property
    def rates(self) -> dict[str, list[float]]:
        groups = self.starting_rates.items()
        return {label: [rate * factor for factor in self.multipliers] for label, rate in groups}

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        """One chart, since every group follows the same multiplier, and each group's rates."""
        yield Text("\n".join(self._chart(max(10, options.max_width - 10), options.ascii_only)))
        last = len(self.updates) - 1
        peak = self.multipliers.index(max(self.multipliers))
        places = sorted({0, peak, last // 2, last})
        table = Table(
            "lr at update", *(f"{self.updates[i]:,}" for i in places), box=box.SIMPLE_HEAD
        )
        for label, curve in self.rates.items():
            table.add_row(Text(label), *(f"{curve[i]:.3g}" for i in places))
        yield table

    def _chart(self, width: int, ascii_only: bool) -> list[str]:
        fills, wall = (" ...::::#", "|") if ascii_only else (" ▁▂▃▄▅▆▇█", "│")
        count, peak = len(self.multipliers), max(self.multipliers) or 1.0
        samples = (self.multipliers[column * count // width] for column in range(width))
        eighths = [round(8 * _CHART_ROWS * sample / peak) for sample in samples]
        labels = {_CHART_ROWS - 1: f"x {peak:.3g}", 0: "0"}
        lines = [
            f"{labels.get(row, ''):>8} {wall}"
            + "".join(fills[min(8, max(0, height - 8 * row))] for height in eighths).rstrip()
            for row in reversed(range(_CHART_ROWS))
        ]
        return [*lines, f"{0:>11}{self.updates[-1]:>{width - 1},}"]

    def save(self, path: Path) -> None:
        require("matplotlib", "An image")
        from matplotlib.figure import Figure

        figure = Figure(figsize=(8, 4), dpi=120, layout="constrained")
        axes = figure.subplots()
        for label, curve in self.rates.items():
            axes.plot(self.updates, curve, label=label)
        axes.set(xlabel="update", ylabel="learning rate")
        positive = [rate for rate in self.starting_rates.values() if rate]
        if positive and max(positive) > 30 * min(positive):
            axes.set_yscale("log", nonpositive="mask")
        else:
            axes.set_ylim(bottom=0)
        axes.grid(alpha=0.3)
        figure.legend(handles=axes.lines[:_LEGEND_ROWS], loc="outside right upper")
        if path.suffix[1:].lower() not in figure.canvas.get_supported_filetypes():
            raise CommandError(f"Cannot tell an image format from {path}. Use .png, .svg or .pdf.")
        path.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(path)


def trace(cfg: TrainHyperParams, model: nn.Module | None, steps: int | None) -> Curves:
    """The curves over `steps` updates, which are also the horizon where the config has none."""
    length = steps or cfg.scheduler.num_training_steps
    if not length:
        raise CommandError("The config has no scheduler.num_training_steps. Pass --steps.")
    scheduler = rehearse(cfg, length)
    sample = {point * (length - 1) // (_POINTS - 1) for point in range(_POINTS)}
    updates = sorted(sample | {min(math.ceil(scheduler.config.warmup_length()), length - 1)})
    if model is None:
        groups = _configured_groups(cfg.optimizer)
    else:
        groups = [(p.group, p.algorithm, p.lr) for p in explain(model, cfg).params.values()]
    return Curves(updates, list(map(scheduler.multiplier, updates)), _labelled(groups))


def _configured_groups(config: OptimizerConfig) -> list[tuple[str, str, float]]:
    """The groups that a config names. Which other rates occur depends on the model."""
    if config.lr_scaling_plan or config.layer_decay:
        raise CommandError("Under lr_scaling_plan or layer_decay the rates need a --model.")
    groups = list(rates.lr_groups(config).values())
    return [
        (
            group.name if group else BASE_GROUP,
            algorithm,
            rates.starting_values(config, algorithm, group, has_groups=bool(groups))[0],
        )
        for group in (groups if config.train_action_expert_only else [None, *groups])
        for algorithm in config._algorithms()
    ]


def _labelled(groups: list[tuple[str, str, float]]) -> dict[str, float]:
    """Each distinct group once, the highest rate first."""
    distinct = sorted(dict.fromkeys(groups), key=lambda group: -group[2])
    uses = Counter(group[:2] for group in distinct)
    return {
        f"{name} ({algorithm}{f', {lr:.6g}' if uses[name, algorithm] > 1 else ''})": lr
        for name, algorithm, lr in distinct
    }
