"""What every registered rule does on every back end. A new rule is picked up by itself."""

import copy
import logging
import math
import pickle

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import nn

from optim_factory import ConfigError, build_optimizer, build_scheduler
from tests.optimizer.support import (
    DECOUPLED,
    FUSED,
    RULES,
    Oracle,
    assert_same_bits,
    build,
    config,
    kernels_of,
    net,
    set_gradients,
    snapshot,
    through_disk,
    train,
    weights,
)

pytestmark = [pytest.mark.parametrize("rule", RULES), pytest.mark.usefixtures("kernel")]

COSINE = {"scheduler_type": "cosine", "num_warmup_steps": 2, "num_training_steps": 8}
PRECISIONS = [
    (torch.float32, "native"),
    (torch.bfloat16, "native"),
    (torch.bfloat16, "master"),
    (torch.float16, "master"),
    (torch.bfloat16, "stochastic"),
]


def run_beside_oracle(model, section, steps=3, arrange=lambda: None):
    optimizer, oracle = build_optimizer(model, section), Oracle(model, section)
    for step in range(steps):
        set_gradients(model, step)
        arrange()
        oracle.step(model)
        optimizer.step()
    oracle.assert_matches(model)
    return optimizer


@pytest.mark.parametrize("max_grad_norm", [0, 1.0])
def test_equals_the_float64_oracle(rule, kernel, max_grad_norm):
    optimizer = run_beside_oracle(net(), config(rule, max_grad_norm=max_grad_norm), steps=5)
    assert set(optimizer.kernels["norm"]) == {kernel}
    if rule in FUSED:
        assert {name.removesuffix("/fused") for name in kernels_of(optimizer)} == {kernel}


def test_cautious_decay_equals_the_oracle_or_is_refused(rule, kernel):
    section = config(rule, cautious_weight_decay=True)
    if rule not in DECOUPLED:
        with pytest.raises(ConfigError, match="decoupled decay"):
            build_optimizer(net(), section)
        return
    optimizer = run_beside_oracle(net(), section)
    assert rule not in FUSED or kernels_of(optimizer) == {kernel}


def test_gradients_are_only_read_and_the_norm_is_taken_before_clipping(rule):
    model, optimizer = build(rule)
    set_gradients(model, 0)
    before = [param.grad.clone() for param in model.parameters()]
    optimizer.step()
    assert_same_bits([param.grad for param in model.parameters()], before)
    assert optimizer.grad_norm == pytest.approx(math.hypot(*(g.double().norm() for g in before)))


@pytest.mark.parametrize("bad", [math.inf, -math.inf, math.nan])
def test_an_overflow_is_as_if_that_step_never_came(rule, bad, caplog):
    (model, optimizer), (twin, undisturbed) = build(rule), build(rule)
    train(model, optimizer, [0])
    set_gradients(model, 99)
    model.up.bias.grad[-1] = bad
    with caplog.at_level(logging.WARNING, "optim_factory"):
        optimizer.step()
    train(model, optimizer, [1, 2])
    train(twin, undisturbed, [0, 1, 2])
    assert_same_bits(snapshot(model, optimizer), snapshot(twin, undisturbed))
    assert optimizer.skipped_steps == 1
    assert "Skipped a step" in caplog.text


def test_large_finite_gradients_are_clipped_and_not_skipped(rule):
    model, optimizer = build(rule)
    oracle = Oracle(model, config(rule))
    set_gradients(model, 0, scale=1e35)
    oracle.step(model)
    optimizer.step()
    oracle.assert_matches(model)
    assert 1e36 < optimizer.grad_norm < 1e37


def test_a_parameter_without_a_gradient_keeps_its_bits(rule):
    model, optimizer = build(rule)
    train(model, optimizer, [0])
    idle = model.up.weight, model.norm.bias
    before = copy.deepcopy([(param, optimizer.state[param]) for param in idle])
    train(model, optimizer, [1], without=("up.weight", "norm.bias"))
    assert_same_bits([(param, optimizer.state[param]) for param in idle], before)
    assert optimizer.state[model.down.weight]["step"] == 2


@pytest.mark.parametrize("unscale_first", [False, True])
def test_grad_scaler(rule, unscale_first):
    (model, optimizer), (twin, plain) = (build(rule, max_grad_norm=0.1) for _ in range(2))
    scaler = torch.amp.GradScaler("cpu", init_scale=1024.0)
    for overflow in (False, True, False):
        optimizer.zero_grad()
        scaler.scale(model.loss() * (math.inf if overflow else 1)).backward()
        if unscale_first:
            scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
        if not overflow:
            plain.zero_grad()
            twin.loss().backward()
            plain.step()
    assert (scaler.get_scale(), optimizer.skipped_steps) == (512, 1)
    assert optimizer.grad_norm == pytest.approx(plain.grad_norm, rel=1e-5)
    torch.testing.assert_close(weights(model), weights(twin))


def test_the_closure_runs_before_the_norm_and_hooks_run_once(rule):
    (model, optimizer), (twin, plain) = (build(rule, max_grad_norm=0.01) for _ in range(2))
    calls = []
    optimizer.register_step_pre_hook(lambda *_: calls.append("pre"))
    optimizer.register_step_post_hook(lambda *_: calls.append("post"))

    def closure():
        calls.append("closure")
        (loss := model.loss()).backward()
        return loss

    with torch.no_grad():
        loss = optimizer.step(closure)
    (expected := twin.loss()).backward()
    plain.step()
    assert (calls, loss) == (["pre", "closure", "post"], expected)
    assert_same_bits(weights(model), weights(twin))


@pytest.mark.parametrize(("dtype", "precision"), PRECISIONS)
@pytest.mark.parametrize("scheduler_first", [False, True])
def test_resume_is_bit_exact(rule, dtype, precision, scheduler_first):
    def start():
        model, optimizer = build(rule, dtype, precision=precision)
        return model, optimizer, build_scheduler(optimizer, COSINE)

    run, resumed = start(), start()
    train(*run[:2], range(3), run[2])
    loads = list(zip(resumed, through_disk([part.state_dict() for part in run]), strict=True))
    for part, saved in reversed(loads) if scheduler_first else loads:
        part.load_state_dict(saved)
    for model, optimizer, scheduler in (run, resumed):
        train(model, optimizer, range(3, 6), scheduler)
    assert_same_bits(snapshot(*resumed[:2]), snapshot(*run[:2]))


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda run: pickle.loads(pickle.dumps(run))])
def test_a_copy_goes_on_alike_and_alone(rule, clone):
    run = build(rule, torch.bfloat16, precision="stochastic", max_grad_norm=0.5)
    train(*run, [0])
    twin = clone(run)
    train(*run, [1, 2])
    train(*twin, [1, 2])
    assert_same_bits(snapshot(*twin), snapshot(*run))
    assert twin[1].state_dict()["param_groups"] == run[1].state_dict()["param_groups"]


def test_any_strides_and_empty_and_scalar_parameters(rule):
    model, storage = net(), torch.ones(6, 38)
    storage[:, ::2] = model.down.weight.detach()
    model.down.weight = nn.Parameter(storage[:, ::2])
    model.up.weight = nn.Parameter(model.up.weight.detach().T.contiguous().T)
    model.temperature = nn.Parameter(torch.tensor(0.5))
    model.nothing = nn.Parameter(torch.empty(0))

    def arrange():
        model.embed.weight.grad = model.embed.weight.grad.T.contiguous().T
        model.norm.bias.grad = torch.tensor(0.3).expand(6)

    run_beside_oracle(model, config(rule), arrange=arrange)
    assert (storage[:, 1::2] == 1).all()


def test_float64_weights(rule):
    model = net(torch.float64)
    run_beside_oracle(model, config(rule))


def test_mixed_dtypes_each_follow_the_float32_run(rule):
    model, twin = net(), net()
    model.up.bfloat16(), model.down.half(), model.norm.double()
    twin.load_state_dict(model.state_dict())
    runs = [
        (each, build_optimizer(each, config(rule, precision="master"))) for each in (model, twin)
    ]
    for step in range(3):
        set_gradients(model, step)
        for ours, theirs in zip(model.parameters(), twin.parameters(), strict=True):
            theirs.grad = ours.grad.float()
        for _, optimizer in runs:
            optimizer.step()
    for ours, theirs in zip(model.parameters(), twin.parameters(), strict=True):
        half_step = max(torch.finfo(ours.dtype).eps / 2, 1e-6)
        torch.testing.assert_close(ours.float(), theirs, rtol=half_step, atol=1e-5)


def test_a_step_invalidates_graphs_that_saved_the_weights(rule):
    model, optimizer = build(rule)
    loss = model.loss()
    train(model, optimizer, [0])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


EVENTS = st.sampled_from(["step", "step", "overflow", "missing", "edit lr", "save", "load"])


@settings(max_examples=6, suppress_health_check=list(HealthCheck))
@given(history=st.lists(EVENTS, min_size=6, max_size=12))
@pytest.mark.filterwarnings("ignore:Settings differ")
def test_random_histories_follow_the_oracle(rule, history):
    model, optimizer = build(rule)
    oracle, saved = Oracle(model, config(rule)), None
    for step, event in enumerate(history):
        if event == "edit lr":
            oracle.lr_factor *= 0.5
            for group in optimizer.param_groups:
                group["lr"] *= 0.5
        elif event == "save":
            remembered = copy.deepcopy((oracle.weights, oracle.state, oracle.lr_factor))
            saved = through_disk((model.state_dict(), optimizer.state_dict()))
        elif event == "load" and saved:
            model, optimizer = build(rule)
            model.load_state_dict(saved[0])
            optimizer.load_state_dict(saved[1])
            oracle.weights, oracle.state, oracle.lr_factor = copy.deepcopy(remembered)
        else:
            without = ("down.weight", "up.bias") if event == "missing" else ()
            set_gradients(model, step, math.inf if event == "overflow" else 1.0, without)
            oracle.step(model)
            optimizer.step()
    oracle.assert_matches(model)
