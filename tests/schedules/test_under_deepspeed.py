"""Ramps, a group's curve and `hold_on_skip` inside DeepSpeed itself, on two CPU ranks."""

import pytest

from optim_factory import build_optimizer, build_scheduler
from optim_factory.integrations.deepspeed import initialize
from tests.distributed import world
from tests.stacks import task
from tests.stacks.test_deepspeed import BATCHES, train

pytestmark = pytest.mark.stacks


def recipe():
    config = task.config("muon")
    config["optimizer"]["lr_groups"][0]["scheduler"] = {"scheduler_type": "linear"}
    ramps = {"momentum": [[0, 0.1], [3, 0.9]], "weight_decay": [[0, 2.0], ["100%", 0]]}
    config["scheduler"] |= {"hold_on_skip": True, "ramps": ramps}
    return config


def each_stage():
    task.import_deepspeed()
    outcomes = []
    for stage in (0, 2, 3):
        engine, *_, scheduler = initialize(
            task.model(), recipe(), config=task.zero(stage) | BATCHES
        )
        train(engine, range(task.STEPS))
        outcomes.append((task.gathered_from_zero(engine.module), scheduler.last_epoch))
    return outcomes


def test_it_equals_one_process_and_holds_once():
    net = task.model()
    optimizer = build_optimizer(net, recipe())
    scheduler = build_scheduler(optimizer, recipe())
    task.train(net, optimizer, scheduler, range(task.STEPS), task.batch)
    for outcomes in world.results(world.launch(2, each_stage)):
        for weights, updates in outcomes:
            assert updates == task.STEPS - 1
            task.assert_close(weights, net.state_dict())
