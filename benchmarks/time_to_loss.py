"""The steps and CPU time in which Muon reaches AdamW's final loss, and a recipe reaches Muon's.

AdamW and Muon have the settings that one search on seed 0 found for each; `--search` repeats it.
They run on other seeds. To find how few steps reach a loss, the whole schedule is shortened: every
loss here is the end of a run.
"""

from __future__ import annotations

import argparse
import json
import statistics
from collections.abc import Callable, Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from benchmarks.runs import (
    BATCH,
    RECIPE,
    TOTAL_STEPS,
    Runs,
    Settings,
    command,
    read_settings,
    spread,
)
from benchmarks.tuning import AXES, START, TUNED, best, search, settings_at

RACES = {"muon": "adamw", "recipe": "muon"}
"""Each contender, and whose final loss it has to reach."""
EXPECTED = {"muon": 0.6, "recipe": 0.8}
"""The share of the steps that each tries first. It decides only how many runs are needed."""
TIMED_STEPS = 100


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--search", type=int, metavar="RUNS", help="for each optimizer; it had 30")
    parser.add_argument("--races", nargs="+", choices=RACES, default=list(RACES))
    parser.add_argument("--recipe", type=Path, default=RECIPE)
    parser.add_argument("--width", type=int, default=64)
    parser.add_argument("--seeds", type=int, nargs="+", default=(1, 2, 3))
    with command(parser, argv, steps=400, batch=16) as (args, runs):
        shared = {TOTAL_STEPS: args.steps, BATCH: args.batch, "seed": 0}
        recipe = read_settings(args.recipe) | shared
        trials = {
            name: search(
                lambda point, name=name: runs.loss(settings_at(point, name) | shared, args.width),
                AXES,
                START,
                args.search,
            )
            for name in (TUNED if args.search else ())
        }
        points = TUNED | {name: best(each) for name, each in trials.items()}
        tuned = {name: settings_at(point, name) | shared for name, point in points.items()}
        report = race(runs, tuned | {"recipe": recipe}, args.races, args.width, args.seeds)
        report["trials"] = trials
        print(summary(report))
        (args.out / "time_to_loss.json").write_text(json.dumps(report, indent=1))
        plot(report).savefig(args.out / "time_to_loss.png")


def race(
    runs: Runs, known: dict[str, Settings], races: Sequence[str], width: int, seeds: Sequence[int]
) -> dict[str, Any]:
    full, rivals = known["adamw"][TOTAL_STEPS], [RACES[name] for name in races]
    contenders = {name: each for name, each in known.items() if name in {*races, *rivals}}
    lengths = sorted({max(1, full * tenths // 10) for tenths in range(1, 11)})
    losses: dict[str, dict[int, dict[int, float]]] = {
        name: {seed: {} for seed in seeds} for name in contenders
    }

    def loss(name: str, seed: int, steps: int) -> float:
        settings = contenders[name] | {TOTAL_STEPS: steps, "seed": seed}
        return losses[name][seed].setdefault(steps, runs.loss(settings, width))

    def needed(name: str, seed: int) -> float | None:
        target = loss(RACES[name], seed, full)
        return steps_to(target, lambda n: loss(name, seed, n), lengths, EXPECTED[name] * full)

    return {
        "full": full,
        "final": {name: [loss(name, seed, full) for seed in seeds] for name in rivals},
        "steps": {name: [needed(name, seed) for seed in seeds] for name in races},
        "losses": losses,
        "step_seconds": runs.step_seconds(contenders, width, min(full, TIMED_STEPS)),
    }


def steps_to(
    target: float, loss: Callable[[int], float], lengths: Sequence[int], expected: float
) -> float | None:
    """The length of the run that ends at `target`, interpolated between the two around it.

    The search for those starts at `expected`. None if the longest run misses the target, and the
    shortest length if that already reaches it.
    """
    at = min(range(len(lengths)), key=lambda index: abs(lengths[index] - expected))
    while at < len(lengths) and loss(lengths[at]) > target:
        at += 1
    if at == len(lengths):
        return None
    while at and loss(lengths[at - 1]) <= target:
        at -= 1
    if at == 0:
        return lengths[0]
    short, long = lengths[at - 1 : at + 1]
    return long - (long - short) * (target - loss(long)) / (loss(short) - loss(long))


def summary(report: dict[str, Any]) -> str:
    lines = ["Mean over the seeds (least to most)"]
    seconds = report["step_seconds"]
    for name in seconds:
        lines.append(f"{name}: {seconds[name]:.4f} s a step")
        if final := report["final"].get(name):
            lines.append(f"  final loss {spread(final, '.3f')}")
        if trials := report["trials"].get(name):
            lines.append(f"  best of {len(trials)} runs: {best(trials)}")
        if name not in report["steps"]:
            continue
        rival, needed = RACES[name], report["steps"][name]
        if None in needed:
            lines.append(f"  misses {rival}'s loss on {needed.count(None)} of {len(needed)} seeds")
            continue
        shares = [steps / report["full"] for steps in needed]
        times = [share * seconds[name] / seconds[rival] for share in shares]
        lines.append(
            f"  reaches {rival}'s loss in {spread(shares, '.0%')} of its steps "
            f"and {spread(times, '.0%')} of its time"
        )
    return "\n".join(lines)


def plot(report: dict[str, Any]) -> Figure:
    columns = 2 if report["trials"] else 1
    figure = Figure(figsize=(5.5 * columns, 4), dpi=100, layout="constrained")
    tuning, lengths = figure.subplots(1, columns, squeeze=False)[
        0, [0, -1]
    ]  # One, without a search.
    for index, (name, by_seed) in enumerate(report["losses"].items()):
        color = f"C{index}"
        if trials := report["trials"].get(name):
            lowest = list(accumulate((loss for _, loss in trials), min))
            tuning.step(range(1, len(lowest) + 1), lowest, where="post", color=color)
        for curve in by_seed.values():
            (line,) = lengths.plot(*zip(*sorted(curve.items()), strict=True), ".-", color=color)
        line.set_label(name)
        if name in report["final"]:
            lengths.axhline(statistics.fmean(report["final"][name]), color=color, linestyle=":")
    tuning.set(title="The search, on seed 0", xlabel="runs", ylabel="held-out loss")
    lengths.set(title="Each dot is a whole run; a line for each seed", xlabel="steps")
    lengths.legend()
    for axes in figure.axes:
        axes.grid(alpha=0.3)
    return figure


if __name__ == "__main__":
    main()
