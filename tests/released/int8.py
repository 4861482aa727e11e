"""A run of commit a236ec6 with tensors that are large enough for its 8-bit state, format 3.

`python -m tests.released.int8 OUT.zip`, with that release on the path, records it.
"""

import shutil
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from torch import nn

from optim_factory import build_optimizer, build_scheduler, load_config
from tests.released.record import dcp_state
from tests.released.runs import SAVED_AT, STEPS, Run

FORMS = ("nested", "flat", "bare")


class Int8Run(Run):
    """Both of its weights have rows that end in part of a block."""

    def __init__(self, wrap=lambda model: model, **keys):
        model = nn.Sequential(nn.Linear(100, 41), nn.Conv1d(15, 92, 3, bias=False))
        for param in model.parameters():
            nn.init.zeros_(param)
        self.model, keys = wrap(model), {"state_dtype": "int8", "max_grad_norm": 0, **keys}
        schedule = {"scheduler_type": "constant"}
        self.config = load_config({"optimizer": keys, "scheduler": schedule})
        self.optimizer = build_optimizer(self.model, self.config)
        self.scheduler = build_scheduler(self.optimizer, self.config)


def record(folder):
    run = Int8Run().until(SAVED_AT)
    for form in FORMS:
        dcp.save(dcp_state(run, form), checkpoint_id=folder / form)
    run.model.zero_grad()
    stored = {
        "checkpoint": {name: part.state_dict() for name, part in run.parts().items()},
        "pickles": run.parts(),
        "start": run.weights(),
        "end": Int8Run().until(STEPS).weights(),
    }
    torch.save(stored, folder / "run.pt")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        record(Path(name))
        shutil.make_archive(str(Path(sys.argv[1]).with_suffix("")), "zip", name)
