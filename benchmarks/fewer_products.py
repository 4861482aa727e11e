"""`ns_backend: fast` beside `gram`, with five steps or fewer: time, accuracy and loss."""

from __future__ import annotations

import argparse
from collections.abc import Iterator, Sequence
from typing import Any

import rich
import torch
from torch import Tensor

from benchmarks.muon_speed import side_by_side
from benchmarks.runs import BATCH, TOTAL_STEPS, Runs, Settings, command, spread
from benchmarks.shapes import SETS
from benchmarks.tuning import START, settings_at
from optim_factory.cli.bench import BenchSettings, measure
from optim_kernels import orthogonalize

BASELINE = "5 steps"
_GRAM = {"ns_backend": "gram", "ns_dtype": "float32"}
CONTENDERS: dict[str, dict[str, Any]] = {
    "fast": {"ns_backend": "fast"},
    BASELINE: _GRAM,
    "4 steps": _GRAM | {"ns_steps": 4},
    "3 steps": _GRAM | {"ns_steps": 3},
}
"""`fast` is in the dtype that `auto` gives it on this machine."""


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=("time", "distance", "loss"))
    parser.add_argument("--sets", nargs="+", choices=SETS, default=["two_blocks"], help="for time")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="for distance")
    parser.add_argument("--width", type=int, default=256, help="for loss")
    parser.add_argument("--seeds", type=int, nargs="+", default=(1, 2, 3), help="for loss")
    parser.add_argument("--train", nargs="+", choices=CONTENDERS, default=["fast"], help="for loss")
    with command(parser, argv, steps=100, batch=6) as (args, runs):
        if "time" in args.parts:
            settings = BenchSettings(rounds=11, memory=False, peers=["plain"])
            cases = (side_by_side(name, CONTENDERS, settings) for name in args.sets)
            rich.print(measure(cases, settings))
        if "distance" in args.parts:
            for name, grad in gradients(args.model, runs.text.held_out):
                print(f"{name}:", *(f"{key} {x:.3f}" for key, x in distances(grad).items()))
        if "loss" in args.parts:
            shared = settings_at(START, "muon") | {TOTAL_STEPS: args.steps, BATCH: args.batch}
            print(*losses(runs, shared, args.train, args.width, args.seeds), sep="\n")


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
        dtype = torch.float32 if "ns_dtype" in keys else None
        result = orthogonalize(
            x, backend=keys["ns_backend"], steps=keys.get("ns_steps", 5), dtype=dtype
        )
        found[name] = float((result - polar).norm() / polar.norm())
    return found


def losses(
    runs: Runs, shared: Settings, names: Sequence[str], width: int, seeds: Sequence[int]
) -> Iterator[str]:
    """Each contender's final loss, and how far it lies above the baseline's on the same seed."""

    def final(name: str) -> list[float]:
        settings = shared | {f"optimizer.{key}": value for key, value in CONTENDERS[name].items()}
        return [runs.loss(settings | {"seed": seed}, width) for seed in seeds]

    yield f"{BASELINE}: loss {spread(baseline := final(BASELINE), '.3f')}"
    for name in names:
        rises = [ours - theirs for ours, theirs in zip(final(name), baseline, strict=True)]
        yield f"{name}: loss {spread(final(name), '.3f')}, a change of {spread(rises, '+.3f')}"


if __name__ == "__main__":
    main()
