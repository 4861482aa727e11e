"""A run that resumes with a longer horizon."""

import json
import warnings

import pytest
import torch

from optim_factory import build_scheduler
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


def load(state, config):
    """The resumed scheduler, and what it said."""
    scheduler = build_scheduler(sgd(1.0), config)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        scheduler.load_state_dict(state)
    return scheduler, "\n".join(str(each.message) for each in caught)


def as_released(state):
    details = json.loads(state["details"])
    details = {key: details[key] for key in ("settings", "learning_rate", "rates")}
    del details["settings"]["ramps"], details["settings"]["hold_on_skip"]
    return {**state, "details": json.dumps(details)}


@pytest.mark.parametrize("form", [dict, as_released])
def test_a_warm_up_that_is_over_stays_over_and_the_jump_is_reported(form):
    scheduler, said = load(form(state_at(30)), config(1000))
    assert f"At update 30 the rate jumps from {70 / 90:.6g} to {970 / 990:.6g}" in said
    assert "keeps its length of 10 updates" in said
    assert run(scheduler, 200) == close((1000 - t) / 990 for t in range(30, 230))


@pytest.mark.parametrize("whose", ["config", "checkpoint"])
@pytest.mark.parametrize("updates", [20, 200])
def test_a_second_resume_goes_on_alike_and_in_silence(whose, updates):
    scheduler, _ = load(state_at(30), config(1000))
    run(scheduler, updates)
    twin, said = load(scheduler.state_dict(), config(1000, whose))
    assert (run(twin, 100), said) == (run(scheduler, 100), "")


def test_a_warm_up_that_is_under_way_takes_its_new_length():
    scheduler, said = load(state_at(5), config(1000))
    assert run(scheduler, 2) == close([6 / 101, 7 / 101])
    assert "jumps" in said


def test_where_the_checkpoints_schedule_holds_nothing_jumps():
    _, said = load(state_at(30), config(1000, "checkpoint"))
    assert "num_training_steps" in said
    assert "jumps" not in said


@pytest.mark.parametrize("order", ORDERS)
def test_each_group_keeps_its_own_warm_up_and_a_new_rate_is_a_jump(order):
    groups = [
        {"name": "early", "include": ["head"], "start_step": 10},
        {"name": "late", "include": ["vision"], "start_step": 50},
    ]
    first = Run(config(100, lr_groups=groups))
    first.scheduler.step(30)
    with pytest.warns(UserWarning, match="differ") as caught:
        twin = first.resumed(order, config=config(1000, lr_groups=groups, learning_rate=2.0))
    jump = f"from {70 / 81:.6g} to {2 * 970 / 981:.6g} in the group 'early'"
    assert any(jump in str(each.message) for each in caught)
    twin.scheduler.step(50)
    rates = {group["name"]: group["lr"] for group in twin.optimizer.param_groups}
    assert [rates["base"], rates["early"], rates["late"]] == close([1900 / 990, 1900 / 981, 2 / 96])


def test_a_jump_from_one_of_torchs_schedulers_is_reported():
    run(theirs := torch.optim.lr_scheduler.StepLR(sgd(1.0), 1, 0.5), 3)
    _, said = load(theirs.state_dict(), {"scheduler_type": "constant"})
    assert "jumps from 0.125 to 1 " in said


@pytest.mark.parametrize(
    "keys",
    [
        {"hold_on_skip": True},
        {"ramps": {"momentum": [[0, 0.1]]}},
        {"scheduler_type": "warmup_stable_decay", "decay_ratio": 0.5},
    ],
)
def test_only_a_state_that_format_1_cannot_tell_has_format_2(keys):
    assert build_scheduler(sgd(1.0), keys, num_training_steps=9).state_dict()["format"] == 2
    assert load(state_at(30), config(1000))[0].state_dict()["format"] == 2
    assert state_at(30)["format"] == 1
