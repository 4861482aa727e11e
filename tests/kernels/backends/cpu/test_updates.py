import math

import pytest
import torch

from optim_kernels.backends.portable.backend import Backend
from optim_kernels.ops.operands import ParamShard, StepDecision
from tests import oracles
from tests.kernels.shards import (
    PRECISIONS,
    assert_same_bits,
    kernels,
    make_shard,
    random,
)
from tests.kernels.updates import adagrad, adam, sgd

PORTABLE = Backend(torch.device("cpu"), "loop")
ADAM = {"lr": 0.01, "betas": (0.9, 0.98), "eps": 1e-3, "weight_decay": 0.1}
ADAMW = adam(0.01, 0.9, 0.98, 1e-3, 0.1)
SGD = {"lr": 0.01, "momentum": 0.0, "nesterov": False, "weight_decay": 0.1}
RULES = {  # The rule, its number of moments, and its oracle with the same settings.
    "adamw": (ADAMW, 2, oracles.adamw, ADAM),
    "adam": (adam(0.01, 0.9, 0.98, 1e-3, 0.1, "adam"), 2, oracles.adam, ADAM),
    "ema": (
        adam(0.01, 0.9, 0.98, 1e-3, 0.1, "ema_adamw", ema_decay=0.25),
        3,
        oracles.ema_adamw,
        {**ADAM, "ema_decay": 0.25},
    ),
    "cautious": (
        adam(0.01, 0.9, 0.98, 1e-3, 0.1, cautious=True),
        2,
        oracles.cautious(oracles.adamw),
        ADAM,
    ),
    "sgd": (sgd(**SGD), 0, oracles.sgd, SGD),
    "momentum": (sgd(0.01, 0.9, False, 0.1), 1, oracles.sgd, {**SGD, "momentum": 0.9}),
    "nesterov": (
        sgd(0.01, 0.9, True, 0.1),
        1,
        oracles.sgd,
        {**SGD, "momentum": 0.9, "nesterov": True},
    ),
    "adagrad": (
        adagrad(0.01, 1e-3, 0.1),
        1,
        oracles.adagrad,
        {"lr": 0.01, "eps": 1e-3, "weight_decay": 0.1},
    ),
}
SIZES = [1, 3, 8, 15, 16, 17, 100, 65536 + 19]  # Around a vector, and past a thread's chunk.
HALF = StepDecision(torch.tensor(0.5))


@pytest.mark.parametrize("name", RULES)
def test_each_rule_equals_its_oracle_with_the_clip_folded_in(native, name):
    rule, moments, oracle, settings = RULES[name]
    shards = [make_shard([size], moments, seed=size) for size in SIZES]
    for shard in shards:
        torch._foreach_zero_([shard.step, *shard.moments])
    exact, state = torch.cat([shard.weight for shard in shards]).double(), {}
    grad = torch.cat([shard.grad for shard in shards])
    for _ in range(4):
        native.advance([shard.step for shard in shards], HALF)
        native.update(rule, shards, HALF)
        exact = oracle(exact, 0.5 * grad.double(), state, **settings)
    torch.testing.assert_close(torch.cat([shard.weight for shard in shards]), exact.float())
    if name == "ema":
        torch.testing.assert_close(torch.cat([s.moments[2] for s in shards]), state["ema"].float())
    assert torch.equal(torch.cat([shard.grad for shard in shards]), grad)
    assert kernels(native) == {native.name}


# With these settings every product is exact, so only the bit rules could differ.
@pytest.mark.parametrize("precision", PRECISIONS)
def test_weights_and_momentum_follow_the_bit_rules(native, precision):
    shard = make_shard([4099], 1, precision)
    edges = [0.0, -0.0, math.inf, -math.inf, math.nan, 65504.0, 3.38e38, 6e-8, 2e-5, 1e-39]
    shard.weight[: len(edges) ** 2] = torch.tensor(edges).repeat(len(edges))
    shard.grad[: len(edges) ** 2] = torch.tensor(edges).repeat_interleave(len(edges))
    expected = shard.view(torch.clone)
    for _ in range(3):
        native.update(sgd(0.25, 0.5, True, 0.0), [shard], StepDecision())
        PORTABLE.update(sgd(0.25, 0.5, True, 0.0), [expected], StepDecision())
        shard.step.add_(1)
    assert_same_bits(shard, expected)
    assert kernels(native) == {native.name}


@pytest.mark.parametrize("precision", ["bfloat16", "stochastic"])
def test_the_second_moment_follows_the_bit_rules(native, precision):
    shard, expected = (make_shard([4099], 2, precision) for _ in range(2))
    native.update(adam(0.1, 0.5, 0.5, 1e-8, 0.0), [shard], StepDecision())
    PORTABLE.update(adam(0.1, 0.5, 0.5, 1e-8, 0.0), [expected], StepDecision())
    assert torch.equal(shard.moments[1], expected.moments[1])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_16_bit_value_is_read_and_rounded_like_torch(native, dtype):
    weight = torch.arange(-32768, 32768).short().view(dtype)
    grad = weight.float().roll(1) / 2  # Lands on ties, in the subnormal range too.
    expected = (weight.float() - grad).to(dtype)
    native.update(
        sgd(1.0, 0.0, False, 0.0), [ParamShard(weight, grad, torch.tensor(1), ())], StepDecision()
    )
    torch.testing.assert_close(weight, expected, rtol=0, atol=0, equal_nan=True)
    assert kernels(native) == {native.name}


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("name", ["ema", "adagrad"])
def test_each_precision_is_near_the_portable_kernel(native, name, precision):
    rule, moments, *_ = RULES[name]
    shard, expected = (make_shard([1003], moments, precision) for _ in range(2))
    native.update(rule, [shard], HALF)
    PORTABLE.update(rule, [expected], HALF)
    for a, b in zip(
        (shard.weight, *shard.moments), (expected.weight, *expected.moments), strict=True
    ):
        torch.testing.assert_close(a, b)


LAYOUTS = {
    "channels_last": lambda t: t.contiguous(memory_format=torch.channels_last),
    "gaps": lambda t: t.repeat_interleave(2, -1)[..., ::2],
    "unaligned": lambda t: torch.cat([t.new_zeros(1), t.flatten()])[1:].view(t.shape),
    "negated": lambda t: torch._neg_view(-t),
}


@pytest.mark.parametrize("precision", ["float32", "stochastic", "bfloat16 master"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_strides_do_not_change_a_bit(native, layout, precision):
    def fresh():
        return make_shard([5, 3, 2, 7], 2, precision)

    expected, odd = fresh(), LAYOUTS[layout]
    native.update(ADAMW, [expected], HALF)
    a, b, c = fresh(), fresh(), fresh()
    shards = [
        fresh().view(odd),
        fresh(),
        a._replace(weight=odd(a.weight)),
        b._replace(grad=odd(b.grad)),
        c._replace(moments=(c.moments[0], odd(c.moments[1]))),
    ]
    native.update(ADAMW, shards, HALF)
    for shard in shards:
        assert_same_bits(shard, expected)
    assert native.ran == {("adam", native.name): 6}


@pytest.mark.parametrize("precision", PRECISIONS)
def test_nothing_beside_a_view_is_written(native, precision):
    for size in (1, 7, 33):
        whole = make_shard([size + 40], 3, precision)
        before = whole.view(torch.clone)
        native.update(RULES["ema"][0], [whole.view(lambda t: t[20:-20])], StepDecision())
        for side in (slice(20), slice(-20, None)):
            assert_same_bits(*(shard.view(lambda t: t[side]) for shard in (whole, before)))  # noqa: B023
        assert not torch.equal(whole.moments[2], before.moments[2])


@pytest.mark.parametrize("precision", ["float32", "stochastic"])
def test_neither_threads_nor_cuts_change_a_bit(native, set_threads, precision):
    expected, shard = (make_shard([200_003], 2, precision) for _ in range(2))
    set_threads(1)
    native.update(ADAMW, [expected], HALF)
    set_threads(3)
    cuts = [shard.view(lambda t: t[:1001]), shard.view(lambda t: t[1001:], 1001)]
    native.update(ADAMW, cuts, HALF)
    assert_same_bits(shard, expected)


def test_thousands_of_tensors_are_each_stepped_once(native):
    weights, step = torch.zeros(2500, 3), torch.tensor(1)
    native.update(
        sgd(1, 0, False, 0),
        [ParamShard(w, torch.ones(3), step, ()) for w in weights],
        StepDecision(),
    )
    assert weights.eq(-1).all()


def test_a_skip_changes_nothing(native):
    shard, before = (make_shard([50], 2) for _ in range(2))
    native.advance([shard.step], StepDecision(skip=torch.tensor(True)))
    native.update(ADAMW, [shard], StepDecision(skip=torch.tensor(True)))
    assert_same_bits(shard, before)
    assert shard.step == before.step


def test_autograd_learns_that_a_weight_has_changed(native):
    shard = make_shard([4], 2, "bfloat16 master")
    with torch.enable_grad():
        loss = shard.weight.requires_grad_().square().sum()
    native.update(ADAMW, [shard], StepDecision())
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


class Wrapped(torch.Tensor):
    pass


@pytest.mark.parametrize("convert", [torch.Tensor.double, lambda t: t.as_subclass(Wrapped)])
def test_other_dtypes_and_subclasses_go_to_the_portable_kernel(native, convert):
    expected = make_shard([9], 1)
    shard = expected.view(torch.clone).view(convert)
    native.update(RULES["adagrad"][0], [shard, expected], HALF)
    torch.testing.assert_close(torch.Tensor(shard.weight.float()), expected.weight)
    assert native.ran == {("adagrad", "portable"): 1, ("adagrad", native.name): 1}


@pytest.mark.parametrize(
    "damage",
    [
        {"grad": torch.ones(5)},
        {"moments": (torch.ones(100), torch.ones(5))},
        {"master": torch.ones(5, dtype=torch.int16)},
    ],
)
def test_sizes_that_disagree_never_reach_native_code(native, damage):
    with pytest.raises(ValueError, match="differ in shape"):
        native.update(
            ADAMW, [make_shard([100], 2, "bfloat16 master")._replace(**damage)], StepDecision()
        )
    assert not native.ran


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_the_norm_is_exact_and_the_same_on_any_number_of_threads(native, set_threads, dtype):
    grads = [random(size, seed=size).to(dtype) for size in [*SIZES, 300_000]]
    grads += [odd(random(2, 3, 4, 5).to(dtype)) for odd in LAYOUTS.values()]
    grads.append(torch.ones(1, dtype=dtype).expand(7))
    exact = math.sqrt(sum(float(grad.double().square().sum()) for grad in grads))
    norms = set()
    for threads in (1, 2, 3):
        set_threads(threads)
        norms.add(float(native.norm(grads)))
    assert list(norms) == [pytest.approx(exact, rel=1e-12)]
    assert kernels(native) == {native.name}


@pytest.mark.parametrize("value", [3e38, 1e-38, math.inf, math.nan])
def test_the_norm_is_finite_exactly_where_the_gradients_are(native, value):
    for dtypes in ([torch.float32] * 2, [torch.float32, torch.float64]):
        norm = native.norm([torch.full((50,), value, dtype=dtype) for dtype in dtypes])
        assert float(norm) == pytest.approx(10 * value, rel=1e-6, abs=0, nan_ok=True)


@pytest.mark.parametrize("with_odd", [False, True])
def test_each_norm_has_the_bits_that_it_has_alone(native, with_odd):
    torch.manual_seed(0)
    tensors = [torch.randn(200_001), torch.randn(3).bfloat16(), torch.full((5,), torch.inf)]
    if with_odd:
        tensors[1:1] = [torch.randn(9, 8)[:, ::2], torch.randn(7, dtype=torch.float64)]
    norms = native.norm_of_each(tensors)
    assert norms.tolist() == [native.norm([tensor]).item() for tensor in tensors]
    torch.testing.assert_close(norms, torch.stack([t.double().norm() for t in tensors]))
