"""The rules against other people's implementations."""

import copy
import functools
import sys
from unittest import mock

import pytest
import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

import optim_factory
from optim_factory import build_optimizer
from optim_factory.rules.lamb import Lamb
from optim_kernels.ops.precision import Fp32View
from tests import oracles
from tests.optimizer.support import (
    Oracle,
    assert_same_bits,
    build,
    config,
    kernels_of,
    net,
    set_gradients,
    train,
    weights,
)
from tests.oracles import relative_error

ADAMW = {"betas": (0.9, 0.98), "eps": 1e-8}


@pytest.mark.parametrize(
    ("rule", "keys", "peer", "peer_keys"),
    [
        ("adamw", {}, torch.optim.AdamW, ADAMW),
        ("adamw", {"fused": False}, torch.optim.AdamW, ADAMW),
        ("adamw", {"foreach": True}, torch.optim.AdamW, ADAMW),
        ("fused_adamw", {}, torch.optim.AdamW, ADAMW),
        ("adam", {}, torch.optim.Adam, {}),
        ("adam", {"foreach": True}, torch.optim.Adam, {}),
        ("adagrad", {}, torch.optim.Adagrad, {}),
        ("sgd", {"momentum": 0}, torch.optim.SGD, {}),
        ("sgd", {"nesterov": True}, torch.optim.SGD, {"momentum": 0.9, "nesterov": True}),
    ],
)
def test_equals_torch_after_clipping(kernel, rule, keys, peer, peer_keys):
    (model, optimizer), twin = build(rule, **keys), net()
    theirs = peer(twin.parameters(), lr=0.01, weight_decay=0.1, **peer_keys)
    for step in range(10):
        train(model, optimizer, [step])
        set_gradients(twin, step)
        norm = torch.nn.utils.clip_grad_norm_(twin.parameters(), 1.0)
        theirs.step()
    torch.testing.assert_close(weights(model), weights(twin), rtol=0, atol=2e-6)
    assert optimizer.grad_norm == pytest.approx(float(norm))


def test_adamw_used_directly_has_torchs_defaults(kernel):
    model, twin = net(), net()
    train(model, optim_factory.AdamW(model.parameters()), range(3))
    train(twin, torch.optim.AdamW(twin.parameters()), range(3))
    torch.testing.assert_close(weights(model), weights(twin), rtol=0, atol=1e-6)


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({}, "portable/fused"),
        ({"fused": False}, "portable"),
        ({"foreach": True}, "portable/foreach"),
    ],
)
def test_fused_and_foreach_pick_the_kernel(monkeypatch, keys, expected):
    monkeypatch.setenv("OPTIM_KERNEL", "portable")
    model, optimizer = build("adamw", **keys)
    train(model, optimizer, [0])
    assert set(optimizer.kernels["adam"]) == {expected}


def test_ns_kernel_picks_the_kernel():
    model, optimizer = build("muon", ns_kernel="portable")
    train(model, optimizer, [0])
    assert kernels_of(optimizer) == {"portable", "portable/fused"}


def test_the_average_equals_the_oracle_and_starts_from_weights_loaded_after_the_build(kernel):
    section, model = config("ema_adamw", ema_decay=0.3), net()
    optimizer = build_optimizer(model, section)
    optimizer.state_dict()
    model.load_state_dict({name: w + 1 for name, w in model.state_dict().items()})
    oracle = Oracle(model, section)
    for step in range(5):
        set_gradients(model, step, without=["head.weight"])
        oracle.step(model)
        optimizer.step()
    with optimizer.ema_weights():
        for name, average in weights(model).items():
            expected = oracle.state[name].get("ema", oracle.weights[name])
            torch.testing.assert_close(average, expected.float())


def test_ema_weights_restores_the_live_weights_after_an_exception():
    model, optimizer = build("fused_ema_adamw", torch.bfloat16, precision="master")
    train(model, optimizer, range(3))
    live = weights(model)
    with pytest.raises(RuntimeError, match="inside ema_weights"), optimizer.ema_weights():
        optimizer.step()
    assert_same_bits(weights(model), live)
    assert optimizer.state[model.up.weight]["ema"].dtype == torch.float32


@pytest.mark.parametrize("state_dtype", ["auto", "int8"])
@pytest.mark.parametrize("keys", [{}, {"eps": 0.0}, {"weight_average": {"decay": 0.5}}])
@pytest.mark.parametrize("rule", ["lamb", "jitlamb"])
def test_fused_lamb_equals_the_rule_as_written(kernel, monkeypatch, rule, keys, state_dtype):
    def run():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(70, 1001), nn.Conv2d(3, 5, 3)).to(
            memory_format=torch.channels_last
        )
        start = weights(model)
        optimizer = build_optimizer(model, config(rule, state_dtype=state_dtype, **keys))
        train(model, optimizer, range(3))
        return {name: w - start[name] for name, w in weights(model).items()}, optimizer.kernels

    limit = 1e-2 if state_dtype == "int8" else 1e-4  # A rule as written is encoded after each pass.
    fused, ran = run()
    monkeypatch.delattr(Lamb, "fused_update")
    written, _ = run()
    assert ran["lamb_measure"] == ran["lamb_descend"] == {kernel: 12}
    assert max(relative_error(fused[name], written[name].double()) for name in fused) < limit


def test_lamb_moves_a_zero_weight():
    model, optimizer = build("lamb")
    train(model, optimizer, [0])
    torch.testing.assert_close(model.norm.bias.abs(), torch.full((6,), 0.01), rtol=0, atol=1e-4)


@pytest.mark.parametrize("precision", ["master", "stochastic"])
@pytest.mark.parametrize("rule", ["lamb", "lion", "adafactor", "ema_adamw"])
def test_a_rule_in_pieces_equals_it_on_whole_tensors(monkeypatch, rule, precision):
    monkeypatch.setenv("OPTIM_KERNEL", "portable")

    def run():
        keys = {"fused": False} if rule == "ema_adamw" else {}
        model, optimizer = build(rule, torch.bfloat16, precision=precision, **keys)
        with mock.patch.object(Fp32View, "store", autospec=True, side_effect=Fp32View.store) as spy:
            train(model, optimizer, range(3))
        return weights(model), max(call.args[0].shape.numel() for call in spy.call_args_list)

    whole, largest_whole = run()
    monkeypatch.setattr("optim_kernels.backends.portable.backend.CPU_BATCH_BYTES", 32 * 20)
    pieces, largest_piece = run()
    assert (largest_whole, largest_piece) == (114, 19)
    assert_same_bits(pieces, whole)


def beside(rule, make_theirs, keys, without=(), **tolerance):
    """Ten unclipped steps of ours and of theirs, on a model that also has a convolution."""
    model, twin = net(), net()
    for each in (model, twin):
        each.conv = nn.Conv2d(2, 3, (4, 5))
    twin.load_state_dict(model.state_dict())
    ours = build_optimizer(model, config(rule, max_grad_norm=0, **keys))
    train(model, ours, range(10), without=without)
    train(twin, make_theirs(twin), range(10), without=without)
    torch.testing.assert_close(
        weights(model), weights(twin), **{"rtol": 0, "atol": 2e-6} | tolerance
    )


def test_lion_equals_lion_pytorch():
    lion = pytest.importorskip("lion_pytorch", reason="needs lion-pytorch").Lion
    beside("lion", lambda model: lion(model.parameters(), 0.01, weight_decay=0.1), {})


@pytest.mark.parametrize(
    ("lr", "keys"), [(0.01, {}), (0.5, {"beta2_decay": -0.5, "eps": (0.9, 0.3), "d": 1.1})]
)
def test_adafactor_equals_torchs(lr, keys):
    def torchs(model):
        return torch.optim.Adafactor(model.parameters(), lr, weight_decay=0.1, **keys)

    beside("adafactor", torchs, {"learning_rate": lr, **keys}, rtol=1e-5)


def test_adafactor_equals_that_of_the_transformers_trainer():
    from transformers.optimization import Adafactor

    keys = {"scale_parameter": False, "relative_step": False}
    beside("adafactor", lambda m: Adafactor(m.parameters(), 0.01, weight_decay=0.1, **keys), keys)


def test_adafactor_keeps_a_row_and_a_column_in_float32_and_bears_zero_gradients():
    model, optimizer = build("adafactor", torch.bfloat16, eps=[1e-30, 1e-3])
    train(model, optimizer, [0], scale=0.0)
    state = optimizer.state[model.up.weight]
    assert {name: (t.shape, t.dtype) for name, t in state.items() if name != "step"} == {
        "row_var": ((19, 1), torch.float32),
        "col_var": ((1, 6), torch.float32),
    }
    assert all(param.isfinite().all() for param in model.parameters())


def test_cautious_decay_equals_heavyballs(monkeypatch):
    heavyball = pytest.importorskip("heavyball", reason="needs heavyball")
    monkeypatch.setattr(heavyball.utils, "compile_mode", None)

    def theirs(model):
        keys = {"weight_decay": 0.1, "cautious_weight_decay": True}
        return heavyball.AdamW(model.parameters(), 0.01, (0.9, 0.98), 1e-8, **keys)

    beside("adamw", theirs, {"cautious_weight_decay": True}, atol=1e-5)


def test_normuon_equals_pytorch_optimizers(monkeypatch):
    pytest.importorskip("pytorch_optimizer", reason="needs pytorch_optimizer")
    from pytorch_optimizer import NorMuon

    # Its iteration runs in bfloat16, which is 1e-2 off by itself.
    module, name = sys.modules[NorMuon.__module__], "zero_power_via_newton_schulz_5"
    monkeypatch.setattr(module, name, functools.partial(getattr(module, name), dtype=torch.float32))
    torch.manual_seed(0)
    model = nn.Linear(48, 16, bias=False)
    twin, start = copy.deepcopy(model), model.weight.detach().clone()
    keys = {"ns_coefficients": "jordan", "muon_include": ["weight"], "weight_decay": 0.0}
    ours = build_optimizer(
        model, config("normuon", update_scale="original", max_grad_norm=0, **keys)
    )
    theirs = NorMuon(
        [{"params": [twin.weight], "use_muon": True}], lr=0.01, weight_decay=0.0, foreach=False
    )
    train(model, ours, range(5))
    train(twin, theirs, range(5))
    assert relative_error(model.weight - start, (twin.weight - start).double()) < 1e-4


@pytest.mark.parametrize("layer", [nn.Linear(5, 12), Conv1D(12, 5), nn.ConvTranspose1d(5, 12, 3)])
def test_normuon_normalizes_each_output_of_each_split_wherever_outputs_lie(layer):
    model, out_dim = nn.ModuleDict({"w": copy.deepcopy(layer)}), int(type(layer) is not nn.Linear)
    splits = [{"match": "w", "sizes": [4, 8]}]
    optimizer = build_optimizer(model, config("normuon", splits=splits, max_grad_norm=0))
    expected, states = model.w.weight.detach().double().movedim(out_dim, 0).split([4, 8]), [{}, {}]
    for step in range(3):
        train(model, optimizer, [step])
        grads = model.w.weight.grad.double().movedim(out_dim, 0).split([4, 8])
        parts = zip(expected, grads, states, strict=True)
        expected = [oracles.normuon(*part, lr=0.01, weight_decay=0.1) for part in parts]
    actual = model.w.weight.detach().double().movedim(out_dim, 0)
    torch.testing.assert_close(actual, torch.cat(expected), rtol=0, atol=5e-5)
    assert optimizer.state[model.w.weight]["output_var"].shape[out_dim] == 12


def test_state_of_the_wrong_shape_is_an_error_and_not_a_write_out_of_bounds(kernel):
    model, optimizer = build("adamw")
    optimizer.state[model.up.weight]["exp_avg"] = torch.zeros(2)
    with pytest.raises((RuntimeError, ValueError), match=r"size|shape"):
        train(model, optimizer, [0])
