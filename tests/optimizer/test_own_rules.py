"""Rules that a program or a plug-in writes, against the public names."""

import functools
import json
import os
import random
import runpy
from pathlib import Path

import pytest
import torch
from torch import nn

from optim_factory import (
    AdamWConfig,
    ConfigError,
    MatrixRule,
    MuonConfig,
    OptimizerConfig,
    Rule,
    StateSpec,
    build_optimizer,
    explain,
    register_optimizer_config,
    register_rule,
)
from optim_factory.registry import OPTIMIZERS
from optim_factory.rules.adamw import AdamW
from optim_kernels.ops.precision import join_master
from tests.config.helpers import isolate
from tests.distributed import world, zoo
from tests.distributed.test_checkpoints import resume, save_midway
from tests.optimizer.support import (
    assert_same_bits,
    build,
    gradient,
    net,
    reported,
    snapshot,
    through_dcp,
    through_disk,
    train,
    weights,
)

PLUG_IN = Path(__file__).parents[2] / "examples" / "plugin" / "optim_factory_signum.py"
GENERATOR = torch.Generator()

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


@pytest.fixture(autouse=True)
def _own_registry(monkeypatch):
    isolate(monkeypatch, OPTIMIZERS)


def register(rule, base=OptimizerConfig, **fields):
    """Under the name "own", in place of any other."""
    OPTIMIZERS.classes.pop("own", None), OPTIMIZERS._builders.pop("own", None)
    hints = {key: type(value) for key, value in fields.items()}
    register_optimizer_config("own")(type("Own", (base,), {"__annotations__": hints, **fields}))
    register_rule("own")(rule)


def own(model, **keys):
    section = {"optimizer_type": "own", "learning_rate": 1.0, "max_grad_norm": 0, **keys}
    return build_optimizer(model, section)


def test_the_plug_in_example_has_master_weights_and_resumes_exactly():
    runpy.run_path(PLUG_IN)
    keys = {"learning_rate": 1e-4, "max_grad_norm": 0, "precision": "master"}
    (model, optimizer), (twin, resumed) = (build("signum", torch.bfloat16, **keys) for _ in "ab")
    expected, momentum = model.up.weight.detach().double(), 0
    for step in range(4):
        momentum = 0.9 * momentum + 0.1 * gradient("up.weight", (19, 6), step).bfloat16().double()
        expected = expected * (1 - 1e-5) - 1e-4 * momentum.sign()
    train(model, optimizer, range(2))
    twin.load_state_dict(model.state_dict())
    resumed.load_state_dict(through_disk(optimizer.state_dict()))
    train(model, optimizer, range(2, 4))
    train(twin, resumed, range(2, 4))
    assert_same_bits(snapshot(twin, resumed), snapshot(model, optimizer))
    master = join_master(model.up.weight.detach(), optimizer.state[model.up.weight]["remainder"])
    torch.testing.assert_close(master.double(), expected, rtol=0, atol=2e-7)


def with_the_plug_in(function, *arguments):
    runpy.run_path(PLUG_IN)
    return function(*arguments)


def test_the_plug_in_example_reshards_under_fsdp2(tmp_path):
    keys = {"rule": "signum", "dtype": torch.bfloat16, "precision": "master"}
    saved = world.run(3, with_the_plug_in, save_midway, "fsdp2", keys, tmp_path)[0]
    assert_same_bits(world.run(2, with_the_plug_in, resume, "fsdp2", keys, tmp_path)[0], saved)
    assert_same_bits(with_the_plug_in(resume, None, keys, tmp_path), saved)


class Halving(AdamW):
    def direction(self, p):
        return p.weight / 2


def assert_halving_runs(device):
    register(Halving, AdamWConfig)
    model = net().to(device)
    optimizer = own(model, weight_decay=0)
    for param in model.parameters():
        param.grad = torch.ones_like(param)
    optimizer.step()
    del OPTIMIZERS.classes["own"], OPTIMIZERS._builders["own"]
    assert_same_bits(model.up.weight.detach().cpu(), net().up.weight.detach() / 2)
    is_native = device == "cpu" and os.environ.get("OPTIM_KERNEL") != "portable"
    assert optimizer.kernels["own"] == {"interpreted" if is_native else "portable": 7}


def test_a_subclass_of_a_fused_rule_runs_its_own_formula(kernel):
    assert_halving_runs("cpu")


class Centered(MatrixRule):
    """Subtracts from each input's column the sum of its means so far. Lion takes the rest."""

    fallback = "lion"

    def state(self, shape):
        return {"total": StateSpec(("in",))}

    def direction(self, p):
        return p.grad

    def transform(self, x, state, orthogonalize):
        return x - state["total"].add_(x.mean(-2, keepdim=True))


def centered_steps(layout):
    register(Centered, MuonConfig)
    model = zoo.LAYOUTS[layout](zoo.zoo()) if layout else zoo.zoo()
    zoo.train(model, own(model, update_scale="original"), range(2))
    return zoo.weights(model)


def test_a_matrix_rule_gets_routing_its_fallback_and_state_along_its_inputs():
    start, ends = weights(zoo.zoo()), centered_steps(None)
    first, second = (gradient("down.weight", (6, 19), step) for step in range(2))
    moved = first - first.mean(0) + second - first.mean(0) - second.mean(0)
    torch.testing.assert_close(ends["down.weight"], start["down.weight"] - moved)
    planned = explain(zoo.zoo(), {"optimizer_type": "own"}).params
    assert (planned["up.weight"].algorithm, planned["up.bias"].algorithm) == ("own", "lion")
    assert set((ends["up.bias"] - start["up.bias"]).round().tolist()) <= {-2, 0, 2}
    for layout in ("hsdp", "fsdp2 over tp", "experts by rows too"):
        torch.testing.assert_close(world.run(4, centered_steps, layout)[0], ends)
    with pytest.raises(ConfigError, match="split weight"):
        own(zoo.zoo(), splits=[{"match": "qkv", "parts": 2}])


class Scaled(Rule):
    def direction(self, p):
        return p.grad * getattr(self.config, "gain", 1.0)


class ScaledLater(Scaled):
    added_keys = ("gain",)


@pytest.mark.parametrize("form", ["plain", "nested", "flat"])
@pytest.mark.parametrize(("whose", "gain"), [("checkpoint", 1.0), ("config", 3.0)])
def test_a_key_newer_than_the_checkpoint_has_its_default_there(tmp_path, caplog, form, whose, gain):
    register(Scaled)
    old_model = net()
    old = old_model, own(old_model)
    register(Scaled if form == "plain" else ScaledLater, gain=1.0)
    model = net()
    optimizer = own(model, gain=3.0, resume_settings=whose)
    load = functools.partial(through_dcp, tmp_path, old, (model, optimizer), form == "flat")
    if form == "plain":
        load = functools.partial(optimizer.load_state_dict, old[1].state_dict())
    with reported(caplog, r"gain.*: 1.0 in the checkpoint, 3.0 here", whose):
        load()
    train(model, optimizer, [0])
    torch.testing.assert_close(model.norm.bias.detach(), -gain * model.norm.bias.grad)


def test_an_added_key_is_saved_but_in_no_group():
    register(ScaledLater, gain=1.0)
    (group,) = own(net(), gain=3.0).state_dict()["param_groups"]
    assert "gain" not in group
    assert json.loads(group["optim_factory"])["options"]["gain"] == 3.0
    with pytest.raises(ConfigError, match="gain: holds for the whole optimizer"):
        own(net()).add_param_group({"params": [nn.Parameter(torch.ones(1))], "gain": 2.0})


def test_state_may_be_assigned_and_terms_may_be_reused():
    class Assigning(Rule):
        def state(self, shape):
            return {"total": StateSpec()}

        def passes(self):
            return [self.measure]

        def measure(self, p):
            p.add_up("l1", terms := p.grad.abs())
            p.add_up("l2", terms.square_())

        def direction(self, p):
            p.state["total"] = p.state["total"] + p.sums["l2"] - p.sums["l1"]
            return p.state["total"]

    register(Assigning)
    model = nn.ParameterList([torch.zeros(2)])
    optimizer, model[0].grad = own(model), torch.tensor([3.0, -4.0])
    optimizer.step(), optimizer.step()
    assert model[0].tolist() == [-3 * (25 - 7)] * 2


def test_a_rule_may_count_on_float32():
    class Casting(Rule):
        def state(self, shape):
            return {"m": StateSpec()}

        def direction(self, p):
            return p.state["m"].lerp_(p.grad.float(), 0.25)

    register(Casting)
    optimizer = own(model := nn.ParameterList([torch.zeros(2)]))
    model[0].grad = torch.ones(2)
    optimizer.step()
    assert model[0].tolist() == [-0.25, -0.25]


@pytest.mark.parametrize(("dims", "passes"), [((0, 1), []), (0, []), (1, []), (0, [id])])
def test_a_formula_that_is_not_elementwise_is_refused(dims, passes):
    class Normalized(Rule):
        def passes(self):
            return passes

        def direction(self, p):
            return p.grad / p.grad.norm(dim=dims, keepdim=True)

    register(Normalized)
    with pytest.raises(TypeError, match=r"in parts.*add_up"):
        own(net())


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("passes", [[], [id]])
@pytest.mark.parametrize(
    "noise",
    [
        torch.randn_like,
        lambda grad: torch.rand_like(grad) - torch.rand_like(grad),
        lambda grad: torch.poisson(grad.abs()),
        lambda grad: torch.rand(grad.shape, generator=GENERATOR),
        lambda grad: random.random(),
    ],
)
def test_a_rule_that_draws_random_numbers_is_accepted(noise, passes):
    register(rule_with(passes=lambda _: passes, direction=lambda _, p: p.grad + noise(p.grad)))
    model, before = net(), torch.get_rng_state()
    own(model)
    assert torch.equal(torch.get_rng_state(), before)


def test_noise_does_not_hide_a_norm():
    register(rule_with(direction=lambda _, p: p.grad / p.grad.norm() + torch.randn_like(p.grad)))
    with pytest.raises(TypeError, match="in parts"):
        own(net())


def rule_with(**members):
    return type("Faulty", (Rule,), {"direction": lambda self, p: p.grad, **members})


@pytest.mark.parametrize(
    ("rule", "base", "message"),
    [
        (dict, OptimizerConfig, "not a subclass of Rule"),
        (type("Empty", (Rule,), {}), OptimizerConfig, "no formula"),
        (rule_with(), MuonConfig, "does not go with"),
        (Centered, OptimizerConfig, "does not go with"),
        (type("Lost", (Centered,), {"fallback": "muon"}), MuonConfig, "elementwise rule"),
        (type("Needy", (Centered,), {"fallback": "lamb"}), MuonConfig, "reads bias_correction"),
        (type("Twice", (Centered,), {"passes": lambda self: []}), MuonConfig, "drop `passes`"),
        (type("Cut", (Centered,), {"transform": lambda _, x, *r: x[:, :1]}), MuonConfig, "shape"),
        (rule_with(state=lambda *_: {"step": StateSpec()}), OptimizerConfig, "optimizer keeps"),
        (rule_with(state=lambda *_: {"v": StateSpec("out")}), OptimizerConfig, "axes are"),
        (
            rule_with(direction=lambda _, p: p.add_up("x", p.grad) or p.grad),
            OptimizerConfig,
            "Move it to passes",
        ),
    ],
)
def test_a_faulty_rule_is_told_what_to_change(rule, base, message):
    def use():
        register(rule, base)
        model = net()
        train(model, own(model), [0])

    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        use()
