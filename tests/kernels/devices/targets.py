"""Where a test runs. The interpreter, the compiler and the stand-in each change a process for good.

A test marked `on(...)` is sent to a worker process that is set up once, and gets a `device`.
Its other arguments must pickle.
"""

import functools
import importlib.util
import multiprocessing
import traceback
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch
from torch.utils import backend_registration

from optim_kernels.backends.devices import default_device

_TIMEOUT = 240
_HARDWARE = {"hardware": ("cuda", "npu"), "cuda": ("cuda",)}
_MARKS = {"interpreter": "triton", "compiler": "triton", "stand_in": "npu"}
_MARKS |= dict.fromkeys(_HARDWARE, "gpu")
_workers = {}


def on(*targets):
    params = [pytest.param(t, marks=getattr(pytest.mark, _MARKS[t])) for t in targets]
    return pytest.mark.parametrize("device", params)


everywhere = on("interpreter", "stand_in", "hardware")


def run(target, function, *arguments):
    """Call a module's function once for each dict of arguments, all at once in a worker each."""
    if target in _HARDWARE:
        return [function(_hardware(_HARDWARE[target]), **each) for each in arguments]
    _require(target)
    calls = [
        _worker(target, index).submit(_call, target, function.__module__, function.__name__, each)
        for index, each in enumerate(arguments)
    ]
    try:
        outcomes = [call.result(_TIMEOUT) for call in calls]
    except BaseException:  # A worker has crashed or hangs. The next test gets new ones.
        stop_workers()
        raise
    if failures := [failure for _, failure in outcomes if failure]:
        pytest.fail("\n".join(failures), pytrace=False)
    return [result for result, _ in outcomes]


def stop_workers():
    while _workers:
        _, worker = _workers.popitem()
        for process in worker._processes.values():
            process.kill()
        worker.shutdown()


def _require(target):
    if _MARKS[target] == "triton" and not importlib.util.find_spec("triton"):
        pytest.skip("needs Triton")
    can_add_a_device = hasattr(backend_registration, "_setup_privateuseone_for_python_backend")
    if target == "stand_in" and not can_add_a_device:
        pytest.skip("this torch cannot define a device in Python")


def _hardware(kinds):
    accelerator = default_device()
    if accelerator.type not in kinds:
        pytest.skip(f"needs a device of type {' or '.join(kinds)}")
    return torch.device(accelerator.type, torch.accelerator.current_device_index())


def _worker(target, index):
    if (target, index) not in _workers:
        _workers[target, index] = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    return _workers[target, index]


@functools.cache
def _set_up(target):
    torch.set_num_threads(1)
    return importlib.import_module(f"{__package__}.{target}").set_up()


def _call(target, module, name, arguments):
    try:
        device = _set_up(target)
        return getattr(importlib.import_module(module), name)(device, **arguments), None
    except (Exception, pytest.fail.Exception):
        return None, traceback.format_exc()
