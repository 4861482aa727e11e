"""Runs that commit 4223888 planned otherwise than today's code does.

`python -m tests.released.replanned OUT.zip`, with that release on the path, records them.
"""

import shutil
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp

from optim_factory import build_optimizer, build_scheduler
from tests.plan import toys
from tests.released.record import dcp_state
from tests.released.runs import SAVED_AT, STEPS, Run, model_of, sample

MUON = {"optimizer_type": "muon", "adamw_lr": 0.002}
CASES = {
    "a head leaves Muon": (toys.UNet, MUON),
    "depths change too": (toys.UNet, MUON | {"layer_decay": 0.5}),
    "more groups": (toys.VisionLanguage, {"layer_decay": 0.5}),
    "added while frozen": (model_of, MUON),
}
FORMS = ("nested", "bare")


class Replanned(Run):
    def __init__(self, case, wrap=lambda model: model, **keys):
        make, own = CASES[case]
        model = make()
        model.load_state_dict({name: sample(name, p.shape) for name, p in model.named_parameters()})
        self.model = wrap(model)
        later = [*model[1].parameters(), *model[0].parameters()] if make is model_of else []
        for param in later:
            param.requires_grad_(False)
        section = {"learning_rate": 0.01, "weight_decay": 0.1, "no_decay_1d": True, **own, **keys}
        cfg = {"optimizer": section, "scheduler": {"num_training_steps": 8}}
        self.optimizer = build_optimizer(self.model, cfg)
        if later:
            self.optimizer.add_param_group({"params": later})
            model.requires_grad_()
        self.scheduler = build_scheduler(self.optimizer, cfg)


def record(folder):
    stored = {}
    for case in CASES:
        run = Replanned(case).until(SAVED_AT)
        for form in FORMS:
            dcp.save(dcp_state(run, form), checkpoint_id=folder / f"{case} {form}")
        saved = {name: part.state_dict() for name, part in run.parts().items()}
        stored[case] = saved, Replanned(case).until(STEPS).weights()
    torch.save(stored, folder / "runs.pt")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        record(Path(name))
        shutil.make_archive(str(Path(sys.argv[1]).with_suffix("")), "zip", name)
