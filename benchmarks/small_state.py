"""What `state_dtype: int8` costs: each rule's error, and the demo's loss beside float32 state."""

from __future__ import annotations

import argparse
import importlib.util
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch import Tensor, nn

from optim_factory import build_optimizer

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))

from byte_transformer import ByteTransformer, History, Run, Text, compose, train

RULES = ("adamw", "muon", "normuon", "sgd", "adagrad", "lamb", "lion")
SCALES = (1e-9, 1e-6, 1.0, 1e4)
INT8 = "optimizer.state_dtype=int8"
FLOAT_TABLES = "optimizer.lr_groups=[{name: tables, roles: [embedding], state_dtype: auto}]"

Gradients = Sequence[Sequence[Tensor]]
"""For each step, one for each parameter of the demo's model."""


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=("error", "loss"))
    parser.add_argument("--steps", type=int, help="default: 100 for error, 400 for loss")
    parser.add_argument("--seeds", type=int, nargs="+", default=(0, 1, 2))
    parser.add_argument("--out", type=Path, default=Path("out"), help="for the plot")
    args = parser.parse_args(argv)
    text = Text()
    if "error" in args.parts:
        print(*error_table(text, args.steps or 100), sep="\n", flush=True)
    if "loss" in args.parts:
        runs = dict(loss_runs(text, args.steps or 400, args.seeds))
        for (rule, state), histories in runs.items():
            print(f"{rule}, {state}:", *(f"{each.losses[-1]:.4f}" for each in histories))
        args.out.mkdir(parents=True, exist_ok=True)
        plot(runs).savefig(args.out / "small_state.png")


def error_table(text: Text, steps: int) -> Iterator[str]:
    """The distance from the float32 run's weights, over how far that run has moved them."""
    real = real_gradients(text, steps)
    torch.manual_seed(0)
    noise = [list(map(torch.randn_like, step)) for step in real]
    yield f"rule: Gaussian gradients at the scales {SCALES}; real ones; bfloat16 state on those"
    for rule in RULES:
        errors = [error(rule, noise, scale) for scale in SCALES]
        errors += error(rule, real, 1.0), error(rule, real, 1.0, rounds_to_bfloat16=True)
        yield f"{rule}: {'  '.join(f'{each:.1%}' for each in errors)}"


def real_gradients(text: Text, steps: int) -> Gradients:
    run, recorded = Run(compose("muon"), text), []
    params = list(run.model.parameters())
    run.optimizer.register_step_pre_hook(lambda *_: recorded.append([p.grad for p in params]))
    for _ in range(steps):
        run.step()
    return recorded


def error(rule: str, grads: Gradients, scale: float, rounds_to_bfloat16: bool = False) -> float:
    expected = movement(rule, grads, scale, "auto")
    state = "bfloat16" if rounds_to_bfloat16 else "int8"
    return float((movement(rule, grads, scale, state) - expected).norm() / expected.norm())


def movement(rule: str, grads: Gradients, scale: float, state: str) -> Tensor:
    """Both runs get the same gradients, whatever their weights."""
    torch.manual_seed(0)
    model = ByteTransformer()
    start = nn.utils.parameters_to_vector(model.parameters()).detach()
    section = {"optimizer_type": rule, "max_grad_norm": 0, "weight_decay": 0}
    section |= {"learning_rate": 1e-3 / scale, "momentum": 0.9} if rule == "sgd" else {}
    section |= {"eps": 1e-8 * min(scale, 1)} if rule not in ("sgd", "lion") else {}
    optimizer = build_optimizer(
        model, section | {"state_dtype": "int8" if state == "int8" else "auto"}
    )
    for step in grads:
        for param, grad in zip(model.parameters(), step, strict=True):
            param.grad = grad * scale
        optimizer.step()
        for held in optimizer.state.values() if state == "bfloat16" else ():
            for moment in (tensor for tensor in held.values() if tensor.ndim):
                moment.copy_(moment.bfloat16())
    return nn.utils.parameters_to_vector(model.parameters()).detach() - start


def loss_runs(
    text: Text, steps: int, seeds: Sequence[int]
) -> Iterator[tuple[tuple[str, str], list[History]]]:
    length = f"scheduler.num_training_steps={steps}"
    for rule in ("adamw", "muon"):
        states = {"float32": [], "int8": [INT8]}
        if rule == "adamw":
            states["int8, float32 embeddings"] = [INT8, FLOAT_TABLES]
        if rule == "adamw" and importlib.util.find_spec("bitsandbytes"):
            ours = compose(rule).optimizer
            states["bitsandbytes"] = [
                "optimizer.optimizer_type=bitsandbytes.optim.AdamW8bit",
                f"optimizer.args={{betas: {list(ours.betas)}}}",
            ]
        for state, keys in states.items():
            configs = (compose(rule, [length, *keys, f"seed={seed}"]) for seed in seeds)
            yield (rule, state), [train(cfg, text, f"{rule}, {state}") for cfg in configs]


def plot(runs: dict[tuple[str, str], list[History]]) -> Figure:
    figure = Figure(figsize=(10, 3.6), dpi=100, layout="constrained")
    for axes, rule in zip(figure.subplots(1, 2), ("adamw", "muon"), strict=True):
        own = {state: histories for (name, state), histories in runs.items() if name == rule}
        for index, (state, histories) in enumerate(own.items()):
            for history in histories:
                label = state if history is histories[0] else None
                points = history.steps[1:], history.losses[1:]
                axes.plot(*points, color=f"C{index}", linewidth=0.8, label=label)
        axes.set(title=rule, xlabel="steps", ylabel="held-out loss, nats per byte")
        axes.grid(alpha=0.3)
        axes.legend()
    return figure


if __name__ == "__main__":
    main()
