"""wall-x's files and config objects train as wall-x trains them."""

import copy
import dataclasses
import pickle
import warnings

import pytest
import torch
import yaml
from omegaconf import OmegaConf

from optim_factory import (
    ConfigError,
    build_optimizer,
    build_scheduler,
    explain,
    load_config,
    save_config,
)
from optim_factory.loading import load_on_top
from tests.config.helpers import ignored, rates_of, refusal, write
from tests.optimizer.support import net

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

SECTIONS = {"model_type": "qwen2_5", "task": {"dof_config": {"arm": 7}}}
SHARED = {"learning_rate": 1e-5, "weight_decay": 0.1, "betas": [0.5, 0.6], "eps": 1e-3}
DMUON = {"optimizer_type": "dmuon", **SHARED}
THEIRS = {"muon": (0.02, 0.0), "adamw": (1e-3, 0.01)}


def file(optimizer, **scheduler):
    return SECTIONS | {"hyperparams": {"optimizer": optimizer, "scheduler": scheduler}}


def rates_and_decays(config):
    return {p.algorithm: (p.lr, p.weight_decay) for p in explain(net(), config).params.values()}


def test_under_dmuon_the_shared_keys_reach_neither_algorithm(tmp_path):
    config = load_config(file(DMUON))
    save_config(config, tmp_path / "ours.yaml")
    again = pickle.loads(pickle.dumps(config)), load_config(tmp_path / "ours.yaml")
    assert all(rates_and_decays(each) == THEIRS for each in (file(DMUON), config, *again))
    optimizer = config.optimizer
    assert (optimizer.adamw_betas, optimizer.adamw_eps) == ((0.9, 0.999), 1e-8)
    assert optimizer.clip_scope == "algorithm"


def test_its_learning_rate_still_scales_the_lowest_rate():
    config = load_config(file(DMUON, num_training_steps=2, min_lr=5e-6))
    optimizer = build_optimizer(model := net(), config)
    scheduler = build_scheduler(optimizer, config)
    sum(param.sum() for param in model.parameters()).backward()
    for _ in range(2):
        optimizer.step()
        scheduler.step()
    assert sorted(scheduler.get_last_lr()) == pytest.approx([5e-4, 0.01])


@pytest.mark.parametrize("beside", [{}, {"model_type": "gpt2", "model": {}, "data": {}}])
def test_without_its_sections_a_file_is_ours_unless_it_is_named(beside):
    source = beside | {"hyperparams": {"optimizer": DMUON}}
    assert set(rates_and_decays(source).values()) == {(1e-5, 0.1)}
    assert rates_and_decays(load_config(source, dialect="wall_x")) == THEIRS
    assert load_config(file(DMUON), dialect="native") == load_config(source)


def test_its_config_objects_are_known_by_their_classes():
    fields = [(key, object, dataclasses.field(default=None)) for key in DMUON]
    theirs = dataclasses.make_dataclass("DMuonConfig", fields)
    theirs.__module__ = "wall_x.config.hyperparams_config"
    derived = type("Mine", (theirs,), {})
    for source in (theirs(**DMUON), derived(**DMUON), {"optimizer": theirs(**DMUON)}):
        assert rates_and_decays(source) == THEIRS


def test_a_config_that_it_saved_repeats_the_file():
    assert load_config(file(DMUON) | {"_raw_yaml": file(DMUON)}) == load_config(file(DMUON))


def test_with_groups_both_algorithms_take_the_groups_rate():
    group = {"name": "head", "lr": 0.5, "include": ["head", "absent"]}
    params = explain(net(), file(DMUON | {"muon_lr": 0.3, "lr_groups": [group]})).params
    assert {p.lr for name, p in params.items() if "head" not in name} == {1e-5}
    assert (params["head.weight"].lr, params["head.weight"].weight_decay) == (0.5, 0.01)


@pytest.mark.parametrize("words", [["absent"], ["absent", "h.ad"]])
def test_an_empty_group_is_refused_as_it_is_there(words):
    with pytest.raises(ConfigError, match="matches no parameter"):
        explain(net(), file({"lr_groups": [{"name": "a", "lr": 1, "include": words}]}))


def test_the_action_experts_keywords_may_be_unused():
    keys = {"action_expert_learning_rate": 0.5, "action_lr_keywords": ["head", "absent"]}
    param = explain(net(), file(keys)).params["head.weight"]
    assert (param.lr, param.group) == (0.5, "action_lr_group")
    assert load_config(file({"action_lr_keywords": ["head"]})) == load_config()


def test_freezing_without_a_group_is_refused():
    source = file({"train_action_expert_only": True})
    config = ignored("train_action_expert_only", "freezes nothing in wall-x", source)
    assert not explain(net(), config).frozen


def test_keys_of_its_other_types_have_no_effect():
    source = file({"muon_lr": 1}, scheduler_type="constant", num_warmup_steps=3, min_lr=0)
    assert rates_of(load_config(source), 4) == [1e-4] * 4
    assert rates_of(load_config(source, overrides=["scheduler.num_warmup_steps=3"]), 1) < [1e-4]


@pytest.mark.parametrize(("name", "steps"), [("default", 5), (None, 5), ("wallx_muon", 3)])
def test_ns_steps_counts_only_beside_its_own_coefficients(name, steps):
    config = load_config(file(DMUON | {"ns_steps": 3, "ns_coefficients": name}))
    assert config.optimizer.ns_steps == steps


def test_our_keys_and_types_work_inside_its_file():
    keys = DMUON | {"no_decay_1d": True, "clip_scope": "global", "muon_lr": "${rate}"}
    optimizer = load_config(file(keys) | {"rate": 0.5}).optimizer
    assert (optimizer.no_decay_1d, optimizer.clip_scope, optimizer.muon_lr) == (True, "global", 0.5)
    muon = DMUON | {"optimizer_type": "muon", "ns_steps": 3}
    assert load_config(file(muon)) == load_config({"optimizer": muon})


def test_later_sources_and_overrides_are_ours():
    config = load_config(file(DMUON), overrides=["optimizer.learning_rate=0.5"])
    assert rates_and_decays(config) == {"muon": (0.5, 0), "adamw": (0.5, 0.01)}
    config = load_config(file(DMUON), {"optimizer": {"optimizer_type": "muon"}})
    assert set(rates_and_decays(config).values()) == {(1e-5, 0.1)}
    groups = "optimizer.lr_groups=[{name: a, lr: 1, include: [head]}]"
    assert rates_and_decays(load_config(file(DMUON), overrides=[groups]))["muon"] == (1e-5, 0)


def test_it_keeps_its_meaning_on_top_of_another_config():
    base = load_config({"learning_rate": 0.5, "warmup_steps": 1})
    assert rates_and_decays(load_on_top(base, file(DMUON)))["muon"] == (0.02, 0)


@pytest.mark.parametrize("keys", [{"muon_lr": -1}, {"momentun": 0.5}])
def test_an_error_names_the_line(tmp_path, keys):
    text = yaml.dump(file(DMUON | keys), sort_keys=False)
    line = text[: text.index(next(iter(keys)))].count("\n") + 1
    assert refusal(write(tmp_path, text)).source.endswith(f"run.yaml, line {line}")


def test_a_checkpoint_from_before_the_dialect_loads():
    schedule = {"scheduler_type": "constant", "num_warmup_steps": 3}
    as_released = {"optimizer": {"optimizer_type": "dmuon", "ns_steps": 3}, "scheduler": schedule}
    runs = []
    for source in (as_released, file(DMUON | {"ns_steps": 3}, **schedule)):
        optimizer = build_optimizer(model := net(), source)
        runs.append((model, optimizer, build_scheduler(optimizer, source)))
    sum(param.sum() for param in runs[0][0].parameters()).backward()
    runs[0][1].step()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The checkpoint's settings differ.
        for old, new in zip(*runs, strict=True):
            new.load_state_dict(copy.deepcopy(old.state_dict()))
    torch.testing.assert_close(*(optimizer.state_dict()["state"] for _, optimizer, _ in runs))


def test_a_section_of_its_file_is_still_its_own():
    node = OmegaConf.create({**SECTIONS, "hyperparams": {"optimizer": DMUON}})
    named = load_config(DMUON, dialect="wall_x")
    for source in (node.hyperparams, node.hyperparams.optimizer, named):
        groups = build_optimizer(net(), source).param_groups
        assert {g["algorithm"]: (g["lr"], g["weight_decay"]) for g in groups} == THEIRS
