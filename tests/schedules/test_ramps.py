import copy
import warnings

import numpy as np
import pytest
import torch
from omegaconf import OmegaConf

from optim_factory import ConfigError, build_optimizer, build_scheduler, load_config
from tests.config.helpers import close, refusal
from tests.distributed import world
from tests.optimizer.support import reported
from tests.schedules.training import ORDERS, Run, assert_same_weights, backward, network

pytestmark = pytest.mark.filterwarnings(
    "error::UserWarning", "ignore:torch.distributed is", "ignore:TypedStorage"
)

FADE = {"weight_decay": [[0, 0.4], ["100%", 0]]}
BOTH = {**FADE, "betas.0": [[2, 0.5], ["75%", 0.9]]}


def recipe(ramps, **keys):
    optimizer = {"learning_rate": 0.1, "max_grad_norm": 0, **keys}
    scheduler = {"scheduler_type": "constant", "num_training_steps": 8, "ramps": ramps}
    return {"optimizer": optimizer, "scheduler": scheduler}


def plain_adamw(model, config=None):
    groups = [
        {"params": [layer.weight for layer in model.values()], "weight_decay": 0.1},
        {"params": [layer.bias for layer in model.values()], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, lr=0.1, betas=(0.9, 0.98))


KINDS = {
    "rule": (recipe(BOTH, weight_decay=0, no_decay_1d=True), build_optimizer),
    "class": (
        recipe(
            BOTH,
            optimizer_type="torch.optim.AdamW",
            args={"betas": [0.9, 0.98]},
            no_decay_1d=True,
        ),
        build_optimizer,
    ),
    "plain": (recipe(BOTH), plain_adamw),
}


@pytest.mark.parametrize("kind", KINDS)
def test_it_trains_as_a_loop_that_sets_the_values_by_hand(kind):
    run, model = Run(*KINDS[kind]), network()
    run.train(range(10))
    optimizer = plain_adamw(model)
    for t in range(10):
        optimizer.param_groups[0]["weight_decay"] = np.interp(t, [0, 8], [0.4, 0])
        for group in optimizer.param_groups:
            group["betas"] = float(np.interp(t, [2, 6], [0.5, 0.9])), 0.98
        backward(model, t)
        optimizer.step()
    assert_same_weights(run.model, model, 1e-5)


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("through_dcp", [False, True])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("ramps", [BOTH, {"weight_decay": [[3, 0], [6, 0.3]]}])
def test_it_resumes_to_the_same_bits_without_a_warning(tmp_path, order, through_dcp, kind, ramps):
    config, make = copy.deepcopy(KINDS[kind])
    config["scheduler"]["ramps"] = ramps
    run = Run(config, make)
    run.train(range(3))
    twin = run.resumed(order, make=make, folder=through_dcp and tmp_path)
    assert twin.train(range(3, 8), key="weight_decay") == run.train(range(3, 8), key="weight_decay")
    assert_same_weights(run.model, twin.model)


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize(
    ("saved", "edited", "whose", "expected"),
    [
        (FADE, None, "checkpoint", [0.2, 0.15]),
        (FADE, None, "config", [0.01, 0.01]),
        (None, FADE, "checkpoint", [0.01, 0.01]),
        (None, FADE, "config", [0.2, 0.15]),
        (None, FADE, "auto", [0.2, 0.15]),
    ],
)
def test_edited_ramps_follow_resume_settings(order, saved, edited, whose, expected, caplog):
    run = Run(recipe(saved, weight_decay=0.01))
    run.train(range(4))
    with reported(caplog, "ramps: ", whose):
        twin = run.resumed(order, config=recipe(edited, weight_decay=0.01, resume_settings=whose))
    assert [used[0] for used in twin.train(range(2), key="weight_decay")] == close(expected)


def without_ramps(config):
    del config["scheduler"]["ramps"]
    return config


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("whose", ["auto", "checkpoint"])
@pytest.mark.parametrize("kind", ["adamw", "muon"])
def test_a_ramp_that_only_the_checkpoint_has_brings_its_groups_back(order, whose, kind):
    keys = {"optimizer_type": kind, "weight_decay": 0, "no_decay_1d": True}
    keys["no_decay_params"] = ["head.weight"]
    run = Run(recipe(FADE, **keys))
    run.train(range(3))
    warnings.filterwarnings("ignore", "The checkpoint has other groups|The schedule differs")
    twin = run.resumed(order, config=without_ramps(recipe(FADE, resume_settings=whose, **keys)))
    assert twin.train(range(3, 8), key="weight_decay") == run.train(range(3, 8), key="weight_decay")
    assert_same_weights(run.model, twin.model)


def test_a_loaded_ramp_that_the_groups_do_not_fit_is_refused_before_the_next_update():
    keys = {"weight_decay": 0, "no_decay_1d": True}
    run, twin = Run(recipe(FADE, **keys)), Run(without_ramps(recipe(FADE, **keys)))
    twin.scheduler.load_state_dict(run.scheduler.state_dict())
    with pytest.raises(ConfigError, match="Pass build_optimizer the whole config"):
        twin.train(range(1))


FIRST_BETA = {"betas.0": [[0, 0.5], [8, 0.9]]}


@pytest.mark.parametrize("kind", ["adamw", "torch.optim.AdamW"])
def test_a_ramp_on_one_item_keeps_an_edit_of_the_other(kind):
    run = Run(recipe(FIRST_BETA, optimizer_type=kind))
    run.train(range(2))
    for group in run.optimizer.param_groups:
        group["betas"] = group["betas"][0], 0.7
    run.train(range(2, 4))
    run.scheduler.load_state_dict(run.scheduler.state_dict())
    for each in (*map(run.resumed, ORDERS), run):
        assert each.train([4], key="betas")[0][0] == (0.7, 0.7)


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize(
    ("whose", "second"), [("auto", 0.7), ("config", 0.7), ("checkpoint", 0.99)]
)
def test_a_ramp_on_one_item_hides_no_change_of_the_other_in_the_config(
    order, whose, second, caplog
):
    run = Run(recipe(FIRST_BETA, betas=[0.9, 0.99]))
    run.train(range(4))
    with reported(caplog, "betas of group 0", whose):
        twin = run.resumed(
            order, config=recipe(FIRST_BETA, betas=[0.9, 0.7], resume_settings=whose)
        )
    assert twin.train([4], key="betas")[0][0] == (0.7, second)


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize(("saved", "edited", "expected"), [(None, 0.03, 0.03), (0.03, None, 0.2)])
def test_under_the_configs_settings_a_group_may_leave_or_join_a_ramp(
    order, saved, edited, expected
):
    def config(decay):
        groups = [{"name": "head", "include": ["head"], "weight_decay": decay}]
        return recipe(FADE, lr_groups=groups, resume_settings="config")

    run = Run(config(saved))
    run.train(range(4))
    assert (
        by_name(run.resumed(order, config=config(edited)), "weight_decay")["head.bias"] == expected
    )


def by_name(run, key):
    return {name: g[key] for g in run.optimizer.param_groups for name in g["param_names"]}


def test_a_group_that_sets_the_key_keeps_it_and_its_own_ramp_comes_first():
    own = {"scheduler_type": "constant", "ramps": {"betas.0": [[0, 0.1], ["100%", 0.5]]}}
    groups = [
        {"name": "sets", "include": ["head"], "weight_decay": 0.0, "betas": [0.7, 0.8]},
        {"name": "ramps", "include": ["vision"], "start_step": 4, "scheduler": own},
    ]
    run = Run(recipe(BOTH, weight_decay=0, lr_groups=groups))
    run.scheduler.step(6)
    decays, betas = by_name(run, "weight_decay"), by_name(run, "betas")
    names = ["head.bias", "vision.bias", "trunk.bias"]
    assert [decays[name] for name in names] == close([0, 0.1, 0.1])
    assert [betas[name][0] for name in names] == close([0.7, 0.3, 0.9])


@pytest.mark.parametrize(("keys", "adamws"), [({}, 0.4), ({"adamw_weight_decay": 0.01}, 0.01)])
def test_muons_adamw_parameters_keep_a_weight_decay_of_their_own(keys, adamws):
    decays = by_name(Run(recipe(FADE, optimizer_type="muon", **keys)), "weight_decay")
    assert (decays["trunk.weight"], decays["trunk.bias"]) == (0.4, adamws)


def test_width_scales_a_ramped_decay_as_it_does_a_fixed_one():
    keys = {"optimizer_type": "muon", "width": {"base": 1, "model": 4}}
    fixed = by_name(Run(recipe(None, weight_decay=0.4, **keys)), "weight_decay")
    assert by_name(Run(recipe(FADE, **keys)), "weight_decay") == fixed
    assert len(set(fixed.values())) == 2


def test_an_integer_key_takes_the_nearest_whole_number_and_changes_the_update():
    run = Run(recipe({"ns_steps": [[0, 5], [3, 1]]}, optimizer_type="muon"))
    assert [repr(used[0]) for used in run.train(range(4), key="ns_steps")] == ["5", "4", "2", "1"]
    fixed = Run(recipe(None, optimizer_type="muon"))
    fixed.train(range(4))
    assert not torch.equal(run.model.trunk.weight, fixed.model.trunk.weight)


def test_a_default_that_torch_spells_as_0_is_no_integer_key():
    ramps = {"dampening": [[0, 0], [4, 1]]}
    run = Run(recipe(ramps), lambda model, _: torch.optim.SGD(model.parameters(), 0.1, 0.9))
    assert run.train(range(3), key="dampening") == [[0], [0.25], [0.5]]


@pytest.mark.parametrize("kind", KINDS)
def test_a_later_group_follows_unless_it_brings_its_own_value(kind):
    run = Run(*KINDS[kind])
    run.train(range(4))
    for keys in ({}, {"weight_decay": 0.77}):
        run.optimizer.add_param_group({"params": [torch.zeros(2, requires_grad=True)], **keys})
    assert run.train([4], key="weight_decay")[0][-3:] == [0, 0.2, 0.77]


def test_a_group_that_is_taken_out_and_put_back_follows_again():
    run = Run(*KINDS["plain"])
    run.train(range(2))
    taken = run.optimizer.param_groups.pop()
    run.train(range(2))
    run.optimizer.param_groups.append(taken)
    assert run.train([4], key="betas") == [[(0.7, 0.98)] * 2]


def test_an_optimizer_that_never_saw_the_ramp_cannot_keep_its_exemptions():
    config = recipe(FADE, weight_decay=0, no_decay_1d=True)
    with pytest.raises(ConfigError, match="Pass build_optimizer the whole config"):
        Run(config, lambda model, config: build_optimizer(model, config["optimizer"]))


@pytest.mark.parametrize(
    ("ramps", "words"),
    [
        ({"eps": [[5, 1], [5, 2]]}, "out of order"),
        ({"eps": [["50%", 1], ["10%", 2]]}, "out of order"),
        ({"eps": [[0.5, 1]]}, "neither a step"),
        ({"eps": [[-1, 1]]}, "neither a step"),
        ({"eps": [["101%", 1]]}, "neither a step"),
        ({"eps": [["end", 1]]}, "neither a step"),
        ({"eps": [[0, "inf"]]}, "finite"),
        ({"eps": []}, "needs points"),
        ({"eps": [0, 1]}, "expected a list"),
        ({"betas[0]": [[0, 1]]}, "betas.0"),
        ({"betas": {"0": [[0, 1]]}}, "ramps={betas.0: "),
        ({"lr": [[0, 1]]}, "scheduler_type"),
    ],
)
def test_a_malformed_ramp_is_refused_on_loading(ramps, words):
    error = refusal(recipe(ramps))
    assert error.key.startswith("scheduler.ramps.")
    assert words in str(error)


EVERYTHING = [{"name": "all", "match": ".*", "eps": 0.1}]


@pytest.mark.parametrize(
    ("ramps", "keys", "words"),
    [
        ({"momentum": [[0, 0.5]]}, {}, "can move betas.0, betas.1, weight_decay, eps"),
        ({"betas": [[0, 0.5]]}, {}, "Did you mean 'betas.1'"),
        ({"betas.2": [[0, 0.5]]}, {}, "no number of this name"),
        ({"betas.1": [[0, 0.5], [4, 1]]}, {}, "1.0: out of range"),
        ({"eps": [[6, 1], ["50%", 2]]}, {}, "out of order"),
        ({"eps": [[0, 1]]}, {"lr_groups": EVERYTHING}, "moves nothing"),
        ({"nesterov": [[0, 1]]}, {"optimizer_type": "muon"}, "no number"),
        ({"ns_steps": [[0, 2.5]]}, {"optimizer_type": "muon"}, "whole number"),
        ({"alpha": [[0, -1]]}, {"optimizer_type": "torch.optim.RMSprop"}, "Invalid alpha"),
        ({"momentum": [[0, 0], [4, 0.9]]}, {"optimizer_type": "torch.optim.RMSprop"}, "leaves 0"),
        (
            {"momentum": [[0, 0]]},
            {"optimizer_type": "sgd", "momentum": 0.9, "nesterov": True},
            "nesterov does nothing",
        ),
    ],
)
def test_a_ramp_that_does_not_fit_the_optimizer_is_refused(ramps, keys, words):
    with pytest.raises(ConfigError, match=words) as caught:
        Run(recipe(ramps, **keys))
    assert caught.value.key == f"scheduler.ramps.{next(iter(ramps))}"


@pytest.mark.parametrize("kind", ["sgd", "torch.optim.SGD"])
def test_a_momentum_that_starts_at_zero_resumes_with_its_buffers(tmp_path, kind):
    run = Run(recipe({"momentum": [[0, 0], [4, 0.9]]}, optimizer_type=kind))
    run.train(range(3))
    twins = [*map(run.resumed, ORDERS), run.resumed("build scheduler optimizer", folder=tmp_path)]
    for each in (run, *twins):
        each.train(range(3, 6))
        assert_same_weights(run.model, each.model)


def test_a_share_needs_a_horizon():
    with pytest.raises(ConfigError, match="needs the total training steps"):
        build_scheduler(plain_adamw(network()), {"scheduler_type": "constant", "ramps": FADE})


def test_null_removes_a_ramp_of_an_earlier_source():
    removal = ["scheduler.ramps.weight_decay=null"]
    assert list(load_config(recipe(BOTH), overrides=removal).scheduler.ramps) == ["betas.0"]
    assert load_config(recipe(FADE), overrides=removal) == load_config(recipe(None))


def test_a_structured_config_of_omegaconf_can_hold_ramps():
    section = load_config(recipe(BOTH)).scheduler
    merged = OmegaConf.merge(OmegaConf.structured(type(section)), recipe(BOTH)["scheduler"])
    for node in (merged, OmegaConf.structured(section)):
        assert load_config(node).scheduler == section


def test_a_groups_ramp_on_one_item_does_not_open_its_other_item_to_the_runs_ramp():
    own = {"scheduler_type": "constant", "ramps": {"betas.0": [[0, 0.5]]}}
    group = {"name": "a", "include": ["head"], "betas": [0.1, 0.2], "scheduler": own}
    betas = by_name(Run(recipe({"betas.1": [[0, 0.7]]}, lr_groups=[group])), "betas")
    assert (betas["head.bias"], betas["trunk.bias"]) == ((0.5, 0.2), (0.9, 0.7))


@pytest.mark.parametrize(
    ("role", "read", "idle"), [("vector", "eps", "momentum"), ("matrix", "momentum", "eps")]
)
def test_a_ramp_that_only_the_other_algorithm_of_muon_would_read_is_refused(role, read, idle):
    def run(key):
        own = {"ramps": {key: [[0, 0.5]], **FADE}}
        group = {"name": "a", "roles": [role], "scheduler": own}
        return Run(recipe(None, optimizer_type="muon", lr_groups=[group]))

    run(read)
    with pytest.raises(ConfigError, match=rf"ramps\.{idle}: has no effect"):
        run(idle)


def train_beside_an_idle_ramp():
    with pytest.warns(UserWarning, match="moves nothing"):
        run = Run(recipe({"eps": [[0, 1]]}, lr_groups=EVERYTHING))
    return run.train(range(1), key="eps")


def test_among_several_ranks_a_ramp_that_no_group_follows_is_a_warning():
    assert world.run(2, train_beside_an_idle_ramp) == [[[0.1]]] * 2
