import math

import pytest
import torch
from torch import nn

from optim_factory import ConfigError, Muon, build_optimizer, explain
from tests import oracles
from tests.optimizer.support import assert_same_bits, gradient, net, train, weights

pytestmark = pytest.mark.usefixtures("kernel")

SECTION = {"optimizer_type": "muon", "learning_rate": 0.1, "max_grad_norm": 0}


def updates(layers, grads, **keys):
    """What one step adds to each layer's weight, from zero."""
    model = nn.ModuleDict(layers)
    optimizer = build_optimizer(model, {**SECTION, "muon_include": [".*"], **keys})
    params = [next(layer.parameters()) for layer in layers.values()]
    for param, grad in zip(params, grads, strict=True):
        nn.init.zeros_(param)
        param.grad = torch.empty_like(param).copy_(grad.reshape(param.shape))
    optimizer.step()
    return [param.detach() for param in params]


def expected(grad, **settings):
    grad = grad.double()
    return oracles.muon(
        torch.zeros_like(grad), grad, {}, lr=0.1, weight_decay=0, **settings
    ).float()


def assert_close(actual, wanted):
    assert oracles.relative_error(actual, wanted) < 1e-3


def linear(rows, cols):
    return nn.Linear(cols, rows, bias=False)


class Experts(nn.Module):
    def __init__(self, *shape):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(shape))


def test_a_tied_head_that_is_registered_first_is_one_parameter_on_adamw():
    model = nn.ModuleDict({"out": linear(11, 6), "mix": linear(6, 6), "table": nn.Embedding(11, 6)})
    model.table.weight = model.out.weight
    optimizer = build_optimizer(model, SECTION)
    holders = [g for g in optimizer.param_groups for p in g["params"] if p is model.out.weight]
    assert [group["algorithm"] for group in holders] == ["adamw"]


def test_a_conv_equals_its_2d_twin_in_any_memory_format():
    grad = gradient("conv", (256, 8), 0)
    last = nn.Conv2d(8, 256, 1).to(memory_format=torch.channels_last)
    layers = {"a": linear(256, 8), "b": nn.Conv2d(8, 256, 1), "c": last}
    for update in updates(layers, [grad] * 3):
        assert_close(update.flatten(1), expected(grad))


def test_channels_last_and_transposed_kernels_are_their_out_by_rest_matrices():
    grad = gradient("conv", (10, 4, 3, 3), 0)
    last = nn.Conv2d(4, 10, 3).to(memory_format=torch.channels_last)
    a, b = updates({"a": last, "b": nn.ConvTranspose2d(4, 10, 3)}, [grad, grad.transpose(0, 1)])
    assert_close(a, expected(grad))
    assert_close(b.transpose(0, 1), expected(grad))


def test_a_huge_gradient_does_not_touch_its_neighbours_in_the_batch():
    a, b, c = (gradient(name, (16, 24), 0) for name in "abc")
    calm, loud = (
        updates({name: linear(16, 24) for name in "abc"}, [a, b * scale, c]) for scale in (1, 1e6)
    )
    assert_same_bits(loud[::2], calm[::2])
    assert_close(loud[1], calm[1])


def test_experts_are_four_matrices_and_a_conv1d_of_their_shape_is_one():
    grad = gradient("experts", (4, 16, 32), 0)
    layers = {"experts": Experts(4, 16, 32), "conv": nn.Conv1d(16, 4, 32)}
    experts, conv = updates(layers, [grad, grad])
    assert_close(experts, torch.stack([expected(one) for one in grad]))
    assert_close(conv, expected(grad))


@pytest.mark.parametrize("scale", ["match_adamw", "original"])
def test_a_fused_qkv_equals_three_linears(scale):
    grad, sizes = gradient("qkv", (64, 24), 0), [32, 16, 16]
    splits = [{"match": "qkv", "sizes": sizes}]
    (fused,) = updates({"qkv": linear(64, 24)}, [grad], splits=splits, update_scale=scale)
    layers = {name: linear(size, 24) for name, size in zip("qkv", sizes, strict=True)}
    assert_close(fused, torch.cat(updates(layers, grad.split(sizes), update_scale=scale)))


def test_sizes_with_the_wrong_sum_are_an_error_at_build():
    with pytest.raises(ConfigError, match="splits"):
        updates({"qkv": linear(64, 24)}, [], splits=[{"match": "qkv", "sizes": [32, 16]}])


@pytest.mark.parametrize(
    ("name", "shape", "scale"),
    [("original", (32, 8), 2.0), ("original", (8, 32), 1.0), ("spectral_unclamped", (8, 32), 0.5)],
)
def test_the_other_scales_and_jordans_coefficients(name, shape, scale):
    grad = gradient("w", shape, 0)
    keys = {"update_scale": name, "ns_coefficients": "jordan", "ns_steps": 4}
    (update,) = updates({"w": linear(*shape)}, [grad], **keys)
    assert_close(update, expected(grad, scale=scale, rows=oracles.JORDAN * 4))


def test_loras_first_zero_gradient_moves_a_by_decay_alone():
    model = nn.ModuleDict({"lora_A": linear(4, 16), "lora_B": linear(16, 4)})
    nn.init.zeros_(model.lora_B.weight)
    before = weights(model)
    optimizer = build_optimizer(model, {**SECTION, "weight_decay": 0.5, "muon_include": [".*"]})
    model.lora_B(model.lora_A(torch.ones(16))).sum().backward()
    optimizer.step()
    torch.testing.assert_close(model.lora_A.weight, before["lora_A.weight"] * 0.95)
    assert 0 < model.lora_B.weight.norm() < math.inf


def test_autocast_does_not_reach_the_step():
    grad = gradient("w", (16, 40), 0)
    with torch.autocast("cpu", torch.bfloat16):
        (update,) = updates({"w": linear(16, 40)}, [grad])
    assert_close(update, expected(grad))


def test_small_unnamed_matrices_all_go_to_muon():
    model, twin = net(), net()
    direct = Muon(model.parameters(), lr=0.1)
    assert [group["algorithm"] for group in direct.param_groups] == ["muon", "adamw"]
    train(model, direct, range(2))
    train(twin, build_optimizer(twin, {**SECTION, "muon_include": [r"(?!norm).*weight"]}), range(2))
    assert_same_bits(weights(model), weights(twin))


def test_a_vector_in_a_muon_group_is_refused():
    with pytest.raises(ValueError, match="holds a vector"):
        Muon([{"params": [nn.Parameter(torch.ones(3))], "algorithm": "muon"}])


def test_the_groups_are_the_plan():
    section = {**SECTION, "no_decay_1d": True, "weight_decay": 0.1, "adamw_lr": 0.003}
    model = net()
    built = {
        name: (group["algorithm"], group["lr"], group["weight_decay"])
        for group in build_optimizer(model, section).param_groups
        for name in group["param_names"]
    }
    planned = explain(model, section).params
    assert built == {name: (p.algorithm, p.lr, p.weight_decay) for name, p in planned.items()}
