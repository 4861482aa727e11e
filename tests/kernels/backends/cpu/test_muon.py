import functools

import pytest
import torch

from optim_kernels import orthogonalize
from optim_kernels.backends.cpu.batches import share_out
from optim_kernels.newton_schulz.iteration import NewtonSchulz
from optim_kernels.ops.operands import StepDecision
from optim_kernels.ops.updates import MatrixJob
from tests import oracles
from tests.kernels.devices.checks import real_gradient
from tests.kernels.shards import PRECISIONS, assert_same_bits, kernels, make_shard, random
from tests.kernels.updates import muon
from tests.oracles import relative_error

GRAM = NewtonSchulz.of(5, "default", "gram", torch.float32)
FAST = NewtonSchulz.of(5, "default", "fast", torch.float32)
BF16 = NewtonSchulz.of(5, "default", "gram", torch.bfloat16)
FAST_BF16 = FAST._replace(dtype=torch.bfloat16)
RULE = muon(0.1, 0.9, True, 0.2)
HALF = StepDecision(torch.tensor(0.5))
# Off the vector's width, and past a tile's columns and a block's depth, columns and rows.
SHAPES = [(1, 1), (1, 37), (37, 1), (17, 17), (24, 1100), (1100, 24), (50, 33), (210, 400)]


def step(native, shards, rows, cols, rule=RULE, ns=GRAM):
    native.muon([MatrixJob(shard, rule, 1.5) for shard in shards], rows, cols, ns, HALF)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("nesterov", [True, False])
def test_the_fused_step_equals_the_oracle(native, shape, nesterov):
    shard = make_shard(shape, 1)
    before, state = shard.weight.double(), {"b": shard.moments[0].double()}
    keys = {"lr": 0.1, "weight_decay": 0.2, "momentum": 0.9, "nesterov": nesterov, "scale": 1.5}
    exact = oracles.muon(before, 0.5 * shard.grad.double(), state, **keys)
    version = shard.weight._version
    step(native, [shard], *shape, muon(0.1, 0.9, nesterov, 0.2))
    assert relative_error(shard.weight - 0.98 * before, exact - 0.98 * before) < 1e-3
    torch.testing.assert_close(shard.moments[0], state["b"].float())
    assert shard.weight._version > version
    assert kernels(native) == {native.name}


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize(
    ("shape", "ns"),
    [
        ((19, 45), GRAM),
        ((1030, 9), GRAM),
        ((270, 257), FAST),
        ((40, 75), BF16),
        ((257, 270), FAST_BF16),
    ],
)
def test_the_three_passes_of_a_distributed_step_equal_the_fused_one(native, shape, ns, precision):
    fused, owner, replica = (make_shard(shape, 1, precision) for _ in range(3))
    step(native, [fused], *shape, ns=ns)
    jobs, batch = (
        [MatrixJob(shard, RULE, 1.5) for shard in (owner, replica)],
        torch.empty(1, *shape),
    )
    native.muon_direction(jobs, [batch[0], None], HALF)
    native.muon_descend(jobs, [native.orthogonalize(batch, ns)[0]] * 2, HALF)
    assert_same_bits(owner, fused)
    assert_same_bits(replica, fused)
    assert kernels(native) == {native.name}


@pytest.mark.parametrize(
    ("shape", "ns"),
    [
        ((40, 72), GRAM),
        ((400, 420), GRAM),
        ((259, 300), FAST),
        ((530, 515), FAST),
        ((200, 800), BF16),
        ((259, 800), FAST_BF16),
    ],
)
def test_neither_threads_nor_batching_change_a_bit(native, set_threads, shape, ns):
    expected = make_shard([3, *shape], 1)
    set_threads(1)
    for index in range(3):
        step(native, [expected.view(lambda t: t[index])], *shape, ns=ns)  # noqa: B023
    for threads in (2, 5):
        set_threads(threads)
        stack = make_shard([3, *shape], 1)
        step(native, [stack], *shape, ns=ns)
        assert_same_bits(stack, expected)


@pytest.mark.parametrize(
    ("count", "side", "threads", "room", "expected"),
    [
        (1, 64, 8, 99, (1, 0)),
        (5, 256, 2, 99, (2, 4)),
        (2, 768, 2, 99, (1, 0)),
        (100, 64, 64, 99, (64, 100)),
        (40, 256, 64, 32, (32, 32)),
        (4, 256, 64, 99, (1, 0)),
    ],
)
def test_threads_take_whole_matrices_where_sharing_is_slower(count, side, threads, room, expected):
    assert share_out(count, 10 * side**3, threads, room) == expected


def test_strides_do_not_change_a_bit(native):
    expected, plain = (make_shard([6, 5, 3, 3], 1) for _ in range(2))
    odd = plain.view(lambda t: t.contiguous(memory_format=torch.channels_last))
    step(native, [expected], 6, 45)
    step(native, [odd, plain], 6, 45)
    assert_same_bits(odd, expected)
    assert_same_bits(plain, expected)
    assert kernels(native) == {native.name}


@pytest.mark.parametrize("ns", [GRAM, BF16])
def test_a_nan_reaches_neither_its_batch_nor_the_next_call(native, ns):
    batch = random(3, 13, 21)
    expected = native.orthogonalize(batch.clone(), ns)
    batch[1, 2, 3] = torch.nan
    native.orthogonalize(torch.full((2, 40, 40), torch.nan), ns)
    result = native.orthogonalize(batch, ns)
    assert torch.equal(result[::2], expected[::2])
    assert result[1].isnan().all()


@pytest.mark.parametrize("shape", [*SHAPES, (48, 80), (800, 200)])
def test_a_bfloat16_step_rounds_each_product_once(native, shape):
    def rounded(x):
        return x.bfloat16().double()

    a, b, c = oracles.POLAR_EXPRESS[0]
    x = random(*shape)
    unit = rounded(x / x.double().norm())
    tall = unit.T if shape[0] < shape[1] else unit
    r = rounded(tall.T @ tall)
    exact = rounded(a * tall + tall @ rounded(b * r + c * r @ r))
    (result,) = native.orthogonalize(x[None], BF16._replace(coefficients=((a, b, c),)))
    assert result.dtype == torch.bfloat16
    # One rounding more or less would give 2e-3. A float32 sum flips only a few of them.
    assert relative_error(result, exact.T if shape[0] < shape[1] else exact) < 3e-4
    assert kernels(native) == {native.name}


def test_matrix_units_get_the_large_matrices_in_bfloat16(native, monkeypatch):
    monkeypatch.setattr("optim_kernels._compat.has_amx", lambda: True)
    monkeypatch.setattr("optim_kernels.backends.portable.backend._AMX_MIN_SIDE", 32)
    for side, products in ((31, 0), (32, 10)):
        expected, shard = (make_shard([side, 96], 1) for _ in range(2))
        step(native, [expected], side, 96)
        native.muon([MatrixJob(shard, RULE, 1.5)], side, 96, GRAM._replace(dtype=None), HALF)
        torch.testing.assert_close(shard.weight, expected.weight, rtol=0, atol=5e-3)
        assert native.ran["symmetric", "portable"] == products


@pytest.mark.parametrize(
    ("ns", "narrow", "wide"),
    [
        (GRAM, [(128, 128), (2048, 2048), (1536, 768)], [(127, 127), (768, 2304)]),
        (FAST, [(128, 128), (768, 768), (3072, 768)], [(255, 1020), (256, 2048)]),
        (GRAM._replace(method="direct"), [(128, 4096)], [(16, 4096)]),
    ],
)
def test_without_matrix_units_the_dtype_goes_by_the_shape(native, monkeypatch, ns, narrow, wide):
    monkeypatch.setattr("optim_kernels._compat.has_amx", lambda: False)

    def dtypes(shapes):
        return {native.ns_dtype(ns._replace(dtype=None), *shape) for shape in shapes}

    assert native.name == "cpu/avx512_bf16" or not native.has_fast_bfloat16
    native.has_fast_bfloat16 = True
    assert (dtypes(narrow), dtypes(wide)) == ({torch.bfloat16}, {torch.float32})
    assert native.ns_dtype(ns, *narrow[0]) == torch.float32
    native.has_fast_bfloat16 = False
    assert dtypes(narrow + wide) == {torch.float32}


def test_other_dtypes_iterate_on_the_portable_products(native):
    x = random(1, 12, 20)
    result = native.orthogonalize(x.clone(), GRAM._replace(dtype=torch.float16))
    assert relative_error(result[0], oracles.newton_schulz(x[0])) < 0.05
    assert native.ran["symmetric", "portable"]


@functools.cache
@torch.enable_grad()
def fast_cases():
    """Matrices, the fast method's exact result, and the error of direct steps in bfloat16."""
    spectra = [oracles.matrix_with_spectrum(name, 259, 300) for name in oracles.SPECTRA]
    matrices = [*spectra, random(256, 256), random(600, 259), real_gradient(400, 256)]
    return [
        (
            x,
            orthogonalize(x.double(), backend="fast", dtype=torch.float64),
            relative_error(
                oracles.newton_schulz(x, dtype=torch.bfloat16), oracles.newton_schulz(x)
            ),
        )
        for x in matrices
    ]


def test_the_fast_method_in_bfloat16_meets_the_accuracy_contract(native):
    for x, exact, yardstick in fast_cases():
        (result,) = native.orthogonalize(x.contiguous().clone()[None], FAST_BF16)
        assert relative_error(result, exact) <= 1.25 * yardstick
    assert kernels(native) == {native.name}


def test_scratch_does_not_grow_with_the_batch(native):
    sizes = set()
    for count in (4 * torch.get_num_threads(), 40 * torch.get_num_threads()):
        native.orthogonalize(random(count, 16, 24), GRAM)
        sizes.add(native._muon._runner._kept_scratch.nbytes)
    assert len(sizes) == 1
