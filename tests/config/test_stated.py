"""What the user wrote takes effect or is an error, and a config knows what that was."""

import copy
import dataclasses
import pickle

import pytest
import torch
from omegaconf import OmegaConf
from torch import nn

from optim_factory import (
    AdamWConfig,
    ConfigError,
    DMuonConfig,
    OptimFactoryWarning,
    TrainHyperParams,
    build_optimizer,
    load_config,
    save_config,
)
from optim_factory.config.provenance import stated_keys
from tests.config.helpers import refusal, write

pytestmark = pytest.mark.filterwarnings("error::optim_factory.OptimFactoryWarning")

DMUON = {"optimizer_type": "dmuon"}
GROUPS = {"lr_groups": [{"name": "first", "include": ["0."], "lr": 7}]}


def model():
    return nn.Sequential(*(nn.Linear(4, 4) for _ in range(3)))


def by_algorithm(cfg, keys=("lr", "weight_decay")):
    groups = (g for g in build_optimizer(model(), cfg).param_groups if g["name"] == "base")
    return {group["algorithm"]: tuple(group[key] for key in keys) for group in groups}


@pytest.mark.parametrize(
    "again", [copy.deepcopy, load_config, lambda c: pickle.loads(pickle.dumps(c))]
)
def test_a_key_is_stated_even_at_its_default(again):
    config = again(load_config({"optimizer": {"learning_rate": 1e-4}}))
    assert stated_keys(config.optimizer) == {"learning_rate"}
    config.optimizer.eps = 1e-8
    config.optimizer.no_decay_params.append("bias")
    assert stated_keys(again(config).optimizer) == {"learning_rate", "eps", "no_decay_params"}


def test_a_class_states_its_type_and_its_arguments():
    assert stated_keys(AdamWConfig(eps=1e-8)) == {"optimizer_type", "eps"}
    assert stated_keys(TrainHyperParams().optimizer) == set()


def test_replace_states_only_what_it_changes():
    loaded = load_config({"optimizer": {"learning_rate": 1e-4}}).optimizer
    assert stated_keys(dataclasses.replace(loaded, eps=0.1)) == {"learning_rate", "eps"}


@pytest.mark.parametrize(
    ("keys", "muon", "adamw"),
    [
        ({}, (0.02, 0), (1e-3, 0.01)),
        ({"learning_rate": 1e-5, "weight_decay": 0.1}, (1e-5, 0.1), (1e-5, 0.1)),
        ({"learning_rate": 1e-4}, (1e-4, 0), (1e-4, 0.01)),
        ({"learning_rate": 1e-4, "muon_lr": 0.02}, (0.02, 0), (1e-4, 0.01)),
        ({"weight_decay": 0.1, "adamw_weight_decay": 0.01}, (0.02, 0.1), (1e-3, 0.01)),
        ({"learning_rate": 1e-5, "weight_decay": 0.1, **GROUPS}, (1e-5, 0.1), (1e-5, 0.1)),
        (GROUPS, (1e-4, 0), (1e-4, 0.01)),
    ],
)
def test_dmuon_takes_the_shared_keys_that_are_stated(keys, muon, adamw, tmp_path):
    config = DMuonConfig(**keys)
    save_config(config, tmp_path / "saved.yaml")
    assert load_config(tmp_path / "saved.yaml") == load_config(config)
    for source in (DMUON | keys, config, tmp_path / "saved.yaml", OmegaConf.create(DMUON | keys)):
        assert by_algorithm(source) == {"muon": muon, "adamw": adamw}


def test_dmuon_takes_the_defaults_of_a_subclass():
    class Mine(DMuonConfig):
        learning_rate: float = 1e-5
        adamw_lr: float = 0.5

    assert by_algorithm(Mine(), ("lr",)) == {"muon": (1e-5,), "adamw": (0.5,)}


def test_dmuon_takes_betas_and_eps():
    keys = DMUON | {"betas": [0.5, 0.6], "eps": 0.1}
    assert by_algorithm(keys, ("betas", "eps"))["adamw"] == ((0.5, 0.6), 0.1)


def test_dmuon_follows_a_later_learning_rate():
    first = load_config(DMUON | {"learning_rate": 1e-5})
    assigned = copy.deepcopy(first)
    assigned.optimizer.learning_rate = 0.5
    overridden = load_config(first, overrides=["optimizer.learning_rate=0.5"])
    for config in (assigned, overridden, dataclasses.replace(first.optimizer, learning_rate=0.5)):
        assert by_algorithm(config, ("lr",)) == {"muon": (0.5,), "adamw": (0.5,)}


@pytest.mark.parametrize("key", ["muon_lr", "adamw_lr"])
def test_a_dmuon_rate_that_groups_leave_unused_is_an_error(key):
    with pytest.raises(ConfigError, match=f"{key} = .*no effect beside lr groups"):
        build_optimizer(model(), DMUON | GROUPS | {key: getattr(DMuonConfig, key)})


def test_an_override_that_a_saved_config_leaves_unused_is_an_error(tmp_path):
    save_config(DMUON, tmp_path / "saved.yaml")
    config = load_config(tmp_path / "saved.yaml", overrides=["optimizer.learning_rate=1e-5"])
    with pytest.raises(ConfigError, match=r"override .* Set muon_lr and adamw_lr"):
        build_optimizer(model(), config)


def test_a_structured_config_keeps_its_meaning():
    node = OmegaConf.create(dataclasses.asdict(DMuonConfig()))
    assert by_algorithm(node, ("lr",)) == {"muon": (0.02,), "adamw": (1e-3,)}
    assert by_algorithm(OmegaConf.merge(node, GROUPS), ("lr",))["muon"] == (1e-4,)
    with pytest.warns(OptimFactoryWarning, match="learning_rate = 0.5: has no effect"):
        assert by_algorithm(OmegaConf.merge(node, {"learning_rate": 0.5}))["muon"] == (0.02, 0)


@pytest.mark.parametrize(
    "keys",
    [
        {"action_lr_keywords": ["0"]},
        {"optimizer_type": "ema_adamw", "ema_decay": 0.9999, "weight_average": {"decay": 0.5}},
    ],
)
def test_an_idle_key_is_an_error_unless_it_was_only_written_out(keys, tmp_path):
    with pytest.raises(ConfigError, match=r"action_lr_keywords|ema_decay"):
        build_optimizer(model(), keys)
    save_config({"optimizer": keys}, tmp_path / "saved.yaml")
    assert build_optimizer(model(), tmp_path / "saved.yaml").param_groups[0]["lr"] == 1e-4


def test_a_key_of_another_type_is_an_error():
    error = refusal({"optimizer": {"optimizer_type": "muon", "muon_lr": 0.02}})
    assert (error.key, error.fix) == ("optimizer.muon_lr", "Did you mean 'learning_rate'?")
    error = refusal({"scheduler_type": "linear"}, overrides=["scheduler.num_cycles=2"])
    assert error.key == "scheduler.num_cycles"


def test_a_key_that_an_earlier_type_left_behind_is_dropped_and_logged(tmp_path, caplog):
    base = write(tmp_path, "optimizer:\n  betas: [0.5, 0.5]\n  weight_decay: 0.1\n", "base.yaml")
    sgd = "optimizer:\n  optimizer_type: sgd\n"
    for config in (
        load_config(base, write(tmp_path, sgd)),
        load_config(load_config(base), overrides=["optimizer.optimizer_type=sgd"]),
        load_config(write(tmp_path, f"defaults: [base, _self_]\n{sgd}")),
    ):
        assert stated_keys(config.optimizer) == {"optimizer_type", "weight_decay"}
    assert caplog.text.count("base.yaml, line 2: optimizer.betas is dropped") == 3


def test_in_a_composed_node_it_may_have_been_left_behind():
    with pytest.warns(OptimFactoryWarning, match="betas is dropped") as caught:
        load_config(OmegaConf.create({"optimizer_type": "sgd", "betas": [0.5, 0.5]}))
    assert caught[0].filename == __file__


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("Adadelta", {}),
        ("Adadelta", {"eps": 0.01}),
        ("NAdam", {"betas": (0.5, 0.6)}),
        ("RMSprop", {"momentum": 0.5}),
    ],
)
def test_another_class_steps_as_it_does_by_itself(name, keys):
    ours = model()
    theirs = copy.deepcopy(ours)
    cfg = {"optimizer_type": f"torch.optim.{name}", "max_grad_norm": 0, **keys}
    bare = getattr(torch.optim, name)(theirs.parameters(), **keys)
    for net, optimizer in ((ours, build_optimizer(ours, cfg)), (theirs, bare)):
        for _ in range(3):
            net(torch.ones(4)).square().sum().backward()
            optimizer.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)


def test_a_class_gets_a_stated_learning_rate_and_no_key_that_it_lacks():
    cfg = {"optimizer_type": "torch.optim.Adadelta", "learning_rate": 1e-4}
    assert build_optimizer(model(), cfg).param_groups[0]["lr"] == 1e-4
    assert refusal(cfg | {"betas": [0.5, 0.5]}).key == "optimizer.betas"
    assert "`args` too" in refusal(cfg | {"eps": 1, "args": {"eps": 2}}).problem


def test_prodigy_gets_its_own_learning_rate():
    pytest.importorskip("pytorch_optimizer")
    optimizer = build_optimizer(model(), {"optimizer_type": "pytorch_optimizer.Prodigy"})
    assert optimizer.param_groups[0]["lr"] == 1
