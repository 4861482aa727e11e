import pytest
import torch
from torch import nn

from optim_factory import AdamW, ConfigError, Muon, OptimFactoryWarning, build_optimizer
from optim_kernels.ops.precision import join_master
from tests.optimizer.support import (
    assert_same_bits,
    build,
    config,
    gradient,
    kernels_of,
    net,
    snapshot,
    train,
    weights,
)


def ones(dtype, rule="adamw", seed=42, **keys):
    model = nn.Linear(64, 32, bias=False, dtype=dtype)
    nn.init.ones_(model.weight)
    routing = {"muon_include": [".*"]} if rule == "muon" else {}
    section = config(rule, learning_rate=1e-3, **routing, **keys)
    return model.weight, build_optimizer(model, {"seed": seed, "optimizer": section})


def full_weight(weight, optimizer):
    state = optimizer.state[weight]
    master = state.get("remainder", state.get("master"))
    return weight.detach().float() if master is None else join_master(weight.detach(), master)


@pytest.mark.parametrize(
    ("dtype", "precision", "expected"),
    [
        (torch.bfloat16, "native", 1.0),
        (torch.bfloat16, "master", 0.9048),
        (torch.float16, "master", 0.9048),
        (torch.bfloat16, "stochastic", 0.9048),
    ],
)
def test_weight_decay_reaches_16_bit_weights(kernel, dtype, precision, expected):
    weight, optimizer = ones(dtype, precision=precision)
    weight.grad = torch.zeros_like(weight)
    for _ in range(1000):
        optimizer.step()
    assert weight.float().mean().item() == pytest.approx(expected, abs=2e-3)
    assert {name.removesuffix("/fused") for name in kernels_of(optimizer)} == {kernel}


@pytest.mark.parametrize("rule", ["adamw", "muon"])
def test_master_tracks_float32_for_1000_steps_and_stochastic_does_on_average(rule):
    runs = [ones(torch.float32, rule)]
    runs += [ones(torch.bfloat16, rule, precision=name) for name in ("master", "stochastic")]
    for step in range(1000):
        grad = (gradient("w", (32, 64), step) + 0.2).bfloat16()
        for weight, optimizer in runs:
            weight.grad = grad.to(weight.dtype)
            optimizer.step()
    exact, master, stochastic = (full_weight(*run) for run in runs)
    torch.testing.assert_close(master, exact, rtol=0, atol=1e-5)
    error = stochastic - exact
    assert error.mean().abs() < 4 * error.std() / error.numel() ** 0.5 < 0.05 * (1 - exact.mean())


def test_the_bfloat16_master_costs_two_bytes():
    weight, optimizer = ones(torch.bfloat16, precision="master")
    sizes = {name: tensor.itemsize for name, tensor in optimizer.state[weight].items()}
    assert sizes == {"step": 8, "exp_avg": 4, "exp_avg_sq": 4, "remainder": 2}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("value", [0.0, -0.0, 3.0])
def test_weights_edited_after_the_build_are_respected(kernel, dtype, value):
    model, optimizer = build("adamw", dtype, precision="master")
    train(model, optimizer, range(2))
    model.up.weight.data.fill_(value)
    optimizer.param_groups[0]["lr"] = 0.0
    train(model, optimizer, [2])
    assert (model.up.weight == value).all()


def test_stochastic_rounding_goes_by_the_seed_and_leaves_the_global_generator_alone(kernel):
    def run(seed, global_seed):
        weight, optimizer = ones(torch.bfloat16, seed=seed, precision="stochastic")
        before = torch.manual_seed(global_seed).get_state()
        weight.grad = torch.ones_like(weight)
        optimizer.step()
        assert torch.equal(torch.get_rng_state(), before)
        return weight.detach()

    assert torch.equal(run(1, 1), run(1, 2))
    assert not torch.equal(run(1, 1), run(2, 1))


@pytest.mark.parametrize("precision", ["master", "stochastic"])
def test_float32_weights_are_not_affected(kernel, precision):
    (model, optimizer), (twin, native) = build("muon", precision=precision), build("muon")
    train(model, optimizer, range(2))
    train(twin, native, range(2))
    assert_same_bits(weights(model), weights(twin))


def test_stochastic_float16_is_refused():
    with pytest.raises(ConfigError, match=r"optimizer\.precision.*float16.*`master`"):
        build("adamw", torch.float16, precision="stochastic")


@pytest.mark.parametrize(
    ("dtype", "meant"), [(torch.bfloat16, "stochastic"), (torch.float16, "master")]
)
@pytest.mark.parametrize("rule", ["adamw", "muon", "adafactor"])
def test_by_default_each_dtype_gets_the_precision_that_trains_it(rule, dtype, meant):
    runs = build(rule, dtype), build(rule, dtype, precision=meant)
    for run in runs:
        train(*run, range(3))
    assert_same_bits(*(snapshot(*run) for run in runs))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    "make",
    [
        lambda model: AdamW(model.parameters(), lr=1e-4, weight_decay=0),
        lambda model: Muon(model.parameters(), lr=1e-4),
        lambda model: build_optimizer(model, {"learning_rate": 1e-4}),
    ],
)
def test_by_default_updates_far_below_the_spacing_of_16_bits_add_up(make, dtype, kernel):
    model = torch.nn.LayerNorm(4096, bias=False, dtype=dtype)
    optimizer = make(model)
    for _ in range(200):
        model.weight.grad = torch.full_like(model.weight, 0.01)
        optimizer.step()
    assert 1 - model.weight.double().mean().item() == pytest.approx(200 * 1e-4, rel=0.05)


def test_by_default_ranks_with_their_own_seeds_round_alike():
    models = net(torch.bfloat16), net(torch.bfloat16)
    for seed, model in enumerate(models):
        train(model, build_optimizer(model, {"seed": seed, "optimizer": {}}), range(3))
    assert_same_bits(*map(weights, models))


@pytest.mark.filterwarnings("error")
def test_another_packages_optimizer_may_not_round_with_care():
    section = {"optimizer_type": "torch.optim.SGD"}
    with pytest.warns(OptimFactoryWarning, match="SGD updates 16-bit weights by itself"):
        build_optimizer(net(torch.bfloat16), section)
    build_optimizer(net(torch.bfloat16), section | {"precision": "native"})
