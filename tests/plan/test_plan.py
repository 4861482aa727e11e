"""The plan as a value, as torch's groups and as a table; and models that have none."""

import dataclasses
import gc
import pickle
import weakref

import pytest
import torch
from torch import nn

from optim_factory import LRGroupConfig, SplitConfig
from optim_factory.errors import ConfigError
from optim_factory.plan import MatrixView, RankLoad, param_groups
from tests.plan.toys import Tiny, adamw_plan, bag, muon_plan


def test_a_plan_is_an_immutable_value():
    plan = muon_plan(Tiny(tied=True))
    copy = pickle.loads(pickle.dumps(plan))
    assert (copy, hash(copy)) == (plan, hash(plan))
    assert copy.params["head.weight"].name == "embed.weight"
    assert plan != muon_plan(Tiny(tied=True), learning_rate=2)
    with pytest.raises(TypeError):
        plan.params["embed.weight"] = None
    with pytest.raises(dataclasses.FrozenInstanceError):
        plan.params["embed.weight"].lr = 2


def test_planning_keeps_no_weight_alive():
    model = Tiny()
    weight = weakref.ref(model.head.weight)
    gc.disable()
    try:
        plan = muon_plan(model, layer_decay=0.5)
        del model
        assert weight() is None
    finally:
        gc.enable()
    assert "head.weight" in plan.params


def test_a_meta_model_has_the_same_plan():
    with torch.device("meta"):
        meta = Tiny()
    assert muon_plan(meta, layer_decay=0.5) == muon_plan(Tiny(), layer_decay=0.5)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (nn.ReLU(), "nothing to train: it has no parameters"),
        (Tiny().requires_grad_(False), "nothing to train: all 14 of its parameters are frozen"),
        (bag(late=nn.LazyLinear(4)), r"\(late.weight, late.bias\)\. Run one forward pass"),
    ],
)
def test_models_without_a_plan(model, message):
    with pytest.raises(ConfigError, match=message):
        adamw_plan(model)


def test_parameters_in_place_of_the_model_are_refused():
    with pytest.raises(TypeError, match="the model itself"):
        adamw_plan(Tiny().parameters())


def test_groups_hold_each_parameter_once_and_start_with_the_decayed_base():
    model = Tiny(tied=True)
    plan = muon_plan(
        model,
        weight_decay=0.1,
        no_decay_1d=True,
        lr_groups=[LRGroupConfig("tokens", 2, ["embed"])],
        splits=[SplitConfig(".*qkv", parts=3)],
    )
    groups = param_groups(plan, model)
    assert [(g["name"], g["algorithm"], g["lr"], g["weight_decay"]) for g in groups] == [
        ("base", "muon", 1, 0.1),
        ("base", "adamw", 1, 0),
        ("tokens", "adamw", 2, 0.1),
    ]
    assert groups[0]["matrices"] == [MatrixView(splits=(8, 8, 8)), MatrixView()] * 2
    held = [(n, id(p)) for g in groups for n, p in zip(g["param_names"], g["params"], strict=True)]
    assert sorted(held) == sorted((name, id(p)) for name, p in model.named_parameters())


def test_the_first_group_has_the_top_layers_rate():
    model = Tiny()
    groups = param_groups(adamw_plan(model, layer_decay=0.5), model)
    assert [group["lr"] for group in groups] == [1, 0.5, 0.25, 0.125]
    assert groups[0].keys() == {"params", "param_names", "name", "lr", "weight_decay"}


def cells(line):
    return [cell.strip() for cell in line.split("  ") if cell.strip()]


def test_the_table_folds_layers_and_points_at_guesses():
    model = Tiny(depth=12)
    model.embed.requires_grad_(False)
    text = str(muon_plan(model, layer_decay=0.5, weight_decay=0.1))
    rows = {cells(line)[0]: cells(line)[1:] for line in text.splitlines() if line}
    assert rows["blocks.{0..11}.qkv.weight"] == [
        *("12", "24x8", "base", "muon", "0.000244..0.5", "0.1", "matrix; layer_decay")
    ]
    assert rows["head.weight"][-1] == "output head; layer_decay; guess: by its name"
    assert "muon: 24 tensors, 4,608 weights" in rows
    assert "frozen: 1 tensor (embed.weight)" in rows
    assert "guessed, so worth a check: 1 tensor (head.weight)" in rows


def test_layers_with_other_settings_get_rows_of_their_own():
    text = str(muon_plan(Tiny(depth=12), muon_exclude=[r"blocks\.[37]\.out"]))
    assert "blocks.{3,7}.out.weight" in text
    assert "blocks.{0,1,2,...,11}.out.weight" in text


def rank_lines(loads):
    plan = muon_plan(Tiny())
    added = str(dataclasses.replace(plan, ranks=tuple(loads))).removeprefix(f"{plan}\n\n")
    return [cells(line) for line in added.splitlines()]


def test_the_table_shows_each_ranks_load():
    assert rank_lines([RankLoad(3, 1_234_567, 999_999, 40), RankLoad(0, 0, 40, 999_999)]) == [
        ["rank", "matrices", "multiply-adds", "bytes sent", "bytes received"],
        ["0", "3", "1.23M", "1M", "40"],
        ["1", "0", "0", "40", "1M"],
        ["busiest: rank 0, with 2.00 times the mean work"],
        ["without a matrix: 1 of 2 ranks"],
    ]


@pytest.mark.parametrize(
    ("world", "last"), [(17, ["16", "2", "16G"]), (1024, ["960..1023", "2", "960G..1.02T"])]
)
def test_many_ranks_share_rows(world, last):
    lines = rank_lines(RankLoad(2, rank * 10**9, 30, 40) for rank in range(world))
    assert len(lines) < 20
    assert lines[-3] == [*last, "30", "40"]
    assert lines[-2] == [f"busiest: rank {world - 1}, with 2.00 times the mean work"]


def test_names_that_do_not_fold_are_cut_off():
    names = ("".join(chr(97 + int(digit)) for digit in str(i)) for i in range(500))
    text = str(adamw_plan(bag(**{f"x{name}": nn.Parameter(torch.ones(1)) for name in names})))
    assert "... and 380 more tensors" in text


def test_a_hundred_thousand_tensors_make_a_short_table():
    def expert():
        module = nn.Module()
        module._parameters = {f"w{i}": nn.Parameter(weight) for i in range(10)}
        return module

    def block():
        return bag(gate=nn.Linear(64, 100), experts=nn.ModuleList(expert() for _ in range(100)))

    with torch.device("meta"):
        weight = torch.empty(64, 64)
        model = bag(blocks=nn.ModuleList(block() for _ in range(100)))
    plan = muon_plan(model, layer_decay=0.99, no_decay_params=["bias"])
    assert len(plan.params) == 100_200
    lines = str(plan).splitlines()
    assert len(lines) < 10
    assert cells(lines[3])[:2] == ["blocks.{0..99}.experts.{0..99}.w{0..9}", "100,000"]
