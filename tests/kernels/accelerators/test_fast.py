"""The fast Newton-Schulz takes only operators that each device has, and never waits for it."""

import pytest
import torch

from optim_kernels import orthogonalize
from optim_kernels.backends.selection import select
from optim_kernels.newton_schulz.iteration import make_recipe
from tests.kernels.accelerators import checks
from tests.kernels.accelerators.targets import everywhere
from tests.oracles import matrix_with_spectrum, relative_error


@everywhere
@pytest.mark.parametrize("shape", [(48, 192), (250, 300)])
def test_a_small_matrix_gets_the_default(device, shape):
    x = matrix_with_spectrum("1/k", *shape).to(device)
    ours, default = (orthogonalize(x, backend=each).cpu() for each in ("fast", "gram"))
    assert torch.equal(ours, default)


@everywhere
@pytest.mark.parametrize("shape", [(256, 256), (256, 288), (300, 259)])
def test_it_follows_float64(device, shape):
    x, backend = matrix_with_spectrum("1/k", *shape), select(device, checks.backend_name(device))
    batch = torch.stack([x, 0 * x]).to(device)
    with checks.no_host_sync(device):
        result = backend.orthogonalize(batch, make_recipe(5, "default", "fast", None))
    ours, zero = result.cpu()
    exact = orthogonalize(x.double(), backend="fast", dtype=torch.float64, kernel="portable")
    assert (zero.dtype, zero.any()) == (torch.float16, False)
    assert relative_error(ours, exact) < 3e-2
