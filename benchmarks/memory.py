"""Measured memory: what training holds, its peaks, and a fine-tune in the smallest setting.

`steady` counts the bytes a parameter after a backward pass: weights, gradients and optimizer state.
Under `torchrun --standalone --nproc-per-node 2 -m benchmarks.memory` it gives each rank's, for
FSDP2 and, where it is installed, DeepSpeed. `peaks` follows torch's allocator through each
operation. `finetune` runs examples/finetune.py, and gives the peak of the whole process.
"""

from __future__ import annotations

import argparse
import contextlib
import gc
import importlib.util
import itertools
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.profiler import record_function

from optim_factory import build_optimizer, load_config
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
FINETUNE = Path(__file__).parents[1] / "examples" / "finetune.py"


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "part", nargs="?", choices=("steady", "peaks", "finetune"), default="steady"
    )
    parser.add_argument("--depth", type=int, default=256, help="peaks: how many 512x512 matrices")
    parser.add_argument("--only", default="", help="a regex: only the rows whose label has it")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a hub name or a folder")
    parser.add_argument("--steps", type=int, default=30, help="finetune: the training steps")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    args = parser.parse_args(argv)
    if is_distributed := "RANK" in os.environ:
        dist.init_process_group("gloo")
    lines = {
        "steady": sharded() if is_distributed else alone(),
        "peaks": peaks(args.depth, args.only),
        "finetune": finetunes(args.model, args.steps, args.seeds, args.only),
    }
    for line in lines[args.part]:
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


def model_of(dtype: torch.dtype, depth: int = DEPTH) -> nn.Module:
    return nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False, dtype=dtype) for _ in range(depth)))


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


def step(optimizer: Any, _: Path) -> None:
    optimizer.step()


def resume(optimizer: Any, checkpoint: Path) -> None:
    optimizer.load_state_dict(torch.load(checkpoint))


def resume_mapped(optimizer: Any, checkpoint: Path) -> None:
    optimizer.load_state_dict(torch.load(checkpoint, map_location="cpu", mmap=True))


def ema_weights(optimizer: Any, _: Path) -> None:
    with optimizer.ema_weights():
        pass


class Setting(NamedTuple):
    """`optimizer` is a rule's name, or the path of a class that is built without the factory."""

    optimizer: str
    dtype: torch.dtype = torch.bfloat16
    keys: tuple[str, ...] = ()
    operation: Callable[[Any, Path], None] = step

    def __str__(self) -> str:
        dtype = str(self.dtype).removeprefix("torch.")
        return ", ".join((self.optimizer, dtype, *self.keys, self.operation.__name__))

    def build(self, model: nn.Module) -> Any:
        module, _, name = self.optimizer.rpartition(".")
        if module:
            return getattr(importlib.import_module(module), name)(model.parameters())
        return build_optimizer(model, load_config({}, overrides=self.overrides()))

    def overrides(self) -> list[str]:
        return [f"optimizer.{key}" for key in (f"optimizer_type={self.optimizer}", *self.keys)]


TORCH, BITSANDBYTES = "torch.optim.AdamW", "bitsandbytes.optim.AdamW8bit"
INT8 = ("state_dtype=int8",)
SMALLEST, AVERAGED = (*INT8, "step_in_backward=true"), (*INT8, "weight_average.decay=0.999")
PEAKS = (
    *(
        Setting(optimizer, dtype)
        for dtype in (torch.float32, torch.bfloat16)
        for optimizer in (TORCH, BITSANDBYTES, "adamw")
    ),
    Setting("adamw", keys=INT8),
    Setting("adamw", keys=SMALLEST),
    *(Setting("muon", keys=keys) for keys in ((), INT8, SMALLEST)),
    *(Setting("adafactor", keys=keys) for keys in ((), SMALLEST[1:])),
    *(Setting(rule, keys=(*INT8, "track_stats=true")) for rule in ("adamw", "muon")),
    Setting("adamw", keys=AVERAGED, operation=ema_weights),
    *(
        Setting(optimizer, keys=keys, operation=operation)
        for optimizer, keys in (
            (TORCH, ()),
            (BITSANDBYTES, ()),
            ("adamw", INT8),
            ("adamw", AVERAGED),
        )
        for operation in (resume, resume_mapped)
    ),
)
FINETUNES = (
    Setting(TORCH, torch.float32),
    Setting("adamw", keys=SMALLEST),
    Setting("muon", keys=SMALLEST),
)


def chosen(settings: Sequence[Setting], only: str) -> Iterator[Setting]:
    for setting in settings:
        is_there = setting.optimizer != BITSANDBYTES or importlib.util.find_spec("bitsandbytes")
        if is_there and re.search(only, str(setting)):
            yield setting


def peaks(depth: int, only: str) -> Iterator[str]:
    yield f"Bytes a parameter, for {depth} matrices of {WIDTH}x{WIDTH}"
    for setting in chosen(PEAKS, only):
        steady, peak = steady_and_peak(setting, depth)
        yield f"{setting}: steady {steady:.2f}, peak {peak:.2f}"


def steady_and_peak(setting: Setting, depth: int) -> tuple[float, float]:
    """What is held after a second backward pass, and the most during it and the operation.

    One input row keeps the activations negligible. The pages of a mapped file are not counted,
    since the system can drop them.
    """
    gc.collect()
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Or it logs every start and stop.
    with (
        tempfile.TemporaryDirectory() as folder,
        torch.autograd.profiler.profile(profile_memory=True) as session,
    ):
        _operate(setting, depth, checkpoint := Path(folder, "optimizer.pt"))
        mapped = checkpoint.stat().st_size if setting.operation is resume_mapped else None
    assert session
    assert session.kineto_results
    events = sorted(session.kineto_results.events(), key=lambda event: event.start_ns())
    names = [event.name() for event in events]
    sizes = (event.nbytes() if event.name() == "[memory]" else 0 for event in events)
    changes = (0 if abs(size) == mapped else size for size in sizes)
    held = [total / (depth * WIDTH**2) for total in itertools.accumulate(changes)]
    return held[names.index("operation")], max(held[names.index("second pass") :])


def _operate(setting: Setting, depth: int, checkpoint: Path) -> None:
    model, row = model_of(setting.dtype, depth), torch.ones(WIDTH, dtype=setting.dtype)
    for weight in model.parameters():
        nn.init.normal_(weight, std=WIDTH**-0.5)  # Otherwise the gradients would vanish.
    optimizer = setting.build(model)
    model(row).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    if setting.operation in (resume, resume_mapped):
        torch.save(optimizer.state_dict(), checkpoint)
        gc.collect()  # A reference cycle in `torch.save` may still hold the saved tensors.
    with record_function("second pass"):
        model(row).sum().backward()
    with record_function("operation"):
        setting.operation(optimizer, checkpoint)


def finetunes(model: str, steps: int, seeds: Sequence[int], only: str) -> Iterator[str]:
    for setting in chosen(FINETUNES, only):
        losses, sizes = zip(*(finetune(setting, model, steps, seed) for seed in seeds), strict=True)
        label = str(setting).removesuffix(", step")
        yield f"{label}: held-out loss {', '.join(losses)}; peak {max(sizes) / 2**20:,.0f} MiB"


def finetune(setting: Setting, model: str, steps: int, seed: int) -> tuple[str, int]:
    """The final loss, and the most bytes that the process had resident."""
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as log:
        command = [sys.executable, str(FINETUNE), *setting.overrides()]
        command += [f"scheduler.num_training_steps={steps}", f"--seed={seed}", f"--model={model}"]
        command += [f"--dtype={str(setting.dtype).removeprefix('torch.')}", f"--out={folder}"]
        process = subprocess.Popen(command, stdout=log, stderr=log)
        _, process.returncode, usage = os.wait4(process.pid, 0)
        log.seek(0)
        output = log.read()
    if process.returncode or not (loss := re.search(r"Held-out loss: .* -> (\S+)\. ", output)):
        raise RuntimeError(f"{' '.join(command)} failed:\n{output[-2000:]}")
    return loss[1], usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)


if __name__ == "__main__":
    main()
