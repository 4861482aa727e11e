"""The parts of torch's Optimizer contract that do not depend on the rule."""

import copy
import math

import pytest
import torch
from torch import nn

from optim_factory import AdamW, ConfigError, Muon, build_optimizer, build_scheduler
from optim_factory.optimizer.state.blank import is_blank
from tests.optimizer.support import (
    assert_same_bits,
    build,
    config,
    net,
    set_gradients,
    snapshot,
    through_disk,
    train,
    weights,
)

HALVING = {"scheduler_type": "step", "step_size": 1, "gamma": 0.5}


def test_building_changes_no_config_and_allocates_no_state():
    section = config("muon", splits=[{"match": "down", "parts": 2}])
    before = copy.deepcopy(section)
    optimizer = build_optimizer(net(), section)
    assert section == before
    assert all(map(is_blank, optimizer.state_dict()["state"][0].values()))


@pytest.mark.parametrize("rule", ["adamw", "muon", "torch.optim.RMSprop"])
@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_fifty_steps_in_a_row_without_a_finite_gradient_raise(rule, bad):
    optimizer = build_optimizer(model := net(), {"optimizer_type": rule})
    train(model, optimizer, range(49), scale=bad)
    train(model, optimizer, [0])
    before = weights(model)
    train(model, optimizer, range(30), scale=bad)
    resumed = build_optimizer(model, {"optimizer_type": rule})
    resumed.load_state_dict(optimizer.state_dict())
    train(model, resumed, range(19), scale=bad)
    with pytest.raises(RuntimeError, match=r"last 50 steps .* max_consecutive_skips"):
        train(model, resumed, [0], scale=bad)
    assert_same_bits(weights(model), before)


def test_the_limit_on_skips_is_a_key():
    model, optimizer = build("adamw", max_consecutive_skips=None)
    train(model, optimizer, range(60), scale=math.nan)
    assert optimizer.skipped_steps == 60
    with pytest.raises(RuntimeError, match="last 2 steps"):
        train(model, AdamW(model.parameters(), max_consecutive_skips=2), [0, 1], scale=math.nan)


def test_the_steps_that_a_scaler_leaves_out_count_towards_it():
    optimizer = AdamW((model := net()).parameters(), max_consecutive_skips=3)
    scaler = torch.amp.GradScaler("cpu")

    def step(factor):
        optimizer.zero_grad()
        scaler.scale(model.loss() * factor).backward()
        scaler.step(optimizer)
        scaler.update()

    for factor in (math.nan, math.nan, 1, math.nan, math.nan, math.nan):
        step(factor)
    with pytest.raises(RuntimeError, match="last 3 steps"):
        step(math.nan)


def test_a_spike_does_not_count_towards_that_limit():
    model, optimizer = build("adamw", max_consecutive_skips=1, skip_spikes={"window": 4})
    train(model, optimizer, [0] * 4)
    train(model, optimizer, [0], scale=1e3)
    assert optimizer.skipped_steps == 1


def test_grad_scaler_still_skips_with_the_guard_off():
    model, optimizer = build("adamw", max_grad_norm=0, skip_nonfinite=False)
    before, scaler = weights(model), torch.amp.GradScaler("cpu")
    scaler.scale(model.loss() * math.inf).backward()
    scaler.step(optimizer)
    assert_same_bits(weights(model), before)
    assert (optimizer.grad_norm, optimizer.skipped_steps) == (None, 0)  # The scaler skipped it.


def test_an_added_group_is_planned_scheduled_and_saved_like_the_rest():
    def start():
        model = net()
        model.up.requires_grad_(False)
        optimizer = build_optimizer(model, config("muon", no_decay_1d=True))
        return model, optimizer, build_scheduler(optimizer, HALVING)

    def unfreeze(model, optimizer):
        optimizer.add_param_group({"params": model.up.requires_grad_().parameters()})

    model, optimizer, scheduler = start()
    train(model, optimizer, range(2), scheduler)
    unfreeze(model, optimizer)
    train(model, optimizer, [2])
    keys = "param_names", "algorithm", "weight_decay", "lr"
    assert [[group[key] for key in keys] for group in optimizer.param_groups[-2:]] == [
        [["up.weight"], "muon", 0.1, 0.0025],
        [["up.bias"], "adamw", 0.0, 0.0025],
    ]
    twin, resumed, _ = start()
    unfreeze(twin, resumed)
    resumed.load_state_dict(through_disk(optimizer.state_dict()))
    assert resumed.state[twin.up.weight]["step"] == 1


def test_a_group_from_outside_the_model_keeps_its_own_settings():
    model, optimizer = build("muon", max_grad_norm=0)
    temperature = nn.Parameter(torch.tensor(1.0))
    optimizer.add_param_group({"params": temperature, "lr": 0.5, "weight_decay": 0.0})
    temperature.grad = torch.tensor(2.0)
    train(model, optimizer, [0])
    assert temperature.item() == pytest.approx(0.5)


def test_a_bad_group_changes_nothing():
    model, optimizer = build("muon")
    spare = [nn.Parameter(torch.ones(2, 2)), nn.Parameter(torch.ones(2))]
    with pytest.raises(ValueError, match="twice"):
        optimizer.add_param_group({"params": [*spare, model.norm.bias]})
    with pytest.raises(ConfigError, match="weight_decay"):
        optimizer.add_param_group({"params": spare, "weight_decay": -1.0})
    assert len(optimizer.param_groups) == 2


@pytest.mark.parametrize("keys", [{"lr": -1.0}, {"betas": (0.9,)}, {"precision": "full"}])
def test_direct_use_checks_its_arguments(keys):
    with pytest.raises(ConfigError):
        AdamW(net().parameters(), **keys)


@pytest.mark.parametrize(
    "plan_exchanger",
    [
        lambda o: torch.optim.lr_scheduler.OneCycleLR(o, 0.1, total_steps=6),
        lambda o: torch.optim.lr_scheduler.CosineAnnealingLR(o, 5),
        lambda o: build_scheduler(o, HALVING),
    ],
)
@pytest.mark.parametrize("make_lr", [float, torch.tensor])
def test_schedulers_and_a_tensor_lr_act_as_on_torchs_adamw(kernel, plan_exchanger, make_lr):
    model, twin = net(), net()
    ours = AdamW([{"params": [p]} for p in model.parameters()], lr=make_lr(0.01))
    theirs = torch.optim.AdamW(twin.parameters(), lr=0.01)
    train(model, ours, range(5), plan_exchanger(ours))
    train(twin, theirs, range(5), plan_exchanger(theirs))
    torch.testing.assert_close(weights(model), weights(twin))


def test_a_tensor_lr_stays_the_same_tensor_through_a_load():
    lr = torch.tensor(0.25)
    optimizer = AdamW(net().parameters(), lr=lr)
    saved = optimizer.state_dict()
    lr.fill_(0.5)
    with pytest.warns(UserWarning, match="Settings differ"):
        optimizer.load_state_dict(saved)
    assert optimizer.param_groups[0]["lr"] is lr
    assert lr == 0.25


def test_edits_to_groups_and_state_take_effect():
    model, optimizer = build("sgd", momentum=0, max_grad_norm=0)
    twin = net()
    theirs = torch.optim.SGD(twin.parameters(), lr=0.01, weight_decay=0.1)
    for each, stepper in ((model, optimizer), (twin, theirs)):
        train(each, stepper, [0])
        stepper.param_groups[0].update(momentum=0.9, lr=0.1)
        train(each, stepper, [1, 2])
        stepper.state.clear()
        train(each, stepper, [3, 4])
    torch.testing.assert_close(weights(model), weights(twin))


@pytest.mark.parametrize("set_to_none", [False, True])
def test_zero_grad(set_to_none):
    model, optimizer = build("muon")
    train(model, optimizer, [0])
    optimizer.zero_grad(set_to_none)
    assert all(p.grad is None if set_to_none else not p.grad.any() for p in model.parameters())


def test_state_follows_a_model_that_is_cast_midway():
    model, optimizer = build("adamw")
    train(model, optimizer, [0])
    before = optimizer.state[model.up.weight]["exp_avg"].clone()
    model.double()
    train(model, optimizer, [1], without=["up.weight"])
    assert_same_bits(optimizer.state[model.up.weight]["exp_avg"], before.double())


def test_parameters_swapped_into_the_groups_after_a_meta_build_are_trained():
    with torch.device("meta"):
        model = net()
    optimizer = build_optimizer(model, config("muon"))
    optimizer.state_dict()
    twin, expected = build("muon")
    model.to_empty(device="cpu").load_state_dict(twin.state_dict())
    for group in optimizer.param_groups:
        group["params"] = [model.get_parameter(name) for name in group["param_names"]]
    train(model, optimizer, range(2))
    train(twin, expected, range(2))
    assert_same_bits(snapshot(model, optimizer), snapshot(twin, expected))


@pytest.mark.parametrize(
    "replace",
    [
        lambda model: model.load_state_dict(net().state_dict(), assign=True),
        lambda model: setattr(model, "head", nn.Linear(6, 11)),
    ],
)
@pytest.mark.parametrize("steps_before", [0, 1])
def test_parameters_that_are_no_longer_the_models_are_an_error(replace, steps_before):
    model, optimizer = build("adamw")
    train(model, optimizer, range(steps_before))
    replace(model)
    optimizer.zero_grad()
    with pytest.raises(RuntimeError, match="after the model is final"):
        train(model, optimizer, [0])


def test_training_a_copy_of_the_model_is_pointed_out():
    model, optimizer = build("adamw")
    with pytest.warns(UserWarning, match="no gradient at all.*after the model is final"):
        train(copy.deepcopy(model), optimizer, [0])


def test_a_parameter_unfrozen_after_the_build_is_pointed_out():
    model = net()
    model.norm.requires_grad_(False)
    optimizer = build_optimizer(model, config("adamw"))
    with pytest.warns(UserWarning, match="norm.weight.*add_param_group"):
        train(model.requires_grad_(), optimizer, [0])


def test_a_sparse_gradient_is_refused_by_name():
    model, optimizer = build("adamw")
    before = weights(model)
    model.embed.sparse = True
    model.loss().backward()
    with pytest.raises(TypeError, match=r"'embed.weight' is sparse"):
        optimizer.step()
    assert_same_bits(weights(model), before)


@pytest.mark.parametrize("rule", ["muon", "lamb", "adafactor"])
def test_a_complex_matrix_is_refused_by_name_where_the_rule_is_not_elementwise(rule):
    model = net()
    model.up.weight = nn.Parameter(torch.ones(19, 6, dtype=torch.complex64))
    with pytest.raises(TypeError, match=r"'up.weight' is .*complex64"):
        build_optimizer(model, config(rule))


@pytest.mark.parametrize("rule", ["adamw", "muon"])
def test_groups_flattened_as_deepspeed_does_are_refused(rule):
    _, optimizer = build(rule)
    for group in optimizer.param_groups:
        group["params"] = [nn.utils.parameters_to_vector(group["params"]).detach()]
    with pytest.raises(ValueError, match=r"flattened.*FSDP2"):
        optimizer.step()


def test_the_phases_carry_profiler_labels():
    model, optimizer = build("muon")
    set_gradients(model, 0)
    with torch.profiler.profile() as profile:
        optimizer.step()
    labels = {event.name for event in profile.events() if event.name.startswith("optim_factory.")}
    assert labels == {"optim_factory.norm", "optim_factory.update", "optim_factory.muon"}


@pytest.mark.parametrize("make", [AdamW, Muon])
def test_frozen_parameters_in_a_group_get_state_only_once_they_train(make):
    model, twin = net(), net()
    for each in (model, twin):
        each.quantized = nn.Parameter(torch.ones(4, dtype=torch.uint8), requires_grad=False)
    model.up.requires_grad_(False)
    optimizer, resumed = make(model.parameters()), make(twin.parameters())
    train(model, optimizer, [0])
    assert optimizer.state[model.up.weight] == {}
    twin.load_state_dict(model.state_dict())
    resumed.load_state_dict(through_disk(optimizer.state_dict()))
    model.up.requires_grad_()
    train(model, optimizer, [1])
    train(twin, resumed, [1])
    assert optimizer.state[model.up.weight]["step"] == 1
    assert_same_bits(snapshot(twin, resumed), snapshot(model, optimizer))


@pytest.mark.parametrize("make", [AdamW, Muon])
@pytest.mark.parametrize("named", [False, True])
def test_an_empty_group_keeps_its_place(make, named):
    model = net()
    first, *_, last = model.named_parameters() if named else model.parameters()
    optimizer = make([{"params": [first]}, {"params": [], "lr": 1}, {"params": [last]}])
    train(model, optimizer, [0])
    optimizer.load_state_dict(optimizer.state_dict())
    assert [group["lr"] for group in optimizer.param_groups] == [1e-3, 1, 1e-3]


def test_groups_are_planned_for_a_temporary_container_and_a_copy_says_that_it_cannot():
    model = net()
    model.embed.requires_grad_(False)
    optimizer = build_optimizer(nn.ModuleList([model]), config("muon"))
    model.embed.requires_grad_()
    twin, copied = copy.deepcopy((model, optimizer))
    optimizer.add_param_group({"params": model.embed.parameters()})
    assert optimizer.param_groups[-1]["algorithm"] == "adamw"
    with pytest.warns(UserWarning, match="copied optimizer has no model"):
        copied.add_param_group({"params": twin.embed.parameters()})


def test_state_that_was_first_read_under_inference_mode_can_be_stepped():
    model, optimizer = build("lamb")
    with torch.inference_mode():
        optimizer.state_dict()
    train(model, optimizer, [0])
    assert optimizer.state[model.up.weight]["step"] == 1


def test_a_parameter_appended_to_a_group_does_not_take_its_neighbours_state():
    model = net()
    optimizer = AdamW([{"params": [model.norm.weight]}, {"params": [model.norm.bias]}])
    train(model, optimizer, [0])
    optimizer.param_groups[0]["params"].append(late := nn.Parameter(torch.ones(6)))
    late.grad = torch.ones(6)
    train(model, optimizer, [1])
    assert [optimizer.state[param]["step"] for param in (late, model.norm.bias)] == [1, 2]


def test_direct_use_reads_a_choice_as_a_file_would():
    def stepped(make, group, **keys):
        model = net(torch.bfloat16)
        optimizer = make([{"params": model.parameters(), **group}], lr=0.1, **keys)
        train(model, optimizer, range(2))
        return snapshot(model, optimizer)

    assert_same_bits(stepped(AdamW, {}, precision="Master"), stepped(AdamW, {}, precision="master"))
    assert_same_bits(stepped(Muon, {}, update_scale="Match_AdamW"), stepped(Muon, {}))
    assert_same_bits(stepped(Muon, {"update_scale": "Match_AdamW"}), stepped(Muon, {}))


def test_only_a_rule_with_an_average_has_ema_weights():
    assert not hasattr(build("adamw")[1], "ema_weights")


def test_the_class_of_a_built_optimizer_builds_the_same_rule():
    assert type(build("adam")[1])(net().parameters()).algorithm == "adam"


def test_a_parameter_that_was_appended_by_hand_and_then_added_is_refused():
    model = net()
    optimizer = AdamW([model.norm.weight])
    optimizer.param_groups[0]["params"].append(model.norm.bias)
    optimizer.add_param_group({"params": [model.norm.bias]})
    with pytest.raises(ValueError, match="twice"):
        train(model, optimizer, [0])
