"""Groups, scales, no-decay rules and the action expert."""

import copy
from dataclasses import dataclass

import pytest
import torch
from torch import nn

from optim_factory import DMuonConfig, LRGroupConfig, LRScaleConfig, OptimizerConfig, explain
from optim_factory.errors import ConfigError
from optim_factory.plan import freeze, make_plan
from tests.plan.toys import Tiny, adamw_plan, bag, muon_plan, where

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

QKV = {f"blocks.{i}.qkv.{part}" for i in (0, 1) for part in ("weight", "bias")}
NORMS = {f"{at}norm.{part}" for at in ("blocks.0.", "blocks.1.", "") for part in ("weight", "bias")}
QKV_BIASES = {"blocks.0.qkv.bias", "blocks.1.qkv.bias"}


def test_without_rules_every_parameter_gets_the_base_values():
    model = Tiny()
    plan = adamw_plan(model)
    assert list(plan.params) == [name for name, _ in model.named_parameters()]
    assert where(plan, group="base", algorithm="adamw", lr=1.0, weight_decay=0.1) == {*plan.params}


def test_a_group_sets_an_absolute_rate_and_inherits_what_it_omits():
    groups = [LRGroupConfig("a", 0.5, ["qkv"]), LRGroupConfig("b", None, ["head"], weight_decay=0)]
    plan = adamw_plan(Tiny(), learning_rate=2.0, lr_groups=groups)
    assert where(plan, group="a") == where(plan, lr=0.5, weight_decay=0.1) == QKV
    assert where(plan, group="b") == where(plan, lr=2.0, weight_decay=0) == {"head.weight"}


def test_include_1d_takes_the_vectors_that_no_group_names():
    groups = [LRGroupConfig("vectors", 3.0, include_1d=True), LRGroupConfig("a", 2.0, ["qkv"])]
    assert where(adamw_plan(Tiny(), lr_groups=groups), group="vectors") == NORMS


def test_rules_see_every_name_of_a_tied_weight():
    plan = adamw_plan(
        Tiny(tied=True),
        lr_groups=[LRGroupConfig("top", 4.0, ["head"])],
        lr_scaling_plan=[LRScaleConfig("head", 0.5)],
        no_decay_params=["head"],
    )
    assert where(plan, group="top", lr=2.0, weight_decay=0) == {"embed.weight"}


@pytest.mark.parametrize(("tied", "other"), [(False, "embed.w"), (True, "head")])
def test_a_parameter_in_two_groups_is_refused(tied, other):
    groups = [LRGroupConfig("a", 1, ["embed"]), LRGroupConfig("b", 2, [other])]
    with pytest.raises(
        ConfigError, match=r"lr_groups\[1\].*embed.weight.* two groups, 'a' and 'b'"
    ):
        adamw_plan(Tiny(tied=tied), lr_groups=groups)


def test_the_first_scale_wins_and_multiplies_the_groups_rate_once():
    plan = adamw_plan(
        Tiny(),
        lr_groups=[LRGroupConfig("a", 8.0, ["qkv"])],
        lr_scaling_plan=[LRScaleConfig(r"blocks\.0", 0.5), LRScaleConfig("blocks", 0.25)],
    )
    names = ["blocks.0.qkv.weight", "blocks.1.qkv.weight", "blocks.0.out.weight", "head.weight"]
    assert [plan.params[name].lr for name in names] == [4.0, 2.0, 0.5, 1.0]


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"no_decay_params": ["QKV.bias"]}, QKV_BIASES),
        ({"no_decay_modules": ["LayerNorm"]}, NORMS),
        ({"no_decay_modules": ["Embedding"]}, {"embed.weight"}),
        ({"no_decay_1d": True}, NORMS | QKV_BIASES),
        ({"no_decay_norms_and_biases": True}, NORMS | QKV_BIASES),
    ],
)
def test_no_decay_rules(keys, expected):
    assert where(adamw_plan(Tiny(), **keys), weight_decay=0) == expected


def test_no_decay_modules_takes_the_subtree_and_beats_a_groups_decay():
    group = LRGroupConfig("a", 1, ["qkv"], weight_decay=0.5)
    plan = adamw_plan(Tiny(), no_decay_modules=["Block"], lr_groups=[group])
    assert where(plan, weight_decay=0) == {name for name in plan.params if "blocks" in name}


def test_no_decay_modules_takes_no_subclass_but_a_generated_one():
    class Gate(nn.Linear):
        pass

    model = bag(a=nn.utils.parametrizations.weight_norm(nn.Linear(2, 2)), b=Gate(2, 2))
    plan = adamw_plan(model, no_decay_modules=["Linear"])
    assert where(plan, weight_decay=0.1) == {"b.weight", "b.bias"}


def test_a_users_config_without_weight_decay_gets_one_only_from_a_rule():
    @dataclass
    class SignConfig(OptimizerConfig):
        optimizer_type: str = "sign"

    plan = make_plan(nn.Linear(2, 2), SignConfig(no_decay_1d=True))
    assert [(p.algorithm, p.weight_decay) for p in plan.params.values()] == [
        ("sign", None),
        ("sign", 0),
    ]


DEAD_RULES = {
    "lr_groups[0].include": lambda text: {"lr_groups": [LRGroupConfig("a", 1, [text])]},
    "lr_scaling_plan[0].match": lambda text: {"lr_scaling_plan": [LRScaleConfig(text)]},
    "no_decay_params[0]": lambda text: {"no_decay_params": [text]},
    "muon_include[0]": lambda text: {"muon_include": [text]},
    "muon_exclude[0]": lambda text: {"muon_exclude": [text]},
    "action_lr_keywords": lambda text: {
        "action_lr_keywords": [text],
        "action_expert_learning_rate": 1,
    },
}


@pytest.mark.parametrize("key", DEAD_RULES)
def test_a_dead_rule_shows_near_names_or_says_that_its_matches_are_frozen(key):
    model = Tiny()
    with pytest.raises(ConfigError, match=r"no parameter\. Nearest names: embed\.weight") as caught:
        muon_plan(model, **DEAD_RULES[key]("embd"))
    assert caught.value.key == f"optimizer.{key}"
    assert "embd" in str(caught.value.value)
    model.embed.requires_grad_(False)
    with pytest.raises(ConfigError, match=r"only frozen parameters \(embed\.weight\)"):
        muon_plan(model, **DEAD_RULES[key]("embed"))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (
            {"lr_scaling_plan": [LRScaleConfig("qkv")]},
            r"from the start .* '\.\*qkv' matches blocks",
        ),
        ({"lr_scaling_plan": [LRScaleConfig(".*"), LRScaleConfig("head")]}, "earlier rules took"),
        ({"lr_scaling_plan": [LRScaleConfig("(?i)QKV|OUT")]}, r"'\(\?i\)\.\*\(QKV\|OUT\)' matches"),
        ({"no_decay_params": ["blocks.*.bias"]}, "plain substrings, not patterns"),
        ({"lr_groups": [LRGroupConfig("a", 1, ["QKV"])]}, "Nearest names: blocks.0.qkv"),
        ({"no_decay_modules": ["Layernorm"]}, r"Did you mean 'LayerNorm'\?"),
        ({"train_action_expert_only": True}, "action_lr_keywords.*matches no parameter"),
        (
            {"lr_groups": [LRGroupConfig("a", 1, ["x"], False)], "train_action_expert_only": True},
            "leaves nothing to train",
        ),
        (
            {"lr_groups": [LRGroupConfig("a", 1, ["qkv"])], "action_lr_keywords": ["head"]},
            "beside lr_groups",
        ),
    ],
)
def test_errors_name_their_cause(keys, message):
    with pytest.raises(ConfigError, match=message):
        adamw_plan(Tiny(), **keys)


@pytest.mark.parametrize(
    "keys",
    [
        {"lr_scaling_plan": [LRScaleConfig("typo", fail_on_empty=False)]},
        {"no_decay_params": ["typo"], "no_decay_fail_on_empty": False},
        {"no_decay_modules": ["typo"], "no_decay_fail_on_empty": False},
    ],
)
@pytest.mark.filterwarnings("error")
def test_a_tolerated_dead_rule_is_logged(keys, caplog):
    assert adamw_plan(Tiny(), **keys) == adamw_plan(Tiny())
    assert "'typo'" in caplog.text


def test_an_optional_group_may_be_empty_in_silence():
    group = LRGroupConfig("a", 2, ["absent"], fail_on_empty=False)
    assert adamw_plan(Tiny(), lr_groups=[group]) == adamw_plan(Tiny())


def test_without_strict_nothing_is_reported():
    keys = {
        key: value for rule in list(DEAD_RULES.values())[:5] for key, value in rule("x").items()
    }
    config = DMuonConfig(muon_lr=0.5, no_decay_modules=["X"], **keys)
    assert len(make_plan(Tiny(), config, strict=False).params) == 14


def robot():
    experts = nn.ModuleList(nn.Linear(4, 4, bias=False) for _ in range(2))
    return bag(moe=bag(experts=experts), action_preprocessor=nn.Linear(4, 4, bias=False))


def test_the_action_expert_is_one_group_with_default_or_given_keywords():
    plan = adamw_plan(robot(), action_expert_learning_rate=3.0)
    assert where(plan, lr=3.0) == {"moe.experts.1.weight", "action_preprocessor.weight"}
    plan = adamw_plan(robot(), action_expert_learning_rate=3.0, action_lr_keywords=["experts.0"])
    assert where(plan, lr=3.0) == where(plan, group="action_lr_group") == {"moe.experts.0.weight"}


def test_only_wall_xs_own_keywords_may_be_absent():
    keys = {"action_expert_learning_rate": 3.0}
    plan = adamw_plan(robot(), **keys, action_lr_keywords=["experts.0", "model.norms.1"])
    assert where(plan, lr=3.0) == {"moe.experts.0.weight"}
    with pytest.raises(ConfigError, match="action_lr_keywords = 'actoin': matches no parameter"):
        adamw_plan(robot(), **keys, action_lr_keywords=["experts.0", "actoin"])


@pytest.mark.filterwarnings("error")
def test_only_the_action_expert_trains_and_only_freeze_changes_the_model():
    model = robot()
    frozen = model.moe.experts[0].weight
    frozen.grad = torch.ones(4, 4)
    plan = adamw_plan(model, train_action_expert_only=True)
    assert plan.frozen == ("moe.experts.0.weight",)
    assert frozen.requires_grad
    freeze(plan, model)
    assert [p.requires_grad for p in model.parameters()] == [False, True, True]
    assert frozen.grad is None
    keys = {"train_action_expert_only": True, "action_expert_learning_rate": 1.0}
    assert adamw_plan(model, **keys).frozen == plan.frozen


def halves(plan):
    """(lr, decay) of Muon and AdamW in the first block, then in the second."""
    names = [f"blocks.{i}.qkv.{part}" for i in (0, 1) for part in ("weight", "bias")]
    return [(plan.params[name].lr, plan.params[name].weight_decay) for name in names]


def test_muon_has_one_rate_unless_adamw_is_given_its_own():
    assert halves(muon_plan(Tiny(), weight_decay=0.1)) == [(1, 0.1)] * 4
    groups = [LRGroupConfig("a", 5, ["blocks.1"])]
    with pytest.warns(UserWarning, match=r"both the muon and the adamw .* 1.0 and 2.0.*lr_scale"):
        plan = muon_plan(
            Tiny(), weight_decay=0.1, adamw_lr=2, adamw_weight_decay=0, lr_groups=groups
        )
    assert halves(plan) == [(1, 0.1), (2, 0), (5, 0.1), (5, 0)]


def test_dmuon_keeps_both_rates_under_a_scale_but_not_under_groups():
    config = DMuonConfig(muon_lr=4, adamw_lr=2, muon_weight_decay=0.5, adamw_weight_decay=0.25)
    config.lr_scaling_plan = [LRScaleConfig("blocks.1", 0.5)]
    assert halves(make_plan(Tiny(), config)) == [(4, 0.5), (2, 0.25), (2, 0.5), (1, 0.25)]
    groups = [LRGroupConfig("a", 7, ["blocks.1"])]
    config = DMuonConfig(muon_weight_decay=0.5, adamw_weight_decay=0.25, lr_groups=groups)
    before = copy.deepcopy(config)
    assert halves(make_plan(Tiny(), config)) == [(1e-4, 0.5), (1e-4, 0.25), (7, 0.5), (7, 0.25)]
    assert config == before


def test_a_warning_points_at_the_users_call():
    groups = [{"name": "a", "lr": 5, "match": "blocks"}]
    with pytest.warns(UserWarning, match=r"optimizer\.") as caught:
        explain(Tiny(), {"optimizer_type": "muon", "adamw_lr": 2, "lr_groups": groups})
    assert [warning.filename for warning in caught] == [__file__]
