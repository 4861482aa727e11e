"""Bytes a parameter on each rank after a backward pass: weights, gradients and optimizer state.

Run it alone, or under `torchrun --standalone --nproc-per-node 2 -m benchmarks.memory` for FSDP2
and, where it is installed, DeepSpeed.
"""

from __future__ import annotations

import contextlib
import gc
import importlib.util
import os
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from optim_factory import build_optimizer
from optim_factory.integrations.deepspeed import initialize

WIDTH, DEPTH = 512, 8
RULES = ("adamw", "muon", "lion", "adafactor")
FORMS = (
    (torch.float32, "native", "auto"),
    (torch.float32, "native", "int8"),
    (torch.bfloat16, "master", "auto"),
    (torch.bfloat16, "master", "int8"),
    (torch.bfloat16, "stochastic", "auto"),
    (torch.bfloat16, "stochastic", "int8"),
)


def main() -> None:
    if is_distributed := "RANK" in os.environ:
        dist.init_process_group("gloo")
    for line in sharded() if is_distributed else alone():
        if not (is_distributed and dist.get_rank()):
            print(line, flush=True)


def alone(wrap: Callable[[nn.Module], nn.Module] = lambda model: model) -> Iterator[str]:
    for dtype, precision, state_dtype in FORMS:
        keys = {"precision": precision, "state_dtype": state_dtype}
        sizes = {
            rule: held_by(with_state, wrap, dtype, {"optimizer_type": rule, **keys})
            for rule in RULES
        }
        figures = ", ".join(f"{rule} {size:.2f}" for rule, size in sizes.items())
        yield f"{dtype} {precision}, state {state_dtype}: {figures}"


def sharded() -> Iterator[str]:
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    yield from (f"FSDP2, {line}" for line in alone(lambda model: fully_shard(model, mesh=mesh)))
    if importlib.util.find_spec("deepspeed"):
        # It would compile an all-reduce through shared memory.
        importlib.import_module("deepspeed.ops").__compatible_ops__["deepspeed_shm_comm"] = False
        for stage in (1, 2, 3):
            yield f"ZeRO {stage}, bfloat16: adamw {held_by(under_deepspeed, stage):.2f}"


def model_of(dtype: torch.dtype) -> nn.Module:
    return nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False, dtype=dtype) for _ in range(DEPTH)))


def with_state(wrap: Callable[[nn.Module], nn.Module], dtype: torch.dtype, section: Any) -> object:
    model = wrap(model_of(dtype))
    optimizer = build_optimizer(model, section)
    model(torch.ones(WIDTH, dtype=dtype)).sum().backward()
    optimizer.state  # noqa: B018 (Reading it allocates it. A step would add its scratch.)
    return model, optimizer, [param.grad for param in model.parameters()]


def under_deepspeed(stage: int) -> object:
    buckets = dict.fromkeys(("reduce_bucket_size", "allgather_bucket_size"), WIDTH)
    settings = {"zero_optimization": {"stage": stage, **buckets}, "bf16": {"enabled": True}}
    settings |= {"train_micro_batch_size_per_gpu": 1}
    cfg = {"scheduler": {"scheduler_type": "constant"}}
    engine = initialize(model_of(torch.bfloat16), cfg, config=settings)[0]
    for is_last in (False, True):
        engine.backward(engine(torch.ones(1, WIDTH, dtype=torch.bfloat16)).sum())
        if not is_last:
            engine.step()
    return engine, [param.grad for param in engine.parameters()]


def held_by(make: Callable[..., object], *arguments: object) -> float:
    """The storage that is alive with the result and was not before, for each weight."""
    before = _storages()
    result = make(*arguments)
    new = sum(storage.nbytes() for address, storage in _storages().items() if address not in before)
    del result
    return new / (DEPTH * WIDTH**2)


def _storages() -> dict[int, torch.UntypedStorage]:
    gc.collect()
    found = {}
    for tensor in (each for each in gc.get_objects() if type(each) in (Tensor, nn.Parameter)):
        with contextlib.suppress(RuntimeError):  # A sparse or undefined tensor has no storage.
            found[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
    return found


if __name__ == "__main__":
    main()
