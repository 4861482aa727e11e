"""How closely 8-bit state follows float32 state. bitsandbytes and torchao join if installed."""

from __future__ import annotations

import argparse
import importlib.util
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from optim_factory import build_optimizer

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))

from byte_transformer import Run, Text, compose, train

RULES = ("adamw", "lion", "adagrad", "sgd", "muon", "normuon", "lamb")
ELEMENTWISE = RULES[:4]
PEERS = {
    "bitsandbytes": {
        "adamw": "AdamW8bit",
        "lion": "Lion8bit",
        "adagrad": "Adagrad8bit",
        "sgd": "SGD8bit",
    },
    "torchao": {"adamw": "AdamW8bit"},
}
OUTLIERS = {
    # How many elements in each 32, their ratio to the others, and for how many steps in each 600.
    "1 at 100": (1, 1e2, 600),
    "1 at 1,000": (1, 1e3, 600),
    "1 at 10,000": (1, 1e4, 600),
    "2 at 10,000": (2, 1e4, 600),
    "16 at 10,000": (16, 1e4, 600),
    "31 at 10,000": (31, 1e4, 600),
    "1 that comes and goes": (1, 1e4, 100),
    "1 at 100,000": (1, 1e5, 600),
}


def main(argv: list[str] | None = None) -> None:
    parts = {"pace": pace, "least_squares": least_squares, "error": error, "loss": loss}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--steps", type=int, help="default: 3000, 1000, 100 and 400, by part")
    args = parser.parse_args(argv)
    for name in args.parts:
        print(parts[name].__doc__)
        for line in parts[name](args.steps) if args.steps else parts[name]():
            print(line, flush=True)


def pace(steps: int = 3000) -> Iterator[str]:
    """How far the neighbours of large elements move, over how far they move with float32 state."""
    count, ratio, duration = torch.tensor(list(OUTLIERS.values())).T[..., None]
    is_large = torch.arange(1024) % 32 < count
    torch.manual_seed(0)
    mean = torch.randn(is_large.shape).sign() / 3  # The neighbours' noise is three times as large.
    gradients = [
        torch.where(is_large & (step % 600 < duration), ratio, mean + torch.randn_like(mean))
        for step in range(steps)
    ]
    yield "outliers in each 32: " + "; ".join(OUTLIERS)
    for rule in ELEMENTWISE:
        expected = movement(rule, "auto", gradients) * ~is_large
        for state in states(rule):
            along = (movement(rule, state, gradients) * expected).sum(1)
            yield row(f"{rule}, {state}", along / expected.square().sum(1), ".0%")


def least_squares(steps: int = 1000) -> Iterator[str]:
    """The error left by AdamW, where one feature in 32 is 1, 100 or 1,000 times the others."""

    def remaining(state: str, ratio: float) -> Tensor:
        torch.manual_seed(0)
        sizes = torch.where(torch.arange(64) % 32 == 0, ratio, 1.0)
        weight, truth = nn.Parameter(torch.zeros(64, 64)), torch.randn(64, 64) / sizes / 10
        optimizer = optimizer_for(weight, "adamw", state)
        scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, steps)
        for _ in range(steps):
            features = torch.randn(256, 64) * sizes
            weight.grad = (weight.detach() - truth) @ (features.T @ features) / 256
            optimizer.step()
            scheduler.step()
        return (weight.detach() - truth).norm() / truth.norm()

    for state in ("auto", *states("adamw")):
        yield row(state, (remaining(state, ratio) for ratio in (1.0, 1e2, 1e3)), ".1%")


def error(steps: int = 100) -> Iterator[str]:
    """The distance from the float32 run's weights, over how far that run has moved them."""
    run, real = Run(compose("muon"), Text()), list[Tensor]()
    matrices = [param for param in run.model.parameters() if param.ndim == 2]
    weight = matrices[len(matrices) // 2]
    run.optimizer.register_step_pre_hook(lambda *_: real.append(weight.grad.clone()))
    for _ in range(steps):
        run.step()
    torch.manual_seed(0)
    gaussian = torch.randn(steps, *weight.shape)
    yield "gradients: Gaussian; the same times 1e-9; those of one matrix of the demo's model"
    for rule in RULES:
        sets = list(gaussian), list(gaussian * 1e-9), real
        expected = [movement(rule, "auto", each) for each in sets]
        for state in states(rule):
            pairs = zip((movement(rule, state, each) for each in sets), expected, strict=True)
            yield row(f"{rule}, {state}", ((a - b).norm() / b.norm() for a, b in pairs), ".1%")


def loss(steps: int = 400) -> Iterator[str]:
    """The demo's final held-out loss."""
    for rule in ("adamw", "muon"):
        for state in ("auto", "int8"):
            keys = [f"scheduler.num_training_steps={steps}", f"optimizer.state_dtype={state}"]
            yield row(
                f"{rule}, {state}", train(compose(rule, keys), Text(), rule).losses[-1:], ".4f"
            )


def states(rule: str) -> list[str]:
    peers = (name for name, rules in PEERS.items() if rule in rules)
    return ["int8", *filter(importlib.util.find_spec, peers)]


def optimizer_for(weight: nn.Parameter, rule: str, state: str) -> Optimizer:
    """`state` is a `state_dtype`, or one of the `PEERS`."""
    keys: dict[str, object] = {"weight_decay": 0}
    keys |= {"momentum": 0.9} if rule == "sgd" else {} if rule == "lion" else {"eps": 1e-17}
    keys |= {"betas": (0.9, 0.999)} if rule == "adamw" else {}
    if state in PEERS:
        cls = getattr(importlib.import_module(f"{state}.optim"), PEERS[state][rule])
        return cls([weight], lr=1e-3, **keys)
    keys |= {
        "optimizer_type": rule,
        "state_dtype": state,
        "learning_rate": 1e-3,
        "max_grad_norm": 0,
    }
    keys |= {"muon_include": ["weight"]} if "muon" in rule else {}
    return build_optimizer({"weight": weight}, keys)


def movement(rule: str, state: str, gradients: Sequence[Tensor]) -> Tensor:
    """Every run gets the same gradients. LAMB's step is in proportion to the weights."""
    start = torch.full_like(gradients[0], 0.1 if rule == "lamb" else 0)
    optimizer = optimizer_for(weight := nn.Parameter(start.clone()), rule, state)
    for weight.grad in gradients:
        optimizer.step()
    return weight.detach() - start


def row(label: str, values: Iterable[float | Tensor], form: str) -> str:
    return f"{label}: {'  '.join(format(float(value), form) for value in values)}"


if __name__ == "__main__":
    torch.compiler.set_stance("force_eager")  # torchao would compile its step, which takes minutes.
    main()
