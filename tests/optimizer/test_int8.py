"""`state_dtype: int8`: its bytes, its accuracy, its worst steps, and its checkpoints."""

import copy
import json
import math
from pathlib import Path

import pytest
import torch
from torch import nn

from optim_factory import (
    AdamW,
    CheckpointError,
    ConfigError,
    Rule,
    StateSpec,
    build_optimizer,
    register_optimizer_config,
    register_rule,
)
from optim_factory.cli.bench.probes import peak_bytes
from optim_factory.registry import OPTIMIZERS
from tests.config.helpers import isolate
from tests.optimizer.support import (
    FUSED,
    RULES,
    assert_same_bits,
    config,
    kernels_of,
    reported,
    snapshot,
    through_dcp,
    through_disk,
    train,
    weights,
    wide_net,
)

FORMAT_3 = Path(__file__).parents[1] / "checkpoint" / "format_3.pt"

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def build(rule, dtype=torch.float32, state_dtype="int8", **keys):
    model = wide_net(dtype)
    return model, build_optimizer(model, config(rule, state_dtype=state_dtype, **keys))


def in_codes(model, optimizer):
    states = {name: optimizer.state[param] for name, param in model.named_parameters()}
    return {name for name, s in states.items() if torch.int8 in (t.dtype for t in s.values())}


def error_over_movement(actual, expected, start):
    vectors = (
        torch.cat([w.flatten() for w in each.values()]) for each in (actual, expected, start)
    )
    actual, expected, start = vectors
    return float((actual - expected).norm() / (expected - start).norm())


@pytest.mark.parametrize(
    ("rule", "precision", "limit"),
    [("adamw", "stochastic", 6.2), ("adamw", "master", 8.2), ("muon", "stochastic", 5.1)],
)
def test_bytes_for_each_parameter(rule, precision, limit):
    model = nn.Linear(256, 256, bias=False).bfloat16()
    optimizer = build_optimizer(model, config(rule, precision=precision, state_dtype="int8"))
    train(model, optimizer, [0])
    tensors = model.weight, model.weight.grad, *optimizer.state[model.weight].values()
    assert sum(t.untyped_storage().nbytes() for t in tensors) <= limit * 256 * 256


def test_vectors_and_small_tensors_stay_floats_and_a_group_may_choose():
    large = {"embed.weight", "up.weight", "down.weight", "conv.weight", "head.weight"}
    assert in_codes(*build("muon")) == large
    group = {"name": "tables", "roles": ["embedding"]}
    kept = build("muon", lr_groups=[{**group, "state_dtype": "auto"}])
    assert in_codes(*kept) == large - {"embed.weight"}
    alone = build("muon", state_dtype="auto", lr_groups=[{**group, "state_dtype": "int8"}])
    assert in_codes(*alone) == {"embed.weight"}
    assert not in_codes(*build("adamw", torch.float64))


@pytest.mark.parametrize("scale", [1e-9, 1e-6, 1, 1e4])
@pytest.mark.parametrize("rule", ["adamw", "muon"])
def test_100_steps_stay_close_to_float32s_movement(kernel, rule, scale):
    def run(state_dtype):
        torch.manual_seed(0)
        model = nn.Linear(100, 48, bias=False)
        keys = {"max_grad_norm": 0, "weight_decay": 0, "betas": [0.9, 0.999], "eps": 1e-12}
        start = weights(model)
        optimizer = build_optimizer(model, config(rule, state_dtype=state_dtype, **keys))
        train(model, optimizer, range(100), scale=scale)
        return weights(model), start

    assert (
        0 < error_over_movement(run("int8")[0], *run("auto")) < {"adamw": 0.02, "muon": 0.025}[rule]
    )


@pytest.mark.parametrize("rule", RULES)
def test_every_rule_follows_its_float32_run_on_the_same_kernels(kernel, rule):
    (model, optimizer), (twin, control) = build(rule), build(rule, state_dtype="auto")
    train(model, optimizer, range(10))
    train(twin, control, range(10))
    limit = 0.1 if rule == "lion" else 0.03  # A sign flips whole steps.
    assert error_over_movement(weights(model), weights(twin), weights(wide_net())) < limit
    assert bool(in_codes(model, optimizer)) == (rule != "adafactor")
    if rule in FUSED and kernel != "portable":
        assert kernels_of(optimizer) == {kernel}


def largest_steps(gradients, steps, shape=(64, 64)):
    """For int8, then float32: the farthest that any element steps, and the last second moment."""
    for state_dtype in ("int8", "auto"):
        torch.manual_seed(0)
        weight = nn.Parameter(torch.zeros(shape))
        optimizer, peak = AdamW([weight], 1.0, weight_decay=0, state_dtype=state_dtype), 0.0
        for step in range(steps):
            weight.grad = gradients(step, shape)
            weight.detach().zero_()
            optimizer.step()
            peak = max(peak, float(weight.detach().abs().max()))
        yield peak, weight.detach()


GRADIENTS = {
    "one dominant element": lambda t, s: torch.randn(s) * 1e-4 + (torch.arange(64) % 32 == 0),
    "the others fall silent": lambda t, s: (
        torch.randn(s) * 0.01 * (t < 20) + (torch.arange(64) % 32 == 0)
    ),
    "rare rows": lambda t, s: torch.randn(s) * (torch.rand(64, 1) < 0.01),
    "columns of many sizes": lambda t, s: (
        torch.randn(s) * torch.logspace(-4, 0, 64)[torch.arange(64) * 13 % 64]
    ),
}


@pytest.mark.parametrize("name", GRADIENTS)
def test_no_element_steps_much_farther_than_float32_could(name):
    (peak, _), (control, _) = largest_steps(GRADIENTS[name], 1000)
    after_silence = (1 - 0.9) / math.sqrt(1 - 0.999)
    assert peak <= 1.25 * max(control, after_silence)


def test_a_second_moment_decays_by_less_than_one_code_a_step(kernel):
    """A steady gradient after a large one: the step's size shows how far v has come down."""

    def gradients(step, shape):
        return torch.rand(shape) + 1 if step < 10 else torch.full(shape, 0.02)

    (_, actual), (_, expected) = largest_steps(gradients, 2000)
    torch.testing.assert_close(actual.mean(), expected.mean(), rtol=0.03, atol=0)
    torch.testing.assert_close(actual, expected, rtol=0.25, atol=0)


@pytest.mark.parametrize("shape", [(3000, 4096), (1, 3, 2**22)])
def test_the_portable_step_needs_under_64_mib_however_large_a_tensor_is(shape):
    weight = nn.Parameter(torch.zeros(shape, dtype=torch.bfloat16))
    weight.grad = torch.ones_like(weight)
    optimizer = AdamW([weight], fused=False, precision="stochastic", state_dtype="int8")
    assert optimizer.state[weight]["exp_avg"].dtype == torch.int8
    assert peak_bytes(optimizer.step, weight.device)[1] < 64 << 20
    assert weight.lt(0).all()


class InputsFirst(nn.Module):
    """As transformers' Conv1D is."""

    def __init__(self, outputs):
        super().__init__()
        self.nx, self.nf, self.weight = 130, outputs, nn.Parameter(torch.zeros(130, outputs))


@pytest.mark.parametrize(("sizes", "is_coded"), [([64, 32, 45], True), ([60, 36, 45], False)])
def test_a_weight_that_is_split_by_columns_steps_as_its_matrices_would(kernel, sizes, is_coded):
    fused, apart = InputsFirst(141), nn.ModuleList(map(InputsFirst, sizes))
    keys = config("muon", max_grad_norm=0, muon_include=[".*"], state_dtype="int8")
    ours = build_optimizer(fused, keys | {"splits": [{"match": "weight", "sizes": sizes}]})
    control = build_optimizer(apart, keys | {"state_dtype": "int8" if is_coded else "auto"})
    for step in range(3):
        train(fused, ours, [step])
        for layer, grad in zip(apart, fused.weight.grad.split(sizes, 1), strict=True):
            layer.weight.grad = grad.contiguous()
        control.step()
    assert bool(in_codes(fused, ours)) == is_coded
    torch.testing.assert_close(fused.weight, torch.cat([each.weight for each in apart], 1))


class Factored(Rule):
    """Adam's moments, unmarked, beside state along an axis and a sum."""

    def state(self, shape):
        return {"m": StateSpec(), "v": StateSpec(), "seen": StateSpec(("in",))}

    def passes(self):
        return [lambda p: p.add_up("columns", p.grad.abs(), ("in",))]

    def direction(self, p):
        seen = p.state["seen"].add_(p.sums["columns"])
        m, v = p.state["m"].lerp_(p.grad, 0.1), p.state["v"].lerp_(p.grad.square(), 0.01)
        return m / (v.sqrt() + 1e-8) / (1 + seen)


def test_a_plug_in_gets_it_with_no_code_and_in_pieces_of_any_size(monkeypatch):
    isolate(monkeypatch, OPTIMIZERS)
    register_optimizer_config("mine")(type("Mine", (OPTIMIZERS.classes["lion"],), {}))
    register_rule("mine")(Factored)

    def run(state_dtype):
        model = nn.ParameterDict({"stack": torch.zeros(3, 20, 100)})
        optimizer = build_optimizer(model, config("mine", state_dtype=state_dtype))
        train(model, optimizer, range(5))
        assert bool(in_codes(model, optimizer)) == (state_dtype == "int8")
        return weights(model)

    whole = run("int8")
    assert error_over_movement(whole, run("auto"), {"stack": torch.zeros(6000)}) < 0.03
    monkeypatch.setattr("optim_kernels.ops.chunks.CHUNK_ELEMENTS", 70)
    torch.testing.assert_close(run("int8"), whole, rtol=0, atol=1e-5)


@pytest.mark.parametrize("rule", ["adamw", "muon", "lamb"])
def test_a_skipped_step_changes_no_bit_and_channels_last_none_either(kernel, rule):
    (model, optimizer), (twin, _) = build(rule), build(rule)
    twin.conv.to(memory_format=torch.channels_last)
    control = build_optimizer(twin, config(rule, state_dtype="int8"))
    for step, scale in enumerate([1, math.inf, 1]):
        train(model, optimizer, [step], scale=scale)
    train(twin, control, [0, 2])
    torch.testing.assert_close(weights(model), weights(twin), rtol=0, atol=1e-6)


@pytest.mark.parametrize("precision", ["native", "master", "stochastic"])
@pytest.mark.parametrize("rule", ["muon", "lion", "ema_adamw"])
@pytest.mark.parametrize("form", ["plain", "dcp", "flat"])
@pytest.mark.filterwarnings("error:Settings differ")
def test_a_resume_gives_the_same_bits(tmp_path, form, rule, precision):
    first, second = (build(rule, torch.bfloat16, precision=precision) for _ in range(2))
    train(*first, range(3))
    second[0].load_state_dict(first[0].state_dict())
    if form == "plain":
        second[1].load_state_dict(through_disk(first[1].state_dict()))
    else:
        through_dcp(tmp_path, first, second, form == "flat")
    for run in (first, second):
        train(*run, range(3, 5))
    assert_same_bits(snapshot(*second), snapshot(*first))


@pytest.mark.parametrize("whose", ["auto", "checkpoint"])
@pytest.mark.parametrize("by_dcp", [False, True])
@pytest.mark.parametrize(("saved", "wanted"), [("auto", "int8"), ("int8", "auto")])
def test_a_run_switches_between_floats_and_int8(tmp_path, saved, wanted, by_dcp, whose, caplog):
    first = build("muon", state_dtype=saved)
    second = build("muon", state_dtype=wanted, resume_settings=whose)
    train(*first, range(5))
    start = weights(first[0])
    second[0].load_state_dict(first[0].state_dict())

    def load():
        if by_dcp:
            return through_dcp(tmp_path, first, second)
        return second[1].load_state_dict(first[1].state_dict())

    with reported(caplog, f"state_dtype: {saved} in the checkpoint, {wanted} here", whose):
        load()
    holds = wanted if whose == "auto" else saved
    assert bool(in_codes(*second)) == (holds == "int8")
    assert (
        snapshot(*second)[1][0].keys() == snapshot(*build("muon", state_dtype=holds))[1][0].keys()
    )
    for run in (first, second):
        train(*run, range(5, 8))
    error = error_over_movement(weights(second[0]), weights(first[0]), start)
    assert error < 0.03 if whose == "auto" else error == 0


def test_codes_that_dcp_has_cast_to_floats_are_refused(tmp_path):
    train(*(first := build("adamw")), [0])
    with pytest.raises(CheckpointError, match="lacks exp_avg_scales"):
        through_dcp(tmp_path, first, build("adamw", state_dtype="auto"), flat=True)


def test_torchs_checkpoint_loads_into_int8():
    model = wide_net()
    theirs = torch.optim.AdamW(model.parameters())
    train(model, theirs, range(3))
    start, twin = weights(model), copy.deepcopy(model)
    ours = AdamW(twin.parameters(), state_dtype="int8")
    ours.load_state_dict(theirs.state_dict())
    train(model, theirs, range(3, 6))
    train(twin, ours, range(3, 6))
    assert 0 < error_over_movement(weights(twin), weights(model), start) < 0.03


def stored_run():
    model = nn.Linear(100, 41)
    return model, build_optimizer(model, config("adamw", state_dtype="int8", max_grad_norm=0))


def test_format_3_still_loads_and_its_keys_are_frozen():
    """Never regenerate the stored file. It holds three steps of `stored_run`."""
    saved = torch.load(FORMAT_3, weights_only=True)
    assert json.loads(saved["param_groups"][0]["optim_factory"])["format"] == 3
    model, optimizer = stored_run()
    assert optimizer.state_dict()["state"][0].keys() == saved["state"][0].keys()
    optimizer.load_state_dict(saved)
    floats = build_optimizer(model, config("adamw", max_grad_norm=0))
    train(model, floats, range(3))
    moved = []
    for each in (optimizer, floats):
        nn.init.zeros_(model.weight)
        train(model, each, [3])
        moved.append(model.weight.detach().clone())
    assert (moved[0] - moved[1]).norm() < 0.02 * moved[1].norm()


@pytest.mark.parametrize(
    "keys",
    [{"state_dtype": "int8"}, {"lr_groups": [{"name": "a", "match": "up", "state_dtype": "int8"}]}],
)
def test_another_packages_optimizer_refuses_it(keys):
    with pytest.raises(ConfigError, match=r"state_dtype.*needs a rule"):
        build_optimizer(wide_net(), config("torch.optim.AdamW", **keys))
