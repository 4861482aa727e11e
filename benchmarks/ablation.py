"""What each part of the pre-training recipe adds: the final loss without it, seed by seed."""

from __future__ import annotations

import argparse

from benchmarks.runs import BATCH, RECIPE, TOTAL_STEPS, Settings, command, read_settings, spread

GROUPS = "optimizer.lr_groups"


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, default=64)
    parser.add_argument("--seeds", type=int, nargs="+", default=(1, 2, 3))
    with command(parser, argv, steps=320, batch=16) as (args, runs):
        recipe = read_settings(RECIPE) | {TOTAL_STEPS: args.steps, BATCH: args.batch}

        def losses(settings: Settings) -> list[float]:
            return [runs.loss(settings | {"seed": seed}, args.width) for seed in args.seeds]

        whole = losses(recipe)
        print(f"the recipe: {spread(whole, '.3f')}")
        for part, change in removals(recipe).items():
            rises = [a - b for a, b in zip(losses(recipe | change), whole, strict=True)]
            print(f"without {part}: {spread(rises, '+.3f')}")


def removals(recipe: Settings) -> dict[str, Settings]:
    """Each part, and the change that puts tuned plain Muon's settings in its place."""
    groups = recipe[GROUPS]
    return {
        "normuon": {"optimizer.optimizer_type": "muon"},
        "cautious weight decay": {
            "optimizer.cautious_weight_decay": False,
            "optimizer.weight_decay": 0.1,
        },
        "AdamW's own weight decay": {"optimizer.adamw_weight_decay": None},
        "groups by role": {GROUPS: [group for group in groups if "roles" not in group]},
        "groups by name": {GROUPS: [group for group in groups if "roles" in group]},
    }


if __name__ == "__main__":
    main()
