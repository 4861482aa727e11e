"""The norm and the elementwise kernels, against float64."""

import functools
import math

import pytest
import torch

from optim_kernels.backends.portable.backend import Backend
from optim_kernels.ops.operands import Noise, ParamShard, StepDecision
from optim_kernels.ops.precision import join_master, split_master
from optim_kernels.ops.updates import MatrixJob, Muon
from optim_kernels.selection import select
from tests import oracles
from tests.kernels.devices.checks import backend_name, bits, no_host_sync
from tests.kernels.devices.targets import everywhere, on
from tests.kernels.updates import adagrad, adam, muon, sgd, update_of

STEP, SCALE, MARGIN = 4, 0.37, 16
ADAM = {"lr": 0.2, "betas": (0.8, 0.95), "eps": 1e-3, "weight_decay": 0.3}


def muon_around_a_given_update(w, g, state, lr=0.2, weight_decay=0.3):
    """The update is the gradient before its scale, and the direction is kept with the state."""
    state["b"] = 0.9 * state["b"] + g
    state["direction"] = g + 0.9 * state["b"]
    return w * (1 - lr * weight_decay) - lr * 1.5 * g / SCALE


# The rule, its oracle, and the oracle's names for its moments.
RULES = {
    "adamw": (adam(0.2, 0.8, 0.95, 1e-3, 0.3), functools.partial(oracles.adamw, **ADAM), "mv"),
    "adam": (
        adam(0.2, 0.8, 0.95, 1e-3, 0.3, "adam"),
        functools.partial(oracles.adam, **ADAM),
        "mv",
    ),
    "ema_adamw": (
        adam(0.2, 0.8, 0.95, 1e-3, 0.3, "ema_adamw", ema_decay=0.9),
        functools.partial(oracles.ema_adamw, ema_decay=0.9, **ADAM),
        ("m", "v", "ema"),
    ),
    "cautious adamw": (
        adam(0.2, 0.8, 0.95, 1e-3, 0.3, cautious=True),
        functools.partial(oracles.cautious(oracles.adamw), **ADAM),
        "mv",
    ),
    "cautious muon": (
        muon(0.2, 0.9, True, 0.3, cautious=True),
        functools.partial(oracles.cautious(muon_around_a_given_update), lr=0.2, weight_decay=0.3),
        "b",
    ),
    "sgd": (
        sgd(0.2, 0.9, True, 0.3),
        functools.partial(oracles.sgd, lr=0.2, momentum=0.9, nesterov=True, weight_decay=0.3),
        "b",
    ),
    "adagrad": (
        adagrad(0.2, 1e-3, 0.3),
        functools.partial(oracles.adagrad, lr=0.2, eps=1e-3, weight_decay=0.3),
        ("sum",),
    ),
    "lion": (
        update_of("lion", 0.2, 0.3, betas=(0.83, 0.91)),
        functools.partial(oracles.lion, lr=0.2, betas=(0.83, 0.91), weight_decay=0.3),
        "m",
    ),
    "muon": (muon(0.2, 0.9, True, 0.3), muon_around_a_given_update, "b"),
}
PRECISIONS = [
    "float32 native",
    "float16 native",
    "bfloat16 native",
    "float16 master",
    "bfloat16 master",
    "bfloat16 stochastic",
]


def make_shard(device, name, shape, precision="float32 native", step=STEP):
    dtype, precision = getattr(torch, precision.split()[0]), precision.split()[1]
    sample = functools.partial(torch.randn, shape, generator=torch.Generator().manual_seed(0))
    weight, master = split_master(sample(), dtype) if precision == "master" else (sample(), None)
    moments = [
        sample().abs().to(torch.float32 if precision == "master" or moment == "ema" else dtype)
        for moment in RULES[name][2]
    ]
    noise = Noise(2**32 - 5, 2**40 + 3) if precision == "stochastic" else None
    counter = torch.tensor(step).to(device)
    shard = ParamShard(weight.to(dtype), sample().to(dtype), counter, tuple(moments), master, noise)
    return shard.view(lambda tensor: tensor.to(device))


def tensors_of(shard):
    return [t for t in (shard.weight, shard.grad, *shard.moments, shard.master) if t is not None]


def wide_weight(shard):
    weight = shard.weight.cpu()
    return weight if shard.master is None else join_master(weight, shard.master.cpu())


def update(backend, rule, shards, scale=SCALE, skip=False):
    """Returns Muon's directions."""
    decision = StepDecision(
        torch.tensor(scale).to(backend.device), torch.tensor(skip).to(backend.device)
    )
    with no_host_sync(backend.device):
        if not isinstance(rule.fused, Muon):
            backend.update(rule, shards, decision)
            return [None] * len(shards)
        jobs = [MatrixJob(shard, rule, 1.5) for shard in shards]
        directions = [
            shard.grad.new_empty(shard.grad.shape, dtype=torch.float32) for shard in shards
        ]
        backend.muon_direction(jobs, directions, decision)
        backend.muon_descend(jobs, [shard.grad for shard in shards], decision)
        return directions


def assert_follows_the_oracle(backend, name, shards, rule=None):
    _, oracle, moments = RULES[name]
    expected = []
    for shard in shards:
        state = {key: m.cpu().double() for key, m in zip(moments, shard.moments, strict=True)}
        state["k"] = int(shard.step.cpu()) - 1
        grad = shard.grad.cpu().double() * SCALE
        expected.append((oracle(wide_weight(shard).double(), grad, state), state))
    grads = bits(shard.grad for shard in shards)
    directions = update(backend, rule or RULES[name][0], shards)
    assert bits(shard.grad for shard in shards) == grads
    for shard, direction, (weight, state) in zip(shards, directions, expected, strict=True):
        results = [wide_weight(shard), *shard.moments, direction]
        for actual, exact in zip(results, [weight, *map(state.get, moments)], strict=False):
            # One rounding of the result, and for torch-npu's operator one of the scaled gradient.
            rounding = torch.finfo(actual.dtype).eps
            atol = 2e-6 + (rounding / 4 if backend.name == "npu" else 0)
            is_moment = any(actual is moment for moment in shard.moments)
            on_torch = {kernel for _, kernel in backend.ran} != {"triton"}
            if shard.noise and is_moment and RULES[name][0].jitters and on_torch:
                rounding *= 2.4  # The largest factor, and the rounding after it.
            torch.testing.assert_close(actual.cpu().double(), exact, rtol=rounding, atol=atol)
        if direction is not None:
            torch.testing.assert_close(direction.cpu(), state["direction"].float())


@everywhere
@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("name", RULES)
def test_each_rule_follows_float64_on_ragged_sizes_and_writes_nothing_else(device, name, precision):
    backend = select(device, backend_name(device))
    # Start and length: aligned and not, within one tile and past it.
    cuts = [(MARGIN, 1), (MARGIN, 1028), (MARGIN + 1, 12), (MARGIN, 1027)]
    wholes = [make_shard(device, name, start + size + MARGIN, precision) for start, size in cuts]

    def margins():
        pairs = zip(wholes, cuts, strict=True)
        around = [
            (t[:start], t[-MARGIN:]) for shard, (start, _) in pairs for t in tensors_of(shard)
        ]
        return [bits(sides) for sides in around]

    before = margins()
    shards = [
        shard.view(lambda tensor, start=start: tensor[start:-MARGIN])
        for shard, (start, _) in zip(wholes, cuts, strict=True)
    ]
    assert_follows_the_oracle(backend, name, shards)
    assert margins() == before
    fused = backend.name == "triton" or name in ("adamw", "ema_adamw")
    assert {kernel for _, kernel in backend.ran} == {backend.name if fused else "portable"}


@everywhere
def test_one_launch_serves_long_and_short_tensors_at_their_own_steps(device):
    sizes_and_steps = [(8, 1), (16384, 2), (4, 10**7), (16388, 3), (12, 2**33)]
    shards = [make_shard(device, "adamw", size, step=step) for size, step in sizes_and_steps]
    assert_follows_the_oracle(select(device, backend_name(device)), "adamw", shards)


@everywhere
@pytest.mark.parametrize("name", ["adamw", "muon"])
def test_any_strides_and_a_rate_on_the_device(device, name):
    backend, make = (
        select(device, backend_name(device)),
        functools.partial(make_shard, device, name),
    )
    mixed = make((6, 6))
    shards = [
        make((4, 3, 2, 5)).view(lambda tensor: tensor.permute(0, 3, 1, 2)),
        make((5, 8)).view(lambda tensor: tensor[:, ::2]),
        make((6, 4), "bfloat16 stochastic").view(torch.t),
        mixed._replace(grad=mixed.grad.t()),
        mixed.view(torch.clone)._replace(grad=mixed.grad[0].expand(6, 6)),
        make(()),
    ]
    assert_follows_the_oracle(backend, name, shards)
    rule = RULES[name][0]._replace(lr=torch.tensor(0.2).to(device))
    assert_follows_the_oracle(backend, name, [make(10)], rule)


@everywhere
@pytest.mark.parametrize("name", RULES)
def test_a_skipped_step_changes_no_bit(device, name):
    shards = [make_shard(device, name, 20, precision, step=1) for precision in PRECISIONS]
    for shard in shards:
        shard.grad.fill_(math.inf)
    before = [bits(tensors_of(shard)) for shard in shards]
    update(select(device, backend_name(device)), RULES[name][0], shards, math.nan, skip=True)
    assert [bits(tensors_of(shard)) for shard in shards] == before


@on("interpreter", "hardware")
@pytest.mark.parametrize("precision", PRECISIONS)
def test_the_roundings_are_those_of_the_portable_kernel_bit_for_bit(device, precision):
    """With a learning rate of one half, the arithmetic is the same in any order."""
    special = torch.tensor([0.0, -0.0, math.inf, -math.inf, math.nan, 65504.0, 3e38, 6e-8])
    results = []
    for backend in (select(device, backend_name(device)), Backend(torch.device("cpu"))):
        shard = make_shard(backend.device, "sgd", 1000, precision)
        shard = shard._replace(noise=shard.noise and shard.noise._replace(as_fused=True))
        shard.weight[:8].copy_(special.to(shard.weight))
        shard.grad[8:16].copy_(special.to(shard.grad))
        update(backend, sgd(0.5, 0.5, False, 0.0), [shard], scale=2.0**-3)
        results.append([t.cpu() for t in (shard.weight, wide_weight(shard), *shard.moments)])
    torch.testing.assert_close(*results, rtol=0, atol=0, equal_nan=True)


@everywhere
def test_the_norm_follows_float64_and_sees_one_bad_element(device):
    backend, generator = select(device, backend_name(device)), torch.Generator().manual_seed(0)
    tensors = [
        torch.randn(size, generator=generator).to(device, dtype)
        for dtype in (torch.float32, torch.float16, torch.bfloat16)
        for size in (1, 1023, 16400)
    ]
    tensors += [tensors[2][1:], tensors[2][::3], tensors[2].view(-1, 4).t(), tensors[5] * 1e4]
    with no_host_sync(device):
        norm = backend.norm(tensors)
    exact = math.sqrt(sum(float(tensor.cpu().double().square().sum()) for tensor in tensors))
    assert math.isclose(norm.cpu(), exact, rel_tol=1e-6)
    assert backend.ran["norm", backend.name] >= len(tensors) - 1
    for bad in (math.inf, math.nan):
        tensors[7][-1:].fill_(bad)
        assert not backend.norm([tensors[0], tensors[7]]).cpu().isfinite()
