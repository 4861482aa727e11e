"""Every back end keeps the weight average as float64 would."""

import functools
import itertools
import math

import pytest
import torch

from optim_kernels.backends.portable.backend import Backend
from optim_kernels.newton_schulz.iteration import NewtonSchulz
from optim_kernels.ops.operands import StepDecision
from optim_kernels.ops.precision import join_master
from optim_kernels.ops.updates import Adagrad, Adam, MatrixJob, Muon, Sgd, Update
from optim_kernels.selection import select
from optim_kernels.self_check.cases import expected_direction
from tests.kernels.devices.checks import backend_name
from tests.kernels.devices.targets import everywhere
from tests.kernels.shards import PRECISIONS, assert_same_bits, kernels, make_shard

PORTABLE = Backend(torch.device("cpu"))
GRAM = NewtonSchulz.of(5, "default", "gram", torch.float32)
DECAY, SHAPE = 0.6, (6, 11)
RULES = {  # The kernel, its number of moments, and other settings.
    "adam": (Adam(0.8, 0.9, 1e-3), 2, {"weight_decay": 0.3, "cautious": True}),
    "sgd": (Sgd(0.0, False, 0.1), 0, {}),
    "momentum": (Sgd(0.9, True, 0.1), 1, {}),
    "adagrad": (Adagrad(1e-3, 0.1), 1, {}),
    "muon": (Muon(0.9, True), 1, {"weight_decay": 0.3, "cautious": True}),
}
LAYOUTS = {
    "row-major": torch.clone,
    "transposed": lambda t: t.T.contiguous().T,
    "gaps": lambda t: t.repeat_interleave(2, -1)[:, ::2],
}


def updates(name, warmup=True):
    """The rule without the average, and with it."""
    fused, _, settings = RULES[name]
    plain = Update(name, functools.partial(expected_direction, fused), 0.2, fused=fused, **settings)
    return plain, plain._replace(ema_decay=DECAY, ema_warmup=warmup)


def shards(name, precision, device="cpu", layout="row-major"):
    """Before the first update: a shard without the average, and the same with it."""

    def fresh(*average):
        shard = make_shard(SHAPE, RULES[name][1], precision)
        shard = shard._replace(step=torch.tensor(0).to(device), moments=(*shard.moments, *average))
        return shard.view(lambda tensor: LAYOUTS[layout](tensor.to(device)))

    return fresh(), fresh(torch.zeros(SHAPE))


def on_the_cpu(shard):
    return shard.view(lambda tensor: tensor.cpu().clone())


def wide_weight(shard):
    shard = on_the_cpu(shard)
    return shard.weight if shard.master is None else join_master(shard.weight, shard.master)


def step(backend, update, shard, skip=False):
    scale = torch.tensor(math.nan if skip else 0.5).to(backend.device)
    decision = StepDecision(scale, scale.isnan())
    backend.advance([shard.step], decision)
    if isinstance(update.fused, Muon):
        backend.muon([MatrixJob(shard, update, 1.5)], *SHAPE, GRAM, decision)
    else:
        backend.update(update, [shard], decision)


def assert_keeps_the_average(backend, name, precision, layout="row-major", warmup=True):
    """It follows the weights in float64, a skip leaves it be, and the rest keeps its bits."""
    pair = list(
        zip(updates(name, warmup), shards(name, precision, backend.device, layout), strict=True)
    )
    (_, plain), (_, shard) = pair
    exact, counts = wide_weight(shard).double(), itertools.count(1)
    for skip in (True, False, True, False, False):
        before = on_the_cpu(shard)
        for update, each in pair:
            step(backend, update, each, skip)
        if skip:
            assert_same_bits(on_the_cpu(shard), before)
            continue
        assert_same_bits(on_the_cpu(shard._replace(moments=shard.moments[:-1])), on_the_cpu(plain))
        k, weight = next(counts), wide_weight(shard)
        decay = min(DECAY, (1 + k) / (10 + k)) if warmup else DECAY
        exact = decay * exact + (1 - decay) * weight.double()
        # Without a master, the average sees the weight before it is rounded.
        rounding = 2 * torch.finfo(weight.dtype).eps
        average = shard.moments[-1].cpu().double()
        torch.testing.assert_close(average, exact, rtol=rounding, atol=rounding)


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
    shard = shards(name, "float32")[1].view(torch.Tensor.double)
    start = shard.weight.clone()
    step(native, updates(name, warmup=False)[1], shard)
    expected = start.lerp(shard.weight, 1 - DECAY)
    torch.testing.assert_close(shard.moments[-1], expected, rtol=0, atol=1e-15)


@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_batch_may_mix_matrices_with_and_without_one(native, precision):
    pair = updates("muon")
    apart, together = (shards("muon", precision) for _ in range(2))
    for update, shard in zip(pair, apart, strict=True):
        step(native, update, shard)
    decision = StepDecision(torch.tensor(0.5))
    native.advance([shard.step for shard in together], decision)
    jobs = [MatrixJob(shard, u, 1.5) for shard, u in zip(together, pair, strict=True)]
    native.muon(jobs, *SHAPE, GRAM, decision)
    for shard, expected in zip(together, apart, strict=True):
        assert_same_bits(shard, expected)
    assert kernels(native) == {native.name}


def test_only_the_descent_writes_it(native):
    shard = shards("muon", "float32")[1]
    shard.step.add_(1)
    jobs, average = [MatrixJob(shard, updates("muon")[1], 1.5)], shard.moments[-1]
    for backend in (native, PORTABLE):
        before = average.clone()
        backend.muon_direction(jobs * 2, [torch.empty(SHAPE), None], StepDecision())
        assert torch.equal(average, before)
        backend.muon_descend(jobs, [shard.grad], StepDecision())
        assert not torch.equal(average, before)


@everywhere
@pytest.mark.parametrize("name", RULES)
def test_each_kernel_keeps_the_average(device, name):
    backend = select(device, backend_name(device))
    for index, precision in enumerate(PRECISIONS):
        assert_keeps_the_average(backend, name, precision, warmup=index % 2 == 0)
    ran = {kernel for operation, kernel in backend.ran if operation in (name, "muon_descend")}
    assert ran == {"triton" if backend.name == "triton" else "portable"}
    for layout in ("transposed", "gaps"):
        assert_keeps_the_average(backend, name, "float32", layout)
