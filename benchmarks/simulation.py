"""A simulation: the real planner on large models, timed from stated link and GEMM rates.

    python -m benchmarks.simulation [tokens_per_rank=8192] [ranks=[8,128]] ...

Only the planning time is measured. No tensor is allocated and no process is started.
"""

import math
import sys
import time
from collections import Counter
from dataclasses import dataclass, field
from types import SimpleNamespace

import torch
from omegaconf import OmegaConf

from optim_factory.distributed.exchange import routes
from optim_factory.distributed.layouts import Layouts
from optim_factory.distributed.owners import Matrices, plan_exchange
from optim_factory.plan import MatrixView
from optim_kernels.backends.portable.backend import Backend
from optim_kernels.newton_schulz.iteration import NewtonSchulz

DEVICE = torch.device("cuda")


@dataclass
class Settings:
    """The rates are round figures for H100 nodes, in FLOP/s and bytes/s for one rank."""

    models: list[str] = field(default_factory=lambda: list(MODELS))
    ranks: list[int] = field(default_factory=lambda: [8, 32, 128, 1024])
    shard_over: int = 128  # More ranks than this are replicas (HSDP).
    tokens_per_rank: int = 16384
    training_flops: float = 400e12
    gemm_flops: float = 600e12
    memory_bytes: float = 2.5e12
    node_size: int = 8
    within_node_bytes: float = 300e9
    between_nodes_bytes: float = 45e9
    collective_seconds: float = 100e-6


@dataclass
class Model:
    layers: int
    matrices: list[tuple[int, ...]]  # Of one layer; three sizes are a stack of experts.
    embeddings: int
    active_experts: int = 0

    def parameters(self, active=False):
        sizes = (
            math.prod(shape[-2:]) * self.active_experts
            if active and len(shape) == 3
            else math.prod(shape)
            for shape in self.matrices
        )
        return self.layers * sum(sizes) + self.embeddings


def _layer(width, queries, keys, hidden, *stack):
    attention = [(queries, width), (keys, width), (keys, width), (width, queries)]
    return [*attention, (*stack, hidden, width), (*stack, hidden, width), (*stack, width, hidden)]


MODELS = {
    "8B": Model(32, _layer(4096, 4096, 1024, 14336), 2 * 128256 * 4096),
    "70B": Model(80, _layer(8192, 8192, 1024, 28672), 2 * 128256 * 8192),
    "235B MoE": Model(94, _layer(4096, 8192, 512, 1536, 128), 2 * 151936 * 4096, 8),
}


def plan(model, size, shards):
    """All that one rank does at its first step: layouts, owners, and its own routes."""
    layouts, ns = Layouts(size), NewtonSchulz.of(5, "default", "gram", None)
    mesh = tuple(range(size)), (size // shards, shards), (None, (0, 1))
    params = {
        f"{layer}.{index}": Matrices(
            shape,
            MatrixView(1, stacked=True) if len(shape) == 3 else MatrixView(),
            ns,
            layouts.on_mesh(shape, *mesh),
        )
        for layer in range(model.layers)
        for index, shape in enumerate(model.matrices)
    }
    exchange = plan_exchange(params, Backend(DEVICE))
    for each in exchange.rounds:
        routes(each, SimpleNamespace(rank=0, size=size, device=DEVICE), exchange.cap)
    return exchange


def bucket_seconds(round, shifts, itemsize, rates):
    """A bucket takes as long as its busiest link. Either direction moves the same pairs."""
    grid, links = round.grid, Counter()
    for task in round.tasks:
        row = grid.position[task.owner][0]
        for shift in shifts:
            holders = grid.ranks[(row + shift) % grid.replicas]
            for part in task.parts:
                if (holder := holders[part.shard]) != task.owner:
                    near = holder // rates.node_size == task.owner // rates.node_size
                    links["owner", task.owner, near] += part.numel
                    links["holder", holder, near] += part.numel
    speed = {True: rates.within_node_bytes, False: rates.between_nodes_bytes}
    busiest = max((n * itemsize / speed[near] for (*_, near), n in links.items()), default=0)
    return rates.collective_seconds + busiest


def muon_seconds(exchange, size, rates):
    """Plays the matrix path: a bucket starts once every rank and the wire are ready."""
    clocks, wire = [0.0] * size, 0.0

    def compute(tasks, not_before=0.0):
        clocks[:] = [max(clock, not_before) for clock in clocks]
        for task in tasks:
            clocks[task.owner] += 2 * task.cost / rates.gemm_flops

    def send(round, shifts, dtype):
        nonlocal wire
        wire = max(wire, *clocks) + bucket_seconds(round, shifts, dtype.itemsize, rates)
        return wire

    gathers = (send(each, range(1), each.inbound) for each in exchange.rounds)
    arriving, returning = next(gathers, None), 0.0
    compute(exchange.resident)
    for each in exchange.rounds:
        arrived, arriving = arriving, next(gathers, None)
        compute(each.tasks, arrived)
        for shifts in each.outbound_shifts(exchange.cap):
            previous, returning = returning, send(each, shifts, each.outbound)
            compute((), previous)
    return max(wire, *clocks)


def simulate(name, size, rates):
    model, shards = MODELS[name], min(size, rates.shard_over)
    start = time.perf_counter()
    exchange = plan(model, size, shards)
    planning = time.perf_counter() - start
    loads = exchange.loads(size)
    tasks = [*exchange.resident, *(task for each in exchange.rounds for task in each.tasks)]
    work = [load.multiply_adds for load in loads]
    bound = max(sum(work) / size, *(task.cost / task.block.count for task in tasks))

    # AdamW with its norm moves 32 bytes for each float32 weight; Muon's passes count the same.
    adamw = 32 * model.parameters() / shards / rates.memory_bytes
    training = 6 * model.parameters(active=True) * rates.tokens_per_rank / rates.training_flops
    extra = muon_seconds(exchange, size, rates)
    return {
        "model": name,
        "ranks": size,
        "planning s": f"{planning:.2f}",
        "busiest / bound": f"{max(work) / bound:.2f}",
        "most GB sent": f"{max(load.bytes_sent for load in loads) / 1e9:.2f}",
        "compute ms": f"{2e3 * max(work) / rates.gemm_flops:.0f}",
        "with exchange ms": f"{1e3 * extra:.0f}",
        "overhead": f"{extra / (training + adamw):.1%}",
    }


def main(overrides):
    merged = OmegaConf.merge(OmegaConf.structured(Settings), OmegaConf.from_dotlist(overrides))
    settings = OmegaConf.to_object(merged)
    rows = [simulate(name, size, settings) for name in settings.models for size in settings.ranks]
    for cells in (rows[0], ["---"] * len(rows[0]), *(row.values() for row in rows)):
        print("|", " | ".join(map(str, cells)), "|")


if __name__ == "__main__":
    main(sys.argv[1:])
