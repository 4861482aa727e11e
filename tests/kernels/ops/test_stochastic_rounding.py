"""The statistics of stochastic rounding on torch's operators, against float64."""

import math

import pytest
import torch
from torch import nn

from optim_factory import build_optimizer
from optim_kernels.backends.portable.backend import Backend
from optim_kernels.ops import noise, precision
from optim_kernels.ops.operands import Noise, ParamShard, StepDecision
from optim_kernels.ops.precision import Fp32View
from tests.kernels.shards import assert_same_bits, make_shard, random
from tests.kernels.updates import adam

CPU = torch.device("cpu")
SPACING = 2**-7  # Of bfloat16, from 1 to 2.


def errors(value, step=1, key=7, jitter=False):
    """What storing `value` adds to it, as a weight and as each of two moments."""
    stored = [torch.zeros_like(value, dtype=torch.bfloat16) for _ in range(3)]
    shard = ParamShard(
        stored[0], stored[0], torch.tensor(step), tuple(stored[1:]), None, Noise(key)
    )
    p = Fp32View(shard, StepDecision())
    for each in (p.weight, *p.moments):
        each.copy_(value)
    p.store(jitter)
    return torch.stack(stored).double() - value.double()


def largest_correlation(rows):
    return torch.corrcoef(rows).fill_diagonal_(0).abs().max()


@pytest.mark.parametrize("value", [1.0, 1 + 2**-23, 1 - 2**-24, 1.001, -0.3, 1e-30])
def test_over_all_noise_the_mean_is_exactly_the_value(value):
    many, bits = torch.full((1 << 16,), value), torch.arange(1 << 16, dtype=torch.int32)
    rounded = precision.round_stochastically(many, bits).double()
    assert rounded.mean() == many[0].double()
    assert len(rounded.unique()) <= 2


def test_over_all_factors_the_bias_is_a_small_part_of_a_spacing():
    values, factors = torch.linspace(1, 2, 3001).unsqueeze(1), noise._factors(CPU)
    rounded = precision.round_with_jitter(values.expand(-1, len(factors)), factors)
    bias = (rounded.double().mean(1) - values[:, 0]) / SPACING
    assert bias[60:-120].abs().max() < 0.005
    assert bias.abs().max() < 0.07  # Beside a power of two, where the spacing changes.
    assert (bias / values[:, 0] ** 2).mean().abs() < 5e-5  # Relative, and over an octave.


@pytest.mark.parametrize("jitter", [False, True])
def test_each_element_is_unbiased_over_steps_which_are_independent(jitter):
    steps, value = 2000, torch.full((16,), 1.3)
    series = torch.stack([errors(value, step, jitter=jitter) for step in range(steps)]).flatten(1)
    scores, limit = series / series.std(0), 4.5 / math.sqrt(steps)
    assert scores.mean(0).abs().max() < limit
    for lag in (1, 2, 3, 4, 16, 256):
        assert (scores[lag:] * scores[:-lag]).mean(0).abs().max() < limit
    assert largest_correlation(scores[:, ::16].T) < limit  # One element's weight and moments.
    other = torch.stack([errors(value, step, 8, jitter) for step in range(steps)]).flatten(1)
    assert (scores * other / other.std(0)).mean(0).abs().max() < limit  # Another tensor.


@pytest.mark.parametrize("shape", [(1024, 1024), (768, 3072), (512, 4096)])
def test_the_errors_of_a_matrix_form_no_pattern_that_a_product_would_amplify(shape):
    """The worst case is equal values. Independent errors have a norm of √rows + √cols."""
    for value, limit in ((torch.full(shape, 1.3), 2.0), (1.5 + random(*shape) / 10, 1.5)):
        error = errors(value)[0].float()
        error /= error.std()
        assert torch.linalg.matrix_norm(error, 2) < limit * sum(map(math.sqrt, shape))
        assert error.mean(0).abs().max() < 6 / math.sqrt(shape[0])
        assert error.mean(1).abs().max() < 6 / math.sqrt(shape[1])


@pytest.mark.parametrize("style", ["fused", "foreach", "loop"])
@pytest.mark.parametrize("beta2", [0.999, 0.9999])
def test_slow_decays_of_the_second_moment_and_the_weight_keep_their_rates(style, beta2):
    start, steps = torch.logspace(0, 4, 8192, base=2).bfloat16(), 1000
    zero = torch.zeros_like(start)
    moments = zero.clone(), start.clone()
    shard = ParamShard(start.clone(), zero, torch.tensor(0), moments, None, Noise(3))
    backend, update = Backend(CPU, style), adam(1e-4, 0.9, beta2, 1e-8, 0.1)
    for _ in range(steps):
        shard.step.add_(1)
        backend.update(update, [shard], StepDecision())
    for actual, rate, spread in ((shard.weight, 1 - 1e-5, 0.01), (moments[1], beta2, 0.15)):
        ratios = actual.double() / (start.double() * rate**steps)
        assert ratios.std() < spread
        assert abs(ratios.mean() - 1) < 4 * ratios.std() / math.sqrt(noise.PERIOD)
    assert not moments[0].any()


@pytest.mark.parametrize("style", ["fused", "foreach", "loop"])
def test_neither_cuts_nor_chunks_nor_strides_change_the_noise(style):
    """With these settings the moments' arithmetic is exact."""
    update, backend = adam(0.0, 0.5, 0.5, 1e-8, 0.0), Backend(CPU, style)
    expected, cut, strided = (
        make_shard((100, 131), 2, "stochastic")._replace(noise=Noise(5, 2**40)) for _ in range(3)
    )
    backend.update(update, [expected], StepDecision())
    backend.update(update, [strided := strided.view(lambda t: t.T.contiguous().T)], StepDecision())
    backend.chunk_elements = 5000
    backend.update(update, [cut.take((slice(*s),)) for s in ((7, 100), (0, 7))], StepDecision())
    assert_same_bits(cut, expected)
    assert_same_bits(strided, expected)


@pytest.mark.parametrize("rule", ["adamw", "muon"])
def test_training_by_updates_below_half_a_spacing_follows_float32(monkeypatch, rule):
    monkeypatch.setenv("OPTIM_KERNEL", "portable")
    x, start = random(256, 96, seed=1), (1 + random(96, 96).abs()).bfloat16().float()
    target = x @ (start + 0.05 * random(96, 96, seed=2)).T

    def moved(dtype, name):
        model = nn.Sequential(nn.Linear(96, 96, bias=False, dtype=dtype))
        weight = model[0].weight
        weight.data.copy_(start)
        keys = {"optimizer_type": rule, "learning_rate": 5e-4, "betas": (0.9, 0.999)}
        optimizer = build_optimizer(model, {**keys, "precision": name})
        for _ in range(100):
            optimizer.zero_grad()
            (x @ weight.float().T - target).square().mean().backward()
            optimizer.step()
        return (weight.detach() - start).flatten()

    exact = moved(torch.float32, "native")
    along = exact / exact.square().sum()
    assert moved(torch.bfloat16, "stochastic") @ along == pytest.approx(1, abs=0.05)
    assert moved(torch.bfloat16, "native") @ along < 0.05
