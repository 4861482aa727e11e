"""By default a resume takes what the config has changed, and keeps all else."""

import copy

import pytest
import torch

from optim_factory import (
    AdamW,
    CheckpointError,
    OptimFactoryWarning,
    OptimizerConfig,
    build_optimizer,
    load_config,
    register_optimizer,
    register_optimizer_config,
    save_config,
)
from optim_factory.registry import OPTIMIZERS
from tests.config.helpers import isolate
from tests.optimizer.support import (
    assert_same_bits,
    net,
    snapshot,
    through_dcp,
    through_disk,
    train,
    weights,
)
from tests.schedules.training import ORDERS, Run

pytestmark = pytest.mark.filterwarnings("error::optim_factory.OptimFactoryWarning")

FIRST = {"learning_rate": 0.01, "weight_decay": 0.1, "betas": [0.8, 0.9]}
RULES = ["adamw", "muon", "dmuon", "torch.optim.NAdam"]


def start(keys, dtype=torch.float32):
    model = net(dtype)
    return model, build_optimizer(model, keys)


def trained(keys, dtype=torch.float32):
    train(*(run := start(keys, dtype)), range(2))
    return run


def resumed(run, keys, folder=None):
    model = copy.deepcopy(run[0])
    model.zero_grad()
    optimizer = build_optimizer(model, keys)
    if folder:
        through_dcp(folder, run, (model, optimizer))
    else:
        optimizer.load_state_dict(through_disk(run[1].state_dict()))
    return model, optimizer


def settings(run, key):
    return {name: g[key] for g in run[1].param_groups for name in g["param_names"]}


def values(run, key):
    return set(settings(run, key).values())


@pytest.mark.parametrize("by_dcp", [False, True])
@pytest.mark.parametrize("rule", RULES)
def test_a_new_learning_rate_takes_effect_as_an_edit_would(rule, by_dcp, tmp_path, caplog):
    run = trained(keys := {"optimizer_type": rule, **FIRST})
    twin = resumed(run, keys | {"learning_rate": 0.03}, by_dcp and tmp_path)
    assert "0.01 in the checkpoint, 0.03 here" in caplog.text
    for group in run[1].param_groups:
        group["lr"] = 0.03
    train(*run, [2])
    train(*twin, [2])
    assert_same_bits(weights(twin[0]), weights(run[0]))


@pytest.mark.parametrize("by_dcp", [False, True])
@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("rule", ["adamw", "torch.optim.SGD"])
def test_it_goes_on_at_the_same_point_of_the_schedule(rule, order, by_dcp, tmp_path):
    def config(rate):
        section = {"scheduler_type": "linear", "num_training_steps": 10, "min_lr": 0.1}
        return {"optimizer": {"optimizer_type": rule, "learning_rate": rate}, "scheduler": section}

    (run := Run(config(0.5))).train(range(5))
    twin = run.resumed(order, config=config(2.1), folder=by_dcp and tmp_path)
    assert twin.train(range(2)) == [[pytest.approx(1.1)], [pytest.approx(0.9)]]


@pytest.mark.parametrize("rule", RULES)
def test_what_the_run_changed_itself_is_kept_until_the_config_changes_that_key(rule):
    run = trained(keys := {"optimizer_type": rule, **FIRST})
    for group in run[1].param_groups:
        group["lr"] = 0.5
    run = resumed(run, keys := keys | {"weight_decay": 0.2})
    assert (values(run, "lr"), values(run, "weight_decay")) == ({0.5}, {0.2})
    run = resumed(run, keys)
    assert values(run, "lr") == {0.5}
    assert values(resumed(run, keys | {"learning_rate": 0.02}), "lr") == {0.02}


def test_a_key_that_is_left_out_keeps_its_value_until_it_is_stated_again():
    run = trained(FIRST | {"max_grad_norm": 5})
    for _ in range(2):
        run = resumed(run, {"learning_rate": 0.02})
        assert (values(run, "weight_decay"), values(run, "betas")) == ({0.1}, {(0.8, 0.9)})
        assert run[1].optim_factory_run.options.max_grad_norm == 5
    run = resumed(run, {"learning_rate": 0.02, "weight_decay": 1e-8, "max_grad_norm": 1})
    assert (values(run, "weight_decay"), run[1].optim_factory_run.options.max_grad_norm) == (
        {1e-8},
        1,
    )


def test_a_saved_config_changes_nothing(tmp_path):
    run = trained(FIRST)
    run[1].param_groups[0]["eps"] = 0.5
    save_config({"optimizer": FIRST}, tmp_path / "saved.yaml")
    assert values(resumed(run, tmp_path / "saved.yaml"), "eps") == {0.5}


@pytest.mark.parametrize("by_dcp", [False, True])
@pytest.mark.parametrize(
    ("before", "after"),
    [
        ({}, {"no_decay_1d": True}),
        ({"no_decay_1d": True}, {"no_decay_1d": False}),
        ({"layer_decay": 0.5}, {"layer_decay": None}),
        ({}, {"lr_groups": [{"name": "up", "include": ["up"], "lr": 0.5, "betas": [0.5, 0.5]}]}),
    ],
)
def test_new_groups_take_effect(before, after, by_dcp, tmp_path):
    run, fresh = trained(FIRST | before), start(FIRST | after)
    twin = resumed(run, FIRST | after, by_dcp and tmp_path)
    for key in ("lr", "weight_decay", "betas"):
        assert settings(twin, key) == settings(fresh, key)
    assert_same_bits(twin[1].state[twin[0].up.bias], run[1].state[run[0].up.bias])


def test_a_changed_key_beside_one_that_is_left_out_is_ambiguous():
    run = trained(FIRST | {"layer_decay": 0.5})
    with pytest.warns(OptimFactoryWarning, match="goes on with the checkpoint's"):
        assert settings(resumed(run, FIRST), "lr") == settings(run, "lr")
    with pytest.raises(CheckpointError, match="changes learning_rate and leaves out layer_decay"):
        resumed(run, FIRST | {"learning_rate": 0.02})


def test_so_is_a_clip_that_is_turned_on_without_its_limit():
    run = trained({"max_grad_norm": 5, "enable_grad_clip": False})
    with pytest.raises(CheckpointError, match="leaves out max_grad_norm, which was 5"):
        resumed(run, {"enable_grad_clip": True})


@pytest.mark.parametrize("order", ORDERS)
def test_the_new_learning_rate_may_be_the_one_that_the_schedule_had_reached(order):
    section = {"scheduler_type": "linear", "num_training_steps": 10}
    (run := Run({"optimizer": {"learning_rate": 1.0}, "scheduler": section})).train(range(5))
    held = {"optimizer": {"learning_rate": 0.5}, "scheduler": {"scheduler_type": "constant"}}
    assert run.resumed(order, config=held).train(range(2)) == [[0.5], [0.5]]


@pytest.mark.parametrize("rule", ["adamw", "torch.optim.SGD"])
def test_it_lasts_under_torchs_lambda_lr(rule):
    def parts(rate):
        model, optimizer = start({"optimizer_type": rule, "learning_rate": rate})
        return model, optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, lambda t: 0.5**t)

    first, second = parts(1.0), parts(3.0)
    train(*first[:2], range(2), first[2])
    for ours, theirs in zip(second, first, strict=True):
        ours.load_state_dict(theirs.state_dict())
    train(*second[:2], range(2), second[2])
    assert values(second, "lr") == {3 / 16}


@pytest.mark.parametrize("rule", ["adamw", "torch.optim.SGD"])
def test_an_added_group_with_its_own_learning_rate_keeps_what_the_run_made_of_it(rule):
    def optimizer_at(rate):
        optimizer = start({"optimizer_type": rule, "learning_rate": rate})[1]
        optimizer.add_param_group({"params": [torch.nn.Parameter(torch.ones(2))], "lr": 0.5})
        return optimizer

    first, second = optimizer_at(1.0), optimizer_at(2.0)
    first.param_groups[1]["lr"] = 0.25
    second.load_state_dict(first.state_dict())
    assert [group["lr"] for group in second.param_groups] == [2.0, 0.25]


def test_a_key_that_goes_to_another_packages_class_takes_effect_too():
    def config(momentum, **keys):
        section = {"optimizer_type": "torch.optim.SGD", "args": {"dampening": 0.1}, **keys}
        return load_config(section, overrides=[f"optimizer.momentum={momentum}"])

    run = trained(config(0.9))
    assert (values(run, "momentum"), values(resumed(run, config(0.5)), "momentum")) == (
        {0.9},
        {0.5},
    )
    with pytest.raises(CheckpointError, match="discard an override"):
        resumed(run, config(0.5, resume_settings="checkpoint"))


def test_another_packages_optimizer_takes_groups_that_were_split():
    run = trained(keys := {"optimizer_type": "torch.optim.NAdam", **FIRST})
    model, optimizer = twin = resumed(run, keys | {"no_decay_1d": True})
    assert settings(twin, "weight_decay") == settings(
        start(keys | {"no_decay_1d": True}), "weight_decay"
    )
    for ours, theirs in zip(model.parameters(), run[0].parameters(), strict=True):
        assert_same_bits(optimizer.state[ours], run[1].state[theirs])
    with pytest.raises(CheckpointError, match="2 parameter groups, and this optimizer 1"):
        resumed(twin, keys)


def test_a_new_routing_cannot_take_effect():
    run = trained(keys := {"optimizer_type": "muon"})
    with pytest.raises(CheckpointError, match=r"up\.weight: its algorithm is muon, not adamw"):
        resumed(run, keys | {"muon_exclude": ["up"]})


@pytest.mark.parametrize("by_dcp", [False, True])
@pytest.mark.parametrize("precision", ["native", "master"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_precision_that_is_left_out_is_the_checkpoints(dtype, precision, by_dcp, tmp_path):
    run = trained(FIRST | {"precision": precision, "eps": 1e-3}, dtype)
    twin = resumed(run, FIRST | {"resume_settings": "config", "eps": 1e-3}, by_dcp and tmp_path)
    train(*run, [2])
    train(*twin, [2])
    assert_same_bits(snapshot(*twin), snapshot(*run))


def test_a_new_precision_converts_the_state():
    run = trained(FIRST | {"precision": "native"}, torch.bfloat16)
    model, optimizer = resumed(run, FIRST | {"precision": "master"})
    state, saved = optimizer.state[model.up.weight], run[1].state[run[0].up.weight]
    assert_same_bits(state["exp_avg_sq"], saved["exp_avg_sq"].float())
    assert not state["remainder"].any()
    with pytest.raises(CheckpointError, match="precision is native, not master"):
        resumed(run, FIRST | {"precision": "master", "resume_settings": "checkpoint"})


def test_an_override_that_the_checkpoint_would_discard_is_an_error():
    def config(*overrides):
        keys = {"optimizer": FIRST | {"resume_settings": "checkpoint"}}
        return load_config(keys, overrides=overrides)

    run = trained(config("optimizer.eps=0.5"))
    run[1].param_groups[0]["eps"] = 0.25
    with pytest.warns(OptimFactoryWarning, match="eps of group 0"):
        assert values(resumed(run, config("optimizer.eps=0.5")), "eps") == {0.25}
    with pytest.raises(CheckpointError, match=r"(?s)discard an override.*lr of group 0"):
        resumed(run, config("optimizer.eps=0.5", "optimizer.learning_rate=0.5"))


def test_the_classes_take_the_checkpoints_settings_as_torchs_do():
    optimizer = AdamW(net().parameters(), lr=0.5)
    with pytest.warns(OptimFactoryWarning, match="lr of group 0"):
        optimizer.load_state_dict(AdamW(net().parameters(), lr=0.25).state_dict())
    assert optimizer.param_groups[0]["lr"] == 0.25


def test_a_builders_optimizer_follows_a_key_that_it_renames(monkeypatch):
    isolate(monkeypatch, OPTIMIZERS)

    @register_optimizer_config("mine")
    class Mine(OptimizerConfig):
        beta: float = 0.5

    register_optimizer("mine")(lambda groups, c: torch.optim.SGD(groups, momentum=c.beta))
    run = resumed(trained({"optimizer_type": "mine"}), Mine(beta=0.75, learning_rate=0.5))
    assert (values(run, "momentum"), values(run, "lr")) == ({0.75}, {0.5})


@pytest.mark.parametrize("whose", ["auto", "config"])
def test_the_state_that_an_optimizer_keeps_in_its_groups_is_no_setting(whose):
    pytest.importorskip("pytorch_optimizer")
    run = trained(keys := {"optimizer_type": "pytorch_optimizer.Prodigy"})
    run[1].param_groups[0]["d"] = 0.125
    twin = resumed(run, keys | {"learning_rate": 0.5, "resume_settings": whose})
    assert (values(twin, "lr"), values(twin, "d")) == ({0.5}, {0.125})
