import pytest
import torch

from optim_kernels import BackendUnavailable, orthogonalize
from optim_kernels.newton_schulz import coefficients
from optim_kernels.newton_schulz.iteration import NewtonSchulz, multiply_adds
from optim_kernels.selection import select
from tests import oracles
from tests.oracles import SPECTRA, matrix_with_spectrum, newton_schulz, relative_error

SHAPES = [(96, 384), (300, 131), (64, 64), (37, 53), (8, 64), (1, 50), (50, 1)]


def assert_meets_the_contract(x, dtype, backend="gram"):
    exact = newton_schulz(x)
    result = orthogonalize(x, dtype=dtype, backend=backend)
    limit = 1e-2
    if dtype != torch.float32:
        limit = 1.25 * relative_error(newton_schulz(x, dtype=torch.bfloat16), exact)
    assert relative_error(result, exact) <= limit
    assert torch.linalg.matrix_norm(result, 2) <= 1.3


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("backend", ["gram", "direct"])
def test_the_accuracy_contract_in_float32(kernel, shape, backend):
    for spectrum in SPECTRA:
        assert_meets_the_contract(matrix_with_spectrum(spectrum, *shape), torch.float32, backend)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_the_accuracy_contract_in_16_bits(kernel, shape, dtype):
    for spectrum in SPECTRA:
        assert_meets_the_contract(matrix_with_spectrum(spectrum, *shape), dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_the_accuracy_contract_on_real_gradients(kernel, dtype):
    torch.manual_seed(0)
    layer = torch.nn.TransformerEncoderLayer(64, 4, 256, dropout=0.0, batch_first=True)
    embed, text = torch.nn.Embedding(256, 64), torch.tensor(list(oracles.__doc__.encode()))
    logits = layer(embed(text[None, :-1]))[0] @ embed.weight.T
    torch.nn.functional.cross_entropy(logits, text[1:]).backward()
    for param in layer.parameters():
        if param.ndim == 2:
            assert_meets_the_contract(param.grad, dtype)


@pytest.mark.parametrize("scale", [1e-30, 1e-12, 1e12, 1e30])
def test_the_input_scale_does_not_matter_and_the_input_is_kept(kernel, scale):
    x = matrix_with_spectrum("1/k", 24, 40)
    scaled = x * scale
    assert relative_error(orthogonalize(scaled), newton_schulz(x)) < 1e-3
    assert torch.equal(scaled, x * scale)


def test_a_batch_is_its_matrices_and_zero_gives_zero(kernel):
    batch = torch.randn(2, 3, 20, 12, generator=torch.Generator().manual_seed(0)).mT
    batch[1, 2] = 0
    expected = torch.stack([newton_schulz(x) for x in batch.flatten(0, 1)]).view(batch.shape)
    result = orthogonalize(batch)
    assert relative_error(result, expected) < 1e-3
    assert not result[1, 2].any()


@pytest.mark.parametrize("steps", [1, 2, 3, 4, 6, 8, 12])
def test_any_step_count_follows_its_polynomial_and_stays_bounded(kernel, steps):
    x, rows = matrix_with_spectrum("1/k", 48, 160), coefficients.resolve("default", steps)
    result = orthogonalize(x, steps=steps)
    assert len(rows) == steps
    assert relative_error(result, newton_schulz(x, rows)) < 1e-2
    assert torch.linalg.matrix_norm(result, 2) < (1.13 if steps < 6 else 1.01)


def test_the_fit_reproduces_the_published_table():
    fitted, table = coefficients.fit(5, 1e-3), coefficients.POLAR_EXPRESS
    torch.testing.assert_close(fitted, table, rtol=1e-10, atol=0)


@pytest.mark.parametrize("n", [1, 17, 130, 300])
def test_symmetric_products_are_mirrored_exactly(n):
    x = torch.randn(2, n, 70, generator=torch.Generator().manual_seed(0))
    backend = select(x.device, "portable")
    gram = backend.symmetric(x, x.mT)
    square = backend.symmetric(gram, gram, 0.01, -2.0)
    assert torch.equal(gram, gram.mT)
    assert torch.equal(square, square.mT)
    exact = x.double() @ x.double().mT
    assert relative_error(square, 0.01 * exact @ exact - 2 * exact) < 1e-5
    assert set(backend.ran) == {("symmetric", "portable")}


@pytest.mark.parametrize(
    ("method", "dtype", "long", "cubic"),
    [
        ("gram", torch.float32, 1.5, 8.5),
        ("gram", torch.float16, 3, 7),
        ("gram", torch.bfloat16, 7.5, 2.5),
        ("direct", torch.float32, 7.5, 2.5),
    ],
)
def test_restarts_go_by_dtype(method, dtype, long, cubic):
    n, m = 128, 512
    work = multiply_adds(NewtonSchulz.of(5, "default", method, None), m, n, dtype)
    assert work == long * n * n * m + cubic * n**3


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"steps": 0}, "at least 1"),
        ({"coefficients": "polar"}, "polar_express"),
        ({"coefficients": [[1, 2]]}, "triples"),
        ({"coefficients": [[1, 2, 3]] * 2}, "2 triples for 5 steps"),
        ({"backend": "svd"}, "gram"),
        ({"dtype": torch.int8}, "float32"),
        ({"kernel": "fast"}, "portable"),
        ({"x": torch.ones(3)}, "matrix"),
    ],
)
def test_bad_arguments_are_named(keys, message):
    with pytest.raises(ValueError, match=message):
        orthogonalize(**{"x": torch.ones(2, 3), **keys})


def test_a_back_end_asked_for_by_name_raises_on_the_wrong_device():
    with pytest.raises(BackendUnavailable, match="serves cuda"):
        orthogonalize(torch.ones(2, 3), kernel="triton")
