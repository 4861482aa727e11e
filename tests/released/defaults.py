"""Runs of commit a236ec6 that rested on a default which has since changed.

`python -m tests.released.defaults OUT.zip`, with that release on the path, records them.
"""

import os
import shutil
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp

from optim_factory import AdamW, build_optimizer, build_scheduler, load_config, save_config
from tests.released.record import dcp_state
from tests.released.runs import SAVED_AT, STEPS, Run, model_of

RATE = {"learning_rate": 0.01, "eps": 1e-3}
CASES = {
    "bfloat16": (torch.bfloat16, RATE),
    "float16": (torch.float16, RATE),
    "format 2": (torch.bfloat16, RATE | {"optimizer_type": "muon", "weight_average": {}}),
    "format 3": (torch.bfloat16, RATE | {"state_dtype": "int8"}),
    "dmuon": (torch.float32, {"optimizer_type": "dmuon", "learning_rate": 1e-5, "eps": 0.1}),
    "class": (torch.float32, {"optimizer_type": "torch.optim.Adadelta"}),
    "AdamW": (torch.bfloat16, None),
}
SCHEDULE = {"scheduler_type": "linear", "num_training_steps": 8}


class Defaulted(Run):
    def __init__(self, case, config=None):
        dtype, keys = CASES[case]
        self.model = model_of(dtype)
        self.config = config or load_config({"optimizer": keys, "scheduler": SCHEDULE})
        if keys is None:
            self.optimizer = AdamW(self.model.parameters(), lr=0.01)
        else:
            self.optimizer = build_optimizer(self.model, self.config)
        self.scheduler = build_scheduler(self.optimizer, self.config)


def record(folder):
    os.environ["OPTIM_KERNEL_ISA"] = "plain"
    stored = {}
    for case in CASES:
        run = Defaulted(case).until(SAVED_AT)
        dcp.save(dcp_state(run, "nested"), checkpoint_id=folder / case)
        save_config(run.config, folder / f"{case}.yaml")
        stored[case] = {
            "checkpoint": {name: part.state_dict() for name, part in run.parts().items()},
            "pickles": {**Defaulted(case).until(SAVED_AT).parts(), "config": run.config},
            "weights": Defaulted(case).until(STEPS).weights(),
        }
    torch.save(stored, folder / "runs.pt")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        record(Path(name))
        shutil.make_archive(str(Path(sys.argv[1]).with_suffix("")), "zip", name)
