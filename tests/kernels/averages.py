"""What every back end owes the average of the weights."""

import functools
import itertools
import math

import torch

from optim_kernels.newton_schulz.iteration import make_recipe
from optim_kernels.ops.operands import StepDecision
from optim_kernels.ops.precision import join_master
from optim_kernels.ops.updates import Adagrad, Adam, MatrixJob, Muon, Sgd, Update
from optim_kernels.self_check.cases import _expected_direction
from tests.kernels.cpu.shards import assert_same_bits, make_shard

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
    plain = Update(
        name, functools.partial(_expected_direction, fused), 0.2, fused=fused, **settings
    )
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
        recipe = make_recipe(5, "default", "gram", torch.float32)
        backend.muon([MatrixJob(shard, update, 1.5)], *SHAPE, recipe, decision)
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
