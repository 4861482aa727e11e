"""One rank of test_trainers.py's job: every example, whole and resumed."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
from accelerate.state import AcceleratorState

from tests.integrations.support import HALFWAY, SGD, config, example, watch

out, half = Path(sys.argv[1]), "batch_size_per_gpu=4"
runs = {}
for trainer, checkpoint in HALFWAY.items():
    train, folder = example(trainer).train, out / trainer
    runs[trainer, "sgd"] = watch(train, config(half, *SGD), folder / "sgd")
    runs[trainer, "whole"] = watch(train, config(half), folder / "whole")
    dist.barrier()
    runs[trainer, "resumed"] = watch(train, config(half), folder, folder / "whole" / checkpoint)
    AcceleratorState._reset_state(reset_partial_state=True)
torch.save(runs, out / f"rank{dist.get_rank()}.pt")
dist.barrier()
