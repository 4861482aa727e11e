"""Runs a trainer example, and repeats the run with nothing but torch."""

import contextlib
import importlib
import math
import runpy
import sys
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from optim_factory import load_config

EXAMPLES = Path(__file__).parents[2] / "examples"
sys.path.insert(0, str(EXAMPLES / "trainers"))
toy = importlib.import_module("toy")

UPDATES, WARMUP, LIMIT = 32, 3, 8.0
HALFWAY = {"transformers": "checkpoint-16", "accelerate": "epoch-1", "lightning": "epoch=1.ckpt"}
# Adam and Muon hide the gradients' scale, so only SGD shows how they were clipped.
SGD = ["optimizer.optimizer_type=sgd", "optimizer.momentum=0.5"]


@dataclass
class Run:
    start: dict = field(default_factory=dict)
    weights: dict = field(default_factory=dict)
    batches: list = field(default_factory=lambda: [[]])
    """The forward passes of each update."""
    rates: list = field(default_factory=list)
    kernels: dict = field(default_factory=dict)


def config(*overrides):
    return load_config(EXAMPLES / "trainers" / "toy.yaml", overrides=overrides)


def example(trainer):
    return importlib.import_module(f"with_{trainer}")


@contextlib.contextmanager
def watching():
    """Records what the toy model is fed, and the rate of each update."""
    run, forward = Run(), toy.Regressor.forward

    def recording(model, inputs, labels):
        run.start = run.start or {name: t.clone() for name, t in model.state_dict().items()}
        run.weights = model.state_dict()
        run.batches[-1].append((inputs, labels))
        return forward(model, inputs, labels)

    def before_update(optimizer, *_):
        run.rates.append(optimizer.param_groups[0]["lr"])

    def after_update(optimizer, *_):
        run.kernels = getattr(optimizer, "kernels", {})
        run.batches.append([])

    with (
        mock.patch.object(toy.Regressor, "forward", recording),
        register_optimizer_step_pre_hook(before_update),
        register_optimizer_step_post_hook(after_update),
    ):
        yield run


def watch(train, *args):
    with watching() as run:
        train(*args)
    return run


def run_script(trainer, *argv):
    script = str(EXAMPLES / "trainers" / f"with_{trainer}.py")
    with mock.patch.object(sys, "argv", [script, *argv]):
        return watch(runpy.run_path, script, None, "__main__")


def cosine(t, updates=UPDATES):
    if t < WARMUP:
        return 0.05 * (t + 1) / (WARMUP + 1)
    return 0.05 * (0.1 + 0.45 * (1 + math.cos(math.pi * (t - WARMUP) / (updates - WARMUP))))


def assert_equals_torch_sgd(*ranks):
    """The ranks' runs against torch's SGD in float64, on the curve and clipped once."""
    model = toy.Regressor().double()
    model.load_state_dict(ranks[0].start)
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.5)
    norms = []
    for t in range(UPDATES):
        batches = [batch for run in ranks for batch in run.batches[t]]
        inputs, labels = (torch.cat(part).double() for part in zip(*batches, strict=True))
        assert len(inputs) == 16
        optimizer.zero_grad()
        model(inputs, labels)["loss"].backward()
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), LIMIT))
        optimizer.param_groups[0]["lr"] = cosine(t)
        optimizer.step()
    assert max(norms) > LIMIT > min(norms) > 1, "Neither no clipping nor a trainer's would pass."
    for run in ranks:
        torch.testing.assert_close(
            run.rates, [cosine(t) for t in range(UPDATES)], rtol=1e-9, atol=0
        )
        torch.testing.assert_close(
            run.weights, model.state_dict(), check_dtype=False, rtol=0, atol=1e-4
        )


def assert_resumed_exactly(resumed, whole):
    assert resumed.rates == whole.rates[UPDATES // 2 :]
    torch.testing.assert_close(resumed.weights, whole.weights, rtol=0, atol=0)


def loss_of(weights):
    model = toy.Regressor()
    model.load_state_dict(weights)
    return model(**torch.utils.data.default_collate(toy.samples()))["loss"].item()
