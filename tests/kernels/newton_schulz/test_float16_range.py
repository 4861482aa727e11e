"""Newton-Schulz in float16, on the least forgiving products that a device is known to have."""

import pytest
import torch

from optim_kernels.backends.portable.backend import Backend
from optim_kernels.newton_schulz.iteration import NewtonSchulz
from optim_kernels.newton_schulz.products import normalized
from tests.oracles import SPECTRA, matrix_with_spectrum, newton_schulz, relative_error


def flushed(x):
    return x.float().masked_fill_(x.abs() < torch.finfo(torch.float16).tiny, 0)


class Flushing(Backend):
    """Subnormal inputs and outputs are zeros, and no term may overflow before alpha is applied."""

    round = staticmethod(flushed)

    def __init__(self):
        super().__init__(torch.device("cpu"))

    def _multiply(self, a, b, alpha, addend):
        bare = self.round(a) @ self.round(b)
        assert max(bare.abs().max(), addend.abs().max()) <= torch.finfo(torch.float16).max
        return self.round((alpha * bare + addend).half()).half()

    def product(self, a, b, beta=0.0):
        return self._multiply(a, b, 1.0, beta * self.round(b))

    def symmetric(self, a, b, alpha=1.0, beta=0.0):
        full = self._multiply(a, b, alpha, beta * self.round(a) if beta else torch.zeros(()))
        return full.tril() + full.tril(-1).mT


class Keeping(Flushing):
    round = staticmethod(torch.Tensor.float)


def run(backend, x, method="gram", steps=5, coefficients="default"):
    ns = NewtonSchulz.of(steps, coefficients, method, torch.float16)
    return backend.orthogonalize(x[None].clone(), ns)[0]


def assert_flushing_is_harmless(x, method="gram"):
    exact = newton_schulz(x)
    kept, lost = (relative_error(run(kind(), x, method), exact) for kind in (Keeping, Flushing))
    assert lost < 1.25 * kept + 5e-3


@pytest.mark.parametrize("method", ["gram", "direct"])
@pytest.mark.parametrize("spectrum", SPECTRA)
def test_flushing_subnormals_is_harmless(spectrum, method):
    assert_flushing_is_harmless(matrix_with_spectrum(spectrum, 192, 768), method)


@pytest.mark.parametrize("shape", [(1024, 4096), (1 << 17, 32)])
def test_flushing_is_harmless_on_large_matrices(shape):
    assert_flushing_is_harmless(torch.randn(shape, generator=torch.Generator().manual_seed(0)))


@pytest.mark.parametrize("method", ["gram", "direct"])
@pytest.mark.parametrize(
    ("steps", "coefficients"),
    [(1, "default"), (3, "default"), (5, "default"), (8, "default"), (5, "jordan"),
     (2, [[12, -6, 0], [0.3, -0.002, 0]])],
)  # fmt: skip
def test_no_singular_value_overflows_where_one_element_holds_it(method, steps, coefficients):
    angles = torch.linspace(0, torch.pi / 4, 200)
    batch = torch.zeros(len(angles), 32, 48)
    batch[:, 0, 0], batch[:, 1, 1] = angles.cos(), angles.sin()
    ns = NewtonSchulz.of(steps, coefficients, method, torch.float16)
    assert Flushing().orthogonalize(batch, ns).isfinite().all()


def test_known_norms_give_the_same_scale_and_zero_stays_zero():
    batch = torch.stack([torch.full((4, 4), 3.0), torch.zeros(4, 4)])
    inverse_norms = torch.tensor([1 / 12, torch.finfo(torch.float32).max]).view(2, 1, 1)
    given = normalized(batch.clone(), torch.float16, inverse_norms)
    assert torch.equal(given, normalized(batch, torch.float16))
    assert given[0].eq(32).all()
