import math

import pytest
import torch

from optim_kernels.backends.portable.backend import Backend
from optim_kernels.newton_schulz.iteration import NewtonSchulz
from optim_kernels.ops import noise, precision
from optim_kernels.ops.operands import Noise, ParamShard, StepDecision
from optim_kernels.ops.updates import MatrixJob
from tests.kernels.updates import adam, muon


def test_a_bfloat16_weight_and_its_remainder_are_exactly_the_master():
    bits = torch.randint(-(2**31), 2**31, (200_000,), generator=torch.Generator().manual_seed(0))
    value = torch.cat([bits.int().view(torch.float32), torch.tensor([0.0, -0.0, math.inf, 3.4e38])])
    value = value[~value.isnan()]
    weight, remainder = precision.split_master(value, torch.bfloat16)
    joined = precision.join_master(weight, remainder)
    assert torch.equal(joined.view(torch.int32), value.view(torch.int32))
    untied = remainder != -0x8000
    assert torch.equal(weight[untied], value.bfloat16()[untied])


def expected_bits(where, step, stream, index):
    """The released formula, in Python's integers."""

    def mix(x):
        x %= 2**32
        x = (x ^ x >> 16) * 0x7FEB352D % 2**32
        x = (x ^ x >> 15) * 0x846CA68B % 2**32
        return x ^ x >> 16

    return mix(where.offset + index + mix(where.key + mix(4 * step + stream))) >> 16


def assert_draws_the_released_bits(device):
    """On both sides of each carry from the low half of the word, and of its wrap."""
    for step, key, count in [(1, 7, 1), (2**29 + 3, 2**32 - 5, 2**16), (2**33, 2**31, 2**17 + 9)]:
        word = noise.stream_words(Noise(key), torch.tensor(step).to(device), 3)[2]
        for first in (0, 2**16 - 3, 2**31 - 3, 2**40 - 3):
            where = Noise(key, first - int(word.cpu()))
            bits = noise.hashed_bits(where, word, count).cpu()
            near = {(edge + i) % count for edge in (0, 2**16, 2**17) for i in range(-5, 6)}
            indices = [*near, *range(0, count, 997)]
            assert bits[indices].tolist() == [expected_bits(where, step, 2, i) for i in indices]


def test_the_random_bits_are_the_released_ones():
    assert_draws_the_released_bits(torch.device("cpu"))


def assert_keeps_nan_inf_and_zero(device):
    words = [0x7FFFFFFF, -1, 0x7FC00000, 0x7F800000, -0x800000, 0, -(2**31)]
    value = torch.tensor(words, dtype=torch.int32).view(torch.float32)
    there, bits = value.to(device), torch.tensor(0xFFFF, dtype=torch.int32).to(device)
    for each in (
        precision.round_stochastically(there, bits),
        precision.round_with_jitter(there, torch.tensor(1.01).to(device)),
        precision.join_master(*precision.split_master(there, torch.bfloat16)),
    ):
        torch.testing.assert_close(each.cpu().float(), value, rtol=0, atol=0, equal_nan=True)
        assert each.cpu()[-2:].signbit().tolist() == [False, True]


def test_nan_inf_and_zero_stay():
    assert_keeps_nan_inf_and_zero(torch.device("cpu"))


ADAM = adam(0.1, 0.9, 0.99, 1e-8, 0.1, "ema_adamw", ema_decay=0.9)


@pytest.mark.parametrize("rule", [ADAM, muon(0.1, 0.9, True, 0.1)])
@pytest.mark.parametrize("kind", ["float32", "master", "stochastic"])
@pytest.mark.parametrize("skip", [False, True])
def test_a_gate_on_the_device_acts_like_one_on_the_host(rule, kind, skip):
    def run(decision):
        torch.manual_seed(0)
        weight = torch.randn(4, 6).to(torch.float32 if kind == "float32" else torch.bfloat16)
        shard = ParamShard(
            weight,
            torch.randn_like(weight) * (math.inf if skip else 1),
            torch.tensor(1),
            tuple(torch.rand(4, 6) for _ in range(3 if rule is ADAM else 1)),
            torch.ones(4, 6, dtype=torch.int16) if kind == "master" else None,
            Noise(1) if kind == "stochastic" else None,
        )
        backend = Backend(weight.device)
        if decision:
            backend.advance([shard.step], decision)
            if rule is ADAM:
                backend.update(rule, [shard], decision)
            else:
                ns = NewtonSchulz.of(5, "default", "gram", None)
                backend.muon([MatrixJob(shard, rule, 1.0)], 4, 6, ns, decision)
        return shard.weight, shard.step, shard.moments, shard.master

    expected = run(None if skip else StepDecision())
    torch.testing.assert_close(run(StepDecision(skip=torch.tensor(skip))), expected, rtol=0, atol=0)
