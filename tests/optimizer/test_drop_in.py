"""What torch's optimizers allow works here, or says why not."""

import copy
import math
import warnings
import weakref

import pytest
import torch
from torch import nn
from torch.optim.lr_scheduler import CyclicLR, MultiStepLR, OneCycleLR

from optim_factory import AdamW, CheckpointError, ConfigError, Muon, build_optimizer
from tests import oracles
from tests.optimizer.support import (
    RULES,
    assert_same_bits,
    build,
    config,
    gradient,
    net,
    reported,
    set_gradients,
    snapshot,
    through_disk,
    train,
    weights,
)
from tests.versions import needs

TORCHS_MUON = needs("torch", "2.9", "torch.optim.Muon")


def settings_by_name(optimizer, *keys):
    groups = optimizer.param_groups
    return {name: tuple(g[key] for key in keys) for g in groups for name in g["param_names"]}


@pytest.mark.parametrize("frozen_by", ["hand", "train_action_expert_only"])
def test_parameters_that_are_added_while_frozen_are_planned_like_the_rest(frozen_by):
    keys = {"no_decay_1d": True, "adamw_lr": 1e-3, "lr_groups": [{"name": "a", "include": ["up"]}]}
    model = net()
    later = [param for name, param in model.named_parameters() if "up" not in name]
    for param in later if frozen_by == "hand" else ():
        param.requires_grad_(False)
    only = frozen_by != "hand"
    optimizer = build_optimizer(model, config("muon", train_action_expert_only=only, **keys))
    optimizer.add_param_group({"params": later})
    twin, expected = build("muon", **keys)
    shown = "name", "algorithm", "lr", "weight_decay"
    assert settings_by_name(optimizer, *shown) == settings_by_name(expected, *shown)
    train(model.requires_grad_(), optimizer, range(2))
    train(twin, expected, range(2))
    torch.testing.assert_close(weights(model), weights(twin))


def with_a_late_backbone(rule, **keys):
    model = net()
    model.up.requires_grad_(False)
    optimizer = build_optimizer(model, config(rule, no_decay_1d=True, **keys))
    return model, optimizer


@pytest.mark.parametrize("rule", ["adamw", "muon"])
@pytest.mark.filterwarnings("error")
def test_all_pieces_of_an_added_group_follow_an_edit_of_the_last(rule):
    model, optimizer = with_a_late_backbone(rule)
    scheduler = MultiStepLR(optimizer, [2], 0.5)
    optimizer.add_param_group({"params": model.up.requires_grad_().parameters(), "lr": 0.001})
    for step, rate in enumerate([0.001, 0.002, 0.004, 0.008]):
        optimizer.param_groups[-1]["lr"] = rate
        train(model, optimizer, [step])
        assert [group["lr"] for group in optimizer.param_groups[-2:]] == [rate, rate]
        scheduler.step()
    assert optimizer.param_groups[0]["lr"] == 0.005


@pytest.mark.parametrize("by", ["lightning", "deepcopy"])
def test_pieces_still_follow_after_a_resume(by):
    model, optimizer = with_a_late_backbone("muon")
    optimizer.add_param_group({"params": model.up.requires_grad_().parameters()})
    twin, resumed = copy.deepcopy((model, optimizer))
    if by == "lightning":  # Its fine-tuning callbacks put new dicts in the groups' place.
        twin, resumed = with_a_late_backbone("muon")
        tensors = dict(twin.requires_grad_().named_parameters())
        resumed.param_groups = [
            {**group, "params": [tensors[name] for name in group["param_names"]]}
            for group in optimizer.param_groups
        ]
        resumed.load_state_dict(through_disk(optimizer.state_dict()))
    resumed.param_groups[-1]["lr"] = 0.04
    train(twin, resumed, [0])
    assert [group["lr"] for group in resumed.param_groups[-2:]] == [0.04, 0.04]


@pytest.mark.parametrize("factor", [0, 10])
@pytest.mark.filterwarnings("error")
def test_an_edit_of_all_groups_of_one_kind_leaves_the_other_pieces_alone(factor):
    model, optimizer = with_a_late_backbone("muon")
    optimizer.add_param_group({"params": model.up.requires_grad_().parameters()})
    for group in optimizer.param_groups:
        group["lr"] *= factor if group["algorithm"] == "adamw" else 1
    train(model, optimizer, [0])
    assert optimizer.param_groups[-2]["lr"] == 0.01


def test_pieces_of_different_rates_do_not_follow_and_say_so():
    model, optimizer = with_a_late_backbone("muon", adamw_lr=0.001)
    optimizer.add_param_group({"params": model.up.requires_grad_().parameters()})
    optimizer.param_groups[-1]["lr"] = 0.5
    with pytest.warns(UserWarning, match="add_param_group"):
        train(model, optimizer, [0])
    assert optimizer.param_groups[-2]["lr"] == 0.01


def test_pieces_that_are_each_given_a_rate_keep_it_with_a_warning():
    model, optimizer = with_a_late_backbone("muon")
    optimizer.add_param_group({"params": model.up.requires_grad_().parameters()})
    optimizer.param_groups[-2]["lr"], optimizer.param_groups[-1]["lr"] = 0.3, 0.2
    with pytest.warns(UserWarning, match="add_param_group"):
        train(model, optimizer, [0])
    assert [group["lr"] for group in optimizer.param_groups[-2:]] == [0.3, 0.2]


@pytest.mark.parametrize("rule", ["muon", "torch.optim.AdamW"])
def test_unique_group_names(rule):
    def names(**keys):
        return [group["name"] for group in build(rule, no_decay_1d=True, **keys)[1].param_groups]

    assert set(names()) == {"base"}
    expected = ["base/adamw", "base/adamw/no_decay"] if rule == "muon" else ["base/no_decay"]
    assert names(unique_group_names=True) == ["base", *expected]
    deep = names(unique_group_names=True, layer_decay=0.5)
    assert len(set(deep)) == len(deep) > 3


@pytest.mark.parametrize(
    "cycle", [lambda o: OneCycleLR(o, 0.02, total_steps=8), lambda o: CyclicLR(o, 0.01, 0.02, 3)]
)
def test_torchs_cyclic_schedulers_cycle_muons_momentum(cycle):
    model, optimizer = build("muon", max_grad_norm=0)
    control = torch.optim.SGD(net().parameters(), momentum=0.95)
    ours, theirs = cycle(optimizer), cycle(control)
    expected, state = model.up.weight.detach().double(), {}
    for step in range(6):
        lr, momentum = (control.param_groups[0][key] for key in ("lr", "momentum"))
        grad = gradient("up.weight", expected.shape, step).double()
        settings = {"lr": lr, "weight_decay": 0.1, "momentum": momentum, "nesterov": True}
        expected = oracles.muon(expected, grad, state, **settings)
        train(model, optimizer, [step], ours)
        assert optimizer.param_groups[0]["momentum"] == momentum
        control.step()
        theirs.step()
    torch.testing.assert_close(model.up.weight.double(), expected, rtol=0, atol=5e-5)


@pytest.mark.parametrize("named", [False, True])
@pytest.mark.parametrize("again", ["append", "add_param_group"])
def test_a_group_that_is_popped_and_put_back_keeps_its_state(named, again):
    def run(make):
        model = net()
        params = list(model.named_parameters() if named else model.parameters())
        optimizer = make([{"params": params[:3]}, {"params": params[3:]}], lr=0.1)
        train(model, optimizer, range(2))
        group = optimizer.param_groups.pop(0)
        train(model, optimizer, [2])
        if make is AdamW:
            assert len(optimizer.state_dict()["state"]) == 4
        (optimizer.param_groups.append if again == "append" else optimizer.add_param_group)(group)
        train(model, optimizer, [3, 4])
        return weights(model)

    torch.testing.assert_close(run(AdamW), run(torch.optim.AdamW))


@pytest.mark.parametrize("rule", [rule for rule in RULES if "muon" not in rule])
def test_maximize_in_a_group_is_honoured(kernel, rule):
    (model, optimizer), (twin, control) = build(rule), build(rule)
    optimizer.param_groups[0]["maximize"] = True
    train(model, optimizer, range(3))
    train(twin, control, range(3), scale=-1.0)
    assert_same_bits(weights(model), weights(twin))


@pytest.mark.parametrize(
    ("rule", "key"),
    [("sgd", "dampening"), ("adagrad", "lr_decay"), ("muon", "maximize"), ("lamb", "amsgrad")],
)
def test_a_key_of_torchs_that_a_rule_would_ignore_is_refused(rule, key):
    model, optimizer = build(rule)
    with pytest.raises(ValueError, match=key):
        optimizer.add_param_group({"params": nn.Parameter(torch.ones(2, 2)), key: 0.5})
    optimizer.param_groups[0][key] = 0.5
    with pytest.raises(ValueError, match=key):
        train(model, optimizer, [0])
    assert_same_bits(weights(model), weights(net()))
    optimizer.param_groups[0][key] = 0
    train(model, optimizer, [0])


def test_a_load_pre_hook_may_edit_in_place():
    (model, optimizer), (twin, resumed) = build("adamw"), build("adamw")
    train(model, optimizer, [0])
    saved = {"state": {}, "param_groups": []}
    resumed.register_load_state_dict_pre_hook(lambda _, given: given.update(optimizer.state_dict()))
    resumed.load_state_dict(saved)
    assert resumed.state[twin.up.weight]["step"] == 1
    assert saved == {"state": {}, "param_groups": []}


@pytest.mark.parametrize(
    ("keys", "dtype", "unscales"),
    [
        ({}, torch.float32, True),
        ({"max_grad_norm": 0}, torch.float32, False),
        ({"fused": False}, torch.float32, False),
        ({"max_grad_norm": 0, "precision": "master"}, torch.float16, True),
    ],
)
def test_the_scaler_unscales_and_skips_unless_the_step_has_to(keys, dtype, unscales):
    model, optimizer = build("adamw", dtype, **keys)
    twin, control = build("adamw", dtype, **keys)
    scaler = torch.amp.GradScaler("cpu", init_scale=8.0, backoff_factor=0.5)
    for step, factor in enumerate([math.inf, 1, 1]):
        set_gradients(model, step, scale=factor * float(scaler.scale(torch.ones(()))))
        scaler.step(optimizer)
        scaler.update()
    train(twin, control, [1, 2])
    torch.testing.assert_close(weights(model), weights(twin))
    assert (scaler.get_scale(), optimizer.skipped_steps) == (4, int(unscales))


def test_a_program_can_still_take_the_unscaling_away_by_assignment():
    _, optimizer = build("adamw")
    optimizer._step_supports_amp_scaling = False
    assert not optimizer._step_supports_amp_scaling


@pytest.mark.parametrize("rule", ["muon", "normuon"])
def test_a_finite_gradient_that_would_overflow_the_momentum_is_a_counted_skip(kernel, rule):
    model, optimizer = build(rule, max_grad_norm=0)
    for size in (3e38, 3e38, 1e30):
        set_gradients(model, 0)
        model.up.weight.grad[0, 0] = size
        optimizer.step()
    assert optimizer.skipped_steps == 2
    assert all(weight.isfinite().all() for weight in weights(model).values())


@pytest.mark.parametrize("rule", ["adamw", "torch.optim.AdamW"])
def test_a_layer_that_is_thawed_but_never_added_is_pointed_out_within_four_steps(rule):
    model, optimizer = with_a_late_backbone(rule)
    train(model, optimizer, range(2))
    with pytest.warns(UserWarning, match="up.weight.*add_param_group") as caught:
        train(model.requires_grad_(), optimizer, range(4))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        train(model, optimizer, range(8))
    assert len(caught) == 1


@pytest.mark.parametrize("rule", ["adamw", "muon"])
def test_resume_partial_keeps_the_moments_that_exist_and_starts_the_rest(rule, caplog):
    model, optimizer = with_a_late_backbone(rule)
    train(model, optimizer, range(3))
    saved, twin = through_disk(optimizer.state_dict()), copy.deepcopy(model).requires_grad_()
    with pytest.raises(CheckpointError, match=r"lacks up.weight.*resume_partial"):
        build_optimizer(twin, config(rule, no_decay_1d=True)).load_state_dict(saved)
    resumed = build_optimizer(twin, config(rule, no_decay_1d=True, resume_partial=True))
    with reported(caplog, "lacks up.weight, up.bias"):
        resumed.load_state_dict(saved)
    optimizer.add_param_group({"params": model.up.requires_grad_().parameters()})
    train(model, optimizer, range(3, 5))
    train(twin, resumed, range(3, 5))
    torch.testing.assert_close(weights(twin), weights(model))


def test_a_step_that_is_a_python_number_loads():
    model, twin = net(), net()
    theirs, ours = torch.optim.AdamW(model.parameters()), AdamW(twin.parameters())
    train(model, theirs, range(3))
    saved = through_disk(theirs.state_dict())
    for state in saved["state"].values():
        state["step"] = int(state["step"])
    ours.load_state_dict(saved)
    assert ours.state[twin.up.weight]["step"] == 3


@TORCHS_MUON
@pytest.mark.parametrize(
    "adjust_lr_fn",
    [
        None,
        "original",
        "match_rms_adamw",
        pytest.param("spectral_unclamped", marks=needs("torch", "2.16", "that scale")),
    ],
)
def test_muon_takes_torchs_arguments_and_checkpoint(adjust_lr_fn):
    keys = {"lr": 0.02, "weight_decay": 0.1, "adjust_lr_fn": adjust_lr_fn, "momentum": 0.9}
    keys["ns_coefficients"] = (3.4445, -4.775, 2.0315)

    def run(make, steps, start=None, saved=None):
        torch.manual_seed(0)
        model = copy.deepcopy(start) or nn.Linear(24, 64, bias=False)
        optimizer = make(model.parameters())
        if saved:
            optimizer.load_state_dict(saved)
        train(model, optimizer, steps)
        return model, optimizer.state_dict()

    def torchs(params):
        return torch.optim.Muon(params, **keys)

    middle, saved = run(torchs, range(3))
    expected, start = run(torchs, range(6))[0].weight, run(torchs, ())[0].weight
    with pytest.warns(UserWarning, match="Settings differ"):
        switched, _ = run(Muon, range(3, 6), middle, saved)
    for model in (run(lambda params: Muon(params, **keys), range(6))[0], switched):
        # torch iterates in bfloat16.
        assert (model.weight - expected).norm() < 0.02 * (expected - start).norm()


@pytest.mark.parametrize("rule", ["adamw", "ema_adamw"])
def test_a_hook_may_keep_its_own_entry_in_the_state(rule):
    model, optimizer = build(rule)
    optimizer.register_step_pre_hook(lambda o, *_: o.state.__setitem__("x", 1))
    train(model, optimizer, range(2))
    model.double()
    assert optimizer.state_dict()["state"]["x"] == 1
    resumed = build_optimizer(model, config(rule))
    resumed.load_state_dict(through_disk(optimizer.state_dict()))
    assert resumed.state["x"] == 1


def test_unnamed_parameters_are_added_to_a_registered_optimizer():
    model, optimizer = build("torch.optim.SGD", max_grad_norm=0, weight_decay=0)
    for each in (optimizer, copy.deepcopy(optimizer)):
        each.add_param_group({"params": [extra := nn.Parameter(torch.ones(()))], "lr": 0.25})
        extra.grad = torch.tensor(2.0)
        set_gradients(model, 0)
        each.step()
        assert extra == 0.5


@pytest.mark.parametrize("rule", ["adamw", "muon", "lamb", "torch.optim.AdamW"])
def test_a_zero_tensor_is_a_gradient_of_zeros(rule):
    def stepped(zeros):
        model, optimizer = build(rule)
        set_gradients(model, 0)
        model.up.weight.grad = zeros(model.up.weight.shape)
        optimizer.step()
        return snapshot(model, optimizer)

    assert_same_bits(stepped(torch._efficientzerotensor), stepped(torch.zeros))


def test_muons_momentum_saturates_in_float16(kernel):
    model, optimizer = build("muon", torch.float16, max_grad_norm=0, precision="native")
    for _ in range(4):
        model.up.weight.grad = gradient("up", (19, 6), 0).sign().half() * 3e4
        optimizer.step()
    assert model.up.weight.isfinite().all()
    assert optimizer.state[model.up.weight]["momentum_buffer"].abs().min() == 65504


def test_a_momentum_that_is_set_after_a_cycle_holds():
    model, optimizer = build("muon")
    train(model, optimizer, [0], OneCycleLR(optimizer, 0.02, total_steps=8))
    train(model, optimizer, [1])
    optimizer.param_groups[0]["momentum"] = 0.5
    train(model, optimizer, [2])
    assert optimizer.param_groups[0]["momentum"] == 0.5


def test_another_packages_optimizer_takes_an_added_group_as_planned():
    groups = [{"name": "a", "include": ["up", "down"], "lr": 0.5, "start_step": 1}]
    model, optimizer = with_a_late_backbone("torch.optim.SGD", lr_groups=groups, max_grad_norm=0)
    added = {"params": list(model.up.requires_grad_().parameters())}
    with pytest.raises(ConfigError, match=r"weight_decay.*each of these parts: up.weight; up.bias"):
        optimizer.add_param_group(added)
    for param in added["params"]:
        optimizer.add_param_group({"params": param})
    before = weights(model)
    train(model, optimizer, range(2))
    for name, kept in (("up.weight", 1 - 0.5 * 0.1), ("up.bias", 1)):
        expected = kept * before[name] - 0.5 * gradient(name, before[name].shape, 1)
        torch.testing.assert_close(weights(model)[name], expected)


def test_a_key_of_the_added_group_settles_what_the_plan_would_split():
    model, optimizer = with_a_late_backbone("torch.optim.SGD")
    params = list(model.up.requires_grad_().parameters())[::-1]
    optimizer.add_param_group(group := {"params": params, "weight_decay": 0.3})
    assert optimizer.param_groups[-1] is group
    assert (group["param_names"], group["weight_decay"]) == (["up.bias", "up.weight"], 0.3)


def test_a_frozen_module_that_is_deleted_is_freed():
    model, optimizer = with_a_late_backbone("adamw")
    train(model, optimizer, [0])
    alive = weakref.ref(model.up.weight)
    del model.up
    assert alive() is None
