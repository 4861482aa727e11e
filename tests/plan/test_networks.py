"""A dict or a list of modules and parameters. Each network alone is the control."""

import dataclasses

import pytest
import torch
from torch import nn

from optim_factory import ConfigError, build_optimizer, explain
from tests.plan.toys import Tiny


def mlp(inputs, outputs):
    hidden = nn.Linear(inputs, 16), nn.ReLU(), nn.Linear(16, 16), nn.ReLU()
    return nn.Sequential(*hidden, nn.Linear(16, outputs))


@pytest.mark.parametrize("as_list", [False, True])
def test_each_network_has_the_head_and_the_depths_that_it_has_alone(as_list):
    networks = {"actor": mlp(6, 16), "lm": Tiny(), "q1": mlp(8, 1), "q2": mlp(8, 3)}
    cfg = {"optimizer_type": "muon", "layer_decay": 0.5}
    plan = explain(list(networks.values()) if as_list else networks, cfg)
    expected = [
        dataclasses.replace(param, name=f"{index if as_list else key}.{name}")
        for index, (key, network) in enumerate(networks.items())
        for name, param in explain(network, cfg).params.items()
    ]
    assert list(plan.params.values()) == expected
    assert sum(param.algorithm == "muon" for param in expected) > 6


def soft_actor_critic():
    torch.manual_seed(0)
    critics = [mlp(6, 1), mlp(6, 1)]
    return {
        "actor": mlp(6, 2),
        "critics": critics,
        "log_alpha": torch.zeros((), requires_grad=True),
    }


def train(parts, optimizer, steps):
    for step in steps:
        inputs = torch.randn(5, 6, generator=torch.Generator().manual_seed(step))
        outputs = [network(inputs) for network in (parts["actor"], *parts["critics"])]
        (sum(each.square().mean() for each in outputs) * parts["log_alpha"].exp()).backward()
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.filterwarnings("error")
def test_it_trains_and_resumes_as_torch_does():
    group = {"name": "temperature", "match": "log_alpha", "lr": 0.1}
    cfg = {"optimizer_type": "adam", "learning_rate": 0.01, "max_grad_norm": 0}
    cfg["lr_groups"] = [group]
    ours, theirs = soft_actor_critic(), soft_actor_critic()
    train(ours, first := build_optimizer(ours, cfg), range(2))
    resumed = build_optimizer(ours, cfg)
    resumed.load_state_dict(first.state_dict())
    train(ours, resumed, range(2, 4))

    weights = [*nn.ModuleList([theirs["actor"], *theirs["critics"]]).parameters()]
    groups = [{"params": weights}, {"params": [theirs["log_alpha"]], "lr": 0.1}]
    train(theirs, control := torch.optim.Adam(groups, lr=0.01), range(4))
    torch.testing.assert_close(*([g["params"] for g in o.param_groups] for o in (resumed, control)))
    assert "critics.1.4.bias" in resumed.param_groups[0]["param_names"]


def test_a_parameter_alone_and_names_that_a_module_would_refuse():
    alpha = nn.Parameter(torch.ones(1))
    assert build_optimizer(alpha, {}).param_groups[0]["params"] == [alpha]
    parts = {"train": nn.Linear(2, 2, bias=False), "a.b": alpha}
    assert set(explain(parts, {}).params) == {"train.weight", "a.b"}


def test_a_parameter_that_is_given_twice_names_both_places():
    actor, critic = mlp(6, 2), mlp(6, 1)
    critic[0] = actor[0]
    with pytest.raises(ConfigError, match=r"twice, as actor\.0\.weight and as critic\.0\.weight"):
        build_optimizer({"actor": actor, "critic": critic}, {})
    with pytest.raises(ConfigError, match=r"twice, as 0\.4\.bias and as 1\."):
        explain([actor, actor[4].bias], {})
    actor[0].requires_grad_(False)
    assert explain([actor, critic], {}).frozen == ("0.0.weight", "0.0.bias")
    assert explain({"tied": Tiny(tied=True)}, {})


@pytest.mark.parametrize(
    ("model", "error", "message"),
    [
        (Tiny().parameters(), TypeError, "got generator"),
        ([{"params": Tiny().parameters(), "lr": 1}], TypeError, r"at 0\.params.*lr_groups"),
        ({"a": nn.Parameter(torch.ones(1)).double()}, TypeError, "part a was computed"),
        ({1: Tiny(), "1": Tiny()}, ValueError, "one name"),
        ({"a": nn.Linear(2, 2), "a.bias": nn.Parameter(torch.ones(1))}, ValueError, "one name"),
        ({"a": Tiny(), "log_alpha": torch.zeros(())}, TypeError, "log_alpha .* never train"),
        ({}, ConfigError, "no parameters"),
        (list(Tiny().parameters()), ConfigError, "Pass the modules"),
    ],
)
def test_what_cannot_be_planned_is_refused(model, error, message):
    with pytest.raises(error, match=message):
        build_optimizer(model, {"optimizer_type": "muon"})
