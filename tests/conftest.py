import importlib

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def cpu_kernels():
    try:
        instruction_sets = importlib.import_module(
            "optim_kernels.backends.cpu.library"
        ).instruction_sets()
    except ImportError:
        instruction_sets = []
    return ["portable", *(f"cpu/{name}" for name in instruction_sets)]


@pytest.fixture(params=cpu_kernels())
def kernel(request, monkeypatch):
    """Each back end and instruction set that this machine has, by the name that it reports."""
    backend, _, instruction_set = request.param.partition("/")
    monkeypatch.setenv("OPTIM_KERNEL", backend)
    if instruction_set:
        monkeypatch.setenv("OPTIM_KERNEL_ISA", instruction_set)
    return request.param
