"""The CPU's interpreter for recorded rules, against the rule called directly on each parameter."""

import functools
import math

import pytest
import torch
from torch import nn

from optim_factory import StateSpec
from optim_factory.registry import OPTIMIZERS
from tests.config.helpers import isolate
from tests.distributed import world, zoo
from tests.optimizer.support import assert_same_bits, snapshot, train
from tests.optimizer.test_compile import (
    CASES,
    FORMATS,
    RULES,
    SHAPES,
    assert_agree_to_rounding,
    build,
    directly,
    rule_of,
    trained,
)
from tests.optimizer.test_own_rules import own, register

LONG = [*SHAPES, (1100, 70)]
"""The last has two chunks, and the border between them cuts through a quantization block."""


@pytest.fixture(autouse=True)
def _isolated(monkeypatch):
    isolate(monkeypatch, OPTIMIZERS)
    monkeypatch.setenv("OPTIM_KERNEL", "cpu")


@pytest.mark.parametrize(("rule", "form"), [case for case in CASES if case[1] != "float64"])
def test_every_format_agrees_with_the_direct_call(rule, form):
    register(*RULES[rule])
    dtype, keys = FORMATS[form]
    actual, kernels = trained(dtype, LONG, **keys)
    assert_agree_to_rounding(actual, directly(dtype, LONG, **keys))
    assert kernels["interpreted"] == 3 * (len(LONG) - 1) - 1  # One is empty, and one misses a step.


def test_every_instruction_set_agrees_with_the_direct_call(kernel):
    register(*RULES["sums"])
    dtype, keys = FORMATS["int8"]
    actual, kernels = trained(dtype, **keys)
    assert_agree_to_rounding(actual, directly(dtype, **keys))
    assert ("interpreted" in kernels) == (kernel != "portable")


SPECIAL = torch.tensor([0.0, -0.0, 1, -1, 0.3, -2.5, 7, 1e-20, math.inf, -math.inf, math.nan])
FORMULAS = {
    "add": lambda x, y: (2 + x).add(y, alpha=0.3) + y,
    "subtract": lambda x, y: (1 - x).sub(y, alpha=0.3) - (-y),
    "divide": lambda x, y: 3 / x * (x / y) / 7,
    "addcmul": lambda x, y: x.addcmul(x, y, value=0.3).addcdiv(y, x, value=-2),
    "lerp": lambda x, y: x.lerp(y, 0.1) + x.lerp(y, weight=0.9),
    "lerp by a tensor": lambda x, y: torch.lerp(x, x / 2, y),
    "roots": lambda x, y: x.sqrt() + y.abs().rsqrt() + x**0.5 + y**-0.5,
    "powers": lambda x, y: x.square() + y**3 + x**-1 + y.pow(-2) + x.reciprocal(),
    "sign": lambda x, y: x.sign(),
    "maximum": lambda x, y: torch.maximum(x, y),
    "minimum": lambda x, y: torch.min(x, y),
    "clamp": lambda x, y: x.clamp(-1, 0.5) + y.clamp(max=0.5) + y.clip(min=0.1),
    "crossed bounds": lambda x, y: x.clamp(y, y / 2),
    "one bound": lambda x, y: x.clamp_min(0.2) + y.clamp_max(0.2),
    "order": lambda x, y: (x < y) + 2.0 * (x <= y) + 4.0 * (x > y) + 8.0 * (x >= y),
    "equality": lambda x, y: (x == y).float() + 2 * (x != y).to(x.dtype),
    "logic": lambda x, y: ((x > 0) & (y > 0) | ~(x > y)).type_as(x),
    "where": lambda x, y: torch.where(x > 0, y, 0.5) + x.where(y > 0, y),
    "masked_fill": lambda x, y: x.masked_fill(y < 0, 3),
    "constants": lambda x, y: torch.zeros_like(x).add_(y) + torch.ones_like(x) * torch.tensor(2.0),
    "fill": lambda x, y: x.clone().fill_(2) * torch.full_like(x, 3) + x.clone().zero_().add_(y),
    "in place": lambda x, y: x.clone().copy_(y).gt_(0).float().mul_(x).contiguous().neg_(),
    "out": lambda x, y: torch.mul(y, y, out=x.clone()).add(x),
    "a value that is used late": lambda x, y: (x + 1) * ((y + 2) * (x + 3) - (y + 4) * (x + 5)),
    "long": lambda x, y: functools.reduce(lambda z, n: z / 2 + y * n, range(100), x),
}
LACKING = {
    "tanh": lambda x, y: x.tanh(),
    "any power": lambda x, y: x**0.3,
    "a rounding mode": lambda x, y: x.div(y, rounding_mode="trunc"),
    "float64": lambda x, y: (x.double() + 1e-9 - x.double()).float(),
    "integers": lambda x, y: x.nan_to_num(0, 0, 0).int().float(),
    "a sum of bools": lambda x, y: ((x > 0) + (y > 0)).float(),
    "many live values": lambda x, y: sum([x * n for n in range(100)]),
}


@pytest.mark.parametrize("name", FORMULAS | LACKING)
def test_each_operator_treats_special_values_as_torchs_does(name):
    formula = (FORMULAS | LACKING)[name]

    def direction(p):
        p.state["result"] = formula(p.state["x"], p.state["y"])
        return p.grad

    register(rule_of(direction, state=lambda *_: dict.fromkeys(["x", "y", "result"], StateSpec())))
    x, y = torch.cartesian_prod(SPECIAL, SPECIAL).T
    optimizer = own(model := nn.ParameterList([torch.zeros(len(x))]))
    train(model, optimizer, [0])
    state = optimizer.state[model[0]]
    state["x"].copy_(x), state["y"].copy_(y)
    train(model, optimizer, [1])
    torch.testing.assert_close(state["result"], formula(x, y), equal_nan=True)
    assert optimizer.kernels["own"] == {"interpreted" if name in FORMULAS else "portable": 2}


def test_any_number_of_sums_and_passes():
    def measure(p):
        m = p.state["m"].lerp_(p.grad, 0.5)
        for name, terms in {"m": m * m, "g": p.grad**2, "both": m * p.grad, "up": m > 0}.items():
            p.add_up(name, terms)
        p.add_up("size", p.grad.new_ones(()))
        p.add_up("m", p.grad.abs())

    def again(p):
        p.add_up("g", p.grad.square() / p.sums["g"].add_(1))

    def direction(p):
        gain = p.sums["both"] / p.sums["m"].sqrt_() + p.sums["up"] / p.sums["size"] + p.sums["g"]
        return p.state["m"] * gain

    members = {"passes": lambda _: [measure, id, again], "state": lambda *_: {"m": StateSpec()}}
    register(rule_of(direction, **members), weight_decay=0.0)
    actual, kernels = trained(shapes=LONG)
    assert_agree_to_rounding(actual, directly(shapes=LONG))
    assert kernels["interpreted"] == 3 * (len(LONG) - 1) - 1


@pytest.mark.parametrize("rule", ["three moments", "sums"])
def test_the_bits_depend_on_neither_threads_nor_measuring_nor_compile(rule, request, monkeypatch):
    register(*RULES[rule])
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    monkeypatch.setattr("optim_factory.optimizer.step.compiled._require_compiler", lambda _: None)
    ends = []
    for threads, keys in [(1, {}), (2, {}), (1, {"track_stats": True}), (1, {"compile": True})]:
        torch.set_num_threads(threads)
        model, optimizer = build(torch.bfloat16, LONG, **keys)
        train(model, optimizer, range(2))
        ends.append(snapshot(model, optimizer))
        assert_same_bits(ends[-1], ends[0])


def test_autograd_learns_that_the_weights_have_moved():
    register(*RULES["three moments"])
    model, optimizer = build(shapes=[(64,)])
    loss = model[0].square().sum()
    train(model, optimizer, [0])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def stepped_zoo(layout="fsdp2"):
    register(*RULES["three moments"])
    model = zoo.zoo().bfloat16()
    model = zoo.LAYOUTS[layout](model) if layout else model
    optimizer = own(model, learning_rate=0.01, max_grad_norm=0)
    zoo.train(model, optimizer, range(2))
    assert optimizer.kernels["own"]["interpreted"]
    return zoo.weights(model)


def test_shards_get_the_bits_of_one_process():
    assert_same_bits(world.run(2, stepped_zoo)[0], stepped_zoo(None))
