"""One coordinate search, with one set of values, for AdamW and for plain Muon."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from itertools import chain, repeat
from typing import Any

from benchmarks.runs import Settings

Point = dict[str, Any]

SCHEDULES: dict[str, Settings] = {
    "cosine to a tenth": {"scheduler.scheduler_type": "cosine"},
    "cosine": {"scheduler.scheduler_type": "cosine", "scheduler.min_lr_ratio": 0},
    "linear": {"scheduler.scheduler_type": "linear"},
} | {
    f"{share:.0%} stable, then linear": {
        "scheduler.scheduler_type": "warmup_stable_decay",
        "scheduler.decay_shape": "linear",
        "scheduler.stable_ratio": share,
    }
    for share in (0.2, 0.4, 0.6, 0.8)
}
AXES: dict[str, Sequence[Any]] = {
    "learning rate": [float(f"{1e-3 * 2 ** (half / 2):.2g}") for half in range(15)],
    "warm-up": [0, 0.02, 0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6],
    "beta1": [0.3, 0.5, 0.6, 0.7, 0.8, 0.85, 0.9, 0.93, 0.95, 0.98],
    "schedule": list(SCHEDULES),
    "weight decay": [0, 0.01, 0.03, 0.05, 0.1, 0.2, 0.3, 0.5, 1],
    "beta2": [0.7, 0.8, 0.9, 0.95, 0.98, 0.99, 0.999],
}
START: Point = {
    "learning rate": 8e-3,
    "warm-up": 0.05,
    "beta1": 0.9,
    "schedule": "linear",
    "weight decay": 0.1,
    "beta2": 0.95,
}
TUNED: dict[str, Point] = {
    "adamw": START
    | {"warm-up": 0.1, "beta1": 0.8, "beta2": 0.98, "weight decay": 0.01}
    | {"schedule": "60% stable, then linear"},
    "muon": START | {"learning rate": 0.032, "warm-up": 0.02, "beta1": 0.8},
}
"""What 30 runs of `search` found for each, at `time_to_loss`'s defaults."""


def settings_at(point: Point, optimizer: str) -> Settings:
    """Under Muon, its AdamW parameters share these settings, and `beta1` is also the momentum."""
    settings = {
        "optimizer.optimizer_type": optimizer,
        "optimizer.learning_rate": point["learning rate"],
        "optimizer.betas": [point["beta1"], point["beta2"]],
        "optimizer.weight_decay": point["weight decay"],
        "optimizer.no_decay_1d": True,
        "scheduler.warmup_ratio": point["warm-up"],
        **SCHEDULES[point["schedule"]],
    }
    if optimizer == "muon":
        settings["optimizer.momentum"] = point["beta1"]
        settings["optimizer.splits"] = [{"match": ".*qkv", "parts": 3}]
    return settings


def search(
    loss: Callable[[Point], float], axes: Mapping[str, Sequence[Any]], start: Point, budget: int
) -> list[tuple[Point, float]]:
    """Walks along each axis in turn while the loss falls. Returns the trials in their order.

    Passes take two values at a stride, then one, and so on, until `budget` points have been tried
    or no pass finds a new one.
    """
    trials = [(start, loss(start))]
    for stride in chain.from_iterable(repeat((2, 1), budget)):
        for name, values in axes.items():
            for move in (stride, -stride):
                while len(trials) < budget:
                    here = best(trials)
                    index = values.index(here[name]) + move
                    if not 0 <= index < len(values):
                        break
                    point = here | {name: values[index]}
                    if any(point == tried for tried, _ in trials):
                        break
                    trials.append((point, loss(point)))
                    if best(trials) is here:
                        break
    return trials


def best(trials: Sequence[tuple[Point, float]]) -> Point:
    return min(trials, key=lambda trial: trial[1])[0]
