"""One rank of test_two_ranks.py's job. It saves what each scenario did."""

import functools
import sys
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from accelerate import DistributedType
from accelerate.state import AcceleratorState
from transformers import TrainingArguments

from optim_factory import freeze
from tests.integrations.support import HALFWAY, SGD, Run, config, example, watch
from tests.integrations.test_accelerate import prepare_at_once
from tests.integrations.test_lightning import Task, fit
from tests.versions import is_before

HALF_A_BATCH = "batch_size_per_gpu=4"
OUT = Path(sys.argv[1])


def whole_and_resumed(train, folder, halfway):
    whole = train(config(HALF_A_BATCH), folder / "whole")
    dist.barrier()
    return whole, train(config(HALF_A_BATCH), folder, folder / "whole" / halfway)


def under_fsdp2(*args):
    """The Trainer example, sharded. Accelerate allows that only on accelerators: force it."""
    initialize = AcceleratorState.__init__

    def as_on_an_accelerator(state, *args, fsdp_plugin=None, **kwargs):
        initialize(state, *args, **kwargs)
        if fsdp_plugin:
            state.distributed_type, state.fsdp_plugin = DistributedType.FSDP, fsdp_plugin

    sharding = {"state_dict_type": "SHARDED_STATE_DICT", "auto_wrap_policy": "NO_WRAP"}
    arguments = functools.partial(TrainingArguments, fsdp=True, fsdp_config=sharding)
    with (
        mock.patch.object(AcceleratorState, "__init__", as_on_an_accelerator),
        mock.patch.object(example("transformers"), "TrainingArguments", arguments),
    ):
        model = example("transformers").train(*args)
    return Run(weights={name: shard.full_tensor() for name, shard in model.state_dict().items()})


class Frozen(Task):
    def __init__(self, cfg):
        super().__init__(cfg)
        freeze(self, cfg)


runs = {}
for trainer, halfway in HALFWAY.items():
    train = functools.partial(watch, example(trainer).train)
    runs[trainer, "sgd"] = train(config(HALF_A_BATCH, *SGD), OUT / trainer / "sgd")
    runs[trainer] = whole_and_resumed(train, OUT / trainer, halfway)
    AcceleratorState._reset_state(reset_partial_state=True)

runs["at once"] = watch(prepare_at_once, config(HALF_A_BATCH))
AcceleratorState._reset_state(reset_partial_state=True)
if not is_before("transformers", "5"):
    runs["fsdp2"] = whole_and_resumed(under_fsdp2, OUT / "fsdp2", HALFWAY["transformers"])
head_only = ["optimizer.train_action_expert_only=true", "optimizer.action_lr_keywords=[head]"]
runs["frozen"] = fit(Frozen, config(*SGD, *head_only), devices=2)
torch.save(runs, OUT / f"rank{dist.get_rank()}.pt")
dist.barrier()
