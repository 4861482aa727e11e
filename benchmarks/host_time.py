"""The step on 3,000 small DTensors beside plain tensors. The host's work is nearly all of it.

    torchrun --standalone --nproc-per-node 2 -m benchmarks.host_time

A turn is the mean of 30 steps, so it includes the garbage collector's pauses.
"""

import gc
import statistics
import timeit

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

from benchmarks.shapes import SETS
from optim_factory import build_optimizer

STEPS, ROUNDS = 30, 7


def make_model(place=lambda tensor: tensor):
    torch.manual_seed(0)
    model = SETS["tiny"]()
    for module in model.modules():
        for name, param in module.named_parameters(recurse=False):
            module.register_parameter(name, placed := nn.Parameter(place(param.detach())))
            placed.grad = place(1e-3 * torch.randn_like(param))
    return model


def ours(rule, model):
    return build_optimizer(model, {"optimizer_type": rule}).step


def turn(step):
    return timeit.timeit(step, setup=gc.enable, number=STEPS) / STEPS


def in_turns(steps, clock, rounds):
    """Each step's name, its median seconds, and each round's ratio to the first step's time.

    Unlike `optim_factory.cli.bench.measure`, it makes the same number of calls on every rank.
    """
    turns = [list(map(clock, steps.values())) for _ in range(rounds)]
    for name, seconds in zip(steps, zip(*turns, strict=True), strict=True):
        ratios = [own / each[0] for own, each in zip(seconds, turns, strict=True)]
        yield name, statistics.median(seconds), ratios


def race(steps):
    for step in steps.values():
        step()
    for name, seconds, ratios in in_turns(steps, turn, ROUNDS):
        ratio = statistics.median(ratios)
        spread = f"({min(ratios):.3f} to {max(ratios):.3f}), or {1 / ratio:.2f}× as fast"
        yield f"{name:28} {1e3 * seconds:7.2f} ms  {ratio:.3f} {spread}"


def main():
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for rule in ("adamw", "muon"):
        shards = make_model(lambda tensor: distribute_tensor(tensor, mesh, [Shard(0)]))
        lines = list(race({rule: ours(rule, make_model()), "as DTensors": ours(rule, shards)}))
        if dist.get_rank() == 0:
            print(*lines, sep="\n")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
