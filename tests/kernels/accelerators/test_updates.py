"""The norm and the elementwise kernels, against float64."""

import functools
import math

import pytest
import torch

from optim_kernels.backend import Backend
from optim_kernels.operands import Gate, Noise, Slot
from optim_kernels.precision import join_master, split_master
from optim_kernels.rules import Adagrad, Adam, Muon, MuonJob, Sgd
from optim_kernels.selection import select
from tests import oracles
from tests.kernels.accelerators.checks import backend_name, bits, no_host_sync
from tests.kernels.accelerators.targets import everywhere, on

STEP, SCALE, MARGIN = 4, 0.37, 16
ADAM = {"lr": 0.2, "betas": (0.8, 0.95), "eps": 1e-3, "weight_decay": 0.3}


def muon_around_a_given_update(w, g, state):
    """The update is the gradient before its scale, and the direction is kept with the state."""
    state["b"] = 0.9 * state["b"] + g
    state["direction"] = g + 0.9 * state["b"]
    return w * (1 - 0.2 * 0.3) - 0.2 * 1.5 * g / SCALE


# The rule, its oracle, and the oracle's names for its moments.
RULES = {
    "adamw": (Adam(0.2, 0.8, 0.95, 1e-3, 0.3), functools.partial(oracles.adamw, **ADAM), "mv"),
    "adam": (Adam(0.2, 0.8, 0.95, 1e-3, 0.3, False), functools.partial(oracles.adam, **ADAM), "mv"),
    "ema_adamw": (
        Adam(0.2, 0.8, 0.95, 1e-3, 0.3, ema_decay=0.9),
        functools.partial(oracles.ema_adamw, ema_decay=0.9, **ADAM),
        ("m", "v", "ema"),
    ),
    "sgd": (
        Sgd(0.2, 0.9, True, 0.3),
        functools.partial(oracles.sgd, lr=0.2, momentum=0.9, nesterov=True, weight_decay=0.3),
        "b",
    ),
    "adagrad": (
        Adagrad(0.2, 1e-3, 0.3),
        functools.partial(oracles.adagrad, lr=0.2, eps=1e-3, weight_decay=0.3),
        ("sum",),
    ),
    "muon": (Muon(0.2, 0.9, True, 0.3), muon_around_a_given_update, "b"),
}
PRECISIONS = [
    "float32 native",
    "float16 native",
    "bfloat16 native",
    "float16 master",
    "bfloat16 master",
    "bfloat16 stochastic",
]


def make_slot(device, name, shape, precision="float32 native", step=STEP):
    dtype, precision = getattr(torch, precision.split()[0]), precision.split()[1]
    sample = functools.partial(torch.randn, shape, generator=torch.Generator().manual_seed(0))
    weight, master = split_master(sample(), dtype) if precision == "master" else (sample(), None)
    moments = [
        sample().abs().to(torch.float32 if precision == "master" or moment == "ema" else dtype)
        for moment in RULES[name][2]
    ]
    noise = Noise(2**32 - 5, 2**40 + 3) if precision == "stochastic" else None
    counter = torch.tensor(step).to(device)
    slot = Slot(weight.to(dtype), sample().to(dtype), counter, tuple(moments), master, noise)
    return slot.view(lambda tensor: tensor.to(device))


def tensors_of(slot):
    return [t for t in (slot.weight, slot.grad, *slot.moments, slot.master) if t is not None]


def wide_weight(slot):
    weight = slot.weight.cpu()
    return weight if slot.master is None else join_master(weight, slot.master.cpu())


def update(backend, rule, slots, scale=SCALE, skip=False):
    """Returns Muon's directions."""
    gate = Gate(torch.tensor(scale).to(backend.device), torch.tensor(skip).to(backend.device))
    with no_host_sync(backend.device):
        if not isinstance(rule, Muon):
            backend.update(rule, slots, gate)
            return [None] * len(slots)
        jobs = [MuonJob(slot, rule, 1.5) for slot in slots]
        directions = [slot.grad.new_empty(slot.grad.shape, dtype=torch.float32) for slot in slots]
        backend.muon_direction(jobs, directions, gate)
        backend.muon_descend(jobs, [slot.grad for slot in slots], gate)
        return directions


def assert_follows_the_oracle(backend, name, slots, rule=None):
    _, oracle, moments = RULES[name]
    expected = []
    for slot in slots:
        state = {key: m.cpu().double() for key, m in zip(moments, slot.moments, strict=True)}
        state["k"] = int(slot.step.cpu()) - 1
        grad = slot.grad.cpu().double() * SCALE
        expected.append((oracle(wide_weight(slot).double(), grad, state), state))
    grads = bits(slot.grad for slot in slots)
    directions = update(backend, rule or RULES[name][0], slots)
    assert bits(slot.grad for slot in slots) == grads
    for slot, direction, (weight, state) in zip(slots, directions, expected, strict=True):
        results = [wide_weight(slot), *slot.moments, direction]
        for actual, exact in zip(results, [weight, *map(state.get, moments)], strict=False):
            # One rounding of the result, and for torch-npu's operator one of the scaled gradient.
            rounding = torch.finfo(actual.dtype).eps
            atol = 2e-6 + (rounding / 4 if backend.name == "npu" else 0)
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
    wholes = [make_slot(device, name, start + size + MARGIN, precision) for start, size in cuts]

    def margins():
        pairs = zip(wholes, cuts, strict=True)
        around = [(t[:start], t[-MARGIN:]) for slot, (start, _) in pairs for t in tensors_of(slot)]
        return [bits(sides) for sides in around]

    before = margins()
    slots = [
        slot.view(lambda tensor, start=start: tensor[start:-MARGIN])
        for slot, (start, _) in zip(wholes, cuts, strict=True)
    ]
    assert_follows_the_oracle(backend, name, slots)
    assert margins() == before
    fused = backend.name == "triton" or name == "adamw"
    assert {kernel for _, kernel in backend.ran} == {backend.name if fused else "portable"}


@everywhere
def test_one_launch_serves_long_and_short_tensors_at_their_own_steps(device):
    sizes_and_steps = [(8, 1), (16384, 2), (4, 10**7), (16388, 3), (12, 2**33)]
    slots = [make_slot(device, "adamw", size, step=step) for size, step in sizes_and_steps]
    assert_follows_the_oracle(select(device, backend_name(device)), "adamw", slots)


@everywhere
@pytest.mark.parametrize("name", ["adamw", "muon"])
def test_any_strides_and_a_rate_on_the_device(device, name):
    backend, make = select(device, backend_name(device)), functools.partial(make_slot, device, name)
    mixed = make((6, 6))
    slots = [
        make((4, 3, 2, 5)).view(lambda tensor: tensor.permute(0, 3, 1, 2)),
        make((5, 8)).view(lambda tensor: tensor[:, ::2]),
        make((6, 4), "bfloat16 stochastic").view(torch.t),
        mixed._replace(grad=mixed.grad.t()),
        mixed.view(torch.clone)._replace(grad=mixed.grad[0].expand(6, 6)),
        make(()),
    ]
    assert_follows_the_oracle(backend, name, slots)
    rule = RULES[name][0]._replace(lr=torch.tensor(0.2).to(device))
    assert_follows_the_oracle(backend, name, [make(10)], rule)


@everywhere
@pytest.mark.parametrize("name", RULES)
def test_a_skipped_step_changes_no_bit(device, name):
    slots = [make_slot(device, name, 20, precision, step=1) for precision in PRECISIONS]
    for slot in slots:
        slot.grad.fill_(math.inf)
    before = [bits(tensors_of(slot)) for slot in slots]
    update(select(device, backend_name(device)), RULES[name][0], slots, math.nan, skip=True)
    assert [bits(tensors_of(slot)) for slot in slots] == before


@on("interpreter", "hardware")
@pytest.mark.parametrize("precision", PRECISIONS)
def test_the_roundings_are_those_of_the_portable_kernel_bit_for_bit(device, precision):
    """With a rate of one half, the arithmetic is the same in any order."""
    special = torch.tensor([0.0, -0.0, math.inf, -math.inf, math.nan, 65504.0, 3e38, 6e-8])
    results = []
    for backend in (select(device, backend_name(device)), Backend(torch.device("cpu"))):
        slot = make_slot(backend.device, "sgd", 1000, precision)
        slot.weight[:8].copy_(special.to(slot.weight))
        slot.grad[8:16].copy_(special.to(slot.grad))
        update(backend, Sgd(0.5, 0.5, False, 0.0), [slot], scale=2.0**-3)
        results.append([t.cpu() for t in (slot.weight, wide_weight(slot), *slot.moments)])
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
