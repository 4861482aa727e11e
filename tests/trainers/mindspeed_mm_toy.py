"""A toy mixture of experts for MindSpeed-MM's registries. Importing this adapts it to the CPU."""

import runpy
import sys
from typing import NamedTuple
from unittest import mock

import torch
import torch.distributed as dist
from mindspeed_mm.fsdp.distributed import fully_shard_parallel
from mindspeed_mm.fsdp.train import train_engine
from mindspeed_mm.fsdp.utils.register import data_register, model_register
from torch import nn
from torch.distributed.nn import all_reduce
from torch.nn.parallel import DistributedDataParallel

from tests.trainers import support

MODELS = []


def nothing(*_, **__):
    pass


torch.accelerator.set_device_index = train_engine.report_memory = nothing
torch.cpu.manual_seed = torch.cpu.manual_seed_all = torch.cpu.empty_cache = nothing
fully_shard_parallel.DDP = lambda model, device_ids, **keys: DistributedDataParallel(model, **keys)
if not dist.is_initialized():
    dist.init_process_group("gloo")


class Experts(nn.Module):
    """Every token visits every expert, so that no kernel for sorting tokens is needed."""

    def __init__(self):
        super().__init__()
        self.up_proj = nn.Parameter(torch.randn(4, 16, 24) / 4)
        self.down_proj = nn.Parameter(torch.randn(4, 24, 16) / 4)

    def forward(self, hidden, scores):
        return mixture(hidden, scores, self.up_proj, self.down_proj)

    def ep_forward(self, hidden, scores, ep_group, ep_plan):
        rank, size = ep_group.rank(), ep_group.size()

        def gathered(tensor):
            parts = [tensor * (each == rank) for each in range(size)]
            return all_reduce(torch.cat(parts), group=ep_group)

        weights = self.up_proj.to_local(), self.down_proj.to_local()
        own = mixture(gathered(hidden), gathered(scores).chunk(size, 1)[rank], *weights)
        return all_reduce(own, group=ep_group).chunk(size)[rank]


def mixture(hidden, scores, up, down):
    return (((hidden @ up).tanh() @ down) * scores.T[..., None]).sum(0).contiguous()


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.proj = nn.Linear(16, 16)
        self.gate = nn.Linear(16, 4, bias=False)
        self.experts = Experts()

    def forward(self, hidden):
        hidden = hidden + self.proj(hidden).tanh()
        return hidden + self.experts(hidden, self.gate(hidden).softmax(-1))


class Output(NamedTuple):
    loss: torch.Tensor


@model_register.register("toy")
class Model(nn.Module):
    overflow_at = None
    """The forward pass, counted from 1, whose gradient is infinite."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embedding = nn.Embedding(101, 16)
        self.layers = nn.ModuleList(Block() for _ in range(2))
        self.unused = nn.LayerNorm(16)  # As a vision tower is, on text alone.
        self.output_layer = nn.Linear(16, 101)
        self.passes = 0

    @classmethod
    def from_pretrained(cls, _):
        MODELS.append(cls())
        return MODELS[-1]

    _from_config = from_pretrained

    def forward(self, tokens, use_cache):
        hidden = self.embedding(tokens)
        for layer in self.layers:
            hidden = layer(hidden)
        loss = nn.functional.cross_entropy(
            self.output_layer(hidden).float(), (tokens * 3 + 1) % 101
        )
        self.passes += 1
        if self.passes == self.overflow_at:
            loss = support.with_overflow(loss, self.output_layer.bias)
        return Output(loss)


@data_register.register("toy")
class Tokens(list):
    def __init__(self, **_):
        generator = torch.Generator().manual_seed(0)
        super().__init__(torch.randint(101, (320,), generator=generator))

    def collate_fn(self, tokens):
        return {"tokens": torch.stack(tokens)}


def theirs(file):
    def start():
        runpy.run_module("mindspeed_mm.fsdp.train.trainer", run_name="__main__")

    with mock.patch.object(sys, "argv", ["trainer.py", file]):
        return support.run(start, MODELS)


def ours(*words):
    return support.run(lambda: support.command("mindspeed-mm", *words), MODELS)
