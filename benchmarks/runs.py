"""Training runs of the demo's model, each computed once. The training benchmarks share them."""

from __future__ import annotations

import argparse
import hashlib
import json
import math
import statistics
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf
from tqdm import trange

from optim_factory import load_config

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))

from byte_transformer import CONFIGS, Run, Text
from byte_transformer import WIDTH as WIDTH

Settings = dict[str, Any]
"""A whole config by dotted key, such as `optimizer.learning_rate`."""

TOTAL_STEPS = "scheduler.num_training_steps"
BATCH = "batch_size_per_gpu"
RECIPE = CONFIGS / "pretrain.yaml"
HELD_OUT_WINDOWS = 512


class Runs:
    """Final held-out losses, kept in a file by their settings, so that a sweep can be continued."""

    def __init__(self, file: Path, text: Path | None = None) -> None:
        self.file, self.text = file, Text(text, HELD_OUT_WINDOWS)
        self.text_id = hashlib.sha256(bytes(self.text.held_out.flatten().tolist())).hexdigest()[:8]
        file.parent.mkdir(parents=True, exist_ok=True)
        file.touch()
        records = map(json.loads, file.read_text().splitlines())
        self.losses = {_key(record["run"]): record["loss"] for record in records}

    def loss(self, settings: Settings, width: int) -> float:
        """The loss after the last step; infinite if the run diverged."""
        identity = {**settings, "model_width": width, "text": self.text_id}
        if (key := _key(identity)) not in self.losses:
            run = self._start(settings, width)
            label = f"run {len(self.losses) + 1}"
            for _ in trange(settings[TOTAL_STEPS], desc=label, leave=False, disable=None):
                run.step()
            loss = run.held_out_loss()
            self.losses[key] = math.inf if math.isnan(loss) else loss
            with self.file.open("a") as file:
                print(json.dumps({"loss": self.losses[key], "run": identity}), file=file)
        return self.losses[key]

    def step_seconds(
        self, contenders: Mapping[str, Settings], width: int, steps: int
    ) -> dict[str, float]:
        """The median CPU time of a whole step. The contenders take turns, one step each."""
        runs = {name: self._start(settings, width) for name, settings in contenders.items()}
        seconds: dict[str, list[float]] = {name: [] for name in runs}
        for _ in range(steps):
            for name, run in runs.items():
                start = time.process_time()
                run.step()
                seconds[name].append(time.process_time() - start)
        return {name: statistics.median(values) for name, values in seconds.items()}

    def _start(self, settings: Settings, width: int) -> Run:
        overrides = [f"{key}={json.dumps(value)}" for key, value in settings.items()]
        return Run(load_config(overrides=overrides), self.text, width)


@contextmanager
def command(
    parser: argparse.ArgumentParser, argv: list[str] | None, *, steps: int, batch: int
) -> Iterator[tuple[argparse.Namespace, Runs]]:
    """Adds the options that the benchmarks share, and ends bad input with a message."""
    parser.add_argument("--steps", type=int, default=steps, help="the length of a run")
    parser.add_argument("--batch", type=int, default=batch, help="windows of text in a step")
    parser.add_argument("--text", type=Path, help="default: the standard library's source")
    parser.add_argument("--out", type=Path, default=Path("out"), help="for runs.jsonl and plots")
    args = parser.parse_args(argv)
    if args.steps < 1:
        parser.error("--steps must be positive")
    try:
        yield args, Runs(args.out / "runs.jsonl", args.text)
    except (OSError, ValueError) as error:
        parser.exit(2, f"error: {error}\n")


def read_settings(path: Path) -> Settings:
    """The `optimizer` and `scheduler` sections of a YAML file."""
    load_config(path)  # Its errors name the file and the key.
    tree = OmegaConf.to_container(OmegaConf.load(path), resolve=True)
    sections = ("optimizer", "scheduler")
    return {
        f"{name}.{key}": value for name in sections for key, value in tree.get(name, {}).items()
    }


def spread(values: Sequence[float], form: str) -> str:
    return f"{statistics.fmean(values):{form}} ({min(values):{form}} to {max(values):{form}})"


def _key(identity: Settings) -> str:
    return json.dumps(identity, sort_keys=True)
