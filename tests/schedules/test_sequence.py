"""As a stage of torch's `SequentialLR`."""

import pytest
from torch.optim.lr_scheduler import ExponentialLR, SequentialLR

from optim_factory import ConfigError, build_optimizer, build_scheduler
from tests.config.helpers import close, run, sgd
from tests.optimizer.support import through_disk
from tests.schedules.training import backward, network

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:The epoch parameter")

HALVING = {"scheduler_type": "step", "step_size": 1, "gamma": 0.5}
WARMING = {"scheduler_type": "constant", "num_warmup_steps": 3}
STAGES = {
    "torch": (lambda optimizer: ExponentialLR(optimizer, 0.9), lambda t: 0.9**t),
    "halving": (lambda optimizer: build_scheduler(optimizer, HALVING), lambda t: 0.5**t),
    "warming": (
        lambda optimizer: build_scheduler(optimizer, WARMING),
        lambda t: min(1, (t + 1) / 4),
    ),
}


def sequence(names):
    optimizer = sgd(1.0)
    return SequentialLR(optimizer, [STAGES[name][0](optimizer) for name in names], [4])


@pytest.mark.parametrize("names", ["torch halving", "halving torch", "warming halving"])
@pytest.mark.parametrize("updates", [0, 2, 4, 6])
@pytest.mark.parametrize("optimizer_first", [False, True])
def test_it_resumes_before_at_and_after_the_milestone(names, updates, optimizer_first):
    first, second = (STAGES[name][1] for name in names.split())
    original, twin = sequence(names.split()), sequence(names.split())
    rates = run(original, updates)
    loads = [(twin, original), (twin.optimizer, original.optimizer)]
    for target, source in reversed(loads) if optimizer_first else loads:
        target.load_state_dict(through_disk(source.state_dict()))
    expected = [*map(first, range(4)), *map(second, range(6))]
    assert rates + run(twin, 10 - updates) == close(expected)


@pytest.mark.parametrize("place", [0, 1])
@pytest.mark.parametrize(
    ("group", "section", "key"),
    [({"start_step": 6}, {}, "start_step"), ({}, {"hold_on_skip": True}, "hold_on_skip")],
)
def test_what_needs_the_runs_count_is_refused_before_the_first_update(place, group, section, key):
    groups = [{"name": "vision", "include": ["vision"], **group}]
    config = {"optimizer": {"lr_groups": groups}, "scheduler": {**HALVING, **section}}
    backward(model := network(), 0)
    optimizer = build_optimizer(model, config)
    stages = [ExponentialLR(optimizer, 0.9)]
    stages.insert(place, build_scheduler(optimizer, config))
    with pytest.raises(ConfigError, match=f"{key}: .* SequentialLR"):
        SequentialLR(optimizer, stages, [4]).optimizer.step()
