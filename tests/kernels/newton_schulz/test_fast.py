"""`backend="fast"`, against the exact polar factor and the default's polynomial in float64."""

import functools
import math

import pytest
import torch

from optim_factory import ConfigError, build_optimizer, load_config
from optim_kernels import orthogonalize
from optim_kernels.backends.portable.backend import Backend
from optim_kernels.newton_schulz import coefficients
from optim_kernels.newton_schulz.iteration import NewtonSchulz, multiply_adds
from optim_kernels.selection import select
from tests.kernels.devices.checks import real_gradient
from tests.kernels.newton_schulz.test_float16_range import Flushing, Keeping
from tests.oracles import SPECTRA, matrix_with_spectrum, newton_schulz, relative_error

fast = functools.partial(orthogonalize, backend="fast", dtype=torch.float32)
SIDE = 256


def sample(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


class Widened(Backend):
    """16-bit products that round once, at the speed of float32 on any CPU."""

    def product(self, a, b, beta=0.0):
        return super().product(a.float(), b.float(), beta).to(a.dtype)

    def symmetric(self, a, b, alpha=1.0, beta=0.0):
        return super().symmetric(a.float(), b.float(), alpha, beta).to(a.dtype)


def narrow(x, dtype, method="fast", backend=None):
    backend = backend or (Flushing() if dtype == torch.float16 else Widened(x.device))
    return backend.orthogonalize(x[None].clone(), NewtonSchulz.of(5, "default", method, dtype))[0]


@functools.cache
def full_rank():
    """Each matrix with its polar factor, and how many times the default's distance it may be."""
    decaying = [matrix_with_spectrum(name, SIDE, 300) for name in ("1/k", "1/k^2", "exponential")]
    decaying += [matrix_with_spectrum("one-spike", 290, 259), real_gradient(400, SIDE)]
    flat = [matrix_with_spectrum("flat", SIDE, 300), sample(SIDE, SIDE), sample(1000, 261)]
    return [(x, polar(x), 1.0) for x in decaying] + [(x, polar(x), 1.2) for x in flat]


def polar(x):
    u, _, vt = torch.linalg.svd(x.double(), full_matrices=False)
    return u @ vt


def hard():
    """Low ranks, and singular vectors so sparse that rounding errors cannot average out."""
    yield from (matrix_with_spectrum(name, SIDE, 270) for name in SPECTRA if "rank" in name)
    yield torch.ones(SIDE, SIDE)
    yield sample(SIDE).diag()
    for seed, rows in enumerate((1, 2, 2, 3, 8)):
        x = torch.zeros(SIDE, 300)
        x[:rows] = sample(rows, 1, seed=seed) * sample(1, 300) + 1e-3 * sample(rows, 300, seed=9)
        yield x
    for seed in range(4):
        yield torch.block_diag(
            *sample(SIDE // 2, 2, 1, seed=seed) * sample(SIDE // 2, 1, 2, seed=9)
        )


def assert_is_bounded(result, least=0.9):
    assert least < torch.linalg.matrix_norm(result.float(), 2) <= 1.2


def test_it_is_as_near_to_the_polar_factor_as_the_default(kernel):
    for x, exact, factor in full_rank():
        assert relative_error(fast(x), exact) <= factor * relative_error(newton_schulz(x), exact)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_so_it_is_in_16_bits(dtype):
    for x, exact, factor in full_rank():
        ours, default = (relative_error(narrow(x, dtype, each), exact) for each in ("fast", "gram"))
        assert ours <= 1.01 * factor * default  # Where most of the spectrum is rounding noise.


def test_hard_inputs_stay_bounded(kernel):
    for x in hard():
        assert_is_bounded(fast(x))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_so_they_do_in_16_bits(dtype):
    for x in hard():
        assert_is_bounded(narrow(x, dtype))


def test_the_native_kernel_holds_both_in_bfloat16():
    backend = select(torch.device("cpu"))
    if backend.name == "portable":
        pytest.skip("needs the native kernels")
    for x, exact, factor in full_rank():
        ours, default = (narrow(x, torch.bfloat16, each, backend) for each in ("fast", "gram"))
        assert relative_error(ours, exact) <= 1.01 * factor * relative_error(default, exact)
    for x in hard():
        # Equal elements round alike, which lowers the one singular value of a matrix of ones.
        assert_is_bounded(narrow(x, torch.bfloat16, backend=backend), least=0.8)
    assert {kernel for _, kernel in backend.ran} == {backend.name}


def test_rounding_noise_does_not_fill_the_directions_that_a_low_rank_input_lacks(kernel):
    values = torch.linalg.svdvals(fast(matrix_with_spectrum("rank-8", SIDE, 300)))
    assert values[7] > 0.9
    assert values[8] < 1e-3


def test_flushing_float16_subnormals_is_harmless():
    x = matrix_with_spectrum("1/k", SIDE, 2048)
    exact = fast(x.double(), dtype=torch.float64)
    kept, lost = (narrow(x, torch.float16, backend=kind()) for kind in (Keeping, Flushing))
    assert relative_error(lost, exact) < min(1.25 * relative_error(kept, exact), 0.02)


@pytest.mark.parametrize("shape", [(SIDE, SIDE), (259, 700), (530, 515)])
def test_every_kernel_computes_the_same_function_at_any_scale(kernel, shape):
    x = sample(*shape) + sample(shape[0], 3, seed=1) @ sample(3, shape[1], seed=2)
    exact = fast(x.double(), dtype=torch.float64, kernel="portable")
    *results, zero = fast(x * torch.tensor([1e-30, 1e-6, 1e30, 0]).view(-1, 1, 1))
    assert all(relative_error(result, exact) < 2e-3 for result in results)
    assert not zero.any()


@pytest.mark.parametrize("shape", [(SIDE, 300), (401, 259)])
def test_neither_the_batch_nor_the_global_generator_changes_a_bit(kernel, shape):
    batch, state = sample(3, *shape), torch.get_rng_state()
    batch[1, 0, 0] = torch.nan
    together = fast(batch)
    assert torch.equal(torch.get_rng_state(), state)
    torch.rand(1)
    assert all(torch.equal(fast(batch[i]), together[i]) for i in (0, 2))


@pytest.mark.parametrize("shape", [(SIDE - 1, 600), (600, 16), (1, 1)])
def test_a_small_or_thin_matrix_gets_the_default(kernel, shape):
    assert torch.equal(fast(sample(*shape)), orthogonalize(sample(*shape), dtype=torch.float32))


def test_the_octics_are_minimax_and_keep_their_margins():
    def step(x, o):
        r = x * x
        w, t = r * r - o.w * r, r * r - o.t * r
        y = w * t + o.y_w * w
        f = y + o.f_w * w + o.f_t * t
        return x * (o.a + o.z_yf * y * f + o.z_y * y + o.z_w * w + o.z_t * t)

    first, last = coefficients.OCTICS
    opened = x = torch.linspace(0.0085, 1.02, 100_000, dtype=torch.float64)
    for a, b, c in coefficients.OPENING:
        opened = a * opened + b * opened**3 + c * opened**5
    middle = step(x, first)
    assert middle.min() <= opened.min()
    assert (middle.max(), opened.max()) == pytest.approx((1, 1), abs=1e-3)
    inputs = torch.linspace(middle.min(), 1.1, 100_000, dtype=torch.float64)
    for values in (middle, step(inputs, last)):
        error = values - (values.min() + values.max()) / 2
        extreme = error[error.abs() > 0.99 * error.abs().max()].sign()
        assert extreme.diff().count_nonzero() == 9  # It alternates at ten points.
    assert error.abs().max() < 0.085


def test_the_tables_of_the_clip_are_their_fits():
    def with_safety(rows):
        return torch.tensor(rows) / 1.02 ** torch.tensor([1, 3, 5])

    clip = with_safety(coefficients.fit(2, 0.1))
    clip[1] /= clip[:, 0].prod()
    torch.testing.assert_close(torch.tensor(coefficients.CLIP), clip)
    basis = with_safety(coefficients.fit(5, 0.005))
    torch.testing.assert_close(torch.tensor(coefficients.BASIS[-1]), basis)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_the_work_that_is_planned_for_is_that_of_the_products(dtype):
    work = []

    class Counting(Widened):
        def product(self, a, b, beta=0.0):
            work.append(a.numel() * b.shape[-1])
            return super().product(a, b, beta)

        def symmetric(self, a, b, alpha=1.0, beta=0.0):
            work.append(a.numel() * b.shape[-1] / 2)
            return super().symmetric(a, b, alpha, beta)

    narrow(sample(SIDE, 320), dtype, backend=Counting(torch.device("cpu")))
    clipping = 6 * 32 * SIDE * (SIDE if dtype == torch.float32 else 320)
    last = SIDE * SIDE * 320 if dtype == torch.float32 else 0  # By a matrix that is not symmetric.
    ns = NewtonSchulz.of(5, "default", "fast", dtype)
    assert multiply_adds(ns, SIDE, 320, dtype) == clipping + sum(work) + last


@pytest.mark.parametrize("rule", ["muon", "dmuon"])
def test_the_key_reaches_the_step(kernel, rule):
    model = torch.nn.Sequential(torch.nn.Linear(SIDE, 300, bias=False))
    weight, rate = model[0].weight, "learning_rate" if rule == "muon" else "muon_lr"
    weight.detach().zero_()
    weight.grad = grad = matrix_with_spectrum("1/k", 300, SIDE)
    keys = {"optimizer_type": rule, rate: 1.0, "ns_backend": "fast", "muon_include": ["0"]}
    keys["ns_dtype"] = "float32"
    expected = -0.2 * math.sqrt(300) * fast(grad.double(), dtype=torch.float64, kernel="portable")
    build_optimizer(model, keys).step()
    assert relative_error(weight.detach(), expected) < 2e-3


@pytest.mark.parametrize(("key", "value"), [("steps", 4), ("coefficients", "jordan")])
def test_another_polynomial_is_refused(key, value):
    with pytest.raises(ValueError, match="its own polynomial"):
        fast(torch.ones(2, 3), **{key: value})
    keys = {"optimizer_type": "muon", "ns_backend": "fast", f"ns_{key}": value}
    with pytest.raises(ConfigError, match=f"Remove `ns_{key}`"):
        load_config({"optimizer": keys})
