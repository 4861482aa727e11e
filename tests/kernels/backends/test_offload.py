"""`offload_state`: the same bits, from little state on the device, few copies and one wait."""

import contextlib
import math
from unittest import mock

import pytest
import torch
from torch.utils._pytree import tree_map_only

from optim_factory import build_optimizer
from optim_factory.optimizer.step import backward, offload
from optim_factory.registry import OPTIMIZERS
from tests.config.helpers import isolate
from tests.kernels.devices import streams
from tests.kernels.devices.checks import no_host_sync
from tests.kernels.devices.targets import on
from tests.optimizer import support
from tests.optimizer.support import RULES, assert_same_bits, config, gradient
from tests.optimizer.test_own_rules import register
from tests.optimizer.test_step_in_backward import learn

CPU = torch.device("cpu")
LIMIT = 60_000
SMALLEST = {"dtype": torch.bfloat16, "state_dtype": "int8", "step_in_backward": True}
LARGEST = {"dtype": torch.bfloat16, "precision": "master", "weight_average": {}, "track_stats": 2}


def streaming(device, limit=LIMIT):
    if hasattr(torch.get_device_module(device), "Stream") and device != CPU:  # Real hardware.
        return mock.patch.object(offload, "DEVICE_BYTES", limit)
    return streams.simulated(limit, on_the_cpu=device == CPU)


def start(device, rule, dtype=torch.float32, net=support.wide_net, **keys):
    model = net(dtype).to(device)
    return model, build_optimizer(model, config(rule, max_grad_norm=10, **keys))


def step(model, optimizer, number, factor=1.0, around=contextlib.nullcontext):
    """The stand-in has no autograd, so this calls the hooks as FSDP2 does."""
    params = dict(reversed(list(model.named_parameters())))
    grads = [
        (gradient(n, p.shape, number) * factor).to(p.dtype).to(p.device) for n, p in params.items()
    ]
    with around():
        for param, grad in zip(params.values(), grads, strict=True):
            param.grad = grad
            for hook in (param._post_accumulate_grad_hooks or {}).values():
                hook(param)
        optimizer.step()


def on_the_host(model, optimizer):
    everything = support.weights(model), optimizer.state_dict()["state"]
    return tree_map_only(torch.Tensor, lambda tensor: tensor.cpu().clone(), everything)


def assert_changes_no_bit(device, rule, keys, net=support.wide_net):
    def run(**keys):
        model, optimizer = start(device, rule, net=net, **keys)
        for number, factor in enumerate([1, 1, math.inf, 1]):
            step(model, optimizer, number, factor)
        return on_the_host(model, optimizer), support.kernels_of(optimizer)

    with mock.patch.object(backward, "BUCKET_BYTES", 20_000):
        expected, kernels = run(**keys)
        with streaming(device, LIMIT if net is support.wide_net else 1500):
            actual, offloaded_kernels = run(**keys, offload_state=True)
    assert_same_bits(actual, expected)
    assert offloaded_kernels == kernels


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("keys", [SMALLEST, LARGEST], ids=["smallest", "largest"])
def test_it_changes_no_bit_of_the_native_kernels(rule, keys):
    assert_changes_no_bit(CPU, rule, keys)


@on("stand_in", "hardware")
@pytest.mark.parametrize(
    ("rule", "keys"),
    [("adamw", {}), ("adafactor", LARGEST), ("normuon", {"step_in_backward": True})],
)
def test_it_changes_no_bit_on_a_device(device, rule, keys):
    assert_changes_no_bit(device, rule, keys, support.net)


@pytest.mark.parametrize("like", ["adamw", "adafactor", "normuon"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_both_keys_change_no_bit_of_a_plug_in_rule(like, dtype, monkeypatch):
    """A subclass has no fused kernel, so its own formulas run."""

    def run(**keys):
        model, optimizer = start(CPU, "own", dtype, clip_scope="parameter", **keys)
        for number in range(3):
            learn(model, optimizer, [number], poisoned=["up.weight"] * (number == 1))
        assert "own" in optimizer.kernels or like == "normuon"
        return on_the_host(model, optimizer)

    isolate(monkeypatch, OPTIMIZERS)
    register(type("Own", (OPTIMIZERS.rule(like),), {}), OPTIMIZERS.classes[like])
    expected = run()
    with streaming(CPU), mock.patch.object(backward, "BUCKET_BYTES", 20_000):
        assert_same_bits(run(step_in_backward=True, offload_state=True), expected)


def large_state(optimizer):
    states = optimizer.state.items()
    return [t for p, s in states for n, t in s.items() if n != "step" and t.shape == p.shape]


@on("stand_in")
@pytest.mark.parametrize("keys", [{}, {"step_in_backward": True}], ids=["alone", "in backward"])
def test_each_byte_travels_once_each_way_and_the_host_waits_once(device, keys):
    with streaming(device) as traffic, mock.patch.object(backward, "BUCKET_BYTES", 20_000):
        model, optimizer = start(device, "adamw", offload_state=True, **keys)
        step(model, optimizer, 0)
        traffic.counts.clear()
        step(model, optimizer, 1, around=lambda: no_host_sync(device))
        state, counts = large_state(optimizer), traffic.counts
        assert all(tensor.is_cpu and tensor.is_pinned() for tensor in state)
    assert counts["bytes up"] == counts["bytes down"] == sum(tensor.nbytes for tensor in state)
    assert counts["copies up"] == counts["copies down"] < 2.5 * len(state)
    assert 2 * model.up.weight.nbytes > LIMIT >= traffic.peak > LIMIT / 2
    assert (traffic.held, counts["host waits"]) == (0, 1)
    pieces = (counts["device waits"] + 2) // 2  # One wait for its arrival, one before it is freed.
    assert counts["kernels beside an upload"] >= (pieces / 2 if keys else pieces - 1)


@pytest.mark.parametrize("rule", ["muon", "lamb"])
def test_a_matrix_above_the_limit_is_alone_on_the_device(rule):
    with streaming(CPU, 20_000) as traffic:
        model, optimizer = start(CPU, rule, offload_state=True)
        step(model, optimizer, 0)
        largest = sum(t.nbytes for t in optimizer.state[model.up.weight].values() if t.ndim)
    assert traffic.peak == largest > 20_000


@on("stand_in", "hardware")
def test_checkpoints_and_the_average_do_not_depend_on_it(device):
    keys = {"net": support.net, "weight_average": {"decay": 0.5}}
    with streaming(device):
        runs = [start(device, "adamw", offload_state=each, **keys) for each in (False, True)]
        blank = runs[1][1].state_dict()["state"][0]
        assert [blank[name].device for name in ("step", "exp_avg", "ema")] == [device, CPU, CPU]
        for run in runs:
            step(*run, 0)
        saved = [optimizer.state_dict() for _, optimizer in runs]
        averages = []
        for (model, optimizer), other in zip(runs, reversed(saved), strict=True):
            optimizer.load_state_dict(other)
            step(model, optimizer, 1)
            with optimizer.ema_weights():
                averages.append([param.detach().cpu().clone() for param in model.parameters()])
        assert [{t.device for t in large_state(each)} for _, each in runs] == [{device}, {CPU}]
        assert_same_bits(*(on_the_host(*run) for run in runs))
        assert_same_bits(*averages)


def test_it_does_nothing_for_parameters_on_the_host():
    with mock.patch.object(offload, "get_device_module") as streams_of:
        runs = [start(CPU, "adamw", offload_state=each) for each in (False, True)]
        for run in runs:
            step(*run, 0)
    assert_same_bits(*(on_the_host(*run) for run in runs))
    assert not streams_of.called
