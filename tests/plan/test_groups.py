"""A group's selectors and settings, and `width`."""

import pytest
import torch
from torch import nn

from optim_factory import (
    ConfigError,
    build_optimizer,
    explain,
    load_config,
    save_config,
)
from optim_factory.plan import param_groups
from tests import oracles
from tests.plan.toys import Tiny, adamw_plan, muon_plan, where

WIDTH = {"base": 2, "model": 8}


def members(model=None, **selectors):
    plan = adamw_plan(model or Tiny(depth=1), lr_groups=[{"name": "g", **selectors}])
    return {name.removeprefix("blocks.0.") for name in where(plan, group="g")}


@pytest.mark.parametrize(
    ("selectors", "expected"),
    [
        ({"match": "norm"}, "norm.weight norm.bias"),
        ({"match": ["head", r".*\.out"]}, "head.weight out.weight"),
        ({"roles": ["embedding", "head"]}, "embed.weight head.weight"),
        ({"roles": ["matrix"]}, "qkv.weight out.weight"),
        ({"roles": ["vector"], "include": ["qkv"]}, "qkv.bias"),
        ({"match": "blocks", "include": ["weight"], "roles": ["matrix"]}, "qkv.weight out.weight"),
    ],
)
def test_each_selector_must_hold(selectors, expected):
    assert members(**selectors) == set(expected.split())


@pytest.mark.parametrize("selector", [{"match": "embed"}, {"roles": ["embedding"]}])
def test_include_1d_adds_the_vectors_to_any_selector(selector):
    expected = members(roles=["embedding", "vector"])
    assert members(**selector, include_1d=True) == expected
    assert members(include=["embed"], include_1d=True) == expected


def test_a_tied_head_has_the_embeddings_role():
    assert members(Tiny(tied=True), roles=["embedding", "head"]) == {"embed.weight"}
    with pytest.raises(ConfigError, match=r"tied to embed\.weight.*role `embedding`"):
        members(Tiny(tied=True), roles=["head"])


@pytest.mark.parametrize(
    ("selectors", "key", "message"),
    [
        ({"match": "qkv"}, "match", r"'\.\*qkv' matches blocks"),
        ({"match": "head", "include": ["qkv"]}, "match", "none of the parameters that `include`"),
        ({"match": "blocks", "roles": ["matrix", "head"]}, "roles", r"leave out .*head\.weight"),
        ({"roles": ["embedding"]}, "roles", r"only frozen .*embed\.weight"),
    ],
)
def test_a_selector_that_finds_nothing(selectors, key, message):
    model = Tiny()
    model.embed.requires_grad_(False)
    with pytest.raises(ConfigError, match=message) as caught:
        members(model, **selectors)
    assert caught.value.key == f"optimizer.lr_groups[0].{key}"
    members(model, **selectors, fail_on_empty=False)


MISSPELT = [{"include": ["embed", "haed"]}, {"match": ["embed", "haed"]}]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("selectors", MISSPELT)
def test_one_misspelt_entry_is_refused_unless_the_group_is_optional(selectors):
    message = r"'haed': matches no parameter\. Nearest names: head\.weight.*fail_on_empty"
    with pytest.raises(ConfigError, match=message):
        members(**selectors)
    assert members(**selectors, fail_on_empty=False) == {"embed.weight"}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("selector", ["include", "match"])
def test_one_entry_may_match_only_frozen_parameters(selector):
    model = Tiny()
    model.head.requires_grad_(False)
    assert members(model, **{selector: ["embed", "head"]}) == {"embed.weight"}


@pytest.mark.parametrize("selectors", MISSPELT)
def test_a_saved_config_keeps_training_with_an_unused_entry(selectors, tmp_path, caplog):
    config = load_config({"optimizer": {"lr_groups": [{"name": "g", **selectors}]}})
    save_config(config, tmp_path / "a.yaml")
    assert where(explain(Tiny(), tmp_path / "a.yaml"), group="g") == {"embed.weight"}
    assert "'haed': matches no parameter" in caplog.text


def test_two_groups_cannot_share_a_parameter():
    groups = [{"name": "a", "roles": ["matrix"]}, {"name": "b", "match": r"blocks\.1"}]
    with pytest.raises(ConfigError, match=r"\[1\]\.match.*blocks\.1\.qkv\.weight is in two"):
        adamw_plan(Tiny(), lr_groups=groups)


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({}, (1, 0.25)),
        ({"lr_scale": 0.5}, (0.5, 0.125)),
        ({"adamw_lr": 3}, (1, 3)),
        ({"lr": 2, "adamw_lr": 3}, (2, 3)),
        ({"lr_scale": 0.5, "adamw_lr": 3}, (0.5, 3)),
    ],
)
def test_the_rates_of_a_groups_halves(keys, expected):
    params = muon_plan(
        Tiny(), adamw_lr=0.25, lr_groups=[{"name": "g", "match": "b", **keys}]
    ).params
    assert (params["blocks.0.qkv.weight"].lr, params["blocks.0.qkv.bias"].lr) == expected


def test_a_rate_for_one_half_is_no_cause_for_a_warning():
    plan = muon_plan(Tiny(), adamw_lr=0.25, lr_groups=[{"name": "g", "match": "embed", "lr": 2}])
    assert plan.params["embed.weight"].lr == 2


@pytest.mark.parametrize(
    ("role", "key", "value"),
    [("matrix", "eps", 0.1), ("matrix", "adamw_lr", 0.1), ("embedding", "momentum", 0.5)],
)
def test_a_key_of_an_algorithm_that_a_group_lacks_is_refused(role, key, value):
    group = {"name": "g", "roles": [role], key: value}
    with pytest.raises(ConfigError, match=rf"\[0\]\.{key}: has no effect.*fail_on_empty"):
        muon_plan(Tiny(), lr_groups=[group])
    muon_plan(Tiny(), lr_groups=[group | {"fail_on_empty": False}])


def test_the_plan_has_a_groups_keys_and_range():
    group = {"name": "g", "match": "head", "betas": [0.5, 0.6], "start_step": 3, "stop_step": 9}
    plan = adamw_plan(Tiny(), lr_groups=[group])
    assert str(plan).endswith("group g: betas (0.5, 0.6)")
    assert where(plan, start_step=3, stop_step=9) == {"head.weight"}


def steps(model, optimizer, references):
    """Checks three steps against a function for each name, of weight, gradient and state."""
    params = dict(model.named_parameters())
    expected = {name: (params[name].detach().double(), {}) for name in references}
    for _ in range(3):
        for name, (weight, state) in expected.items():
            params[name].grad = torch.randn_like(params[name])
            weight.copy_(references[name](weight, params[name].grad.double(), state))
        optimizer.step()
    for name, (weight, _) in expected.items():
        assert oracles.relative_error(params[name].detach(), weight) < 1e-4


@pytest.mark.parametrize("rule", ["muon", "dmuon"])
def test_a_groups_keys_move_only_its_parameters(rule):
    model = Tiny()
    group = {"name": "g", "match": r"blocks\.0", "momentum": 0.5, "betas": [0.5, 0.6], "eps": 0.1}
    keys = {"learning_rate": 0.1, "max_grad_norm": 0, "adamw_weight_decay": 0, "lr_groups": [group]}
    common = {"lr": 0.1, "weight_decay": 0}
    steps(
        model,
        build_optimizer(model, {"optimizer_type": rule, **keys}),
        {
            "blocks.0.qkv.weight": lambda *now: oracles.muon(*now, momentum=0.5, **common),
            "blocks.1.qkv.weight": lambda *now: oracles.muon(*now, **common),
            "blocks.0.qkv.bias": lambda *now: oracles.adamw(
                *now, betas=(0.5, 0.6), eps=0.1, **common
            ),
        },
    )


def test_a_group_sets_the_arguments_of_another_packages_class():
    group = {"name": "g", "roles": ["head"], "alpha": "0.5"}
    optimizer = build_optimizer(
        Tiny(), {"optimizer_type": "torch.optim.RMSprop", "lr_groups": [group]}
    )
    assert {g["name"]: g["alpha"] for g in optimizer.param_groups} == {"base": 0.99, "g": 0.5}


def test_equal_decays_stay_apart_only_where_a_ramp_will_part_them():
    model = Tiny()
    plan = adamw_plan(model, weight_decay=0, no_decay_1d=True)
    assert len(param_groups(plan, model)) == len(param_groups(plan, model, ["betas"])) == 1
    groups = param_groups(plan, model, ["weight_decay"])
    assert [{param.ndim for param in group["params"]} for group in groups] == [{2}, {1}]


@pytest.mark.parametrize(
    ("keys", "rate"),
    [
        ({"optimizer_type": "adamw"}, 1 / 4),
        ({"optimizer_type": "lion"}, 1 / 4),
        ({"optimizer_type": "torch.optim.AdamW"}, 1 / 4),
        ({"optimizer_type": "muon"}, 1 / 2),
        ({"optimizer_type": "muon", "update_scale": "original"}, 1),
        ({"optimizer_type": "muon", "muon_exclude": [".*qkv"]}, 1 / 4),
        (
            {
                "optimizer_type": "muon",
                "lr_groups": [{"name": "g", "match": ".*qkv", "update_scale": "original"}],
            },
            1,
        ),
        ({"optimizer_type": "sgd"}, 1),
        ({"optimizer_type": "lamb"}, 1 / 2),
        ({"optimizer_type": "adafactor"}, 1 / 2),
        ({"optimizer_type": "adafactor", "scale_parameter": False}, 1 / 4),
    ],
)
def test_width_scales_hidden_matrices_so_that_rate_times_decay_falls_with_it(keys, rate):
    config = {"learning_rate": 1, "weight_decay": 1, "width": WIDTH, **keys}
    params = explain(Tiny(), {"optimizer": config}).params
    hidden = params["blocks.0.qkv.weight"]
    assert (hidden.lr, hidden.lr * hidden.weight_decay) == (rate, 1 / 4)
    assert hidden.decay_scale == hidden.weight_decay
    for name in ("embed.weight", "head.weight", "norm.weight", "blocks.0.qkv.bias"):
        assert (params[name].lr, params[name].weight_decay) == (1, 1)


def test_width_needs_a_hidden_matrix():
    with pytest.raises(ConfigError, match="width: scales only hidden matrices"):
        adamw_plan(nn.Embedding(4, 4), width=WIDTH)


@pytest.mark.filterwarnings("error")
def test_a_groups_floor_that_refers_to_the_rate_of_a_half_that_it_lacks_is_refused():
    def plan_with(**rate):
        group = {"name": "g", "roles": ["embedding"], "scheduler": {"min_lr": 1e-4}, **rate}
        muon_plan(Tiny(), learning_rate=0.02, lr_groups=[group])

    plan_with(lr=1e-3)
    with pytest.raises(ConfigError, match=r"min_lr = 0\.0001: .* as 5e-06.*`lr: 0.001`"):
        plan_with(adamw_lr=1e-3)
