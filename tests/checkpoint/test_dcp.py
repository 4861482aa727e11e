"""torch.distributed.checkpoint on one process."""

import copy

import pytest
import torch
from torch import nn
from torch.distributed.checkpoint import CheckpointException
from torch.distributed.checkpoint.state_dict import (
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)

from optim_factory import AdamW, CheckpointError, build_optimizer, build_scheduler
from tests.optimizer.support import (
    RULES,
    assert_same_bits,
    build,
    config,
    net,
    reported,
    snapshot,
    through_dcp,
    train,
)

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

COSINE = {"scheduler_type": "cosine", "num_training_steps": 10}


def state_by_name(model, optimizer):
    return {name: optimizer.state[param] for name, param in model.named_parameters()}


@pytest.mark.parametrize("rule", RULES)
def test_dcp_helpers_leave_training_unchanged_before_the_first_step(rule):
    (model, optimizer), (twin, untouched) = build(rule), build(rule)
    set_optimizer_state_dict(model, optimizer, get_optimizer_state_dict(model, optimizer))
    train(model, optimizer, range(2))
    train(twin, untouched, range(2))
    assert_same_bits(snapshot(model, optimizer), snapshot(twin, untouched))


@pytest.mark.parametrize("flat", [False, True])
@pytest.mark.parametrize("rule", ["muon", "ema_adamw", "sgd"])
def test_dcp_resumes_a_never_used_parameter_with_gradients_present(tmp_path, rule, flat):
    model, optimizer = build(rule, torch.bfloat16, precision="master")
    scheduler = build_scheduler(optimizer, COSINE)
    train(model, optimizer, range(3), scheduler, without=["down.weight"])
    twin = copy.deepcopy(model)
    twin.loss().backward()
    resumed = build_optimizer(twin, config(rule, precision="master"))
    through_dcp(tmp_path, (model, optimizer), (twin, resumed), flat)
    built_late = build_scheduler(resumed, COSINE)
    built_late.load_state_dict(scheduler.state_dict())

    train(model, optimizer, range(3, 5), scheduler)
    train(twin, resumed, range(3, 5), built_late)
    assert_same_bits(snapshot(twin, resumed), snapshot(model, optimizer))


def test_an_optimizer_of_a_submodule_whose_order_has_changed_resumes_by_name(tmp_path):
    def start(order):
        model = nn.ModuleDict({"part": nn.ModuleDict({key: nn.Linear(4, 4) for key in order})})
        return model, build_optimizer(model.part, config("adamw"))

    source, target = start("qk"), start("kq")
    train(*source, [0])
    through_dcp(tmp_path, source, target)
    assert_same_bits(state_by_name(*target), state_by_name(*source))


@pytest.mark.parametrize("flat", [False, True])
@pytest.mark.parametrize("include", [[], ["up", "down"]])
@pytest.mark.filterwarnings("ignore:Settings differ")
def test_regrouping_is_refused_unless_it_is_done_as_the_error_says(tmp_path, include, flat):
    def start(include, **keys):
        groups = [{"name": "fast", "lr": 0.5, "include": include}] if include else None
        return build("adamw", lr_groups=groups, **keys)

    source, target = start(["up"]), start(include, resume_settings="config")
    train(*source, [0])
    with pytest.raises(CheckpointError, match="Restore the old groups"):
        through_dcp(
            tmp_path / "refused", source, start(include, resume_settings="checkpoint"), flat
        )
    through_dcp(tmp_path / "taken", source, target, flat)
    assert_same_bits(state_by_name(*target), state_by_name(*source))


@pytest.mark.parametrize(
    "make",
    [
        lambda model: AdamW(model.parameters()),
        lambda model: build_optimizer(model, config("torch.optim.AdamW", weight_average={})),
    ],
)
def test_state_under_other_names_is_missed_and_never_dropped(tmp_path, make):
    source, target = (
        nn.ModuleDict({key: nn.Linear(4, 4) for key in keys}) for keys in ("ab", "ac")
    )
    train(source, optimizer := make(source), [0])
    with pytest.raises(CheckpointException, match="Missing key"):
        through_dcp(tmp_path, (source, optimizer), (target, make(target)))


def test_resume_partial_works_through_dcp(tmp_path, caplog):
    source = net()
    source.up.requires_grad_(False)
    train(source, optimizer := build_optimizer(source, config("muon")), range(2))
    model, resumed = build("muon", resume_partial=True)
    with reported(caplog, "lacks up.weight"):
        through_dcp(tmp_path, (source, optimizer), (model, resumed))
    assert [resumed.state[layer.weight]["step"] for layer in (model.up, model.down)] == [0, 2]
