"""Steps and seconds until the demo's model reaches AdamW's final held-out loss.

Each optimizer's rate is swept around that of its YAML file on the first seed, and the best one runs
on every seed. Both use the same schedule, so a run that gets there early does so before its rate
has decayed.
"""

from __future__ import annotations

import argparse
import json
import math
import platform
import statistics
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from matplotlib.figure import Figure

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))

from byte_transformer import OPTIMIZERS, History, Text, compose, train

FACTORS = (0.25, 0.5, 1, 2, 4)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", help="for every run: optimizer.weight_decay=0")
    parser.add_argument("--steps", type=int, default=400, help="the length of each run")
    parser.add_argument("--factors", type=float, nargs="+", default=FACTORS, help="on each rate")
    parser.add_argument("--seeds", type=int, nargs="+", default=(0, 1, 2))
    parser.add_argument("--text", type=Path, help="default: the standard library's source")
    parser.add_argument("--out", type=Path, default=Path("out"), help="for the JSON and the plot")
    args = parser.parse_intermixed_args(argv)
    if min(args.steps, *args.factors) <= 0:
        parser.error("--steps and --factors must be positive")
    try:
        args.out.mkdir(parents=True, exist_ok=True)
        overrides = [f"scheduler.num_training_steps={args.steps}", *args.overrides]
        report = measure(Text(args.text), sorted(args.factors), args.seeds, overrides)
    except (OSError, ValueError) as error:
        parser.exit(2, f"error: {error}\n")
    (args.out / "time_to_loss.json").write_text(json.dumps(report, indent=1))
    plot(report).savefig(args.out / "time_to_loss.png")
    print(summary(report), f"Saved {args.out / 'time_to_loss'}.json and .png", sep="\n")


def measure(
    text: Text, factors: list[float], seeds: list[int], overrides: list[str]
) -> dict[str, Any]:
    centres = {name: compose(name, overrides).optimizer.learning_rate for name in OPTIMIZERS}

    def run(name: str, factor: float, seed: int) -> History:
        rate = centres[name] * factor
        cfg = compose(name, [*overrides, f"optimizer.learning_rate={rate}", f"seed={seed}"])
        return train(cfg, text, f"{name}, lr {rate:g}, seed {seed}")

    for name in OPTIMIZERS:  # A process's first steps load libraries and start threads.
        train(compose(name, ["scheduler.num_training_steps=2"]), text, f"{name}, warm-up")
    # The optimizers take turns, so that a drift in the machine's speed reaches both.
    sweep = {(name, f): run(name, f, seeds[0]) for f in factors for name in OPTIMIZERS}
    best = {name: min(factors, key=lambda f: _final(sweep[name, f])) for name in OPTIMIZERS}
    runs = {name: [sweep[name, best[name]]] for name in OPTIMIZERS}
    for seed in seeds[1:]:
        for name in OPTIMIZERS:
            runs[name].append(run(name, best[name], seed))
    targets = [history.losses[-1] for history in runs["adamw"]]
    return {
        "machine": f"{platform.machine()}, {torch.get_num_threads()} threads",
        "torch": torch.__version__,
        "overrides": overrides,
        "optimizers": {
            name: {
                "rates": [centres[name] * factor for factor in factors],
                "sweep": [sweep[name, factor].losses[-1] for factor in factors],
                "best_rate": centres[name] * best[name],
                "runs": [
                    {"seed": seed, "target": target, "reached": reach(history, target)}
                    | asdict(history)
                    for seed, target, history in zip(seeds, targets, runs[name], strict=True)
                ],
            }
            for name in OPTIMIZERS
        },
    }


def reach(history: History, target: float) -> dict[str, float] | None:
    """When the loss first fell to `target`, interpolated between evaluations; None if never."""
    at = next((i for i, loss in enumerate(history.losses) if loss <= target), None)
    if at is None:
        return None
    if at == 0:
        return {"steps": 0, "seconds": 0}
    early = (target - history.losses[at]) / (history.losses[at - 1] - history.losses[at])
    return {
        unit: values[at] - early * (values[at] - values[at - 1])
        for unit, values in (("steps", history.steps), ("seconds", history.seconds))
    }


def summary(report: dict[str, Any]) -> str:
    lines = ["", "To AdamW's final held-out loss on the same seed: mean (least to most)"]
    for name, result in report["optimizers"].items():
        runs, rate = result["runs"], result["best_rate"]
        reached = [run["reached"] for run in runs if run["reached"]]
        parts = [f"lr {rate:g}", f"final loss {_spread([run['losses'][-1] for run in runs], 3)}"]
        for unit, digits in (("steps", 0), ("seconds", 1)) if reached else ():
            parts.append(f"{unit} {_spread([point[unit] for point in reached], digits)}")
        parts.append(f"reached on {len(reached)} of {len(runs)} seeds")
        sweep = zip(result["rates"], result["sweep"], strict=True)
        lines.append(f"{name:6}{', '.join(parts)}")
        lines.append(f"{'':6}sweep: {', '.join(f'{loss:.3f} at {lr:g}' for lr, loss in sweep)}")
        if rate in (result["rates"][0], result["rates"][-1]):
            lines.append(f"{'':6}The best rate is at the edge of the sweep: widen --factors.")
    return "\n".join(lines)


def plot(report: dict[str, Any]) -> Figure:
    figure = Figure(figsize=(13, 4), dpi=120, layout="constrained")
    sweep, *curves = figure.subplots(1, 3)
    sweep.set(title="Sweep on the first seed", xlabel="learning rate", xscale="log")
    sweep.set(ylabel="held-out loss, nats per byte")
    for index, (name, result) in enumerate(report["optimizers"].items()):
        sweep.plot(result["rates"], result["sweep"], marker="o", label=name)
        for axes, unit in zip(curves, ("steps", "seconds"), strict=True):
            for run in result["runs"]:
                axes.plot(run[unit][1:], run["losses"][1:], color=f"C{index}", linewidth=1)
                if run["reached"]:
                    axes.plot(run["reached"][unit], run["target"], "o", color=f"C{index}")
            axes.set(title="Best rates; dots mark AdamW's final loss", xlabel=unit)
    rates = sorted({rate for result in report["optimizers"].values() for rate in result["rates"]})
    sweep.set_xticks(rates, [f"{rate:g}" for rate in rates])
    sweep.minorticks_off()
    sweep.legend()
    for axes in figure.axes:
        axes.grid(alpha=0.3)
    return figure


def _final(history: History) -> float:
    """A run that diverged ranks last."""
    return math.inf if math.isnan(history.losses[-1]) else history.losses[-1]


def _spread(values: list[float], digits: int) -> str:
    mean, least, most = (f"{f(values):.{digits}f}" for f in (statistics.fmean, min, max))
    return f"{mean} ({least} to {most})"


if __name__ == "__main__":
    main()
