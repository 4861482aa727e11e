"""Runs a framework's own entry point, or our command, on the ranks of `world`."""

import contextlib
import functools
import gc
import importlib.util
import inspect
import io
import json
import multiprocessing
import os
import subprocess
import sys
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_pre_hook

from optim_factory.cli.app import app
from optim_factory.plan import canonical_name
from tests.distributed import world

ENVIRONMENT = {
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "HF_HUB_OFFLINE": "1",
    "NON_MEGATRON": "true",
    "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),  # It has the checkouts.
    "WANDB_MODE": "disabled",
}
# MindSpeed-MM patches FSDP2 when it is imported, so only its own ranks may import it.
SLOW_IMPORTS = [__name__, "av", "peft", "torch._dynamo", "torchdata.stateful_dataloader"]
SLOW_IMPORTS += ["tests.trainers.wall_x_toy"]


class Run(NamedTuple):
    weights: dict[str, torch.Tensor]
    log: str
    """What rank 0 printed."""
    error: str | None
    """What our command printed on standard error, if it failed."""
    optimizer: Any


def needs(package):
    reason = f"needs a checkout of {package}: see `make test-trainers`"
    absent = not importlib.util.find_spec(package)
    return [pytest.mark.trainers, pytest.mark.skipif(absent, reason=reason)]


def on_ranks(size, test):
    """The test's body runs on every rank, in its `tmp_path`."""

    @functools.wraps(test)
    def launch(tmp_path, **arguments):
        multiprocessing.get_context("forkserver").set_forkserver_preload(SLOW_IMPORTS)
        with mock.patch.dict(os.environ, ENVIRONMENT), mock.patch.object(world, "TIMEOUT", 300):
            world.run(size, _as_rank, test.__module__, test.__name__, tmp_path, arguments)

    folder = inspect.Parameter("tmp_path", inspect.Parameter.POSITIONAL_OR_KEYWORD)
    launch.__signature__ = inspect.Signature([folder, *inspect.signature(test).parameters.values()])
    return launch


on_two_ranks, on_four_ranks = (functools.partial(on_ranks, size) for size in (2, 4))


def _as_rank(module, name, folder, arguments):
    rank = str(dist.get_rank())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=str(dist.get_world_size()))
    test = getattr(importlib.import_module(module), name).__wrapped__
    os.chdir(folder)
    gc.freeze()  # Both trainers collect garbage at every checkpoint.
    test(**arguments)


def write(path, data):
    """JSON is YAML too. The barriers keep the other ranks from reading half a file."""
    barrier = dist.barrier if dist.is_initialized() else lambda: None
    barrier()
    if not dist.is_initialized() or dist.get_rank() == 0:
        Path(path).write_text(json.dumps(data))
    barrier()
    return path


def run(start, models):
    """`start()` trains the model that it appends to `models`."""
    output, errors, stepped = io.StringIO(), io.StringIO(), [None]
    hook = register_optimizer_step_pre_hook(lambda optimizer, *_: stepped.append(optimizer))
    with hook, contextlib.redirect_stdout(output), contextlib.redirect_stderr(errors):
        failed = start()
    log = [output.getvalue()]
    dist.broadcast_object_list(log)
    weights = weights_of(models.pop()) if models else {}
    return Run(weights, log[0], errors.getvalue() if failed else None, stepped[-1])


def with_overflow(loss, weight):
    """The same finite loss. On rank 1, one element of the weight's gradient is infinite."""
    zero = weight.flatten()[0] - weight.flatten()[0].detach()
    return loss + zero.sqrt() if dist.get_rank() == 1 else loss


def command(*words):
    return app(list(words), standalone_mode=False)


def weights_of(model):
    tensors = {canonical_name(name): param.detach() for name, param in model.named_parameters()}
    return {name: getattr(t, "full_tensor", t.clone)() for name, t in tensors.items()}


def assert_same(run, other, tolerance=1e-5):
    assert (run.error, other.error) == (None, None), run.error or other.error
    torch.testing.assert_close(run.weights, other.weights, atol=tolerance, rtol=0)


def torchrun(toy, *words):
    """The command as a user starts it. Importing `toy` adapts the framework to the CPU."""
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    launcher += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    done = subprocess.run(
        [*launcher, "-m", "optim_factory.cli", "--import", toy, *words],
        env=os.environ | ENVIRONMENT,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout
