"""torch's optimizers by name resume exactly, or else just as the bare class does."""

import copy
import math

import pytest
import torch

from optim_factory import build_optimizer, build_scheduler
from tests.checkpoint.histories import (
    CLASSES,
    DECAY,
    History,
    Ours,
    outcome,
    random_history,
    verdict,
)
from tests.optimizer.support import assert_same_bits, net, through_dcp, train, weights

AVERAGE = {"weight_average": {"decay": DECAY, "warmup": False}}
LATE = {"lr_groups": [{"name": "b", "include": ["b."], "start_step": 4}]}
LINEAR = {"scheduler_type": "linear", "num_training_steps": 7}
RISING = LINEAR | {"ramps": {"momentum": [[0, 0], [4, 0.9]]}}
DCP = ["dcp", "flat dcp"]


@pytest.mark.parametrize("seed", range(5 * len(CLASSES)))
def test_a_random_history_differs_only_as_torchs_does(seed):
    whose, what = verdict(history := random_history(seed))
    assert whose != "ours", (what, history)


@pytest.mark.parametrize("medium", DCP)
@pytest.mark.parametrize(
    ("name", "keys", "events"),
    [
        ("Adagrad", {}, {}),
        ("Adagrad", LATE, {}),
        ("Adagrad", {}, {"saved_at": 0}),
        ("SGD", LATE, {}),
        ("SGD", {}, {"idle": range(5)}),
        ("SGD", {}, {"scales": {0: math.nan}, "saved_at": 1, "keeps_gradients": True}),
    ],
)
def test_the_average_resumes_where_dcps_dummy_step_does_not_make_it(name, keys, events, medium):
    history = History(name, AVERAGE | keys, medium=medium, **events)
    assert verdict(history) == ("agreed", "")


def test_an_average_that_has_not_begun_follows_weights_that_are_loaded_after_a_save():
    saved, alone = (Ours(History("Adagrad", AVERAGE), seed) for seed in (1, 0))
    for steps in ((), range(2)):
        for param in saved.model.parameters():
            param.detach().zero_()
        saved.optimizer.state_dict()
        saved.model.load_state_dict(alone.model.state_dict())
        for run in (saved, alone):
            run.train(steps)
        assert_same_bits(saved.result(), alone.result())


@pytest.mark.parametrize("rule", ["adamw", "torch.optim.AdamW"])
@pytest.mark.parametrize("change", ["added group", "edit in the warm-up"])
def test_a_copy_that_is_made_right_after_a_change_has_its_learning_rates(rule, change):
    model = net()
    model.head.requires_grad_(False)
    optimizer = build_optimizer(model, {"optimizer_type": rule})
    scheduler = build_scheduler(optimizer, LINEAR | {"num_warmup_steps": 4})
    train(model, optimizer, range(2), scheduler)
    if change == "added group":
        optimizer.add_param_group({"params": model.head.requires_grad_().parameters()})
    else:
        optimizer.param_groups[0]["lr"] = 0.1
    twin = copy.deepcopy((model, optimizer, scheduler))
    for run in (twin, (model, optimizer, scheduler)):
        train(*run[:2], range(2, 4), run[2])
    assert_same_bits(weights(twin[0]), weights(model))


@pytest.mark.parametrize("medium", DCP)
def test_buffers_that_dcp_would_lose_under_a_ramp_are_missed(medium):
    early = History("SGD", {}, RISING, medium=medium)
    assert "left out the saved momentum_buffer" in outcome(lambda seed: Ours(early, seed))
    late = History("SGD", {}, RISING, medium=medium, order=("scheduler", "model", "optimizer"))
    assert verdict(late) == ("agreed", "")


@pytest.mark.parametrize("keys", [{"resume_partial": True}, {"args": {"amsgrad": False}}])
def test_state_may_be_left_behind_on_purpose(tmp_path, keys):
    section = {"optimizer_type": "torch.optim.Adam", "args": {"amsgrad": True}}
    train(source := net(), optimizer := build_optimizer(source, section), range(2))
    resumed = build_optimizer(model := net(), section | keys)
    if "resume_partial" in keys:
        model.loss().backward()  # DCP now takes no dummy step, and reads no state.
    through_dcp(tmp_path, (source, optimizer), (model, resumed))
    train(model, resumed, [2])
    assert resumed.state[model.up.weight]["step"] == torch.tensor(1 if "args" not in keys else 3)
