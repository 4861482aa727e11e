"""`offload_state` on a stack of experts: how it is cut, and that `explain` knows the peak."""

from unittest import mock

import pytest
import torch
from torch import nn

from optim_factory import explain, load_config
from optim_factory.cli import memory
from optim_factory.registry import OPTIMIZERS
from tests.config.helpers import isolate
from tests.distributed import world, zoo
from tests.kernels.backends.test_offload import CPU, LARGEST, on_the_host, start, step, streaming
from tests.kernels.devices.targets import on
from tests.optimizer import support
from tests.optimizer.support import assert_same_bits, config
from tests.optimizer.test_own_rules import register

EXPERTS, MATRIX = 7, 48 * 70
INT8 = {"dtype": torch.bfloat16, "state_dtype": "int8", "clip_scope": "parameter"}


def net(dtype=torch.float32):
    model = support.net()
    model.experts = nn.ParameterDict({"weight": torch.randn(EXPERTS, 48, 70)})
    return model.to(dtype)


@pytest.fixture
def rule(request, monkeypatch):
    """`own adamw` is a subclass of that rule, which has no fused kernel."""
    name, _, like = request.param.partition(" ")
    if like:
        isolate(monkeypatch, OPTIMIZERS)
        register(type("Own", (OPTIMIZERS.rule(like),), {}), OPTIMIZERS.classes[like])
    return name


def trained(device, rule, net=net, **keys):
    model, optimizer = start(device, rule, net=net, **keys)
    for number, factor in enumerate([1, torch.inf, 1]):
        step(model, optimizer, number, factor)
    return on_the_host(model, optimizer)


@pytest.mark.parametrize("keys", [{}, INT8, LARGEST], ids=["float32", "int8", "largest"])
@pytest.mark.parametrize("rule", ["muon", "normuon", "own normuon", "own adamw"], indirect=True)
def test_a_stack_stays_within_the_limit_and_keeps_its_bits(rule, keys):
    expected = trained(CPU, rule, **keys)
    limit = 7 * MATRIX if keys is INT8 else 26 * MATRIX
    with streaming(CPU, limit) as traffic:
        assert_same_bits(trained(CPU, rule, **keys, offload_state=True), expected)
    assert limit / 2 < traffic.peak <= limit


@on("stand_in")
def test_a_split_stack_comes_to_a_device_one_expert_at_a_time(device):
    def stack(dtype):
        weight = support.gradient("weight", (2, 6, 5), 0)
        return nn.ModuleDict({"experts": nn.ParameterDict({"weight": weight})})

    keys = {"net": stack, "splits": [{"match": "experts", "sizes": [4, 2]}], "ns_steps": 1}
    expected = trained(device, "muon", **keys)
    with streaming(device, 100) as traffic:
        actual = trained(device, "muon", **keys, offload_state=True)
    # This device's float16 products round differently in a batch of another size.
    torch.testing.assert_close(actual, expected, rtol=0, atol=2e-5)
    assert traffic.peak == 4 * 6 * 5


@pytest.mark.parametrize(
    ("rule", "matrices"),
    [
        ("adamw", 0),
        ("own lion", 0),
        ("muon", 1),
        ("normuon", 1),
        ("lamb", EXPERTS),
        ("adafactor", EXPERTS),
        ("own lamb", EXPERTS),
    ],
    indirect=["rule"],
)
def test_explain_gives_what_the_device_holds(rule, matrices):
    keys, limit = {"offload_state": True, "weight_average": {}}, 12_000
    cfg = load_config(config(rule, **keys))
    with streaming(CPU, limit) as traffic, mock.patch.object(memory, "DEVICE_BYTES", limit):
        model, optimizer = start(CPU, rule, net=net, **keys)
        step(model, optimizer, 0)
        state = [t for own in optimizer.state.values() for n, t in own.items() if n != "step"]
        pinned = sum(tensor.nbytes for tensor in state if tensor.is_pinned())
        estimate = memory.estimate(model, explain(model, cfg), cfg.optimizer)
    stack = optimizer.state[model.experts.weight].values()
    expert = sum(t.nbytes for t in stack if t.shape == model.experts.weight.shape) // EXPERTS
    assert traffic.peak == matrices * expert if matrices else limit / 2 < traffic.peak <= limit
    assert estimate.offloaded_state == pinned
    assert estimate.state == max(limit, traffic.peak) + sum(t.nbytes for t in state) - pinned


def _layouts(layouts):
    def trained(layout, **keys):
        model, optimizer = zoo.start(layout, "normuon", weight_average={}, **keys)
        zoo.train(model, optimizer, [0])
        zoo.train(model, optimizer, [1], without=["experts.weight"])
        with mock.patch.object(traffic, "peak", 0):
            others = [name for name in zoo.named_parameters(model) if name != "experts.weight"]
            zoo.train(model, optimizer, [2], without=others)
            return zoo.weights(model), traffic.peak

    for layout in layouts:
        with streaming(CPU, 400) as traffic:
            (expected, _), (actual, peak) = trained(layout), trained(layout, offload_state=True)
        assert_same_bits(actual, expected)
        assert peak <= 400  # Under FSDP2, the last rank holds no expert.


def test_every_rank_cuts_its_own_experts():
    world.run(4, _layouts, ["ddp", "fsdp2", "hsdp", "experts by rows too"])
