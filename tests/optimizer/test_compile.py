"""`compile: true` and packs, against the rule called directly on each parameter.

Most tests trace the kernels as a compilation would, and then run the traced graph without Inductor.
The interpreter is switched off, as if each rule had an operator that it lacks.
"""

import math
import os
import subprocess
import sys
from collections import defaultdict

import pytest
import torch
from torch import nn

from benchmarks import plug_in
from optim_factory import (
    MuonConfig,
    ParamView,
    Rule,
    StateSpec,
    build_optimizer,
    build_scheduler,
)
from optim_factory.optimizer.step import compiled, formulas, group_work, packs
from optim_factory.optimizer.step.group_step import GroupStep
from optim_factory.registry import OPTIMIZERS
from optim_factory.rules.adafactor import Adafactor, AdafactorConfig
from optim_factory.rules.lamb import Lamb, LambConfig
from optim_kernels.backends.packing import Float32Buffers
from tests.config.helpers import isolate
from tests.distributed import world, zoo
from tests.optimizer.support import assert_same_bits, set_gradients, snapshot, train, weights
from tests.optimizer.test_own_rules import Centered, register

SHAPES = [(), (), (1,), (7,), (7,), (7,), (33,), (5, 9), (5, 9), (64, 64), (64, 64), (2, 3, 4)]
SHAPES += [(0,), (270, 128), (130, 70), (480, 70), (1, 33_005)]
FORMATS = {
    "float32": (torch.float32, {}),
    "float64": (torch.float64, {}),
    "stochastic": (torch.bfloat16, {}),
    "nearest": (torch.bfloat16, {"precision": "native"}),
    "master": (torch.bfloat16, {"precision": "master"}),
    "float16": (torch.float16, {}),
    "int8": (torch.bfloat16, {"state_dtype": "int8"}),
    "average": (torch.bfloat16, {"weight_average": {"decay": 0.9}, "cautious_weight_decay": True}),
}


class Rectified(Rule):
    """Python of the kinds that Dynamo recompiles for: `math`, a branch on the step, the shape."""

    def state(self, shape):
        return {"m": StateSpec(), "v": StateSpec()}

    def direction(self, p):
        beta1, beta2, _ = self.config.betas
        p.state["m"] = beta1 * p.state["m"] + (1 - beta1) * p.grad
        v = p.state["v"].mul_(beta2).addcmul_(p.grad, p.grad, value=1 - beta2)
        if p.step < 2:
            return p.state["m"].clamp(-p.lr, p.lr)
        gain = math.sqrt(1 - beta2**p.step) / math.sqrt(1 + math.prod(p.shape[1:]))
        return torch.where(p.grad > 0, gain, gain / 2) * p.state["m"] / (v**0.5 + 1e-3)


def subclass(rule):
    """Only the exact class has a fused kernel."""
    return type(f"Own{rule.__name__}", (rule,), {})


RULES = {
    "three moments": (plug_in.AdEMAMix, plug_in.AdEMAMixConfig),
    "python": (Rectified, plug_in.AdEMAMixConfig),
    "sums": (subclass(Lamb), LambConfig),
    "axes": (subclass(Adafactor), AdafactorConfig),
}


@pytest.fixture(autouse=True)
def _isolated(monkeypatch):
    isolate(monkeypatch, OPTIMIZERS)
    monkeypatch.setattr(compiled, "_programs", defaultdict(dict))
    monkeypatch.setattr(group_work, "_CACHED", 33_000)
    monkeypatch.setattr(packs, "translate", lambda *_: None)
    compiled._report_once.cache_clear()


@pytest.fixture
def graphs(monkeypatch):
    """Collects what would go to Inductor."""
    found = []
    monkeypatch.setattr(compiled, "_require_compiler", lambda device: None)
    monkeypatch.setattr("torch._inductor.compile", lambda graph, *_: found.append(graph) or graph)
    return found


@pytest.fixture(params=["portable", "cpu"])
def backend(request, monkeypatch):
    monkeypatch.setenv("OPTIM_KERNEL", request.param)
    return request.param


def build(dtype=torch.float32, shapes=SHAPES, **keys):
    torch.manual_seed(0)
    model = nn.ParameterList(torch.randn(shape) for shape in shapes).to(dtype)
    section = {"optimizer_type": "own", "learning_rate": 0.01, "weight_decay": 0.1, **keys}
    return model, build_optimizer(model, section)


def trained(dtype=torch.float32, shapes=SHAPES, **keys):
    """One parameter misses the first update, so that the step counts differ."""
    model, optimizer = build(dtype, shapes, **keys)
    train(model, optimizer, [0], without=["3"])
    train(model, optimizer, [1, 2])
    return snapshot(model, optimizer), optimizer.kernels["own"]


def directly(*arguments, **keys):
    """The rule is called on each parameter, and torch's operators convert the tensors."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(formulas.Recorder, "formulas", lambda *_: ValueError())
        patch.setattr(Float32Buffers, "takes", lambda *_: False)
        return trained(*arguments, **keys)[0]


def assert_agree_to_rounding(actual, expected):
    """A last bit in float32 may tip a rare element's rounding to 16 or 8 bits."""
    (moved, state), (wanted, wanted_state) = actual, expected
    pairs = [(moved[name], wanted[name]) for name in wanted]
    pairs += [
        (state[i][name], each[name])
        for i, each in wanted_state.items()
        for name in each
        if name != "remainder"
    ]
    is_narrow = moved["0"].itemsize < 4
    for a, b in pairs:
        is_close = torch.isclose(a.double(), b.double(), rtol=1e-5, atol=2e-7)
        assert (~is_close).sum() <= is_narrow * (1 + a.numel() // 100)
        torch.testing.assert_close(
            a.double(), b.double(), rtol=0.02, atol=2 if a.itemsize == 1 else 2e-3
        )


CASES = [("three moments", form) for form in FORMATS] + [("python", "float32")]
CASES += [("sums", "float32"), ("sums", "stochastic"), ("sums", "int8")]


@pytest.mark.parametrize(("rule", "form"), [*CASES, ("axes", "float32"), ("axes", "stochastic")])
def test_packs_give_the_bits_of_the_direct_call(rule, form, backend):
    register(*RULES[rule])
    dtype, keys = FORMATS[form]
    actual, kernels = trained(dtype, **keys)
    assert_same_bits(actual, directly(dtype, **keys))
    assert kernels == {"portable": 3 * len(SHAPES) - 1}


def test_every_instruction_set_converts_alike(kernel):
    register(*RULES["three moments"])
    for dtype, keys in (FORMATS["stochastic"], FORMATS["int8"], FORMATS["float16"]):
        assert_same_bits(trained(dtype, **keys)[0], directly(dtype, **keys))


def counted_calls(monkeypatch):
    """The step count at each call of a rule. A rule that counts by itself is not recorded."""
    calls, build_view = [], ParamView.__init__

    def counting(p, *arguments):
        build_view(p, *arguments)
        calls.append(p.step)

    monkeypatch.setattr(ParamView, "__init__", counting)
    return calls


def test_the_rule_runs_once_for_any_number_of_small_tensors(backend, monkeypatch):
    register(*RULES["three moments"])
    model, optimizer = build(shapes=[(n,) for n in range(1, 400)])
    calls = counted_calls(monkeypatch)
    train(model, optimizer, range(2))
    assert calls == [1, 2]


@pytest.mark.parametrize(
    ("backend", "rule", "form"),
    [("portable", *case) for case in CASES[:-1]] + [("cpu", "sums", "stochastic")],
    indirect=["backend"],
)
def test_the_traced_kernels_agree_with_the_direct_call(rule, form, backend, graphs):
    register(*RULES[rule])
    dtype, keys = FORMATS[form]
    actual, kernels = trained(dtype, compile=True, **keys)
    assert_agree_to_rounding(actual, directly(dtype, **keys))
    ragged = 3 if form == "int8" else 0
    assert kernels["portable"] == 3 * (1 + ragged)  # One parameter is empty.


def test_inductors_kernels_agree_with_the_direct_call(backend):
    """Without the native kernels, Inductor compiles the 8-bit coding too, which takes it long."""
    one_moment = rule_of(
        lambda p: p.state["m"].lerp_(p.grad, 0.1), state=lambda *_: {"m": StateSpec()}
    )
    register(plug_in.AdEMAMix if backend == "cpu" else one_moment, plug_in.AdEMAMixConfig)
    (dtype, keys), shapes = FORMATS["int8"], [(64, 64), (270, 128), (1, 4096)]
    shapes += [(1,), (7,), (33, 3), (480, 70)] if backend == "cpu" else []
    before = torch._inductor.config.get_config_copy()
    actual, kernels = trained(dtype, shapes, compile=True, **keys)
    assert_agree_to_rounding(actual, directly(dtype, shapes, **keys))
    assert list(kernels) == ["compiled"]
    assert torch._inductor.config.get_config_copy() == before


def test_inductors_kernels_keep_the_master_of_a_float16_weight(monkeypatch):
    """Each update is too small to change the float16 weight by itself."""
    monkeypatch.setenv("OPTIM_KERNEL", "portable")
    register(rule_of(lambda p: torch.ones_like(p.grad)), weight_decay=0.0)
    keys = {"shapes": [(64, 64)], "learning_rate": 1e-5, "weight_decay": 0.0, "compile": True}
    model, optimizer = build(torch.float16, **keys)
    expected = model[0].detach().float() - 5e-5
    train(model, optimizer, range(5))
    torch.testing.assert_close(optimizer.state[model[0]]["master"], expected, rtol=0, atol=2e-6)
    assert list(optimizer.kernels["own"]) == ["compiled"]


@pytest.mark.parametrize(("rule", "count"), [("three moments", 1), ("python", 2), ("sums", 4)])
def test_nothing_that_changes_in_a_run_compiles_again(rule, count, graphs):
    """A branch has a kernel for each side. `direction` has two where it reads sums."""
    register(*RULES[rule])
    groups = [
        {"name": "slow", "match": "1", "lr_scale": 0.3},
        {"name": "fast", "match": "^[56]$", "lr_scale": 2.0},
    ]
    for size, keys in ((1, {"max_grad_norm": 0}), (2, {"lr_groups": groups, "no_decay_1d": True})):
        shapes = [(size * n, 40) for n in (1, 2, 2, 3, 200, 900)] + [(n,) for n in range(1, 12)]
        model, optimizer = build(shapes=shapes, compile=True, **keys)
        schedule = {"scheduler_type": "cosine", "num_warmup_steps": 3, "num_training_steps": 12}
        schedule["ramps"] = {"betas.0": [[0, 0.5], [10, 0.9]]}
        scheduler, betas = build_scheduler(optimizer, schedule), set()
        for step in range(12):
            train(model, optimizer, [step], scheduler, without=[str(step)], scale=10.0**-step)
            betas.add(optimizer.param_groups[0]["betas"][0])
        assert len(betas) > 8
        assert list(optimizer.kernels["own"]) == ["compiled"]
    assert len(graphs) == count


@pytest.mark.parametrize("compiles", [False, True])
@pytest.mark.parametrize(
    ("rule", "form"), [("three moments", "average"), ("sums", "float32"), ("axes", "float32")]
)
def test_scalars_that_stay_on_an_accelerator(rule, form, compiles, graphs, monkeypatch):
    """There the step counts, the skip flag and perhaps the learning rate are tensors."""
    register(*RULES[rule])
    monkeypatch.setenv("OPTIM_KERNEL", "portable")
    dtype, keys = FORMATS[form]
    expected, decide, skip = directly(dtype, **keys), GroupStep.decide, torch.tensor(False)

    def as_on_a_device(step, decision):
        decide(step, decision._replace(skip=skip))
        step.update = step.update._replace(lr=torch.tensor(step.update.lr))

    monkeypatch.setattr(GroupStep, "decide", as_on_a_device)
    monkeypatch.setattr(group_work, "_is_host", lambda device: False)
    model, optimizer = build(dtype, compile=compiles, **keys)
    for step, skips in ((7, True), (0, False), (1, False), (7, True), (2, False)):
        skip.fill_(skips)
        train(model, optimizer, [step], without=["3"] if step == 0 else [])
    assert_agree_to_rounding(snapshot(model, optimizer), expected)
    assert ("compiled" in optimizer.kernels["own"]) == compiles


@pytest.mark.parametrize("compiles", [False, True])
def test_a_tensor_that_is_skipped_by_itself_stays_as_it_is(compiles, graphs):
    register(*RULES["three moments"])
    model, optimizer = build(torch.bfloat16, compile=compiles, clip_scope="parameter")
    before, spoiled = weights(model), ("3", "4", "5", "13")
    set_gradients(model, 0)
    for name in spoiled:
        model[int(name)].grad[0] = math.nan
    optimizer.step()
    for name in ("6", "9", "15", *spoiled):
        assert torch.equal(model[int(name)], before[name]) == (name in spoiled)


def test_a_program_that_never_repeats_stops_compiling(graphs, caplog, monkeypatch):
    monkeypatch.setattr(compiled, "MAX_PROGRAMS", 2)
    register(rule_of(lambda p: p.grad + torch.full_like(p.grad, p.step)), weight_decay=0.0)
    assert_agree_to_rounding(trained(compile=True)[0], directly())
    assert len(graphs) == 2
    assert "2 different sequences" in caplog.text


def rule_of(direction, **members):
    return type("Own", (Rule,), {"direction": lambda _, p: direction(p), **members})


def caught(p):
    try:
        return p.grad * min(p.grad.numel(), 2)
    except Exception:
        return p.grad


def on_a_constant(p):
    return p.grad * torch.ones(()).add_(p.sums["total"])


WITH_A_SUM = {"passes": lambda _: [lambda p: p.add_up("total", p.grad.abs())]}


@pytest.mark.parametrize(
    ("rule", "reason"),
    [
        (rule_of(lambda p: p.grad + torch.randn_like(p.grad)), "`randn_like`"),
        (rule_of(lambda p: p.grad * len(p.grad.shape)), "`shape`"),
        (rule_of(caught), "`numel`"),
        (rule_of(lambda p: p.grad / max(float(p.sums["total"]), 1), **WITH_A_SUM), "`float`"),
        (rule_of(lambda p: p.grad if p.sums["total"] > 1 else -p.grad, **WITH_A_SUM), "`bool`"),
        (rule_of(lambda p: 99 * (p.weight - p.weight.bfloat16().float())), "16 bits"),
        (rule_of(on_a_constant, **WITH_A_SUM), "`add`"),
    ],
)
def test_what_cannot_be_compiled_runs_as_before_and_is_named_once(rule, reason, graphs, caplog):
    register(rule, weight_decay=0.0)
    actual, kernels = trained(compile=True)
    assert_same_bits(actual, directly())
    assert (list(kernels), graphs, caplog.text.count(reason)) == (["portable"], [], 1)


@pytest.mark.parametrize(
    "direction",
    [
        lambda p: p.grad * p.grad.ndim,
        lambda p: 0.9 ** p.grad.abs() - p.step / (2 + p.weight.detach() ** 2),
        lambda p: torch.max(p.grad, torch.tensor(p.lr)).sub(other=p.weight, alpha=p.lr),
        lambda p: (
            p.grad.abs().pow(1 / (p.step + 2)).masked_fill(~(p.grad > 0) & (p.weight < 1), p.lr)
        ),
        lambda p: (1 - p.grad).to(p.weight.dtype).lerp(p.weight, weight=p.grad.new_tensor(p.lr)),
    ],
)
def test_each_way_to_give_torch_a_number_is_compiled_once(direction, graphs):
    register(rule_of(direction), weight_decay=0.0)
    actual, kernels = trained(compile=True)
    assert_agree_to_rounding(actual, directly())
    assert (kernels["portable"], len(graphs)) == (3, 1)


def test_state_along_axes_leaves_only_its_readers_uncompiled(graphs, caplog):
    register(*RULES["axes"])
    actual, kernels = trained(compile=True)
    assert_agree_to_rounding(actual, directly())
    assert kernels["compiled"] == 3 * sum(len(shape) < 2 for shape in SHAPES) - 4
    assert caplog.text.count("along axes") == 1


def test_a_matrix_rule_says_that_it_is_not_compiled(graphs, caplog):
    register(Centered, MuonConfig)
    ends = []
    for compiles in (True, False):
        model = zoo.zoo()
        train(model, build_optimizer(model, {"optimizer_type": "own", "compile": compiles}), [0, 1])
        ends.append(weights(model))
    assert_same_bits(*ends)
    assert caplog.text.count("it is a matrix rule") == 1


@pytest.mark.parametrize("compiles", [False, True])
def test_any_memory_layout_is_stepped_and_measured(compiles, graphs):
    register(*RULES["three moments"])
    ends = []
    for transposes in (False, True):
        model, optimizer = build(torch.bfloat16, compile=compiles, track_stats=True)
        for param in model if transposes else ():
            param.data = param.data.mT.contiguous().mT if param.ndim > 1 else param.data
        train(model, optimizer, range(2))
        ends.append((snapshot(model, optimizer), optimizer.stats()["groups"]))
    assert_agree_to_rounding(ends[0][0], ends[1][0])
    torch.testing.assert_close(ends[0][1], ends[1][1], rtol=1e-3, atol=0)


def test_autograd_learns_that_the_weights_have_moved(backend):
    register(*RULES["three moments"])
    model, optimizer = build(torch.bfloat16)
    losses = [param.square().sum() for param in model if param.numel()]
    train(model, optimizer, [0])
    for loss in losses:
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def traced_steps(rule, layout):
    register(*RULES[rule])
    model = zoo.zoo().bfloat16()
    model = zoo.LAYOUTS[layout](model) if layout else model
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(packs, "translate", lambda *_: None)
        patch.setattr(compiled, "_require_compiler", lambda device: None)
        patch.setattr("torch._inductor.compile", lambda graph, *_: graph)
        optimizer = build_optimizer(
            model, {"optimizer_type": "own", "learning_rate": 0.01, "compile": True}
        )
        zoo.train(model, optimizer, range(2))
    assert optimizer.kernels["own"]["compiled"]
    return zoo.weights(model)


def on_shards():
    return [traced_steps(rule, "fsdp2") for rule in ("three moments", "sums")]


def test_shards_get_the_result_of_one_process():
    expected = [traced_steps(rule, None) for rule in ("three moments", "sums")]
    torch.testing.assert_close(world.run(2, on_shards)[0], expected)


def test_a_missing_compiler_is_an_error_before_anything_changes(tmp_path):
    script = """
import torch
from benchmarks import plug_in
from optim_factory import ConfigError

plug_in.register("ademamix")
model = torch.nn.Linear(2, 2)
before = model.weight.clone()
model(torch.ones(2)).sum().backward()
optimizer = plug_in.ours(model, "ademamix", compile=True)
try:
    optimizer.step()
except ConfigError as error:
    print(error)
assert torch.equal(model.weight, before) and optimizer.state_dict()
plug_in.ours(model, "adamw", compile=True).step()
"""
    env = {**os.environ, "CXX": str(tmp_path / "absent"), "TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
    printed = subprocess.check_output(
        [sys.executable, "-c", script], text=True, env=env, timeout=300
    )
    assert "optimizer.compile" in printed
    assert "Install a C++ compiler" in printed


@pytest.mark.parametrize("widens", [False, True])
@pytest.mark.parametrize("rule", plug_in.RULES)
def test_the_benchmarks_foreach_optimizers_have_the_same_formulas(rule, widens):
    register(plug_in.RULES[rule][0], plug_in.AdEMAMixConfig)
    model, optimizer = build(learning_rate=plug_in.LEARNING_RATE, max_grad_norm=1.0)
    twin, _ = build()
    train(model, optimizer, range(3))
    train(twin, plug_in.Foreach(twin, rule, widens), range(3))
    torch.testing.assert_close(weights(model), weights(twin))
