import pytest

from optim_kernels.backends.selection import select
from tests.kernels.accelerators.checks import backend_name
from tests.kernels.accelerators.targets import everywhere
from tests.kernels.averages import RULES, assert_keeps_the_average
from tests.kernels.cpu.shards import PRECISIONS


@everywhere
@pytest.mark.parametrize("name", RULES)
def test_each_kernel_keeps_the_average(device, name):
    backend = select(device, backend_name(device))
    for index, precision in enumerate(PRECISIONS):
        assert_keeps_the_average(backend, name, precision, warmup=index % 2 == 0)
    updates = {kernel for operation, kernel in backend.ran if operation in (name, "muon_descend")}
    assert updates == {"triton" if backend.name == "triton" else "portable"}
    for layout in ("transposed", "gaps"):
        assert_keeps_the_average(backend, name, "float32", layout)
