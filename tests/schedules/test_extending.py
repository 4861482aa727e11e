"""A run that resumes with a longer horizon."""

import json
import warnings

import pytest
import torch

from optim_factory import CheckpointError, ConfigError, build_scheduler
from tests.config.helpers import close, run, sgd
from tests.schedules.training import ORDERS, Run

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def config(horizon, whose="config", **keys):
    section = {"scheduler_type": "linear", "warmup_ratio": 0.1, "num_training_steps": horizon}
    return {
        "optimizer": {"learning_rate": 1.0, "resume_settings": whose, **keys},
        "scheduler": section,
    }


def state_at(update):
    scheduler = build_scheduler(sgd(1.0), config(100))
    scheduler.step(update)
    return scheduler.state_dict()


@pytest.fixture
def load(caplog):
    def load(state, config):
        """The resumed scheduler, and what it logged or warned of."""
        scheduler = build_scheduler(sgd(1.0), config)
        caplog.clear()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            scheduler.load_state_dict(state)
        return scheduler, "\n".join([*caplog.messages, *(str(each.message) for each in caught)])

    return load


def as_released(state):
    details = json.loads(state["details"])
    details = {key: details[key] for key in ("settings", "learning_rate", "rates")}
    del details["settings"]["ramps"], details["settings"]["hold_on_skip"]
    return {**state, "details": json.dumps(details)}


@pytest.mark.parametrize("form", [dict, as_released])
def test_a_warm_up_that_is_over_stays_over_and_the_jump_is_reported(form, load):
    scheduler, said = load(form(state_at(30)), config(1000))
    assert f"At update 30 the learning rate jumps from {70 / 90:.6g} to {970 / 990:.6g}" in said
    assert "keeps its length of 10 updates" in said
    assert run(scheduler, 200) == close((1000 - t) / 990 for t in range(30, 230))


@pytest.mark.parametrize("whose", ["auto", "config", "checkpoint"])
@pytest.mark.parametrize("updates", [20, 200])
def test_a_second_resume_goes_on_alike_and_in_silence(whose, updates, load):
    scheduler, _ = load(state_at(30), config(1000))
    run(scheduler, updates)
    twin, said = load(scheduler.state_dict(), config(1000, whose))
    assert (run(twin, 100), said) == (run(scheduler, 100), "")


def test_a_warm_up_that_is_under_way_takes_its_new_length(load):
    scheduler, said = load(state_at(5), config(1000))
    assert run(scheduler, 2) == close([6 / 101, 7 / 101])
    assert "jumps" in said


def test_where_the_checkpoints_schedule_holds_nothing_jumps(load):
    _, said = load(state_at(30), config(1000, "checkpoint"))
    assert "num_training_steps" in said
    assert "jumps" not in said


@pytest.mark.parametrize("order", ORDERS)
def test_each_group_keeps_its_own_warm_up_and_a_new_rate_is_a_jump(order, caplog):
    groups = [
        {"name": "early", "include": ["head"], "start_step": 10},
        {"name": "late", "include": ["vision"], "start_step": 50},
    ]
    first = Run(config(100, lr_groups=groups))
    first.scheduler.step(30)
    twin = first.resumed(order, config=config(1000, lr_groups=groups, learning_rate=2.0))
    jump = f"from {70 / 81:.6g} to {2 * 970 / 981:.6g} in the group 'early'"
    assert jump in caplog.text
    twin.scheduler.step(50)
    rates = {group["name"]: group["lr"] for group in twin.optimizer.param_groups}
    assert [rates["base"], rates["early"], rates["late"]] == close([1900 / 990, 1900 / 981, 2 / 96])


def test_a_jump_from_one_of_torchs_schedulers_is_reported(load):
    run(theirs := torch.optim.lr_scheduler.StepLR(sgd(1.0), 1, 0.5), 3)
    _, said = load(theirs.state_dict(), {"scheduler_type": "constant"})
    assert "jumps from 0.125 to 1 " in said


@pytest.mark.parametrize("form", [dict, as_released])
def test_a_run_is_never_resumed_into_a_learning_rate_of_zero(form):
    section = {"scheduler_type": "linear"}
    mode = "checkpoint" if form is dict else "auto"
    cfg = {"optimizer": {"resume_settings": mode}, "scheduler": section}
    scheduler = build_scheduler(sgd(1.0), cfg, num_training_steps=200)
    with pytest.raises(CheckpointError, match=r"after 100 .* take 200.*resume_settings: config"):
        scheduler.load_state_dict(form(state_at(30)))
    assert scheduler.last_epoch == 0


def test_by_default_a_longer_run_goes_on_as_torchs_does():
    section = {"scheduler_type": "linear"}
    run(first := build_scheduler(sgd(1.0), section, num_training_steps=20), 20)
    scheduler = build_scheduler(sgd(1.0), section, num_training_steps=40)
    scheduler.load_state_dict(first.state_dict())
    theirs = torch.optim.lr_scheduler.LinearLR(sgd(1.0), 1.0, 0.0, total_iters=40)
    assert run(scheduler, 20) == close(run(theirs, 40)[20:])


def test_unstated_keys_keep_the_checkpoints_values_through_later_resumes(load):
    section = {"scheduler_type": "linear", "num_warmup_steps": 50, "min_lr": 0.5}
    scheduler = build_scheduler(sgd(1.0), section, num_training_steps=100)
    for keys, floor in [({}, 0.5), ({}, 0.5), ({"min_lr_ratio": 0.25}, 0.25), (section, 0.5)]:
        scheduler, _ = load(
            scheduler.state_dict(), {"scheduler_type": "linear", "num_training_steps": 200, **keys}
        )
        assert [scheduler.multiplier(t) for t in (0, 50, 200)] == close([1 / 51, 1, floor])


def test_more_updates_than_the_configs_horizon_must_not_run_at_zero():
    section = {"scheduler_type": "linear", "num_training_steps": 100}
    with pytest.raises(ConfigError, match=r"num_training_steps = 100: the run is to take 5000"):
        build_scheduler(sgd(1.0), section, num_training_steps=5000)
    floored = build_scheduler(sgd(1.0), section | {"min_lr": 0.5}, num_training_steps=5000)
    shorter = build_scheduler(sgd(1.0), section, num_training_steps=50)
    assert (floored.multiplier(4999), shorter.multiplier(50)) == (0.5, 0.5)
