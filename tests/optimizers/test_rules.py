"""The elementwise rules against torch's own."""

import pytest
import torch

import optim_factory
from optim_factory import build_optimizer
from tests.optimizers.support import (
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


def test_lamb_moves_a_zero_weight():
    model, optimizer = build("lamb")
    train(model, optimizer, [0])
    torch.testing.assert_close(model.norm.bias.abs(), torch.full((6,), 0.01), rtol=0, atol=1e-4)


@pytest.mark.parametrize("precision", ["master", "stochastic"])
def test_lamb_in_pieces_equals_lamb_on_whole_tensors(monkeypatch, precision):
    def run():
        model, optimizer = build("lamb", torch.bfloat16, precision=precision)
        train(model, optimizer, range(3))
        return weights(model), optimizer.kernels["norm"]

    whole, few_norms = run()
    monkeypatch.setattr("optim_kernels.backend.CPU_BATCH_BYTES", 32 * 15)
    pieces, many_norms = run()
    assert sum(many_norms.values()) > 2 * sum(few_norms.values())
    assert_same_bits(pieces, whole)


def test_state_of_the_wrong_shape_is_an_error_and_not_a_write_out_of_bounds(kernel):
    model, optimizer = build("adamw")
    optimizer.state[model.up.weight]["exp_avg"] = torch.zeros(2)
    with pytest.raises((RuntimeError, ValueError), match=r"size|shape"):
        train(model, optimizer, [0])
