"""The step on 3,000 small tensors, where the host's work is nearly all of it.

    python -m benchmarks.host_time                                      # beside torch
    torchrun --standalone --nproc-per-node 2 -m benchmarks.host_time    # DTensors beside plain ones

A turn is the mean of 30 steps, so it includes the garbage collector's pauses.
"""

import statistics
import time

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


def torchs(model):
    params = list(model.parameters())
    optimizer = torch.optim.AdamW(params, fused=True)
    return lambda: (nn.utils.clip_grad_norm_(params, 1.0), optimizer.step())


def turn(step):
    start = time.perf_counter()
    for _ in range(STEPS):
        step()
    return (time.perf_counter() - start) / STEPS


def race(steps):
    """One line for each step function: its time, and the ratio to the first function's time."""
    for step in steps.values():
        step()
    turns = [list(map(turn, steps.values())) for _ in range(ROUNDS)]
    for index, name in enumerate(steps):
        seconds = statistics.median(each[index] for each in turns)
        low, *_, high = ratios = sorted(each[index] / each[0] for each in turns)
        ratio = statistics.median(ratios)
        spread = f"{ratio:.3f} ({low:.3f} to {high:.3f}), or {1 / ratio:.2f}× as fast"
        yield f"{name:28} {1e3 * seconds:7.2f} ms  {spread}"


def beside_torch():
    steps = {"torch: clip, fused AdamW": torchs(make_model())}
    steps |= {rule: ours(rule, make_model()) for rule in ("adamw", "muon", "lion", "lamb")}
    print(*race(steps), sep="\n")


def sharded():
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
    sharded() if dist.is_torchelastic_launched() else beside_torch()
