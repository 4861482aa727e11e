"""Trains a byte-level transformer from YAML files, with AdamW and then with Muon."""

from __future__ import annotations

import argparse
from pathlib import Path

from byte_transformer import OPTIMIZERS, ByteTransformer, History, Text, compose, train
from matplotlib.figure import Figure

from optim_factory import explain


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", help="for both runs: optimizer.weight_decay=0")
    parser.add_argument("--text", type=Path, help="default: the standard library's source")
    parser.add_argument("--out", type=Path, default=Path("out"), help="the folder for the plot")
    args = parser.parse_intermixed_args(argv)

    histories = {}
    try:
        text = Text(args.text)
        configs = {name: compose(name, args.overrides) for name in OPTIMIZERS}
        plans = {name: explain(ByteTransformer(), cfg) for name, cfg in configs.items()}
        args.out.mkdir(parents=True, exist_ok=True)
        for name, cfg in configs.items():
            print(f"\nbase.yaml + {name}.yaml\n\n{plans[name]}\n", flush=True)
            histories[name] = train(cfg, text, name)
    except (OSError, ValueError) as error:
        parser.exit(2, f"error: {error}\n")

    print("\nHeld-out loss in nats per byte")
    for name, run in histories.items():
        print(f"{name:6}{run.losses[0]:.3f} -> {run.losses[-1]:.3f} in {run.seconds[-1]:.0f} s")
    plot(histories).savefig(args.out / "demo.png")
    print(f"Saved {args.out / 'demo.png'}")


def plot(histories: dict[str, History]) -> Figure:
    figure = Figure(figsize=(10, 4), dpi=120, layout="constrained")
    loss, rate = figure.subplots(1, 2)
    for name, run in histories.items():
        # The untrained model's loss would squash the rest of the curve.
        label = f"{name}: {run.losses[-1]:.3f}"
        loss.plot(run.steps[1:], run.losses[1:], marker=".", label=label)
        rate.plot(run.rates, label=name)
    loss.set(title="Held-out loss", xlabel="step", ylabel="nats per byte")
    rate.set(title="Learning rate", xlabel="step", ylim=(0, None))
    for axes in (loss, rate):
        axes.grid(alpha=0.3)
        axes.legend()
    return figure


if __name__ == "__main__":
    main()
