import pytest
import torch

from optim_kernels.backends.portable.backend import Backend
from optim_kernels.newton_schulz.iteration import make_recipe
from optim_kernels.ops.operands import StepDecision
from optim_kernels.ops.updates import MatrixJob
from tests.kernels import averages
from tests.kernels.averages import LAYOUTS, RULES, SHAPE, assert_keeps_the_average
from tests.kernels.cpu.shards import PRECISIONS, assert_same_bits, kernels

PORTABLE = Backend(torch.device("cpu"))
GRAM = make_recipe(5, "default", "gram", torch.float32)


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("name", RULES)
def test_the_native_kernels_keep_it_in_every_layout(native, name, precision):
    for layout in LAYOUTS:
        assert_keeps_the_average(native, name, precision, layout)
    assert_keeps_the_average(native, name, precision, warmup=False)
    assert kernels(native) == {native.name}


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("name", RULES)
def test_the_portable_kernels_keep_it(name, precision):
    assert_keeps_the_average(PORTABLE, name, precision, "gaps")
    assert_keeps_the_average(PORTABLE, name, precision, warmup=False)


@pytest.mark.parametrize("name", RULES)
def test_float64_weights_have_a_float64_average(native, name):
    shard = averages.shards(name, "float32")[1].view(torch.Tensor.double)
    start = shard.weight.clone()
    averages.step(native, averages.updates(name, warmup=False)[1], shard)
    expected = start.lerp(shard.weight, 1 - averages.DECAY)
    torch.testing.assert_close(shard.moments[-1], expected, rtol=0, atol=1e-15)


@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_batch_may_mix_matrices_with_and_without_one(native, precision):
    updates = averages.updates("muon")
    apart, together = (averages.shards("muon", precision) for _ in range(2))
    for update, shard in zip(updates, apart, strict=True):
        averages.step(native, update, shard)
    decision = StepDecision(torch.tensor(0.5))
    native.advance([shard.step for shard in together], decision)
    jobs = [MatrixJob(shard, u, 1.5) for shard, u in zip(together, updates, strict=True)]
    native.muon(jobs, *SHAPE, GRAM, decision)
    for shard, expected in zip(together, apart, strict=True):
        assert_same_bits(shard, expected)
    assert kernels(native) == {native.name}


def test_only_the_descent_writes_it(native):
    shard = averages.shards("muon", "float32")[1]
    shard.step.add_(1)
    jobs, average = [MatrixJob(shard, averages.updates("muon")[1], 1.5)], shard.moments[-1]
    for backend in (native, PORTABLE):
        before = average.clone()
        backend.muon_direction(jobs * 2, [torch.empty(SHAPE), None], StepDecision())
        assert torch.equal(average, before)
        backend.muon_descend(jobs, [shard.grad], StepDecision())
        assert not torch.equal(average, before)
