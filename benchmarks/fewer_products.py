"""`ns_backend: fast` beside fewer `ns_steps`: a step's time, accuracy, and loss against time."""

from __future__ import annotations

import argparse
import math
from collections.abc import Iterator, Sequence
from typing import Any

import rich
import torch
from torch import Tensor

from benchmarks.runs import BATCH, TOTAL_STEPS, Runs, command, spread
from benchmarks.shapes import SETS
from benchmarks.tuning import START, settings_at
from optim_factory.cli.bench import BenchSettings, Case, measure, step_case
from optim_kernels import orthogonalize

DEFAULT = "5 steps"
CONTENDERS: dict[str, dict[str, Any]] = {
    "fast": {"ns_backend": "fast"},
    DEFAULT: {},
    "4 steps": {"ns_steps": 4},
    "3 steps": {"ns_steps": 3},
}
SHORTER = 0.8  # A second length of the default's run shows what a step is worth.
TIMED_STEPS = 40


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=("time", "distance", "loss"))
    parser.add_argument("--sets", nargs="+", choices=SETS, default=["two_blocks"], help="for time")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="for distance")
    parser.add_argument("--width", type=int, default=256, help="for loss")
    parser.add_argument("--seeds", type=int, nargs="+", default=(1, 2, 3), help="for loss")
    with command(parser, argv, steps=200, batch=16) as (args, runs):
        if "time" in args.parts:
            settings = BenchSettings(rounds=11, memory=False, peers=["plain"])
            rich.print(measure((steps_on(name, settings) for name in args.sets), settings))
        if "distance" in args.parts:
            for name, grad in gradients(args.model, runs.text.held_out):
                print(f"{name}:", *(f"{key} {x:.3f}" for key, x in distances(grad).items()))
        if "loss" in args.parts:
            print(*losses(runs, args.width, args.steps, args.batch, args.seeds), sep="\n")


def steps_on(shapes: str, settings: BenchSettings) -> Case:
    contenders = []
    for name, keys in CONTENDERS.items():
        with torch.device("meta"):
            model = SETS[shapes]()
        case = step_case(shapes, model, {"optimizer_type": "muon", **keys}, settings)
        contenders.append(case.contenders[0]._replace(name=name))
        if name == DEFAULT:
            plain = [each for each in case.contenders if each.name.startswith("plain")]
    return case._replace(contenders=contenders + plain)


def gradients(name: str, windows: Tensor) -> Iterator[tuple[str, Tensor]]:
    """The gradients of a pretrained language model's hidden matrices, on about 3,000 tokens."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(name).float().eval()
    text = bytes(windows.flatten().tolist()).decode(errors="ignore")
    tokens = AutoTokenizer.from_pretrained(name)(" ".join(text.split()), verbose=False).input_ids
    for batch in torch.tensor([tokens]).split(256, dim=1)[:12]:
        model(batch, labels=batch).loss.backward()
    for key, layer in model.named_modules():
        if not isinstance(layer, torch.nn.Embedding) and layer is not model.get_output_embeddings():
            yield from ((key, p.grad) for p in layer.parameters(recurse=False) if p.ndim == 2)


def distances(x: Tensor) -> dict[str, float]:
    """Each contender's relative distance from the exact polar factor, in the Frobenius norm."""
    u, _, vt = torch.linalg.svd(x.double(), full_matrices=False)
    polar, found = u @ vt, {}
    for name, keys in CONTENDERS.items():
        result = orthogonalize(x, **{key.removeprefix("ns_"): each for key, each in keys.items()})
        found[name] = float((result - polar).norm() / polar.norm())
    return found


def losses(runs: Runs, width: int, steps: int, batch: int, seeds: Sequence[int]) -> Iterator[str]:
    """Each contender's loss, and its time to that loss over the default's time to the same."""
    shared = settings_at(START, "muon") | {BATCH: batch}
    contenders = {
        name: shared | {f"optimizer.{key}": value for key, value in keys.items()}
        for name, keys in CONTENDERS.items()
    }

    def final(name: str, total_steps: int) -> list[float]:
        settings = contenders[name] | {TOTAL_STEPS: total_steps}
        return [runs.loss(settings | {"seed": seed}, width) for seed in seeds]

    fewer = max(1, int(SHORTER * steps))
    long, short = final(DEFAULT, steps), final(DEFAULT, fewer)
    timed = {
        name: each | {TOTAL_STEPS: min(steps, TIMED_STEPS)} for name, each in contenders.items()
    }
    seconds = runs.step_seconds(timed, width)
    yield f"{DEFAULT}, in a run of {fewer}: loss {spread(short, '.3f')}"
    for name in contenders:
        ends, cost = final(name, steps), seconds[name] / seconds[DEFAULT]
        shares = [
            share_of_steps(*each, fewer / steps) for each in zip(ends, long, short, strict=True)
        ]
        yield (
            f"{name}: loss {spread(ends, '.3f')}, a step's CPU time {cost:.3f}, "
            f"time to that loss {spread([cost / share for share in shares], '.3f')}"
        )


def share_of_steps(target: float, long: float, short: float, ratio: float) -> float:
    """The share of a run's steps that it needs to reach the loss `target`.

    The whole run ends at the loss `long`, and a run of `ratio` times the steps ends at `short`. The
    loss is taken to be linear in the logarithm of the run's length.
    """
    return ratio ** ((target - long) / (short - long)) if short > long else math.nan


if __name__ == "__main__":
    main()
