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
from optim_kernels.self_check import cases as check_cases
from optim_kernels.self_check import comparison as self_check
from tests.kernels.updates import sgd

CPU = torch.device("cpu")
shapes = st.lists(st.integers(1, 70), min_size=2, max_size=3).map(tuple)


def sample(shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def encoded(values, offset=0.5):
    return encode(values, torch.empty(scales_shape(values.shape)), offset)


@settings(derandomize=True, max_examples=40, deadline=None)
@given(shapes, st.integers(-25, 30))
def test_a_value_comes_back_to_within_half_a_code(shape, exponent):
    values = sample(shape) * 10.0**exponent
    assert (decode(*encoded(values)) - values).abs().max() <= 0.0081 * values.abs().max()
    sizes = values.abs()
    back = decode(*encoded(sizes))
    assert (back.sqrt() - sizes.sqrt()).abs().max() <= 0.004 * sizes.sqrt().max()
    assert back.all(), "a positive second moment must not become zero"


def test_the_quantized_values_are_those_of_the_documented_formulas():
    values = torch.zeros(2, 32)
    values[:, :3] = torch.tensor([[-2.0, 1.0, 0.02], [4.0, 1.0, 1e-9]])
    quantized, scales = encoded(values, 0.4)
    assert quantized[:, :4].tolist() == [[-127, 85, 2, 0], [127, -1, -127, -128]]
    assert scales.tolist() == [[2.0], [-2.0]]


def test_zeros_stay_zeros_and_nothing_becomes_nan():
    assert not decode(*encoded(torch.zeros(2, 40))).any()
    for bad in (math.inf, -math.inf, math.nan, 3e38, 1e-44):
        assert decode(*encoded(torch.full((2, 40), bad))).isfinite().all()


def test_rounding_has_no_bias_over_the_steps():
    values = sample((4, 64))
    mean = sum(decode(*encoded(values, threshold(step))) for step in range(1, 145)) / 144
    assert (mean - values).abs().max() < 0.001


@settings(derandomize=True, max_examples=40, deadline=None)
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
    grad = sample(shape, 1)
    grad[0] = grad[0].abs() + 9  # Blocks without a sign.
    if extreme is not None:
        grad[1, 0], grad[2] = extreme, extreme
    quantized, scales = encoded(sample(shape))
    tensors = (each.to(backend.device) for each in (torch.zeros(shape), grad, quantized, scales))
    weight, grad, quantized, scales = tensors
    step = torch.tensor(5, device=backend.device)
    shard = ParamShard(weight, grad, step, (quantized,), scales=(scales,))
    backend.update(sgd(1.0, 0.5, False, 0.0), [shard], StepDecision())
    return quantized, scales, weight


@pytest.mark.parametrize("instruction_set", instruction_sets())
@pytest.mark.parametrize("shape", [(3, 32), (5, 33), (9, 5, 3, 3), (700, 301), (3, 70001)])
@pytest.mark.parametrize("extreme", [None, 0.0, 3e38, -math.inf])
def test_natively_quantized_values_have_the_portable_bits(instruction_set, shape, extreme):
    backend = CpuBackend(CPU, instruction_set)
    actual, expected = (stepped(each, shape, extreme) for each in (backend, Backend(CPU)))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    assert backend.ran == {("sgd", backend.name): 1}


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
