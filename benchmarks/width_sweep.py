"""The best learning rate of the demo's model at each width, with and without `optimizer.width`."""

from __future__ import annotations

import argparse
import math
from collections.abc import Sequence

from matplotlib.figure import Figure

from benchmarks.runs import BATCH, TOTAL_STEPS, WIDTH, Runs, Settings, command
from benchmarks.tuning import START, settings_at

RATES = {
    "adamw": (1e-3, 2e-3, 4e-3, 8e-3, 1.6e-2),
    "muon": (4e-3, 8e-3, 1.6e-2, 3.2e-2, 6.4e-2),
}

Curves = dict[int, dict[float, float]]
"""The final loss by width and by learning rate."""


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--widths", type=int, nargs="+", default=(32, 64, 128, 256))
    with command(parser, argv, steps=120, batch=8) as (args, runs):
        shared = {TOTAL_STEPS: args.steps, BATCH: args.batch, "seed": 0}
        panels = {
            f"{name}, {'with' if scaled else 'without'} width": sweep(
                runs, name, shared, args.widths, scaled=scaled
            )
            for name in RATES
            for scaled in (False, True)
        }
        print(summary(panels))
        plot(panels).savefig(args.out / "width.png")


def sweep(
    runs: Runs, optimizer: str, shared: Settings, widths: Sequence[int], *, scaled: bool
) -> Curves:
    def loss(width: int, rate: float) -> float:
        settings = settings_at(START | {"learning rate": rate, "warm-up": 0.2}, optimizer) | shared
        if scaled and width != WIDTH:  # At the base, both panels show the same runs.
            settings["optimizer.width"] = {"base": WIDTH, "model": width}
        return runs.loss(settings, width)

    return {width: {rate: loss(width, rate) for rate in RATES[optimizer]} for width in widths}


def best_rates(curves: Curves) -> dict[int, float]:
    return {width: min(curve, key=curve.__getitem__) for width, curve in curves.items()}


def summary(panels: dict[str, Curves]) -> str:
    lines = []
    for title, curves in panels.items():
        best = best_rates(curves)
        doublings = math.log2(max(best.values()) / min(best.values()))
        lines.append(f"{title}: the best rate moves by {doublings:.0f} steps of the sweep")
        for width, curve in curves.items():
            losses = "  ".join(f"{loss:.3f}" for loss in curve.values())
            edge = ", at the edge" if best[width] in (min(curve), max(curve)) else ""
            lines.append(f"{width:6}  {losses}  best {best[width]:g}{edge}")
    return "\n".join(lines)


def plot(panels: dict[str, Curves]) -> Figure:
    figure = Figure(figsize=(10, 7), dpi=100, layout="constrained")
    grid = figure.subplots(len(RATES), 2, sharey="row")
    for axes, (title, curves) in zip(grid.flat, panels.items(), strict=True):
        for width, rate in best_rates(curves).items():
            curve = curves[width]
            (line,) = axes.plot(list(curve), list(curve.values()), ".-", label=f"{width} wide")
            axes.plot(rate, curve[rate], "*", color=line.get_color(), markersize=14)
        axes.set(title=title, xscale="log", xlabel="learning_rate", ylabel="held-out loss")
        axes.set_xticks(list(curve), [f"{rate:g}" for rate in curve])
        axes.minorticks_off()
        axes.grid(alpha=0.3)
    grid[0, 0].legend()
    return figure


if __name__ == "__main__":
    main()
