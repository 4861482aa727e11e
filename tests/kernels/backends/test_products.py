"""The symmetric product and Newton-Schulz, against float64."""

from unittest import mock

import pytest
import torch

from optim_kernels import orthogonalize
from optim_kernels.newton_schulz.iteration import NewtonSchulz
from optim_kernels.selection import select
from tests import oracles
from tests.kernels.devices import checks
from tests.kernels.devices.targets import everywhere, on
from tests.oracles import matrix_with_spectrum, relative_error

GRAM = NewtonSchulz.of(5, "default", "gram", None)


def sample(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


@everywhere
@pytest.mark.parametrize(("n", "k"), [(256, 64), (272, 80), (400, 272), (37, 53)])
@pytest.mark.parametrize("layout", ["wide", "tall", "squares"])
def test_the_symmetric_product_rounds_once_and_mirrors_exactly(device, layout, n, k):
    backend, alpha, beta = select(device, checks.backend_name(device)), 0.7, 0.0
    if layout == "squares":
        # These do not commute, so the lower triangle is not the upper one by accident.
        a, b, beta = *sample(2, 2, n, n).half().to(device), -3.0
    else:
        x = sample(2, n, k).half().to(device)
        a = x if layout == "wide" else x.mT.contiguous().mT
        b = a.mT
    with checks.no_host_sync(device):
        result = backend.symmetric(a, b, alpha, beta)
    result, a, b = result.cpu(), a.cpu().double(), b.cpu().double()
    exact = alpha * a @ b + (beta * a if beta else 0)
    assert torch.equal(result, result.mT)
    ours = backend.name == "npu" or n >= 256
    assert backend.ran == {("symmetric", backend.name if ours else "portable"): 2}
    rtol, atol = (2**-11, 4e-3) if ours and backend.name == "triton" else (2**-9, 0.05)
    torch.testing.assert_close(result.double().tril(), exact.tril(), rtol=rtol, atol=atol)


def assert_meets_the_contract(device, shape, dtype):
    for name, x in checks.hard_matrices(*shape).items():
        found = checks.accuracy(x, device, dtype)
        assert found.holds, (name, found)


@on("interpreter")
def test_the_accuracy_contract_on_the_triton_product(device):
    from optim_kernels.backends.triton import symmetric

    with mock.patch.object(symmetric, "symmetric", wraps=symmetric.symmetric) as product:
        select(device, "triton")
        product.reset_mock()
        assert_meets_the_contract(device, (256, 288), torch.float16)
    assert product.call_count == 8 * 16  # Two Gram runs, of two and of three steps.


@on("stand_in")
@pytest.mark.parametrize("shape", [(40, 100), (100, 20), (130, 500)])
def test_padding_keeps_the_accuracy_contract(device, shape):
    assert_meets_the_contract(device, shape, torch.float16)


@on("hardware")
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize("shape", [(384, 1536), (1536, 400), (512, 512), (131, 300), (16, 512)])
def test_the_accuracy_contract(device, shape, dtype):
    assert_meets_the_contract(device, shape, dtype)


@everywhere
@pytest.mark.parametrize("shape", [(33, 70), (64, 40)])
def test_each_matrix_of_a_batch_has_its_own_scale(device, shape):
    x, scales = sample(*shape), torch.tensor([1e-30, 1e-12, 1.0, 1e12, 1e30, 0.0])
    backend = select(device, checks.backend_name(device))
    batch = (x * scales.view(-1, 1, 1)).to(device)
    with checks.no_host_sync(device):
        result = backend.orthogonalize(batch, GRAM)
    *results, zero = result.cpu()
    assert (zero.dtype, zero.any()) == (torch.float16, False)
    assert all(oracles.relative_error(r, oracles.newton_schulz(x)) < 3e-2 for r in results)
    assert backend.ran["orthogonalize", backend.name] == len(scales)


@on("stand_in", "hardware")
def test_float32_takes_direct_steps_where_the_user_lets_products_round(device):
    x = oracles.matrix_with_spectrum("exponential", 96, 384).to(device)
    flags, name = (torch.backends.cuda.matmul, "allow_tf32")
    if device.type == "npu":
        flags, name = torch.npu.matmul, "allow_hf32"
    setattr(flags, name, True)
    try:
        gram, direct = (orthogonalize(x, backend=b, dtype=x.dtype) for b in ("gram", "direct"))
    finally:
        setattr(flags, name, False)
    assert torch.equal(gram.cpu(), direct.cpu())
    assert not torch.equal(orthogonalize(x, dtype=x.dtype).cpu(), direct.cpu())


@everywhere
@pytest.mark.parametrize("shape", [(48, 192), (250, 300)])
def test_under_the_fast_method_a_small_matrix_gets_the_default(device, shape):
    x = matrix_with_spectrum("1/k", *shape).to(device)
    ours, default = (orthogonalize(x, backend=each).cpu() for each in ("fast", "gram"))
    assert torch.equal(ours, default)


@everywhere
@pytest.mark.parametrize("shape", [(256, 256), (256, 288), (300, 259)])
def test_the_fast_method_follows_float64_without_a_sync(device, shape):
    x, backend = matrix_with_spectrum("1/k", *shape), select(device, checks.backend_name(device))
    batch = torch.stack([x, 0 * x]).to(device)
    with checks.no_host_sync(device):
        result = backend.orthogonalize(batch, NewtonSchulz.of(5, "default", "fast", None))
    ours, zero = result.cpu()
    exact = orthogonalize(x.double(), backend="fast", dtype=torch.float64, kernel="portable")
    assert (zero.dtype, zero.any()) == (torch.float16, False)
    assert relative_error(ours, exact) < 3e-2
