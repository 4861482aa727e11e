"""Runs a function on real processes over gloo. They fork from one server, which imports once."""

import datetime
import multiprocessing
import os
import sys
import tempfile
import time
import traceback
from pathlib import Path

import torch
import torch.distributed as dist

TIMEOUT = 120
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    ["pytest", "tests.distributed.zoo", "torch._dynamo", "torch.distributed.checkpoint.state_dict"]
)


def launch(size, function, *args):
    """Each rank's outcome: what `function(*args)` returned or raised, or None if it died."""
    with tempfile.TemporaryDirectory() as name:
        folder, environment = Path(name), dict(os.environ)
        shared = size, folder, environment, function, args
        ranks = [_context.Process(target=_main, args=(rank, *shared)) for rank in range(size)]
        for process in ranks:
            process.start()
        deadline = time.monotonic() + TIMEOUT
        for process in ranks:
            process.join(max(0, deadline - time.monotonic()))
        hung = [process for process in ranks if process.is_alive()]
        for process in hung:
            process.kill()
        assert not hung, f"{len(hung)} of {size} ranks hung"
        paths = [folder / str(rank) for rank in range(size)]
        return [torch.load(p, weights_only=False) if p.exists() else None for p in paths]


def run(size, function, *args):
    """Each rank's result. An error on any rank is raised here."""
    return results(launch(size, function, *args))


def results(outcomes):
    traces = [outcome.trace for outcome in outcomes if isinstance(outcome, Exception)]
    assert not traces, min(traces, key=lambda trace: "by peer" in trace)  # The cause, not its echo.
    return outcomes


def _main(rank, size, folder, environment, function, args):
    os.environ.clear()
    os.environ.update(environment, GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo")
    torch.set_num_threads(1)
    store, timeout = f"file://{folder}/store", datetime.timedelta(seconds=TIMEOUT / 4)
    dist.init_process_group("gloo", store, timeout, size, rank)
    try:
        outcome = function(*args)
        dist.barrier()
    except BaseException as error:  # pytest's failures are not Exceptions.
        outcome = error if isinstance(error, Exception) else AssertionError(str(error))
        outcome.trace = traceback.format_exc(-12)
    torch.save(outcome, folder / str(rank))
    os._exit(0)
