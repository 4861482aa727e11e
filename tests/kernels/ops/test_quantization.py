"""The int8 format, and the kernels' agreement on it."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from optim_kernels.backends.cpu.backend import CpuBackend
from optim_kernels.backends.cpu.library import instruction_sets
from optim_kernels.backends.portable.backend import Backend
from optim_kernels.ops.chunks import cut
from optim_kernels.ops.operands import ParamShard, StepDecision, scales_index
from optim_kernels.ops.quantization import decode, encode, row_start, scales_shape, threshold
from optim_kernels.ops.shards import MatrixJob
from optim_kernels.self_check import cases as check_cases
from optim_kernels.self_check import comparison as self_check
from tests.kernels.devices.targets import on
from tests.kernels.updates import adam, muon, sgd

CPU = torch.device("cpu")
shapes = st.lists(st.integers(1, 70), min_size=2, max_size=3).map(tuple)


def sample(shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def encoded(values, offset=0.5):
    return encode(values, torch.empty(scales_shape(values.shape)), offset)


def spread_out(shape, seed=0):
    """Rows whose sizes span from 0 to 40 octaves, so that every level occurs, and zeros."""
    spans = torch.linspace(0, 40, shape[0]).view(-1, *[1] * (len(shape) - 1))
    sizes = torch.exp2(-spans * sample(shape, seed + 1).sigmoid()) * (sample(shape, seed + 2) < 2)
    return sizes * sample(shape, seed).sign() + 0


@pytest.mark.parametrize("level", range(5))
@pytest.mark.parametrize("is_signed", [False, True])
def test_every_quantized_value_decodes_by_the_documented_formulas(is_signed, level):
    def expected(q):
        knee, n = (64, abs(q) - 15) if is_signed else (128, q - 31)
        knee >>= level
        size = 2.0 ** (n - 1) if n < 1 else 2 ** (n // knee) * (knee + n % knee) - knee
        return math.copysign(size * 0.375, q) if q else 0.0

    values = [*range(-127, 128), 0] if is_signed else range(256)
    scale = torch.tensor(0.375 if is_signed else -0.375).bfloat16().view(torch.int16) + level
    quantized = torch.tensor(values).to(torch.int8).view(1, -1)
    actual = decode(quantized, scale.view(torch.bfloat16).expand(1, 8))
    torch.testing.assert_close(actual[0].tolist(), list(map(expected, values)), rtol=1e-6, atol=0)


@settings(derandomize=True, max_examples=20, deadline=None)
@given(shapes, st.integers(-20, 30))
def test_each_value_comes_back_close_whatever_its_neighbours(shape, exponent):
    values = spread_out(shape) * 10.0**exponent
    peaks = values.abs().flatten(1).amax(1).view(-1, *[1] * (len(shape) - 1))
    error = (decode(*encoded(values)) - values).abs()
    assert (error <= values.abs() / 2 + peaks * 2**-21).all()
    back = decode(*encoded(sizes := values.abs()))
    assert ((back - sizes).abs() <= sizes / 10)[sizes > peaks * 2**-26].all()
    assert torch.equal(back > 0, sizes > 0), "a positive second moment must not become zero"


def test_a_block_is_only_as_coarse_as_its_range_needs():
    values = torch.ones(7, 32)
    values[:, 1] = torch.exp2(-torch.tensor([1, 3, 5, 9, 20, 40, math.inf]))
    assert (encoded(values)[1].view(torch.int16) & 7).flatten().tolist() == [0, 1, 2, 3, 4, 0, 0]
    gaussian = sample((256, 256))
    assert (decode(*encoded(gaussian)) - gaussian).norm() < 0.007 * gaussian.norm()


def test_masking_the_quantized_values_or_the_scales_gives_zeros():
    values = spread_out((40, 64))
    for quantized, scales in map(encoded, (values, values.abs())):
        mask, whole = sample((40, 64), 9) > 0, decode(quantized, scales)
        assert torch.equal(decode(quantized * mask, scales), whole * mask)
        assert not decode(quantized, scales * 0).any()


def test_zeros_stay_zeros_and_nothing_becomes_nan():
    assert not decode(*encoded(torch.zeros(2, 40))).any()
    for bad in (math.inf, -math.inf, math.nan, 3e38, 1e-44):
        assert decode(*encoded(torch.full((2, 40), bad))).isfinite().all()


def test_rounding_has_no_bias_over_the_steps():
    values = sample((4, 64))
    values[2:, 0] = 1e4
    for each in (values, values.square()):
        mean = sum(decode(*encoded(each, threshold(step))) for step in range(1, 145)) / 144
        torch.testing.assert_close(mean, each, rtol=0.01, atol=0.003)


@settings(derandomize=True, max_examples=20, deadline=None)
@given(shapes, st.integers(100, 3000))
def test_chunks_have_the_bits_of_the_whole(shape, limit):
    values, start = sample(shape), row_start(shape)
    (quantized, scales), seen = encoded(values), 0
    for index in cut(shape, limit, start):
        blocks = scales[scales_index(index, shape, start)]
        part = encode(values[index], blocks, 0.5)
        torch.testing.assert_close(part, (quantized[index], blocks), rtol=0, atol=0)
        seen += part[0].numel()
    assert seen == values.numel()


def stepped(backend, shape, extreme=None):
    """With a momentum of a half, every back end's arithmetic is exact up to the encoding."""
    grad, momentum = spread_out(shape, 3), spread_out(shape)
    grad[::2], momentum[::2] = grad[::2].abs(), momentum[::2].abs()  # Blocks without a sign.
    if extreme is not None:
        grad[1, 0], grad[2] = extreme, extreme
    tensors = torch.zeros(shape), grad, torch.zeros(shape), *encoded(momentum)
    weight, grad, direction, quantized, scales = (each.to(backend.device) for each in tensors)
    step = torch.tensor(5, device=backend.device)
    shard = ParamShard(weight, grad, step, (quantized,), scales=(scales,))
    job = MatrixJob(shard, muon(1.0, 0.5, False, 0.0), 1.0)
    backend.muon_direction([job], [direction], StepDecision())
    return [each.cpu() for each in (quantized, scales, direction)]


SHAPES = [(3, 32), (50, 33), (9, 5, 3, 3), (100, 301), (70, 256), (3, 70001)]
EXTREMES = [None, 0.0, 1e-37, 3e38, -math.inf]


@pytest.mark.parametrize("instruction_set", instruction_sets())
@pytest.mark.parametrize("shape", SHAPES)
def test_natively_quantized_values_have_the_portable_bits(instruction_set, shape):
    backend = CpuBackend(CPU, instruction_set)
    for extreme in EXTREMES:
        actual, expected = (stepped(each, shape, extreme) for each in (backend, Backend(CPU)))
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    assert backend.ran.keys() == {("muon_direction", backend.name)}


@on("interpreter")
def test_so_do_tritons(device):
    from optim_kernels.backends.triton.backend import TritonBackend

    backend = TritonBackend(device)
    for shape, extreme in zip(SHAPES, EXTREMES, strict=False):
        actual, expected = (stepped(each, shape, extreme) for each in (backend, Backend(CPU)))
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    assert backend.ran.keys() == {("muon_direction", "triton")}


@pytest.mark.parametrize("instruction_set", instruction_sets())
@pytest.mark.parametrize("shape", SHAPES)
def test_quantized_adamw_has_the_bits_of_decoding_stepping_and_encoding(instruction_set, shape):
    backend, update = CpuBackend(CPU, instruction_set), adam(0.1, 0.9, 0.99, 1e-8, 0.1)
    stored = encoded(spread_out(shape)), encoded(spread_out(shape, 3).square())
    moments = tuple(decode(*each) for each in stored)
    exact = ParamShard(sample(shape, 6), spread_out(shape, 7), torch.tensor(5), moments)
    values, scales = zip(*stored, strict=True)
    quantized = exact._replace(weight=exact.weight.clone(), moments=values, scales=scales)
    backend.update(update, [exact, quantized], StepDecision())
    expected = exact.weight, [encoded(each, threshold(5)) for each in moments]
    torch.testing.assert_close((quantized.weight, stored), expected, rtol=0, atol=0)
    assert backend.ran == {("adam", backend.name): 2}


@pytest.mark.parametrize("instruction_set", instruction_sets())
def test_native_kernels_pass_the_self_checks_int8_cases(instruction_set):
    cases = [case for case in check_cases.cases() if "int8" in case.name]
    assert len(cases) == 6
    for name, _, case, tolerance in cases:
        actual, expected = case(backend := CpuBackend(CPU, instruction_set)), case(Backend(CPU))
        assert all(self_check.agree(actual[k], expected[k], tolerance) for k in expected), name
        assert {kernel for _, kernel in backend.ran} <= {backend.name}


def test_scales_of_the_wrong_size_never_reach_native_code():
    if not instruction_sets():
        pytest.skip("needs the native kernels")
    quantized, scales = encoded(sample((4, 64)))
    shard = ParamShard(*sample((2, 4, 64)), torch.tensor(1), (quantized,), scales=(scales[:2],))
    with pytest.raises(RuntimeError):
        CpuBackend(CPU, "plain").update(sgd(1.0, 0.5, False, 0.0), [shard], StepDecision())
