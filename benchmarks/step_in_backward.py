"""A whole training step under `step_in_backward`, over the time of the ordinary one.

    python -m benchmarks.step_in_backward [DEVICE]

The batch is short, so that the optimizer is a large share of the step. In the narrow model the
tensors are so small that the work on the host for each of them shows.
"""

import statistics
import sys

import torch
from torch import nn

from benchmarks.host_time import in_turns
from optim_factory import build_optimizer
from optim_factory.cli.bench.probes import clock

TOKENS, ROUNDS = 256, 7
MODELS = {"512 wide, 6 deep": (512, 6), "128 wide, 12 deep": (128, 12)}
FORMS = {"float32": (torch.float32, "auto"), "bfloat16, int8": (torch.bfloat16, "int8")}
CONTENDERS = {
    "ordinary": {},
    "clip_scope: parameter": {"clip_scope": "parameter"},
    "step_in_backward": {"step_in_backward": True},
}


def training_step(width, depth, dtype, device, section):
    torch.manual_seed(0)
    blocks = (nn.TransformerEncoderLayer(width, 4, 4 * width, 0.0) for _ in range(depth))
    model = nn.Sequential(*blocks).to(device, dtype)
    inputs, targets = torch.randn(2, 64, TOKENS // 64, width).to(device, dtype)
    optimizer = build_optimizer(model, section)

    def step():
        nn.functional.mse_loss(model(inputs), targets).backward()
        optimizer.step()
        optimizer.zero_grad()

    step()
    return step


def race(rule, model, form, device):
    dtype, state_dtype = FORMS[form]
    section = {"optimizer_type": rule, "state_dtype": state_dtype}
    steps = {
        name: training_step(*MODELS[model], dtype, device, section | keys)
        for name, keys in CONTENDERS.items()
    }
    (_, seconds, _), *others = in_turns(steps, lambda step: clock(step, device), ROUNDS)
    ratios = (f"{name} {statistics.median(each):.2f}×" for name, _, each in others)
    return f"{rule:6}{model:19}{form:15}{1e3 * seconds:7.0f} ms; {', '.join(ratios)}"


def main(device="cpu"):
    for rule in ("adamw", "muon"):
        for model in MODELS:
            for form in FORMS:
                print(race(rule, model, form, torch.device(device)), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
