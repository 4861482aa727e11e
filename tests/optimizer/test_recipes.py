"""Staged groups, averages, spikes, statistics and the clip's scope, for rules and other classes."""

import copy
import math
import statistics

import pytest
import torch

from optim_factory import (
    AdamW,
    ConfigError,
    OptimizerConfig,
    build_optimizer,
    build_scheduler,
    register_optimizer,
    register_optimizer_config,
)
from optim_factory.registry import OPTIMIZERS
from tests.config.helpers import isolate
from tests.optimizer.support import (
    FUSED,
    RULES,
    assert_same_bits,
    build,
    config,
    kernels_of,
    net,
    reported,
    set_gradients,
    snapshot,
    through_dcp,
    through_disk,
    train,
    weights,
)

OTHER = "torch.optim.AdamW"
ALL = [*RULES, OTHER]
STAGED = [{"name": "tower", "match": "up", "start_step": 2, "stop_step": 5}]
TOWER = ["up.weight", "up.bias"]
SPIKES = {"window": 8, "sigma": 3}

pytestmark = pytest.mark.filterwarnings("error:Settings differ", "ignore:torch.distributed is")


@pytest.mark.parametrize("rule", ALL)
def test_outside_its_range_a_group_is_as_if_it_had_no_gradients(rule):
    model, optimizer = build(rule, lr_groups=STAGED)
    twin, control = build(rule, lr_groups=[{"name": "tower", "match": "up"}])
    for step in range(7):
        set_gradients(model, step)
        if not (is_active := 2 <= step < 5):
            model.up.weight.grad.fill_(math.nan)
        optimizer.step()
        train(twin, control, [step], without=() if is_active else TOWER)
        assert optimizer.grad_norm == control.grad_norm
        assert_same_bits(snapshot(model, optimizer), snapshot(twin, control))


def hand_over(source, target, dcp_folder):
    if dcp_folder:
        through_dcp(dcp_folder, source, target)
    else:
        target[1].load_state_dict(through_disk(source[1].state_dict()))


def averaged(model, optimizer):
    with optimizer.ema_weights():
        return weights(model)


@pytest.mark.parametrize("warmup", [False, True])
@pytest.mark.parametrize("rule", ALL)
def test_the_average_follows_its_formula_and_leaves_the_weights_alone(kernel, rule, warmup):
    model, optimizer = build(rule, weight_average={"decay": 0.4, "warmup": warmup})
    twin, control = build(rule)
    expected = {name: weight.double() for name, weight in weights(model).items()}
    assert_same_bits(averaged(model, optimizer), weights(twin))
    for k in range(1, 8):
        train(model, optimizer, [k], scale=math.inf)
        train(model, optimizer, [k])
        train(twin, control, [k])
        kept = min(0.4, (1 + k) / (10 + k)) if warmup else 0.4
        expected = {n: kept * expected[n] + (1 - kept) * w for n, w in weights(twin).items()}
    actual = {name: weight.double() for name, weight in averaged(model, optimizer).items()}
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-6)
    assert_same_bits(weights(model), weights(twin))
    if rule in FUSED:
        assert kernels_of(optimizer) == kernels_of(control)


@pytest.mark.parametrize("by_dcp", [False, True])
def test_an_average_can_be_started_and_dropped_on_resume(tmp_path, by_dcp, caplog):
    def resumed(source, folder, **keys):
        model, optimizer = build("muon", resume_settings="config", **keys)
        with reported(caplog, "weight_average"):
            hand_over(source, (model, optimizer), tmp_path / folder if by_dcp else None)
        model.load_state_dict(source[0].state_dict())
        return model, optimizer

    train(*(plain := build("muon")), range(3))
    model, optimizer = resumed(plain, "a", weight_average={"decay": 0.5, "warmup": False})
    model, optimizer = copy.deepcopy((model, optimizer))
    train(model, optimizer, [3])
    expected = {name: (w + weights(plain[0])[name]) / 2 for name, w in weights(model).items()}
    torch.testing.assert_close(averaged(model, optimizer), expected)
    twin, without = resumed((model, optimizer), "b")
    assert "ema" not in without.state[twin.up.weight]


def spikes_by_hand(norms, window, sigma):
    seen = []
    for norm in norms:
        recent = seen[-window:]
        is_known = 2 * len(recent) >= window
        limit = statistics.mean(recent) + sigma * statistics.stdev(recent) if is_known else math.inf
        yield not (math.isfinite(norm) and norm <= limit)
        seen += [norm] * math.isfinite(norm)


@pytest.mark.parametrize("rule", ["adamw", "muon", OTHER])
def test_spikes_are_skipped_and_a_lasting_change_gets_through(rule):
    model, optimizer = build(rule, skip_spikes=SPIKES)
    sizes = [1, 9, 1, 1, 1, 1, 1, 1, 1, 1, math.nan, 1, 50, 1, 1, *[500] * 5]
    norms, skips = [], []
    for step, size in enumerate(sizes):
        before = snapshot(model, optimizer)
        train(model, optimizer, [step], scale=size)
        norms.append(optimizer.grad_norm)
        skips.append(torch.equal(model.up.weight, before[0]["up.weight"]))
        if skips[-1]:
            assert_same_bits(snapshot(model, optimizer), before)
    assert skips == list(spikes_by_hand(norms, **SPIKES))
    assert [step for step, skip in enumerate(skips) if skip] == [10, 12, 15]
    assert optimizer.skipped_steps == 3


def test_equal_norms_are_no_spikes():
    model = net()
    optimizer = AdamW(model.parameters(), skip_spikes={"window": 4, "sigma": 1})
    for step in range(30):
        set_gradients(model, step)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    assert optimizer.skipped_steps == 0


@pytest.mark.parametrize("by", ["start_step", "add_param_group"])
def test_a_thaw_resets_the_window(by):
    model = net()
    model.up.requires_grad_(by == "start_step")
    groups = [{"name": "tower", "match": "up", "start_step": 8}] if by == "start_step" else None
    optimizer = build_optimizer(model, config("adamw", skip_spikes=SPIKES, lr_groups=groups))
    train(model, optimizer, range(8))
    if by == "add_param_group":
        optimizer.add_param_group({"params": model.up.requires_grad_().parameters()})
    train(model, optimizer, range(8, 11), scale=100)
    assert optimizer.skipped_steps == 0


@pytest.mark.parametrize("rule", ["muon", "dmuon", "normuon"])
def test_clip_scope_clips_the_matrices_apart_from_the_rest(rule):
    model, optimizer = build(rule, clip_scope="algorithm")
    twin, control = build(rule, max_grad_norm=0)
    matrices = [twin.up.weight, twin.down.weight]
    rest = [p for p in twin.parameters() if all(p is not matrix for matrix in matrices)]
    for step, size in enumerate([1, 0.07, 5]):
        train(model, optimizer, [step], scale=size)
        set_gradients(twin, step, size)
        norms = [float(torch.nn.utils.clip_grad_norm_(half, 1.0)) for half in (matrices, rest)]
        control.step()
        assert optimizer.grad_norm == pytest.approx(math.hypot(*norms))
    torch.testing.assert_close(snapshot(model, optimizer), snapshot(twin, control))


@pytest.mark.parametrize("rule", ["adamw", OTHER])
def test_clip_scope_needs_two_algorithms(rule):
    with pytest.raises(ConfigError, match=r"clip_scope.*one algorithm"):
        build(rule, clip_scope="algorithm")


@pytest.mark.parametrize("rule", ALL)
def test_stats_are_the_norms_of_the_last_measured_update(rule):
    keys = {"lr_groups": [{"name": "tower", "match": "up"}], "no_decay_1d": True}
    model, optimizer = build(rule, track_stats=2, **keys)
    twin, control = build(rule, **keys)
    train(model, optimizer, [0])
    assert optimizer.stats() == {}
    train(model, optimizer, [1, 2])
    train(twin, control, [0])
    before = weights(twin)
    set_gradients(twin, 1)
    grads = {name: param.grad.clone() for name, param in twin.named_parameters()}
    control.step()
    after = weights(twin)

    def norms(names):
        moved = {name: after[name].double() - before[name] for name in names}
        tensors = {"grad_norm": grads, "update_norm": moved, "weight_norm": after}
        flat = {k: torch.cat([t[name].flatten() for name in names]) for k, t in tensors.items()}
        return pytest.approx({k: float(t.double().norm()) for k, t in flat.items()}, rel=1e-5)

    groups = {"tower": norms(TOWER), "base": norms(after.keys() - TOWER)}
    params = {name: norms([name]) for name in after}
    assert optimizer.stats() == {"update": 2, "groups": groups, "params": params}
    train(twin, control, [2])
    assert_same_bits(weights(model), weights(twin))


@pytest.mark.parametrize("rule", ["adamw", "muon", "lion"])
def test_stats_see_an_update_that_only_the_master_weight_keeps(rule):
    def update_norm(dtype, **keys):
        model = net(torch.bfloat16).to(dtype)
        section = config(rule, learning_rate=1e-4, track_stats=True, **keys)
        train(model, optimizer := build_optimizer(model, section), [0])
        return optimizer.stats()["groups"]["base"]["update_norm"]

    expected = update_norm(torch.float32)
    assert update_norm(torch.bfloat16, precision="master") == pytest.approx(expected, rel=0.01)


def test_stats_without_track_stats_say_what_to_set():
    with pytest.raises(RuntimeError, match="track_stats"):
        build("adamw")[1].stats()


@pytest.mark.parametrize("stop", [0, 3, 4, 7])
@pytest.mark.parametrize("by_dcp", [False, True])
@pytest.mark.parametrize("with_scheduler", [False, True])
@pytest.mark.parametrize("rule", ["muon", "lamb", OTHER])
def test_a_whole_recipe_resumes_before_at_and_after_the_thaw(
    tmp_path, rule, with_scheduler, by_dcp, stop
):
    if rule == OTHER and by_dcp and not stop:
        pytest.skip("DCP takes a step on one of torch's optimizers that has no state")
    tower = {"name": "tower", "match": "up", "lr_scale": 0.1, "start_step": 4}
    keys = {"lr_groups": [tower], "skip_spikes": {"window": 4}, "weight_average": {"decay": 0.9}}
    keys |= {"clip_scope": "algorithm"} if rule == "muon" else {}
    ramps = {"weight_decay": [[0, 0.2], ["100%", 0]]}
    schedule = {"num_training_steps": 12, "hold_on_skip": True, "ramps": ramps}
    cfg = {"optimizer": config(rule, no_decay_1d=True, **keys), "scheduler": schedule}

    def start():
        model = net(torch.bfloat16)
        optimizer = build_optimizer(model, cfg)
        return model, optimizer, build_scheduler(optimizer, cfg) if with_scheduler else None

    def run(model, optimizer, scheduler, steps):
        for step in steps:
            train(model, optimizer, [step], scheduler, scale=99 if step == 8 else 1)

    first, second = start(), start()
    run(*first, range(stop))
    second[0].load_state_dict(first[0].state_dict())
    hand_over(first[:2], second[:2], tmp_path if by_dcp else None)
    if with_scheduler:
        second[2].load_state_dict(first[2].state_dict())
    run(*second, range(stop, 11))
    run(*(whole := start()), range(11))
    assert second[1].skipped_steps == whole[1].skipped_steps >= 1
    assert_same_bits(snapshot(*second[:2]), snapshot(*whole[:2]))


@pytest.mark.parametrize("rule", ["muon", OTHER])
def test_a_copy_goes_on_with_the_recipe(rule):
    run = build(rule, lr_groups=STAGED, weight_average={}, skip_spikes=SPIKES)
    train(*run, [0])
    twin = copy.deepcopy(run)
    for each in (run, twin):
        train(*each, range(1, 7))
    assert_same_bits(snapshot(*twin), snapshot(*run))


def test_a_group_that_only_waits_does_not_move_dmuons_rates_in_silence():
    with pytest.warns(UserWarning, match="dmuon trains at learning_rate"):
        build("dmuon", lr_groups=STAGED)


def test_a_groups_key_that_a_registered_optimizer_would_not_read_is_refused(monkeypatch):
    isolate(monkeypatch, OPTIMIZERS)
    body = {"__annotations__": {"beta": float}, "beta": 0.5}
    register_optimizer_config("mine")(type("Mine", (OptimizerConfig,), body))
    register_optimizer("mine")(lambda groups, cfg: torch.optim.SGD(groups, momentum=cfg.beta))
    section = {"optimizer_type": "mine", "lr_groups": [{"name": "a", "match": "up", "beta": 0.1}]}
    with pytest.raises(ConfigError, match=r"lr_groups\[0\]\.beta.*does not read"):
        build_optimizer(net(), section)


@pytest.mark.parametrize(("whose", "steps"), [("checkpoint", 3), ("config", 6), ("auto", 6)])
def test_edited_stages_are_reported_without_a_scheduler_too(whose, steps, caplog):
    train(*(first := build("adamw", lr_groups=STAGED)), range(4))
    groups = [{**STAGED[0], "stop_step": None}]
    model, optimizer = build("adamw", lr_groups=groups, resume_settings=whose)
    with reported(caplog, r"stop_step of tower: \(2, 5\) in the checkpoint", whose):
        optimizer.load_state_dict(first[1].state_dict())
    train(model, optimizer, range(4, 8))
    assert optimizer.state[model.up.weight]["step"] == steps
