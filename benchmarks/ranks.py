"""A Muon step that ranks share, beside the same step with each rank doing all the work.

    torchrun --standalone --nproc-per-node 2 -m benchmarks.ranks [blocks=2] [rounds=21]

One thread for each rank. The contenders run in turn, and a step lasts until the last rank is done.
"""

import statistics
import sys
from dataclasses import dataclass

import torch
import torch.distributed as dist
from omegaconf import OmegaConf
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from benchmarks import shapes
from benchmarks.host_time import in_turns
from optim_factory import build_optimizer
from optim_factory.cli.bench import probes
from optim_kernels.backends.devices import default_device


@dataclass
class Settings:
    blocks: int = 2
    rounds: int = 21


def fsdp2(model):
    for layer in model.modules():
        if isinstance(layer, torch.nn.Linear):
            fully_shard(layer)
    return model


WRAPPERS = {"each rank alone": lambda model: model, "DDP": DistributedDataParallel, "FSDP2": fsdp2}


def contender(wrap, blocks, device):
    """The step, and the most memory that it took beside the weights, gradients and state."""
    torch.manual_seed(0)
    model = wrap(shapes.blocks(blocks).to(device))
    for param in model.parameters():
        param.grad = param.detach().clone()  # Random, and equal on every replica.
    optimizer = build_optimizer(model, {"optimizer_type": "muon"})
    optimizer.step()  # Allocates the state.

    def step():
        optimizer.step()
        dist.barrier()

    return step, probes.peak_bytes(step, device)[1]


def main(overrides):
    settings = OmegaConf.merge(OmegaConf.structured(Settings), OmegaConf.from_dotlist(overrides))
    torch.set_num_threads(1)
    device = default_device()
    if device.type != "cpu":
        torch.accelerator.set_device_index(dist.get_node_local_rank())
    dist.init_process_group(dist.get_default_backend_for_device(device))
    steps, peaks = {}, {}
    for name, wrap in WRAPPERS.items():
        steps[name], peaks[name] = contender(wrap, settings.blocks, device)
    results = list(in_turns(steps, lambda step: probes.clock(step, device), settings.rounds))
    if dist.get_rank() == 0:
        print(f"{dist.get_world_size()} ranks, {probes.describe_machine(device)}")
        for name, seconds, ratios in results:
            low, ratio, high = statistics.quantiles(ratios)
            spread, extra = f"{ratio:.3f}× (quartiles {low:.3f}, {high:.3f})", peaks[name] / 2**20
            print(f"{name:16} {1e3 * seconds:6.0f} ms  {spread}  extra {extra:.0f} MiB")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1:])
