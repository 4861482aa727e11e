import math
import random

import pytest
import torch
from torch.optim.lr_scheduler import ReduceLROnPlateau

from optim_factory import build_scheduler
from tests.config.helpers import close, evaluate, sgd
from tests.optimizer.support import through_disk

_draw = random.Random(0)
METRICS = [*(2 + math.sin(k / 5) + _draw.random() / 2 for k in range(60)), math.nan, 0.5, 9.0]


def plateau(**keys):
    return build_scheduler(sgd(1.0), {"scheduler_type": "reduce_on_plateau", **keys})


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"patience": 0, "factor": 0.5, "eps": 1e-3},
        {"patience": 2, "cooldown": 3, "min_lr": 0.002},
        {"patience": 1, "mode": "max", "threshold": 0.1, "factor": 0.9},
        {"patience": 1, "threshold_mode": "abs", "threshold": 0.2, "factor": 0.9},
    ],
)
def test_equals_torchs(keys):
    expected = evaluate(ReduceLROnPlateau(sgd(1.0), **keys), METRICS)
    assert isinstance(plateau(**keys), ReduceLROnPlateau)
    assert evaluate(plateau(**keys), METRICS) == close(expected)
    assert expected[-1] < 1


def test_a_relative_threshold_is_a_margin_for_negative_metrics_too():
    assert evaluate(plateau(patience=0, threshold=0.1), [-1.0, -0.95]) == [1.0, 0.1]


def test_the_warm_up_follows_the_optimizer_and_takes_no_cut():
    scheduler = plateau(num_warmup_steps=3, patience=0, factor=0.5)
    assert evaluate(scheduler, torch.ones(4)) == [0.5, 0.75, 0.5, 0.25]


@pytest.mark.parametrize("stop", [0, 2, 17, 30])
def test_resume_keeps_the_history(stop):
    keys = {"patience": 2, "cooldown": 2, "factor": 0.5, "num_warmup_steps": 4}
    scheduler, twin = plateau(**keys), plateau(**keys)
    evaluate(scheduler, METRICS[:stop])
    twin.load_state_dict(through_disk(scheduler.state_dict()))
    assert twin.get_last_lr() == scheduler.get_last_lr()
    assert evaluate(twin, METRICS[stop:]) == evaluate(scheduler, METRICS[stop:])


@pytest.mark.parametrize("rate", [0.0, 1e-9])
def test_a_group_is_cut_however_low_the_base_rate(rate):
    ours, theirs = sgd(rate, 1.0), sgd(rate, 1.0)
    section = {"scheduler_type": "reduce_on_plateau", "patience": 0, "factor": 0.5}
    config = {"optimizer": {"learning_rate": rate}, "scheduler": section}
    evaluate(build_scheduler(ours, config), [1.0] * 3)
    evaluate(torch.optim.lr_scheduler.ReduceLROnPlateau(theirs, factor=0.5, patience=0), [1.0] * 3)
    assert ours.param_groups[1]["lr"] == theirs.param_groups[1]["lr"] == 0.25
