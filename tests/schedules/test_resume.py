import copy
import json
import warnings

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)

from optim_factory import CheckpointError, build_optimizer, build_scheduler
from tests.config.helpers import close, run, sgd, wave
from tests.optimizer.support import reported, through_disk

pytestmark = pytest.mark.filterwarnings(
    "error::UserWarning",
    "ignore:step.. found no gradient",
    "ignore:torch.distributed is",
    "ignore:TypedStorage",
)

COSINE = {"num_warmup_steps": 2, "num_training_steps": 12, "min_lr": 0.1}
HALVING = {"scheduler_type": "step", "step_size": 1, "gamma": 0.5}
OPTIMIZERS = {
    "ours": lambda model: build_optimizer(model, {"learning_rate": 0.5}),
    "torch": lambda model: torch.optim.AdamW(model.parameters(), lr=0.5),
    "tensor lr": lambda model: torch.optim.AdamW(model.parameters(), lr=torch.tensor(0.5)),
}
ORDERS = ["build optimizer scheduler", "build scheduler optimizer", "optimizer build scheduler"]


def start(make):
    model = nn.Linear(2, 2)
    model(torch.ones(2)).sum().backward()
    return model, make(model)


def resumed(order, optimizer, section, load_optimizer, scheduler_state):
    for action in order.split():
        if action == "build":
            scheduler = build_scheduler(optimizer, section)
        elif action == "optimizer":
            load_optimizer()
        else:
            scheduler.load_state_dict(scheduler_state)
    return scheduler


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("kind", OPTIMIZERS)
@pytest.mark.parametrize("updates", [0, 5])
def test_resume_is_exact_in_any_order(order, kind, updates):
    section = {**COSINE, "lr_start": 0}
    scheduler = build_scheduler(start(OPTIMIZERS[kind])[1], section)
    run(scheduler, updates)
    saved, own = through_disk((scheduler.optimizer.state_dict(), scheduler.state_dict()))
    _, fresh = start(OPTIMIZERS[kind])
    twin = resumed(order, fresh, section, lambda: fresh.load_state_dict(saved), own)
    assert run(twin, 10) == run(scheduler, 10)


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("kind", ["ours", "torch"])
def test_resume_through_a_distributed_checkpoint(tmp_path, order, kind):
    model, optimizer = start(OPTIMIZERS[kind])
    run(scheduler := build_scheduler(optimizer, COSINE), 5)
    saved = {"optimizer": get_optimizer_state_dict(model, optimizer), "own": scheduler.state_dict()}
    dcp.save(saved, checkpoint_id=tmp_path)

    def read(key, template):
        dcp.load(holder := {key: template}, checkpoint_id=tmp_path)
        return holder[key]

    def load_optimizer():
        state = read("optimizer", get_optimizer_state_dict(model, fresh))
        set_optimizer_state_dict(model, fresh, state)

    model.zero_grad()
    fresh = OPTIMIZERS[kind](model)
    own = read("own", build_scheduler(sgd(1.0), COSINE).state_dict())
    assert run(resumed(order, fresh, COSINE, load_optimizer, own), 10) == run(scheduler, 10)


@pytest.mark.parametrize("name", ["cosine", "reduce_on_plateau"])
@pytest.mark.parametrize("lr_start", [None, 0])
@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_the_dry_step_of_a_distributed_checkpoint_is_no_update(name, lr_start, kind):
    section = {**COSINE, "scheduler_type": name, "lr_start": lr_start}
    model = nn.Linear(2, 2)
    probed, plain = (build_scheduler(OPTIMIZERS[kind](model), section) for _ in range(2))
    get_optimizer_state_dict(model, probed.optimizer)
    assert run(probed, 4) == run(plain, 4)


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize(
    ("whose", "rate", "floor", "end"),
    [("checkpoint", 0.5, 0.1, 12), ("config", 2, 0.4, 22), ("auto", 2, 0.4, 22)],
)
def test_edits_are_reported_and_one_side_holds_whole(order, whose, rate, floor, end, caplog):
    scheduler = build_scheduler(start(OPTIMIZERS["ours"])[1], COSINE)
    run(scheduler, 5)
    keys = {"learning_rate": 2, "resume_settings": whose}
    _, fresh = start(lambda model: build_optimizer(model, keys))
    edited = {**COSINE, "num_training_steps": 22, "min_lr": 0.4}
    saved, own = scheduler.optimizer.state_dict(), scheduler.state_dict()
    warnings.filterwarnings("ignore", "Settings differ")
    with reported(caplog, "num_training_steps: 12 in the checkpoint, 22 here", whose):
        twin = resumed(order, fresh, edited, lambda: fresh.load_state_dict(saved), own)
    expected = (floor + (rate - floor) * wave((t - 2) / (end - 2)) for t in range(5, 12))
    assert run(copy.deepcopy(twin), 7) == close(expected)


@pytest.mark.parametrize("whose", ["auto", "config"])
def test_another_type_takes_over_where_the_config_holds(whose, caplog):
    run(scheduler := build_scheduler(sgd(1.0), {**COSINE, "num_warmup_steps": 0}), 3)
    config = {"optimizer": {"resume_settings": whose}, "scheduler": HALVING}
    twin = build_scheduler(sgd(1.0), config)
    with reported(caplog, "scheduler_type: cosine in the checkpoint, step here"):
        twin.load_state_dict(scheduler.state_dict())
    assert run(twin, 2) == [0.125, 0.0625]


def with_details(state, edit):
    edit(details := json.loads(state["details"]))
    return {**state, "details": json.dumps(details)}


MISFITS = [
    (lambda s: None, "not NoneType"),
    (lambda s: sgd(1.0).state_dict(), "format, step, details"),
    (lambda s: {**s, "format": 4}, "Upgrade"),
    (lambda s: {**s, "step": -1}, r"\(step\)"),
    (lambda s: {**s, "details": s["details"][:-5]}, r"\(details\)"),
    (lambda s: with_details(s, lambda d: d.pop("rates")), "rates"),
    (lambda s: with_details(s, lambda d: d.update(settings=3)), "damaged"),
    (lambda s: with_details(s, lambda d: d["settings"].update(min_lr=-1)), "min_lr"),
    (lambda s: build_scheduler(sgd(1.0), HALVING).state_dict(), "is step, not cosine"),
]


@pytest.mark.parametrize(("damage", "words"), MISFITS)
def test_a_state_that_does_not_fit_is_refused_and_changes_nothing(damage, words):
    scheduler = build_scheduler(sgd(1.0), COSINE)
    state = damage(scheduler.state_dict())
    run(scheduler, 3)
    before = scheduler.state_dict(), scheduler.optimizer.state_dict()
    with pytest.raises(CheckpointError, match=words):
        scheduler.load_state_dict(state)
    assert (scheduler.state_dict(), scheduler.optimizer.state_dict()) == before


def test_format_1_loads_with_details_from_other_releases_and_its_keys_are_frozen():
    settings = {"scheduler_type": "step", "gamma": 0.5, "later": 1}
    details = {"settings": settings, "learning_rate": 1.0, "rates": [[0.125, 1.0]], "later": 2}
    state = {"format": 1, "step": 3, "details": json.dumps(details)}
    scheduler = build_scheduler(sgd(1.0), HALVING)
    scheduler.load_state_dict(state)
    assert scheduler.get_last_lr() == [0.125]
    assert scheduler.state_dict().keys() == state.keys()


def test_a_run_switches_from_one_of_torchs_schedulers():
    run(theirs := torch.optim.lr_scheduler.StepLR(sgd(1.0), 1, 0.5), 3)
    scheduler = build_scheduler(theirs.optimizer, HALVING)
    with pytest.warns(UserWarning, match="update count"):
        scheduler.load_state_dict(theirs.state_dict())
    assert run(scheduler, 2) == [0.125, 0.0625]
