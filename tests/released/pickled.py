"""Whole objects that commit a236ec6 pickled, with every feature that puts a class into a pickle.

`python -m tests.released.pickled OUT.pt`, with that release on the path, records them.
"""

import os
import sys

import torch

from optim_factory import (
    AdamW,
    Muon,
    build_optimizer,
    build_scheduler,
    explain,
    load_config,
    registered_optimizers,
    registered_schedulers,
)
from tests.released.runs import SAVED_AT, STEPS, Run, model_of

LINEAR = {"scheduler_type": "linear", "num_warmup_steps": 1, "num_training_steps": 8}
GROUPS = [
    {"name": "late", "include": ["2."], "start_step": 4, "lr_scale": 2.0},
    {
        "name": "early",
        "include": ["3."],
        "stop_step": 4,
        "scheduler": {"scheduler_type": "constant"},
    },
]
RECIPE = {
    "learning_rate": 0.01,
    "max_grad_norm": 8.0,
    "lr_groups": GROUPS,
    "lr_scaling_plan": [{"match": "0", "scale": 0.5}],
    "skip_spikes": {"window": 4},
    "weight_average": {"decay": 0.9},
    "track_stats": True,
}
MATRICES = {"splits": [{"match": "1.weight", "sizes": [4, 9]}], "width": {"base": 3, "model": 6}}
RAMPS = {"ramps": {"betas.0": [[0, 0.5], [6, 0.9]]}}
CASES = {
    "adamw": (RECIPE, LINEAR | RAMPS),
    "muon": (RECIPE | MATRICES | {"optimizer_type": "muon"}, LINEAR | {"hold_on_skip": True}),
    "normuon": ({"optimizer_type": "normuon", "learning_rate": 0.01}, LINEAR),
    "lion": ({"optimizer_type": "lion", "learning_rate": 0.01}, LINEAR),
    "adafactor": ({"optimizer_type": "adafactor", "learning_rate": 0.01}, LINEAR),
    "torch": (RECIPE | {"optimizer_type": "torch.optim.Adam"}, LINEAR | RAMPS),
    "AdamW": (AdamW, LINEAR),
    "Muon": (Muon, LINEAR),
}


def run_of(case):
    keys, schedule = CASES[case]
    run = Run.__new__(Run)
    run.model = model_of()
    if isinstance(keys, dict):
        run.config = load_config({"optimizer": keys, "scheduler": schedule})
        run.optimizer = build_optimizer(run.model, run.config)
    else:
        run.config = load_config({"scheduler": schedule})
        run.optimizer = keys(run.model.parameters(), lr=0.01, max_grad_norm=8.0)
    run.scheduler = build_scheduler(run.optimizer, run.config)
    return run


def advance(run, start, stop):
    """`Run.until`, for a schedule that may hold at a skipped update."""
    for step in range(start, stop):
        counted, run.scheduler = run.scheduler, _At(step)
        run.until(step + 1).scheduler = counted
        counted.step()
    return run


class _At:
    def __init__(self, update):
        self.last_epoch = update

    def step(self):
        pass


def outcome(run):
    """The weights at the end, and then their average where one is kept."""
    found = [advance(run, SAVED_AT, STEPS + 1).weights()]
    if hasattr(run.optimizer, "ema_weights"):
        with run.optimizer.ema_weights():
            found.append(run.weights())
    return torch.stack(found)


def configs():
    found = {name: load_config({"optimizer_type": name}) for name in registered_optimizers()}
    for name in registered_schedulers():
        try:
            found[f"schedule {name}"] = load_config({"scheduler_type": name})
        except ValueError:  # It has a required key.
            continue
    trainer = {"output_dir": "out", "learning_rate": 3e-5, "lr_scheduler_type": "cosine"}
    return found | {"hf": load_config(trainer | {"max_steps": 9, "adam_beta2": 0.9})}


def plateau():
    config = load_config({"scheduler_type": "reduce_on_plateau", "patience": 1})
    optimizer = build_optimizer(model_of(), config)
    scheduler = build_scheduler(optimizer, config)
    for loss in (1.0, 2.0):
        scheduler.step(loss)
    return scheduler


if __name__ == "__main__":
    os.environ["OPTIM_KERNEL_ISA"] = "plain"
    stored = {
        "runs": {case: vars(advance(run_of(case), 0, SAVED_AT)) for case in CASES},
        "outcomes": {case: outcome(advance(run_of(case), 0, SAVED_AT)) for case in CASES},
        "configs": configs(),
        "plan": explain(model_of(), run_of("muon").config),
        "plateau": plateau(),
    }
    torch.save(stored, sys.argv[1])
