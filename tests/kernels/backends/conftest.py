import pytest
import torch

from optim_kernels.backends.cpu.backend import CpuBackend
from optim_kernels.backends.cpu.library import instruction_sets


@pytest.fixture(params=instruction_sets())
def native(request):
    """The back end, once for each instruction set that this machine runs."""
    with torch.no_grad():
        yield CpuBackend(torch.device("cpu"), request.param)


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
